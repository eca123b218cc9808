"""Kernels for a prefill that gathers its keys. The gathering itself is in push.cu."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import launch, release, wait
from braid.ops.tensors import Selection

ROWS = tl.constexpr(8)  # For one program of `scatter_rows`.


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
