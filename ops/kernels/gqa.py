"""The queries, keys and values of grouped-query attention. The attention itself is in `attend`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.gqa import KVCache
from braid.ops.kernels.attention import attend as gqa
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.paged import padded, write_vectors
from braid.ops.kernels.tiles import load_total
from braid.ops.tensors import Batch, Norm, Terms

__all__ = ["gqa", "gqa_query"]


@triton.jit
def _normed_and_rotated(
    first: tl.tensor,
    part_stride: tl.tensor,
    live: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    PARTS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> tl.tensor:
    """The heads whose `Terms` start at `first` [n], after RMSNorm if there is a `gain`, and half-split RoPE."""
    channel = tl.arange(0, DIM_TILE)[None, :]
    pair, low = channel % (ROPE // 2), channel < ROPE // 2
    partner = (1 - channel // (ROPE // 2)) * (ROPE // 2) + pair
    cos = tl.load(rotation + pair, channel < ROPE, other=1.0)
    sin = tl.load(rotation + ROPE // 2 + pair, channel < ROPE, other=0.0)
    x = load_total(first[:, None] + channel, part_stride, live[:, None] & (channel < DIM), PARTS)
    y = load_total(first[:, None] + partner, part_stride, live[:, None] & (channel < ROPE), PARTS)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= factor * tl.load(gain + channel, channel < DIM, other=0.0).to(tl.float32)
        y *= factor * tl.load(gain + partner, channel < ROPE, other=0.0).to(tl.float32)
    return x * cos + y * tl.where(low, -sin, sin)


@triton.jit
def _query(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    q_eps: tl.tensor,
    k_eps: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    write_at: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> None:
    """A tile of one row's query heads, or after the last of those a tile of its keys and values."""
    row, tile = tl.program_id(0), tl.program_id(1)
    head = tile * HEAD_TILE + tl.arange(0, HEAD_TILE)
    channel = tl.arange(0, DIM_TILE)[None, :]
    qkv += row * row_stride
    rotation += row * ROPE
    wait()
    release()
    if tile * HEAD_TILE < HEADS:
        first, live = qkv + head * DIM, head < HEADS
        q = _normed_and_rotated(first, part_stride, live, q_gain, q_eps, rotation, PARTS, DIM, ROPE, DIM_TILE)
        tl.store(out + (row * HEADS + head[:, None]) * DIM + channel, q, live[:, None] & (channel < DIM))
    else:
        head -= tl.cdiv(HEADS, HEAD_TILE) * HEAD_TILE
        first, live = qkv + (HEADS + head) * DIM, head < KV_HEADS
        at = tl.load(write_at + row)
        v = load_total(first[:, None] + KV_HEADS * DIM + channel, part_stride, live[:, None] & (channel < DIM), PARTS)
        k = _normed_and_rotated(first, part_stride, live, k_gain, k_eps, rotation, PARTS, DIM, ROPE, DIM_TILE)
        write_vectors(keys, key_scales, k, at * KV_HEADS + head, live & (at >= 0), DIM)
        write_vectors(values, value_scales, v, at * KV_HEADS + head, live & (at >= 0), DIM)


def gqa_query(qkv: Terms, norms: tuple[Norm, Norm] | None, cache: KVCache, batch: Batch, dtype: torch.dtype) -> Tensor:
    rows, parts, width = qkv.shape
    _, kv_heads, dim = cache.keys.values.shape
    heads, head_tile = width // dim - 2 * kv_heads, 4
    out = qkv.new_empty(rows, heads, dim, dtype=dtype)
    gains = [norm.weight for norm in norms] if norms else [None, None]
    epsilons = [norm.eps for norm in norms] if norms else [0.0, 0.0]
    tensors = qkv, *gains, *epsilons, *cache.keys, *cache.values, batch.write_at, batch.rotation, out
    sizes = parts, heads, kv_heads, dim, 2 * batch.rotation.shape[2], head_tile, padded(dim)
    grid = rows, triton.cdiv(heads, head_tile) + triton.cdiv(kv_heads, head_tile)
    launch(_query, grid, *tensors, *qkv.stride()[:2], *sizes, num_warps=4 if parts > 1 else 2)
    return out
