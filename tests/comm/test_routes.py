"""The kernels of mesh.cu, emulated in one process for each rank, and the plain collectives that they stand in for."""

import random
import time

from braid.ops.table import Ops
from tests.comm.cases import Sum, Swap, verdicts
from tests.comm.simulated import needs_emulator, open_world
from tests.ranks import on_ranks


def shuffled_calls(rank, folder, width):
    """Sizes and routes change from call to call, and one rank is late."""
    world, order = open_world(rank, folder, width), random.Random(0)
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
    cases += [Swap(group, device, *shape, gather) for shape in [(1, 4), (3, 1400), (9, 1400)] for gather in (0, 1)]
    for case in order.sample(cases * 5, 5 * len(cases)):
        case.refill()
        if order.randrange(2 * rank.size) == rank.rank:
            time.sleep(0.005)
        case.run()
        case.check()
    return verdicts(world, cases), group.calls


def both_widths(rank, folder):
    return [shuffled_calls(rank, folder, width) for width in (1024, 104)]  # A cluster; and a warp that is not full.


@needs_emulator
def test_every_route_equals_its_reference_and_ranks_hold_the_same_bits(tmp_path):
    for results, calls in on_ranks(3, both_widths, tmp_path):
        assert set(results) == {(0, 1)}, results
        assert calls == {"one_shot": 15, "two_shot": 10, "swap": 20, "gloo": 15}
