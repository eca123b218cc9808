"""The indexer, which picks the keys of sparse attention."""

from typing import NamedTuple, Self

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


def allocate_index_keys(context: BuildContext, keys: int, dim: int) -> Store:
    """They are FP8 whatever the KV cache is, unless the model runs in float32."""
    load = context.load
    return Store.allocate((keys, dim), torch.float32 if load.dtype == torch.float32 else FP8, load.device)


class Indexer:
    """Its weights are replicated, and its scoring is shared out. Its projections are fused with the attention's."""

    def __init__(self, context: BuildContext, name: str, spec: IndexerSpec) -> None:
        self.context, self.spec = context, spec
        load = context.load
        self.key_norm = load.norm(f"{name}.k_norm", spec.dim, eps=1e-6, bias=True)
        self.head_weights = Weight(load.dense(Matrix.whole(f"{name}.weights_proj", spec.heads, context.spec.hidden)))

    def allocate(self, tokens: int) -> Store:
        self.cache = allocate_index_keys(self.context, tokens, self.spec.dim)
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
        share = RowShare.of(batch, tp, dcp)
        query = IndexQuery(*(x[share.rows] for x in query))
        top_k = self.spec.top_k
        if dcp.size == 1:
            selection = ops.index_select(query, keys, share.batch, top_k, share.overlap)
            return selection if share.whole else Selection(*map(share.join, tp.all_gather_many(*selection)))
        if share.whole:
            return select_across(dcp, ops, query, keys, share.batch, top_k)
        candidates = tp.all_gather(ops.index_candidates(query, keys, share.batch, top_k))
        return ops.index_merge(candidates.unflatten(0, (-1, dcp.size)), batch)


class RowShare:
    """The rows that one of the `holders` of the same keys scores: requests in decode, and tokens in prefill.

    Shares are equal, so that messages are. Those that would pass the end of the batch stop at it and overlap.
    """

    def __init__(self, batch: Batch, holder: int, holders: int) -> None:
        groups = len(batch.slots)
        each = -(-groups // holders) if groups >= MIN_SHARED_GROUPS else groups
        first = min(holder * each, groups - each)
        self.whole = each == groups  # Nothing is shared out: every holder scores every row.
        self.overlap = (holder * each - first) % each * batch.group  # Its first rows, which an earlier share has too.
        self._total = groups * batch.group
        self.rows = slice(first * batch.group, (first + each) * batch.group)
        self.batch = batch.groups(first, first + each)

    @classmethod
    def of(cls, batch: Batch, tp: Group, dcp: Group) -> Self:
        """This rank's share. Every DCP group holds all of the keys."""
        return cls(batch, holder=tp.rank // dcp.size, holders=tp.size // dcp.size)

    def join(self, shares: Tensor) -> Tensor:
        """From [holders, rows of a share, ...] to a view of [all rows, ...]. Each share has put its `overlap` last."""
        return shares.flatten(0, 1)[: self._total]
