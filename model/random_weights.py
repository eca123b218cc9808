"""A checkpoint whose tensors are made up on the device, for timing a model without downloading it."""

import math
import zlib

import torch
from torch import Tensor

from braid.model.checkpoint import Checkpoint
from braid.ops.tensors import FP8

CODE_SIZE = 64  # The standard deviation of FP8 codes.
NVFP4_CODE_SIZE = 3
POOL_CODES = 1 << 22  # Experts are windows of one pool, since there are too many to draw one by one.


class RandomCheckpoint(Checkpoint):
    """Every projection keeps the size of its input, so tokens stay distinct and choose their experts evenly."""

    distinct_experts = 17  # Making 58,000 matrices one by one takes longer than the steps that are then timed.

    def __init__(self, outline: Checkpoint, device: torch.device) -> None:
        super().__init__(outline)
        self._device = device
        self._random = torch.Generator(device).manual_seed(0)
        self._pool = self._codes(POOL_CODES)

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        stored = self[name]
        shape = tuple(span.stop - span.start for span in part) or stored.shape
        module, _, kind = name.rpartition(".")
        if kind.startswith("weight_scale"):
            return self._scales(module, kind, shape)
        if stored.dtype == "U8":
            return torch.randint(256, shape, generator=self._random, dtype=torch.uint8, device=self._device)
        if stored.dtype == "F8_E4M3":
            count = math.prod(shape)
            if 2 * count > POOL_CODES:
                return self._codes(count).view(shape)
            start = zlib.crc32(name.encode()) % (POOL_CODES // 2)
            return self._pool[start : start + count].view(shape)
        if len(shape) < 2:  # A norm's weight, or a bias.
            return torch.full(shape, float(kind == "weight"), device=self._device)
        return self._normal(shape, 1 if module.endswith("embed_tokens") else stored.shape[-1] ** -0.5)

    def _scales(self, module: str, kind: str, shape: tuple[int, ...]) -> Tensor:
        weight = self[f"{module}.weight"]
        if weight.dtype != "U8":
            return torch.full(shape, weight.shape[1] ** -0.5 / CODE_SIZE, device=self._device)
        if kind == "weight_scale":
            return torch.ones(shape, device=self._device).to(FP8)
        return torch.full(shape, (2 * weight.shape[1]) ** -0.5 / NVFP4_CODE_SIZE, device=self._device)

    def _codes(self, count: int) -> Tensor:
        return self._normal((count,), CODE_SIZE).clamp_(-448, 448).to(FP8)

    def _normal(self, shape: tuple[int, ...], deviation: float) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return values.normal_(std=deviation, generator=self._random)
