"""The experts' two products, over tiles of the rows that visit one expert.

A visit is `row * slots + slot`. Its result does not depend on its place in a tile, so the order in which
rows enter an expert's list changes no bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from braid.config import ConfigError
from braid.ops import tensors
from braid.ops.moe import Experts
from braid.ops.tensors import Activation, Terms
from braid.ops.triton.gemm import add_product
from braid.ops.triton.launch import launch, prefetch, release, wait
from braid.ops.triton.tiles import BLOCK, quantize

DOWN_BYTES = 512  # How much of a weight row the down kernel takes at once. Wider experts give more parts.


class Visits(NamedTuple):
    counters: Tensor  # [experts + tiles], from zero: each expert's visits, then each tile's finished gate programs
    members: Tensor  # [experts, rows], each expert's visits
    shares: Tensor  # [rows, slots], float32, each visit's weight


class Stage(NamedTuple):
    channels: int  # Weight rows in one product.
    stages: int
    warps: int
    ahead: int  # Bytes that a program prefetches.


class Plan(NamedTuple):
    rows: int  # Visits in a tile.
    gate: Stage
    down: Stage
    depth: int  # Blocks of the hidden size in one step of the gate kernel.
    pieces: int  # Programs that share a tile's down product.


def _plan(rows: int, slots: int, experts: Experts) -> Plan:
    load = rows * slots / len(experts.down.values)
    if load <= 12:
        return Plan(16, Stage(64, 3, 4, 0), Stage(64, 3, 4, 32 << 10), 2, 8)
    if load <= 24:
        return Plan(32, Stage(64, 3, 4, 0), Stage(64, 3, 4, 32 << 10), 2, 8)
    return Plan(64, Stage(128, 4, 4, 0), Stage(64, 3, 4, 0), 1, 4)


def _tiles(rows: int, slots: int, experts: Experts) -> int:
    """The most tiles that any routing can need."""
    height, visited = _plan(rows, slots, experts).rows, min(rows * slots, len(experts.down.values))
    return min(visited + (rows * slots - visited) // height, visited * triton.cdiv(rows, height))


def visits_for(rows: int, slots: int, experts: Experts) -> Visits:
    count, device = len(experts.down.values), experts.down.values.device
    return Visits(
        torch.empty(count + _tiles(rows, slots, experts), dtype=torch.int32, device=device),
        torch.empty(count, rows, dtype=torch.int32, device=device),
        torch.empty(rows, slots, dtype=torch.float32, device=device),
    )


def down_parts(experts: Experts) -> int:
    return triton.cdiv(experts.down.values.shape[2] * experts.down.values.element_size(), DOWN_BYTES)


@triton.jit
def _find(
    counters: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its start in that expert's list, and the visits from there on: none past the last tile."""
    expert = tl.arange(0, LANES)
    count = tl.load(counters + expert, expert < EXPERTS, 0, cache_modifier=".cg")
    tiles = tl.cdiv(count, ROWS)
    start = (tile - tl.cumsum(tiles, 0) + tiles) * ROWS
    found = (expert.to(tl.int64) << 48) | (start.to(tl.int64) << 24) | (count - start)
    found = tl.sum(tl.where((start >= 0) & (start < count), found, 0))
    return (found >> 48).to(tl.int32), (found >> 24).to(tl.int32) & 0xFFFFFF, found.to(tl.int32) & 0xFFFFFF


@triton.jit(do_not_specialize=["rows"])
def _gate_up(
    x: tl.tensor,
    x_scales: tl.tensor,
    w_tiles: tl.tensor,
    w_scales: tl.tensor,
    w: tl.tensor,
    counters: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    ahead: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """SiLU(gate) * up, for one tile of visits and HALF channels.

    The tensor cores' left side is at least 64 lines, so a short tile goes on the right, with the gate's and the
    up projection's lines stacked on the left.
    """
    SIZE: tl.constexpr = w.dtype.element_ty.primitive_bitwidth // 8
    DEPTH: tl.constexpr = w_tiles.block_shape[2 if ROWS < 64 else 1]
    tile, first = tl.program_id(1), tl.program_id(0) * HALF
    # Memory is idle during routing, and the last expert is usually one that every row visits.
    offset = ((tile * tl.num_programs(0) + tl.program_id(0)) * 4 + tl.arange(0, 4)) * 4096
    size = tl.minimum(2 * WIDTH * HIDDEN * SIZE - offset, 4096)
    prefetch(w + (EXPERTS - 1) * 2 * WIDTH * HIDDEN + offset // SIZE, size)
    wait()
    release()  # Only now: the down kernel reads the routing without waiting.
    expert, start, left = _find(counters, tile, EXPERTS, LANES, ROWS)
    if left > 0:
        line = tl.arange(0, 2 * HALF)
        channel = line // HALF * WIDTH + tl.minimum(first + line % HALF, WIDTH - 1)
        size_ = tl.full(line.shape, tl.minimum(ahead, HIDDEN * SIZE), tl.int32)
        prefetch(w + (expert.to(tl.int64) * 2 * WIDTH + channel) * HIDDEN, size_)
        live = tl.arange(0, ROWS) < left
        visit = tl.load(members + expert * rows + start + tl.arange(0, ROWS), live, 0)
        row, k, top = visit // SLOTS, tl.arange(0, DEPTH)[None, :], 2 * expert * WIDTH + first
        both = tl.zeros((2 * HALF, ROWS), tl.float32)
        gate, up = tl.zeros((ROWS, HALF), tl.float32), tl.zeros((ROWS, HALF), tl.float32)
        for step in tl.range(0, tl.cdiv(HIDDEN, DEPTH * UNROLL), num_stages=STAGES):
            for i in tl.static_range(UNROLL):
                block = step * UNROLL + i
                inside = live[:, None] & ((HIDDEN % DEPTH == 0) | (block * DEPTH + k < HIDDEN))
                values = tl.load(x + row[:, None] * HIDDEN + block * DEPTH + k, inside, 0.0)
                gate_scale, up_scale = None, None
                if w_scales is not None:
                    factors = w_scales + top // BLOCK * (HIDDEN // BLOCK) + block
                    scale = tl.load(x_scales + block * rows + row)
                    gate_scale = scale * tl.load(factors)
                    up_scale = scale * tl.load(factors + WIDTH // BLOCK * (HIDDEN // BLOCK))
                if ROWS < 64:
                    stacked = w_tiles.load([2 * expert, first, block * DEPTH]).reshape(2 * HALF, DEPTH)
                    if w_scales is not None:
                        scales = tl.where((line < HALF)[:, None], gate_scale[None, :], up_scale[None, :])
                        both += tl.dot(stacked, values.T) * scales
                    else:
                        both = tl.dot(stacked, values.T, both)
                else:
                    gate = add_product(gate, values, w_tiles.load([top, block * DEPTH]), gate_scale, 1)
                    up = add_product(up, values, w_tiles.load([top + WIDTH, block * DEPTH]), up_scale, 1)
        if ROWS < 64:
            gate, up = both.reshape(2, HALF, ROWS).permute(2, 1, 0).split()
        column = first + tl.arange(0, HALF)[None, :]
        tl.store(out + visit[:, None] * WIDTH + column, gate * tl.sigmoid(gate) * up, live[:, None] & (column < WIDTH))
        tl.debug_barrier()
        tl.atomic_add(counters + EXPERTS + tile, 1, sem="release")


@triton.jit(do_not_specialize=["rows", "producers"])
def _down(
    x: tl.tensor,
    w_tiles: tl.tensor,
    w_scales: tl.tensor,
    w: tl.tensor,
    counters: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    producers: tl.tensor,
    span: tl.tensor,
    ahead: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The weighted down product, for one tile of visits and `span` channels.

    A program waits for its own tile's `producers`, not for the whole gate kernel, so that memory stays busy
    between the two. That cannot deadlock: this kernel starts only once every gate program has.
    """
    CHANNELS: tl.constexpr = w_tiles.block_shape[0]
    DEPTH: tl.constexpr = w_tiles.block_shape[1]
    SIZE: tl.constexpr = w.dtype.element_ty.primitive_bitwidth // 8
    release()
    first, tile, part = tl.program_id(0) * span, tl.program_id(1), tl.program_id(2)
    expert, start, left = _find(counters, tile, EXPERTS, LANES, ROWS)
    if left > 0:
        stop = tl.minimum(first + span, HIDDEN)
        offset = tl.arange(0, 128) * 2048
        size = tl.minimum(tl.minimum(ahead, (stop - first) * WIDTH * SIZE) - offset, 2048)
        prefetch(w + (expert.to(tl.int64) * HIDDEN + first) * WIDTH + offset // SIZE, size)
        live = tl.arange(0, ROWS) < left
        visit = tl.load(members + expert * rows + start + tl.arange(0, ROWS), live, 0, cache_modifier=".cg")
        share = tl.load(shares + visit, live, 0.0, cache_modifier=".cg")
        while tl.atomic_add(counters + EXPERTS + tile, 0, sem="acquire") < producers:
            pass
        inputs: tl.tuple = ()
        scales: tl.tuple = ()
        for i in tl.static_range(STEPS):
            k = (part * STEPS + i) * DEPTH + tl.arange(0, DEPTH)[None, :]
            values = tl.load(x + visit[:, None] * WIDTH + k, live[:, None] & (k < WIDTH), 0.0, cache_modifier=".cg")
            scale = share
            if w_scales is not None:
                values, scale = quantize(values.to(tl.float32), 1)
                scale *= share
            inputs += (values,)
            scales += (tl.expand_dims(scale, 0 if ROWS < 64 else 1),)
        lines = out + (visit.to(tl.int64) * tl.num_programs(2) + part)[:, None] * HIDDEN
        for n in tl.range(first, stop, CHANNELS, num_stages=STAGES):
            total = tl.zeros((CHANNELS, ROWS) if ROWS < 64 else (ROWS, CHANNELS), tl.float32)
            for i in tl.static_range(STEPS):
                block = part * STEPS + i
                a, b, factor = inputs[i], w_tiles.load([expert * HIDDEN + n, block * DEPTH]), scales[i]
                if ROWS < 64:
                    a, b = b, a
                if w_scales is not None:
                    at = (expert * HIDDEN + n) // BLOCK * (WIDTH // BLOCK) + tl.minimum(block, WIDTH // BLOCK - 1)
                    factor *= tl.load(w_scales + at)
                total += tl.dot(a, b.T) * factor
            if ROWS < 64:
                total = total.T
            channel = n + tl.arange(0, CHANNELS)[None, :]
            tl.store(lines + channel, total, live[:, None] & (channel < HIDDEN))
    if tile == tl.num_programs(1) - 1:
        wait()  # Keeps the chain's order: this kernel ends after the gate kernel.


def run_experts(x: Activation, experts: Experts, visits: Visits, out: Terms) -> None:
    """Write each visit's weighted output into its parts of `out`."""
    (rows, slots), (count, hidden, width) = visits.shares.shape, experts.down.values.shape
    (gate_up, gate_up_scales), (down, down_scales) = experts
    multiple = tensors.BLOCK if experts.down.quantized else 8
    if width % multiple:
        raise ConfigError(f"the GPU kernels need an expert width that is a multiple of {multiple} a rank, not {width}")
    plan, tiles = _plan(rows, slots, experts), _tiles(rows, slots, experts)
    inner = x.values.new_empty(rows * slots, width)
    depth = tensors.BLOCK // down.element_size()
    lanes = triton.next_power_of_2(count)

    stage, half = plan.gate, plan.gate.channels // 2
    producers = triton.cdiv(width, half)
    unroll = plan.depth if hidden % (depth * plan.depth) == 0 else 1
    launch(
        _gate_up,
        (producers, tiles),
        *((x.codes, x.scales) if experts.gate_up.quantized else (x.values, None)),
        TensorDescriptor.from_tensor(gate_up.view(2 * count, width, hidden), [2, half, depth])
        if plan.rows < 64
        else TensorDescriptor.from_tensor(gate_up.view(-1, hidden), [half, depth]),
        *(gate_up_scales, gate_up, visits.counters, visits.members, inner, rows, stage.ahead // stage.channels),
        *(hidden, width, slots, count, lanes, plan.rows, half, unroll, stage.stages),
        num_warps=stage.warps,
    )

    stage, parts = plan.down, down_parts(experts)
    span = triton.cdiv(hidden, plan.pieces * stage.channels) * stage.channels
    launch(
        _down,
        (triton.cdiv(hidden, span), tiles, parts),
        inner,
        TensorDescriptor.from_tensor(down.view(-1, width), [stage.channels, depth]),
        *(down_scales, down, *visits, out, rows, producers, span, stage.ahead),
        *(hidden, width, count, lanes, plan.rows, triton.cdiv(width, depth * parts), stage.stages),
        num_warps=stage.warps,
    )
