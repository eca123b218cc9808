"""What all attention kernels share: cache writes, the online softmax, and merging its splits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import BLOCK, empty_activation, quantize, store_activation
from braid.ops.tensors import Activation, AttentionState

LOG2E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # Where a running maximum starts. It is finite so that -inf minus it is not NaN.
SPAN = tl.constexpr(2048)  # Channels for one program of `join_heads`.


def padded(width: int) -> int:
    """The tile that holds `width` channels of a GEMM."""
    return max(16, triton.next_power_of_2(width))


def count_splits(units: int, wanted: int, most: int) -> int:
    """Into how many splits to cut the keys so that `units` blocks a split make at most `wanted` blocks."""
    splits = max(1, min(wanted // units, most))
    return splits // 32 * 32 or splits  # A few more would double the tile that merges them.


def empty_attended(q: Tensor, splits: int, dim: int) -> AttentionState:
    rows, heads, _ = q.shape
    return AttentionState(q.new_empty(rows, splits, heads, dim), q.new_empty(rows, splits, heads, dtype=torch.float32))


@triton.jit
def write_vectors(
    values: tl.tensor, scales: tl.tensor, x: tl.tensor, at: tl.tensor, live: tl.tensor, DIM: tl.constexpr
) -> None:
    """Put float32 x [n, at least DIM], zero past DIM, into the `at`-th vectors of a `Store`, where `live`."""
    channel = tl.arange(0, x.shape[1])[None, :]
    if scales is not None:
        x, scale = quantize(x, 1)
        tl.store(scales + at, scale, live)
    tl.store(values + at[:, None].to(tl.int64) * DIM + channel, x, live[:, None] & (channel < DIM))


@triton.jit
def split_range(count: tl.tensor, split: tl.tensor, splits: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The start and end of a split's share of `count` keys, in whole tiles. It is empty if start >= end."""
    share = tl.cdiv(count, splits * TILE) * TILE
    return split * share, tl.minimum(split * share + share, count)


@triton.jit
def softmax_step(
    scores: tl.tensor, scales: tl.tensor, running_max: tl.tensor, exp_sum: tl.tensor, KEY_AXIS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Add a tile of base-2 scores, with keys along axis KEY_AXIS, to an online softmax.

    Returns the weights of the tile's stored values, the correction for the output so far, and the new
    `running_max` and `exp_sum`. `exp_sum` has the tile's shape, and its sum over keys is the denominator.

    FP8 values' `scales` (or None) join the scores before the maximum is taken, so that the largest weight is 1
    however small the scales are, and float16 can hold the weights.
    """
    if scales is not None:
        scales = tl.maximum(scales, 1e-20)
        scores += tl.log2(scales)
    new_max = tl.maximum(running_max, tl.max(scores, KEY_AXIS))
    weights = tl.exp2(scores - tl.expand_dims(new_max, KEY_AXIS))
    correction = tl.exp2(running_max - new_max)
    exp_sum *= tl.expand_dims(correction, KEY_AXIS)
    exp_sum += weights if scales is None else weights * (1.0 / scales)
    return weights, correction, new_max, exp_sum


@triton.jit
def softmax_end(running_max: tl.tensor, exp_sum: tl.tensor, KEY_AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises the weighted sum, and the natural LSE. With no keys they are finite and -inf."""
    total = tl.sum(exp_sum, KEY_AXIS)
    safe = tl.maximum(total, 1e-30)
    return 1.0 / safe, tl.where(total > 0, (running_max + tl.log2(safe)) / LOG2E, -float("inf"))


@triton.jit
def split_weights(lse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each split's share of its softmax, and the merged LSE. lse: [n, splits]."""
    max_lse = tl.maximum(tl.max(lse, 1), NO_SCORE)
    weights = tl.exp(lse - max_lse[:, None])
    total = tl.sum(weights, 1)
    safe = tl.maximum(total, 1e-30)
    return weights / safe[:, None], tl.where(total > 0, max_lse + tl.log(safe), -float("inf"))


@triton.jit(do_not_specialize=["rows", "splits"], do_not_specialize_on_alignment=["lse_row", "lse_split", "lse_head"])
def _merge(
    out: tl.tensor,
    lse: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    merged_lse: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    out_row: tl.tensor,
    out_split: tl.tensor,
    out_head: tl.tensor,
    lse_row: tl.tensor,
    lse_split: tl.tensor,
    lse_head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Merge BLOCKS blocks of one row's channels, in runs of RUN channels, each of which lies within one head.

    The grid's last axis is the rank, which gets HEADS heads.
    """
    row = tl.program_id(0)
    first = tl.program_id(1) * BLOCKS
    rank = tl.program_id(2)
    start = first * BLOCK + tl.arange(0, BLOCKS * BLOCK // RUN) * RUN
    head, channel = start // DIM, start // RUN % (DIM // RUN) * RUN
    split = tl.arange(0, SPLIT_TILE).to(tl.int64)[None, :]
    live = (head < HEADS)[:, None] & (split < splits)
    lse += row.to(tl.int64) * lse_row + (rank * HEADS + head)[:, None] * lse_head + split * lse_split
    out += (
        row.to(tl.int64) * out_row
        + ((rank * HEADS + head).to(tl.int64) * out_head + channel)[:, None]
        + split * out_split
    )
    wait()
    release()
    x = tl.load(out[:, :, None] + tl.arange(0, RUN)[None, None, :], live[:, :, None]).to(tl.float32)
    split_lse = tl.load(lse, live, other=-float("inf"))
    # Weighing in x's shape repeats some arithmetic, but otherwise Triton moves all of x through shared memory.
    spread = tl.broadcast_to(split_lse[:, :, None], x.shape)
    weights = tl.exp(spread - tl.maximum(tl.max(spread, 1, keep_dims=True), NO_SCORE))
    merged = tl.sum(tl.where(weights > 0, x, 0.0) * weights, 1) / tl.maximum(tl.sum(weights, 1), 1e-30)
    block = first + tl.arange(0, BLOCKS)
    merged = tl.reshape(merged, (BLOCKS, BLOCK))
    row += rank * rows
    store_activation(values, codes, scales, merged, row, block, block * BLOCK < HEADS * DIM, rows, HEADS * DIM)
    if merged_lse is not None:
        tl.store(merged_lse + row * HEADS + head, split_weights(split_lse)[1], (head < HEADS) & (channel == 0))


def _merge_into(attended: AttentionState, result: Activation, lse: Tensor | None, ranks: int = 1) -> None:
    rows, splits, all_heads, dim = attended.out.shape
    heads = all_heads // ranks
    split_tile = triton.next_power_of_2(splits)
    width = triton.cdiv(heads * dim, BLOCK.value)
    blocks = min(max(1, 16 // split_tile), triton.next_power_of_2(width))
    strides = *attended.out.stride()[:3], *attended.lse.stride()
    sizes = heads, dim, split_tile, blocks, math.gcd(dim, BLOCK.value)
    grid = rows, triton.cdiv(width, blocks), ranks
    launch(_merge, grid, *attended, *result, lse, rows, splits, *strides, *sizes, num_warps=max(1, split_tile // 16))


def merge(attended: AttentionState, ranks: int = 1, target: AttentionState | None = None) -> AttentionState:
    """The result keeps the splits' dtype, since it is what a DCP group exchanges."""
    rows, _, heads, dim = attended.out.shape
    shape = ranks * rows, 1, heads // ranks
    merged = target or AttentionState(attended.out.new_empty(*shape, dim), attended.lse.new_empty(shape))
    _merge_into(attended, Activation(merged.out), merged.lse, ranks)
    return merged


def merge_heads(attended: AttentionState, dtype: torch.dtype, fp8: bool, lse: Tensor | None = None) -> Activation:
    rows, _, heads, dim = attended.out.shape
    result = empty_activation(rows, heads * dim, dtype, attended.out.device, fp8)
    _merge_into(attended, result, lse)
    return result


@triton.jit
def _join_heads(by_rank: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    rank = tl.program_id(1).to(tl.int64)
    channel = tl.program_id(2) * SPAN + tl.arange(0, SPAN)
    wait()
    release()
    x = tl.load(by_rank + (rank * tl.num_programs(0) + row) * WIDTH + channel, channel < WIDTH)
    tl.store(out + (row * tl.num_programs(1) + rank) * WIDTH + channel, x, channel < WIDTH)


def join_heads(by_rank: Tensor) -> Tensor:
    ranks, rows, width = by_rank.shape
    out = by_rank.new_empty(rows, ranks * width)
    launch(_join_heads, (rows, ranks, triton.cdiv(width, SPAN.value)), by_rank, out, width)
    return out
