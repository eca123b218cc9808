"""Lists of each expert's visits, and the sum of each row's.

A visit is `row * slots + slot`. Its result does not depend on its place in a tile, so the order in which
rows enter an expert's list changes no bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import REGISTERS, load_total
from braid.ops.moe import ExpertShard, Routing
from braid.ops.tensors import Terms

SPAN = tl.constexpr(1024)  # Channels for one program of the sum.
LISTED = tl.constexpr(128)  # Visits for one program of the listing: one for each thread.


class Visits(NamedTuple):
    # [experts + tiles + 1]: each expert's visits; then from zero each tile's finished producers, and a queue's head
    counters: Tensor
    members: Tensor  # [experts, rows], each expert's visits
    shares: Tensor  # [rows, slots], float32, each visit's weight

    @property
    def tiles(self) -> int:
        return len(self.counters) - len(self.members) - 1


def visits_for(rows: int, slots: int, count: int, height: int, device: torch.device) -> Visits:
    """Room for `count` experts, and for the most tiles of `height` visits that any routing can need."""
    visited = min(rows * slots, count)
    tiles = min(visited + (rows * slots - visited) // height, visited * triton.cdiv(rows, height))
    return Visits(
        torch.empty(count + tiles + 1, dtype=torch.int32, device=device),
        torch.empty(count, rows, dtype=torch.int32, device=device),
        torch.empty(rows, slots, dtype=torch.float32, device=device),
    )


@triton.jit
def _local_ids(ids: tl.tensor, row: tl.tensor, rank: tl.tensor, RANKS: tl.constexpr, ROUTED: tl.constexpr) -> tl.tensor:
    """As `braid.ops.moe.local_ids`, but another rank's visit may be any negative number."""
    if RANKS > 1:
        routed = ids - rank * ROUTED
        shared = tl.where(row % RANKS == rank, ids - (RANKS - 1) * ROUTED, -1)
        ids = tl.where(ids >= RANKS * ROUTED, shared, tl.where(routed < ROUTED, routed, -1))
    return ids


@triton.jit
def zero_row(terms: tl.tensor, row: tl.tensor, size: tl.tensor) -> None:
    for start in range(0, size, SPAN):
        at = start + tl.arange(0, SPAN)
        tl.store(terms + row.to(tl.int64) * size + at, 0.0, at < size)


@triton.jit(do_not_specialize=["count"])
def _clear(
    counters: tl.tensor, count: tl.tensor, ids: tl.tensor, terms: tl.tensor, row_size: tl.tensor, SLOTS: tl.constexpr
) -> None:
    """A program clears its share of the counters. It also zeroes its row of any `terms`, if that is padding."""
    release()
    wait()
    row = tl.program_id(0)
    for start in range(row * LISTED, count, tl.num_programs(0) * LISTED):
        at = start + tl.arange(0, LISTED)
        tl.store(counters + at, 0, at < count)
    if terms is not None:  # noqa: SIM102 (this one is decided while compiling)
        if tl.load(ids + row * SLOTS) < 0:
            zero_row(terms, row, row_size)


@triton.jit(do_not_specialize=["rows", "rank"])
def _list_visits(
    ids: tl.tensor,
    counters: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    ROUTED: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    release()
    wait()
    visit = tl.program_id(0) * LISTED + tl.arange(0, LISTED)
    expert = _local_ids(tl.load(ids + visit, visit < rows * SLOTS, -1), visit // SLOTS, rank, RANKS, ROUTED)
    place = tl.atomic_add(counters + expert, 1, expert >= 0, sem="relaxed")
    tl.store(members + expert * rows + place, visit, expert >= 0)


def list_visits(routing: Routing, shard: ExpertShard, count: int, height: int, terms: Terms) -> Visits:
    """The visits to the `count` experts of `shard`, ready for tiles of `height`.

    `terms` will take their results. If `close_visits` is to leave it open, its padding rows are zeroed here.
    """
    rows, slots = routing.ids.shape
    visits = visits_for(rows, slots, count, height, routing.ids.device)._replace(shares=routing.weights)
    open_terms = terms if shard.size == 1 else None
    launch(_clear, (rows,), visits.counters, len(visits.counters), routing.ids, open_terms, terms.stride(0), slots)
    grid = (triton.cdiv(rows * slots, LISTED.value),)
    launch(_list_visits, grid, routing.ids, visits.counters, visits.members, rows, *shard, slots)
    return visits


@triton.jit(do_not_specialize=["rank"])
def _sum_visits(
    terms: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    ROUTED: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """Visits that are padding or another rank's were never written, and are not read."""
    SPANS: tl.constexpr = (HIDDEN + SPAN - 1) // SPAN
    release()
    wait()
    row, channel = tl.program_id(0) // SPANS, tl.program_id(0) % SPANS * SPAN + tl.arange(0, SPAN)
    total = tl.zeros([SPAN], tl.float32)
    for slot in tl.static_range(SLOTS):
        visit = row * SLOTS + slot
        own = _local_ids(tl.load(ids + visit), row, rank, RANKS, ROUTED) >= 0
        total += load_total(
            terms + visit.to(tl.int64) * PARTS * HIDDEN + channel, HIDDEN, own & (channel < HIDDEN), PARTS
        )
    tl.store(out + row.to(tl.int64) * HIDDEN + channel, total, channel < HIDDEN)


def close_visits(terms: Terms, routing: Routing, shard: ExpertShard) -> Terms:
    """A rank with every expert has written all of `terms`, and leaves the sum to the next kernel. Others sum theirs."""
    if shard.size == 1:
        return terms
    rows, slots = routing.ids.shape
    hidden = terms.shape[2]
    out = terms.new_empty(rows, 1, hidden)
    sizes = slots, terms.shape[1] // slots, hidden
    grid = (rows * triton.cdiv(hidden, SPAN.value),)
    launch(_sum_visits, grid, terms, routing.ids, out, *shard, *sizes, maxnreg=REGISTERS)
    return out
