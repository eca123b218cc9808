"""Code that kernels share: summing the parts of `Terms`, FP8, and writing an `Activation`."""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from braid.ops import tensors
from braid.ops.kernels.launch import INTERPRETED, gpu
from braid.ops.tensors import Activation, Terms

BLOCK = tl.constexpr(tensors.BLOCK)
FP8_MAX = tl.constexpr(tensors.FP8_MAX)
# A value for `maxnreg`. Without one, ptxas saves registers by making independent loads wait for each other.
REGISTERS = 128


def empty_activation(rows: int, width: int, dtype: torch.dtype, device: torch.device, fp8: bool) -> Activation:
    values = torch.empty(rows, width, dtype=dtype, device=device)
    if not fp8:
        return Activation(values)
    codes = torch.empty_like(values, dtype=tensors.FP8)
    return Activation(values, codes, torch.empty(width // tensors.BLOCK, rows, dtype=torch.float32, device=device))


def strided(terms: Terms) -> tuple[Terms, int, int]:
    """`terms` as kernels take them: with the strides of a row and of a part."""
    return terms, terms.stride(0), terms.stride(1)


@triton.jit
def load_total(first: tl.tensor, part_stride: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """The float32 sum of `Terms`, given pointers of any shape into their first part. Zero where masked."""
    total = tl.load(first, mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(first + part * part_stride, mask, other=0.0).to(tl.float32)
    return total


def _interpreter_has_fp8(*_capability: int) -> bool:
    return gpu().has_fp8


_at_least = _interpreter_has_fp8 if INTERPRETED else cuda_capability_geq


@triton.jit
def widen_fp8(x: tl.tensor) -> tl.tensor:
    """FP8 codes that came as bytes, in float16, which holds them exactly. Anything else stays as it is."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    else:
        return x


@triton.jit
def dot_fp8(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`tl.dot` for operands that may be FP8, on any GPU."""
    return tl.dot(widen_fp8(left), widen_fp8(right))


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest FP8."""
    if INTERPRETED or not _at_least(8, 9):  # The interpreter's cast misrounds, and Ampere has none.
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        code = tl.where(size < 2.0**-6, (size + 2.0**14).to(tl.int32, bitcast=True) & 15, normal)
        codes = (code + tl.where(x < 0, 128, 0)).to(tl.uint8)
        return codes.to(tl.float8e4nv, bitcast=True) if _at_least(8, 9) else codes
    else:
        return x.to(tl.float8e4nv)


@triton.jit
def quantize(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """FP8 codes for float32 x, and one scale for each vector along AXIS."""
    scales = tl.maximum(tl.max(tl.abs(x), AXIS), 1e-10) / FP8_MAX
    return to_fp8(x * tl.expand_dims(1.0 / scales, AXIS)), scales


@triton.jit
def store_activation(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Write x [n, BLOCK] into an `Activation` [rows, WIDTH], whose `codes` and `scales` may be None.

    x[i] is the `block[i]`-th BLOCK channels of `row[i]`, and is written if `live[i]`. `live` is [n];
    either of `row` and `block` may be a scalar. Channels past WIDTH are dropped.
    """
    channel = (block + tl.zeros(live.shape, tl.int32))[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = (row + tl.zeros(live.shape, tl.int32))[:, None] * WIDTH + channel
    x = x.to(values.dtype.element_ty)
    tl.store(values + at, x, live[:, None] & (channel < WIDTH))
    if codes is not None:
        rounded, scale = quantize(x.to(tl.float32), 1)
        tl.store(codes + at, rounded, live[:, None])
        tl.store(scales + block * rows + row, scale, live)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """SiLU(gate) * up. Unless LIMIT is None, it caps the gate and bounds the size of `up` first."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return gate * tl.sigmoid(gate) * up
