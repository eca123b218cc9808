"""The indexer's scores. Keys are on the tensor cores' M side, and the heads of four rows on the N side."""

import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.indexer import IndexQuery
from braid.ops.kernels.launch import SMS, launch, prefetch, release, wait
from braid.ops.kernels.tiles import dot_fp8
from braid.ops.paged import Store
from braid.ops.tensors import Batch

PAGE = tl.constexpr(PAGE_TOKENS)
# A row tile is the rows of one group that share each read of a key: one or two quads, of four rows each.
MAX_ROW_TILES = 256  # In one launch.
SETUP = tl.constexpr(4)  # Starting on a row tile takes about as long as this many pages.


def tile_rows(group: int, heads: int) -> int:
    """As many rows as leave registers for several programs on a multiprocessor."""
    return 8 if group > 4 and heads <= 32 else 4


def score_width(batch: Batch) -> int:
    """The length of a row of scores: the most keys that a row can see, in whole tiles."""
    return int(triton.cdiv(batch.page_table.shape[1] * batch.page_keys, PAGE_TOKENS)) * PAGE_TOKENS


def score_keys(query: IndexQuery, cache: Store, batch: Batch, skip: int, out: Tensor) -> None:
    """Fill out [rows, score_width], int32, with `sortable` scores, at least as far as each row sees.

    Rows that see at most `skip` keys may stay unwritten.
    The kernel reads `batch` before it waits, so it must have been written before the layer's `mla_latents`.
    """
    _, heads, dim = query.heads.shape
    rows = tile_rows(batch.group, heads)
    programs = 2 if heads > 32 else 3 if rows == 8 else 4  # On a multiprocessor: one sums while another multiplies.
    group_tiles = triton.cdiv(batch.group, rows)
    row_tiles = len(batch.slots) * group_tiles
    pages = batch.page_table.shape[1]
    assert row_tiles <= MAX_ROW_TILES
    launch(
        _score_keys,
        (min(programs * SMS, row_tiles * pages),),
        *query,
        *cache,
        batch.page_table,
        batch.slots,
        batch.visible,
        out,
        row_tiles,
        batch.group,
        pages,
        skip,
        HEADS=heads,
        DIM=dim,
        QUADS=rows // 4,
        ROW_TILES=MAX_ROW_TILES,
        GROUP_TILES=group_tiles,
        PAGE_KEYS=batch.page_keys,
        maxnreg=min(255, 512 // programs // 8 * 8),
    )


@triton.jit
def sortable(score: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float32 does. The two zeros are equal."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(2**31) - bits, bits)


@triton.jit
def _load_quad(
    heads: tl.tensor, weights: tl.tensor, first: tl.tensor, end: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The queries [dim, columns] and weights [columns] of four rows.

    A thread holds two of every eight columns of a GEMM. They are dealt so that it holds all the heads of one row.
    """
    column = tl.arange(0, 4 * max(4, triton.next_power_of_2(HEADS)))
    channel = tl.arange(0, max(32, triton.next_power_of_2(DIM)))[:, None]
    row, head = first + column // 2 % 4, column // 8 * 2 + column % 2
    at, live = row * HEADS + head, (row < end) & (head < HEADS)
    return tl.load(heads + at * DIM + channel, live & (channel < DIM), 0.0), tl.load(weights + at, live, 0.0)


@triton.jit(
    do_not_specialize=["row_tiles", "group", "pages", "skip"], do_not_specialize_on_alignment=["slots", "visible"]
)
def _score_keys(
    heads: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    page_table: tl.tensor,
    slots: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    row_tiles: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    skip: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUADS: tl.constexpr,
    ROW_TILES: tl.constexpr,
    GROUP_TILES: tl.constexpr,
    PAGE_KEYS: tl.constexpr,
) -> None:
    """Lay all row tiles' pages end to end, and take an equal share of them.

    A group has GROUP_TILES row tiles. Where a page has fewer than PAGE keys, several count as one here.
    Before it waits, it reads the batch, and sends its first keys to L2.
    """
    release()
    ROWS: tl.constexpr = 4 * QUADS
    JOINED: tl.constexpr = PAGE // PAGE_KEYS
    SPACING: tl.constexpr = 128 // (QUADS * JOINED)
    width = tl.cdiv(pages, JOINED) * PAGE
    tile_index = tl.arange(0, ROW_TILES)
    member = tile_index % GROUP_TILES * ROWS + tl.arange(0, ROWS)[:, None]
    seen = tl.max(
        tl.load(visible + tile_index // GROUP_TILES * group + member, (tile_index < row_tiles) & (member < group), 0), 0
    )
    slot = tl.load(slots + tile_index // GROUP_TILES, tile_index < row_tiles, 0)
    ends = tl.cumsum(tl.where(seen > skip, SETUP + tl.cdiv(seen, PAGE), 0))
    total = tl.max(ends)
    share = tl.cdiv(total, tl.num_programs(0))
    done = tl.program_id(0) * share
    stop = tl.minimum(done + share, total)
    key = tl.arange(0, PAGE)
    channel = tl.arange(0, max(32, triton.next_power_of_2(DIM)))
    while done < stop:
        row_tile = tl.sum((ends <= done).to(tl.int32))
        begin = tl.max(tl.where(ends <= done, ends, 0)) + SETUP
        end = tl.min(tl.where(ends > done, tl.minimum(ends, stop), stop))
        done = tl.maximum(done, begin)
        table = page_table + tl.max(tl.where(tile_index == row_tile, slot, 0)) * pages
        if PAGE_KEYS % 4 == 0:
            lane = tl.arange(0, 128)  # One thread prefetches each page of the first QUADS tiles.
            listed = (done - begin) * JOINED + lane // SPACING
            ahead = (lane % SPACING == 0) & (listed < tl.minimum((end - begin) * JOINED, pages))
            page = tl.load(table + listed, ahead, 0).to(tl.int64)
            prefetch(keys + page * (PAGE_KEYS * DIM), tl.where(ahead, PAGE_KEYS * DIM, 0))
            prefetch(key_scales + page * PAGE_KEYS, tl.where(ahead, PAGE_KEYS * 4, 0))
        wait()

        first = row_tile // GROUP_TILES * group + row_tile % GROUP_TILES * ROWS
        last = (row_tile // GROUP_TILES + 1) * group
        quads, targets = (), ()
        for quad in tl.static_range(QUADS):
            quads += (_load_quad(heads, weights, first + 4 * quad, last, HEADS, DIM),)  # type: ignore[assignment]
            targets += (out + ((first + 4 * quad + tl.arange(0, 4)) * width + key[:, None]),)  # type: ignore[assignment]
        for number in tl.range(done - begin, end - begin, num_stages=5):
            if PAGE_KEYS == PAGE:
                start = tl.load(table + number).to(tl.int64) * PAGE
                tile = tl.load(keys + start * DIM + (key[:, None] * DIM + channel), channel < DIM, 0.0)
                scale = tl.load(key_scales + start + key)
            else:
                entry = (number * PAGE + key) // PAGE_KEYS
                at = tl.load(table + entry, entry < pages, 0).to(tl.int64) * PAGE_KEYS + key % PAGE_KEYS
                tile = tl.load(keys + at[:, None] * DIM + channel, channel < DIM, 0.0)
                scale = tl.load(key_scales + at)
            for quad in tl.static_range(QUADS):
                query, weight = quads[quad]  # type: ignore[var-annotated]
                terms = tl.maximum(dot_fp8(tile, query), 0.0) * weight
                score = tl.sum(tl.sum(terms.reshape(PAGE, terms.shape[1] // 8, 4, 2), 1), 2) * scale[:, None]
                row = first + 4 * quad + tl.arange(0, 4)
                tl.store(targets[quad] + number * PAGE, sortable(score), row < last)
        done = end
    wait()
