"""MLA over pages. A group's rows and all their heads read each key once.

Keys lie along the wide side of both products and queries along the narrow one, so few queries need no padding.
"""

import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.mla import LatentCache
from braid.ops.tensors import Attended, Batch
from braid.ops.triton import dense_wide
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
)

PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit(do_not_specialize=["group", "pages"])
def _attend(
    q: tl.tensor,
    latents: tl.tensor,
    scales: tl.tensor,
    ropes: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    QUERIES: tl.constexpr,
    RANK_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
) -> None:
    """QUERIES of one group's `group * HEADS` queries, over one piece of its keys."""
    tiles, tile = tl.cdiv(group * HEADS, QUERIES), tl.program_id(0)
    piece, pieces = tl.program_id(1), tl.num_programs(1)
    query, channel, turned = (
        tile % tiles * QUERIES + tl.arange(0, QUERIES),
        tl.arange(0, RANK_TILE),
        tl.arange(0, ROPE_TILE),
    )
    row, head, live = tile // tiles * group + query // HEADS, query % HEADS, query < group * HEADS
    q += (row.to(tl.int64) * HEADS + head)[None, :] * (RANK + ROPE)
    wait()
    release()
    page_table += tl.load(slots + tile // tiles) * pages
    seen = tl.load(visible + row, live, other=0)
    q_latent = tl.load(q + channel[:, None], live[None, :] & (channel < RANK)[:, None], other=0.0)
    q_rope = tl.load(q + RANK + turned[:, None], live[None, :] & (turned < ROPE)[:, None], other=0.0)
    if scales is not None:
        q_latent = q_latent.to(tl.float16)  # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    start, end = piece_range(tl.max(seen), piece, pieces, PAGE)
    top = tl.full((QUERIES,), NO_SCORE, tl.float32)
    mass = tl.zeros((PAGE, QUERIES), tl.float32)
    total = tl.zeros((RANK_TILE, QUERIES), tl.float32)
    page = tl.load(page_table + start // PAGE, start < end)
    for first in range(start, end, PAGE):
        key, at = first + tl.arange(0, PAGE)[:, None], page.to(tl.int64) * PAGE + tl.arange(0, PAGE)[:, None]
        page = tl.load(page_table + first // PAGE + 1, first + PAGE < end)
        latent = tl.load(latents + at * RANK + channel[None, :], (key < end) & (channel < RANK)[None, :], other=0.0)
        rope = tl.load(ropes + at * ROPE + turned[None, :], (key < end) & (turned < ROPE)[None, :], other=0.0)
        latent = latent.to(q_latent.dtype)
        scores = tl.dot(latent, q_latent)
        key_scales = None if scales is None else tl.load(scales + at, key < end, other=0.0)
        if scales is not None:
            scores *= key_scales
        scores = tl.where(key < seen[None, :], tl.dot(rope, q_rope, scores) * (scale * LOG2E), -float("inf"))
        weights, decay, top, mass = softmax_step(scores, key_scales, top, mass, 0)
        total = tl.dot(tl.trans(latent), weights.to(latent.dtype), total * decay[None, :])
    factor, sums = softmax_end(top, mass, 0)
    place = (row.to(tl.int64) * pieces + piece) * HEADS + head
    tl.store(lse + place, sums, live)
    held = live[None, :] & (channel < RANK)[:, None]
    tl.store(out + place[None, :] * RANK + channel[:, None], total * factor[None, :], held)


def dense_mla(q: Tensor, cache: LatentCache, batch: Batch, scale: float) -> Attended:
    rows, heads, width = q.shape
    rank, pages = cache.latent.values.shape[1], batch.page_table.shape[1]
    wide = (rank, width - rank) == (dense_wide.RANK, dense_wide.ROPE) and not INTERPRETED
    tile = dense_wide.QUERIES.value if wide else 16
    programs = rows // batch.group * triton.cdiv(batch.group * heads, tile)
    pieces = count_pieces(programs, SMS, min(64, triton.cdiv(pages, 2)))
    attended = empty_attended(q, pieces, rank)
    tensors = q, *cache.latent, cache.rope.values, batch.page_table, batch.slots, batch.visible, *attended
    if wide:
        launch(dense_wide.attend, (programs, pieces), *tensors, scale, batch.group, pages, heads, num_warps=8)
    else:
        sizes = batch.group, pages, heads, rank, width - rank, tile, padded(rank), padded(width - rank)
        launch(_attend, (programs, pieces), *tensors, scale, *sizes, num_warps=4, num_stages=2)
    return attended
