"""One launch moves rows of any number of tensors, which it finds through a table of addresses."""

import triton
import triton.language as tl
from torch import Tensor

from braid.ops.packing import Packing

BLOCK = tl.constexpr(2048)


@triton.jit(do_not_specialize=["table", "rows", "packed", "pieces", "share_stride", "width"])
def _move_rows(
    table: tl.tensor, rows: tl.tensor, packed: tl.tensor, pieces: int, share_stride: int, width: int,
    UNPACK: tl.constexpr,
) -> None:  # fmt: skip
    number, entry = (tl.program_id(0) // pieces).to(tl.int64), table + tl.program_id(0) % pieces * 5
    row = tl.load(entry).to(tl.pointer_type(tl.int32)) + tl.load(rows + number) * tl.load(entry + 1)
    words, place = tl.load(entry + 2), packed + tl.load(entry + 3) * share_stride + number * width + tl.load(entry + 4)
    for start in range(0, words, BLOCK):
        word = start + tl.arange(0, BLOCK)
        if UNPACK:
            tl.store(row + word, tl.load(place + word, word < words), word < words)
        else:
            tl.store(place + word, tl.load(row + word, word < words), word < words)


def move_rows(packing: Packing, rows: Tensor, packed: Tensor, unpack: bool) -> None:
    """It runs between steps, outside the chain of dependent launches."""
    pieces = len(packing.pieces)
    _move_rows[(len(rows) * pieces,)](packing.table, rows, packed, pieces, *packed.stride()[:2], unpack)
