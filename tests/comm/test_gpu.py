"""Every route on a real card, which the ranks share. They take turns on it, so each collective takes milliseconds."""

import random
import time
from unittest.mock import patch

import pytest
import torch

from braid.comm import gate
from braid.comm.lanes import FlashInferLane, SymmetricLane
from braid.ops.table import Ops
from braid.workers.fabric import accelerate
from tests.comm.cases import Sum, Swap, verdicts
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

WIDTH, ROWS = 6144, (1, 4, 20, 128, 129)
ROUTES = {"nccl": [], "symm_mem": ["one_shot", "two_shot", "swap"], "flashinfer": ["flashinfer"]}


def open_world(rank, backend, ops):
    config = rank.config("none", device="cuda", communication_backend=backend)
    return accelerate(config, rank.world(config), ops, WIDTH, 8192, str)


def cases_for(group, device, ops, rows, turn):
    """Through the group's one route. Kinds of sum take turns, so that few collectives meet them all."""
    name = group.routes[0].name if group.routes else "nccl"
    if name != "swap":
        parts, residual, fp8 = [(9, True, True), (1, True, False), (2, False, True)][turn % 3]
        yield Sum(group, device, ops, rows, parts if rows < 8192 else 1, WIDTH, residual, fp8, name.endswith("shot"))
    if name in ("swap", "nccl"):
        yield Swap(group, device, rows, 512, gather=turn % 2)


def every_route(rank, backend, replays):
    ops, began = Ops().use_kernels(), time.monotonic()
    world = open_world(rank, backend, ops)
    groups = [world.tp.with_routes([route]) for route in world.tp.routes] or [world.tp]
    eager, captured = [], []
    for number, group in enumerate(groups):
        most = group.routes[0].limit // (2 * WIDTH) if group.routes else max(ROWS)
        for turn, rows in enumerate(rows for rows in ROWS if rows <= most):
            eager += cases_for(group, world.device, ops, rows, turn + number + 1)
            captured += cases_for(group, world.device, ops, rows, turn + number)
        if group.routes and group.routes[0].name != "swap":  # Several rows for each block.
            eager += cases_for(group, world.device, ops, most, 1)
    beyond = world.tp.with_routes(world.tp.routes)
    eager.append(Sum(beyond, world.device, ops, 8192, 1, WIDTH, fp8=True, exact=False))
    eager += [Swap(beyond, world.device, 8192, 512, gather) for gather in (False, True)]
    for case in eager + captured:
        case.refill(), case.run(), case.check()
    torch.cuda.synchronize()

    graph, delays, ready = torch.cuda.CUDAGraph(), random.Random(0), time.monotonic()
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
        print(
            f"{backend} on {rank.size} ranks: {len(eager)} eager cases in {ready - began:.0f} s, then {replays} replays of {len(captured)} in {time.monotonic() - ready:.0f} s"
        )
    return results, [sorted(group.calls) for group in groups], beyond.calls


def check_routes(backend, results, ran, beyond):
    assert set(results) == {(0, 1)}, results
    assert ran == [[name] for name in ROUTES[backend] or ["nccl"]]
    assert beyond == {"nccl": 3}


@pytest.mark.parametrize("backend", ROUTES)
@pytest.mark.parametrize("size", [2, 4])
def test_each_route_equals_its_reference_eagerly_and_in_200_replays(size, backend):
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    check_routes(backend, *on_ranks(size, every_route, backend, 200))


def deserted(rank):
    """Rank 1 leaves each trial before its first kernel, so rank 0's kernels wait for data that never comes."""
    ops, left = Ops().use_kernels(), []

    def fail(*arguments):
        raise RuntimeError("injected")

    with patch.object(gate, "STAGE_S", 4), patch.object(gate, "_wind_up", noting(left)):
        if rank.rank == 1:
            FlashInferLane._add_norm = SymmetricLane._add_norm = fail
        world = open_world(rank, "auto", ops)
    torch.cuda.synchronize()
    case = Sum(world.tp, world.device, ops, 4, 1, WIDTH, exact=False)
    case.refill(), case.run(), case.check()
    return world.poll((dict(world.tp.calls), left)), verdicts(world, [case])


def noting(left, wind_up=gate._wind_up):
    def noted(lane, task):
        state = task.outcome[0]
        wind_up(lane, task)
        left.append((lane.name, state))

    return noted


def test_kernels_that_wait_for_a_failed_rank_are_ended_and_all_fall_back():
    pytest.importorskip("flashinfer")
    ranks, results = on_ranks(2, deserted)
    assert results == [(0, 1)]
    for (calls, left), state in zip(ranks, ("stalled", "failed"), strict=True):
        assert (calls, left) == ({"nccl": 1}, [("flashinfer", state), ("symm_mem", state)])
