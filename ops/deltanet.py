"""Gated DeltaNet: a short causal convolution, then a matrix for each head that the delta rule updates.

An update cannot be undone, so a pass never applies those of a request's last group of rows. It leaves them
pending, and the next pass counts as many as its first position shows were kept. That is all the rollback
that rejected drafts need. A matrix is read once a pass, and written only when the pending rows fill their room.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.config import PREFILL_GROUP
from braid.ops.tensors import Activation, Batch, Norm, Terms, activation, rms_norm, total

CHUNK = PREFILL_GROUP  # Recent rows that a slot keeps: a whole group, and more than the taps and the drafts span.


class DeltaWeights(NamedTuple):
    taps: Tensor  # [taps, channels], conv1d's weight, oldest first. The channels are all queries, keys, then values.
    rate: Tensor  # [heads], float32: -exp(A_log)
    shift: Tensor  # [heads], float32: dt_bias
    norm: Norm  # Over one head's output.


class Recurrent(NamedTuple):
    """What a layer remembers of each slot's sequence. Position 0 ignores it, so a slot needs no clearing."""

    matrix: Tensor  # [slots, heads, value dim, key dim], float32, as it was before position `start`
    start: Tensor  # [slots, heads], int32. Heads share nothing, so that a kernel need not order them.
    keys: Tensor  # [slots, CHUNK, heads, dim], of the pending rows
    updates: Tensor  # [slots, CHUNK, heads, dim]
    decays: Tensor  # [slots, CHUNK, heads], float32: the logarithm of the decay from `start` through each row
    inputs: Tensor  # [slots, CHUNK, channels], the convolution's, each at its position modulo CHUNK

    @classmethod
    def allocate(
        cls, lead: tuple[int, ...], key_heads: int, heads: int, dim: int, like: Tensor, channel_decays: bool = False
    ) -> "Recurrent":
        """With `channel_decays`, `decays` has one more dimension, for the key channels."""
        decays = (heads, dim) if channel_decays else (heads,)
        return cls(
            like.new_zeros(*lead, heads, dim, dim, dtype=torch.float32),
            like.new_zeros(*lead, heads, dtype=torch.int32),
            like.new_zeros(*lead, CHUNK, heads, dim),
            like.new_zeros(*lead, CHUNK, heads, dim),
            like.new_zeros(*lead, CHUNK, *decays, dtype=torch.float32),
            like.new_zeros(*lead, CHUNK, (2 * key_heads + heads) * dim),
        )


def delta_net(qkvz: Terms, ab: Terms, weights: DeltaWeights, state: Recurrent, batch: Batch, fp8: bool) -> Activation:
    """The gated, normed heads, ready for the output projection. A request's groups must be neighbours.

    qkvz holds the convolution's channels, then the output gate. ab holds each head's decay, then each one's beta.
    """
    heads, dim = state.keys.shape[2:]
    inputs, gate = total(qkvz).tensor_split([-heads * dim], -1)
    a, b = total(ab).chunk(2, -1)
    decays = weights.rate * functional.softplus(a + weights.shift)
    out = delta_rule(inputs, weights.taps, decays[..., None], b.sigmoid(), state, batch)
    return activation((rms_norm(out, weights.norm).flatten(1) * functional.silu(gate)).to(weights.taps.dtype), fp8)


def delta_rule(inputs: Tensor, taps: Tensor, decays: Tensor, betas: Tensor, state: Recurrent, batch: Batch) -> Tensor:
    """The heads before their norm, [rows, heads, dim], from the convolution's inputs.

    `decays` holds logarithms, as [rows, heads, 1], or as [rows, heads, dim] with one for each key channel.
    """
    heads, dim = state.keys.shape[2:]
    state = state._replace(decays=state.decays.view(-1, CHUNK, *decays.shape[1:]))
    out = inputs.new_zeros(len(inputs), heads, dim)
    for number, (slot, positions) in enumerate(zip(batch.slots, batch.positions.view(-1, batch.group), strict=True)):
        count = int((positions >= 0).sum())
        if not count:
            continue
        own = Recurrent(*(x[int(slot)] for x in state))
        first = int(positions[0])
        rows = slice(number * batch.group, number * batch.group + count)
        mixed = _convolve(inputs[rows].to(taps.dtype), taps, own.inputs, first).unflatten(1, (-1, dim))
        qk, v = mixed.tensor_split([-heads], 1)
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(2 * heads // qk.shape[1], 1).chunk(2, 1)
        matrix, pending = _apply_pending(own, first, batch.group)
        out[rows], updates = _recur(q * dim**-0.5, k, v, decays[rows], betas[rows], matrix)
        new = slice(pending, pending + batch.group)
        for kept, fresh in ((own.keys, k), (own.updates, updates), (own.decays, decays[rows])):
            kept[new] = 0  # Padding changes nothing.
            kept[new][:count] = fresh
        own.decays[new] = own.decays[new].cumsum(0) + (own.decays[pending - 1] if pending else 0)
    return out


def _convolve(x: Tensor, taps: Tensor, kept: Tensor, first: int) -> Tensor:
    before = torch.arange(first - len(taps) + 1, first, device=x.device)
    window = torch.cat([torch.where(before[:, None] >= 0, kept[before % CHUNK], 0), x]).float()
    kept[torch.arange(first, first + len(x), device=x.device) % CHUNK] = x
    return functional.silu((window.unfold(0, len(taps), 1) * taps.T).sum(-1))


def _apply_pending(own: Recurrent, position: int, group: int) -> tuple[Tensor, int]:
    """One slot's matrix before `position`, and how many of its rows stay pending: all, if a group fits after them."""
    matrix = own.matrix if position else torch.zeros_like(own.matrix)
    count = position - int(own.start[0]) if position else 0
    if count:
        whole = own.decays[count - 1]
        keys = own.keys[:count] * (whole - own.decays[:count]).exp()
        matrix = own.matrix * whole[:, None].exp() + torch.einsum("thv,thk->hvk", own.updates[:count].float(), keys)
    if 0 < count <= CHUNK - group:
        return matrix, count
    own.matrix.copy_(matrix)
    own.start.fill_(position)
    return matrix, 0


def _recur(q: Tensor, k: Tensor, v: Tensor, decays: Tensor, betas: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """One group's outputs and updates."""
    q, k = q[:, :, None], k[:, :, None]
    out, updates = torch.empty_like(v), torch.empty_like(v)
    for row in range(len(v)):
        matrix = matrix * decays[row, :, None].exp()
        updates[row] = betas[row, :, None] * (v[row] - (matrix * k[row]).sum(-1))
        matrix += updates[row, :, :, None] * k[row]
        out[row] = (matrix * q[row]).sum(-1)
    return out, updates
