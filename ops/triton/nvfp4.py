"""The MoE with NVFP4 experts: the routing of moe.py, then the two products of nvfp4.cu."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.moe import Router
from braid.ops.nvfp4 import STEP, Packed
from braid.ops.tensors import Terms
from braid.ops.triton.experts import Visits, visits_for
from braid.ops.triton.launch import launch, release, wait
from braid.ops.triton.moe import group
from braid.ops.triton.nvrtc import Program
from braid.ops.triton.tiles import load_total

SPAN = tl.constexpr(1024)  # Channels for one program of `_place_shared`.


class Plan(NamedTuple):
    """The shape of one product's blocks. nvfp4.cu explains the words."""

    rows: int
    warps: int
    tall: int
    wide: int
    stages: int
    resident: int
    turns: int = 1


def _plans(load: float) -> tuple[Plan, Plan]:
    """For the two products, from timings on an H200. `load` is an expert's mean number of visits."""
    if load <= 0.4:
        return Plan(16, 4, 2, 4, 3, 2), Plan(16, 4, 2, 2, 4, 4, 2)
    if load <= 4:
        return Plan(16, 4, 4, 2, 3, 3), Plan(16, 4, 2, 2, 4, 4, 4)
    if load <= 24:
        return Plan(32, 4, 4, 2, 3, 3), Plan(32, 4, 2, 4, 2, 3, 8)
    return Plan(64, 4, 4, 2, 3, 2), Plan(64, 4, 4, 2, 3, 2, 8)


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
    """Launch one product, and return how many blocks share a tile."""
    (rows, slots), (experts, matrices), depth = visits.shares.shape, weight.factors.shape, x.shape[1]
    wide = min(plan.wide, (depth & -depth) // STEP)
    size = plan.stages * (plan.warps * plan.tall * wide * 576 + plan.rows * (128 * wide + 16)) + 8 * plan.rows
    macros = dict(GATED=matrices - 1, LINES=out.shape[-1], DEPTH=depth, EXPERTS=experts, SLOTS=slots, ROWS=plan.rows)
    macros |= dict(TALL=plan.tall, WIDE=wide, STAGES=plan.stages, RESIDENT=plan.resident, CLUSTER=1)
    pieces = triton.cdiv(weight.words.shape[1], 16 * plan.tall * plan.warps * plan.turns)
    program = Program("nvfp4.cu", 32 * plan.warps, size, tuple(macros.items()))
    program.launch("product", pieces * visits.tiles, x, *weight, *visits, out, rows, plan.turns, producers)
    return pieces


def moe_nvfp4(
    x: Tensor, router: Router, gate_up: Packed, down: Packed, shared: Terms | None, positions: Tensor
) -> Terms:
    assert x.is_contiguous() and (shared is None or shared.is_contiguous())
    (rows, hidden), experts, width = x.shape, len(down.words), 4 * down.words.shape[2]
    slots, (first, second) = router.top_k + (shared is not None), _plans(rows * router.top_k / experts)
    visits = visits_for(rows, slots, experts + 1, first.rows, x.device)  # The shared slot has a list too.
    out, inner = x.new_empty(rows, slots, hidden), x.new_empty(rows * slots, width)
    group(x, router, positions, visits, out)
    if shared is not None:
        grid = rows, triton.cdiv(hidden, SPAN.value)
        launch(_place_shared, grid, shared, visits.shares, positions, out, shared.shape[1], slots, hidden)
    _product(inner, down, visits, out, second, _product(x, gate_up, visits, inner, first))
    return out
