"""The kernels of collectives.cu, emulated in one process for each rank, and the plain collectives beside them."""

import random
import signal
import time

import pytest
import torch

from braid.comm.group import AllReduce, Group, Partial
from braid.ops.table import Ops
from braid.ops.tensors import Norm
from tests.comm.cases import Heads, Poisoned, Streams, Sum, Swap, verdicts
from tests.comm.emulated import cards, needs_emulator, open_world
from tests.ranks import on_ranks

# Rows, parts, splits, heads, dim, FP8. The last is too large for the route.
HEADS = [(2, 3, 9, 1, 256, True), (19, 1, 1, 3, 128, False), (70, 2, 2, 1, 256, True)]


def shuffled_calls(rank, folder, width, multicast):
    """Sizes and routes change from call to call, and one rank is late."""
    world, order = open_world(rank, folder, width, on=cards(rank.size, switched=multicast)), random.Random(0)
    signal.alarm(300)  # A kernel that waits for ever ends its rank.
    group, device, fp8 = world.tp, world.device, width % 128 == 0
    cases = [
        Sum(group, device, Ops(), rows, parts, width, residual, fp8 and rows % 2, exact=rows <= 8)
        for rows, parts, residual in [
            (1, 9, True),
            (3, 1, False),
            (4, 11, True),
            (5, 2, True),
            (8, 1, False),
            (9, 2, True),
        ]
    ]
    cases += [Poisoned(group, device, Ops(), rows, 1, width) for rows in (2, 5)]
    cases += [Streams(group, device, Ops(), rows, parts, width, rows <= 8) for rows, parts in [(3, 9), (7, 2), (9, 1)]]
    cases += [Swap(group, device, *shape, gather) for shape in [(1, 4), (3, 1400), (9, 1400)] for gather in (0, 1)]
    cases += [Heads(group, device, Ops(), *shape) for shape in HEADS]
    for case in order.sample(cases * 5, 5 * len(cases)):
        case.refill()
        if order.randrange(2 * rank.size) == rank.rank:
            time.sleep(0.005)
        case.run()
        case.check()
    return verdicts(world, cases), group.calls, group.routes[0].add_norm.func.__self__.name


def each_kind(rank, folder, kinds):
    return [shuffled_calls(rank, folder, *kind) for kind in kinds]


@needs_emulator
@pytest.mark.parametrize("size", [3, pytest.param(8, marks=pytest.mark.long)])
def test_every_route_equals_its_reference_and_ranks_hold_the_same_bits(tmp_path, size):
    kinds = [(1024, size == 8), (104, False), (104, True)]  # A cluster; and a warp that is not full.
    for (_, multicast), (results, calls, backend_name) in zip(
        kinds, on_ranks(size, each_kind, tmp_path, kinds), strict=True
    ):
        assert set(results) == {(0, 1)}, results
        assert calls == {"one_shot": 25, "two_shot": 20, "swap": 20, "heads": 20, "gloo": 30}
        assert backend_name == ("symm_mem with multicast" if multicast else "symm_mem")


@pytest.mark.parametrize(
    ("rows", "parts", "taken", "handed"), [(128, 9, "ours", 9), (129, 9, "library", 1), (128, 1, "library", 1)]
)
def test_up_to_128_rows_of_open_terms_go_to_the_kernel_that_sums_them(rows, parts, taken, handed):
    routes = [
        AllReduce(name, 1 << 20, lambda _, terms, *rest: terms, None, name == "ours") for name in ("library", "ours")
    ]
    group = Group(0, 2, routes=routes)
    terms = group.add_norm(Ops(), Partial(torch.ones(rows, parts, 8)), None, Norm(torch.ones(8), 1e-5), False)
    assert (group.calls, terms.shape[1], terms.sum()) == ({taken: 1}, handed, rows * parts * 8)
