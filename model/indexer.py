"""The indexer, which picks the keys of sparse attention."""

import torch

from braid.model.context import Context, nbytes
from braid.model.loader import Matrix
from braid.model.spec import IndexerSpec
from braid.ops.paged import Store
from braid.ops.tensors import FP8, Activation, Batch, Selection, Terms, Weight


class Indexer:
    """Replicated on every rank. Its query and key projections ride in the attention's own."""

    def __init__(self, context: Context, name: str, spec: IndexerSpec) -> None:
        self.context, self.spec, load = context, spec, context.load
        self.key_norm = load.norm(f"{name}.k_norm", spec.dim, eps=1e-6, bias=True)
        self.head_weights = Weight(load.dense(Matrix.whole(f"{name}.weights_proj", spec.heads, context.spec.hidden)))

    def allocate(self, rows: int) -> int:
        load = self.context.load
        dtype = load.dtype if load.dtype == torch.float32 else FP8
        self.cache = Store.allocate((rows, self.spec.dim), dtype, load.device)
        return nbytes(self.cache)

    def __call__(self, x: Activation, q: Terms, k: Terms, batch: Batch) -> Selection:
        ops, dcp, top_k = self.context.ops, self.context.dcp, self.spec.top_k
        weights = ops.linear(x, self.head_weights)
        query = ops.index_query(q, k, weights, self.key_norm, self.cache, batch, self.spec.interleaved)
        if dcp.size == 1:
            return ops.index_select(query, self.cache, batch, top_k)
        return ops.index_merge(dcp.gather(ops.index_candidates(query, self.cache, batch, top_k)), batch)
