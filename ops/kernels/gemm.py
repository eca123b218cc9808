"""GEMMs with block-FP8 or plain weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from braid.config import ConfigError
from braid.ops import tensors
from braid.ops.kernels.gemm_wide import wide_gemm
from braid.ops.kernels.launch import INTERPRETED, SMS, compile_only, launch, on_hopper, release, wait
from braid.ops.kernels.tiles import BLOCK, dot_fp8
from braid.ops.tensors import Activation, Terms, Weight

MAX_PARTS = 8
SPAN = tl.constexpr(1024)  # Channels for one program of `_scale_channels`.
PRELOAD_BYTES = 64 << 10  # The weights that one program can keep on chip while it waits.
PRELOAD_TOTAL = 32 << 20  # About what all the multiprocessors can.
NARROW = 256  # Outputs this narrow are scores, which stay in float32.
NARROW_PARTS = 12
FEW_CHANNELS = 512  # A weight with no more, such as a router's, needs small tiles to fill the card.
FEW_ROWS = 32  # Up to here a program can hold its rows and all of its weights.
CUBLAS_ROWS, CUBLAS_OUTPUTS = 64, 3 << 19  # Past both, cuBLAS is faster with plain weights.


class GemmTiling(NamedTuple):
    rows: int
    channels: int
    parts: int
    stages: int  # 0 holds all of a program's weights at once
    warps: int = 4
    depth: int = tensors.BLOCK


@triton.jit
def add_dot(total: tl.tensor, x: tl.tensor, w: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Add x @ w.T, each row times its `scale` unless that is None.

    The tensor cores' left side is at least 64 rows, so fewer tokens go on the right, and `total` is transposed.
    """
    FEW: tl.constexpr = x.shape[0] < 64
    left, right = (w, x) if FEW else (x, w)
    if scale is not None:
        return total + dot_fp8(left, right.T) * tl.expand_dims(scale, 0 if FEW else 1)
    else:
        return tl.dot(left, right.T, total)


@triton.jit
def _zero(counters: tl.tensor, size: tl.tensor) -> None:
    if counters is not None and tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        for start in range(0, size, 512):
            at = start + tl.arange(0, 512)
            tl.store(counters + at, 0, at < size)


@triton.jit(do_not_specialize=["rows", "counted"])
def _preloaded_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    counters: tl.tensor,
    counted: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Before it waits, it reads all of its weights, so that only x is left to wait for."""
    release()
    first, part = tl.program_id(1) * CHANNELS, tl.program_id(2)
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), first + tl.arange(0, CHANNELS)
    k = part * STEPS * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights: tl.tuple = ()
    factors: tl.tuple = ()
    for i in tl.static_range(STEPS):
        inside = (channel < width)[:, None] & (k + i * BLOCK < depth)
        weights += (tl.load(w + channel[:, None] * depth + k + i * BLOCK, inside, 0.0, eviction_policy="evict_first"),)
        if w_scales is not None:
            block = part * STEPS + i
            factors += (tl.load(w_scales + first // BLOCK * (depth // BLOCK) + block, block < depth // BLOCK, 0.0),)
    wait()
    inputs: tl.tuple = ()
    scales: tl.tuple = ()
    for i in tl.static_range(STEPS):
        inside = (row < rows)[:, None] & (k + i * BLOCK < depth)
        inputs += (tl.load(x + row[:, None] * depth + k + i * BLOCK, inside, 0.0),)
        if w_scales is not None:
            block = part * STEPS + i
            scales += (tl.load(x_scales + block * rows + row, (row < rows) & (block < depth // BLOCK), 0.0),)
    total = tl.zeros((CHANNELS, ROWS), tl.float32)
    for i in tl.static_range(STEPS):
        if w_scales is not None:
            total += dot_fp8(weights[i], inputs[i].T) * (scales[i] * factors[i])[None, :]
        else:
            total = tl.dot(weights[i], inputs[i].T, total)
    at = (row[None, :] * tl.num_programs(2) + part) * width + channel[:, None]
    tl.store(out + at, total, (row < rows)[None, :] & (channel < width)[:, None])
    _zero(counters, counted)


@triton.jit(do_not_specialize=["rows", "counted", "steps"])
def _pipelined_gemm(
    x_tiles: tl.tensor,
    x_scales: tl.tensor,
    w_tiles: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    counters: tl.tensor,
    counted: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    steps: tl.tensor,
    STAGES: tl.constexpr,
) -> None:
    """A pipelined GEMM, for weights or rows too many to hold."""
    ROWS: tl.constexpr = x_tiles.block_shape[0]
    CHANNELS: tl.constexpr = w_tiles.block_shape[0]
    DEPTH: tl.constexpr = w_tiles.block_shape[1]
    release()
    # Eight tiles of rows sweep the weights together, so that both operands are reread from L2.
    linear_id = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    band, within = linear_id // (8 * tl.num_programs(1)) * 8, linear_id % (8 * tl.num_programs(1))
    height = tl.minimum(tl.num_programs(0) - band, 8)
    top, first, part = (band + within % height) * ROWS, within // height * CHANNELS, tl.program_id(2)
    row, channel = top + tl.arange(0, ROWS), first + tl.arange(0, CHANNELS)
    start = part * steps * DEPTH
    stop = tl.minimum(start + steps * DEPTH, depth)
    wait()
    total = tl.zeros((CHANNELS, ROWS) if ROWS < 64 else (ROWS, CHANNELS), tl.float32)
    for k in tl.range(start, stop, DEPTH, num_stages=STAGES):
        values, weights, scale = x_tiles.load([top, k]), w_tiles.load([first, k]), None
        if w_scales is not None:
            scale = tl.load(x_scales + k // BLOCK * rows + tl.minimum(row, rows - 1))
            scale *= tl.load(w_scales + first // BLOCK * (depth // BLOCK) + k // BLOCK)
        total = add_dot(total, values, weights, scale)
    at = (row[:, None].to(tl.int64) * tl.num_programs(2) + part) * width + channel[None, :]
    tl.store(out + at, total.T if ROWS < 64 else total, (row < rows)[:, None] & (channel < width)[None, :])
    _zero(counters, counted)


def _tiling(rows: int, weight: Weight, max_parts: int) -> GemmTiling:
    width, depth = weight.values.shape
    size = weight.values.element_size()
    blocks = triton.cdiv(depth, tensors.BLOCK)
    few_channels = width <= FEW_CHANNELS
    if rows <= FEW_ROWS or (few_channels and rows <= 64):
        height = 16 if rows <= 16 or few_channels else 32
        steps = max(triton.cdiv(blocks, max_parts), min(blocks, 4 // size))
        if rows <= 4 and triton.cdiv(width, 64) * triton.cdiv(blocks, steps) > 2 * SMS:
            # So many programs would not all fit beside the kernels before them, and the last would start late.
            steps = max(steps, PRELOAD_BYTES // (tensors.BLOCK * 64 * size))
        if steps * tensors.BLOCK * 64 * size <= PRELOAD_BYTES and width * depth * size <= PRELOAD_TOTAL:
            return GemmTiling(height, 64, triton.cdiv(blocks, steps), 0)
        tiling = GemmTiling(height, 64, 1, 3) if max_parts > 1 else GemmTiling(height, 64, 1, 4, depth=64)
    elif few_channels and rows <= 1024:
        tiling = GemmTiling(64, 64, 1, 4)
        in_one_wave = SMS // (triton.cdiv(rows, tiling.rows) * triton.cdiv(width, tiling.channels))
        max_parts = min(max_parts, MAX_PARTS, max(4, in_one_wave))
    elif weight.quantized:
        tiling = GemmTiling(64, 128, 1, 4 if rows <= 64 else 3)
    else:
        tiling = GemmTiling(64, 128, 1, 4, depth=64) if rows <= 64 else GemmTiling(128, 128, 1, 6, 8, 64)
    resident = 3 if tiling.rows < 128 else 1
    programs = triton.cdiv(rows, tiling.rows) * triton.cdiv(width, tiling.channels)
    return tiling._replace(parts=max(1, min(resident * SMS // programs, max_parts, blocks // 4)))


def gemm(x: Activation, weight: Weight, dtype: torch.dtype, max_parts: int, counters: Tensor | None = None) -> Terms:
    """x times the weight, in at most `max_parts` parts. Also zeroes `counters`, which saves their user a launch."""
    w, rows = weight.values, len(x.values)
    width, depth = w.shape
    if depth % 8:
        raise ConfigError(f"the GPU kernels need layer widths that are multiples of 8 on each rank, not {depth}")
    values, scales = (x.codes, x.scales) if weight.quantized else (x.values, None)
    assert values is not None and values.is_contiguous() and w.is_contiguous()
    tiling = _tiling(rows, weight, max_parts)
    blocks = triton.cdiv(depth, tiling.depth)
    steps = triton.cdiv(blocks, tiling.parts)
    grid = triton.cdiv(rows, tiling.rows), triton.cdiv(width, tiling.channels), triton.cdiv(blocks, steps)
    out = torch.empty(rows, grid[2], width, dtype=dtype, device=w.device)
    common = out, counters, 0 if counters is None else len(counters), rows, width, depth
    if tiling.stages:
        x_tiles = TensorDescriptor.from_tensor(values, [tiling.rows, tiling.depth])
        w_tiles = TensorDescriptor.from_tensor(w, [tiling.channels, tiling.depth])
        operands = x_tiles, scales, w_tiles, weight.scales
        launch(_pipelined_gemm, grid, *operands, *common, steps, tiling.stages, num_warps=tiling.warps)
    else:
        launch(_preloaded_gemm, grid, values, scales, w, weight.scales, *common, tiling.rows, tiling.channels, steps)
    return out


def is_wide(rows: int, weight: Weight) -> bool:
    """Whether `wide_gemm` can take it, and is the faster."""
    width = len(weight.values)
    fits = weight.quantized and width > NARROW and rows % 4 == width % 8 == 0
    return fits and rows > FEW_ROWS and on_hopper()


def _cublas(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """It breaks the chain, which only a large GEMM repays."""
    if compile_only():
        return x.new_empty(len(x), len(weight), dtype=dtype)
    return torch.mm(x, weight.T, out_dtype=dtype)


@triton.jit
def _scale_channels(terms: tl.tensor, scales: tl.tensor, width: tl.tensor) -> None:
    """Before it waits, it reads the scales."""
    release()
    channel = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    scale = tl.load(scales + channel, channel < width)
    wait()
    at = terms + tl.program_id(0).to(tl.int64) * width + channel
    tl.store(at, tl.load(at, channel < width).to(tl.float32) * scale, channel < width)


def linear(x: Activation, weight: Weight) -> Terms:
    terms = _linear_by_blocks(x, weight)
    if weight.channel_scales is not None:
        rows, parts, width = terms.shape
        launch(_scale_channels, (rows * parts, triton.cdiv(width, SPAN.value)), terms, weight.channel_scales, width)
    return terms


def _linear_by_blocks(x: Activation, weight: Weight) -> Terms:
    """The GEMM without the weight's channel scales."""
    rows, width = len(x.values), len(weight.values)
    if width <= NARROW:
        return gemm(x, weight, torch.float32, NARROW_PARTS)
    if is_wide(rows, weight):
        assert x.codes is not None and x.scales is not None
        return wide_gemm(x.codes, x.scales, weight, x.values.dtype, MAX_PARTS)
    if not weight.quantized and rows > CUBLAS_ROWS and rows * width >= CUBLAS_OUTPUTS and not INTERPRETED:
        return _cublas(x.values, weight.values, x.values.dtype)[:, None]
    return gemm(x, weight, x.values.dtype, MAX_PARTS)


def logits(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) > CUBLAS_ROWS and not INTERPRETED:
        return _cublas(x, weight, torch.float32)
    return gemm(Activation(x.contiguous()), Weight(weight), torch.float32, 1)[:, 0]
