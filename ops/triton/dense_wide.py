"""Dense MLA at the published widths (512 + 64), in Gluon, which has no interpreter.

64 queries' sums fill the registers of two warpgroups. They halve a page's keys for the scores, and its channels for
the sums. Shared memory holds two pages beside the queries.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from braid.config import PAGE_TOKENS
from braid.ops.triton.launch import release, wait
from braid.ops.triton.paged import LOG2E, NO_SCORE, piece_range, softmax_end, softmax_step

RANK = gl.constexpr(512)
ROPE = gl.constexpr(64)
PAGE = gl.constexpr(PAGE_TOKENS)
QUERIES = gl.constexpr(64)

TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))


@gluon.jit
def _vectors(first: gl.tensor, stride: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    line, channel = gl.arange(0, PAGE, gl.SliceLayout(1, LINES)), gl.arange(0, WIDTH, gl.SliceLayout(0, LINES))
    return first + line[:, None] * stride + channel[None, :]


@gluon.jit
def _fetch(cache: gl.tuple, tiles: gl.tuple, page: gl.tensor, count: gl.tensor) -> gl.tuple:
    """Start bringing a page's first `count` keys into `tiles`, with zeros after them. FP8 goes to registers first."""
    line, at = gl.arange(0, PAGE, gl.SliceLayout(1, LINES))[:, None], page.to(gl.int64) * PAGE
    async_copy.async_copy_global_to_shared(tiles[1], _vectors(cache[1] + at * ROPE, ROPE, ROPE), line < count)
    latents = _vectors(cache[0] + at * RANK, RANK, RANK)
    held: gl.tuple = ()
    if len(cache) == 3:
        key = gl.arange(0, PAGE, gl.SliceLayout(0, SCORES))
        held += (gl.load(latents, line < count, 0.0), gl.load(cache[2] + at + key, key < count, 0.0))
    else:
        async_copy.async_copy_global_to_shared(tiles[0], latents, line < count)
    async_copy.commit_group()
    return held


@gluon.jit
def _widen(held: gl.tuple, tile: gl.shared_memory_descriptor) -> gl.tensor:
    """Put FP8 codes into `tile`, which holds them exactly. Returns the keys' scales."""
    if len(held) == 2:
        tile.store(held[0].to(gl.float32).to(tile.dtype))  # The direct cast is slow.
        return held[1]
    else:
        return gl.full([PAGE], 1.0, gl.float32, gl.SliceLayout(0, SCORES))


@gluon.jit(do_not_specialize=["group", "pages"])
def attend(
    q: gl.tensor,
    latents: gl.tensor,
    scales: gl.tensor,
    ropes: gl.tensor,
    page_table: gl.tensor,
    slots: gl.tensor,
    visible: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scale: gl.tensor,
    group: gl.tensor,
    pages: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    """QUERIES of one group's `group * HEADS` queries, over one piece of its keys."""
    dtype: gl.constexpr = q.dtype.element_ty
    tiles, piece, pieces = gl.cdiv(group * HEADS, QUERIES), gl.program_id(1), gl.num_programs(1)
    number, skipped = gl.program_id(0) // tiles, gl.program_id(0) % tiles * QUERIES
    first_query, queries = number.to(gl.int64) * group * HEADS + skipped, group * HEADS - skipped
    cache: gl.tuple = (latents, ropes) if scales is None else (latents, ropes, scales)
    q_tiles = (
        gl.allocate_shared_memory(dtype, [QUERIES, RANK], TILE),
        gl.allocate_shared_memory(dtype, [QUERIES, ROPE], TILE),
    )
    latent_tiles = gl.allocate_shared_memory(dtype, [2, PAGE, RANK], TILE)
    rope_tiles = gl.allocate_shared_memory(dtype, [2, PAGE, ROPE], TILE)
    weight_tile = gl.allocate_shared_memory(dtype, [QUERIES, PAGE], TILE)
    wait()
    release()

    page_table += gl.load(slots + number) * pages
    query, line = gl.arange(0, QUERIES, gl.SliceLayout(1, SCORES)), gl.arange(0, QUERIES, gl.SliceLayout(1, LINES))
    seen = gl.load(visible + (first_query + query) // HEADS, query < queries, 0)
    q += first_query * (RANK + ROPE)
    async_copy.async_copy_global_to_shared(q_tiles[0], _vectors(q, RANK + ROPE, RANK), (line < queries)[:, None])
    async_copy.async_copy_global_to_shared(q_tiles[1], _vectors(q + RANK, RANK + ROPE, ROPE), (line < queries)[:, None])
    start, end = piece_range(gl.max(seen, 0), piece, pieces, PAGE)
    page = gl.load(page_table + start // PAGE, start < end, 0)
    following = gl.load(page_table + start // PAGE + 1, start + PAGE < end, 0)
    held = _fetch(cache, (latent_tiles.index(0), rope_tiles.index(0)), page, end - start)
    key_scales = _widen(held, latent_tiles.index(0))

    zero = gl.zeros([QUERIES, PAGE], gl.float32, SCORES)
    top, mass = gl.full([QUERIES], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES)), zero
    total, stage = gl.zeros([QUERIES, RANK], gl.float32, SUMS), 0
    for first in range(start, end, PAGE):
        page, following = following, gl.load(page_table + first // PAGE + 2, first + 2 * PAGE < end, 0)
        async_copy.wait_group(0)
        fence_async_shared()
        gl.thread_barrier()
        latent, spare = latent_tiles.index(stage), latent_tiles.index(1 - stage)
        scores = warpgroup_mma(q_tiles[0], latent.permute((1, 0)), zero, use_acc=False, is_async=True)
        rope = rope_tiles.index(stage).permute((1, 0))
        turned = warpgroup_mma(q_tiles[1], rope, zero, use_acc=False, is_async=True)
        held = _fetch(cache, (spare, rope_tiles.index(1 - stage)), page, end - first - PAGE)
        scores, turned = warpgroup_mma_wait(0, [scores, turned])
        scores = scores * key_scales[None, :] + turned
        key = first + gl.arange(0, PAGE, gl.SliceLayout(0, SCORES))
        scores = gl.where(key[None, :] < seen[:, None], scores * (scale * LOG2E), -float("inf"))
        weights, decay, top, mass = softmax_step(scores, None if scales is None else key_scales[None, :], top, mass, 1)
        weight_tile.store(weights.to(dtype))
        total *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]
        fence_async_shared()
        gl.thread_barrier()
        sums = warpgroup_mma(weight_tile, latent, total, is_async=True)
        key_scales = _widen(held, spare)
        total, stage = warpgroup_mma_wait(0, [sums]), 1 - stage
    async_copy.wait_group(0)
    gl.thread_barrier()

    factor, sums = softmax_end(top, mass, 1)
    gl.store(lse + _place(first_query + query, HEADS), sums, query < queries)
    total *= gl.convert_layout(factor, gl.SliceLayout(1, SUMS))[:, None]
    at = _place(first_query + line, HEADS)[:, None] * RANK + gl.arange(0, RANK, gl.SliceLayout(0, LINES))[None, :]
    gl.store(out + at, gl.convert_layout(total.to(dtype), LINES), (line < queries)[:, None])


@gluon.jit
def _place(query: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    return (query // HEADS * gl.num_programs(1) + gl.program_id(1)) * HEADS + query % HEADS
