"""Routed experts that stay 4-bit in memory. Activations are not quantised (W4A16).

A weight is an E2M1 code, times an FP8 scale for each GROUP columns, times one factor for its matrix.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.ops.moe import Router, Routing, select_experts
from braid.ops.tensors import BLOCK, Activation, Terms, total

GROUP = 16
STEP = 64  # The kernel takes this many rows or columns at a time, or a multiple.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# `pack` puts a word's four even codes in its low half and the odd ones in its high half, with their bits at these
# places. One shift and one mask then turn each of the first three pairs into bfloat16.
PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 14, 10, 11)


class Packed(NamedTuple):
    words: Tensor  # [experts, out, in / 4], int16, from `pack`
    scales: Tensor  # [experts, out, in / GROUP], FP8, from `pack`
    factors: Tensor  # [experts, matrices], float32, for each of the matrices whose rows are fused

    def dense(self, expert: int) -> Tensor:
        factors = self.factors[expert].repeat_interleave(self.words.shape[1] // self.factors.shape[1])
        groups = self.scales.shape[2]
        codes = _patched(_move_bits(self.words[expert], back=True), groups, back=True)
        scales = _patched(self.scales[expert], groups, back=True)
        return dequantize(codes, scales, factors[:, None])


def dequantize(codes: Tensor, scales: Tensor, factor: Tensor) -> Tensor:
    """codes: [out, in / 2], uint8 as on disk, with the even column in the low four bits."""
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)
    values = table[torch.stack([codes & 15, codes >> 4], -1).int()].view(*scales.shape, GROUP)
    return (values * scales.float()[..., None]).flatten(1) * factor


@functools.cache
def _tables(back: bool, device: torch.device) -> Tensor:
    """For each half of a word and each value of it: those bits where `pack` moves them, or moves them from."""
    places = torch.tensor([bit // 4 % 2 * 16 + PLACES[bit // 8 * 4 + bit % 4] for bit in range(32)], device=device)
    bits = torch.arange(1 << 16, device=device)[:, None] >> torch.arange(16, device=device) & 1
    return (bits << (places.argsort() if back else places).view(2, 1, 16)).sum(-1).int()


def _move_bits(x: Tensor, back: bool) -> Tensor:
    words = x.view(torch.int32)
    low, high = _tables(back, x.device)
    return (low[words & 0xFFFF] | high[words >> 16]).view(torch.uint8)


def _patched(x: Tensor, groups: int, back: bool) -> Tensor:
    """Move the bytes of each channel's `groups` into the order of the kernel's patches and lanes, or back."""
    sizes = len(x) // 16, 8, 2, groups // 4, 4, -1
    order = 0, 3, 1, 4, 2, 5
    if back:
        return x.reshape([sizes[axis] for axis in order]).movedim(tuple(range(6)), order).reshape(x.shape)
    return x.reshape(sizes).permute(order).reshape(x.shape)


def pack(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """One matrix's words and scales, from its codes and scales on disk."""
    groups = scales.shape[1]
    words = _move_bits(_patched(codes, groups, back=False), back=False).view(torch.int16)
    return words, _patched(scales, groups, back=False)


def _weighted_sum(x: Tensor, routing: Routing, gate_up: Packed, down: Packed, shared: Terms | None) -> Terms:
    out = torch.zeros_like(x, dtype=torch.float32)
    if shared is not None:
        out += total(shared) * routing.weights[:, -1:]
    routed = (routing.ids >= 0) & (routing.ids < len(down.words))
    for expert in routing.ids[routed].unique().tolist():
        rows, slots = (routing.ids == expert).nonzero().T
        gate, up = (x[rows].float() @ gate_up.dense(expert).T).chunk(2, -1)
        inner = (functional.silu(gate) * up).to(x.dtype)
        out[rows] += inner.float() @ down.dense(expert).T * routing.weights[rows, slots, None]
    return out[:, None]


def run_experts_nvfp4(x: Activation, routing: Routing, gate_up: Packed, down: Packed, shared: Terms | None) -> Terms:
    """As `run_experts`, where `shared` is the shared experts' output, which the last slot weighs.

    If x has codes and scales, only they are read.
    """
    values = x.values
    if x.codes is not None and x.scales is not None:
        values = (x.codes.float() * x.scales.T.repeat_interleave(BLOCK, -1)).to(values.dtype)
    return _weighted_sum(values, routing, gate_up, down, shared).to(values.dtype)


def moe_nvfp4(
    x: Tensor, router: Router, gate_up: Packed, down: Packed, shared: Terms | None, positions: Tensor
) -> Terms:
    """As `moe`, where `shared` is the shared experts' output, which a gate may still have to weigh."""
    return _weighted_sum(x, select_experts(x, router, int(shared is not None), positions), gate_up, down, shared)
