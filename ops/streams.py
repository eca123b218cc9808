"""Hyper-connections: a residual of several streams. Each sublayer reads a mix of them, and its update goes to all."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.ops.tensors import Activation, Norm, Terms, activation, rms_norm, total

FUSED_STREAMS = 4  # The count for which a sum across ranks updates the streams in its own kernel.


class MixWeights(NamedTuple):
    """Turn a row's n streams into its n `pre` weights, its n `post` weights and its n * n `carry` weights."""

    projection: Tensor  # [2n + n * n, n * hidden], the model's dtype
    base: Tensor  # [2n + n * n], float32
    scale: Tensor  # [3], float32, one for each of the three kinds
    eps: float
    iterations: int  # Of Sinkhorn's algorithm, which makes `carry` doubly stochastic.


class Mix(NamedTuple):
    """How a sublayer's update will join the streams."""

    post: Tensor  # [rows, n], float32: each stream's share of the update
    carry: Tensor  # [rows, n, n], float32: [i, j] is how much of stream i goes on in stream j


def read_streams(streams: Tensor, weights: MixWeights, norm: Norm, fp8: bool) -> tuple[Activation, Mix]:
    """A sublayer's normed input, and the `Mix` for its update. streams: [rows, n, hidden], contiguous."""
    count = streams.shape[1]
    x = streams.float()
    logits = x.flatten(1) @ weights.projection.float().T * (x.square().mean((1, 2))[:, None] + norm.eps).rsqrt()
    sizes = [count, count, count * count]
    pre, post, carry = (
        part * scale + base
        for part, scale, base in zip(logits.split(sizes, 1), weights.scale, weights.base.split(sizes), strict=True)
    )
    carry = functional.softmax(carry.unflatten(1, (count, count)), -1) + weights.eps
    carry = carry / (carry.sum(1, keepdim=True) + weights.eps)
    for _ in range(weights.iterations - 1):
        carry = carry / (carry.sum(2, keepdim=True) + weights.eps)
        carry = carry / (carry.sum(1, keepdim=True) + weights.eps)
    mixed = ((pre.sigmoid() + weights.eps)[..., None] * x).sum(1)
    return activation(rms_norm(mixed, norm).to(streams.dtype), fp8), Mix(2 * post.sigmoid(), carry)


def update_streams(streams: Tensor, update: Terms, mix: Mix) -> Tensor:
    """The streams after a sublayer, as a new tensor."""
    carried = torch.einsum("tij,tih->tjh", mix.carry, streams.float())
    return (carried + mix.post[..., None] * total(update)[:, None]).to(streams.dtype).contiguous()
