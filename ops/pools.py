"""The pooled indexer, which scores one key for each run of a few tokens, and attends to the best runs whole.

Pool b covers the tokens from b * size on. A row sees the pools that are complete at its own position, and always
attends to the tokens after them. Under DCP, pool b lives on rank b mod D, in the page that holds its tokens.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.config import PAGE_TOKENS, PREFILL_GROUP
from braid.ops.indexer import IndexQuery, join_shares
from braid.ops.paged import Store, cache_rows
from braid.ops.tensors import Batch, Norm, Selection, Terms, quantize, total

RECENT = PREFILL_GROUP  # Rows that a slot keeps: more than a pool and the drafts span.


class PoolWeights(NamedTuple):
    key_norm: Norm  # A LayerNorm, with its bias.
    offsets: Tensor  # [size, dim], added to the gate of a pool's first, second... token


class Pools(NamedTuple):
    keys: Store  # [cache rows / size, dim]
    recent: Tensor  # [slots, RECENT, 2, dim], float32: a token's normed key and its gate, at its position mod RECENT


def locate_pools(batch: Batch, size: int) -> Batch:
    """The same rows, whose keys are pools. Only a row that completes a pool writes one."""
    complete = (batch.positions + 1) // size
    newest = (complete - 1).clamp(min=0)
    writes = (batch.positions % size == size - 1) & (batch.positions >= 0) & (newest % batch.shards == batch.shard)
    page_keys = PAGE_TOKENS // size
    at = cache_rows(batch.page_table, batch.slots.repeat_interleave(batch.group), newest // batch.shards, page_keys)
    visible = (complete + batch.shards - 1 - batch.shard) // batch.shards
    return replace(batch, visible=visible, write_at=at.where(writes, -1), page_keys=page_keys)


def pool_query(
    q: Terms, k: Terms, gates: Terms, head_weights: Terms, weights: PoolWeights, pools: Pools, batch: Batch
) -> IndexQuery:
    """Cache the pools that the rows complete, and return the queries. `batch` comes from `locate_pools`.

    `q` and `head_weights` may hold fewer rows than the batch.
    A pool made from rejected drafts is rewritten before any row can see it. A request's groups must be neighbours.
    """
    size, dim = weights.offsets.shape
    heads = head_weights.shape[-1]
    norm = weights.key_norm
    assert norm.bias is not None
    keys = functional.layer_norm(total(k), (dim,), norm.weight.float(), norm.bias.float(), norm.eps)
    tokens = torch.stack([keys, total(gates)], 1)
    pooled = torch.zeros_like(keys)
    slots = batch.slots.repeat_interleave(batch.group).tolist()
    for row, (slot, position) in enumerate(zip(slots, batch.positions.tolist(), strict=True)):
        if position < 0:
            continue
        place = position % RECENT
        pools.recent[slot, place] = tokens[row]
        if position % size == size - 1:
            members, member_gates = pools.recent[slot, place + 1 - size : place + 1].unbind(1)
            pooled[row] = ((member_gates + weights.offsets).softmax(0) * members).sum(0)
    pools.keys.write(batch, pooled)
    query = total(q).unflatten(-1, (heads, dim))
    weight = total(head_weights) * (heads * dim) ** -0.5
    if pools.keys.scales is None:
        return IndexQuery(query, weight)
    codes, scales = quantize(query)
    return IndexQuery(codes, weight * scales)


def expand_pools(candidates: Tensor, batch: Batch, size: int) -> Selection:
    """This rank's tokens in the best of all ranks' pools, and in the incomplete pool. A tie goes to the lower pool.

    `candidates` are as `join_shares` takes them. `batch` is that of the tokens.
    """
    count = candidates.shape[-1]
    bits, numbers = join_shares(candidates, len(batch.positions)).permute(2, 1, 0, 3).flatten(2)
    numbers, order = numbers.sort()
    best = bits.view(torch.float32).gather(1, order).argsort(dim=-1, descending=True, stable=True)[:, :count]
    incomplete = (batch.positions[:, None] + 1) // size
    chosen = torch.cat([numbers.gather(1, best), incomplete], 1)
    tokens = (chosen[..., None] * size + torch.arange(size, dtype=torch.int32, device=chosen.device)).flatten(1)
    owned = (tokens >= 0) & (tokens <= batch.positions[:, None]) & (tokens % batch.shards == batch.shard)
    keys = (tokens * owned // batch.shards).gather(1, owned.int().argsort(dim=-1, descending=True, stable=True))
    slots = batch.slots.repeat_interleave(batch.group)[:, None]
    return Selection(cache_rows(batch.page_table, slots, keys), owned.sum(1, dtype=torch.int32))
