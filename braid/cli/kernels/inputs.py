"""Random operands, on torch's default device."""

import torch
from torch import Tensor

from braid.ops.tensors import BLOCK, FP8, Activation, Weight, activation


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).mul_(scale).to(dtype)


def weight(*shape: int, fp8: bool) -> Weight:
    """Its outputs are as large as its inputs. Blocks differ in scale, so that one from the wrong place shows."""
    if not fp8:
        return Weight(normal(*shape, scale=shape[-1] ** -0.5))
    scales = 0.5 + torch.rand(*shape[:-2], -(-shape[-2] // BLOCK), shape[-1] // BLOCK)
    return Weight(normal(*shape, dtype=FP8, scale=64), scales / 64 / shape[-1] ** 0.5)


def inputs(rows: int, width: int, fp8: bool = True) -> Activation:
    return activation(normal(rows, width), fp8)
