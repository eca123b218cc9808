"""Embedding, norms and the gated MLP."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.gemm import linear, logits
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import BLOCK, REGISTERS, empty_activation, load_total, store_activation, swiglu
from braid.ops.tensors import Activation, Norm, Terms, Weight

__all__ = ["add_norm", "embed", "linear", "logits", "mlp", "sum_terms"]

WHOLE_ROWS = 128  # From here on there are rows enough for a norm to give each to one multiprocessor.
SPAN = tl.constexpr(1024)  # Channels for one program of an elementwise kernel.


def _spans(rows: int, width: int) -> tuple[int, int]:
    return rows, triton.cdiv(width, SPAN.value)


@triton.jit(do_not_specialize=["id_stride", "first_id", "held"], do_not_specialize_on_alignment=["ids"])
def _embed(
    ids: tl.tensor,
    id_stride: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first_id: tl.tensor,
    held: tl.tensor,
    width: tl.tensor,
) -> None:
    release()
    wait()
    row, channel = tl.program_id(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    local = tl.load(ids + row * id_stride).to(tl.int64) - first_id
    values = tl.load(table + local * width + channel, (local >= 0) & (local < held) & (channel < width), 0.0)
    tl.store(out + row * width + channel, values, channel < width)


def embed(ids: Tensor, table: Tensor, first_id: int) -> Terms:
    held, width = table.shape
    out = table.new_empty(len(ids), 1, width)
    launch(_embed, _spans(len(ids), width), ids, ids.stride(0), table, out, first_id, held, width)
    return out


@triton.jit
def _sum_terms(
    terms: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    width: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """`residual` and `squares`, which gets each program's sum of squares, may be None."""
    release()
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    wait()
    total = load_total(terms + row * row_stride + channel, part_stride, channel < width, PARTS)
    if residual is not None:
        total += tl.load(residual + row * width + channel, channel < width, 0.0).to(tl.float32)
    total = total.to(out.dtype.element_ty)
    tl.store(out + row * width + channel, total, channel < width)
    if squares is not None:
        total = total.to(tl.float32)
        tl.store(squares + row * tl.num_programs(1) + tl.program_id(1), tl.sum(total * total))


def _close(terms: Terms, dtype: torch.dtype, residual: Tensor | None, squares: Tensor | None) -> Tensor:
    rows, parts, width = terms.shape
    out = terms.new_empty(rows, width, dtype=dtype)
    arguments = terms, *terms.stride()[:2], residual, out, squares, width, parts
    launch(_sum_terms, _spans(rows, width), *arguments, maxnreg=REGISTERS)
    return out


def sum_terms(terms: Terms, dtype: torch.dtype) -> Tensor:
    return _close(terms, dtype, None, None)


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    stream: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Before it waits, it reads its weights."""
    SPANS: tl.constexpr = (SPAN - 1 + WIDTH) // SPAN
    release()
    row, block = tl.program_id(0), tl.program_id(1) * (SPAN // BLOCK) + tl.arange(0, SPAN // BLOCK)
    channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + channel, channel < WIDTH, 0.0).to(tl.float32)
    wait()
    x = tl.load(stream + row * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    x = x * tl.rsqrt(load_total(squares + row * SPANS, 1, True, SPANS) / WIDTH + eps) * gain
    store_activation(values, codes, scales, x, row, block, block * BLOCK < WIDTH, rows, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    terms: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    residual: tl.tensor,
    stream: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Before it waits, it reads its weights."""
    release()
    row, block = tl.program_id(0), tl.arange(0, BLOCKS)
    channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + channel, channel < WIDTH, 0.0)
    wait()
    x = load_total(terms + row.to(tl.int64) * row_stride + channel, part_stride, channel < WIDTH, PARTS)
    if residual is not None:
        x += tl.load(residual + row * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    x = x.to(stream.dtype.element_ty)
    tl.store(stream + row * WIDTH + channel, x, channel < WIDTH)
    x = x.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain.to(tl.float32)
    store_activation(values, codes, scales, x, row, block, block * BLOCK < WIDTH, rows, WIDTH)


def add_norm(update: Terms, residual: Tensor | None, norm: Norm, fp8: bool) -> tuple[Activation, Tensor]:
    """A few rows take two launches, which spread each over several multiprocessors: one alone would be slower."""
    assert residual is None or residual.is_contiguous()
    rows, parts, width = update.shape
    out = empty_activation(rows, width, norm.weight.dtype, update.device, fp8)
    if rows >= WHOLE_ROWS:
        stream = torch.empty_like(out.values)
        blocks = triton.next_power_of_2(triton.cdiv(width, BLOCK.value))
        arguments = update, *update.stride()[:2], residual, stream, norm.weight, *out, norm.eps, rows, parts, width
        launch(_add_norm, (rows,), *arguments, blocks, num_warps=min(16, triton.cdiv(blocks, 4)), maxnreg=64)
        return out, stream
    squares = update.new_empty(_spans(rows, width), dtype=torch.float32)
    stream = _close(update, norm.weight.dtype, residual, squares)
    launch(_normalize, _spans(rows, width), stream, squares, norm.weight, *out, norm.eps, rows, width)
    return out, stream


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gate_up: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    release()
    wait()
    row, block = tl.program_id(0), tl.program_id(1) * (SPAN // BLOCK) + tl.arange(0, SPAN // BLOCK)
    channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    first = gate_up + row.to(tl.int64) * PARTS * 2 * WIDTH + channel
    gate = load_total(first, 2 * WIDTH, channel < WIDTH, PARTS)
    up = load_total(first + WIDTH, 2 * WIDTH, channel < WIDTH, PARTS)
    store_activation(values, codes, scales, swiglu(gate, up, LIMIT), row, block, block * BLOCK < WIDTH, rows, WIDTH)


def mlp(x: Activation, gate_up: Weight, down: Weight, limit: float | None = None) -> Terms:
    terms = linear(x, gate_up)
    rows, parts, width = *terms.shape[:2], down.values.shape[1]
    hidden = empty_activation(rows, width, x.values.dtype, terms.device, down.quantized)
    launch(_gate, _spans(rows, width), terms, *hidden, rows, parts, width, limit, maxnreg=REGISTERS)
    return linear(hidden, down)
