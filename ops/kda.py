"""Kimi Delta Attention (KDA): as ops/deltanet.py, pending rows included, but each key channel has its own decay."""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.deltanet import Recurrent, delta_rule
from braid.ops.tensors import Activation, Batch, Norm, Terms, activation, rms_norm, total

LOWEST_DECAY = -5  # With a lower bound on the logarithm, a group's decays would leave float32's range in the kernels.


class KDAWeights(NamedTuple):
    taps: Tensor  # As in `DeltaWeights`.
    up: Tensor  # [2 * heads * dim, dim]: the forget gate's up projection, then the output gate's
    rate: Tensor  # [heads], float32: exp(A_log)
    shift: Tensor  # [heads * dim], float32: dt_bias
    lower_bound: float  # Of a decay's logarithm.
    norm: Norm  # Over one head's output.


def kimi_delta(qkv: Terms, gates: Terms, weights: KDAWeights, state: Recurrent, batch: Batch, fp8: bool) -> Activation:
    """The gated, normed heads, ready for the output projection. A request's groups must be neighbours.

    `gates` holds `dim` low-rank channels of the forget gate, as many of the output gate, and each head's beta.
    Channels after those are ignored. The strides of both terms are multiples of 4.
    """
    dtype = weights.taps.dtype
    heads, dim = state.keys.shape[2:]
    *low_rank, beta, _ = total(gates).tensor_split([dim, 2 * dim, 2 * dim + heads], -1)
    forget, gate = (x.to(dtype).float() @ up.float().T for x, up in zip(low_rank, weights.up.chunk(2), strict=True))
    forget = (forget + weights.shift).unflatten(1, (heads, dim)) * weights.rate[:, None]
    out = delta_rule(total(qkv), weights.taps, weights.lower_bound * forget.sigmoid(), beta.sigmoid(), state, batch)
    return activation((rms_norm(out, weights.norm).flatten(1) * torch.sigmoid(gate)).to(dtype), fp8)
