"""The kernels on either side of a prefill's large exchanges, which are push.cu's or NCCL's."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import load_total
from braid.ops.tensors import Selection

ROWS = tl.constexpr(8)  # For one program of `scatter_rows`.
VECTORS = tl.constexpr(256)  # For one program of `copy_strided`.
VECTOR_BYTES = 16


@triton.jit(
    do_not_specialize=[
        "vectors", "inner_rows", "width", "source_rank", "source_outer", "source_inner", "source_part", "target_rank",
        "target_outer", "target_inner",
    ]
)  # fmt: skip
def _copy_strided(
    source: tl.tensor,
    target: tl.tensor,
    vectors: tl.tensor,
    inner_rows: tl.tensor,
    width: tl.tensor,
    source_rank: tl.tensor,
    source_outer: tl.tensor,
    source_inner: tl.tensor,
    source_part: tl.tensor,
    target_rank: tl.tensor,
    target_outer: tl.tensor,
    target_inner: tl.tensor,
    VECTOR: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Some of one rank's `vectors`, of VECTOR elements each. `width` and the strides count vectors too.

    Reads nothing before it waits.
    """
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    element = tl.arange(0, VECTOR)[None, :]
    rank = tl.program_id(1).to(tl.int64)
    row = vector // width
    outer = (row // inner_rows).to(tl.int64)
    inner = (row % inner_rows).to(tl.int64)
    column = vector % width
    source += (rank * source_rank + outer * source_outer + inner * source_inner + column) * VECTOR + element
    target += (rank * target_rank + outer * target_outer + inner * target_inner + column) * VECTOR + element
    live = vector < vectors
    wait()
    release()
    if PARTS == 1:
        tl.store(target, tl.load(source, live), live)
    else:
        tl.store(target, load_total(source, source_part.to(tl.int64) * VECTOR, live, PARTS), live)


def copy_strided(source: Tensor, target: Tensor) -> None:
    if source.dim() == target.dim():
        source = source.unsqueeze(3)
    ranks, outer, inner, parts, width = source.shape
    assert target.shape == (ranks, outer, inner, width) and source.dtype == target.dtype
    assert width <= 1 or source.stride(-1) == target.stride(-1) == 1
    strides = _row_strides(source) + _row_strides(target)
    vector = math.gcd(VECTOR_BYTES // source.itemsize, width, *strides)
    vectors = outer * inner * width // vector
    if vectors:
        sizes = vectors, inner, width // vector, *(stride // vector for stride in strides)
        launch(_copy_strided, (triton.cdiv(vectors, VECTORS.value), ranks), source, target, *sizes, vector, parts)


def _row_strides(x: Tensor) -> list[int]:
    """Of all dimensions but the last. One of size 1 gets 0, since its own is arbitrary and would narrow the vectors."""
    return [x.stride(dim) if x.shape[dim] > 1 else 0 for dim in range(x.dim() - 1)]


@triton.jit(do_not_specialize=["count"])
def _scatter_rows(sources: tl.tuple, targets: tl.tuple, rows: tl.tensor, count: tl.tensor, WORDS: tl.constexpr) -> None:
    """Reads nothing before it waits."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    wait()
    release()
    place = tl.load(rows + row, row < count, other=-1).to(tl.int64)
    for i in tl.static_range(len(sources)):
        word = tl.arange(0, triton.next_power_of_2(WORDS[i]))[None, :]
        live = (place >= 0) & (word < WORDS[i])
        tl.store(targets[i] + place * WORDS[i] + word, tl.load(sources[i] + row * WORDS[i] + word, live), live)


def scatter_rows(sources: Sequence[Tensor], targets: Sequence[Tensor], rows: Tensor) -> None:
    source_words = tuple(map(_words, sources))
    target_words = tuple(map(_words, targets))
    widths = tuple(words.shape[1] for words in source_words)
    launch(_scatter_rows, (triton.cdiv(len(rows), ROWS.value),), source_words, target_words, rows, len(rows), widths)


def _words(x: Tensor) -> Tensor:
    return x.view(len(x), -1).view(torch.int32)


@triton.jit(do_not_specialize=["piece_keys"])
def _cut_selection(
    keys: tl.tensor,
    counts: tl.tensor,
    cut_keys: tl.tensor,
    cut_counts: tl.tensor,
    piece_keys: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """One row's keys in one piece. Reads nothing before it waits."""
    row, piece = tl.program_id(0), tl.program_id(1)
    cut_row = (piece * tl.num_programs(0) + row).to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(TOP_K))
    wait()
    release()
    selected = column < tl.load(counts + row)
    key = tl.load(keys + row * TOP_K + column, selected, other=-1) - piece * piece_keys
    inside = ((key >= 0) & (key < piece_keys)).to(tl.int32)
    tl.store(cut_keys + cut_row * TOP_K + tl.cumsum(inside) - 1, key, inside > 0)
    tl.store(cut_counts + cut_row, tl.sum(inside))


def cut_selection(selection: Selection, piece_keys: int, pieces: int) -> list[Selection]:
    rows, top_k = selection.cache_rows.shape
    keys = selection.cache_rows.new_empty(pieces, rows, top_k)
    counts = selection.counts.new_empty(pieces, rows)
    launch(_cut_selection, (rows, pieces), *selection, keys, counts, piece_keys, top_k)
    return list(map(Selection, keys, counts))
