import random

import pytest

from braid.engine.plan import Chunk, StepPlan
from braid.engine.step_time import LEAST_ROWS, PrefillBudget, StepParts, StepTimes

STEP_S = 0.1
EVERY_SIZE = list(range(16, 8193, 16))


def seconds(rows, depth, scale):
    """At a scale of 1, a row at 128k costs twice a shallow one."""
    return scale * (0.01 + rows * 14e-6 * (1 + (depth + rows / 2) / 131072))


def prefill(times, depth, rows, scale=1):
    times.observe(StepPlan(chunks=[Chunk(1, depth, [0] * rows, None)]), seconds(rows, depth, scale))


def rows_at(times, depth):
    return PrefillBudget(times.costs, STEP_S, 0, EVERY_SIZE).rows_at(depth)


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("depth", [0, 20_000, 131_072, 1_000_000])
def test_a_turn_at_any_depth_keeps_to_the_step_after_shallow_prompts_and_then_fills_it(depth, scale):
    times = StepTimes()
    for _ in range(3):
        prefill(times, 0, 8192, scale)
    for _ in range(12):
        rows = rows_at(times, depth)
        assert seconds(rows, depth, scale) <= 1.05 * STEP_S
        prefill(times, depth, rows, scale)
    assert seconds(rows_at(times, depth), depth, scale) >= 0.9 * STEP_S


def test_short_steps_and_a_hiccup_do_not_shrink_the_long_ones_for_good():
    times, rng = StepTimes(), random.Random(0)
    for step in range(300):
        depth = rng.randrange(200_000)
        prefill(times, depth, rng.choice([16, 200, 700, rows_at(times, depth)]), scale=1000 if step == 250 else 1)
    assert seconds(rows_at(times, 100_000), 100_000, 1) == pytest.approx(STEP_S, rel=0.1)


def test_prompts_share_one_steps_time_by_their_depths():
    budget = PrefillBudget(StepParts(0.02, 0.001, 2**-16, 2**-32), 0.03 + 2**-4, 10, EVERY_SIZE)
    assert (budget.rows_at(0), budget.rows_at(3 << 16)) == pytest.approx((4096, 1024), abs=16)
    budget.spend(3 << 16, 512)
    assert budget.rows_at(0) == pytest.approx(2048, abs=16) and not budget.exhausted


def test_a_step_that_is_too_slow_anyway_still_takes_some_rows():
    assert PrefillBudget(StepParts(1, 1, 1, 1), STEP_S, 1, EVERY_SIZE).rows_at(0) == LEAST_ROWS
