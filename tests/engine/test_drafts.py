import random
from collections import Counter

import pytest

from braid.engine.drafts import PERIOD, DraftTuner


def run(tuner, rng, requests, acceptance, draft_cost):
    """The count taken most, and its share. Each step is observed only after the next is chosen, as in the engine."""
    taken, made, flying = Counter(), 5, None
    for _ in range(2 * PERIOD):
        drafts = tuner.choose(requests)
        if flying:
            tuner.observe(*flying)
        real = min(drafts, made)
        gained = [next((n for n in range(real) if rng.random() > acceptance), real) + 1 for _ in range(requests)]
        flying, made = (drafts, gained, (1 + draft_cost * drafts) * rng.uniform(0.98, 1.02)), drafts
        taken[drafts] += 1
    return taken.most_common(1)[0][0], max(taken.values()) / taken.total()


@pytest.mark.parametrize(("acceptance", "draft_cost", "best"), [(0.9, 0.1, 5), (0.7, 0.2, 3), (0.3, 0.2, 1)])
def test_it_settles_on_the_count_that_gives_most_tokens_a_second(acceptance, draft_cost, best):
    count, share = run(DraftTuner((1, 3, 5)), random.Random(0), 4, acceptance, draft_cost)
    assert count == best and share > 0.9


def test_batch_sizes_differ_and_a_change_of_text_is_followed():
    tuner, rng = DraftTuner((1, 3, 5)), random.Random(0)
    assert [run(tuner, rng, requests, 0.85, cost)[0] for requests, cost in ((2, 0.05), (32, 2))] == [5, 1]
    assert [run(tuner, rng, 8, acceptance, 0.1)[0] for acceptance in (0.1, 0.95)] == [1, 5]


def test_a_pinned_count_stays():
    assert run(DraftTuner((3,)), random.Random(0), 1, 0.1, 1) == (3, 1)
