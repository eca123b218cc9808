"""Random weights and inputs for the matrix kernels."""

import torch

from braid.ops.tensors import BLOCK, FP8, Weight, activation
from tests.ops.harness import DEVICE, normal


def weight(*shape, fp8):
    *lead, rows, columns = shape
    if not fp8:
        return Weight(normal(*shape, scale=columns**-0.5))
    scales = 0.25 + torch.rand(*lead, -(-rows // BLOCK), columns // BLOCK, device=DEVICE)
    return Weight(normal(*shape, scale=64).clamp(-448, 448).to(FP8), scales / 64 / columns**0.5)


def by_channel(fp8_weight):
    return fp8_weight._replace(channel_scales=0.25 + 2 * torch.rand(fp8_weight.values.shape[:-1], device=DEVICE))


def inputs(rows, width, fp8):
    """Blocks differ in size, so that a scale from the wrong place shows."""
    sizes = 0.25 + 2 * torch.rand(rows, -(-width // BLOCK), device=DEVICE)
    values = normal(rows, width)
    return activation((values * sizes.repeat_interleave(BLOCK, 1)[:, :width]).to(values.dtype), fp8)
