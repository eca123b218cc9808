"""The ways in which a linear layer is stored, and reading a slice of each.

The stored tensors decide the format, since publishers' lists of quantised modules are often wrong.
"""

from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.model.checkpoint import Checkpoint, Read
from braid.ops import nvfp4
from braid.ops.tensors import BLOCK, FP8, quantize

PLAIN = ("BF16", "F16", "F32")
FP8_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(FP8).float()


class Format(Enum):
    PLAIN = "unquantised"
    BLOCK_FP8 = "block FP8"
    SCALAR_FP8 = "FP8 with one scale"
    CHANNEL_FP8 = "FP8 with a scale for each channel"
    NVFP4 = "NVFP4"

    @property
    def fp8(self) -> bool:
        return self in (Format.BLOCK_FP8, Format.SCALAR_FP8, Format.CHANNEL_FP8)


class StoredLinear(NamedTuple):
    """The tensors of one linear layer."""

    checkpoint: Checkpoint
    name: str

    @property
    def format(self) -> Format:
        weight, scale = (self.checkpoint.get(f"{self.name}.{part}") for part in ("weight", "weight_scale"))
        if weight and weight.dtype == "U8":
            return Format.NVFP4
        if not weight or weight.dtype != "F8_E4M3":
            return Format.PLAIN
        if scale and scale.shape in ((), (1,)):
            return Format.SCALAR_FP8
        if scale and scale.shape == (*weight.shape[:1], 1):
            return Format.CHANNEL_FP8
        return Format.BLOCK_FP8

    @property
    def block_scales(self) -> str:
        """compressed-tensors has the same scales as DeepSeek's format, under another name."""
        return "weight_scale" if f"{self.name}.weight_scale" in self.checkpoint else "weight_scale_inv"

    def layout(self, rows: int, columns: int) -> dict[str, tuple[tuple[int, ...], tuple[str, ...]]]:
        """The shape and the possible dtypes of each tensor that the format needs."""
        fp8 = ("F8_E4M3",)
        blocks = (-(-rows // BLOCK), -(-columns // BLOCK))
        match self.format:
            case Format.PLAIN:
                return {"weight": ((rows, columns), PLAIN)}
            case Format.BLOCK_FP8:
                return {"weight": ((rows, columns), fp8), self.block_scales: (blocks, PLAIN)}
            case Format.SCALAR_FP8:
                return {"weight": ((rows, columns), fp8), "weight_scale": ((), PLAIN)}
            case Format.CHANNEL_FP8:
                return {"weight": ((rows, columns), fp8), "weight_scale": ((rows, 1), PLAIN)}
            case Format.NVFP4:
                codes = (rows, columns // 2)
                scales = (rows, columns // nvfp4.GROUP)
                return {"weight": (codes, ("U8",)), "weight_scale": (scales, fp8), "weight_scale_2": ((), PLAIN)}


class LinearReader:
    """Slices of one linear layer. What needs arithmetic is computed on `device`, and the rest is as `read` gives it."""

    def __init__(self, stored: StoredLinear, read: Read, device: torch.device) -> None:
        self.format = stored.format
        self._stored = stored
        self._read_tensor = read
        self._device = device

    def dense(self, rows: slice, columns: slice) -> Tensor:
        """The slice's values, in any float dtype. It may start inside a block."""
        if self.format is Format.PLAIN:
            return self._read("weight", rows, columns)
        if self.format is Format.NVFP4:
            whole = nvfp4.dequantize(*self.nvfp4(rows, _widened(columns, nvfp4.GROUP)))
            return whole[:, columns.start % nvfp4.GROUP :][:, : columns.stop - columns.start]
        if self.format is Format.CHANNEL_FP8:
            scales = self.channel_scales(rows).to(self._device)
            return _as_floats(self.codes(rows, columns).to(self._device)) * scales[:, None]
        values, scales = self.fp8(rows, columns)
        # Across first, while it is small: repeating whole rows is several times faster than repeating single values.
        each = scales.to(self._device).repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 0)
        each = each[rows.start % BLOCK :, columns.start % BLOCK :][: len(values), : values.shape[1]]
        return _as_floats(values.to(self._device)) * each

    def fp8(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """The slice's block-FP8 codes and scales, made here unless it is stored as FP8."""
        down = blocks(rows, BLOCK)
        across = blocks(columns, BLOCK)
        if self.format is Format.BLOCK_FP8:
            return self.codes(rows, columns), self._read(self._stored.block_scales, down, across)
        high = down.stop - down.start
        wide = across.stop - across.start
        if self.format is Format.SCALAR_FP8:
            return self.codes(rows, columns), self._read("weight_scale").reshape(()).expand(high, wide)
        values = self.dense(rows, columns).to(self._device)
        tiles = functional.pad(values, (0, 0, 0, -len(values) % BLOCK)).view(high, BLOCK, wide, BLOCK).transpose(1, 2)
        codes, scales = quantize(tiles.flatten(2))
        return codes.view(tiles.shape).transpose(1, 2).reshape(high * BLOCK, -1)[: len(values)], scales

    def codes(self, rows: slice, columns: slice) -> Tensor:
        """The slice of a matrix that is stored as FP8, without its scales."""
        return self._read("weight", rows, columns)

    def channel_scales(self, rows: slice) -> Tensor:
        return self._read("weight_scale", rows, slice(0, 1))[:, 0].float()

    def nvfp4(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, the scales and the matrix's own factor, as they are stored."""
        codes = self._read("weight", rows, blocks(columns, 2))
        scales = self._read("weight_scale", rows, blocks(columns, nvfp4.GROUP))
        return codes.to(self._device), scales.to(self._device), self._read("weight_scale_2").reshape(()).float()

    def _read(self, tensor: str, *part: slice) -> Tensor:
        return self._read_tensor(f"{self._stored.name}.{tensor}", part)


def blocks(span: slice, size: int) -> slice:
    """The blocks that `span` touches."""
    return slice(span.start // size, -(-span.stop // size))


def _as_floats(codes: Tensor) -> Tensor:
    """On a CPU, a table is five times as fast as torch's conversion from FP8."""
    if not codes.is_cpu:
        return codes.float()
    return FP8_VALUES.index_select(0, codes.view(torch.uint8).int().flatten()).view(codes.shape)


def _widened(span: slice, size: int) -> slice:
    return slice(span.start - span.start % size, span.stop + -span.stop % size)
