"""MLA over each row's selected keys, for any widths and either kind of cache.

Keys lie along the wide side of both products and heads along the narrow one, so 8 heads need no padding.
"""

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.mla import LatentCache
from braid.ops.tensors import Attended, Selection
from braid.ops.triton import sparse_wide
from braid.ops.triton.launch import INTERPRETED, SMS, launch, release, wait
from braid.ops.triton.paged import (
    LOG2E,
    NO_SCORE,
    empty_attended,
    padded,
    piece_range,
    softmax_end,
    softmax_step,
)
from braid.ops.triton.sparse_wide import KEYS


@triton.jit
def _attend(
    q: tl.tensor,
    latents: tl.tensor,
    scales: tl.tensor,
    ropes: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
) -> None:
    """One tile of heads over one piece of one row's keys."""
    row, piece, pieces = tl.program_id(0) // tl.cdiv(HEADS, HEAD_TILE), tl.program_id(1), tl.num_programs(1)
    head = tl.program_id(0) % tl.cdiv(HEADS, HEAD_TILE) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    channel, turned = tl.arange(0, RANK_TILE), tl.arange(0, ROPE_TILE)
    q += (row.to(tl.int64) * HEADS + head[None, :]) * (RANK + ROPE)
    wait()
    release()
    start, end = piece_range(tl.load(counts + row), piece, pieces, KEYS)
    q_latent = tl.load(q + channel[:, None], (head < HEADS)[None, :] & (channel < RANK)[:, None], other=0.0)
    q_rope = tl.load(q + RANK + turned[:, None], (head < HEADS)[None, :] & (turned < ROPE)[:, None], other=0.0)
    if scales is not None:
        q_latent = q_latent.to(tl.float16)  # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    top = tl.full((HEAD_TILE,), NO_SCORE, tl.float32)
    mass = tl.zeros((KEYS, HEAD_TILE), tl.float32)
    total = tl.zeros((RANK_TILE, HEAD_TILE), tl.float32)
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)[:, None]
        at = tl.load(chosen + row * TOP_K + key, key < end, other=0).to(tl.int64)
        latent = tl.load(latents + at * RANK + channel[None, :], (key < end) & (channel < RANK)[None, :], other=0.0)
        rope = tl.load(ropes + at * ROPE + turned[None, :], (key < end) & (turned < ROPE)[None, :], other=0.0)
        latent = latent.to(q_latent.dtype)
        scores = tl.dot(latent, q_latent)
        key_scales = None if scales is None else tl.load(scales + at, key < end, other=0.0)
        if scales is not None:
            scores *= key_scales
        scores = tl.where(key < end, tl.dot(rope, q_rope, scores) * (scale * LOG2E), -float("inf"))
        weights, decay, top, mass = softmax_step(scores, key_scales, top, mass, 0)
        total = tl.dot(tl.trans(latent), weights.to(latent.dtype), total * decay[None, :])
    factor, sums = softmax_end(top, mass, 0)
    place = (row.to(tl.int64) * pieces + piece) * HEADS + head
    tl.store(lse + place, sums, head < HEADS)
    held = (head < HEADS)[None, :] & (channel < RANK)[:, None]
    tl.store(out + place[None, :] * RANK + channel[:, None], total * factor[None, :], held)


def published(rank: int, rope: int = sparse_wide.ROPE.value) -> bool:
    """Whether the Gluon kernels can run: they are written for the widths of every published MLA model."""
    return not INTERPRETED and (rank, rope) == (sparse_wide.RANK.value, sparse_wide.ROPE.value)


def _plan(programs: int, tiles: int, fp8: bool) -> tuple[int, int]:
    """Pieces and stages. With enough programs one stage is best, since they hide each other's loads."""
    if programs * tiles <= SMS and tiles <= 32:
        return tiles, 1
    stages = 2 if fp8 and programs <= SMS else 1
    resident = 4 if fp8 and stages == 1 else 2
    most = max(1, min(16, resident * SMS // programs))
    return triton.cdiv(tiles, triton.cdiv(tiles, most)), stages


def sparse_mla(q: Tensor, cache: LatentCache, selection: Selection, scale: float) -> Attended:
    rows, heads, width = q.shape
    (size, rank), top_k = cache.latent.values.shape, selection.cache_rows.shape[1]
    head_tile = 16 if heads % 16 == 0 else 8
    programs = rows * triton.cdiv(heads, head_tile)
    fp8 = cache.latent.scales is not None
    pieces, stages = _plan(programs, triton.cdiv(top_k, KEYS.value), fp8)
    attended = empty_attended(q, pieces, rank)
    grid, arguments = (programs, pieces), (q, *cache.latent, cache.rope.values, *selection, *attended, scale)
    if published(rank, width - rank) and heads % head_tile == 0:
        registers = 168 if fp8 and stages == 1 and head_tile == 16 else None  # Lets a third program in.
        sizes = size, top_k, heads, head_tile, stages, programs <= SMS
        launch(sparse_wide.attend, grid, *arguments, *sizes, maxnreg=registers)
    else:
        widths = top_k, heads, rank, width - rank, head_tile, padded(rank), padded(width - rank)
        launch(_attend, grid, *arguments, *widths, num_warps=4, num_stages=2)
    return attended
