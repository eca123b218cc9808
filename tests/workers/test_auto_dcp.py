"""What `decode_context_parallel_size: auto` chooses, for models at their real sizes on the meta device."""

import json

import pytest

from braid.cli.outline import read_outline
from braid.config import Config, ConfigError
from braid.parallel import ParallelLayout
from braid.workers.auto_dcp import RankCard
from braid.workers.startup import resolve_dcp
from tests.make_checkpoint import glm_config

GIB = 1 << 30
GQA = dict(
    model_type="llama", vocab_size=1024, hidden_size=1024, intermediate_size=1024, num_hidden_layers=8,
    num_attention_heads=8, head_dim=128, rms_norm_eps=1e-5, rope_theta=1e4, max_position_embeddings=1 << 18,
)  # fmt: skip
# With 16 experts and 3 layers it has about 1 GiB of weights a rank, and 32 contexts of 128k take 12 GiB in FP8.
GLM = glm_config("rank", layers=3, ranks=8) | dict(n_routed_experts=16)


def chosen(folder, fields, card_gib, nodes=1, **settings):
    (folder / "config.json").write_text(json.dumps(fields))
    fixed = dict(tensor_parallel_size=8, kv_cache_dtype="fp8", gpu_memory_utilization=1)
    config = Config(model=str(folder), **fixed | settings)
    outline = read_outline(config)
    cards = [RankCard(f"node {rank * nodes // 8}", card_gib * GIB) for rank in range(8)]
    return resolve_dcp(config, outline.spec, outline.checkpoint, cards).decode_context_parallel_size


@pytest.mark.parametrize(
    ("card_gib", "settings", "dcp"),
    [
        (80, {}, 1),
        (18, {}, 2),
        (14, {}, 4),
        (10, {}, 8),  # No size is enough, so it takes the most.
        (18, dict(kv_cache_dtype="auto"), 4),
        (14, dict(max_num_seqs=4), 1),
        (14, dict(max_model_len="16k"), 1),
        (14, dict(kv_cache_tokens="2m"), 2),
        (10, dict(nodes=2), 4),
        (10, dict(decode_context_parallel_size=2), 2),
    ],
)
def test_it_takes_the_least_size_that_holds_a_fleet(tmp_path, card_gib, settings, dcp):
    assert chosen(tmp_path, GLM, card_gib, **settings) == dcp


@pytest.mark.parametrize(("kv_heads", "dcp"), [(8, 1), (4, 2), (2, 4)])
def test_gqa_is_split_only_between_the_ranks_that_hold_the_same_head(tmp_path, kv_heads, dcp):
    assert chosen(tmp_path, GQA | dict(num_key_value_heads=kv_heads), card_gib=9) == dcp


def test_groups_are_runs_of_neighbours():
    layout = ParallelLayout(tp=8, dcp=4)
    assert layout.groups("dcp") == [range(4), range(4, 8)]
    assert (layout.rank_in("dcp", 6), layout.rank_in("tp", 6)) == (2, 6)


@pytest.mark.parametrize("size", [0, 3, "some"])
def test_a_size_that_cannot_be_is_refused_by_name(size):
    with pytest.raises(ConfigError, match="decode_context_parallel_size"):
        Config.checked(model="m", tensor_parallel_size=4, decode_context_parallel_size=size)
