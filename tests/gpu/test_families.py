"""Small models of each family and format on the kernels, in BF16, with requests side by side."""

import pytest

from braid.protocol import Request, Sampling
from tests.checkpoints import (
    GLM5_NEXT_HEADS,
    MODELS,
    QWEN3_5_BLOCKS,
    WHOLE_BLOCKS,
    assert_within_noise,
    tiny_glm,
    tiny_model,
)
from tests.model.workloads import prompt
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

SIZES = dict(max_num_seqs=4, max_num_batched_tokens=128, kv_cache_tokens=2048)
DELTANET = dict(linear_key_head_dim=128, linear_value_head_dim=128)
HALF_ROTATED = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[22, 21, 21])
PUBLISHED_HEADS = {  # These widths have kernels of their own.
    "glm4_moe": dict(head_dim=128),
    "deepseek_v3": dict(q_lora_rank=256, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128),
    "glm4_moe_lite": dict(
        num_attention_heads=20, num_key_value_heads=20, kv_lora_rank=512, qk_nope_head_dim=192, qk_rope_head_dim=64,
        v_head_dim=256,
    ),
    "glm5_next": GLM5_NEXT_HEADS,
    "qwen3_5_moe": dict(head_dim=256, rope_parameters=HALF_ROTATED, **DELTANET),
}  # fmt: skip
SPARSE_HEADS = {
    "deepseek_v32": PUBLISHED_HEADS["deepseek_v3"] | dict(index_head_dim=128, index_topk=256),
    "glm5_next": GLM5_NEXT_HEADS,
}


def generate(rank, model, requests, settings):
    runner = rank.runner(model, device="cuda", **SIZES, **settings)
    assert runner.graphs is not None
    return rank.drive(runner, lambda rank: (rank.generate(requests), rank.leader.scheduler.stats()))


def check(model, settings, tp=1, **fp8):
    requests = [Request(str(n), prompt(n, 0), 80, Sampling(seed=n), logprobs=0) for n in (1, 15, 64, 100, 300, 301)]
    outputs, stats = on_ranks(tp, generate, model, requests, settings)
    assert_within_noise(model, requests, outputs, **fp8)
    assert stats.cached_tokens > 0
    return stats


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("family", MODELS)
def test_logprobs_are_within_bf16_noise_of_transformers(tmp_path, family, backend):
    fp8_inputs = {"modelopt": "*.layers.0.mlp.*", "compressed-tensors": "*"}.get(family, "")
    check(MODELS[family](tmp_path), dict(kernel_backend=backend), fp8_inputs=fp8_inputs)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen3_5_text"])
def test_accepted_drafts_stay_within_bf16_noise(tmp_path, family):
    model = tiny_model(tmp_path, family, True, **DELTANET) if family in MODELS else tiny_glm(tmp_path, draftable=True)
    accepted = check(model, dict(num_speculative_tokens=3)).accepted_by_position
    assert accepted[0] > accepted[2] > 0


@pytest.mark.parametrize(("tp", "dcp", "kv"), [(1, 1, "auto"), (1, 1, "fp8"), (4, 2, "fp8")])
@pytest.mark.parametrize("family", PUBLISHED_HEADS)
def test_heads_of_the_published_widths_stay_within_noise(tmp_path, family, tp, dcp, kv):
    settings = dict(num_speculative_tokens=3, dcp=dcp, kv_cache_dtype=kv)
    check(tiny_model(tmp_path, family, **PUBLISHED_HEADS[family]), settings, tp, fp8_kv=kv == "fp8")


@pytest.mark.parametrize("family", SPARSE_HEADS)
def test_the_portable_backend_stays_within_noise_under_dcp_with_fp8_kv(tmp_path, family):
    model = tiny_model(tmp_path, family, **SPARSE_HEADS[family])
    settings = dict(kernel_backend="portable", num_speculative_tokens=3, dcp=2, kv_cache_dtype="fp8")
    check(model, settings, tp=2, fp8_kv=True)


@pytest.mark.parametrize(("family", "sizes"), [("glm4_moe", WHOLE_BLOCKS), ("qwen3_5_moe", QWEN3_5_BLOCKS)])
def test_quantising_while_loading_is_within_fp8_noise(tmp_path, family, sizes):
    check(tiny_model(tmp_path, family, **sizes), dict(quantization="fp8"), fp8_inputs="*", fp8_weights="*")
