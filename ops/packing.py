"""Rows of many tensors, laid end to end so that they travel as one, and cut into equal shares."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

RANGE_WORDS = 8192  # The most that one program of the kernel copies.


class ColumnRange(NamedTuple):
    columns: Tensor  # [rows, at most RANGE_WORDS], a view of one of the tensors
    share: int
    offset: int  # Within the share.


class Packing(NamedTuple):
    ranges: list[ColumnRange]
    table: Tensor  # [ranges, 5], int64: each one's address, row stride, words, share and offset


def packing(tensors: Sequence[Tensor], width: int, only: int | None = None) -> Packing:
    """Shares of `width` words. tensors: [rows, any], int32. With `only`, that share alone, as share 0."""
    ranges = []
    at = 0
    for rest in tensors:
        while rest.shape[1]:
            share, offset = divmod(at, width)
            columns, rest = rest.tensor_split([min(RANGE_WORDS, width - offset)], 1)
            at += columns.shape[1]
            if only in (None, share):
                ranges.append(ColumnRange(columns, share - (only or 0), offset))
    table = [(x.data_ptr(), x.stride(0), x.shape[1], share, offset) for x, share, offset in ranges]
    return Packing(ranges, torch.tensor(table, dtype=torch.int64, device=tensors[0].device))


def move_rows(packing: Packing, rows: Tensor, packed: Tensor, unpack: bool) -> None:
    """Copy those rows of the tensors into `packed` [shares, len(rows), width], or back."""
    for columns, share, offset in packing.ranges:
        place = packed[share, :, offset : offset + columns.shape[1]]
        if unpack:
            columns[rows] = place
        else:
            place.copy_(columns[rows])
