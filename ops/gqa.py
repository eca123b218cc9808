"""Grouped-query attention over pages."""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.paged import Store, contexts
from braid.ops.tensors import AttentionState, Batch, Norm, Terms, rms_norm, rotate, total


class KVCache(NamedTuple):
    keys: Store  # [cache rows, kv heads, dim], the model's dtype or FP8
    values: Store


def gqa_query(qkv: Terms, norms: tuple[Norm, Norm] | None, cache: KVCache, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Cache each row's keys and values, and return its queries: [rows, heads, dim].

    qkv holds all the queries, then the keys, then the values. Queries and keys get their RMSNorm for each
    head, if the family has `norms`, and then half-split RoPE.
    """
    _, kv_heads, dim = cache.keys.values.shape
    q, k, v = total(qkv).unflatten(-1, (-1, dim)).tensor_split([-2 * kv_heads, -kv_heads], 1)
    if norms:
        q, k = rms_norm(q, norms[0]), rms_norm(k, norms[1])
    cache.keys.write(batch, rotate(k, batch.rotation, interleaved=False))
    cache.values.write(batch, v)
    return rotate(q, batch.rotation, interleaved=False).to(dtype)


def gqa(q: Tensor, cache: KVCache, batch: Batch, scale: float) -> AttentionState:
    """Each row's attention over the keys visible to it. Neighbouring query heads share a KV head."""
    out = torch.zeros_like(q, dtype=torch.float32)
    lse = torch.full_like(out[..., 0], -torch.inf)
    for rows, at, seen in contexts(batch):
        keys, values = (store.read(at) for store in cache)
        scores = torch.einsum("tgqd,kgd->tgqk", q[rows].float().unflatten(1, (keys.shape[1], -1)), keys) * scale
        scores = scores.masked_fill(~seen[:, None, None], -torch.inf)
        out[rows] = torch.einsum("tgqk,kgd->tgqd", scores.softmax(-1), values).flatten(1, 2)
        lse[rows] = scores.logsumexp(-1).flatten(1)
    return AttentionState(out[:, None], lse[:, None])
