"""Prefills that are split by token and gather their keys, at sizes that suit a tiny model."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from braid.model import prefill


@contextmanager
def small_prefills(piece_keys=512, min_rows=16):
    """Every prefill is split, and gathers its keys if they fit. A few hundred keys take several pieces."""
    with mock.patch.multiple(prefill, MIN_ROWS=min_rows, PIECE_KEYS=piece_keys, QUERY_BYTE_COST=1000):
        yield


def count_ways(runner):
    """A counter that fills with (whether keys were gathered, whether the step also decodes) as prefills run."""
    ways, forward = Counter(), runner.program.forward

    def counted(key):
        if key.prefill_rows:
            ways[key.gather_keys, key.requests > 0] += 1
        forward(key)

    runner.program.forward = counted
    return ways
