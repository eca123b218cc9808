"""Hyper-connections (mHC). Two launches read the residual streams before a sublayer, and one updates them after it.

On Hopper, streams.cu reads few rows in one launch.
Between ranks, collectives.cu updates them in the same kernel as the all-reduce.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import gpu, launch, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import BLOCK, REGISTERS, empty_activation, load_total, store_activation, strided
from braid.ops.streams import Mix, MixWeights
from braid.ops.tensors import Activation, Norm, Terms

SPAN = tl.constexpr(1024)  # Channels that one program of `update_streams` takes.
ONE_LAUNCH_ROWS = 512  # The most that streams.cu takes.


class StreamsTiling(NamedTuple):
    """Of the GEMM that projects the streams."""

    rows: int
    depth: int
    splits: int  # At most a warp's lanes, so that adding them up takes no barrier.


def _tiling(rows: int) -> StreamsTiling:
    if rows <= 256:
        return StreamsTiling(16, 512, 32)
    return StreamsTiling(64, 128, 32 if rows <= 1024 else 4)


@triton.jit(do_not_specialize=["rows"])
def _project(
    streams: tl.tensor,
    projection: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """One split of some rows' OUTPUTS projections, and in the next column the sum of their squares.

    Before it waits, it reads its first tile of weights.
    """
    release()
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    channel = tl.program_id(0) * STEPS * DEPTH + tl.arange(0, DEPTH)
    streams += row.to(tl.int64) * WIDTH + channel[None, :]
    projection += column * WIDTH + channel[:, None]
    weights = tl.load(projection, (column < OUTPUTS) & (channel < WIDTH)[:, None], 0.0)
    wait()
    x = tl.load(streams, (row < rows) & (channel < WIDTH)[None, :], 0.0)
    total = tl.dot(x, weights)
    gram = tl.dot(x, x.T)
    for start in tl.range(DEPTH, STEPS * DEPTH, DEPTH, num_stages=4):
        inside = channel + start < WIDTH
        x = tl.load(streams + start, (row < rows) & inside[None, :], 0.0)
        total = tl.dot(x, tl.load(projection + start, (column < OUTPUTS) & inside[:, None], 0.0), total)
        gram = tl.dot(x, x.T, gram)
    out += (row * tl.num_programs(0) + tl.program_id(0)) * COLUMNS
    tl.store(out + column, total, (row < rows) & (column < OUTPUTS))
    other = tl.arange(0, ROWS)[None, :]
    tl.store(out + OUTPUTS + 0 * other, gram, (row < rows) & (row % ROWS == other))


@triton.jit
def _sum_splits(first: tl.tensor, COLUMNS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    split = tl.arange(0, 32)
    return tl.sum(tl.load(first + split * COLUMNS, split < SPLITS, 0.0))


@triton.jit
def _sinkhorn(logits: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr) -> tl.tensor:
    carry = tl.exp(logits - tl.max(logits, 1)[:, None])
    carry = carry / tl.sum(carry, 1)[:, None] + eps
    carry /= tl.sum(carry, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        carry /= tl.sum(carry, 1)[:, None] + eps
        carry /= tl.sum(carry, 0)[None, :] + eps
    return carry


@triton.jit(do_not_specialize=["rows"])
def _read_streams(
    streams: tl.tensor,
    projected: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    posts: tl.tensor,
    carries: tl.tensor,
    rows: tl.tensor,
    mix_eps: tl.tensor,
    norm_eps: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STREAMS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Two programs a row, which run side by side: one for the sublayer's input, and one for its `Mix`.

    Before it waits, it reads the norm's gain, and the base and scale.
    """
    release()
    row = tl.program_id(0) // 2
    projected += row * SPLITS * COLUMNS
    squares = projected + STREAMS * (2 + STREAMS)
    if tl.program_id(0) % 2 == 0:
        block = tl.arange(0, BLOCKS)
        channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        weight = tl.load(gain + channel, channel < HIDDEN, 0.0)
        pre_scale = tl.load(scale)
        pre_bases: tl.tuple = ()
        for i in tl.static_range(STREAMS):
            pre_bases += (tl.load(base + i),)
        wait()
        own: tl.tuple = ()
        for i in tl.static_range(STREAMS):
            own += (tl.load(streams + (row.to(tl.int64) * STREAMS + i) * HIDDEN + channel, channel < HIDDEN, 0.0),)
        factor = tl.rsqrt(_sum_splits(squares, COLUMNS, SPLITS) / (STREAMS * HIDDEN) + norm_eps)
        mixed = tl.zeros(channel.shape, tl.float32)
        for i in tl.static_range(STREAMS):
            pre = _sum_splits(projected + i, COLUMNS, SPLITS) * factor * pre_scale + pre_bases[i]
            mixed += (tl.sigmoid(pre) + mix_eps) * own[i].to(tl.float32)
        mixed *= tl.rsqrt(tl.sum(mixed * mixed) / HIDDEN + norm_eps) * weight.to(tl.float32)
        store_activation(values, codes, scales, mixed, row, block, block * BLOCK < HIDDEN, rows, HIDDEN)
    else:
        stream = tl.arange(0, STREAMS)
        pair = stream[:, None] * STREAMS + stream[None, :]
        post_scale = tl.load(scale + 1)
        post_base = tl.load(base + STREAMS + stream)
        carry_scale = tl.load(scale + 2)
        carry_base = tl.load(base + 2 * STREAMS + pair)
        wait()
        carry = load_total(projected + 2 * STREAMS + pair, COLUMNS, pair >= 0, SPLITS)
        post = load_total(projected + STREAMS + stream, COLUMNS, stream >= 0, SPLITS)
        factor = tl.rsqrt(_sum_splits(squares, COLUMNS, SPLITS) / (STREAMS * HIDDEN) + norm_eps)
        tl.store(posts + row * STREAMS + stream, 2 * tl.sigmoid(post * factor * post_scale + post_base))
        carry = _sinkhorn(carry * factor * carry_scale + carry_base, mix_eps, ITERATIONS)
        tl.store(carries + row * STREAMS * STREAMS + pair, carry)


def _projections(streams: Tensor, projection: Tensor) -> Terms:
    rows = len(streams)
    outputs, width = projection.shape
    tiling = _tiling(rows)
    steps = triton.cdiv(width, tiling.depth * tiling.splits)
    splits = triton.cdiv(width, tiling.depth * steps)
    columns = max(16, triton.next_power_of_2(outputs + 1))
    out = streams.new_empty(rows, splits, columns, dtype=torch.float32)
    sizes = outputs, columns, width, tiling.rows, tiling.depth, steps
    launch(_project, (splits, triton.cdiv(rows, tiling.rows)), streams, projection, out, rows, *sizes)
    return out


def _rows_per_cluster(rows: int) -> int:
    return 8 if rows <= 192 else 16


def _read_in_one_launch(streams: Tensor, weights: MixWeights, norm: Norm, result: Activation, mix: Mix) -> None:
    rows, _, hidden = streams.shape
    tile, cluster = _rows_per_cluster(rows), hidden // 512
    # A few clusters are faster spread out, which more than half of a multiprocessor's shared memory forces.
    resident, shared_bytes = (1, 120000) if tile < rows <= 64 else (2, 104640)
    macros = ("ROWS", tile), ("CLUSTER", cluster), ("RESIDENT", resident), ("ITERATIONS", weights.iterations)
    inputs = streams, weights.projection, weights.base, weights.scale, norm.weight
    arguments = *inputs, *result, *mix, rows, float(weights.eps), float(norm.eps)
    program = Program("streams.cu", 288, shared_bytes, macros)
    program.launch("read_streams", triton.cdiv(rows, tile) * cluster, *arguments)


def read_streams(streams: Tensor, weights: MixWeights, norm: Norm, fp8: bool) -> tuple[Activation, Mix]:
    rows, count, hidden = streams.shape
    result = empty_activation(rows, hidden, streams.dtype, streams.device, fp8)
    mix = Mix(
        post=streams.new_empty(rows, count, dtype=torch.float32),
        carry=streams.new_empty(rows, count, count, dtype=torch.float32),
    )
    if gpu().hopper_kernels and 0 < rows <= ONE_LAUNCH_ROWS and count == 4 and hidden in (1024, 2048, 4096):
        _read_in_one_launch(streams, weights, norm, result, mix)
        return result, mix

    projected = _projections(streams, weights.projection)
    launch(
        _read_streams,
        (2 * rows,),
        streams,
        projected,
        weights.base,
        weights.scale,
        norm.weight,
        *result,
        *mix,
        rows,
        weights.eps,
        norm.eps,
        SPLITS=projected.shape[1],
        COLUMNS=projected.shape[2],
        STREAMS=count,
        ITERATIONS=weights.iterations,
        HIDDEN=hidden,
        BLOCKS=triton.next_power_of_2(triton.cdiv(hidden, BLOCK.value)),
        maxnreg=REGISTERS,
    )
    return result, mix


@triton.jit
def _update_streams(
    streams: tl.tensor,
    update: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    posts: tl.tensor,
    carries: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """SPAN channels of all of one row's streams. It reads nothing before it waits."""
    SPANS: tl.constexpr = (HIDDEN + SPAN - 1) // SPAN
    row = (tl.program_id(0) // SPANS).to(tl.int64)
    channel = tl.program_id(0) % SPANS * SPAN + tl.arange(0, SPAN)[None, :]
    stream = tl.arange(0, STREAMS)[:, None]
    release()
    wait()
    added = load_total(update + row * row_stride + channel, part_stride, channel < HIDDEN, PARTS)
    result = tl.load(posts + row * STREAMS + stream) * added
    for i in tl.static_range(STREAMS):
        x = tl.load(streams + (row * STREAMS + i) * HIDDEN + channel, channel < HIDDEN, 0.0).to(tl.float32)
        result += tl.load(carries + (row * STREAMS + i) * STREAMS + stream) * x
    tl.store(out + (row * STREAMS + stream) * HIDDEN + channel, result, channel < HIDDEN)


def update_streams(streams: Tensor, update: Terms, mix: Mix) -> Tensor:
    rows, count, hidden = streams.shape
    out = torch.empty_like(streams)
    grid = (rows * triton.cdiv(hidden, SPAN.value),)
    arguments = streams, *strided(update), *mix, out, update.shape[1], count, hidden
    launch(_update_streams, grid, *arguments, maxnreg=REGISTERS)
    return out
