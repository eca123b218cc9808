"""Launching experts_wide.cu, which runs both products of block-FP8 experts for many rows. It has no interpreter."""

import ctypes
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import SMS, compile_only, launch, on_hopper, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.visits import Visits
from braid.ops.moe import Experts
from braid.ops.tensors import BLOCK, FP8, Activation, Terms

TILE = 128  # The most visits in a tile.
RUN = 256  # Output channels in one step of the down product.
RING_BYTES = 216 << 10  # Shared memory, apart from two numbers for each expert.
MIN_LOAD = 12  # Visits to the average expert, from which this kernel beats those of experts.py on an H200.
DOWN_BLOCKS = 12  # About how many stages a down task takes.
GATE_LEAD = 300  # Gate tasks between a tile's own and its down tasks: enough that the first are over.
QUAD = 4  # The kernel copies a row's scales for this many blocks at once.
TRANSPOSED_ROWS = tl.constexpr(32)


def suits(load: float, experts: Experts) -> bool:
    """`load` is the visits to the average expert."""
    hidden = experts.down.values.shape[1]
    by_blocks = all(weight.quantized and weight.channel_scales is None for weight in (experts.gate_up, experts.down))
    return load >= MIN_LOAD and by_blocks and hidden % RUN == 0 and on_hopper()


@functools.cache
def _encode_tensor_map(address: int, lines: int, depth: int) -> bytes:
    from cuda.bindings import driver  # It comes with the CUDA build of torch alone.

    # Line 8t + 2j + e of every 32 lands at 8j + 2t + e. Each axis is its size, its stride in lines, and its box.
    axes = [(2, 1, 2), (4, 8, 4), (4, 2, 4), (lines // 32, 32, 2)]
    sizes, strides, box = zip(*axes, strict=True)
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        1 + len(axes),
        address,
        [driver.cuuint64_t(size) for size in (depth, *sizes)],
        [driver.cuuint64_t(stride * depth) for stride in strides],
        [driver.cuuint32_t(size) for size in (BLOCK, *box)],
        [driver.cuuint32_t(1)] * (1 + len(axes)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"cuTensorMapEncodeTiled failed with {status.name}")
    return ctypes.string_at(encoded.getPtr(), 128)


def _tensor_map(weight: Tensor) -> bytes | None:
    """The weights [experts, lines, depth] for the copy engine, in boxes of 64 lines by one block."""
    count, lines, depth = weight.shape
    return None if compile_only() else _encode_tensor_map(weight.data_ptr(), count * lines, depth)


@triton.jit(do_not_specialize=["rows"])
def _transpose_scales(
    scales: tl.tensor, out: tl.tensor, rows: tl.tensor, BLOCKS: tl.constexpr, STRIDE: tl.constexpr, LANES: tl.constexpr
) -> None:
    release()
    wait()
    row = tl.program_id(0) * TRANSPOSED_ROWS + tl.arange(0, TRANSPOSED_ROWS)[:, None]
    block = tl.arange(0, LANES)[None, :]
    inside = (row < rows) & (block < BLOCKS)
    tl.store(out + row * STRIDE + block, tl.load(scales + block * rows + row, inside), inside)


def _scales_by_row(scales: Tensor) -> Tensor:
    """From [blocks, rows] to [rows, blocks], padded to whole quads."""
    blocks, rows = scales.shape
    out = scales.new_empty(rows, _in_quads(blocks))
    grid = (triton.cdiv(rows, TRANSPOSED_ROWS.value),)
    launch(_transpose_scales, grid, scales, out, rows, blocks, out.shape[1], triton.next_power_of_2(blocks))
    return out


def _in_quads(blocks: int) -> int:
    return blocks + -blocks % QUAD


def _program(slots: int, experts: Experts) -> Program:
    count, hidden, width = experts.down.values.shape
    blocks, runs = width // BLOCK, hidden // RUN
    cluster = 2 if blocks % 2 == runs % 2 == 0 else 1
    longest = max(1, DOWN_BLOCKS // blocks)
    span = max(span for span in range(1, longest + 1) if runs % (span * cluster) == 0)
    macros = dict(HIDDEN=hidden, WIDTH=width, SLOTS=slots, EXPERTS=count)
    macros |= dict(SPAN=span, LAG=max(1, GATE_LEAD // blocks), CLUSTER=cluster, CLAMPED=int(experts.limit is not None))
    return Program("experts_wide.cu", 384, RING_BYTES + 8 * count, tuple(macros.items()))


def products(x: Activation, visits: Visits, experts: Experts, out: Terms) -> None:
    """Write each listed visit's weighted output into `out` [rows, slots, hidden]."""
    assert x.codes is not None and x.scales is not None and x.codes.is_contiguous() and x.scales.is_contiguous()
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    (rows, slots), width = visits.shares.shape, experts.down.values.shape[2]
    inner = x.codes.new_empty(visits.tiles * TILE, width, dtype=FP8)
    inner_scales = x.scales.new_empty(len(inner), _in_quads(width // BLOCK))
    maps = _tensor_map(experts.gate_up.values), _tensor_map(experts.down.values)
    operands = x.codes, _scales_by_row(x.scales), experts.gate_up.scales, experts.down.scales
    arguments = *maps, *operands, *visits, inner, inner_scales, out, rows, visits.tiles, width // BLOCK
    _program(slots, experts).launch("experts", SMS, *arguments, float(experts.limit or 0))
