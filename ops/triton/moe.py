"""The MoE in four launches: router logits; top-k and grouping; gate and up; down."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import ConfigError
from braid.ops.moe import Experts, Router
from braid.ops.tensors import BLOCK, Activation, Terms, Weight
from braid.ops.triton.experts import Visits, down, down_parts, gate_up, visits_for
from braid.ops.triton.gemm import NARROW_PARTS, product
from braid.ops.triton.launch import launch, release, wait
from braid.ops.triton.tiles import REGISTERS, load_total

LOWEST = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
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
) -> None:
    """One warp chooses a row's experts, and enters the row in each one's list."""
    release()
    row, expert, slot = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, SLOT_LANES)
    nudge = tl.load(bias + expert, expert < ROUTED, 0.0)
    wait()
    position = tl.load(positions + row)
    first = logits + row * PARTS * ROUTED
    score = tl.sigmoid(load_total(first + expert, ROUTED, expert < ROUTED, PARTS))
    # Integers in the floats' order: a warp reduces them in one instruction, and NaN cannot derail the choice.
    bits = (score + nudge).to(tl.int32, bitcast=True)
    key = tl.where(expert < ROUTED, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST + 1), LOWEST)
    chosen = ROUTED - TOP_K + slot  # The slots after TOP_K keep this: the shared experts.
    for i in tl.static_range(TOP_K):
        best = tl.min(tl.where(key == tl.max(key), expert, LANES))
        key = tl.where(expert == best, LOWEST, key)
        chosen = tl.where(slot == i, best, chosen)
    visits = (slot < SLOTS) & (position >= 0)
    place = tl.atomic_add(counts + chosen, 1, visits, sem="relaxed")
    share = tl.where(slot < TOP_K, tl.gather(score, tl.minimum(chosen, ROUTED - 1), 0), 0.0)
    share = tl.where(slot < TOP_K, share / (tl.sum(share) + 1e-20) * scale, 1.0)
    tl.store(shares + row * SLOTS + slot, share, visits)
    tl.store(members + chosen * rows + place, row * SLOTS + slot, visits)
    if position < 0:
        for start in range(0, out_stride, 1024):
            at = start + tl.arange(0, 1024)
            tl.store(out + row.to(tl.int64) * out_stride + at, 0.0, at < out_stride)


def group(x: Tensor, router: Router, positions: Tensor, visits: Visits, out: Terms) -> None:
    """Fill `visits`, and zero the padding rows of `out`."""
    (rows, slots), routed = visits.shares.shape, len(router.weight)
    logits = product(Activation(x), Weight(router.weight), torch.float32, NARROW_PARTS, visits.counters)
    lists = visits.counters, visits.members, visits.shares
    sizes = logits.shape[1], routed, router.top_k, slots, *map(triton.next_power_of_2, (routed, slots))
    launch(
        _route,
        (rows,),
        logits,
        router.bias,
        positions,
        *lists,
        out,
        router.scale,
        rows,
        out.stride(0),
        *sizes,
        num_warps=1,
        maxnreg=REGISTERS,
    )


def moe(x: Activation, router: Router, experts: Experts, positions: Tensor) -> Terms:
    rows, hidden = x.values.shape
    width, multiple = experts.down.values.shape[2], BLOCK if experts.down.quantized else 8
    if width % multiple:
        raise ConfigError(f"the GPU kernels need each rank's expert width to be a multiple of {multiple}, not {width}")
    slots = router.top_k + len(experts.down.values) - len(router.weight)
    visits = visits_for(rows, slots, experts)
    out = x.values.new_empty(rows, slots * down_parts(experts), hidden)
    group(x.values, router, positions, visits, out)
    down(gate_up(x, experts, visits), experts, visits, out)
    return out
