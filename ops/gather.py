"""What a prefill's large exchanges carry, and the bookkeeping of one that gathers its keys within a DCP group.

A block is one page on every rank. The blocks of a step's chunks are laid end to end, each with its keys in the order
of their positions, and that sequence is cut into pieces of equal size. One piece is at hand at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.link import Content
from braid.ops.tensors import Batch, Selection


class Chunks(NamedTuple):
    """Where the keys of a prefill's chunks stand among the gathered blocks."""

    # [groups, 4], int32, a row for each chunk and then zeros: its slot, how many of its blocks come before the first
    # that this step writes, how many it has in all, and the place of its first.
    table: Tensor
    first_blocks: Tensor  # [groups], the place of the first block of each group's request


class Transfer(NamedTuple):
    """source[r] goes to rank r, as its target[this rank]. Both are [ranks, outer, inner, width], of one dtype.

    The last dimension is contiguous, and the others have any strides.
    A source may also be [ranks, outer, inner, parts, width], in BF16 and whole 16-byte units. Its sums then travel.
    """

    source: Tensor
    target: Tensor
    local: bool = False  # It is a copy on this rank, whose first dimension is 1.
    content: Content = Content()

    @property
    def is_sum(self) -> bool:
        return self.source.dim() > self.target.dim()

    @property
    def link_bytes(self) -> int:
        """What this rank sends to its peers."""
        return (len(self.target) - 1) * self.target[0].numel() * self.target.itemsize


class PageCopy(NamedTuple):
    """One tensor of a layer's cache, and the tensor that receives some of the gathered blocks."""

    cache: Tensor  # [cache rows, ...]
    target: Tensor  # [whole blocks of keys, ...]
    first_block: int  # The place of the block that `target` begins with.


def find_chunks(batch: Batch, block_tokens: int) -> Chunks:
    """A chunk is a run of groups with one slot. Padding follows the last."""
    positions = batch.positions.view(-1, batch.group)
    slots = batch.slots
    live = positions[:, 0] >= 0
    edge = torch.ones_like(live[:1])
    changes = slots[1:] != slots[:-1]
    opens = live & torch.cat([edge, changes])
    closes = live & torch.cat([changes, edge])

    blocks = closes * (positions.amax(1) // block_tokens + 1)
    first_blocks = blocks.cumsum(0, dtype=torch.int32) - blocks
    cached_blocks = _first_written_blocks(batch, positions[:, 0] // block_tokens)
    fields = torch.stack([opens * slots, opens * cached_blocks, blocks, opens * first_blocks], 1)
    chunk_numbers = (opens.cumsum(0) - 1).clamp(min=0)
    return Chunks(torch.zeros_like(fields).index_add_(0, chunk_numbers, fields), first_blocks)


def _first_written_blocks(batch: Batch, blocks: Tensor) -> Tensor:
    """For each group, the first of its request's blocks that this step writes. `blocks` are those that groups begin in.

    It may come before the request's own chunk: a cache hit can be on a block that another chunk of the step fills.
    """
    pages = batch.page_table[batch.slots[:, None], blocks.clamp(min=0)]  # [a group's request, the group that writes]
    written = (pages == pages.diagonal()) & (blocks >= 0)
    return torch.where(written, blocks, batch.page_table.shape[1]).amin(1)


def copy_strided(source: Tensor, target: Tensor) -> None:
    """Copy between two tensors that are laid out as a `Transfer`'s. A source's parts are summed in float32."""
    target.copy_(source.sum(3, dtype=torch.float32) if source.dim() > target.dim() else source)


def scatter_rows(sources: Sequence[Tensor], targets: Sequence[Tensor], rows: Tensor) -> None:
    """Copy row i of each source to row `rows[i]` of its target, unless that is -1. All are contiguous."""
    live = rows >= 0
    for source, target in zip(sources, targets, strict=True):
        target[rows[live].long()] = source[live]


def cut_selection(selection: Selection, piece_keys: int, pieces: int) -> list[Selection]:
    """For each piece, the selected keys that lie in it, counted from its start."""
    keys = selection.cache_rows
    selected = torch.arange(keys.shape[1], device=keys.device) < selection.counts[:, None]
    cut = []
    for piece in range(pieces):
        inside = selected & (keys // piece_keys == piece)
        order = inside.int().argsort(dim=1, descending=True, stable=True)
        cut.append(Selection(keys.gather(1, order) % piece_keys, inside.sum(1, dtype=torch.int32)))
    return cut
