"""Prefills that are split by token or gather their keys, against transformers."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from braid.comm import dcp as comm_dcp
from braid.comm.group import Group
from braid.comm.world import World
from braid.config import PAGE_TOKENS, Config
from braid.model.families import read_spec
from braid.model.prefill import MAX_PIECES, PIECE_KEYS, PrefillLayout
from braid.ops.tensors import FP8
from braid.workers.memory import choose_sizes
from tests import make_checkpoint
from tests.checkpoints import oracle_logprobs, tiny_model
from tests.model.workloads import SETTINGS, check, prompt, request, workload
from tests.prefill_ways import count_ways, small_prefills
from tests.ranks import on_ranks

SPARSE_BLOCKS = dict(
    hidden_size=128, intermediate_size=1024, moe_intermediate_size=256, q_lora_rank=128, kv_lora_rank=128,
    qk_nope_head_dim=112, v_head_dim=128, index_head_dim=128, index_n_heads=16, index_topk=128,
)  # fmt: skip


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


class Case(NamedTuple):
    model: Path
    dcp: int
    split: bool = True
    narrow: bool = False  # Even a few rows' queries travel as many do: unabsorbed, in slices, after a shared top-k.
    settings: dict | None = None

    @property
    def hit(self):
        """The length of the workload's cache hit."""
        return max(128, PAGE_TOKENS * self.dcp)


def run_case(rank, case):
    settings = SETTINGS | dict(kv_cache_tokens=max(1536, 512 * case.dcp)) | (case.settings or {})
    with ExitStack() as patches:
        patches.enter_context(small_prefills(piece_keys=128))
        if not case.split:
            patches.enter_context(mock.patch.object(PrefillLayout, "splits", lambda *_: False))
        if case.narrow:
            patches.enter_context(mock.patch.multiple(comm_dcp, MIN_NARROW_ROWS=1, MIN_SHARED_ROWS=1, SLICE_BYTES=4096))
        drafts = 2 if read_spec(case.model).draft else 0
        runner = rank.runner(case.model, case.dcp, num_speculative_tokens=drafts, **settings)
        ways = count_ways(runner)
        return rank.drive(runner, partial(workload_with_twins, hit=case.hit)), ways


def run_cases(rank, cases):
    return {name: run_case(rank, case) for name, case in cases.items()}


def check_case(case, result, ways, recurrent=False):
    check(case.model, [result], case.hit, recurrent)
    assert {gathered for gathered, _ in ways} == {False, case.dcp > 1}
    assert ways[case.dcp > 1, True], "no mixed step took this way"
    _, second_twin = result[0][1]
    assert recurrent or second_twin.cached_tokens == PAGE_TOKENS * case.dcp


@pytest.fixture(scope="module")
def cases(short, tmp_path_factory):
    dense = {name: tiny_model(tmp_path_factory.mktemp(name), name) for name in ("deepseek_v3", "qwen3_5_moe")}
    return {
        "sparse": Case(short, 2, narrow=True, settings=dict(expert_parallel_size=2)),
        "sparse without DCP": Case(short, 1),
        "sparse, not split": Case(short, 2, split=False),
        "dense MLA": Case(dense["deepseek_v3"], 2),
        "GQA between recurrent layers": Case(dense["qwen3_5_moe"], 2),
    }


@pytest.fixture(scope="module")
def results(cases):
    return on_ranks(4, run_cases, cases)


@pytest.mark.parametrize(
    "name", ["sparse", "sparse without DCP", "sparse, not split", "dense MLA", "GQA between recurrent layers"]
)
def test_four_ranks_match_transformers(cases, results, name):
    check_case(cases[name], *results[name], recurrent="recurrent" in name)


def test_eight_ranks_that_share_out_every_key_match_transformers(short):
    case = Case(short, 8)
    check_case(case, *on_ranks(8, run_case, case))


@pytest.mark.long
def test_eight_ranks_match_transformers_on_the_other_paths(tmp_path):
    sparse = tiny_model(tmp_path / "sparse", "deepseek_v32")
    cases = {
        "narrow, with expert parallelism": Case(sparse, 8, narrow=True, settings=dict(expert_parallel_size=4)),
        "two DCP groups": Case(sparse, 4),
        "two DCP groups, narrow": Case(sparse, 4, narrow=True),
        "dense MLA": Case(tiny_model(tmp_path / "mla", "deepseek_v3"), 8, narrow=True),
        "GQA": Case(tiny_model(tmp_path / "gqa", "qwen3", num_key_value_heads=1), 8, narrow=True),
    }
    for name, result in on_ranks(8, run_cases, cases).items():
        check_case(cases[name], *result)


def split_and_whole(rank, model, dcp):
    """With FP8 weights, a short prompt decodes beside a long one's chunks."""
    requests = [
        request("short", prompt(5, 0), 3, prompt_logprobs=0),
        request("long", prompt(260, 1), prompt_logprobs=0),
    ]
    results = []
    for splits in (PrefillLayout.splits, lambda *_: False):
        with small_prefills(), mock.patch.object(PrefillLayout, "splits", splits):
            runner = rank.runner(model, dcp, quantization="fp8", dtype="bfloat16", num_speculative_tokens=0, **SETTINGS)
            ways = count_ways(runner)
            outputs = rank.drive(runner, lambda rank: rank.generate(requests))
        assert ways[True, True], "no mixed step gathered its keys"
        results.append(outputs)
    return requests, results


def mean_error(model, requests, outputs):
    errors = []
    for asked, output in zip(requests, outputs, strict=True):
        ids = asked.prompt + output.tokens
        want = oracle_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
        errors.append(torch.tensor([logprob.value for logprob in output.prompt_logprobs + output.logprobs]) - want)
    return torch.cat(errors).abs().mean()


@pytest.mark.long
@pytest.mark.parametrize(("tp", "dcp"), [(4, 2), (8, 8)])
def test_with_fp8_weights_a_split_pass_is_as_close_to_transformers_as_whole_rows_are(tmp_path, tp, dcp):
    """Codes and scales then travel in place of values. FP8's rounding rules out a bound of 1e-3."""
    model = tiny_model(tmp_path, "deepseek_v32", **SPARSE_BLOCKS)
    requests, results = on_ranks(tp, split_and_whole, model, dcp)
    split, whole = (mean_error(model, requests, outputs) for outputs in results)
    print(f"mean error: {split:.3f} split, and {whole:.3f} whole")
    assert split <= 1.5 * whole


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
    assert layout.limited_to(replace(world, dcp=Group())).splits(8192), "without DCP the library carries the rows"
