import pytest

from braid.engine.chunk_size import LEAST_ROWS, STALL_S, ChunkSizer
from braid.engine.plan import Chunk


def seconds(rows, depth):
    """Close to GLM-5.2 on one rank: a row at 128k costs twice a shallow one."""
    return rows * 14e-6 * (1 + (depth + rows / 2) / 131072)


def prefill(pace, depth, rows):
    pace.observe([Chunk(1, depth, [0] * rows, None)], seconds(rows, depth))


@pytest.mark.parametrize("depth", [0, 20_000, 131_072, 1_000_000])
def test_a_turn_at_any_depth_keeps_to_the_stall_after_shallow_prompts_and_then_fills_it(depth):
    pace = ChunkSizer()
    assert pace.rows_at(depth) == LEAST_ROWS
    for _ in range(3):
        prefill(pace, 0, 8192)
        rows = pace.rows_at(depth)
        assert seconds(rows, depth) <= 1.05 * STALL_S
        prefill(pace, depth, rows)
    assert seconds(pace.rows_at(depth), depth) >= 0.9 * STALL_S


def test_a_short_step_is_no_evidence():
    pace = ChunkSizer()
    pace.observe([Chunk(1, 0, [0] * 1000, None)], STALL_S)
    pace.observe([Chunk(1, 0, [0] * 16, None)], STALL_S)
    assert pace.rows_at(0) == 1000
