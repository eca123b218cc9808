"""Embedding, norms and the gated MLP."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops import tensors
from braid.ops.tensors import Activation, Norm, Terms, Weight
from braid.ops.triton.gemm import linear, logits
from braid.ops.triton.launch import launch, release, wait
from braid.ops.triton.tiles import BLOCK, empty_activation, load_total, store_activation

__all__ = ["add_norm", "embed", "linear", "logits", "mlp", "sum_terms"]

SPAN = tl.constexpr(1024)  # Channels for one program of an elementwise kernel.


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
    launch(_embed, (len(ids), triton.cdiv(width, SPAN.value)), ids, ids.stride(0), table, out, first_id, held, width)
    return out


@triton.jit
def _sum_terms(
    terms: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    release()
    wait()
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = load_total(terms + row * row_stride + channel, part_stride, channel < width, PARTS)
    tl.store(out + row * width + channel, total, channel < width)


def sum_terms(terms: Terms, dtype: torch.dtype) -> Tensor:
    rows, parts, width = terms.shape
    out = terms.new_empty(rows, width, dtype=dtype)
    launch(_sum_terms, (rows, triton.cdiv(width, SPAN.value)), terms, *terms.stride()[:2], out, width, parts)
    return out


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    update: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    stream: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    release()
    row, block = tl.program_id(0), tl.arange(0, BLOCKS)
    channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channel < WIDTH
    gain = tl.load(weight + channel, inside, 0.0)
    wait()
    x = load_total(update + row.to(tl.int64) * row_stride + channel, part_stride, inside, PARTS)
    if residual is not None:
        x += tl.load(residual + row * WIDTH + channel, inside, 0.0).to(tl.float32)
    x = x.to(stream.dtype.element_ty)
    tl.store(stream + row * WIDTH + channel, x, inside)
    x = x.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(tl.sum(x * x, 1)) / WIDTH + eps) * gain.to(tl.float32)
    store_activation(values, codes, scales, x, row, block, block * BLOCK < WIDTH, rows, WIDTH)


def add_norm(update: Terms, residual: Tensor | None, norm: Norm, fp8: bool) -> tuple[Activation, Tensor]:
    rows, parts, width = update.shape
    assert residual is None or residual.is_contiguous()
    out = empty_activation(rows, width, norm.weight.dtype, update.device, fp8)
    stream = torch.empty_like(out.values)
    blocks = triton.next_power_of_2(triton.cdiv(width, tensors.BLOCK))
    arguments = update, *update.stride()[:2], residual, norm.weight, stream, *out, norm.eps, rows
    launch(_add_norm, (rows,), *arguments, parts, width, blocks, num_warps=_norm_warps(rows, blocks))
    return out, stream


def _norm_warps(rows: int, blocks: int) -> int:
    return min(16, max(1, blocks // 4))


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gate_up: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    release()
    wait()
    row, block = tl.program_id(0), tl.program_id(1) * (SPAN // BLOCK) + tl.arange(0, SPAN // BLOCK)
    channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    first = gate_up + row.to(tl.int64) * PARTS * 2 * WIDTH + channel
    gate = load_total(first, 2 * WIDTH, channel < WIDTH, PARTS)
    up = load_total(first + WIDTH, 2 * WIDTH, channel < WIDTH, PARTS)
    store_activation(
        values, codes, scales, gate * tl.sigmoid(gate) * up, row, block, block * BLOCK < WIDTH, rows, WIDTH
    )


def mlp(x: Activation, gate_up: Weight, down: Weight) -> Terms:
    terms = linear(x, gate_up)
    rows, parts, width = *terms.shape[:2], down.values.shape[1]
    hidden = empty_activation(rows, width, x.values.dtype, terms.device, down.quantized)
    launch(_gate, (rows, triton.cdiv(width, SPAN.value)), terms, *hidden, rows, parts, width)
    return linear(hidden, down)
