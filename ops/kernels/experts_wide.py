"""Launching experts_wide.cu, which runs both GEMMs of block-FP8 experts for many rows. It has no interpreter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import SMS, launch, on_hopper, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tensor_map import Axis, tensor_map
from braid.ops.kernels.visits import Visits
from braid.ops.moe import Experts
from braid.ops.tensors import BLOCK, FP8, Activation, Terms

TILE = 128  # The most visits in a tile.
TILE_N = 256  # Output channels that the down GEMM makes at a time.
RING_BYTES = 216 << 10  # Shared memory, apart from two numbers for each expert.
MIN_LOAD = 12  # Visits to the average expert, from which this kernel beats those of experts.py on an H200.
DOWN_BLOCKS = 12  # About how many stages a down task takes.
GATE_LEAD = 300  # Gate tasks in the queue between a tile's gate and down tasks, so that the latter seldom wait.
QUAD = 4  # The kernel copies a row's scales for this many blocks at once.
TRANSPOSED_ROWS = tl.constexpr(32)


def suits(load: float, experts: Experts) -> bool:
    """`load` is the visits to the average expert."""
    hidden = experts.down.values.shape[1]
    return load >= MIN_LOAD and experts.by_blocks and hidden % TILE_N == 0 and on_hopper()


def _tensor_map(weight: Tensor) -> bytes | None:
    """For boxes of 64 rows, in which row 8t + 2j + e of every 32 lands at 8j + 2t + e."""
    count, rows, depth = weight.shape
    axes = Axis(2, depth, 2), Axis(4, 8 * depth, 4), Axis(4, 2 * depth, 4), Axis(count * rows // 32, 32 * depth, 2)
    return tensor_map(weight, *axes)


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
    blocks, n_tiles = width // BLOCK, hidden // TILE_N
    cluster = 2 if blocks % 2 == n_tiles % 2 == 0 else 1
    longest = max(1, DOWN_BLOCKS // blocks)
    task_n_tiles = max(tiles for tiles in range(1, longest + 1) if n_tiles % (tiles * cluster) == 0)
    macros = dict(HIDDEN=hidden, WIDTH=width, SLOTS=slots, EXPERTS=count)
    macros |= dict(
        TASK_N_TILES=task_n_tiles,
        LAG=max(1, GATE_LEAD // blocks),
        CLUSTER=cluster,
        CLAMPED=int(experts.limit is not None),
    )
    return Program("experts_wide.cu", 384, RING_BYTES + 8 * count, tuple(macros.items()))


def run(x: Activation, visits: Visits, experts: Experts, out: Terms) -> None:
    """Write each listed visit's weighted output into `out` [rows, slots, hidden]."""
    assert x.codes is not None and x.scales is not None and x.codes.is_contiguous() and x.scales.is_contiguous()
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    rows, slots = visits.shares.shape
    width = experts.down.values.shape[2]
    inner = x.codes.new_empty(visits.tiles * TILE, width, dtype=FP8)
    inner_scales = x.scales.new_empty(len(inner), _in_quads(width // BLOCK))
    maps = _tensor_map(experts.gate_up.values), _tensor_map(experts.down.values)
    _program(slots, experts).launch(
        "experts",
        SMS,
        *maps,
        x.codes,
        _scales_by_row(x.scales),
        experts.gate_up.scales,
        experts.down.scales,
        *visits,
        inner,
        inner_scales,
        out,
        rows,
        visits.tiles,
        width // BLOCK,
        float(experts.limit or 0),
    )
