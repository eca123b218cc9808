"""The MoE with NVFP4 experts: the routing of moe.py, then the two products of nvfp4.cu."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.moe import Router
from braid.ops.nvfp4 import STEP, Packed
from braid.ops.tensors import Terms
from braid.ops.triton.experts import Visits, visits_for
from braid.ops.triton.launch import SMS, launch, release, wait
from braid.ops.triton.moe import group
from braid.ops.triton.nvrtc import Program
from braid.ops.triton.tiles import load_total

SPAN = tl.constexpr(1024)  # Channels for one program of `_place_shared`.
WARPS = 4


class Plan(NamedTuple):
    """The shape of a block, in the words of nvfp4.cu."""

    rows: int
    tall: int
    wide: int
    stages: int
    resident: int


def _plan(visits: int, experts: int, width: int) -> Plan:
    """From timings on an H200."""
    if visits * width <= 2 * SMS * 128 and visits <= experts:  # Few experts need short blocks to fill the card.
        return Plan(16, 2, 4, 3, 2)
    if visits <= 14 * experts:
        return Plan(24, 4, 2, 3, 3)
    if visits <= 26 * experts:
        return Plan(32, 4, 2, 2, 3)
    return Plan(64, 4, 2, 3, 2)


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


def _product(x: Tensor, weight: Packed, visits: Visits, out: Tensor, plan: Plan, producers: int = 0) -> int:
    """Launch one product, and return how many blocks share a tile. Those of gate and up are down's `producers`."""
    (rows, slots), (experts, matrices), depth = visits.shares.shape, weight.factors.shape, x.shape[1]
    wide, turns = min(plan.wide, (depth & -depth) // STEP), 4 if producers else 1
    size = plan.stages * (WARPS * plan.tall * wide * 576 + plan.rows * (128 * wide + 16)) + 8 * plan.rows
    macros = dict(GATED=matrices - 1, LINES=out.shape[-1], DEPTH=depth, EXPERTS=experts, SLOTS=slots, ROWS=plan.rows)
    macros |= dict(TALL=plan.tall, WIDE=wide, STAGES=plan.stages, RESIDENT=plan.resident, TURNS=turns)
    pieces = triton.cdiv(weight.words.shape[1], 16 * plan.tall * WARPS * turns)
    program = Program("nvfp4.cu", 32 * WARPS, size, tuple(macros.items()))
    program.launch("product", pieces * visits.tiles, x, *weight, *visits, out, rows, producers)
    return pieces


def moe_nvfp4(
    x: Tensor, router: Router, gate_up: Packed, down: Packed, shared: Terms | None, positions: Tensor
) -> Terms:
    assert x.is_contiguous() and (shared is None or shared.is_contiguous())
    (rows, hidden), experts, width = x.shape, len(down.words), 4 * down.words.shape[2]
    slots, plan = router.top_k + (shared is not None), _plan(rows * router.top_k, experts, width)
    visits = visits_for(rows, slots, experts + 1, plan.rows, x.device)  # The shared slot has a list too.
    out, inner = x.new_empty(rows, slots, hidden), x.new_empty(rows * slots, width)
    group(x, router, positions, visits, out)
    if shared is not None:
        grid = rows, triton.cdiv(hidden, SPAN.value)
        launch(_place_shared, grid, shared, visits.shares, positions, out, shared.shape[1], slots, hidden)
    _product(inner, down, visits, out, plan, _product(x, gate_up, visits, inner, plan))
    return out
