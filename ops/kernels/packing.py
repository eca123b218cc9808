"""One launch moves rows of any number of tensors, which it finds through a table of addresses."""

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.packing import Packing

BLOCK = tl.constexpr(2048)


@triton.jit(do_not_specialize=["table", "rows", "packed", "ranges", "share_stride", "width"])
def _move_rows(
    table: tl.tensor, rows: tl.tensor, packed: tl.tensor, ranges: int, share_stride: int, width: int,
    UNPACK: tl.constexpr,
) -> None:  # fmt: skip
    """One `ColumnRange` of one row."""
    number = (tl.program_id(0) // ranges).to(tl.int64)
    entry = table + tl.program_id(0) % ranges * 5
    columns = tl.load(entry).to(tl.pointer_type(tl.int32))
    row = columns + tl.load(rows + number) * tl.load(entry + 1)
    words = tl.load(entry + 2)
    place = packed + tl.load(entry + 3) * share_stride + number * width + tl.load(entry + 4)
    for start in range(0, words, BLOCK):
        word = start + tl.arange(0, BLOCK)
        if UNPACK:
            tl.store(row + word, tl.load(place + word, word < words), word < words)
        else:
            tl.store(place + word, tl.load(row + word, word < words), word < words)


def move_rows(packing: Packing, rows: Tensor, packed: Tensor, unpack: bool) -> None:
    """It runs between steps, outside the chain of dependent launches."""
    ranges = len(packing.ranges)
    _move_rows[(len(rows) * ranges,)](packing.table, rows, packed, ranges, *packed.stride()[:2], unpack)
