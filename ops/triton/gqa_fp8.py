"""Grouped-query attention over an FP8 cache, in Gluon. Keys lie along the products' left side, to be widened once."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from braid.config import PAGE_TOKENS
from braid.ops.triton.launch import release, wait
from braid.ops.triton.operands import LINES, SCALES, TILE, interleave, share, share_halves, widen
from braid.ops.triton.paged import LOG2E, NO_SCORE, softmax_end, softmax_step

PAGE = gl.constexpr(PAGE_TOKENS)


@gluon.jit
def _fetch(
    cache: gl.tuple, tiles: gl.tuple, stage: gl.tensor, page: gl.tensor, count: gl.tensor, KV_HEADS: gl.constexpr
) -> None:
    """Start copying a page's first `count` keys, values and scales into one stage of `tiles`. The rest become zeros."""
    if count > 0:
        WORDS: gl.constexpr = tiles[0].shape[2]
        first = page.to(gl.int64) * (PAGE * KV_HEADS)
        line = gl.arange(0, PAGE, gl.SliceLayout(1, LINES))[:, None]
        word = line * (KV_HEADS * WORDS) + gl.arange(0, WORDS, gl.SliceLayout(0, LINES))[None, :]
        key = gl.arange(0, PAGE, gl.BlockedLayout([1], [32], [4], [0]))
        for i in gl.static_range(2):
            vectors, scales = cache[i] + first * WORDS + word, cache[2 + i] + first + key * KV_HEADS
            async_copy.async_copy_global_to_shared(tiles[i].index(stage), vectors, line < count)
            async_copy.async_copy_global_to_shared(tiles[2 + i].index(stage), scales, key < count)
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["group", "pages"])
def attend(
    q: gl.tensor,
    keys: gl.tensor,
    key_scales: gl.tensor,
    values: gl.tensor,
    value_scales: gl.tensor,
    page_table: gl.tensor,
    slots: gl.tensor,
    visible: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scale: gl.tensor,
    group: gl.tensor,
    pages: gl.tensor,
    KV_HEADS: gl.constexpr,
    SHARING: gl.constexpr,
    DIM: gl.constexpr,
    QUERIES: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """QUERIES of the `group * SHARING` queries that one group has for one KV head, over every n-th of its pages."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1] if QUERIES <= 16 else [2, 2], [16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    WORDS: gl.constexpr = DIM // 2
    tiles_a_group, kv_head = gl.cdiv(group * SHARING, QUERIES), gl.program_id(0) % KV_HEADS
    tile, piece, pieces = gl.program_id(0) // KV_HEADS, gl.program_id(1), gl.num_programs(1)
    number, first_query = tile // tiles_a_group, tile % tiles_a_group * QUERIES
    # Each query is both a line of q and `out`, and a column of the scores.
    line = first_query + gl.arange(0, QUERIES, gl.SliceLayout(1, LINES))[:, None]
    column = first_query + gl.arange(0, QUERIES, gl.SliceLayout(0, MMA))
    line_row, column_row = (number * group + line // SHARING).to(gl.int64), number * group + column // SHARING
    channel = (kv_head * SHARING + line % SHARING) * DIM + gl.arange(0, DIM, gl.SliceLayout(0, LINES))[None, :]
    keys, values = keys.to(gl.pointer_type(gl.int16)), values.to(gl.pointer_type(gl.int16))
    cache = keys + kv_head * WORDS, values + kv_head * WORDS, key_scales + kv_head, value_scales + kv_head
    tiles = (
        gl.allocate_shared_memory(gl.int16, [STAGES, PAGE, WORDS], TILE),
        gl.allocate_shared_memory(gl.int16, [STAGES, PAGE, WORDS], TILE),
        gl.allocate_shared_memory(gl.float32, [STAGES, PAGE], SCALES),
        gl.allocate_shared_memory(gl.float32, [STAGES, PAGE], SCALES),
    )
    wait()
    release()

    page_table += gl.load(slots + number) * pages
    seen = gl.load(visible + column_row, column < group * SHARING, other=0)
    queries = gl.load(q + line_row * (KV_HEADS * SHARING * DIM) + channel, line < group * SHARING, other=0.0)
    ahead: gl.tuple = ()
    for i in gl.static_range(STAGES):
        ahead += (gl.load(page_table + piece + i * pieces, piece + i * pieces < pages),)
    count = gl.max(seen, 0)
    for i in gl.static_range(STAGES):
        _fetch(cache, tiles, i, ahead[i], count - (piece + i * pieces) * PAGE, KV_HEADS)
    q_low, q_high = share_halves(queries)

    zero = gl.zeros([PAGE, QUERIES], gl.float32, MMA)
    top, mass = gl.full([QUERIES], NO_SCORE, gl.float32, gl.SliceLayout(0, MMA)), zero
    even = gl.zeros([WORDS, QUERIES], gl.float32, MMA)
    odd = even
    stage = 0
    for index in range(piece, gl.cdiv(count, PAGE), pieces):
        following = index + STAGES * pieces
        page = gl.load(page_table + following, following < pages)
        async_copy.wait_group(STAGES - 1)
        a, b = widen(tiles[0].index(stage).load(LEFT), False)
        k_scales = tiles[2].index(stage).load(gl.SliceLayout(1, MMA))[:, None]
        v_scales = tiles[3].index(stage).load(gl.SliceLayout(1, MMA))[:, None]
        scores = mma_v2(b, q_high.load(RIGHT), mma_v2(a, q_low.load(RIGHT), zero)) * (k_scales * (scale * LOG2E))
        key = index * PAGE + gl.arange(0, PAGE, gl.SliceLayout(1, MMA))[:, None]
        scores = gl.where(key < seen[None, :], scores, -float("inf"))
        weights, decay, top, mass = softmax_step(scores, v_scales, top, mass, 0)
        weights = share(weights.to(gl.float16).permute(1, 0)).load(RIGHT)
        a, b = widen(tiles[1].index(stage).permute((1, 0)).load(LEFT), True)
        even, odd = mma_v2(a, weights, even * decay[None, :]), mma_v2(b, weights, odd * decay[None, :])
        gl.thread_barrier()
        _fetch(cache, tiles, stage, page, count - following * PAGE, KV_HEADS)
        stage = (stage + 1) % STAGES

    factor, sums = softmax_end(top, mass, 0)
    place = ((column_row.to(gl.int64) * pieces + piece) * KV_HEADS + kv_head) * SHARING + column % SHARING
    gl.store(lse + place, sums, column < group * SHARING)
    total = interleave((even * factor[None, :]).to(queries.dtype), (odd * factor[None, :]).to(queries.dtype))
    target = out + (line_row * pieces + piece) * (KV_HEADS * SHARING * DIM) + channel
    gl.store(target, gl.convert_layout(total, LINES), line < group * SHARING)
