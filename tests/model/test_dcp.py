"""Ways in which decode context parallelism is known to fail."""

import pytest

from braid.comm import dcp as comm_dcp
from braid.config import Config
from braid.model.checkpoint import Checkpoint
from braid.model.context import nbytes
from braid.model.families import read_spec
from braid.protocol import Request, Sampling
from tests.checkpoints import tiny_model
from tests.model.outputs import assert_same
from tests.model.published import planned
from tests.model.workloads import prompt
from tests.ranks import on_ranks

SETTINGS = dict(num_speculative_tokens=2, max_num_batched_tokens=128, kv_cache_tokens=1024, max_model_len=800)


def ask(rank, *prompts):
    return rank.generate([Request(str(n), p, 4, Sampling(temperature=0), logprobs=0) for n, p in enumerate(prompts)])


def history(rank):
    story = prompt(600, 10)
    outputs = {"tiny": ask(rank, story[:1], story[:2], story[:3]), "first": ask(rank, story)}
    outputs["again"], outputs["one more"] = ask(rank, story), ask(rank, story[:513])
    for seed in range(11, 15):
        ask(rank, prompt(600, seed))
    return outputs | {"late": ask(rank, story)}


def histories(rank, model, dcp):
    if dcp > 1:  # Only in the ranks' own processes. A chunk's queries then travel in two slices.
        comm_dcp.SLICE_BYTES = 100_000
    plain = rank.runner(model, dcp, **SETTINGS)
    layers = plain.step.model.attentions  # The MTP layer's is among them.
    stores = [store for mla in layers for store in mla.cache] + [mla.indexer.cache for mla in layers if mla.indexer]
    outputs = rank.drive(plain, history)
    fp8 = rank.drive(
        rank.runner(model, min(dcp, 2), kv_cache_dtype="fp8", **SETTINGS), lambda r: ask(r, prompt(320, 9))
    )
    return outputs, fp8, plain.info, nbytes(*stores)


@pytest.fixture(scope="module")
def alone(short):
    return on_ranks(1, histories, short, 1)


@pytest.fixture(scope="module")
def sharded(short):
    return on_ranks(4, histories, short, 4)


@pytest.mark.parametrize("case", ["tiny", "one more"])
def test_a_rank_with_no_keys_or_no_new_ones_adds_nothing(alone, sharded, case):
    assert_same(sharded[0][case], alone[0][case])


def test_the_prefix_cache_works_with_dcp_and_drafts(sharded):
    assert sharded[0]["again"][0].cached_tokens == sharded[0]["one more"][0].cached_tokens == 512
    assert_same(sharded[0]["again"], sharded[0]["first"])


def test_the_first_answer_returns_after_the_pool_was_filled_twice(alone, sharded):
    assert sharded[0]["late"][0].cached_tokens == 0
    assert_same(sharded[0]["late"], alone[0]["first"])


def test_fp8_kv_over_several_chunks_is_close_to_no_dcp(alone, sharded):
    assert_same(sharded[1], alone[1], tolerance=0.05)  # A sum's order can move a value across an FP8 step.


def test_dcp_4_holds_the_same_tokens_in_a_quarter_of_each_ranks_memory(alone, sharded):
    (*_, one, one_bytes), (*_, four, four_bytes) = alone, sharded
    assert one.blocks * one.block_tokens == four.blocks * four.block_tokens == 1024
    assert one_bytes == 4 * four_bytes


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_with_2_kv_heads_at_tp4_dcp_2_doubles_the_tokens_that_fit(tmp_path, kv_cache_dtype):
    folder = tiny_model(tmp_path, "qwen3")

    def capacity(dcp):
        config = Config(
            model=str(folder), tensor_parallel_size=4, decode_context_parallel_size=dcp, kv_cache_dtype=kv_cache_dtype
        )
        sizes = planned(config, read_spec(folder), Checkpoint.open(folder), memory=1 << 27)[1]
        return sizes.blocks * sizes.block_tokens

    assert capacity(2) == 2 * capacity(1)
