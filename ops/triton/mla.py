"""The steps into and out of MLA's latent space. The attention itself is in `sparse`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import ConfigError
from braid.ops.mla import LatentCache
from braid.ops.tensors import Activation, Attended, Batch, Norm, Terms
from braid.ops.triton.launch import SMS, launch, release, wait
from braid.ops.triton.paged import padded, piece_weights, write_vectors
from braid.ops.triton.sparse import sparse_mla
from braid.ops.triton.tiles import BLOCK, empty_activation, load_total, store_activation

__all__ = ["mla_latents", "mla_output", "mla_query", "sparse_mla"]


@triton.jit
def _rotated(
    first: tl.tensor,
    part_stride: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    PARTS: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
) -> tl.tensor:
    """Interleaved RoPE on the `Terms` that start at `first` [n], for batch rows `row` [n]: [n, ROPE_TILE]."""
    channel, pair = tl.arange(0, ROPE_TILE)[None, :], tl.arange(0, ROPE_TILE // 2)[None, :]
    angle, held = rotation + row[:, None] * ROPE + pair, live[:, None] & (pair < ROPE // 2)
    cos, sin = tl.load(angle, held, other=0.0), tl.load(angle + ROPE // 2, held, other=0.0)
    x = load_total(first[:, None] + channel, part_stride, live[:, None] & (channel < ROPE), PARTS)
    a, b = tl.split(tl.reshape(x, (x.shape[0], ROPE_TILE // 2, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), x.shape)


@triton.jit(do_not_specialize=["rows"])
def _latents(
    q: tl.tensor,
    kv: tl.tensor,
    q_gain: tl.tensor,
    kv_gain: tl.tensor,
    latents: tl.tensor,
    latent_scales: tl.tensor,
    ropes: tl.tensor,
    write_at: tl.tensor,
    rotation: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    q_eps: tl.tensor,
    kv_eps: tl.tensor,
    q_row: tl.tensor,
    q_part: tl.tensor,
    kv_row: tl.tensor,
    kv_part: tl.tensor,
    Q_PARTS: tl.constexpr,
    KV_PARTS: tl.constexpr,
    Q_RANK: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    Q_BLOCKS: tl.constexpr,
    RANK_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
) -> None:
    """Three programs a row: the query latent, the cached latent and the cached RoPE key."""
    row, one = tl.program_id(0), tl.zeros((1,), tl.int32)
    if tl.program_id(1) == 0:
        block = tl.arange(0, Q_BLOCKS)
        grid = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        q_weight = tl.load(q_gain + grid, grid < Q_RANK, other=0.0)
        wait()
        release()
        query = load_total(q + row * q_row + grid, q_part, grid < Q_RANK, Q_PARTS)
        query *= tl.rsqrt(tl.sum(query * query) / Q_RANK + q_eps) * q_weight.to(tl.float32)
        store_activation(values, codes, scales, query, row, block, block * BLOCK < Q_RANK, rows, Q_RANK)
    elif tl.program_id(1) == 1:
        channel = tl.arange(0, RANK_TILE)[None, :]
        kv_weight = tl.load(kv_gain + channel, channel < RANK, other=0.0)
        wait()
        release()
        at = tl.load(write_at + row) + one
        latent = load_total(kv + row * kv_row + channel, kv_part, channel < RANK, KV_PARTS)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + kv_eps) * kv_weight.to(tl.float32)
        write_vectors(latents, latent_scales, latent, at, at >= 0, RANK)
    else:
        wait()
        release()
        at = tl.load(write_at + row) + one
        key = _rotated(
            kv + row * kv_row + RANK + one, kv_part, rotation, row + one, one == 0, KV_PARTS, ROPE, ROPE_TILE
        )
        write_vectors(ropes, None, key, at, at >= 0, ROPE)


def mla_latents(
    q: Terms, kv: Terms, q_norm: Norm, kv_norm: Norm, cache: LatentCache, batch: Batch, fp8: bool
) -> Activation:
    rows, q_parts, q_rank = q.shape
    rank, rope = cache.latent.values.shape[1], cache.rope.values.shape[1]
    result = empty_activation(rows, q_rank, q_norm.weight.dtype, q.device, fp8)
    inputs = q, kv, q_norm.weight, kv_norm.weight, *cache.latent, cache.rope.values, batch.write_at, batch.rotation
    scalars = rows, q_norm.eps, kv_norm.eps, *q.stride()[:2], *kv.stride()[:2]
    tiles = triton.next_power_of_2(triton.cdiv(q_rank, BLOCK.value)), padded(rank), padded(rope)
    sizes = q_parts, kv.shape[1], q_rank, rank, rope, *tiles
    launch(_latents, (rows, 3), *inputs, *result, *scalars, *sizes, num_warps=8 if q_parts > 1 else 4)
    return result


@triton.jit(do_not_specialize=["rows"])
def _query(
    q: tl.tensor,
    absorb: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    q_row: tl.tensor,
    q_part: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    NOPE_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """CHANNELS of one head's absorbed query, or after the last of them its RoPE part, for every n-th tile of rows."""
    first, head = tl.program_id(0) * CHANNELS, tl.program_id(1)
    q += head * (NOPE + ROPE)
    out += head * (RANK + ROPE)
    if first < RANK:
        channel, inner = first + tl.arange(0, CHANNELS)[:, None], tl.arange(0, NOPE_TILE)[None, :]
        weight = tl.load(absorb + (head * RANK + channel) * NOPE + inner, (channel < RANK) & (inner < NOPE), other=0.0)
        wait()
        release()
        for start in range(tl.program_id(2) * ROWS, rows, tl.num_programs(2) * ROWS):
            row = start + tl.arange(0, ROWS)
            x = load_total(q + row[:, None] * q_row + inner, q_part, (row < rows)[:, None] & (inner < NOPE), PARTS)
            y = tl.dot(weight, tl.trans(x.to(weight.dtype)))
            tl.store(
                out + row[None, :] * (HEADS * (RANK + ROPE)) + channel, y, (row < rows)[None, :] & (channel < RANK)
            )
    else:
        wait()
        release()
        for start in range(tl.program_id(2) * ROWS, rows, tl.num_programs(2) * ROWS):
            row, place = start + tl.arange(0, ROWS), tl.arange(0, ROPE_TILE)[None, :]
            turned = _rotated(q + row * q_row + NOPE, q_part, rotation, row, row < rows, PARTS, ROPE, ROPE_TILE)
            at = out + row[:, None] * (HEADS * (RANK + ROPE)) + RANK + place
            tl.store(at, turned, (row < rows)[:, None] & (place < ROPE))


def _query_tile(rows: int) -> tuple[int, int, int, int]:
    """Rows, channels, warps and stages."""
    return (8, 128, 4, 1) if rows <= 32 else (16, 128, 4, 1) if rows <= 256 else (32, 128, 4, 2)


def mla_query(q: Terms, absorb: Tensor, batch: Batch) -> Tensor:
    rows, parts, width = q.shape
    heads, rank, nope = absorb.shape
    rope = width // heads - nope
    out = absorb.new_empty(rows, heads, rank + rope)
    row_tile, channels, warps, stages = _query_tile(rows)
    blocks = triton.cdiv(rank, channels) + 1
    grid = blocks, heads, min(triton.cdiv(rows, row_tile), max(1, 2 * SMS // (blocks * heads)))
    sizes = parts, heads, nope, rank, rope, padded(nope), padded(rope), row_tile, channels
    arguments = q, absorb, batch.rotation, out, rows, *q.stride()[:2], *sizes
    launch(_query, grid, *arguments, num_warps=warps, num_stages=stages)
    return out


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["lse_row", "lse_piece", "lse_head"])
def _output(
    out: tl.tensor,
    lse: tl.tensor,
    expand: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    out_row: tl.tensor,
    out_piece: tl.tensor,
    out_head: tl.tensor,
    lse_row: tl.tensor,
    lse_piece: tl.tensor,
    lse_head: tl.tensor,
    PIECES: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    DIM: tl.constexpr,
    RANK_TILE: tl.constexpr,
    PIECE_TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One block of one head's values, for every n-th tile of rows.

    Each piece is a column of the product, and they are merged afterwards, where they are a quarter the size.
    """
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    channel, inner = first + tl.arange(0, BLOCK), tl.arange(0, RANK_TILE)[None, :]
    held = (channel < DIM)[:, None] & (inner < RANK)
    weight = tl.load(expand + (head * DIM + channel[:, None]) * RANK + inner, held, other=0.0)
    column, piece = tl.arange(0, ROWS * PIECE_TILE)[:, None], tl.arange(0, PIECE_TILE)[None, :]
    out += head.to(tl.int64) * out_head + (column % PIECE_TILE).to(tl.int64) * out_piece + inner
    lse += head * lse_head + piece * lse_piece
    wait()
    release()
    for start in range(tl.program_id(2) * ROWS, rows, tl.num_programs(2) * ROWS):
        row, column_row = start + tl.arange(0, ROWS), start + column // PIECE_TILE
        sums = tl.load(lse + row[:, None] * lse_row, (row < rows)[:, None] & (piece < PIECES), other=-float("inf"))
        present = (column_row < rows) & (column % PIECE_TILE < PIECES) & (inner < RANK)
        x = tl.load(out + column_row.to(tl.int64) * out_row, present, other=0.0)
        shares = piece_weights(sums)[0][None, :, :]
        y = tl.reshape(tl.dot(weight, tl.trans(x.to(weight.dtype))), (BLOCK, ROWS, PIECE_TILE))
        merged = tl.trans(tl.sum(tl.where(shares > 0, y, 0.0) * shares, 2))
        if DIM % BLOCK.value == 0:
            block = (head * DIM + first) // BLOCK
            store_activation(values, codes, scales, merged, row, block, row < rows, rows, HEADS * DIM)
        else:
            at = values + (row[:, None] * HEADS + head) * DIM + channel[None, :]
            tl.store(at, merged, (row < rows)[:, None] & (channel < DIM)[None, :])


def mla_output(attended: Attended, expand: Tensor, fp8: bool) -> Activation:
    rows, pieces, heads, rank = attended.out.shape
    dim = expand.shape[1]
    if fp8 and dim % BLOCK.value:
        raise ConfigError(f"with FP8 weights the kernels need a v_head_dim that is a multiple of 128, not {dim}")
    result = empty_activation(rows, heads * dim, expand.dtype, expand.device, fp8)
    piece_tile = triton.next_power_of_2(pieces)
    row_tile, blocks = max(1, 32 // piece_tile), triton.cdiv(dim, BLOCK.value)
    tiles, most = triton.cdiv(rows, row_tile), max(1, SMS // (blocks * heads))
    stages = 2 if tiles > most and attended.out.dtype != torch.float32 else 1  # The weights take 128 KiB.
    strides = *attended.out.stride()[:3], *attended.lse.stride()
    sizes = pieces, heads, rank, dim, padded(rank), piece_tile, row_tile
    grid = blocks, heads, min(tiles, most)
    launch(_output, grid, *attended, expand, *result, rows, *strides, *sizes, num_warps=8, num_stages=stages)
    return result
