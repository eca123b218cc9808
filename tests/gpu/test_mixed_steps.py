"""Mixed steps on the kernels and in CUDA graphs, with padding in both segments."""

from collections import defaultdict

import pytest

from braid.protocol import Output
from tests.checkpoints import GLM5_NEXT_HEADS, WHOLE_BLOCKS, assert_within_noise, tiny_glm, tiny_model
from tests.mixed_steps import CONSTRAINED, PROMPT_TOKENS, fixed_plans, run_plan, start_runner
from tests.prefill_ways import small_prefills
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

DELTANET = dict(linear_key_head_dim=128, linear_value_head_dim=128)
LATENTS = dict(q_lora_rank=256, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
MODELS = {
    "glm": lambda folder: tiny_glm(folder, draftable=True),
    "recurrent": lambda folder: tiny_model(folder, "qwen3_5_text", draftable=True, **DELTANET),
    "pooled": lambda folder: tiny_model(folder, "glm5_next", **GLM5_NEXT_HEADS),
    "fp8": lambda folder: tiny_model(folder, "glm4_moe", **WHOLE_BLOCKS),
    "dense_mla": lambda folder: tiny_model(folder, "deepseek_v3", **LATENTS),
    "gqa": lambda folder: tiny_model(folder, "glm4_moe", head_dim=128, num_key_value_heads=1),
}


def run_mixed(rank, model, dcp, settings):
    """Each slot's request, and all that it gained."""
    with small_prefills(piece_keys=128):
        return run_plans(start_runner(rank, model, dcp, "cuda", **settings))


def run_plans(runner):
    assert runner.graphs is not None
    plans = fixed_plans(runner.info, repeats=20)
    outputs = defaultdict(lambda: Output(""))
    for plan in plans:
        for slot, result in zip(plan.slots, run_plan(runner, plan), strict=False):
            outputs[slot].tokens += result.tokens
            outputs[slot].logprobs += result.logprobs
    requests = {admission.slot: admission.request for plan in plans for admission in plan.admissions}
    return {slot: requests[slot] for slot in PROMPT_TOKENS}, dict(outputs)


@pytest.mark.parametrize(
    ("name", "tp"),
    [("glm", 1), ("recurrent", 1), ("fp8", 1), ("pooled", 1), ("pooled", 2), ("glm", 2), ("dense_mla", 2), ("gqa", 2)],
)
def test_mixed_steps_stay_within_noise_of_transformers(tmp_path, name, tp):
    model = MODELS[name](tmp_path)
    settings, rounding = {}, {}
    if name == "fp8":
        settings, rounding = dict(quantization="fp8"), dict(fp8_inputs="*", fp8_weights="*")
    if tp > 1:
        settings["communication_backend"] = "symm_mem"
    requests, outputs = on_ranks(tp, run_mixed, model, tp, settings)
    assert_within_noise(model, list(requests.values()), [outputs[slot] for slot in requests], **rounding)
    assert all(token % 2 == 0 for slot in CONSTRAINED for token in outputs[slot].tokens)


def test_the_portable_backend_splits_a_prefill_through_nccl(tmp_path):
    model = MODELS["glm"](tmp_path)
    requests, outputs = on_ranks(2, run_mixed, model, 1, dict(kernel_backend="portable"))
    assert_within_noise(model, list(requests.values()), [outputs[slot] for slot in requests])
