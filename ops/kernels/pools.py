"""The pooled indexer's own kernels. Its scores and their top-k are the plain indexer's."""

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
from braid.ops.kernels.tiles import load_total, quantize
from braid.ops.pools import Pools, PoolWeights
from braid.ops.tensors import FP8, Batch, Selection, Terms

RECENT = tl.constexpr(reference.RECENT)
PAGE = tl.constexpr(PAGE_TOKENS)
ROWS = tl.constexpr(128)  # For one program of `locate_pools`.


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
    visible, write_at = torch.empty_like(batch.visible), torch.empty_like(batch.write_at)
    tensors = batch.positions, batch.slots, batch.page_table, visible, write_at
    scalars = rows, batch.group, batch.page_table.shape[1], batch.shard, batch.shards
    launch(_locate_pools, (triton.cdiv(rows, ROWS.value),), *tensors, *scalars, size)
    return replace(batch, visible=visible, write_at=write_at, page_keys=PAGE_TOKENS // size)


@triton.jit
def _tokens(
    k: tl.tuple,
    gates: tl.tuple,
    norm: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    K_PARTS: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normed keys and the gates of some rows [n, 1]. `k` and `gates` are terms with their two strides."""
    channel = tl.arange(0, DIM)[None, :]
    gain, bias, eps = norm
    key = load_total(k[0] + row * k[1] + channel, k[2], live, K_PARTS)
    key -= tl.sum(key, 1)[:, None] / DIM
    key = key * tl.rsqrt(tl.sum(key * key, 1)[:, None] / DIM + eps) * tl.load(gain + channel) + tl.load(bias + channel)
    return key, load_total(gates[0] + row * gates[1] + channel, gates[2], live, GATE_PARTS)


@triton.jit(do_not_specialize=["group"])
def _pool(
    k: tl.tuple,
    gates: tl.tuple,
    norm: tl.tuple,
    offsets: tl.tensor,
    recent: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    write_at: tl.tensor,
    group: tl.tensor,
    K_PARTS: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Cache the pool that one row completes. Its other tokens are in this pass, or else among the slot's recent."""
    row = tl.program_id(0).to(tl.int64)
    member, channel = tl.arange(0, SIZE)[:, None], tl.arange(0, DIM)[None, :]
    release()
    wait()
    at = tl.load(write_at + row)
    if at >= 0:
        slot = tl.load(slots + row // group)
        source = row + 1 - SIZE + member
        here = tl.load(slots + source // group, source >= 0, -1) == slot
        key, gate = _tokens(k, gates, norm, source, here, K_PARTS, GATE_PARTS, DIM)
        place = (tl.load(positions + row) + 1 - SIZE + member) % RECENT
        old = recent + (slot * RECENT + place) * 2 * DIM + channel
        key = tl.where(here, key, tl.load(old, ~here, 0.0))
        gate = tl.where(here, gate, tl.load(old + DIM, ~here, 0.0)) + tl.load(offsets + member * DIM + channel)
        share = tl.exp(gate - tl.max(gate, 0)[None, :])
        pooled = tl.sum(share * key, 0) / tl.sum(share, 0)
        entry = at + tl.zeros((1,), tl.int32)
        write_vectors(keys, key_scales, pooled[None, :], entry, entry >= 0, DIM)


@triton.jit(do_not_specialize=["rows", "group"])
def _query(
    q: tl.tuple,
    k: tl.tuple,
    gates: tl.tuple,
    head_weights: tl.tuple,
    norm: tl.tuple,
    recent: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out_heads: tl.tensor,
    out_weights: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    Q_PARTS: tl.constexpr,
    K_PARTS: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One row's query. It also enters the row among its slot's recent ones, which `_pool` has finished reading."""
    row = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, triton.next_power_of_2(HEADS)), tl.arange(0, DIM)[None, :]
    wait()
    release()  # Only after the wait: the kernels that follow count on it to read the batch early.
    place = head[:, None] * DIM + channel
    codes, scales = quantize(load_total(q[0] + row * q[1] + place, q[2], place < HEADS * DIM, Q_PARTS), 1)
    weight = load_total(head_weights[0] + row * head_weights[1] + head, head_weights[2], head < HEADS, WEIGHT_PARTS)
    tl.store(out_heads + row * (HEADS * DIM) + place, codes, place < HEADS * DIM)
    tl.store(out_weights + row * HEADS + head, weight * (HEADS * DIM) ** -0.5 * scales, head < HEADS)

    slot, position = tl.load(slots + row // group), tl.load(positions + row)
    later = row + RECENT
    overtaken = tl.load(slots + later // group, later < rows, -1) == slot
    overtaken &= tl.load(positions + later, later < rows, -1) >= 0
    if (position >= 0) & ~overtaken:
        one = tl.zeros((1, 1), tl.int64)
        key, gate = _tokens(k, gates, norm, row + one, one == 0, K_PARTS, GATE_PARTS, DIM)
        entry = recent + (slot * RECENT + position % RECENT) * 2 * DIM + channel
        tl.store(entry, key)
        tl.store(entry + DIM, gate)


def pool_query(
    q: Terms, k: Terms, gates: Terms, head_weights: Terms, weights: PoolWeights, pools: Pools, batch: Batch
) -> IndexQuery:
    rows, heads = len(q), head_weights.shape[-1]
    size, dim = weights.offsets.shape
    assert pools.keys.scales is not None, "the kernels keep the indexer's keys in FP8"
    if heads > 64 or dim not in (16, 32, 64, 128):
        raise ConfigError(f"the GPU indexer takes up to 64 heads of 16, 32, 64 or 128 channels, not {heads} of {dim}")
    query = IndexQuery(q.new_empty(rows, heads, dim, dtype=FP8), q.new_empty(rows, heads, dtype=torch.float32))
    norm = weights.key_norm.weight, weights.key_norm.bias, weights.key_norm.eps
    where = batch.slots, batch.positions
    sizes = {"K_PARTS": k.shape[1], "GATE_PARTS": gates.shape[1], "DIM": dim}

    arguments = _strided(k), _strided(gates), norm, weights.offsets, pools.recent, *pools.keys, *where, batch.write_at
    launch(_pool, (rows,), *arguments, batch.group, **sizes, SIZE=size, num_warps=1)

    terms = map(_strided, (q, k, gates, head_weights))
    sizes |= {"Q_PARTS": q.shape[1], "WEIGHT_PARTS": head_weights.shape[1], "HEADS": heads}
    launch(_query, (rows,), *terms, norm, pools.recent, *where, *query, rows, batch.group, **sizes)
    return query


def _strided(terms: Terms) -> tuple[Tensor, int, int]:
    return terms, terms.stride(0), terms.stride(1)


@triton.jit(do_not_specialize=["shard_stride", "group", "pages", "shard"])
def _expand_pools(
    candidates: tl.tensor,
    shard_stride: tl.tensor,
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
) -> None:
    """One program a row. It reads nothing before it waits."""
    row = tl.program_id(0).to(tl.int64)
    entry = tl.arange(0, triton.next_power_of_2(SHARDS * POOLS))
    candidates += entry // POOLS * shard_stride.to(tl.int64) + row * 2 * POOLS + entry % POOLS
    wait()
    release()
    pool = tl.load(candidates + POOLS, entry < SHARDS * POOLS, -1)
    chosen = pool >= 0
    if SHARDS > 1:  # Find the least rank that is kept, one bit at a time. A rank is a score, then a pool's complement.
        score = sortable(tl.load(candidates, chosen, 0).to(tl.float32, bitcast=True)).to(tl.int64) + 2**31
        rank = tl.where(chosen, score * 2**24 + (2**24 - 1 - pool), 0)
        least = tl.zeros((), tl.int64)
        bit = tl.full((), 2**55, tl.int64)
        for _ in range(56):
            least += tl.where(tl.sum((rank >= least + bit).to(tl.int32)) >= POOLS, bit, 0)
            bit //= 2
        chosen &= rank >= least

    position = tl.load(positions + row)
    table = page_table + tl.load(slots + row // group) * pages
    cache_rows += row * (POOLS + 1) * SIZE
    count = tl.zeros((), tl.int32)
    for member in tl.static_range(SIZE):
        count += _append(cache_rows + count, table, pool * SIZE + member, chosen, shard, SHARDS)
    tail = (position + 1) // SIZE * SIZE + tl.arange(0, SIZE)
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
    shards, rows, _, count = candidates.shape
    candidates = candidates.contiguous()
    selection = Selection(batch.visible.new_empty(rows, (count + 1) * size), torch.empty_like(batch.visible))
    tensors = candidates, candidates.stride(0), batch.positions, batch.slots, batch.page_table, *selection
    scalars = batch.group, batch.page_table.shape[1], batch.shard
    launch(_expand_pools, (rows,), *tensors, *scalars, shards, count, size, num_warps=4 if shards < 4 else 8)
    return selection
