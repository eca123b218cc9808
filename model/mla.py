"""Multi-head latent attention, absorbed, over all keys or over those that an indexer picks."""

from functools import reduce

import torch
from torch import Tensor

from braid.comm.dcp import attend_across
from braid.comm.group import Partial
from braid.model.context import BuildContext, CachePlan, ForwardContext, Segment
from braid.model.indexer import Indexer, IndexInputs
from braid.model.loader import Matrix
from braid.model.spec import MLASpec
from braid.model.storage import Storage, paged
from braid.ops.mla import LatentCache
from braid.ops.paged import Store
from braid.ops.tensors import Activation, Attended, Terms


def _head_projections(context: BuildContext, name: str, spec: MLASpec) -> tuple[Tensor, Tensor]:
    """For this rank's heads: [heads, kv_rank, nope_dim] for keys, and [heads, v_dim, kv_rank] for values."""
    load, heads, per_head = context.load, spec.heads // context.tp.size, spec.nope_dim + spec.v_dim
    stored = context.by_rows(name, spec.heads * per_head, spec.kv_rank)
    absorb = torch.empty(heads, spec.kv_rank, spec.nope_dim, dtype=load.dtype, device=load.device)
    expand = absorb.new_empty(heads, spec.v_dim, spec.kv_rank)
    for head in range(heads):
        first_key = stored.rows.start + head * per_head
        first_value = first_key + spec.nope_dim
        load.dense_into(absorb[head].T, stored._replace(rows=slice(first_key, first_value)))
        load.dense_into(expand[head], stored._replace(rows=slice(first_value, first_key + per_head)))
    return absorb, expand


class MLA:
    def __init__(self, context: BuildContext, name: str, spec: MLASpec) -> None:
        self.context, self.spec = context, spec
        load, hidden, eps = context.load, context.spec.hidden, context.spec.eps
        down = [
            Matrix.whole(f"{name}.q_a_proj", spec.q_rank, hidden),
            Matrix.whole(f"{name}.kv_a_proj_with_mqa", spec.kv_rank + spec.rope_dim, hidden),
        ]
        up = [context.by_rows(f"{name}.q_b_proj", spec.heads * (spec.nope_dim + spec.rope_dim), spec.q_rank)]
        self.indexer = None
        index = spec.indexer
        if index and (not index.optional or f"{name}.indexer.wk.weight" in load.checkpoint):
            self.indexer = Indexer(context, f"{name}.indexer", index)
            # The latent goes last because its rows end inside an FP8 block.
            down.insert(1, Matrix.whole(f"{name}.indexer.wk", index.dim, hidden))
            up.append(Matrix.whole(f"{name}.indexer.wq_b", index.heads * index.dim, spec.q_rank))
        self.down, self.up = load.fused(*down), load.fused(*up)
        self.q_norm = load.norm(f"{name}.q_a_layernorm", spec.q_rank, eps)
        self.kv_norm = load.norm(f"{name}.kv_a_layernorm", spec.kv_rank, eps)
        self.absorb, self.expand = _head_projections(context, f"{name}.kv_b_proj", spec)
        self.out = load.fused(context.by_columns(f"{name}.o_proj", hidden, spec.heads * spec.v_dim))
        self.fp8 = self.down.quantized

    def allocate(self, plan: CachePlan) -> list[Store]:
        load = self.context.load
        self.cache = LatentCache(
            Store.allocate((plan.rows, self.spec.kv_rank), plan.dtype, load.device),
            Store.allocate((plan.rows, self.spec.rope_dim), load.dtype, load.device),
        )
        return [*self.cache, self.indexer.allocate(plan.rows)] if self.indexer else list(self.cache)

    def storage(self) -> list[Storage]:
        """Every head shares the latents, so each DCP group has all of them."""
        stores = [*self.cache, self.indexer.cache] if self.indexer else list(self.cache)
        return paged(stores, holders=self.context.tp.size // self.context.dcp.size)

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        ops, spec = self.context.ops, self.spec
        query_width = len(self.absorb) * (spec.nope_dim + spec.rope_dim)
        q, index_k, kv = ops.linear(x, self.down).tensor_split([spec.q_rank, -spec.kv_rank - spec.rope_dim], -1)
        q_latent = ops.mla_latents(q, kv, self.q_norm, self.kv_norm, self.cache, forward.batch, self.up.quantized)
        q, index_q = ops.linear(q_latent, self.up).tensor_split([query_width], -1)
        index = None
        if self.indexer and not forward.keep_selection:
            index = IndexInputs(index_q, index_k, ops.linear(x, self.indexer.head_weights))
        heads = reduce(ops.join_rows, [self._attend(segment, q, index) for segment in forward.segments])
        return Partial(ops.linear(heads, self.out))

    def _attend(self, segment: Segment, q: Terms, index: IndexInputs | None) -> Activation:
        """The heads' outputs for one segment. `q` and `index` hold every row of the pass."""
        ops, scale, batch = self.context.ops, self.spec.scale, segment.batch
        query = ops.mla_query(q[segment.rows], self.absorb, batch)
        if self.indexer and index:
            segment.selection = self.indexer(index.rows(segment.rows), batch)

        def attend(heads: Tensor) -> Attended:
            if segment.selection is None:
                return ops.dense_mla(heads, self.cache, batch, scale)
            return ops.sparse_mla(heads, self.cache, segment.selection, scale)

        attended = attend_across(self.context.dcp, ops, query, attend)
        return ops.mla_output(attended, self.expand, self.out.quantized)
