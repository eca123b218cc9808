"""The indexer, which picks the keys of sparse attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.comm.dcp import select_across
from braid.comm.group import Group
from braid.model.context import BuildContext, Segment
from braid.model.loader import Matrix
from braid.model.spec import IndexerSpec
from braid.ops.indexer import IndexQuery
from braid.ops.paged import Store
from braid.ops.tensors import FP8, Batch, Selection, Terms, Weight

MIN_SHARED_GROUPS = 4  # With fewer, the exchange would cost more than the scoring that it saves (an estimate).


class IndexInputs(NamedTuple):
    """The indexer's projections, before their norm and RoPE."""

    queries: Terms
    keys: Terms
    head_weights: Terms

    def rows(self, rows: slice) -> "IndexInputs":
        return IndexInputs(*(x[rows] for x in self))


class Indexer:
    """Its weights are replicated, and its scoring is shared out. Its projections are fused with the attention's."""

    def __init__(self, context: BuildContext, name: str, spec: IndexerSpec) -> None:
        self.context, self.spec, load = context, spec, context.load
        self.key_norm = load.norm(f"{name}.k_norm", spec.dim, eps=1e-6, bias=True)
        self.head_weights = Weight(load.dense(Matrix.whole(f"{name}.weights_proj", spec.heads, context.spec.hidden)))

    def allocate(self, rows: int) -> Store:
        load = self.context.load
        dtype = load.dtype if load.dtype == torch.float32 else FP8
        self.cache = Store.allocate((rows, self.spec.dim), dtype, load.device)
        return self.cache

    def query(self, inputs: IndexInputs, cache: Store, batch: Batch) -> IndexQuery:
        """Write the rows' keys to `cache`, and return their queries."""
        return self.context.ops.index_query(*inputs, self.key_norm, cache, batch, self.spec.interleaved)

    def select(self, query: IndexQuery, segment: Segment) -> Selection:
        """Pick the keys that each of the segment's rows attends to."""
        ops, tp, dcp = self.context.ops, self.context.tp, self.context.dcp
        keys, batch = self.cache, segment.batch
        if segment.keys:  # Every rank has every key, as if there were no DCP.
            keys = segment.keys.index
            batch = segment.keys.index_batch
            dcp = Group()
        share = RowShare(batch, tp.rank // dcp.size, tp.size // dcp.size)
        arguments = IndexQuery(*(x[share.rows] for x in query)), keys, share.batch, self.spec.top_k
        if dcp.size == 1:
            selection = ops.index_select(*arguments, share.overlap)
            return selection if share.whole else Selection(*map(share.join, tp.all_gather_many(*selection)))
        if share.whole:
            return select_across(dcp, ops, *arguments)
        return ops.index_merge(tp.all_gather(ops.index_candidates(*arguments)).unflatten(0, (-1, dcp.size)), batch)


class RowShare:
    """The rows that one of the `holders` of the same keys scores: requests in decode, and tokens in prefill.

    Shares are equal, so that messages are. Those that would pass the end of the batch stop at it and overlap.
    """

    def __init__(self, batch: Batch, holder: int, holders: int) -> None:
        groups = len(batch.slots)
        each = -(-groups // holders) if groups >= MIN_SHARED_GROUPS else groups
        first = min(holder * each, groups - each)
        self.whole = each == groups
        self.overlap = (holder * each - first) % each * batch.group  # Its first rows, which an earlier share has too.
        self._total = groups * batch.group
        self.rows = slice(first * batch.group, (first + each) * batch.group)
        self.batch = batch.groups(first, first + each)

    def join(self, shares: Tensor) -> Tensor:
        """From [holders, rows of a share, ...] to a view of [all rows, ...]. Each share has put its `overlap` last."""
        return shares.flatten(0, 1)[: self._total]
