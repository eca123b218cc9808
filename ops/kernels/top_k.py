"""The indexer's exact top-k in portable Triton: what `top_k.cu` is for Hopper. One program takes a row.

A score and its position are joined into one key of 63 bits that no other has, and in which a tie goes to the lower
position. A radix select finds the lowest key to keep, and one more pass writes what reaches it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.indexer import IndexQuery
from braid.ops.kernels.index_scores import sortable
from braid.ops.kernels.indexer import empty_selection, scored_pieces
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.paged import Store
from braid.ops.tensors import Batch, Selection

PAGE = tl.constexpr(PAGE_TOKENS)
STEP = tl.constexpr(2048)  # Keys in one step of a pass.
BINS = tl.constexpr(256)
LAST_POSITION = tl.constexpr(2**31 - 1)
NO_SCORE = tl.constexpr(-(2**23))  # The bits of -inf.
WARPS = 16


@triton.jit
def _load_keys(
    row: tl.tensor, start: tl.tensor, count: tl.tensor, shard_stride: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """STEP of a row's `count` keys, with -1 for padding.

    If TOP_K is None the row holds sortable scores. Otherwise it holds candidates, TOP_K for each shard.
    """
    index = start + tl.arange(0, STEP)
    if TOP_K is None:
        score, position = tl.load(row + index, index < count, 0), tl.where(index < count, index, -1)
    else:
        at = row + (index // TOP_K).to(tl.int64) * shard_stride + index % TOP_K
        score = sortable(tl.load(at, index < count, 0).to(tl.float32, bitcast=True))
        position = tl.load(at + TOP_K, index < count, -1)
    key = ((score.to(tl.int64) + 2**31) << 31) + (LAST_POSITION - position.to(tl.int64))
    return tl.where(position >= 0, key, -1)


@triton.jit
def _position(key: tl.tensor) -> tl.tensor:
    return LAST_POSITION - (key & LAST_POSITION).to(tl.int32)


@triton.jit
def _lowest_kept(
    row: tl.tensor, count: tl.tensor, wanted: tl.tensor, shard_stride: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """A floor that the `wanted` greatest keys reach, and no others. `wanted` is at least 1."""
    digit = tl.arange(0, BINS)
    floor, shift = tl.zeros((), tl.int64), tl.full((), 56, tl.int64)
    undecided, wanted = count + tl.zeros((), tl.int32), wanted + tl.zeros((), tl.int32)
    while (undecided > wanted) & (shift >= 0):
        counts = tl.zeros((BINS,), tl.int32)
        for start in range(0, count, STEP):
            digits = (_load_keys(row, start, count, shard_stride, TOP_K) - floor) >> shift
            counted = (digits >= 0) & (digits < BINS)
            counts += tl.histogram(tl.where(counted, digits, 0).to(tl.int32), BINS, counted)
        at_least = tl.sum(counts) - tl.cumsum(counts) + counts
        crossing = tl.max(tl.where(at_least >= wanted, digit, 0))
        wanted -= tl.sum(tl.where(digit > crossing, counts, 0))
        undecided = tl.sum(tl.where(digit == crossing, counts, 0))
        floor += crossing.to(tl.int64) << shift
        shift -= 8
    return floor


@triton.jit
def _write_selection(
    row: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    table: tl.tensor,
    shards: tl.tensor,
    cache_rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """Write the cache rows of the keys that reach `floor`, then zeros up to WIDTH. Returns how many there are."""
    written = 0
    for start in range(0, count, STEP):
        keys = _load_keys(row, start, count, 0, TOP_K)
        kept, own = keys >= floor, _position(keys) // shards
        place = written + tl.cumsum(kept.to(tl.int32)) - 1
        tl.store(cache_rows + place, tl.load(table + own // PAGE, kept, 0) * PAGE + own % PAGE, kept & (place < WIDTH))
        written += tl.sum(kept.to(tl.int32))
    for start in range(written, WIDTH, STEP):
        rest = start + tl.arange(0, STEP)
        tl.store(cache_rows + rest, 0, rest < WIDTH)
    return tl.minimum(written, WIDTH)


@triton.jit(do_not_specialize=["group", "pages", "first", "total"], do_not_specialize_on_alignment=["visible", "slots"])
def _select(
    scores: tl.tensor,
    visible: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    cache_rows: tl.tensor,
    counts: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    total: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """The results go to the rows from `first` on of a `Selection` that has `total` rows, and wrap round.

    A row that sees at most TOP_K keys has no scores. It keeps them all, whatever it reads.
    """
    release()
    wait()
    row = tl.program_id(0).to(tl.int64)
    scores += row * pages * PAGE
    count, table = tl.load(visible + row), page_table + tl.load(slots + row // group).to(tl.int64) * pages
    floor = _lowest_kept(scores, count, TOP_K, 0, None)
    out = (first + row) % total
    tl.store(counts + out, _write_selection(scores, count, floor, table, 1, cache_rows + out * TOP_K, TOP_K, None))


@triton.jit(do_not_specialize=["rows", "shard", "shards"], do_not_specialize_on_alignment=["visible"])
def _candidates(
    scores: tl.tensor,
    visible: tl.tensor,
    candidates: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    shard: tl.tensor,
    shards: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """Programs past `rows` write padding."""
    release()
    wait()
    row = tl.program_id(0).to(tl.int64)
    scores += row * width
    candidates += row * 2 * TOP_K
    count = tl.load(visible + row, row < rows, 0)
    floor = _lowest_kept(scores, count, TOP_K, 0, None)
    written = 0
    for start in range(0, count, STEP):
        keys = _load_keys(scores, start, count, 0, None)
        kept = keys >= floor
        place = written + tl.cumsum(kept.to(tl.int32)) - 1
        score = ((keys >> 31) - 2**31).to(tl.int32)
        tl.store(candidates + place, sortable(score.to(tl.float32, bitcast=True)), kept)  # It is its own inverse.
        tl.store(candidates + TOP_K + place, _position(keys) * shards + shard, kept)
        written += tl.sum(kept.to(tl.int32))
    for start in range(written, TOP_K, STEP):
        rest = start + tl.arange(0, STEP)
        tl.store(candidates + rest, NO_SCORE, rest < TOP_K)
        tl.store(candidates + TOP_K + rest, -1, rest < TOP_K)


@triton.jit
def place_in_shares(shards: tl.tensor, share_rows: tl.tensor) -> tl.tensor:
    """With a program for each row: where this one's first shard lies, in rows, among what `join_shares` takes."""
    start = tl.program_id(0) // share_rows * share_rows
    return (start * shards + tl.program_id(0) - tl.minimum(start, tl.num_programs(0) - share_rows)).to(tl.int64)


@triton.jit(do_not_specialize=["shards", "share_rows"])
def _quotas(
    candidates: tl.tensor, quotas: tl.tensor, shards: tl.tensor, share_rows: tl.tensor, TOP_K: tl.constexpr
) -> None:
    release()
    wait()
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    candidates += place_in_shares(shards, share_rows) * 2 * TOP_K
    shard_stride = share_rows.to(tl.int64) * 2 * TOP_K
    floor = _lowest_kept(candidates, shards * TOP_K, TOP_K, shard_stride, TOP_K)
    for shard in range(shards):
        quota = 0
        for start in range(0, TOP_K, STEP):
            keys = _load_keys(candidates + shard * shard_stride, start, TOP_K, 0, TOP_K)
            quota += tl.sum((keys >= floor).to(tl.int32))
        tl.store(quotas + shard * rows + row, quota)


@triton.jit(
    do_not_specialize=["group", "pages", "shards", "share_rows"], do_not_specialize_on_alignment=["quotas", "slots"]
)
def _keep(
    candidates: tl.tensor,
    quotas: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    cache_rows: tl.tensor,
    counts: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    shards: tl.tensor,
    share_rows: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    release()
    wait()
    row = tl.program_id(0).to(tl.int64)
    candidates += place_in_shares(shards, share_rows) * 2 * TOP_K
    quota, table = tl.load(quotas + row), page_table + tl.load(slots + row // group).to(tl.int64) * pages
    count = tl.where(quota > 0, TOP_K, 0)
    floor = _lowest_kept(candidates, count, quota, 0, TOP_K)
    kept = _write_selection(candidates, count, floor, table, shards, cache_rows + row * TOP_K, TOP_K, TOP_K)
    tl.store(counts + row, kept)


def index_select(query: IndexQuery, cache: Store, batch: Batch, top_k: int, lead: int = 0) -> Selection:
    selection, total = empty_selection(batch, top_k), len(batch.visible)
    for rows, piece, scores in scored_pieces(query, cache, batch, skip=top_k):
        tensors = scores, piece.visible, piece.slots, batch.page_table, *selection
        scalars = batch.group, batch.page_table.shape[1], (rows.start - lead) % total, total
        launch(_select, (len(scores),), *tensors, *scalars, top_k, num_warps=WARPS)
    return selection


def index_candidates(query: IndexQuery, cache: Store, batch: Batch, top_k: int, padding: int = 0) -> Tensor:
    candidates = batch.visible.new_empty(len(batch.visible) + padding, 2, top_k)
    for rows, piece, scores in scored_pieces(query, cache, batch, skip=0):
        out = candidates[rows] if rows.stop < len(batch.visible) else candidates[rows.start :]
        scalars = *scores.shape, batch.shard, batch.shards
        launch(_candidates, (len(out),), scores, piece.visible, out, *scalars, top_k, num_warps=WARPS)
    return candidates


def index_quotas(candidates: Tensor) -> Tensor:
    return _quotas_of_shares(candidates, candidates.shape[1])


def _quotas_of_shares(candidates: Tensor, rows: int) -> Tensor:
    shards, share_rows, _, top_k = candidates.shape[-4:]
    assert candidates.is_contiguous()
    quotas = candidates.new_empty(shards, rows, dtype=torch.int32)
    launch(_quotas, (rows,), candidates, quotas, shards, share_rows, top_k, num_warps=WARPS)
    return quotas


def index_keep(candidates: Tensor, quotas: Tensor, batch: Batch) -> Selection:
    """`candidates` may also be this rank's shard of several shares, where it lies."""
    share_rows, _, top_k = candidates.shape[-3:]
    selection, pages = empty_selection(batch, top_k), batch.page_table.shape[1]
    tensors = candidates, quotas, batch.slots, batch.page_table, *selection
    launch(_keep, (len(quotas),), *tensors, batch.group, pages, batch.shards, share_rows, top_k, num_warps=WARPS)
    return selection


def index_merge(candidates: Tensor, batch: Batch) -> Selection:
    quotas = _quotas_of_shares(candidates, len(batch.visible))
    return index_keep(candidates.select(-4, batch.shard), quotas[batch.shard], batch)
