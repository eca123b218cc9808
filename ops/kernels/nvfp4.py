"""The MoE with NVFP4 experts: the routing of moe.py, then the two GEMMs of nvfp4.cu."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels import nvfp4_portable
from braid.ops.kernels.launch import SMS, gpu, launch, release, wait
from braid.ops.kernels.moe import group
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import BLOCK, load_total, widen_fp8
from braid.ops.kernels.visits import Visits, list_visits, visits_for
from braid.ops.moe import EVERY_EXPERT, Router, Routing
from braid.ops.nvfp4 import STEP, Packed
from braid.ops.tensors import Activation, Terms

SPAN = tl.constexpr(1024)  # Channels for one program of `_place_shared`.
WARPS = 4
PATCH_BYTES = 576  # The codes and scales of 16 x 64 weights.


class Nvfp4Tiling(NamedTuple):
    """The shape of a block, in the words of nvfp4.cu."""

    rows: int
    patches_m: int
    patches_k: int
    stages: int
    resident: int


def _tiling_for(visits: int, experts: int, width: int) -> Nvfp4Tiling:
    """From timings on an H200. The portable kernel takes only `rows` from it."""
    if not gpu().hopper_kernels:
        return Nvfp4Tiling(nvfp4_portable.tile_rows(visits, experts), 4, 2, 2, 1)
    if visits * width <= 2 * SMS * 128 and visits <= experts:  # Few experts need short blocks to fill the card.
        return Nvfp4Tiling(16, 2, 4, 3, 2)
    if visits <= 14 * experts:
        return Nvfp4Tiling(24, 4, 2, 3, 3)
    if visits <= 26 * experts:
        return Nvfp4Tiling(32, 4, 2, 2, 3)
    return Nvfp4Tiling(64, 4, 2, 3, 2)


@triton.jit
def _place_shared(
    shared: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Put the shared experts' weighted output in a row's last slot. A padding row's weight is zero."""
    release()
    wait()
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    last = row * SLOTS + SLOTS - 1
    live = channel < HIDDEN
    total = load_total(shared + row * PARTS * HIDDEN + channel, HIDDEN, live, PARTS)
    tl.store(out + last * HIDDEN + channel, total * tl.load(shares + last), live)


def _gemm(x: Tensor, weight: Packed, visits: Visits, out: Tensor, tiling: Nvfp4Tiling, producers: int = 0) -> int:
    """Launch one GEMM, and return how many blocks share a tile. Those of gate and up are down's `producers`."""
    rows, slots = visits.shares.shape
    experts, matrices = weight.factors.shape
    depth = x.shape[1]
    patches_k = min(tiling.patches_k, (depth & -depth) // STEP)  # A step must divide the depth.
    turns = 4 if producers else 1
    stage_bytes = WARPS * tiling.patches_m * patches_k * PATCH_BYTES + tiling.rows * (128 * patches_k + 16)
    shared_bytes = tiling.stages * stage_bytes + 8 * tiling.rows
    macros = dict(GATED=matrices - 1, CHANNELS=out.shape[-1], DEPTH=depth, EXPERTS=experts, SLOTS=slots)
    macros |= dict(ROWS=tiling.rows, PATCHES_M=tiling.patches_m, PATCHES_K=patches_k)
    macros |= dict(STAGES=tiling.stages, RESIDENT=tiling.resident, TURNS=turns)
    splits = triton.cdiv(weight.words.shape[1], 16 * tiling.patches_m * WARPS * turns)
    program = Program("nvfp4.cu", 32 * WARPS, shared_bytes, tuple(macros.items()))
    program.launch("gemm", splits * visits.tiles, x, *weight, *visits, out, rows, producers)
    return splits


@triton.jit(do_not_specialize=["rows"])
def _dequantize(codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor, HIDDEN: tl.constexpr) -> None:
    release()
    wait()
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = channel < HIDDEN
    scale = tl.load(scales + channel // BLOCK * rows + row, inside)
    values = widen_fp8(tl.load(codes + row * HIDDEN + channel, inside))
    tl.store(out + row * HIDDEN + channel, values.to(tl.float32) * scale, inside)


def _gemms(
    x: Tensor, gate_up: Packed, down: Packed, shared: Terms | None, tiling: Nvfp4Tiling, visits: Visits, out: Terms
) -> None:
    assert x.is_contiguous() and (shared is None or shared.is_contiguous())
    rows, slots, hidden = out.shape
    if shared is not None:
        grid = rows, triton.cdiv(hidden, SPAN.value)
        launch(_place_shared, grid, shared, visits.shares, out, shared.shape[1], slots, hidden)
    inner = x.new_empty(rows * slots, 4 * down.words.shape[2])
    if gpu().hopper_kernels:
        producers = _gemm(x, gate_up, visits, inner, tiling)
        _gemm(inner, down, visits, out, tiling, producers)
    else:
        nvfp4_portable.gemm(x, gate_up, visits, inner, tiling.rows)
        nvfp4_portable.gemm(inner, down, visits, out, tiling.rows)


def run_experts_nvfp4(x: Activation, routing: Routing, gate_up: Packed, down: Packed, shared: Terms | None) -> Terms:
    values = x.values
    rows, hidden = x.values.shape
    if x.codes is not None:
        values = values.new_empty(rows, hidden)
        launch(_dequantize, (rows, triton.cdiv(hidden, SPAN.value)), x.codes, x.scales, values, rows, hidden)
    slots, experts = routing.ids.shape[1], len(down.words)
    tiling = _tiling_for(rows * (slots - (shared is not None)), experts, 4 * down.words.shape[2])
    out = values.new_empty(rows, slots, hidden)
    visits = list_visits(routing, EVERY_EXPERT, experts + 1, tiling.rows, out)
    _gemms(values, gate_up, down, shared, tiling, visits, out)
    return out


def moe_nvfp4(
    x: Tensor, router: Router, gate_up: Packed, down: Packed, shared: Terms | None, positions: Tensor
) -> Terms:
    rows, hidden = x.shape
    experts = len(down.words)
    slots = router.top_k + (shared is not None)
    tiling = _tiling_for(rows * router.top_k, experts, 4 * down.words.shape[2])
    visits = visits_for(rows, slots, experts + 1, tiling.rows, x.device)  # The shared slot has a list too.
    out = x.new_empty(rows, slots, hidden)
    group(x, router, positions, visits, out)
    _gemms(x, gate_up, down, shared, tiling, visits, out)
    return out
