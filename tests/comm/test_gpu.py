"""Every route on a real card, which the ranks share. They take turns on it, so each collective takes milliseconds."""

import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

from braid.comm import selection
from braid.comm.backends import FlashInferBackend, SymmMemBackend, symmetric_words
from braid.comm.group import Partial
from braid.model.indexer import RowShare
from braid.ops.indexer import IndexQuery
from braid.ops.table import Ops
from braid.ops.tensors import Selection
from braid.workers.comm_setup import open_fast_routes
from tests.comm.cases import Heads, Streams, Sum, Swap, verdicts
from tests.ops.harness import scattered_batch
from tests.ops.selections import assert_same_selection, exact_cache, exact_query
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

WIDTH, ROWS = 6144, (1, 4, 20, 128, 129)
KINDS = (9, True, True), (1, True, False), (2, False, True)  # A sum's parts, and whether it has a residual and FP8.
ROUTES = {"nccl": [], "symm_mem": ["one_shot", "two_shot", "swap"], "flashinfer": ["flashinfer"]}


def open_world(rank, backend, ops, **settings):
    config = rank.config("none", device="cuda", communication_backend=backend, **settings)
    return open_fast_routes(config, rank.world(config), ops, WIDTH, 8192, str)


def cases_for(group, device, ops, rows, kinds=KINDS, gathers=(False, True)):
    """Through the group's one route."""
    name = group.routes[0].name if group.routes else "nccl"
    for parts, residual, fp8 in kinds if name != "swap" else ():
        yield Sum(group, device, ops, rows, parts, WIDTH, residual, fp8, name.endswith("shot"))
    if name not in ("swap", "nccl"):
        yield Streams(group, device, ops, rows, 9, WIDTH, name.endswith("shot"))
    for gather in gathers if name in ("swap", "nccl") else ():
        yield Swap(group, device, rows, 512, gather)
    if name == "swap":
        yield Heads(group, device, ops, rows, 4, max(1, 8 // rows), 8, 256, fp8=True)


def every_route(rank, backend, replays):
    ops = Ops().use_kernels()
    world = open_world(rank, backend, ops)
    groups = [world.tp.with_routes([route]) for route in world.tp.routes] or [world.tp]
    eager, captured = [], []
    for group in groups:
        most = group.routes[0].limit // (2 * WIDTH) if group.routes else max(ROWS)
        for turn, rows in enumerate(rows for rows in ROWS if rows <= most):
            eager += cases_for(group, world.device, ops, rows)
            # NCCL fuses nothing, and is slow between ranks that share a card, so there the kinds take turns.
            few = () if group.routes else ([KINDS[turn % 3]], [turn % 2])
            captured += cases_for(group, world.device, ops, rows, *few)
        if group.routes and group.routes[0].name != "swap":  # Several rows for each block.
            eager += cases_for(group, world.device, ops, most, KINDS[1:2])
        if not group.routes:  # Narrow, since NCCL goes through sockets between ranks that share a card.
            captured.append(Sum(group, world.device, ops, 8192, 1, 128, fp8=True, exact=False))
        if not group.routes or group.routes[0].name == "swap":
            captured += [Swap(group, world.device, 8192, 16, gather) for gather in (False, True)]
    beyond = world.tp.with_routes(world.tp.routes)
    eager.append(Sum(beyond, world.device, ops, 8192, 1, WIDTH, fp8=True, exact=False))
    eager += [Swap(beyond, world.device, 8192, 2048 // rank.size, gather) for gather in (False, True)]
    for case in eager + captured:
        case.refill(), case.run(), case.check()
    torch.cuda.synchronize()

    graph, delays, began = torch.cuda.CUDAGraph(), random.Random(0), time.monotonic()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for case in captured:
            case.run()
    for _ in range(replays):
        for case in captured:
            case.refill()
        late, cycles = delays.randrange(rank.size), delays.randrange(20_000_000)
        if late == rank.rank:
            torch.cuda._sleep(cycles)
        graph.replay()
        for case in captured:
            case.check()
    results = verdicts(world, eager + captured)
    if rank.rank == 0:
        print(f"{backend}, {rank.size} ranks: {replays} replays of {len(captured)} in {time.monotonic() - began:.0f} s")
    return results, [sorted(group.calls) for group in groups], beyond.calls


def check_routes(backend, results, ran, beyond):
    assert set(results) == {(0, 1)}, results
    assert ran == [["heads", name] if name == "swap" else [name] for name in ROUTES[backend] or ["nccl"]]
    assert beyond == {"nccl": 3}


@pytest.mark.parametrize("backend", ROUTES)
@pytest.mark.parametrize("size", [2, 4])
def test_each_route_equals_its_reference_eagerly_and_in_200_replays(size, backend):
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    check_routes(backend, *on_ranks(size, every_route, backend, 200))


@pytest.mark.parametrize("backend", ["symm_mem", "flashinfer"])
def test_eight_ranks_do_likewise_in_10_replays(backend):
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    check_routes(backend, *on_ranks(8, every_route, backend, 10))


def deserted(rank, method):
    """Rank 1 fails as each candidate's `method` begins, so rank 0 waits for it in a kernel, or in a rendezvous."""
    wind_up, closed = selection._wind_up, []

    def noted(candidate, task):
        wind_up(candidate, task)
        closed.append(candidate.name)

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(selection, STAGE_S=5, _wind_up=noted))
        for candidate in (FlashInferBackend, SymmMemBackend) if rank.rank == 1 else ():
            patches.enter_context(patch.object(candidate, method, side_effect=RuntimeError("injected")))
        world = open_world(rank, "auto", Ops().use_kernels())
    torch.cuda.synchronize()
    case = Sum(world.tp, world.device, Ops(), 4, 1, WIDTH, exact=False)
    case.refill(), case.run(), case.check()
    return world.poll((dict(world.tp.calls), closed)), verdicts(world, [case])


@pytest.mark.parametrize("method", ["_meet", "_add_norm"])
def test_a_rank_that_waits_for_a_failed_one_is_freed_and_both_fall_back(method):
    pytest.importorskip("flashinfer")
    assert on_ranks(2, deserted, method) == ([({"nccl": 1}, ["flashinfer", "symm_mem"])] * 2, [(0, 1)])


def pool_bytes(rank):
    """What graphs of 4 and of 40 sublayers keep, with every sublayer's terms in a new tensor."""
    ops, sizes = Ops().use_kernels(), []
    world = open_world(rank, "symm_mem", ops)
    case = Sum(world.tp, world.device, ops, 128, 9, WIDTH)
    for sublayers in (4, 40):
        graph, stream = torch.cuda.CUDAGraph(), case.residual
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            before = torch.cuda.memory_reserved()
            for _ in range(sublayers):
                stream = world.tp.add_norm(ops, Partial(case.terms[0].clone()), stream, case.norm, True)[1]
            sizes.append(torch.cuda.memory_reserved() - before)
    return sizes


def test_the_graph_pool_does_not_grow_with_the_layers():
    few, many = on_ranks(2, pool_bytes)
    assert 0 < few == many


def test_the_benchmark_writes_a_table_that_ranks_then_follow(tmp_path):
    file = tmp_path / "crossovers.json"
    options = ["--tensor-parallel-size=2", "--ranks-per-gpu=2", "--max-rows=2", f"--output={file}"]
    subprocess.run([sys.executable, "-m", "braid.cli", "bench", "comm", *options], check=True)
    [row] = json.loads(file.read_text())["crossovers"]
    assert (row["gpu"], row["ranks"]) == (torch.cuda.get_device_name(), 2)
    wanted = {name: row[name] for name in ("flashinfer", "one_shot", "two_shot", "swap") if row[name]}
    assert on_ranks(2, limits, str(file)) == wanted


def limits(rank, file):
    world = open_world(rank, "auto", Ops().use_kernels(), communication_crossovers=file)
    return {route.name: route.limit for route in world.tp.routes}


def test_a_new_buffer_keeps_what_another_stream_writes_while_the_default_one_is_busy():
    torch.cuda._sleep(100_000_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        words = symmetric_words(1 << 20, torch.device("cuda:0")).fill_(-1)
    torch.cuda.synchronize()
    assert bool((words == -1).all())


@pytest.mark.parametrize("group", [1, 4])
def test_the_indexers_kernels_select_the_same_keys_share_by_share(group):
    torch.manual_seed(0)
    batch, size = scattered_batch([(1000 * n + 7, group) for n in range(11)], group, 64)
    query, cache, ops = exact_query(11 * group, 32, 128), exact_cache(size, 128), Ops().use_kernels()
    shares = [RowShare(batch, holder, 4) for holder in range(4)]
    parts = [ops.index_select(IndexQuery(*(x[s.rows] for x in query)), cache, s.batch, 2048, s.overlap) for s in shares]
    joined = Selection(*(shares[0].join(torch.stack(field)) for field in zip(*parts, strict=True)))
    assert_same_selection(joined, Ops.index_select(query, cache, batch, 2048))
