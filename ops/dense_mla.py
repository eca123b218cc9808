"""Multi-head latent attention over every visible key, for the families that have no indexer."""

import torch
from torch import Tensor

from braid.ops.mla import LatentCache
from braid.ops.paged import contexts
from braid.ops.tensors import AttentionState, Batch


def dense_mla(q: Tensor, cache: LatentCache, batch: Batch, scale: float) -> AttentionState:
    """q: [rows, heads, kv_rank + rope_dim]. The values are the latents, so the result's `dim` is `kv_rank`."""
    out = q.new_zeros(*q.shape[:2], cache.latent.values.shape[1], dtype=torch.float32)
    lse = torch.full_like(out[..., 0], -torch.inf)
    for rows, at, seen in contexts(batch):
        latent, rope = (store.read(at) for store in cache)
        scores = (q[rows].float() @ torch.cat([latent, rope], -1).T * scale).masked_fill(~seen[:, None], -torch.inf)
        out[rows], lse[rows] = scores.softmax(-1) @ latent, scores.logsumexp(-1)
    return AttentionState(out[:, None], lse[:, None])
