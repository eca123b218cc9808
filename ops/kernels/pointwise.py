"""A bias before grouped-query attention, and a gate after it."""

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import BLOCK, empty_activation, load_total, store_activation, strided
from braid.ops.tensors import Activation, Terms

SPAN = tl.constexpr(1024)  # Channels for one program.


@triton.jit
def _add_bias(
    terms: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Before it waits, it reads the bias."""
    release()
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    shift = tl.load(bias + channel, channel < WIDTH)
    wait()
    total = load_total(terms + row * row_stride + channel, part_stride, channel < WIDTH, PARTS)
    tl.store(out + row * WIDTH + channel, total + shift.to(tl.float32), channel < WIDTH)


def add_bias(terms: Terms, bias: Tensor) -> Terms:
    rows, parts, width = terms.shape
    out = terms.new_empty(rows, 1, width)
    launch(_add_bias, (rows, triton.cdiv(width, SPAN.value)), *strided(terms), bias, out, parts, width)
    return out


@triton.jit(do_not_specialize=["rows"])
def _gate_heads(
    heads: tl.tensor,
    gate: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    release()
    wait()
    row = tl.program_id(0)
    block = tl.program_id(1) * (SPAN // BLOCK) + tl.arange(0, SPAN // BLOCK)
    channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    logits = load_total(gate + row.to(tl.int64) * row_stride + channel, part_stride, channel < WIDTH, PARTS)
    factor = tl.sigmoid(logits)
    x = tl.load(heads + row * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    store_activation(values, codes, scales, x * factor, row, block, block * BLOCK < WIDTH, rows, WIDTH)


def gate_heads(heads: Tensor, gate: Terms, fp8: bool) -> Activation:
    rows, parts, width = gate.shape
    out = empty_activation(rows, width, heads.dtype, heads.device, fp8)
    launch(_gate_heads, (rows, triton.cdiv(width, SPAN.value)), heads, *strided(gate), *out, rows, parts, width)
    return out
