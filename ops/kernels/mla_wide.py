"""MLA's absorbed queries for many heads, whose weights are larger than their rows.

A program takes one tile of weights into shared memory while its predecessor runs, and then passes many rows over it.
"""

import triton
import triton.language as tl

from braid.ops.kernels.launch import release, wait
from braid.ops.kernels.tiles import load_total

DEPTH = tl.constexpr(64)  # The inner dimension is loaded in steps of this, since a tile's sizes are powers of two.


@triton.jit
def _load_weights(
    weights: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """COUNT rows of a matrix [n, WIDTH], as one right operand for each STEP channels."""
    weights += tl.arange(0, COUNT)[None, :] * WIDTH + tl.arange(0, STEP)[:, None]
    tiles = ()
    for step in tl.static_range(WIDTH // STEP):
        tiles += (tl.load(weights + step * STEP),)  # type: ignore[assignment]
    return tiles


@triton.jit(do_not_specialize=["rows"])
def query(
    q: tl.tensor,
    absorb: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    q_row: tl.tensor,
    q_part: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """CHANNELS of one head's absorbed query, and the same share of its RoPE part, for every n-th tile of ROWS rows.

    Before it waits, it reads its weights.
    """
    part, head = tl.program_id(0), tl.program_id(1)
    tiles = _load_weights(absorb + (head * RANK + part * CHANNELS) * NOPE, CHANNELS, NOPE, DEPTH)
    PAIRS: tl.constexpr = ROPE // 2 * CHANNELS // RANK
    pair = part * PAIRS + tl.arange(0, PAIRS)[None, :]
    rope_channel = part * 2 * PAIRS + tl.arange(0, 2 * PAIRS)[None, :]
    channel = part * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    wait()
    release()
    for first_row in range(tl.program_id(2) * ROWS, rows, tl.num_programs(2) * ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        live = row < rows
        source = q + row * q_row + head * (NOPE + ROPE)
        target = out + (row.to(tl.int64) * HEADS + head) * (RANK + ROPE)
        cos = tl.load(rotation + row * ROPE + pair, live, other=0.0)
        sin = tl.load(rotation + row * ROPE + ROPE // 2 + pair, live, other=0.0)
        a, b = tl.split(tl.reshape(load_total(source + NOPE + rope_channel, q_part, live, PARTS), (ROWS, PAIRS, 2)))
        y = tl.zeros((ROWS, CHANNELS), tl.float32)
        for step in tl.static_range(NOPE // DEPTH):
            at = source + step * DEPTH + tl.arange(0, DEPTH)[None, :]
            x = tl.load(at, live, other=0.0) if PARTS == 1 else load_total(at, q_part, live, PARTS)
            y = tl.dot(x.to(absorb.dtype.element_ty), tiles[step], y)
        tl.store(target + channel, y, live)
        rotated = tl.join(a * cos - b * sin, a * sin + b * cos)
        tl.store(target + RANK + rope_channel, tl.reshape(rotated, (ROWS, 2 * PAIRS)), live)
