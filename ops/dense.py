"""Embedding, norms, GEMMs and the gated MLP."""

import torch
from torch import Tensor
from torch.nn import functional

from braid.ops.tensors import BLOCK, Activation, Norm, Terms, Weight, activation, rms_norm, total


def embed(ids: Tensor, table: Tensor, first_id: int) -> Terms:
    """Rows of this rank's share of the vocabulary, which starts at `first_id`; zeros for other ids."""
    local = ids.long() - first_id
    held = (local >= 0) & (local < len(table))
    return (table[local * held] * held[:, None])[:, None]


def sum_terms(terms: Terms, dtype: torch.dtype) -> Tensor:
    return total(terms).to(dtype)


def add_norm(update: Terms, residual: Tensor | None, norm: Norm, fp8: bool) -> tuple[Activation, Tensor]:
    """Add `update` to the residual stream. Returns the stream's RMSNorm, and the stream as a new tensor."""
    dtype = norm.weight.dtype
    stream = (total(update) if residual is None else total(update) + residual).to(dtype)
    return activation(rms_norm(stream, norm).to(dtype), fp8), stream


def _gemm(x: Activation, weight: Weight) -> Tensor:
    if not weight.quantized:
        return functional.linear(x.values.float(), weight.values.float())
    assert x.codes is not None and x.scales is not None
    return functional.linear(x.codes.float() * x.scales.T.repeat_interleave(BLOCK, -1), weight.dense())


def linear(x: Activation, weight: Weight) -> Terms:
    return _gemm(x, weight)[:, None]


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """A GEMM whose splits are summed, and never rounded: [rows, out], float32, contiguous."""
    return _gemm(Activation(x), Weight(weight))


def mlp(x: Activation, gate_up: Weight, down: Weight, limit: float | None = None) -> Terms:
    """`gate_up` holds all the gate's rows, then all the up projection's. A `limit` clamps both of their outputs."""
    gate, up = _gemm(x, gate_up).chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return linear(activation((functional.silu(gate) * up).to(x.values.dtype), down.quantized), down)
