"""The kernels of an indexer that keeps one key for each pool of neighbouring tokens.

Its scores and their top-k are the plain indexer's.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS, ConfigError
from braid.ops import pools as reference
from braid.ops.indexer import IndexQuery
from braid.ops.kernels.index_scores import sortable
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.paged import write_vectors
from braid.ops.kernels.tiles import load_total, quantize, strided
from braid.ops.kernels.top_k import place_in_shares
from braid.ops.pools import Pools, PoolWeights
from braid.ops.tensors import FP8, Batch, Selection, Terms

RECENT = tl.constexpr(reference.RECENT)
PAGE = tl.constexpr(PAGE_TOKENS)
ROWS = tl.constexpr(128)  # For one program of `locate_pools`.
SCAN = tl.constexpr(256)  # Rows in one step of the search for a request's end.


@triton.jit(do_not_specialize=["rows", "group", "pages", "shard", "shards"])
def _locate_pools(
    positions: tl.tensor, slots: tl.tensor, page_table: tl.tensor, visible: tl.tensor, write_at: tl.tensor,
    rows: tl.tensor, group: tl.tensor, pages: tl.tensor, shard: tl.tensor, shards: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    PAGE_KEYS: tl.constexpr = PAGE // SIZE
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    release()
    wait()
    position = tl.load(positions + row, row < rows, -1)
    complete = (position + 1) // SIZE
    writes = (position >= 0) & (position % SIZE == SIZE - 1) & ((complete - 1) % shards == shard)
    key = (complete - 1) // shards
    page = tl.load(page_table + tl.load(slots + row // group, writes, 0) * pages + key // PAGE_KEYS, writes, 0)
    tl.store(visible + row, (complete + shards - 1 - shard) // shards, row < rows)
    tl.store(write_at + row, tl.where(writes, page * PAGE_KEYS + key % PAGE_KEYS, -1), row < rows)


def locate_pools(batch: Batch, size: int) -> Batch:
    rows = len(batch.positions)
    visible = torch.empty_like(batch.visible)
    write_at = torch.empty_like(batch.write_at)
    tensors = batch.positions, batch.slots, batch.page_table, visible, write_at
    scalars = rows, batch.group, batch.page_table.shape[1], batch.shard, batch.shards
    launch(_locate_pools, (triton.cdiv(rows, ROWS.value),), *tensors, *scalars, size)
    return replace(batch, visible=visible, write_at=write_at, page_keys=PAGE_TOKENS // size)


@triton.jit
def _load_terms(terms: tl.tuple, row: tl.tensor, channel: tl.tensor, live: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """`terms` comes from `strided`."""
    first, row_stride, part_stride = terms
    return load_total(first + row.to(tl.int64) * row_stride + channel, part_stride, live, PARTS)


@triton.jit
def _layer_norm(x: tl.tensor, gain: tl.tensor, bias: tl.tensor, eps: tl.tensor) -> tl.tensor:
    x -= tl.sum(x, 1)[:, None] / x.shape[1]
    return x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / x.shape[1] + eps) * gain + bias


@triton.jit
def _request_end(
    slots: tl.tensor, positions: tl.tensor, row: tl.tensor, slot: tl.tensor, rows: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """The row after the last of the request that `row` belongs to."""
    end, found = row, SCAN
    while found == SCAN:
        later = end + tl.arange(0, SCAN)
        same = tl.load(slots + later // group, later < rows, -1) == slot
        found = tl.sum((same & (tl.load(positions + later, later < rows, -1) >= 0)).to(tl.int32))
        end += found
    return end


@triton.jit
def _cache_pool(
    k: tl.tuple,
    gates: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    batch: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    K_PARTS: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A pool's first row in this pass caches it, if the pass completes it.

    Only a request's first row can need the slot's recent rows. It replaces them too, so no other program touches them.
    Before it waits, it reads its weights, the batch and the recent rows, which were complete before
    `mla_latents` released.
    """
    norm_gain, norm_bias, eps, offsets = weights
    keys, key_scales, recent = pools
    slots, positions, write_at = batch
    position = tl.load(positions + row)
    slot = tl.load(slots + row // group)
    starts_request = tl.load(slots + (row - 1) // group, row > 0, -1) != slot
    if (position >= 0) & (starts_request | (position % SIZE == 0)):
        member = tl.arange(0, SIZE)[:, None]
        channel = tl.arange(0, DIM)[None, :]
        gain = tl.load(norm_gain + channel)
        bias = tl.load(norm_bias + channel)
        offset = tl.load(offsets + member * DIM + channel)
        source = row - position % SIZE + member
        last = row - position % SIZE + SIZE - 1
        at = tl.load(write_at + last, tl.load(slots + last // group, last < rows, -1) == slot, -1)
        ring = recent + slot.to(tl.int64) * (RECENT * 2 * DIM) + channel
        earlier = ring + (position // SIZE * SIZE + member) % RECENT * (2 * DIM)
        earlier_key = tl.load(earlier, source < row, 0.0)
        earlier_gate = tl.load(earlier + DIM, source < row, 0.0)
        end = row
        if starts_request:
            end = _request_end(slots, positions, row, slot, rows, group)
        newest = end - RECENT + tl.arange(0, RECENT)[:, None]
        wait()

        here = (source >= row) & (at >= 0)
        key = _load_terms(k, source, channel, here, K_PARTS)
        gate = _load_terms(gates, source, channel, here, GATE_PARTS)
        new_key = _load_terms(k, newest, channel, newest >= row, K_PARTS)
        new_gate = _load_terms(gates, newest, channel, newest >= row, GATE_PARTS)
        key = tl.where(here, _layer_norm(key, gain, bias, eps), earlier_key)
        gate = tl.where(here, gate, earlier_gate) + offset
        share = tl.exp(gate - tl.max(gate, 0)[None, :])
        pooled = tl.sum(share * key, 0) / tl.sum(share, 0)
        entry = at + tl.zeros((1,), tl.int32)
        write_vectors(keys, key_scales, pooled[None, :], entry, entry >= 0, DIM)
        if starts_request:
            tl.debug_barrier()  # Other threads have read the rows that this one replaces.
            replaced = ring + (position + newest - row) % RECENT * (2 * DIM)
            tl.store(replaced, _layer_norm(new_key, gain, bias, eps), newest >= row)
            tl.store(replaced + DIM, new_gate, newest >= row)
    else:
        wait()


@triton.jit(do_not_specialize=["rows", "group"])
def _pool_query(
    q: tl.tuple,
    k: tl.tuple,
    gates: tl.tuple,
    head_weights: tl.tuple,
    weights: tl.tuple,
    pools: tl.tuple,
    batch: tl.tuple,
    out_heads: tl.tensor,
    out_weights: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    Q_PARTS: tl.constexpr,
    K_PARTS: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first programs cache the pools, one for each of the batch's rows. Each other takes BLOCK heads of a query.

    Before it waits, it reads what `_cache_pool` does.
    """
    release()
    if tl.program_id(0) < rows:
        _cache_pool(k, gates, weights, pools, batch, tl.program_id(0), rows, group, K_PARTS, GATE_PARTS, SIZE, DIM)
    else:
        job, jobs = tl.program_id(0) - rows, tl.cdiv(HEADS, BLOCK)
        row, head = job // jobs, job % jobs * BLOCK + tl.arange(0, BLOCK)
        place = head[:, None] * DIM + tl.arange(0, DIM)[None, :]
        live = head < HEADS
        wait()
        weight = _load_terms(head_weights, row, head, live, WEIGHT_PARTS)
        codes, scales = quantize(_load_terms(q, row, place, live[:, None], Q_PARTS), 1)
        tl.store(out_heads + row.to(tl.int64) * (HEADS * DIM) + place, codes, live[:, None])
        tl.store(out_weights + row * HEADS + head, weight * (HEADS * DIM) ** -0.5 * scales, live)


def pool_query(
    q: Terms, k: Terms, gates: Terms, head_weights: Terms, weights: PoolWeights, pools: Pools, batch: Batch
) -> IndexQuery:
    rows = len(k)
    queries = len(q)
    heads = head_weights.shape[-1]
    size, dim = weights.offsets.shape
    assert pools.keys.scales is not None, "the kernels keep the indexer's keys in FP8"
    if heads > 64 or dim not in (16, 32, 64, 128):
        raise ConfigError(f"the GPU indexer takes up to 64 heads of 16, 32, 64 or 128 channels, not {heads} of {dim}")
    query = IndexQuery(q.new_empty(queries, heads, dim, dtype=FP8), q.new_empty(queries, heads, dtype=torch.float32))
    terms = q, k, gates, head_weights
    norm = weights.key_norm
    block = 8 if q.shape[1] > 1 else 32  # Many parts mean few rows, where short programs matter more.
    launch(
        _pool_query,
        (rows + queries * triton.cdiv(heads, block),),
        *map(strided, terms),
        (norm.weight, norm.bias, norm.eps, weights.offsets),
        (*pools.keys, pools.recent),
        (batch.slots, batch.positions, batch.write_at),
        *query,
        rows,
        batch.group,
        *(x.shape[1] for x in terms),
        heads,
        size,
        dim,
        block,
        num_warps=8 if k.shape[1] > 1 else 4,
    )
    return query


@triton.jit(do_not_specialize=["share_rows", "group", "pages", "shard"])
def _expand_pools(
    candidates: tl.tensor,
    share_rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    cache_rows: tl.tensor,
    counts: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    shard: tl.tensor,
    SHARDS: tl.constexpr,
    POOLS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program a row. Before it waits, it reads the batch."""
    release()
    row = tl.program_id(0).to(tl.int64)
    entry = tl.arange(0, triton.next_power_of_2(SHARDS * POOLS))
    candidates += (place_in_shares(SHARDS, share_rows) + entry // POOLS * share_rows) * 2 * POOLS + entry % POOLS
    position = tl.load(positions + row)
    table = page_table + tl.load(slots + row // group).to(tl.int64) * pages
    wait()
    pool = tl.load(candidates + POOLS, entry < SHARDS * POOLS, -1)
    chosen = pool >= 0
    if SHARDS > 1:
        # Find the least sort key that is kept, one bit at a time. It is a score, then a pool's complement.
        score = sortable(tl.load(candidates, chosen, 0).to(tl.float32, bitcast=True)).to(tl.int64) + 2**31
        sort_key = tl.where(chosen, score * 2**24 + (2**24 - 1 - pool), 0)
        least = tl.zeros((), tl.int64)
        bit = tl.full((), 2**55, tl.int64)
        for _ in range(56):
            least += tl.where(tl.sum((sort_key >= least + bit).to(tl.int32)) >= POOLS, bit, 0)
            bit //= 2
        chosen &= sort_key >= least

    cache_rows += row * WIDTH
    member = tl.arange(0, SIZE)
    tail = (position + 1) // SIZE * SIZE + member
    if SHARDS == 1:  # Padding comes last, and a pool's tokens are neighbours in one page.
        first = tl.load(table + pool * SIZE // PAGE, chosen, 0) * PAGE + pool * SIZE % PAGE
        last = tl.load(table + tail // PAGE, tail <= position, 0) * PAGE + tail % PAGE
        tl.store(cache_rows + entry[:, None] * SIZE + member, first[:, None] + member, chosen[:, None])
        count = tl.sum(chosen.to(tl.int32)) * SIZE
        tl.store(cache_rows + count + member, last, tail <= position)
        count += (position + 1) % SIZE
    else:
        count = tl.zeros((), tl.int32)
        for nth in tl.static_range(SIZE):
            count += _append(cache_rows + count, table, pool * SIZE + nth, chosen, shard, SHARDS)
        count += _append(cache_rows + count, table, tail, tail <= position, shard, SHARDS)
    tl.store(counts + row, count)


@triton.jit
def _append(
    out: tl.tensor, table: tl.tensor, token: tl.tensor, wanted: tl.tensor, shard: tl.tensor, SHARDS: tl.constexpr
) -> tl.tensor:
    """Write the cache rows of the wanted tokens that this rank holds, side by side. Returns their number."""
    owned = wanted & (token % SHARDS == shard)
    key = token // SHARDS
    page = tl.load(table + key // PAGE, owned, 0)
    tl.store(out + tl.cumsum(owned.to(tl.int32), 0) - 1, page * PAGE + key % PAGE, owned)
    return tl.sum(owned.to(tl.int32))


def expand_pools(candidates: Tensor, batch: Batch, size: int) -> Selection:
    shards, share_rows, _, count = candidates.shape[-4:]
    assert candidates.is_contiguous()
    rows = len(batch.positions)
    width = triton.cdiv((count + 1) * size, 4) * 4  # Attention reads four cache rows at a time.
    selection = Selection(batch.visible.new_empty(rows, width), torch.empty_like(batch.visible))
    tensors = candidates, share_rows, batch.positions, batch.slots, batch.page_table, *selection
    scalars = batch.group, batch.page_table.shape[1], batch.shard
    launch(_expand_pools, (rows,), *tensors, *scalars, shards, count, size, width, num_warps=4 if shards < 4 else 8)
    return selection
