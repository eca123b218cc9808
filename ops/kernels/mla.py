"""The steps into and out of MLA's latent space. The attention is in `attend`, and decode's GEMMs in `mla_decode`."""

import triton
import triton.language as tl
from torch import Tensor

from braid.config import ConfigError
from braid.ops.kernels import mla_decode, mla_wide
from braid.ops.kernels.launch import SMS, launch, on_hopper, prefetch, release, wait
from braid.ops.kernels.mla_decode import fits_hopper_mla
from braid.ops.kernels.paged import padded, split_weights, write_vectors
from braid.ops.kernels.tiles import BLOCK, empty_activation, load_total, store_activation
from braid.ops.mla import LatentCache
from braid.ops.tensors import Activation, AttentionState, Batch, Norm, Terms

DEPTH = tl.constexpr(64)  # The step along a GEMM's inner dimension.
FEW_ROWS_QUERY_TILE = 16, 64  # Rows and channels.
FEW_ROWS_OUTPUT_TILE = 16, 4, 128  # Splits of rows, warps, and the step along the latent.
WIDE_HEADS = 32  # From here on, both GEMMs take tiles that suit large weights.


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
    """Three programs a row: the query latent, the cached latent and the cached RoPE key.

    Before it waits, it reads the norms' weights.
    It releases only after its wait: the indexer and attention count on that to read older tensors before theirs.
    """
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
    # Given registers to spend, the assembler issues the loads of all parts at once.
    options = {"num_warps": 8, "maxnreg": 96} if q_parts > 1 else {"num_warps": 4}
    launch(_latents, (rows, 3 if rope else 2), *inputs, *result, *scalars, *sizes, **options)
    return result


@triton.jit
def _prefetch_weights(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Send rows of 16-bit weights to L2 while the predecessor runs."""
    if WIDTH % 8 == 0:
        prefetch(rows, tl.where(live, 2 * WIDTH, 0))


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
    ROPE_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """CHANNELS of one head's absorbed query, or after the last of them its RoPE part.

    Before it waits, it reads its weights into L2.
    """
    first, head = tl.program_id(0) * CHANNELS, tl.program_id(1)
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    q += row * q_row + head * (NOPE + ROPE)
    out += (row[:, None].to(tl.int64) * HEADS + head) * (RANK + ROPE)
    live, channel = (row < rows)[:, None], first + tl.arange(0, CHANNELS)
    absorb += (head * RANK + channel[:, None]) * NOPE
    _prefetch_weights(absorb, (tl.program_id(2) == 0) & (channel < RANK)[:, None], NOPE)
    wait()
    release()
    if first < RANK:
        y = tl.zeros((ROWS, CHANNELS), tl.float32)
        for start in range(0, NOPE, DEPTH):
            inner = start + tl.arange(0, DEPTH)[None, :]
            weight = tl.load(absorb + inner, (channel < RANK)[:, None] & (inner < NOPE), other=0.0)
            x = load_total(q[:, None] + inner, q_part, live & (inner < NOPE), PARTS)
            y = tl.dot(x.to(weight.dtype), tl.trans(weight), y)
        tl.store(out + channel[None, :], y, live & (channel < RANK)[None, :])
    else:
        place = tl.arange(0, ROPE_TILE)[None, :]
        turned = _rotated(q + NOPE, q_part, rotation, row, row < rows, PARTS, ROPE, ROPE_TILE)
        tl.store(out + RANK + place, turned, live & (place < ROPE))


def _is_wide(heads: int) -> bool:
    """Their tiles need a Hopper's shared memory."""
    return heads >= WIDE_HEADS and on_hopper()


def mla_query(q: Terms, absorb: Tensor, batch: Batch) -> Tensor:
    rows, parts, width = q.shape
    heads, rank, nope = absorb.shape
    rope = width // heads - nope
    out = absorb.new_empty(rows, heads, rank + rope)
    arguments = q, absorb, batch.rotation, out, rows, *q.stride()[:2], parts, heads, nope
    if _is_wide(heads) and rank % 128 == nope % 64 == 0 and rope == 64:
        grid = rank // 128, heads, max(1, min(2 * SMS // (rank // 128 * heads), triton.cdiv(rows, 64)))
        launch(mla_wide.query, grid, *arguments, rank, rope, 64, 128, num_warps=4, num_stages=2)
    elif fits_hopper_mla(rank) and rope in (0, 64) and nope in (64, 128, 192, 256) and rows <= 64:
        row_tile, warps = (4, 4) if rows <= 16 else (16, 8)
        grid = rank // (16 * warps) + bool(rope), heads, triton.cdiv(rows, row_tile)
        launch(mla_decode.query, grid, *arguments, rope, row_tile, num_warps=warps)
    else:
        row_tile, channels = FEW_ROWS_QUERY_TILE if rows <= 16 else (64, 128)
        grid = triton.cdiv(rank, channels) + bool(rope), heads, triton.cdiv(rows, row_tile)
        launch(_query, grid, *arguments, rank, rope, padded(rope), row_tile, channels)
    return out


@triton.jit(do_not_specialize=["rows", "splits"], do_not_specialize_on_alignment=["lse_row", "lse_split", "lse_head"])
def _output(
    out: tl.tensor,
    lse: tl.tensor,
    expand: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    out_row: tl.tensor,
    out_split: tl.tensor,
    out_head: tl.tensor,
    lse_row: tl.tensor,
    lse_split: tl.tensor,
    lse_head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One block of one head's values for ROWS rows.

    Each split is a row of the GEMM. They are merged afterwards, which leaves the loop a plain one.
    Before it waits, it reads its weights into L2.
    """
    head, first = tl.program_id(0) // tl.cdiv(DIM, BLOCK), tl.program_id(0) % tl.cdiv(DIM, BLOCK) * BLOCK
    first_row, gemm_row = tl.program_id(1) * ROWS, tl.arange(0, ROWS * SPLIT_TILE)[:, None]
    row, split, channel = first_row + tl.arange(0, ROWS), tl.arange(0, SPLIT_TILE)[None, :], first + tl.arange(0, BLOCK)
    own_row, own_split = (first_row + gemm_row // SPLIT_TILE).to(tl.int64), (gemm_row % SPLIT_TILE).to(tl.int64)
    out += own_row * out_row + own_split * out_split + head.to(tl.int64) * out_head
    lse += row[:, None].to(tl.int64) * lse_row + split.to(tl.int64) * lse_split + head * lse_head
    expand += (head * DIM + channel[:, None]) * RANK
    _prefetch_weights(expand, (first_row == 0) & (channel < DIM)[:, None], RANK)
    wait()
    release()
    sums = tl.load(lse, (row < rows)[:, None] & (split < splits), other=-float("inf"))
    y = tl.zeros((ROWS * SPLIT_TILE, BLOCK), tl.float32)
    for start in range(0, RANK, STEP):
        inner = start + tl.arange(0, STEP)[None, :]
        weight = tl.load(expand + inner, (channel < DIM)[:, None] & (inner < RANK), other=0.0)
        x = tl.load(out + inner, (own_row < rows) & (own_split < splits) & (inner < RANK), other=0.0)
        y = tl.dot(x.to(weight.dtype), tl.trans(weight), y)
    shares = split_weights(sums)[0][:, :, None]
    merged = tl.sum(tl.where(shares > 0, tl.reshape(y, (ROWS, SPLIT_TILE, BLOCK)), 0.0) * shares, 1)
    if DIM % BLOCK.value == 0:
        store_activation(values, codes, scales, merged, row, tl.program_id(0), row < rows, rows, HEADS * DIM)
    else:
        at = values + (row[:, None] * HEADS + head) * DIM + channel[None, :]
        tl.store(at, merged, (row < rows)[:, None] & (channel < DIM)[None, :])


def mla_output(attended: AttentionState, expand: Tensor, fp8: bool) -> Activation:
    rows, splits, heads, rank = attended.out.shape
    dim = expand.shape[1]
    if fp8 and dim % BLOCK.value:
        raise ConfigError(f"with FP8 weights the kernels need a v_head_dim that is a multiple of 128, not {dim}")
    result = empty_activation(rows, heads * dim, expand.dtype, expand.device, fp8)
    split_tile, blocks = triton.next_power_of_2(splits), heads * triton.cdiv(dim, BLOCK.value)
    strides = *attended.out.stride()[:3], *attended.lse.stride()
    arguments = *attended, expand, *result, rows, splits, *strides, heads, dim, split_tile
    # The weights fill most of a multiprocessor's registers, so there is one wave, and the splits must fit beside them.
    row_tile = max(min(8, 32 // split_tile), triton.next_power_of_2(triton.cdiv(rows, max(1, SMS // blocks))))
    size = row_tile * split_tile * attended.out.element_size()
    if fits_hopper_mla(rank) and dim % BLOCK.value == 0 and row_tile <= 8 and size <= 128:
        registers = 192 if size <= 64 else None  # 192 leaves room for a program of `sparse_mla`.
        grid = blocks, triton.cdiv(rows, row_tile)
        launch(mla_decode.output, grid, *arguments, row_tile, num_warps=8, maxnreg=registers)
    else:
        if rows > 512 or _is_wide(heads):
            gemm_rows, warps, step = 128, 8, DEPTH.value
        elif rows * blocks <= SMS and not on_hopper():  # Hopper's deeper pipeline would not fit.
            gemm_rows, warps, step = FEW_ROWS_OUTPUT_TILE
        else:
            gemm_rows, warps, step = 64, 4, DEPTH.value
        row_tile = max(1, gemm_rows // split_tile)
        grid = blocks, triton.cdiv(rows, row_tile)
        # More stages fill over half of a multiprocessor, so that early programs cannot crowd onto the first free ones.
        stages = (5 if gemm_rows == 64 else 4) if rows <= 512 and blocks * grid[1] <= SMS else 3
        launch(_output, grid, *arguments, row_tile, rank, step, num_warps=warps, num_stages=stages)
    return result
