"""Sparse MLA at the published widths (512 + 64), in Gluon, which has no interpreter.

Each entry is gathered once for both products. With so few heads `mma.sync` beats `wgmma`: it needs half the
registers, so four programs share a multiprocessor, and prefill runs at the bandwidth of L2.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from braid.ops.triton.launch import prefetch, release, wait
from braid.ops.triton.operands import LINES, SCALES, TILE, interleave, share, share_halves, widen
from braid.ops.triton.paged import LOG2E, NO_SCORE, softmax_end, softmax_step

RANK = gl.constexpr(512)
ROPE = gl.constexpr(64)
KEYS = gl.constexpr(64)

QUERIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 2], [1, 0]))
MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, MMA, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, MMA, 2))


@gluon.jit
def _chosen(chosen: gl.tensor, first: gl.tensor, TOP_K: gl.constexpr) -> gl.tensor:
    key = first + gl.arange(0, KEYS, gl.SliceLayout(1, LINES))
    return gl.load(chosen + key, key < TOP_K, cache_modifier=".cg")


@gluon.jit
def _gather(cache: gl.tuple, tiles: gl.tuple, stage: gl.tensor, at: gl.tensor, count: gl.tensor) -> None:
    """Start copying the first `count` of cache rows `at` into one stage of `tiles`. The rest become zeros."""
    if count > 0:
        live = gl.arange(0, KEYS, gl.SliceLayout(1, LINES)) < count
        for i in gl.static_range(2):
            tile = tiles[i].index(stage)
            word = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LINES))[None, :]
            source = cache[i] + at[:, None].to(gl.int64) * tile.shape[1] + word
            async_copy.async_copy_global_to_shared(tile, source, live[:, None])
        if len(cache) == 3:
            async_copy.async_copy_global_to_shared(tiles[2].index(stage), cache[2] + at, live)
    async_copy.commit_group()


@gluon.jit
def _hint(
    cache: gl.tuple, size: gl.tensor, chosen: gl.tensor, count: gl.tensor, first: gl.tensor, TOP_K: gl.constexpr
) -> None:
    """Send a tile of keys to L2 ahead of `wait`.

    Most layers reuse an earlier layer's selection. Where it is still being written, only the hint is wasted.
    """
    WORDS: gl.constexpr = RANK // 2 if len(cache) == 3 else RANK
    n = gl.arange(0, 2 * KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    key, latent = first + n // 2, n % 2 == 0
    at = gl.load(chosen + key, key < TOP_K, other=-1, cache_modifier=".cg").to(gl.int64)
    plausible = (key < gl.load(count, cache_modifier=".cg")) & (at >= 0) & (at < size)
    address = gl.where(latent, (cache[0] + at * WORDS).to(gl.int64), (cache[1] + at * ROPE).to(gl.int64))
    prefetch(address, gl.where(plausible, gl.where(latent, 2 * WORDS, 2 * ROPE), 0))


@gluon.jit(do_not_specialize=["size"])
def attend(
    q: gl.tensor,
    latents: gl.tensor,
    scales: gl.tensor,
    ropes: gl.tensor,
    chosen: gl.tensor,
    counts: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scale: gl.tensor,
    size: gl.tensor,
    TOP_K: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD_TILE: gl.constexpr,
    STAGES: gl.constexpr,
    HINT: gl.constexpr,
) -> None:
    """One tile of heads over every n-th tile of one row's keys. The cache has `size` rows."""
    FP8: gl.constexpr = scales is not None
    WORDS: gl.constexpr = RANK // 2 if FP8 else RANK
    dtype: gl.constexpr = q.dtype.element_ty
    row, first_head = gl.program_id(0) // (HEADS // HEAD_TILE), gl.program_id(0) % (HEADS // HEAD_TILE) * HEAD_TILE
    start, step = gl.program_id(1) * KEYS, gl.num_programs(1) * KEYS
    head = first_head + gl.arange(0, HEAD_TILE, gl.SliceLayout(1, QUERIES))[:, None]
    channel = gl.arange(0, RANK, gl.SliceLayout(0, QUERIES))[None, :]
    q += (row.to(gl.int64) * HEADS + head) * (RANK + ROPE)
    chosen += row * TOP_K
    cache: gl.tuple = (latents.to(gl.pointer_type(gl.int16)) if FP8 else latents, ropes)
    tiles: gl.tuple = (
        gl.allocate_shared_memory(cache[0].dtype.element_ty, [STAGES, KEYS, WORDS], TILE),
        gl.allocate_shared_memory(dtype, [STAGES, KEYS, ROPE], TILE),
    )
    if FP8:
        cache += (scales,)
        tiles += (gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], SCALES),)
    if HINT:
        for i in gl.static_range(STAGES):
            _hint(cache, size, chosen, counts + row, start + i * step, TOP_K)
    wait()
    release()  # Any sooner, and the next kernels' programs crowd ours onto few multiprocessors.

    count = gl.load(counts + row, cache_modifier=".cg")
    at = _chosen(chosen, start, TOP_K)
    query = gl.load(q + channel)
    turned = gl.load(q + RANK + gl.arange(0, ROPE, gl.SliceLayout(0, QUERIES))[None, :])
    for i in gl.static_range(STAGES):
        following = _chosen(chosen, start + (i + 1) * step, TOP_K)
        _gather(cache, tiles, i, at, count - start - i * step)
        at = following
    q_rope = share(turned)
    if FP8:
        q_low, q_high = share_halves(query)
    else:
        q_latent = share(query)

    zero = gl.zeros([KEYS, HEAD_TILE], gl.float32, MMA)
    top, mass = gl.full([HEAD_TILE], NO_SCORE, gl.float32, gl.SliceLayout(0, MMA)), zero
    even = gl.zeros([WORDS, HEAD_TILE], gl.float32, MMA)
    odd = even
    stage = 0
    for first in range(start, count, step):
        async_copy.wait_group(STAGES - 1)
        latent = tiles[0].index(stage)
        scores = mma_v2(tiles[1].index(stage).load(LEFT), q_rope.load(RIGHT), zero)
        key_scales = tiles[2].index(stage).load(gl.SliceLayout(1, MMA))[:, None] if FP8 else None
        if FP8:
            a, b = widen(latent.load(LEFT), False)
            scores += (mma_v2(a, q_low.load(RIGHT), zero) + mma_v2(b, q_high.load(RIGHT), zero)) * key_scales
        else:
            scores += mma_v2(latent.load(LEFT), q_latent.load(RIGHT), zero)
        live = first + gl.arange(0, KEYS, gl.SliceLayout(1, MMA))[:, None] < count
        scores = gl.where(live, scores * (scale * LOG2E), -float("inf"))
        weights, decay, top, mass = softmax_step(scores, key_scales, top, mass, 0)
        weights = gl.convert_layout(weights.to(gl.float16 if FP8 else dtype), RIGHT)
        values = latent.permute((1, 0)).load(LEFT)
        if FP8:
            a, b = widen(values, True)
            even, odd = mma_v2(a, weights, even * decay[None, :]), mma_v2(b, weights, odd * decay[None, :])
        else:
            even = mma_v2(values, weights, even * decay[None, :])
        gl.thread_barrier()
        _gather(cache, tiles, stage, at, count - first - STAGES * step)
        at = _chosen(chosen, first + (STAGES + 1) * step, TOP_K)
        stage = (stage + 1) % STAGES

    factor, sums = softmax_end(top, mass, 0)
    place = (row.to(gl.int64) * gl.num_programs(1) + gl.program_id(1)) * HEADS
    gl.store(lse + place + first_head + gl.arange(0, HEAD_TILE, gl.SliceLayout(0, MMA)), sums)
    total = (even * factor[None, :]).to(dtype)
    total = interleave(total, (odd * factor[None, :]).to(dtype)) if FP8 else total.permute(1, 0)
    gl.store(out + (place + head) * RANK + channel, gl.convert_layout(total, QUERIES))
