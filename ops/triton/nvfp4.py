"""The MoE with NVFP4 experts, whose codes become bfloat16 in registers on their way into the tensor cores.

A word holds four columns. Each of the four gets a product of its own, so the inputs are reordered to match.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.moe import Router
from braid.ops.nvfp4 import Packed
from braid.ops.tensors import Terms
from braid.ops.triton.experts import Visits, find_tile, tile_visits
from braid.ops.triton.launch import INTERPRETED, launch, release, wait
from braid.ops.triton.moe import group
from braid.ops.triton.tiles import load_total

SPAN = tl.constexpr(1024)  # Channels for one program of `_prepare`.
# A code's bits, as a bfloat16, are its value times 2^-126. The scales make up for as much of that as they can hold.
RAISED = tl.constexpr(2.0**119)
REST = tl.constexpr(2.0**7)
WIDEN = tl.constexpr(
    """{ .reg .b32 a, b, c;
    and.b32 a, $4, 0x81C081C0; mul.rn.bf16x2 $0, a, $5;
    shl.b32 a, $4, 3; and.b32 a, a, 0x81C081C0; mul.rn.bf16x2 $1, a, $5;
    shl.b32 a, $4, 6; and.b32 a, a, 0x81C081C0; mul.rn.bf16x2 $2, a, $5;
    shl.b32 a, $4, 1; and.b32 a, a, 0x80008000; shr.b32 b, $4, 5; lop3.b32 a, b, 0x01000100, a, 0xEA;
    shr.b32 c, $4, 4; lop3.b32 a, c, 0x00C000C0, a, 0xEA; mul.rn.bf16x2 $3, a, $5; }"""
)


class Plan(NamedTuple):
    rows: int  # Visits in a tile.
    lines: int  # Weight rows in one product.
    words: int  # Words of each of them.
    stages: int
    warps: int
    turns: int  # Products, one after another, in a program of the down projection.


@triton.jit
def _column(place: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Which input belongs at each place: first the first column of every packed word, and so on."""
    return place % (WIDTH // 4) * 4 + place // (WIDTH // 4)


@triton.jit
def _widen(words: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """The four weights in each word, over REST. It is exact: a code has 2 significant bits and a scale 4."""
    scales = scales.to(tl.float32) * RAISED
    if not INTERPRETED:
        scales = scales.to(tl.bfloat16)
    scales = scales[:, :, None].broadcast_to(words.shape[0], words.shape[1] // 4, 4).reshape(words.shape)
    if INTERPRETED:
        x = words.to(tl.int32)
        weights: tl.tuple = ()
        last = (x << 1 & 0x8000) | (x >> 5 & 0x100) | (x >> 4 & 0xC0)
        for i in tl.static_range(4):
            bits = ((x << 3 * i if i < 3 else last) & 0x81C0) << 16
            weights += ((bits.to(tl.float32, bitcast=True) * scales).to(tl.float16),)
        return weights
    else:
        return tl.inline_asm_elementwise(
            WIDEN, "=r,=r,=r,=r,r,r", [words, scales], (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2
        )


@triton.jit
def _product(
    x: tl.tensor,
    live: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """Those lines of one expert's weights, times the reordered inputs that start at x: [lines, visits]."""
    word, scale = tl.arange(0, WORDS)[None, :], tl.arange(0, WORDS // 4)[None, :]
    total = tl.zeros((line.shape[0], x.shape[0]), tl.float32)
    for first in range(0, DEPTH // 4, WORDS):
        codes = tl.load(words + line[:, None] * (DEPTH // 4) + first + word)
        weights = _widen(codes, tl.load(scales + line[:, None] * (DEPTH // 16) + first // 4 + scale))
        for i in tl.static_range(4):
            total = tl.dot(
                weights[i], tl.load(x[:, None] + i * (DEPTH // 4) + first + word, live[:, None], 0.0).T, total
            )
    return total * REST


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _prepare(
    x: tl.tensor,
    reordered: tl.tensor,
    shared: tl.tensor,
    shares: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Reorder a row's inputs, and put the shared experts' output in its last slot."""
    release()
    wait()
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    live = (place < HIDDEN) & (tl.load(positions + row) >= 0)
    tl.store(reordered + row * HIDDEN + place, tl.load(x + row * HIDDEN + _column(place, HIDDEN), live), live)
    if shared is not None:
        last = row * SLOTS + SLOTS - 1
        total = load_total(shared + row * PARTS * HIDDEN + place, HIDDEN, live, PARTS)
        tl.store(out + last * HIDDEN + place, total * tl.load(shares + last), live)


@triton.jit(do_not_specialize=["rows"])
def _gate_up(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    counters: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """SiLU(gate) * up for one tile of visits, already reordered for the down projection."""
    wait()
    release()
    expert, start = find_tile(counters, tl.program_id(1), EXPERTS, LANES, ROWS)
    if expert < EXPERTS:
        visit, live = tile_visits(counters, members, expert, start, rows, ROWS)
        first, n = tl.program_id(0) * (LINES // 2), tl.arange(0, LINES)
        line = n // 8 % 2 * WIDTH + _column(first + n // 16 * 8 + n % 8, WIDTH)  # A thread holds lines 8 apart.
        offset = expert.to(tl.int64) * 2 * WIDTH * (HIDDEN // 16)
        both = _product(x + visit // SLOTS * HIDDEN, live, words + 4 * offset, scales + offset, line, HIDDEN, WORDS)
        gate, up = both.reshape(LINES // 16, 2, 8, ROWS).permute(3, 0, 2, 1).reshape(ROWS, LINES // 2, 2).split()
        gate, up = gate * tl.load(factors + 2 * expert), up * tl.load(factors + 2 * expert + 1)
        at = visit[:, None] * WIDTH + first + tl.arange(0, LINES // 2)[None, :]
        tl.store(out + at, gate * tl.sigmoid(gate) * up, live[:, None])


@triton.jit(do_not_specialize=["rows", "turns"])
def _down(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    counters: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    turns: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """The weighted down product for one tile of visits. The routing was complete before the last kernel's release."""
    release()
    expert, start = find_tile(counters, tl.program_id(1), EXPERTS, LANES, ROWS)
    if expert < EXPERTS:
        visit, live = tile_visits(counters, members, expert, start, rows, ROWS)
        share = tl.load(shares + visit, live, 0.0, cache_modifier=".cg") * tl.load(factors + expert)
        offset, first = expert.to(tl.int64) * HIDDEN * (WIDTH // 16), tl.program_id(0) * turns * LINES
        wait()
        for top in tl.range(first, tl.minimum(first + turns * LINES, HIDDEN), LINES, flatten=True):
            line = top + tl.arange(0, LINES)
            total = _product(x + visit * WIDTH, live, words + 4 * offset, scales + offset, line, WIDTH, WORDS)
            tl.store(out + visit.to(tl.int64)[None, :] * HIDDEN + line[:, None], total * share[None, :], live[None, :])
    else:
        wait()


def _plan(load: float) -> Plan:
    """`load` is an expert's mean number of visits."""
    if load <= 4:
        return Plan(8, 128, 64, 3, 4, 4)
    if load <= 24:
        return Plan(16, 64, 64, 4, 4, 8)
    return Plan(128, 128, 32, 3, 8, 8)


def _fitting(most: int, size: int) -> int:
    """The largest power of two, up to `most`, that divides `size`."""
    return min(most, size & -size)


def moe_nvfp4(
    x: Tensor, router: Router, gate_up: Packed, down: Packed, shared: Terms | None, positions: Tensor
) -> Terms:
    (rows, hidden), experts, width = x.shape, len(down.words), 4 * down.words.shape[2]
    slots, routed = router.top_k + (shared is not None), rows * router.top_k
    plan, visited = _plan(routed / experts), min(routed, experts)
    tiles = min(visited + (routed - visited) // plan.rows, visited * triton.cdiv(rows, plan.rows))
    counters, members = (x.new_empty(experts + 1, *shape, dtype=torch.int32) for shape in ((), (rows,)))
    visits = Visits(counters, members, x.new_empty(rows, slots, dtype=torch.float32))
    out, reordered, inner = x.new_empty(rows, slots, hidden), torch.empty_like(x), x.new_empty(rows * slots, width)
    group(x, router, positions, visits, out)

    assert shared is None or shared.is_contiguous()
    sizes = 0 if shared is None else shared.shape[1], slots, hidden
    grid = rows, triton.cdiv(hidden, SPAN.value)
    launch(_prepare, grid, x, reordered, shared, visits.shares, positions, out, *sizes)

    tiling = experts, triton.next_power_of_2(experts), plan.rows
    options = dict(num_warps=plan.warps, num_stages=plan.stages)
    lines, words = _fitting(plan.lines, 2 * width), _fitting(plan.words, hidden // 4)
    arguments = reordered, *gate_up, counters, members, inner, rows, hidden, width, slots, *tiling, lines, words
    launch(_gate_up, (2 * width // lines, tiles), *arguments, **options)

    lines, words = _fitting(plan.lines, hidden), _fitting(plan.words, width // 4)
    grid = triton.cdiv(hidden, lines * plan.turns), tiles
    launch(_down, grid, inner, *down, *visits, out, rows, plan.turns, hidden, width, *tiling, lines, words, **options)
    return out
