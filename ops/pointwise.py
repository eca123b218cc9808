"""What some families add around grouped-query attention: a bias before it, and a gate after it."""

from torch import Tensor

from braid.ops.tensors import Activation, Terms, activation, total


def add_bias(terms: Terms, bias: Tensor) -> Terms:
    return (total(terms) + bias).to(terms.dtype)[:, None]


def gate_heads(heads: Tensor, gate: Terms, fp8: bool) -> Activation:
    """The merged heads [rows, width] times the gate's sigmoid, ready for the output projection."""
    return activation((heads * total(gate).sigmoid()).to(heads.dtype), fp8)
