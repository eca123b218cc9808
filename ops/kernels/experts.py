"""The experts' two GEMMs, over tiles of the rows that visit one expert.

These kernels serve few rows, and every case that experts_wide.cu does not.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from braid.ops import tensors
from braid.ops.kernels.gemm import add_dot
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import BLOCK, REGISTERS, dot_fp8, quantize, swiglu
from braid.ops.kernels.visits import Visits
from braid.ops.moe import Experts
from braid.ops.tensors import Activation, Terms, Weight

CHANNELS = tl.constexpr(64)  # Output channels in one step of the down kernel.


class ExpertTiling(NamedTuple):
    rows: int  # Visits in a tile.
    channels: int  # Channels for a gate program. With 32, the gate's and the up projection's share one MMA.
    unroll: int  # MMAs in one step of the gate kernel's pipeline.
    gate_stages: int
    down_stages: int
    down_splits: int  # Programs that divide the channels of a tile's down GEMM.
    down_bytes: int = 512  # How much of a weight row the down kernel takes at once. Wider experts give more parts.


# By the most visits to the average expert. From timings on an H200, with even and skewed routing.
TILINGS = {
    5: ExpertTiling(16, 64, 2, 3, 3, 12),
    20: ExpertTiling(32, 64, 1, 5, 3, 6),
    math.inf: ExpertTiling(64, 64, 1, 3, 3, 4),
}
# For FP8 experts of 512 channels in a model of up to 4,096, where halving the depth gains more than its parts cost.
WIDE_TILINGS = TILINGS | {20: ExpertTiling(32, 64, 1, 5, 3, 2, down_bytes=256)}


def tiling_for(rows: int, load: float, experts: Experts) -> ExpertTiling:
    """`load` is the visits to the average expert."""
    if rows <= 4:
        # Few experts need narrow programs to fill the card. A deep pipeline keeps two from sharing a multiprocessor.
        return ExpertTiling(16, 32, 2, 6 if rows == 1 else 4, 3, 12)
    _, hidden, width = experts.down.values.shape
    tilings = WIDE_TILINGS if experts.down.quantized and width == 512 and hidden <= 4096 else TILINGS
    return next(tiling for most, tiling in tilings.items() if load <= most)


def down_parts(experts: Experts, tiling: ExpertTiling) -> int:
    return triton.cdiv(experts.down.values.shape[2] * experts.down.values.element_size(), tiling.down_bytes)


@triton.jit
def find_tile(
    counters: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's expert, which is EXPERTS or more past the last tile, and the tile's start in that expert's list."""
    expert = tl.arange(0, LANES)
    ends = tl.cumsum(tl.cdiv(tl.load(counters + expert, expert < EXPERTS, 0, cache_modifier=".cg"), ROWS), 0)
    before = tl.max(tl.where(ends <= tile, ends * (2 * LANES) + expert + 1, 0))
    return before % (2 * LANES), (tile - before // (2 * LANES)) * ROWS


@triton.jit
def tile_visits(
    counters: tl.tensor, members: tl.tensor, expert: tl.tensor, start: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's visits, and which of them are real."""
    place = start + tl.arange(0, ROWS)
    visit = tl.load(members + expert * rows + place, place < rows, 0, cache_modifier=".cg")
    live = place < tl.load(counters + expert, cache_modifier=".cg")
    return tl.where(live, visit, 0), live


@triton.jit(do_not_specialize=["rows"])
def _gate_up(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    channel_scales: tl.tensor,
    w_tiles: tl.tensor,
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
    HALF: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """SiLU(gate) * up, for one tile of visits and HALF channels.

    The tensor cores' left side is at least 64 rows, so a short tile goes on the right. Without `w_tiles`, the
    gate's and the up projection's channels are stacked to make those 64.
    """
    SIZE: tl.constexpr = w.dtype.element_ty.primitive_bitwidth // 8
    DEPTH: tl.constexpr = 128 // SIZE
    tile, first = tl.program_id(1), tl.program_id(0) * HALF
    wait()
    release()  # Only now: the down kernel reads the routing without waiting.
    expert, start = find_tile(counters, tile, EXPERTS, LANES, ROWS)
    if expert < EXPERTS:
        stacked_row = tl.arange(0, 2 * HALF)
        channel = 2 * expert * WIDTH + stacked_row // HALF * WIDTH + tl.minimum(first + stacked_row % HALF, WIDTH - 1)
        w_rows = w + channel.to(tl.int64) * HIDDEN
        visit, live = tile_visits(counters, members, expert, start, rows, ROWS)
        row, k, top = visit // SLOTS, tl.arange(0, DEPTH)[None, :], 2 * expert * WIDTH + first
        both = tl.zeros((2 * HALF, ROWS), tl.float32)
        gate = tl.zeros((HALF, ROWS) if ROWS < 64 else (ROWS, HALF), tl.float32)
        up = gate
        for step in tl.range(0, tl.cdiv(HIDDEN, DEPTH * UNROLL), num_stages=STAGES):
            for i in tl.static_range(UNROLL):
                block = step * UNROLL + i
                inside = (HIDDEN % DEPTH == 0) | (block * DEPTH + k < HIDDEN)
                if w_tiles is None:
                    stacked = tl.load(w_rows[:, None] + block * DEPTH + k, inside, 0.0)
                values = tl.load(x + row[:, None] * HIDDEN + block * DEPTH + k, live[:, None] & inside, 0.0)
                if w_scales is not None:
                    scale = tl.load(x_scales + block * rows + row)
                if w_tiles is None:
                    if w_scales is not None:
                        factor = tl.load(w_scales + channel // BLOCK * (HIDDEN // BLOCK) + block)
                        both += dot_fp8(stacked, values.T) * (factor[:, None] * scale[None, :])
                    else:
                        both = tl.dot(stacked, values.T, both)
                else:
                    gate_scale, up_scale = None, None
                    if w_scales is not None:
                        factors = w_scales + top // BLOCK * (HIDDEN // BLOCK) + block
                        gate_scale = scale * tl.load(factors)
                        up_scale = scale * tl.load(factors + WIDTH // BLOCK * (HIDDEN // BLOCK))
                    gate = add_dot(gate, values, w_tiles.load([top, block * DEPTH]), gate_scale)
                    up = add_dot(up, values, w_tiles.load([top + WIDTH, block * DEPTH]), up_scale)
        if w_tiles is None:
            gate, up = both.reshape(2, HALF, ROWS).permute(1, 2, 0).split()
        if channel_scales is not None:
            own = channel_scales + 2 * expert * WIDTH + tl.minimum(first + tl.arange(0, HALF), WIDTH - 1)
            gate *= tl.expand_dims(tl.load(own), 1 if ROWS < 64 else 0)
            up *= tl.expand_dims(tl.load(own + WIDTH), 1 if ROWS < 64 else 0)
        inner = swiglu(gate, up, LIMIT)
        column = first + tl.arange(0, HALF)[None, :]
        inner = inner.T if ROWS < 64 else inner
        tl.store(out + visit[:, None] * WIDTH + column, inner, live[:, None] & (column < WIDTH))
        tl.debug_barrier()
        tl.atomic_add(counters + EXPERTS + tile, 1, sem="release")


@triton.jit(do_not_specialize=["rows", "producers"])
def _down(
    x: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    channel_scales: tl.tensor,
    w_tiles: tl.tensor,
    counters: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    producers: tl.tensor,
    span: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The weighted down GEMM, for one tile of visits and `span` channels.

    A program waits for its own tile's `producers`, not for the whole gate kernel, so that memory stays busy
    between the two. That cannot deadlock: this kernel starts only once every gate program has.
    Before it waits, it reads everything: the visits, which the gate kernel waited for, and its tile's inputs once they
    are counted.
    """
    SIZE: tl.constexpr = w.dtype.element_ty.primitive_bitwidth // 8
    DEPTH: tl.constexpr = 128 // SIZE
    KEEP: tl.constexpr = "evict_last" if ROWS == 16 else ""  # Few rows' results can outlast the weights in L2.
    release()
    first, tile, part = tl.program_id(0) * span, tl.program_id(1), tl.program_id(2)
    expert, start = find_tile(counters, tile, EXPERTS, LANES, ROWS)
    if expert < EXPERTS:
        stop, matrix = tl.minimum(first + span, HIDDEN), w + expert.to(tl.int64) * HIDDEN * WIDTH
        visit, live = tile_visits(counters, members, expert, start, rows, ROWS)
        share = tl.load(shares + visit, live, 0.0, cache_modifier=".cg")
        while tl.atomic_add(counters + EXPERTS + tile, 0, sem="acquire") < producers:
            pass
        loaded: tl.tuple = ()
        for i in tl.static_range(STEPS):
            k = (part * STEPS + i) * DEPTH + tl.arange(0, DEPTH)[None, :]
            loaded += (tl.load(x + visit[:, None] * WIDTH + k, live[:, None] & (k < WIDTH), 0.0, cache_modifier=".cg"),)
        inputs: tl.tuple = ()
        scales: tl.tuple = ()
        for i in tl.static_range(STEPS):
            values, scale = loaded[i], share
            if w_scales is not None:
                values, scale = quantize(values.to(tl.float32), 1)
                scale *= share
            inputs += (values,)
            scales += (tl.expand_dims(scale, 0 if ROWS < 64 else 1),)
        out_rows = out + (visit.to(tl.int64) * tl.num_programs(2) + part)[:, None] * HIDDEN
        for n in tl.range(first, stop, CHANNELS, num_stages=STAGES):
            channel = n + tl.arange(0, CHANNELS)
            inside = (HIDDEN // CHANNELS * CHANNELS == HIDDEN) | (channel < HIDDEN)
            total = tl.zeros((CHANNELS, ROWS) if ROWS < 64 else (ROWS, CHANNELS), tl.float32)
            for i in tl.static_range(STEPS):
                block, factor = part * STEPS + i, scales[i]
                if w_scales is not None:
                    at = (expert * HIDDEN + n) // BLOCK * (WIDTH // BLOCK) + tl.minimum(block, WIDTH // BLOCK - 1)
                    factor *= tl.load(w_scales + at)
                if w_tiles is None:
                    k = block * DEPTH + tl.arange(0, DEPTH)[None, :]
                    weights = tl.load(matrix + channel[:, None] * WIDTH + k, inside[:, None] & (k < WIDTH), 0.0)
                else:
                    weights = w_tiles.load([expert * HIDDEN + n, block * DEPTH])
                total += (dot_fp8(weights, inputs[i].T) if ROWS < 64 else dot_fp8(inputs[i], weights.T)) * factor
            result = total.T if ROWS < 64 else total
            if channel_scales is not None:
                result *= tl.load(channel_scales + expert * HIDDEN + channel, inside)[None, :]
            tl.store(out_rows + channel[None, :], result, live[:, None] & inside[None, :], eviction_policy=KEEP)
    if tile == tl.num_programs(1) - 1:
        wait()  # Keeps the chain's order: this kernel ends after the gate kernel.


def _describe(weight: Weight, tiling: ExpertTiling) -> TensorDescriptor | None:
    """The weight for TMA, which cannot stack a narrow program's two sets of channels."""
    values = weight.values.flatten(0, 1)
    return TensorDescriptor.from_tensor(values, [64, 128 // values.element_size()]) if tiling.channels == 64 else None


def gate_up(x: Activation, experts: Experts, visits: Visits, tiling: ExpertTiling) -> Tensor:
    """Each visit's SiLU(gate) * up: [visits, width]."""
    rows, slots = visits.shares.shape
    count, hidden, width = experts.down.values.shape
    weight = experts.gate_up
    out = x.values.new_empty(rows * slots, width)
    grid = triton.cdiv(width, tiling.channels), visits.tiles
    inputs = (x.codes, x.scales) if weight.quantized else (x.values, None)
    arguments = *inputs, *weight, _describe(weight, tiling), visits.counters, visits.members, out, rows
    sizes = hidden, width, slots, count, triton.next_power_of_2(count), tiling.rows, tiling.channels
    unroll = tiling.unroll if hidden % (tensors.BLOCK * tiling.unroll) == 0 else 1
    launch(_gate_up, grid, *arguments, *sizes, unroll, tiling.gate_stages, experts.limit, maxnreg=_registers(tiling))
    return out


def down(inner: Tensor, experts: Experts, visits: Visits, tiling: ExpertTiling, out: Terms) -> None:
    """Write each visit's weighted output into its parts of `out`. This must directly follow `gate_up`."""
    rows = len(visits.shares)
    count, hidden, width = experts.down.values.shape
    weight, parts = experts.down, down_parts(experts, tiling)
    span = triton.cdiv(hidden, tiling.down_splits * CHANNELS.value) * CHANNELS.value
    grid = triton.cdiv(hidden, span), visits.tiles, parts
    arguments = inner, *weight, _describe(weight, tiling), *visits, out, rows, triton.cdiv(width, tiling.channels), span
    sizes = hidden, width, count, triton.next_power_of_2(count), tiling.rows
    steps = triton.cdiv(width * weight.values.element_size(), 128 * parts)
    registers = _registers(tiling) if steps <= 2 else None  # Wider experts would spill.
    launch(_down, grid, *arguments, *sizes, steps, tiling.down_stages, maxnreg=registers)


def _registers(tiling: ExpertTiling) -> int:
    return REGISTERS if tiling.rows == 16 else 168  # The most that lets three programs share a multiprocessor.
