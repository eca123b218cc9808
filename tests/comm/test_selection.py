"""Four ranks on simulated nodes go through the real selection of backends, with faults injected on one of them."""

import itertools
import logging
import threading
from dataclasses import replace
from datetime import timedelta
from logging.handlers import BufferingHandler
from unittest.mock import patch

import pytest
import torch
from torch.distributed.distributed_c10d import _set_pg_timeout

from braid.comm import selection
from braid.comm.backends import SymmMemBackend
from braid.config import ConfigError
from braid.ops.table import Ops
from tests.comm import emulated
from tests.comm.cases import Sum, Swap, verdicts
from tests.comm.emulated import StubFlashInferBackend, buffers, cards, needs_emulator, open_world
from tests.ranks import on_ranks

pytestmark = [needs_emulator, pytest.mark.timeout(600)]  # A missed deadline would otherwise hang.

WIDTH, FAULTY, DEADLINE_S = 128, 2, 1.0
FAST = ["one_shot", "two_shot", "swap"]
STAGES = {"compiling": "_compile", "allocating": "_allocate", "rendezvous": "_meet", "trial": "_add_norm"}
FLASHINFER_STAGES = ["compiling", "rendezvous", "trial"]


def outcome(rank, folder, short=(), wake=None, **options):
    """What each rank is left with. The stages named in `short` get a deadline that a test can wait for."""
    finish, log, result = selection.Task.finish, BufferingHandler(10), {}

    def hurried(task, seconds, stage, progress):
        finish(task, 0.1 if stage == "falling back" else DEADLINE_S if stage in short else seconds, stage, progress)

    logger = logging.getLogger("braid.workers.comm_setup")
    logger.handlers, logger.level = [log], logging.INFO
    with patch.object(selection.Task, "finish", hurried):
        try:
            world = open_world(rank, folder, WIDTH, **options)
        except ConfigError as error:
            world, result["error"] = rank.worlds[options.get("dcp", 1)], str(error)
    if wake:
        wake.set()
    for thread in threading.enumerate():
        if thread.name == "comm set-up":
            thread.join()
    cases = [Sum(world.tp, world.device, Ops(), 2, 1, WIDTH, exact=False), Swap(world.dcp, world.device, 2, 4, True)]
    for case in cases[: 1 + (world.dcp.size > 1)]:
        case.refill(), case.run(), case.check()
    result |= {name: [route.name for route in getattr(world, name).routes] for name in ("tp", "dcp")}
    result |= {"buffers": len(buffers), "log": " ".join(record.getMessage() for record in log.buffer)}
    assert set(verdicts(world, cases)) == {(0, 1)}
    return world.poll(result)


def injected(rank, folder, stage, fault, faulty_backend="symm_mem", **options):
    """A stalled rank wakes, and carries on with its stage, only after all have fallen back."""
    kind = SymmMemBackend if faulty_backend == "symm_mem" else StubFlashInferBackend
    wake, real, calls = threading.Event(), getattr(kind, STAGES[stage]), itertools.count()

    def faulty(backend, *arguments):
        if stage == "rendezvous":
            _set_pg_timeout(timedelta(seconds=DEADLINE_S + 0.5), arguments[0])
        if rank.rank == FAULTY and fault == "failure":
            raise OSError("injected")
        if rank.rank == FAULTY and fault == "stall":
            wake.wait()
        result = real(backend, *arguments)
        if rank.rank == FAULTY and fault == "wrong sum":
            result[1][-1, -1] += 1
        if rank.rank == FAULTY and fault == "one queued sum" and next(calls) == 20:  # The first 8 run singly.
            result[1][-1, -1] += 1
        if rank.rank == FAULTY and fault == "last bit":
            result[0].values.view(torch.int16)[-1, -1] ^= 1
        return result

    with patch.object(kind, STAGES[stage], faulty):
        return outcome(
            rank, folder, [f"{faulty_backend}: {stage}"] if fault in ("failure", "stall") else [], wake, **options
        )


def scenarios(rank, folder):
    two_nodes, crowded = cards(4, nodes=2), [replace(card, free_bytes=1000) for card in cards(4)]
    unlinked = [replace(card, peers=frozenset()) if number == 3 else card for number, card in enumerate(cards(4))]
    results = {
        "healthy": outcome(rank, folder, dcp=2),
        "nccl": outcome(rank, folder, backend="nccl"),
        "two nodes": outcome(rank, folder, dcp=2, on=two_nodes),
        "two nodes, by name": outcome(rank, folder, dcp=2, on=two_nodes, backend="symm_mem"),
        "no routes, by name": outcome(rank, folder, backend="symm_mem", one_shot=0, two_shot=0, swap=0),
        "one card unlinked": outcome(rank, folder, dcp=2, on=unlinked),
        "no kernels": outcome(rank, folder, unfit="the kernels do not run float32"),
        "no memory": outcome(rank, folder, on=crowded),
        "failure, by name": injected(rank, folder, "allocating", "failure", backend="symm_mem"),
    }
    with patch.object(emulated, "MULTICAST", 1):
        results["lost multicast"] = outcome(
            rank, folder, ["symm_mem with multicast: trial"], on=cards(4, switched=True)
        )
    with (
        patch.object(selection.metadata, "version", lambda name: "0.7.6"),
        patch.object(selection, "FlashInferBackend", StubFlashInferBackend),
    ):
        results["flashinfer"] = outcome(rank, folder, flashinfer=1024)
        for stage, fault in itertools.product(FLASHINFER_STAGES, ("failure", "stall")):
            results["flashinfer", stage, fault] = injected(rank, folder, stage, fault, "flashinfer", flashinfer=1024)
    with patch.object(selection.metadata, "version", lambda name: "0.7.6" if rank.rank != FAULTY else "0.8.0"):
        results["new flashinfer"] = outcome(rank, folder, flashinfer=1024)
        results["new flashinfer, by name"] = outcome(rank, folder, backend="flashinfer")
    with patch.object(torch, "__version__", f"2.{11 + (rank.rank == FAULTY)}"):
        results["two torches"] = outcome(rank, folder)
    faults = [(stage, fault) for stage in STAGES for fault in ("failure", "stall")]
    for stage, fault in [*faults, ("trial", "wrong sum"), ("trial", "one queued sum"), ("trial", "last bit")]:
        results[stage, fault] = injected(rank, folder, stage, fault)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_ranks(4, scenarios, tmp_path_factory.mktemp("buffers"))


def left_with(ranks):
    return [(rank["tp"], rank["dcp"], rank["buffers"]) for rank in ranks]


def test_linked_cards_get_every_route(results):
    assert left_with(results["healthy"]) == [(FAST, ["swap"], 2)] * 4
    assert "TP ranks 0 to 3 use one_shot to 1 KiB, two_shot to 2 KiB, swap" in results["healthy"][0]["log"]
    assert left_with(results["flashinfer"]) == [(["flashinfer", *FAST], [], 2)] * 4


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", ["failure", "stall"])
def test_a_fault_on_one_rank_at_any_stage_leaves_all_on_the_fallback_with_nothing_held(results, stage, fault):
    ranks = results[stage, fault]
    assert left_with(ranks) == [([], [], 0)] * 4
    cause = ranks[0]["log"].partition(f"Not symm_mem: {stage}: ")[2]
    assert cause == "rank 2 failed (OSError: injected)" if fault == "failure" else "2" in cause and "stalled" in cause


@pytest.mark.parametrize("stage", FLASHINFER_STAGES)
@pytest.mark.parametrize("fault", ["failure", "stall"])
def test_a_fault_at_any_of_flashinfers_stages_frees_its_workspace_and_leaves_our_routes(results, stage, fault):
    ranks = results["flashinfer", stage, fault]
    assert left_with(ranks) == [(FAST, [], 1)] * 4
    cause = ranks[0]["log"].partition(f"Not flashinfer: {stage}: ")[2]
    assert cause == "rank 2 failed (OSError: injected)" if fault == "failure" else "2" in cause and "stalled" in cause


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (("trial", "wrong sum"), "rank 2 failed (RuntimeError: one_shot and gloo disagree"),
        (("trial", "one queued sum"), "_shot and gloo disagree"),
        (("trial", "last bit"), "trial: the ranks differ"),
        ("two torches", "the ranks differ"),
        ("no kernels", "float32"),
        ("no memory", "MiB on each card"),
        ("nccl", "use gloo"),
    ],
)
def test_all_ranks_stay_on_the_fallback_and_say_why(results, scenario, reason):
    assert left_with(results[scenario]) == [([], [], 0)] * 4
    assert reason in results[scenario][0]["log"]


def test_groups_are_judged_apart(results):
    assert left_with(results["two nodes"]) == [([], ["swap"], 1)] * 4
    assert "the group spans 2 nodes" in results["two nodes"][0]["log"]
    assert left_with(results["one card unlinked"]) == [([], ["swap"], 1)] * 2 + [([], [], 0)] * 2


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [("lost multicast", "Not symm_mem with multicast: trial: ranks"), ("new flashinfer", "flashinfer-python is 0.8.0")],
)
def test_one_lanes_fault_leaves_the_next(results, scenario, reason):
    assert left_with(results[scenario]) == [(FAST, [], 1)] * 4
    assert reason in results[scenario][0]["log"]


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        ("two nodes", "spans 2 nodes"),
        ("failure", "injected"),
        ("new flashinfer", "0.8.0"),
        ("no routes", "all its routes off"),
    ],
)
def test_a_named_backend_that_cannot_run_is_an_error_on_every_rank(results, scenario, reason):
    for rank in results[f"{scenario}, by name"]:
        assert "cannot run" in rank["error"] and reason in rank["error"] and rank["buffers"] == 0
