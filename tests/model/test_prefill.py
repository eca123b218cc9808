"""Prefills that are split by token or gather their keys, against transformers."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from braid.comm.group import Group
from braid.comm.world import World
from braid.config import Config
from braid.model.families import read_spec
from braid.model.prefill import MAX_PIECES, PIECE_KEYS, PrefillLayout
from braid.ops.tensors import FP8
from braid.workers.memory import choose_sizes
from tests import make_checkpoint
from tests.checkpoints import tiny_model
from tests.model.workloads import SETTINGS, check, prompt, request, workload
from tests.prefill_ways import count_ways, small_prefills
from tests.ranks import on_ranks


def twins(rank):
    """The second prompt's cache hit is on a block that the first fills in the same step."""
    block_tokens = rank.leader.scheduler.info.block_tokens
    shared = prompt(block_tokens + 1, 20)  # A hash covers the token after its block.
    requests = [request("first twin", [*shared, 1]), request("second twin", [*shared, 2, 3])]
    return list(zip(requests, rank.generate(requests), strict=True))


def workload_with_twins(rank, hit):
    pairs = twins(rank)
    more, stats = workload(rank, hit)
    return pairs + more, stats


def run_case(rank, model, dcp, hit, split=True):
    drafts = 2 if read_spec(model).draft else 0
    unsplit = mock.patch.object(PrefillLayout, "splits", PrefillLayout.splits if split else lambda *_: False)
    with small_prefills(piece_keys=128), unsplit:
        settings = SETTINGS | dict(kv_cache_tokens=max(1536, 512 * dcp), num_speculative_tokens=drafts)
        runner = rank.runner(model, dcp, **settings)
        ways = count_ways(runner)
        return rank.drive(runner, partial(workload_with_twins, hit=hit)), ways


def run_cases(rank, cases):
    return {name: run_case(rank, *case) for name, case in cases.items()}


@pytest.fixture(scope="module")
def cases(tiny, tmp_path_factory):
    """The model, its DCP size, the length of a cache hit, and whether it may be split."""
    dense = {name: tiny_model(tmp_path_factory.mktemp(name), name) for name in ("deepseek_v3", "qwen3_5_moe")}
    return {
        "sparse": (tiny, 2, 128),
        "sparse without DCP": (tiny, 1, 128),
        "sparse, not split": (tiny, 2, 128, False),
        "dense MLA": (dense["deepseek_v3"], 2, 128),
        "GQA between recurrent layers": (dense["qwen3_5_moe"], 2, 128),
    }


@pytest.fixture(scope="module")
def results(cases):
    return on_ranks(4, run_cases, cases)


@pytest.mark.parametrize(
    "name", ["sparse", "sparse without DCP", "sparse, not split", "dense MLA", "GQA between recurrent layers"]
)
def test_four_ranks_match_transformers(cases, results, name):
    model, dcp, hit, *_ = cases[name]
    result, ways = results[name]
    check(model, [result], hit, recurrent="recurrent" in name)
    assert {gathered for gathered, _ in ways} == {False, dcp > 1}


def test_eight_ranks_that_share_out_every_key_match_transformers(tiny):
    result, ways = on_ranks(8, run_case, tiny, 8, 512)
    check(tiny, [result])
    assert {gathered for gathered, _ in ways} == {False, True}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """GLM-5.2's attention, with all 64 heads."""
    folder = make_checkpoint.write_checkpoint("tiny", tmp_path_factory.mktemp("glm"), 4)
    spec = read_spec(folder)
    attention = replace(spec.layers[0].attention, heads=64, kv_rank=512, rope_dim=64)
    return replace(spec, max_positions=1 << 20, layers=(replace(spec.layers[0], attention=attention),))


def layout_of(spec, tp=8, dcp=8, **settings):
    config = Config(model="none", tensor_parallel_size=tp, decode_context_parallel_size=dcp, **settings)
    world = World(torch.device("cuda"), Group(0, tp), Group(0, dcp))
    return PrefillLayout.choose(spec, world, choose_sizes(config, spec, world.device), torch.bfloat16, FP8), world


def test_a_chunk_moves_whichever_is_cheaper(glm):
    layout, _ = layout_of(glm)
    assert layout.gathers_keys(8192, [1 << 20]) and layout.gathers_keys(512, [100_000])
    assert layout.gathers_keys(2048, [110_000] * 3)
    assert not layout.gathers_keys(512, [1 << 20]) and not layout.gathers_keys(256, [100_000] * 16)
    assert not layout.gathers_keys(8192, [100_000] * 30), "they do not fit in the pieces"


def test_the_room_for_keys_is_bounded_whatever_the_context(glm):
    longest, _ = layout_of(replace(glm, max_positions=1 << 24))
    assert (longest.piece_keys, longest.max_pieces) == (PIECE_KEYS, MAX_PIECES)
    short, _ = layout_of(glm, max_model_len=1000, max_num_seqs=4)
    assert (short.piece_keys, short.max_pieces) == (4096, 1)


def test_gpus_that_cannot_map_each_other_keep_whole_rows_and_move_queries(glm):
    layout, world = layout_of(glm)
    plain = layout.limited_to(world)
    assert layout.splits(8192) and not plain.splits(8192) and not plain.gathers_keys(8192, [8192])
