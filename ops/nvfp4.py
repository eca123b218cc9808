"""Routed experts that stay 4-bit in memory. Activations are not quantised (W4A16).

A weight is an E2M1 code, times an FP8 scale for each GROUP columns, times one factor for its matrix.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.ops.moe import Router, route, shared_weight
from braid.ops.tensors import Terms, total

GROUP = 16
STEP = 64  # The kernel takes this many rows or columns at a time, or a multiple.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Where `pack` puts the 16 bits of four codes: one shift and one mask then turn each of the first three into a bfloat16.
PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 10, 11, 13, 14)


class Packed(NamedTuple):
    words: Tensor  # [experts, out, in / 4], int16, from `pack`
    scales: Tensor  # [experts, out, in / GROUP], FP8
    factors: Tensor  # [experts, matrices], float32, for each of the matrices whose rows are fused

    def dense(self, expert: int) -> Tensor:
        factors = self.factors[expert].repeat_interleave(self.words.shape[1] // self.factors.shape[1])
        return dequantize(_unpack(self.words[expert]), self.scales[expert], factors[:, None])


def dequantize(codes: Tensor, scales: Tensor, factor: Tensor) -> Tensor:
    """codes: [out, in / 2], uint8 as on disk, with the even column in the low four bits."""
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)
    values = table[torch.stack([codes & 15, codes >> 4], -1).int()].view(*scales.shape, GROUP)
    return (values * scales.float()[..., None]).flatten(1) * factor


@functools.cache
def _moved_bits(device: torch.device) -> tuple[Tensor, Tensor]:
    """For every 16-bit word: the word with its bits at PLACES, and the word that it was moved from."""
    words = torch.arange(1 << 16, device=device)
    moved = torch.stack([(words >> bit & 1) << place for bit, place in enumerate(PLACES)]).sum(0)
    return moved.short(), moved.argsort().short()


def pack(codes: Tensor) -> Tensor:
    return _moved_bits(codes.device)[0][codes.contiguous().view(torch.int16).int()]


def _unpack(words: Tensor) -> Tensor:
    return _moved_bits(words.device)[1][words.int()].view(torch.uint8)


def moe_nvfp4(
    x: Tensor, router: Router, gate_up: Packed, down: Packed, shared: Terms | None, positions: Tensor
) -> Terms:
    """As `moe`, where `shared` is the shared experts' output, which a gate may still have to weigh."""
    ids, weights = route(x, router)
    out, live = torch.zeros_like(x, dtype=torch.float32), positions[:, None] >= 0
    if shared is not None:
        out += total(shared) * shared_weight(x, router) * live
    for expert in ids[live[:, 0]].unique().tolist():
        rows, slots = ((ids == expert) & live).nonzero().T
        gate, up = (x[rows].float() @ gate_up.dense(expert).T).chunk(2, -1)
        inner = (functional.silu(gate) * up).to(x.dtype)
        out[rows] += inner.float() @ down.dense(expert).T * weights[rows, slots, None]
    return out[:, None]
