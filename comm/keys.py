"""Prefill under DCP in which the keys travel and the queries stay put. ops/gather.py describes the layout.

The first piece of a layer's cached keys does not depend on the pass, so it travels a layer ahead, on a stream of its
own. An indexer's keys are small and are not cut into pieces. They travel with the first.

Cached here means written by an earlier step. A prefix cache hit need not be: another chunk may fill it in this step.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from braid.comm.group import Group
from braid.comm.workspace import Region, Workspace, aligned
from braid.config import PAGE_TOKENS
from braid.ops.gather import PageCopy, find_chunks
from braid.ops.paged import Store
from braid.ops.table import Ops
from braid.ops.tensors import AttentionState, Batch, Selection


class LayerKeys(NamedTuple):
    """What one attention layer keeps for each position."""

    cache: Sequence[Store]
    indexer: Store | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors(*self.cache, *([self.indexer] if self.indexer else []))

    def empty(self, rows: int) -> "LayerKeys":
        """Room for so many positions."""

        def like(store: Store) -> Store:
            values = store.values.new_empty(rows, *store.values.shape[1:])
            return Store(values, None if store.scales is None else store.scales.new_empty(values.shape[:-1]))

        return LayerKeys(list(map(like, self.cache)), like(self.indexer) if self.indexer else None)


class KeyWorkspace:
    """Room for one piece of any layer's keys, and for the indexer's keys of all pieces."""

    def __init__(self, dcp: Group, like: LayerKeys, piece_keys: int, pieces: int, ops: Ops) -> None:
        """`like` is a layer with an indexer, if any has one."""
        sizes = [piece_keys * x[0].nbytes for x in _tensors(*like.cache)]
        if like.indexer:
            sizes += [pieces * piece_keys * x[0].nbytes for x in _tensors(like.indexer)]
        self.workspace = Workspace(dcp, sum(map(aligned, sizes)), like.cache[0].values.device, ops)
        region = Region(self.workspace.memory)

        def take(store: Store, keys: int) -> Store:
            values = region.take((keys, *store.values.shape[1:]), store.values.dtype)
            if store.scales is None:
                return Store(values, None)
            return Store(values, region.take((keys, *store.scales.shape[1:]), store.scales.dtype))

        self.piece_keys = piece_keys
        self.piece = [take(store, piece_keys) for store in like.cache]
        self.index = take(like.indexer, pieces * piece_keys) if like.indexer else None
        self.stream = torch.cuda.Stream() if self.workspace.memory.is_cuda else None


class KeyGather:
    """The keys of one pass's chunks, layer after layer. They must fit in `pieces`; those past the last cost little."""

    def __init__(
        self,
        ops: Ops,
        buffers: KeyWorkspace,
        batch: Batch,
        layers: Sequence[LayerKeys],
        pieces: int,
        split: bool = False,
    ) -> None:
        """A pass that is `split` by token locates its own rows."""
        self._ops = ops
        self._buffers = buffers
        self._batch = batch
        self._pieces = pieces
        self._block_tokens = PAGE_TOKENS * batch.shards
        self._chunks = find_chunks(batch, self._block_tokens)
        self._coming = deque(layers)
        self._prefetched = False
        self._selection: Selection | None = None
        self._by_piece: list[Selection] = []  # The same, cut.
        # Dense attention and the indexer read their batch before they wait for earlier kernels, so it is made early.
        self._piece_batches = [] if layers[0].indexer else list(map(self._piece_batch, range(pieces)))
        self._index_batch = self.locate() if layers[0].indexer and not split else None

    @property
    def index(self) -> Store:
        assert self._buffers.index is not None
        return self._buffers.index

    @property
    def index_batch(self) -> Batch:
        """All rows, as they see `index`."""
        assert self._index_batch is not None
        return self._index_batch

    def prefetch(self) -> None:
        """Begin on the next attention layer's cached keys. Call it when the links are about to be idle."""
        if self._prefetched or not self._coming:
            return
        self._prefetched = True
        stream = self._buffers.stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream) if stream else nullcontext():
            self._gather(self._coming[0], piece=0, cached=True, fresh=False)

    def next_layer(self) -> None:
        """Once a layer has cached this pass's keys, bring its first piece and its indexer's keys to hand."""
        self.prefetch()
        self._prefetched = False
        if self._buffers.stream:
            torch.cuda.current_stream().wait_stream(self._buffers.stream)
        self._layer = self._coming.popleft()
        self._gather(self._layer, piece=0, cached=False, fresh=True)

    def locate(self, rows: Callable[[Batch], Batch] = lambda batch: batch) -> Batch:
        """Some of the pass's rows, as they see the keys of all pieces."""
        groups = torch.arange(len(self._batch.slots), dtype=torch.int32, device=self._batch.slots.device)
        batch = rows(replace(self._batch, slots=groups))
        first_pages = self._chunks.first_blocks[batch.slots] * batch.shards
        pages = self._pieces * self._buffers.piece_keys // PAGE_TOKENS
        return self._view(batch, first_pages, batch.positions + 1, pages)

    def attend_sparse(
        self,
        selection: Selection,
        attend: Callable[[Sequence[Store], Selection, AttentionState | None], AttentionState],
    ) -> AttentionState:
        """`selection` counts keys through all pieces. `attend` merges a piece into the result so far."""
        if selection is not self._selection:  # Several layers share one selection.
            self._selection = selection
            self._by_piece = [selection]
            if self._pieces > 1:
                self._by_piece = self._ops.cut_selection(selection, self._buffers.piece_keys, self._pieces)
        attended = None
        for piece in self._each_piece():
            attended = attend(self._buffers.piece, self._by_piece[piece], attended)
        assert attended is not None
        return attended

    def attend_dense(self, attend: Callable[[Sequence[Store], Batch], AttentionState]) -> AttentionState:
        """Attention over every visible key, a piece at a time. Each piece's result is one split of the last merge."""
        if self._pieces == 1:
            return attend(self._buffers.piece, self._piece_batches[0])
        for piece in self._each_piece():
            attended = attend(self._buffers.piece, self._piece_batches[piece])
            if piece == 0:
                outs, lses = (x.new_empty(self._pieces, *x[:, :1].shape) for x in attended)
            self._ops.merge(attended, target=AttentionState(outs[piece], lses[piece]))
            del attended  # The next piece's can take its memory.
        return self._ops.merge(AttentionState(outs.squeeze(2).transpose(0, 1), lses.squeeze(2).transpose(0, 1)))

    def _each_piece(self) -> Iterator[int]:
        yield 0
        for piece in range(1, self._pieces):
            self._gather(self._layer, piece, cached=True, fresh=True)
            yield piece

    def _gather(self, layer: LayerKeys, piece: int, *, cached: bool, fresh: bool) -> None:
        buffers = self._buffers
        first_block = piece * buffers.piece_keys // self._block_tokens
        pairs = zip(_tensors(*layer.cache), _tensors(*buffers.piece), strict=True)
        copies = [PageCopy(cache, target, first_block) for cache, target in pairs]
        if layer.indexer and piece == 0:
            pairs = zip(_tensors(layer.indexer), _tensors(self.index), strict=True)
            copies += [PageCopy(cache, target, 0) for cache, target in pairs]
        buffers.workspace.gather_pages(copies, self._chunks, self._batch.page_table, cached=cached, fresh=fresh)

    def _piece_batch(self, piece: int) -> Batch:
        """All rows, as they see one piece. A request's keys in earlier pieces are left out."""
        batch = self._batch
        pages = self._buffers.piece_keys // PAGE_TOKENS
        first_pages = self._chunks.first_blocks * batch.shards - piece * pages
        passed = (-first_pages).clamp(min=0).repeat_interleave(batch.group) * PAGE_TOKENS
        first_pages = first_pages.clamp(0, pages)
        capacity = (pages - first_pages).repeat_interleave(batch.group) * PAGE_TOKENS
        visible = (batch.positions + 1 - passed).clamp(min=0).minimum(capacity)
        return self._view(batch, first_pages, visible, pages)

    def _view(self, batch: Batch, first_pages: Tensor, visible: Tensor, pages: int) -> Batch:
        """A batch whose groups each see consecutive pages, among so many. It writes nothing."""
        width = min(pages, batch.page_table.shape[1] * batch.shards)
        steps = torch.arange(max(width, len(first_pages)), dtype=torch.int32, device=first_pages.device)
        page_table = (first_pages[:, None] + steps[:width]).clamp(max=pages - 1)
        slots = steps[: len(first_pages)]
        return replace(batch, slots=slots, visible=visible, page_table=page_table, shard=0, shards=1)


def _tensors(*stores: Store) -> list[Tensor]:
    return [tensor for store in stores for tensor in store if tensor is not None]
