"""The MoE with NVFP4 experts: the routing of moe.py, then the two products of nvfp4.cu."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.experts import Visits, visits_for
from braid.ops.kernels.launch import SMS, launch, release, wait
from braid.ops.kernels.moe import group
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import load_total
from braid.ops.moe import Router
from braid.ops.nvfp4 import STEP, Packed
from braid.ops.tensors import Terms

SPAN = tl.constexpr(1024)  # Channels for one program of `_place_shared`.
WARPS = 4


class ExpertTiling(NamedTuple):
    """The shape of a block, in the words of nvfp4.cu."""

    rows: int
    tall: int
    wide: int
    stages: int
    resident: int


def _plan(visits: int, experts: int, width: int) -> ExpertTiling:
    """From timings on an H200."""
    if visits * width <= 2 * SMS * 128 and visits <= experts:  # Few experts need short blocks to fill the card.
        return ExpertTiling(16, 2, 4, 3, 2)
    if visits <= 14 * experts:
        return ExpertTiling(24, 4, 2, 3, 3)
    if visits <= 26 * experts:
        return ExpertTiling(32, 4, 2, 2, 3)
    return ExpertTiling(64, 4, 2, 3, 2)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _place_shared(
    shared: tl.tensor,
    shares: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Put the shared experts' weighted output in a row's last slot."""
    release()
    wait()
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    live, last = (channel < HIDDEN) & (tl.load(positions + row) >= 0), row * SLOTS + SLOTS - 1
    total = load_total(shared + row * PARTS * HIDDEN + channel, HIDDEN, live, PARTS)
    tl.store(out + last * HIDDEN + channel, total * tl.load(shares + last), live)


def _gemm(x: Tensor, weight: Packed, visits: Visits, out: Tensor, tiling: ExpertTiling, producers: int = 0) -> int:
    """Launch one product, and return how many blocks share a tile. Those of gate and up are down's `producers`."""
    (rows, slots), (experts, matrices), depth = visits.shares.shape, weight.factors.shape, x.shape[1]
    wide, turns = min(tiling.wide, (depth & -depth) // STEP), 4 if producers else 1
    size = tiling.stages * (WARPS * tiling.tall * wide * 576 + tiling.rows * (128 * wide + 16)) + 8 * tiling.rows
    macros = dict(GATED=matrices - 1, LINES=out.shape[-1], DEPTH=depth, EXPERTS=experts, SLOTS=slots, ROWS=tiling.rows)
    macros |= dict(TALL=tiling.tall, WIDE=wide, STAGES=tiling.stages, RESIDENT=tiling.resident, TURNS=turns)
    pieces = triton.cdiv(weight.words.shape[1], 16 * tiling.tall * WARPS * turns)
    program = Program("nvfp4.cu", 32 * WARPS, size, tuple(macros.items()))
    program.launch("gemm", pieces * visits.tiles, x, *weight, *visits, out, rows, producers)
    return pieces


def moe_nvfp4(
    x: Tensor, router: Router, gate_up: Packed, down: Packed, shared: Terms | None, positions: Tensor
) -> Terms:
    assert x.is_contiguous() and (shared is None or shared.is_contiguous())
    (rows, hidden), experts, width = x.shape, len(down.words), 4 * down.words.shape[2]
    slots, tiling = router.top_k + (shared is not None), _plan(rows * router.top_k, experts, width)
    visits = visits_for(rows, slots, experts + 1, tiling.rows, x.device)  # The shared slot has a list too.
    out, inner = x.new_empty(rows, slots, hidden), x.new_empty(rows * slots, width)
    group(x, router, positions, visits, out)
    if shared is not None:
        grid = rows, triton.cdiv(hidden, SPAN.value)
        launch(_place_shared, grid, shared, visits.shares, positions, out, shared.shape[1], slots, hidden)
    _gemm(inner, down, visits, out, tiling, _gemm(x, gate_up, visits, inner, tiling))
    return out
