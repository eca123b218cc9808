"""Grouped-query attention over pages. A group's rows and the heads that share a KV head read each key once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.gqa import KVCache
from braid.ops.tensors import Attended, Batch, Norm, Terms
from braid.ops.triton import gqa_fp8
from braid.ops.triton.launch import INTERPRETED, SMS, launch, release, wait
from braid.ops.triton.paged import (
    LOG2E,
    NO_SCORE,
    count_pieces,
    empty_attended,
    padded,
    piece_range,
    softmax_end,
    softmax_step,
    write_vectors,
)
from braid.ops.triton.tiles import load_total

PAGE = tl.constexpr(PAGE_TOKENS)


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
    head, channel = tile * HEAD_TILE + tl.arange(0, HEAD_TILE), tl.arange(0, DIM_TILE)[None, :]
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
    norm = (norms[0].weight, norms[1].weight, norms[0].eps, norms[1].eps) if norms else (None, None, 0.0, 0.0)
    tensors = qkv, *norm, *cache.keys, *cache.values, batch.write_at, batch.rotation, out
    sizes = parts, heads, kv_heads, dim, 2 * batch.rotation.shape[2], head_tile, padded(dim)
    grid = rows, triton.cdiv(heads, head_tile) + triton.cdiv(kv_heads, head_tile)
    launch(_query, grid, *tensors, *qkv.stride()[:2], *sizes, num_warps=4 if parts > 1 else 2)
    return out


@triton.jit(do_not_specialize=["group", "pages"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> None:
    """QUERIES of the `group * SHARING` queries that one group has for one KV head, over one piece of its keys."""
    tiles, kv_head = tl.cdiv(group * SHARING, QUERIES), tl.program_id(0) % KV_HEADS
    tile, piece, pieces = tl.program_id(0) // KV_HEADS, tl.program_id(1), tl.num_programs(1)
    query, channel = tile % tiles * QUERIES + tl.arange(0, QUERIES), tl.arange(0, DIM_TILE)[None, :]
    row, head = tile // tiles * group + query // SHARING, kv_head * SHARING + query % SHARING
    live = query < group * SHARING
    wait()
    release()
    page_table += tl.load(slots + tile // tiles) * pages
    seen = tl.load(visible + row, live, other=0)
    x = tl.load(q + (row * KV_HEADS * SHARING + head)[:, None] * DIM + channel, live[:, None] & (channel < DIM), 0.0)
    if key_scales is not None:
        x = x.to(tl.float16)  # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    start, end = piece_range(tl.max(seen), piece, pieces, PAGE)
    top = tl.full((QUERIES,), NO_SCORE, tl.float32)
    mass = tl.zeros((QUERIES, PAGE), tl.float32)
    total = tl.zeros((QUERIES, DIM_TILE), tl.float32)
    for first in range(start, end, PAGE):
        key = first + tl.arange(0, PAGE)
        at = (tl.load(page_table + first // PAGE).to(tl.int64) * PAGE + tl.arange(0, PAGE)) * KV_HEADS + kv_head
        held = (key < end)[:, None] & (channel < DIM)
        k = tl.load(keys + at[:, None] * DIM + channel, held, other=0.0).to(x.dtype)
        v = tl.load(values + at[:, None] * DIM + channel, held, other=0.0).to(x.dtype)
        scores = tl.dot(x, tl.trans(k)) * (scale * LOG2E)
        if key_scales is not None:
            scores *= tl.load(key_scales + at, key < end, other=0.0)[None, :]
        v_scales = None if value_scales is None else tl.load(value_scales + at, key < end, other=0.0)[None, :]
        scores = tl.where(key[None, :] < seen[:, None], scores, -float("inf"))
        weights, decay, top, mass = softmax_step(scores, v_scales, top, mass, 1)
        total = tl.dot(weights.to(x.dtype), v, total * decay[:, None])
    factor, sums = softmax_end(top, mass, 1)
    place = (row.to(tl.int64) * pieces + piece) * (KV_HEADS * SHARING) + head
    tl.store(lse + place, sums, live)
    tl.store(out + place[:, None] * DIM + channel, total * factor[:, None], live[:, None] & (channel < DIM))


def gqa(q: Tensor, cache: KVCache, batch: Batch, scale: float) -> Attended:
    rows, heads, dim = q.shape
    kv_heads, pages = cache.keys.values.shape[1], batch.page_table.shape[1]
    queries = batch.group * heads // kv_heads
    widened = not INTERPRETED and cache.keys.scales is not None and dim in (128, 256)
    tile = min(padded(queries), 64 * 128 // dim if widened else 64)
    programs = rows // batch.group * triton.cdiv(queries, tile) * kv_heads
    pieces = count_pieces(programs, 2 * SMS, min(128, triton.cdiv(pages, 2)))
    attended = empty_attended(q, pieces, dim)
    tensors = q, *cache.keys, *cache.values, batch.page_table, batch.slots, batch.visible, *attended
    arguments = *tensors, scale, batch.group, pages, kv_heads, heads // kv_heads, dim, tile
    if widened:
        launch(gqa_fp8.attend, (programs, pieces), *arguments, STAGES=3)
    else:
        launch(_attend, (programs, pieces), *arguments, padded(dim), num_stages=5 if dim <= 128 else 3)
    return attended
