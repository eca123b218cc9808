"""The indexer's exact top-k in portable Triton: what `top_k.cu` is for Hopper. One program takes a row.

A score and its position are joined into one unique sort key of 64 bits, in which a tie goes to the lower
position. A bisection finds the lowest key to keep, and one more pass writes what reaches it. Long rows of scores are
first cut to a shortlist that fits in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.indexer import IndexQuery
from braid.ops.kernels.index_scores import sortable
from braid.ops.kernels.indexer import empty_selection, scored_chunks
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.paged import Store
from braid.ops.tensors import Batch, Selection

PAGE = tl.constexpr(PAGE_TOKENS)
STEP = tl.constexpr(4096)  # Keys in one step of a pass, and the most in a shortlist.
RUN = tl.constexpr(16)  # Neighbouring keys that one thread lists.
RUNS = tl.constexpr(512)  # In one step.
LAST_POSITION = tl.constexpr(2**31 - 1)
NO_KEY = tl.constexpr(-(2**63))
NO_SCORE = tl.constexpr(-(2**23))  # The bits of -inf.
WARPS = 16
SELECT_WARPS = 8


@triton.jit
def _key(score: tl.tensor, position: tl.tensor) -> tl.tensor:
    return score.to(tl.int64) << 32 | (position ^ LAST_POSITION).to(tl.uint32).to(tl.int64)


@triton.jit
def _position(key: tl.tensor) -> tl.tensor:
    return key.to(tl.int32) ^ LAST_POSITION


@triton.jit
def _load_scores(row: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Those past `count` are anything. A row is whole pages long, and a mask by page allows wide loads."""
    return tl.load(row + index, index < tl.cdiv(count, PAGE) * PAGE)


@triton.jit
def _load_keys(
    row: tl.tensor, start: tl.tensor, count: tl.tensor, shard_stride: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """STEP of a row's `count` keys, with NO_KEY for padding.

    If TOP_K is None the row holds sortable scores. Otherwise it holds candidates, TOP_K for each shard.
    """
    index = start + tl.arange(0, STEP)
    if TOP_K is None:
        return tl.where(index < count, _key(_load_scores(row, index, count), index), NO_KEY)
    else:
        at = row + (index // TOP_K).to(tl.int64) * shard_stride + index % TOP_K
        score = sortable(tl.load(at, index < count, 0).to(tl.float32, bitcast=True))
        position = tl.load(at + TOP_K, index < count, -1)
        return tl.where(position >= 0, _key(score, position), NO_KEY)


@triton.jit
def _find_threshold(
    first: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    spare: tl.tensor,
    shard_stride: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """A threshold that the `wanted` greatest keys reach, and at most `spare` others.

    `first` is the row's first STEP keys.
    """
    threshold = tl.full((), NO_KEY + 1, tl.int64)
    trial, stride = tl.zeros((), tl.int64), tl.full((), 2**62, tl.int64)
    kept = count + tl.zeros((), tl.int32)
    while (kept > wanted + spare) & (trial > threshold):
        reaching = (first >= trial).to(tl.int32)
        for start in range(STEP, count, STEP):
            reaching += (_load_keys(row, start, count, shard_stride, TOP_K) >= trial).to(tl.int32)
        reached = tl.sum(reaching)
        threshold = tl.where(reached >= wanted, trial, threshold)
        kept = tl.where(reached >= wanted, reached, kept)
        trial = threshold + stride
        stride >>= 1
    return threshold


@triton.jit
def _rough_threshold(row: tl.tensor, count: tl.tensor, WANTED: tl.constexpr) -> tl.tensor:
    """A threshold that at least WANTED keys reach, and seldom many more. `count` is at least STEP.

    The row is folded into STEP columns, and only each column's best key is counted.
    """
    column = tl.arange(0, STEP)
    best, position = tl.load(row + column), column
    for start in tl.range(STEP, count, STEP, num_stages=4):
        index = start + column
        score = _load_scores(row, index, count)
        better = (score > best) & (index < count)
        best = tl.where(better, score, best)
        position = tl.where(better, index, position)
    return _find_threshold(_key(best, position), row, STEP, WANTED, WANTED // 16, 0, None)


@triton.jit
def _list_positions(row: tl.tensor, count: tl.tensor, threshold: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    """Count the keys that reach `threshold`, and write the first STEP of their positions to `scratch`, in order.

    A scan is slow, so it goes over runs of keys. A run's word has a bit for each key, and their count above those.
    """
    words = scratch + STEP
    runs = tl.cdiv(count, RUN)
    member = tl.arange(0, RUN)[None, :]
    for start in tl.range(0, runs, RUNS, num_stages=2):
        run = start + tl.arange(0, RUNS)
        index = run[:, None] * RUN + member
        kept = (_key(_load_scores(row, index, count), index) >= threshold) & (index < count)
        tl.store(words + run, tl.sum(tl.where(kept, (1 << member) + 2**RUN, 0), 1), run < runs)
    tl.debug_barrier()
    listed = 0
    for start in tl.range(0, runs, RUNS, num_stages=2):
        run = start + tl.arange(0, RUNS)
        word = tl.load(words + run, run < runs, 0)
        place = listed + tl.cumsum(word >> RUN) - (word >> RUN)
        for bit in tl.static_range(RUN):
            tl.store(scratch + place, run * RUN + bit, (word >> bit & 1 == 1) & (place < STEP))
            place += word >> bit & 1
        listed = tl.max(place)
    tl.debug_barrier()
    return listed


@triton.jit
def _shortlist(
    row: tl.tensor, width: tl.tensor, count: tl.tensor, scratch: tl.tensor, WANTED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The keys to choose from, as their first STEP and their count: a shortlist if it fits, or else the whole row."""
    scratch += tl.program_id(0).to(tl.int64) * (STEP + width // RUN)
    position = tl.arange(0, STEP)
    if count > STEP:
        listed = _list_positions(row, count, _rough_threshold(row, count, WANTED), scratch)
        if listed <= STEP:
            position = tl.load(scratch + position, position < listed, 0)
            count = listed
    live = tl.arange(0, STEP) < count
    return tl.where(live, _key(tl.load(row + position, live), position), NO_KEY), count


@triton.jit
def _write_selection(
    keys: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    table: tl.tensor,
    shards: tl.tensor,
    cache_rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """Write the cache rows of the keys that reach `threshold`, then zeros up to WIDTH. Returns how many there are.

    `keys` are the row's first STEP.
    """
    written = 0
    for start in range(0, count, STEP):
        kept, own = keys >= threshold, _position(keys) // shards
        place = written + tl.cumsum(kept.to(tl.int32)) - 1
        tl.store(cache_rows + place, tl.load(table + own // PAGE, kept, 0) * PAGE + own % PAGE, kept & (place < WIDTH))
        written += tl.sum(kept.to(tl.int32))
        keys = _load_keys(row, start + STEP, count, 0, TOP_K)
    for start in range(written, WIDTH, STEP):
        rest = start + tl.arange(0, STEP)
        tl.store(cache_rows + rest, 0, rest < WIDTH)
    return tl.minimum(written, WIDTH)


@triton.jit(do_not_specialize=["group", "pages", "first", "total"], do_not_specialize_on_alignment=["visible", "slots"])
def _select(
    scores: tl.tensor,
    scratch: tl.tensor,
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
    count = tl.load(visible + row)
    table = page_table + tl.load(slots + row // group).to(tl.int64) * pages
    keys, count = _shortlist(scores, pages * PAGE, count, scratch, TOP_K)
    threshold = _find_threshold(keys, scores, count, TOP_K, 0, 0, None)
    out = (first + row) % total
    kept = _write_selection(keys, scores, count, threshold, table, 1, cache_rows + out * TOP_K, TOP_K, None)
    tl.store(counts + out, kept)


@triton.jit(do_not_specialize=["rows", "shard", "shards"], do_not_specialize_on_alignment=["visible"])
def _candidates(
    scores: tl.tensor,
    scratch: tl.tensor,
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
    keys, count = _shortlist(scores, width, tl.load(visible + row, row < rows, 0), scratch, TOP_K)
    threshold = _find_threshold(keys, scores, count, TOP_K, 0, 0, None)
    written = 0
    for start in range(0, count, STEP):
        kept = keys >= threshold
        place = written + tl.cumsum(kept.to(tl.int32)) - 1
        score = (keys >> 32).to(tl.int32)
        tl.store(candidates + place, sortable(score.to(tl.float32, bitcast=True)), kept)  # It is its own inverse.
        tl.store(candidates + TOP_K + place, _position(keys) * shards + shard, kept)
        written += tl.sum(kept.to(tl.int32))
        keys = _load_keys(scores, start + STEP, count, 0, None)
    for start in range(written, TOP_K, STEP):
        rest = start + tl.arange(0, STEP)
        tl.store(candidates + rest, NO_SCORE, rest < TOP_K)
        tl.store(candidates + TOP_K + rest, -1, rest < TOP_K)


@triton.jit
def place_in_shares(shards: tl.tensor, share_rows: tl.tensor) -> tl.tensor:
    """Where the first shard of this program's row lies, in rows, in the layout that `join_shares` describes."""
    start = tl.program_id(0) // share_rows * share_rows
    return (start * shards + tl.program_id(0) - tl.minimum(start, tl.num_programs(0) - share_rows)).to(tl.int64)


@triton.jit(do_not_specialize=["shards", "share_rows"])
def _quotas(
    candidates: tl.tensor, quotas: tl.tensor, shards: tl.tensor, share_rows: tl.tensor, TOP_K: tl.constexpr
) -> None:
    """Count how many of each rank's candidates are among the best TOP_K of all."""
    release()
    wait()
    row = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0).to(tl.int64)
    candidates += place_in_shares(shards, share_rows) * 2 * TOP_K
    shard_stride = share_rows.to(tl.int64) * 2 * TOP_K
    first = _load_keys(candidates, 0, shards * TOP_K, shard_stride, TOP_K)
    threshold = _find_threshold(first, candidates, shards * TOP_K, TOP_K, 0, shard_stride, TOP_K)
    for shard in range(shards):
        quota = 0
        for start in range(0, TOP_K, STEP):
            keys = _load_keys(candidates + shard * shard_stride, start, TOP_K, 0, TOP_K)
            quota += tl.sum((keys >= threshold).to(tl.int32))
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
    """Select the best `quotas[row]` of this rank's own candidates."""
    release()
    wait()
    row = tl.program_id(0).to(tl.int64)
    candidates += place_in_shares(shards, share_rows) * 2 * TOP_K
    quota = tl.load(quotas + row)
    table = page_table + tl.load(slots + row // group).to(tl.int64) * pages
    count = tl.where(quota > 0, TOP_K, 0)
    keys = _load_keys(candidates, 0, count, 0, TOP_K)
    threshold = _find_threshold(keys, candidates, count, quota, 0, 0, TOP_K)
    kept = _write_selection(keys, candidates, count, threshold, table, shards, cache_rows + row * TOP_K, TOP_K, TOP_K)
    tl.store(counts + row, kept)


def _scratch_for(scores: Tensor) -> Tensor:
    rows, width = scores.shape
    return scores.new_empty(rows, STEP.value + width // RUN.value)


def index_select(query: IndexQuery, cache: Store, batch: Batch, top_k: int, lead: int = 0) -> Selection:
    selection, total = empty_selection(batch, top_k), len(batch.visible)
    for rows, chunk, scores in scored_chunks(query, cache, batch, skip=top_k):
        tensors = scores, _scratch_for(scores), chunk.visible, chunk.slots, batch.page_table, *selection
        scalars = batch.group, batch.page_table.shape[1], (rows.start - lead) % total, total
        launch(_select, (len(scores),), *tensors, *scalars, top_k, num_warps=SELECT_WARPS)
    return selection


def index_candidates(query: IndexQuery, cache: Store, batch: Batch, top_k: int, padding: int = 0) -> Tensor:
    candidates = batch.visible.new_empty(len(batch.visible) + padding, 2, top_k)
    for rows, chunk, scores in scored_chunks(query, cache, batch, skip=0):
        out = candidates[rows] if rows.stop < len(batch.visible) else candidates[rows.start :]
        write_candidates(scores, chunk.visible, out, batch.shard, batch.shards)
    return candidates


def write_candidates(scores: Tensor, visible: Tensor, out: Tensor, shard: int, shards: int) -> None:
    tensors = scores, _scratch_for(scores), visible, out
    launch(_candidates, (len(out),), *tensors, *scores.shape, shard, shards, out.shape[2], num_warps=WARPS)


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
    selection = empty_selection(batch, top_k)
    pages = batch.page_table.shape[1]
    tensors = candidates, quotas, batch.slots, batch.page_table, *selection
    launch(_keep, (len(quotas),), *tensors, batch.group, pages, batch.shards, share_rows, top_k, num_warps=WARPS)
    return selection


def index_merge(candidates: Tensor, batch: Batch) -> Selection:
    quotas = _quotas_of_shares(candidates, len(batch.visible))
    return index_keep(candidates.select(-4, batch.shard), quotas[batch.shard], batch)
