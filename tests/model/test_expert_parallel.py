"""Groups of ranks that each hold some of the experts."""

import pytest
import torch

from braid.comm.group import Group
from braid.comm.simulated import serve_the_busiest_experts
from braid.config import Config, ConfigError
from braid.model.context import BuildContext
from braid.model.families import read_spec
from braid.model.ffn import build_ffn
from braid.model.loader import Loader
from braid.model.outline import assumed_checkpoint
from braid.ops.moe import ExpertShard, Routing
from braid.ops.table import Ops
from braid.protocol import Request, Sampling
from tests.checkpoints import oracle_logprobs, tiny_model
from tests.ranks import on_ranks

PROMPTS = [list(range(7, 7 + length)) for length in (1, 3, 70)]
SETTINGS = dict(max_num_batched_tokens=48, max_num_seqs=3, kv_cache_tokens=1024, num_speculative_tokens=1)


def generate(rank, cases):
    requests = [Request(str(len(ids)), ids, 3, Sampling(seed=1), logprobs=0, prompt_logprobs=0) for ids in PROMPTS]
    runners = (rank.runner(model, dcp, expert_parallel_size=size, **SETTINGS) for model, dcp, size in cases)
    return [rank.drive(runner, lambda rank: rank.generate(requests)) for runner in runners]


@pytest.mark.parametrize("tp", [4, pytest.param(8, marks=pytest.mark.long)])
def test_logprobs_match_transformers(tmp_path, tp):
    """One family has two shared experts, and the other has a gate on its one."""
    deepseek = tiny_model(tmp_path / "deepseek", "deepseek_v3", n_routed_experts=16)
    qwen = tiny_model(tmp_path / "qwen", "qwen3_5_moe", linear_num_key_heads=8)
    cases = [(deepseek, 2, 2), (deepseek, 1, tp), (qwen, 1, 2)]
    for (model, *_), outputs in zip(cases, on_ranks(tp, generate, cases), strict=True):
        for prompt, output in zip(PROMPTS, outputs, strict=True):
            ids = prompt + output.tokens
            want = oracle_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
            got = torch.tensor([logprob.value for logprob in output.prompt_logprobs + output.logprobs])
            assert (got - want).abs().max() < 1e-3


def last_ranks_experts(folder, width, size="auto", quantization='{"quant_method": "fp8"}'):
    """Of 12 experts at TP8, from a config alone."""
    (folder / "config.json").write_text(f"""{{
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128,
        "vocab_size": 512, "num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6, "norm_topk_prob": true, "num_experts": 12, "num_experts_per_tok": 2,
        "moe_intermediate_size": {width}, "quantization_config": {quantization}
    }}""")
    spec = read_spec(folder)
    loader = Loader(assumed_checkpoint(folder, spec), torch.bfloat16, torch.device("meta"))
    context = BuildContext(spec, Ops(), Group(7, 8), Group(), loader, size)
    return build_ffn(context, "model.layers.0.mlp", spec.layers[0].ffn).experts


@pytest.mark.parametrize(("width", "count", "share"), [(2048, 12, 256), (2560, 6, 640), (768, 3, 384)])
def test_the_default_is_the_smallest_size_that_leaves_whole_fp8_blocks(tmp_path, width, count, share):
    assert last_ranks_experts(tmp_path, width).down.values.shape == (count, 128, share)


def test_experts_with_channel_scales_stay_fp8_where_their_slices_would_not_be_whole_blocks(tmp_path):
    declared = '{"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"strategy": "channel"}}}}'
    assert last_ranks_experts(tmp_path, 768, quantization=declared).down.channel_scales.shape == (3, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(width=2560, size=1), "is 320 wide, which is not whole FP8 blocks of 128. Set it to 2"),
        (dict(width=2048, size=8), r"expert_parallel_size \(8\) does not divide the 12 experts"),
        (dict(width=128), "not whole FP8 blocks"),
        (dict(width=2048, size=2, quantization='{"quant_algo": "NVFP4"}'), "must be 1 or auto for NVFP4"),
    ],
)
def test_a_size_that_cannot_run_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        last_ranks_experts(tmp_path, **options)


@pytest.mark.parametrize("size", [0, -2, 3, 16])
def test_the_size_must_divide_the_ranks(size):
    with pytest.raises(ConfigError, match="expert_parallel_size must be 'auto' or divide"):
        Config.checked(model="any", tensor_parallel_size=8, expert_parallel_size=size)


def test_a_simulated_rank_gets_the_visits_of_the_busiest_group():
    ops = Ops()
    ops.fill({"run_experts": lambda x, routing, experts, shard: routing.ids})
    serve_the_busiest_experts(ops)
    ids = torch.tensor([[4, 5, 6], [-1, -1, -1], [-1, -1, -1], [5, 0, 6]], dtype=torch.int32)  # 6 is the shared one.
    moved = ops.run_experts(None, Routing(ids, None), None, ExpertShard(rank=0, size=3, routed=2))
    assert moved.tolist() == [[0, 1, 6], [-1, -1, -1], [-1, -1, -1], [1, 2, 6]] and moved.dtype == torch.int32
