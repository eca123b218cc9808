"""Kimi Delta Attention (KDA): as ops/deltanet.py, but each key channel has a decay of its own.

Rejected drafts are undone in the same way. A request's last group of rows stays pending, and the next pass applies as
many of them as its first position shows were kept. Here every pass does so, and writes the matrix.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.deltanet import Recurrent, convolve
from braid.ops.tensors import Batch, Norm, Terms, rms_norm, total

LOWEST_DECAY = -5  # With a lower bound on the logarithm, a group's decays would leave float32's range in the kernels.


class KDAWeights(NamedTuple):
    taps: Tensor  # [taps, channels], oldest first. The channels are all queries, then all keys, then all values.
    rate: Tensor  # [heads], float32, positive
    shift: Tensor  # [heads * dim], float32
    lower_bound: float  # Of a decay's logarithm.
    norm: Norm  # Over one head's output.


def kimi_delta(qkv: Terms, forget: Terms, beta: Terms, weights: KDAWeights, state: Recurrent, batch: Batch) -> Tensor:
    """The normed heads, before their gate: [rows, heads * dim]. A request's groups must be neighbours.

    `forget` has a value for each key channel, and `beta` a step size for each head, both before their sigmoid.
    `state.decays` is [slots, KEPT, heads, dim].
    """
    dtype = weights.taps.dtype
    heads, dim = state.keys.shape[2:]
    inputs = total(qkv).to(dtype)
    forgetting = (total(forget) + weights.shift).unflatten(1, (heads, dim)) * weights.rate[:, None]
    decays = weights.lower_bound * forgetting.sigmoid()
    steps = total(beta).sigmoid()
    out = torch.zeros_like(decays)
    for number, (slot, positions) in enumerate(zip(batch.slots, batch.positions.view(-1, batch.group), strict=True)):
        count = int((positions >= 0).sum())
        if not count:
            continue
        own = Recurrent(*(x[int(slot)] for x in state))
        first = int(positions[0])
        rows = slice(number * batch.group, number * batch.group + count)
        q, k, v = convolve(inputs[rows], weights.taps, own.inputs, first).view(count, 3, heads, dim).unbind(1)
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        _apply_pending(own, first)
        own.keys.zero_()
        own.updates.zero_()
        matrix = own.matrix
        for row, at in enumerate(range(rows.start, rows.stop)):
            matrix = matrix * decays[at, :, None].exp()
            update = steps[at, :, None] * (v[row] - (matrix * k[row, :, None]).sum(-1))
            matrix = matrix + update[..., None] * k[row, :, None]
            out[at] = (matrix * q[row, :, None]).sum(-1) * dim**-0.5
            own.updates[row] = update
        own.keys[:count] = k
        own.decays[:count] = decays[rows].cumsum(0)
        own.decays[count:] = own.decays[count - 1]  # Padding changes nothing.
    return rms_norm(out, weights.norm).flatten(1).to(dtype)


def _apply_pending(own: Recurrent, position: int) -> None:
    """Bring one slot's matrix to just before `position`."""
    if position == 0:
        own.matrix.zero_()
    elif count := position - int(own.start[0]):
        whole = own.decays[count - 1]
        keys = own.keys[:count] * (whole - own.decays[:count]).exp()
        added = torch.einsum("thv,thk->hvk", own.updates[:count].float(), keys)
        own.matrix.copy_(own.matrix * whole[:, None].exp() + added)
    own.start.fill_(position)
