"""The router, and the choice of kernels for the experts.

For up to 8 rows the MoE is three launches: router logits; top-k; experts_stream.cu. For more it is four: router logits;
top-k and grouping; gate and up; down. For many, and for rows that are routed already, the visits are listed by kernels
of their own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import ConfigError
from braid.ops.kernels import experts_stream, experts_wide
from braid.ops.kernels.experts import down, down_parts, gate_up, tiling_for
from braid.ops.kernels.gemm import NARROW_PARTS, gemm
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import REGISTERS, load_total
from braid.ops.kernels.visits import Visits, close_visits, list_visits, visits_for, zero_row
from braid.ops.moe import EVERY_EXPERT, Experts, ExpertShard, Router, Routing
from braid.ops.tensors import BLOCK, Activation, Terms, Weight

LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Integers in the floats' order: a warp reduces them in one instruction, and NaN cannot derail a choice."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST + 1)


@triton.jit
def _in_best_groups(
    biased: tl.tensor, ROUTED: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    expert = tl.arange(0, biased.shape[0])
    home = expert // (ROUTED // GROUPS)
    worths: tl.tuple = ()
    for i in tl.static_range(GROUPS):
        own = tl.where(home == i, biased, -float("inf"))
        best, at = tl.max(own, 0, return_indices=True)
        worths += (_ordered(best + tl.max(tl.where(expert == at, -float("inf"), own))),)
    worth, beaten = tl.zeros(expert.shape, tl.int32), tl.zeros(expert.shape, tl.int32)
    for i in tl.static_range(GROUPS):
        worth = tl.where(home == i, worths[i], worth)
    for i in tl.static_range(GROUPS):
        beaten += ((worths[i] > worth) | ((worths[i] == worth) & (i < home))).to(tl.int32)
    return beaten < TOP_GROUPS


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    out_stride: tl.tensor,
    PARTS: tl.constexpr,
    ROUTED: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
    SLOT_LANES: tl.constexpr,
    LOGITS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """One warp chooses a row's experts, and either writes their `ids` or enters the row in each one's list.

    Before it waits, it reads the router's bias.
    """
    release()
    row, expert, slot = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, SLOT_LANES)
    nudge = tl.load(bias + expert, expert < ROUTED, 0.0)
    wait()
    position = tl.load(positions + row)
    first = logits + row * PARTS * LOGITS
    score = load_total(first + expert, LOGITS, expert < ROUTED, PARTS)
    opening = tl.sigmoid(load_total(first + ROUTED, LOGITS, True, PARTS)) if LOGITS > ROUTED else 1.0
    # A softmax's denominator cancels in the shares.
    score = tl.exp(score - tl.max(tl.where(expert < ROUTED, score, -float("inf")))) if SOFTMAX else tl.sigmoid(score)
    key = tl.where(expert < ROUTED, _ordered(score + nudge), LOWEST)
    if TOP_GROUPS < GROUPS:
        key = tl.where(_in_best_groups(score + nudge, ROUTED, GROUPS, TOP_GROUPS), key, LOWEST)
    chosen = ROUTED - TOP_K + slot  # The slots after TOP_K keep this: the shared experts.
    for i in tl.static_range(TOP_K):
        best = tl.min(tl.where(key == tl.max(key), expert, LANES))
        key = tl.where(expert == best, LOWEST, key)
        chosen = tl.where(slot == i, best, chosen)
    visits = (slot < SLOTS) & (position >= 0)
    if ids is None:
        place = tl.atomic_add(counts + chosen, 1, visits, sem="relaxed")
    share = tl.where(slot < TOP_K, tl.gather(score, tl.minimum(chosen, ROUTED - 1), 0), 0.0)
    share = tl.where(slot < TOP_K, share / (tl.sum(share) + 1e-20) * scale, opening)
    tl.store(shares + row * SLOTS + slot, tl.where(visits, share, 0.0), slot < SLOTS)
    if ids is None:
        tl.store(members + chosen * rows + place, row * SLOTS + slot, visits)
        if position < 0:
            zero_row(out, row, out_stride)
    else:
        tl.store(ids + row * SLOTS + slot, tl.where(visits, chosen, -1), slot < SLOTS)


def _choose(logits: Terms, router: Router, positions: Tensor, shares: Tensor, **outputs: Tensor | int | None) -> None:
    rows, slots = shares.shape
    routed = len(router.bias)
    launch(
        _route,
        (rows,),
        logits=logits,
        bias=router.bias,
        positions=positions,
        shares=shares,
        scale=router.scale,
        rows=rows,
        **outputs,
        PARTS=logits.shape[1],
        ROUTED=routed,
        TOP_K=router.top_k,
        SLOTS=slots,
        LANES=triton.next_power_of_2(routed),
        SLOT_LANES=triton.next_power_of_2(slots),
        LOGITS=len(router.weight),
        SOFTMAX=router.softmax,
        GROUPS=router.groups[0],
        TOP_GROUPS=router.groups[1],
        num_warps=1,
        maxnreg=REGISTERS,
    )


def select_experts(
    x: Tensor, router: Router, shared: int, positions: Tensor, counters: Tensor | None = None
) -> Routing:
    """Also zeroes `counters`."""
    shape = len(x), router.top_k + shared
    ids = x.new_empty(shape, dtype=torch.int32)
    weights = x.new_empty(shape, dtype=torch.float32)
    logits = gemm(Activation(x), Weight(router.weight), torch.float32, NARROW_PARTS, counters)
    _choose(logits, router, positions, weights, ids=ids, counts=None, members=None, out=None, out_stride=0)
    return Routing(ids, weights)


def group(x: Tensor, router: Router, positions: Tensor, visits: Visits, out: Terms) -> None:
    """Route the rows into `visits`, and zero the padding rows of `out`."""
    logits = gemm(Activation(x), Weight(router.weight), torch.float32, NARROW_PARTS, visits.counters)
    lists = dict(counts=visits.counters, members=visits.members)
    _choose(logits, router, positions, visits.shares, ids=None, **lists, out=out, out_stride=out.stride(0))


def _check_width(experts: Experts) -> None:
    width, multiple = experts.down.values.shape[2], BLOCK if experts.down.quantized else 8
    if width % multiple:
        raise ConfigError(f"the GPU kernels need each rank's expert width to be a multiple of {multiple}, not {width}")


def run_experts(x: Activation, routing: Routing, experts: Experts, shard: ExpertShard = EVERY_EXPERT) -> Terms:
    _check_width(experts)
    rows, slots = routing.ids.shape
    count, hidden, _ = experts.down.values.shape
    load = rows * slots / shard.size / count
    if experts_wide.suits(load, experts):
        terms = x.values.new_empty(rows, slots, hidden)
        visits = list_visits(routing, shard, count, experts_wide.TILE, terms)
        experts_wide.run(x, visits, experts, terms)
    else:
        tiling = tiling_for(rows, load, experts)
        terms = x.values.new_empty(rows, slots * down_parts(experts, tiling), hidden)
        visits = list_visits(routing, shard, count, tiling.rows, terms)
        down(gate_up(x, experts, visits, tiling), experts, visits, tiling, terms)
    return close_visits(terms, routing, shard)


def moe(x: Activation, router: Router, experts: Experts, positions: Tensor) -> Terms:
    _check_width(experts)
    rows = len(positions)
    count, hidden, _ = experts.down.values.shape
    shared = count - len(router.bias)
    slots = router.top_k + shared
    load = rows * slots / count
    if experts_stream.suits(rows, slots, experts):
        counters = positions.new_empty(rows * slots, dtype=torch.int32)
        routing = select_experts(x.values, router, shared, positions, counters)
        return experts_stream.run(x, routing, experts, shared, counters)
    if experts_wide.suits(load, experts):
        return run_experts(x, select_experts(x.values, router, shared, positions), experts)
    tiling = tiling_for(rows, load, experts)
    visits = visits_for(rows, slots, count, tiling.rows, positions.device)
    terms = x.values.new_empty(rows, slots * down_parts(experts, tiling), hidden)
    group(x.values, router, positions, visits, terms)
    down(gate_up(x, experts, visits, tiling), experts, visits, tiling, terms)
    return terms
