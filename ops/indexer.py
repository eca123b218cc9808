"""The indexer of sparse attention: score every visible key, and keep the best. A tie goes to the lower position."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.ops.paged import Store, cache_rows, contexts
from braid.ops.tensors import Batch, Norm, Selection, Terms, quantize, rotate, total


class IndexQuery(NamedTuple):
    heads: Tensor  # [rows, heads, dim], the dtype of the cached keys
    weights: Tensor  # [rows, heads], float32, with each head's FP8 scale folded in


def index_query(
    q: Terms, k: Terms, weights: Terms, k_norm: Norm, cache: Store, batch: Batch, interleaved: bool
) -> IndexQuery:
    """Cache each row's key, and return its query. q is heads * dim wide, k dim, and `weights` heads."""
    heads, dim = weights.shape[-1], k.shape[-1]
    assert k_norm.bias is not None
    key = functional.layer_norm(total(k), (dim,), k_norm.weight.float(), k_norm.bias.float(), k_norm.eps)
    cache.write(batch, rotate(key[:, None], batch.rotation, interleaved)[:, 0])
    query = rotate(total(q).unflatten(-1, (heads, dim)), batch.rotation, interleaved)
    weight = total(weights) * (heads * dim) ** -0.5
    if cache.scales is None:
        return IndexQuery(query, weight)
    codes, scales = quantize(query)
    return IndexQuery(codes, weight * scales)


def index_candidates(query: IndexQuery, cache: Store, batch: Batch, top_k: int, padding: int = 0) -> Tensor:
    """The best of this rank's keys for each row, in rising position: [rows + padding, 2, top_k], int32.

    [:, 0] holds the bits of the float32 scores and [:, 1] the positions, padded with -inf and -1.
    """
    scores = query.weights.new_full((len(query.weights) + padding, top_k), -torch.inf)
    positions = torch.full_like(scores, -1, dtype=torch.int32)
    for rows, at, seen in contexts(batch):
        affinity = (query.heads[rows].float() @ cache.read(at).T).relu()
        score = (affinity * query.weights[rows, :, None]).sum(1).masked_fill(~seen, -torch.inf)
        best = score.argsort(dim=-1, descending=True, stable=True)[:, :top_k].sort().values
        scores[rows, : best.shape[1]] = score.gather(1, best)
        position = best.int() * batch.shards + batch.shard
        positions[rows, : best.shape[1]] = position.masked_fill(~seen.gather(1, best), -1)
    return torch.stack([scores.view(torch.int32), positions], 1)


def join_shares(candidates: Tensor, rows: int) -> Tensor:
    """From [shares, shards, rows of a share, 2, top_k], contiguous, to [shards, rows, 2, top_k].

    Shares follow one another, but those that would pass the last row stop at it. A lone share needs no first axis.
    """
    each = candidates.shape[-3]
    row = torch.arange(rows, device=candidates.device)
    share = row // each
    first = (share * each).clamp(max=rows - each)
    return candidates.view(-1, *candidates.shape[-4:])[share, :, row - first].transpose(0, 1)


def index_merge(candidates: Tensor, batch: Batch) -> Selection:
    """This rank's keys among the best of all ranks' candidates, which are as `join_shares` takes them."""
    candidates = join_shares(candidates, len(batch.visible))
    kept = _best(candidates).unflatten(1, (len(candidates), -1))[:, batch.shard]
    return _selection(candidates[batch.shard, :, 1], kept, batch)


def index_quotas(candidates: Tensor) -> Tensor:
    """How many of each rank's candidates [shards, rows, 2, top_k] are among the best of all: [shards, rows]."""
    kept = _best(candidates).unflatten(1, (len(candidates), -1))
    return kept.sum(2, dtype=torch.int32).T.contiguous()


def index_keep(candidates: Tensor, quotas: Tensor, batch: Batch) -> Selection:
    """The best quotas[i] of this rank's own candidates [rows, 2, top_k] for each row i."""
    places = candidates[:, 0].view(torch.float32).argsort(dim=-1, descending=True, stable=True).argsort()
    return _selection(candidates[:, 1], (places < quotas[:, None]) & (candidates[:, 1] >= 0), batch)


def _best(candidates: Tensor) -> Tensor:
    """Which of all ranks' candidates are kept: [rows, shards * top_k]."""
    bits, positions = candidates.permute(2, 1, 0, 3).flatten(2)
    by_position = positions.argsort(stable=True)
    by_score = bits.view(torch.float32).gather(1, by_position).argsort(dim=-1, descending=True, stable=True)
    best = by_position.gather(1, by_score[:, : candidates.shape[-1]])
    return torch.zeros_like(positions, dtype=torch.bool).scatter(1, best, True) & (positions >= 0)


def _selection(positions: Tensor, kept: Tensor, batch: Batch) -> Selection:
    keys = (positions * kept // batch.shards).gather(1, kept.int().argsort(dim=-1, descending=True, stable=True))
    slots = batch.slots.repeat_interleave(batch.group)[:, None]
    return Selection(cache_rows(batch.page_table, slots, keys), kept.sum(1, dtype=torch.int32))


def index_select(query: IndexQuery, cache: Store, batch: Batch, top_k: int, lead: int = 0) -> Selection:
    """The best keys, where this rank holds them all. The result begins at row `lead`, and ends with those before it."""
    selection = index_merge(index_candidates(query, cache, batch, top_k)[None], batch)
    return Selection(*(x.roll(-lead, 0) for x in selection))
