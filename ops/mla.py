"""Multi-head latent attention in its absorbed form."""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.paged import Store, merge
from braid.ops.tensors import (
    Activation,
    AttentionState,
    Batch,
    Norm,
    Selection,
    Terms,
    activation,
    rms_norm,
    rotate,
    total,
)


class LatentCache(NamedTuple):
    latent: Store  # [cache rows, kv_rank], the model's dtype or FP8
    rope: Store  # [cache rows, rope_dim], always the model's dtype


def mla_latents(
    q: Terms, kv: Terms, q_norm: Norm, kv_norm: Norm, cache: LatentCache, batch: Batch, fp8: bool
) -> Activation:
    """Cache each row's normed latent and rotated key, and return the normed query latent.

    q is `q_rank` wide. kv holds `kv_rank` channels, then the `rope_dim` that are rotated, interleaved.
    """
    latent, rope = total(kv).tensor_split([len(kv_norm.weight)], -1)
    cache.latent.write(batch, rms_norm(latent, kv_norm))
    cache.rope.write(batch, rotate(rope[:, None], batch.rotation, interleaved=True)[:, 0])
    return activation(rms_norm(total(q), q_norm).to(q_norm.weight.dtype), fp8)


def mla_query(q: Terms, absorb: Tensor, batch: Batch) -> Tensor:
    """Queries in the latent space: [rows, heads, kv_rank + rope_dim], the model's dtype.

    Each head of q holds `nope_dim` channels, then `rope_dim`. absorb: [heads, kv_rank, nope_dim].
    """
    heads, _, nope_dim = absorb.shape
    nope, rope = total(q).unflatten(-1, (heads, -1)).tensor_split([nope_dim], -1)
    latent = torch.einsum("thn,hcn->thc", nope.to(absorb.dtype).float(), absorb.float())
    return torch.cat([latent, rotate(rope, batch.rotation, interleaved=True)], -1).to(absorb.dtype)


def sparse_mla(
    q: Tensor, cache: LatentCache, selection: Selection, scale: float, into: AttentionState | None = None
) -> AttentionState:
    """Each row's attention over its selected keys. The values are the latents, so `dim` is `kv_rank`.

    `into` is what this op returned for the same queries over other keys. The new keys are merged into it in place,
    and it is returned. Rows that select no keys are left untouched.
    """
    outs, lses = [], []
    for query, chosen, counts in zip(*(x.split(64) for x in (q, *selection)), strict=True):
        valid = torch.arange(chosen.shape[1], device=q.device) < counts[:, None]
        latent, rope = (store.read(chosen * valid).masked_fill_(~valid[..., None], 0) for store in cache)
        scores = torch.einsum("thd,tkd->thk", query.float(), torch.cat([latent, rope], -1)) * scale
        scores = scores.masked_fill(~valid[:, None], -torch.inf)
        outs.append(scores.softmax(-1) @ latent)
        lses.append(scores.logsumexp(-1))
    attended = AttentionState(torch.cat(outs)[:, None], torch.cat(lses)[:, None])
    if into is None:
        return attended
    first_split = AttentionState(into.out[:, :1], into.lse[:, :1])
    merged = merge(
        AttentionState(torch.cat([first_split.out, attended.out], 1), torch.cat([first_split.lse, attended.lse], 1))
    )
    touched = (selection.counts > 0)[:, None, None]
    first_split.out.copy_(torch.where(touched[..., None], merged.out, first_split.out))
    first_split.lse.copy_(torch.where(touched, merged.lse, first_split.lse))
    return into


def mla_output(attended: AttentionState, expand: Tensor, fp8: bool) -> Activation:
    """Merge the splits and leave the latent space: [rows, heads * v_dim]. expand: [heads, v_dim, kv_rank]."""
    latent = merge(attended).out[:, 0].to(expand.dtype)
    return activation(torch.einsum("thc,hvc->thv", latent.float(), expand.float()).flatten(1).to(expand.dtype), fp8)
