"""Multi-head latent attention, absorbed, over all keys or over those that an indexer picks."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from braid.comm.dcp import LatentWeights, mla_across
from braid.comm.group import Partial
from braid.comm.keys import LayerKeys
from braid.model.context import BuildContext, ForwardContext, OwnRows, Segment
from braid.model.indexer import Indexer, IndexInputs
from braid.model.loader import Matrix
from braid.model.prefill import is_sparse
from braid.model.spec import MLASpec
from braid.model.storage import Storage, paged
from braid.ops.indexer import IndexQuery
from braid.ops.mla import LatentCache
from braid.ops.paged import Store
from braid.ops.tensors import Activation, AttentionState, Batch, Selection, Terms


def head_projections(context: BuildContext, name: str, spec: MLASpec, heads: range) -> tuple[Tensor, Tensor]:
    """W_UK, which queries absorb, and W_UV, which expands outputs.

    They are [heads, kv_rank, nope_dim] and [heads, v_dim, kv_rank].
    """
    load = context.load
    per_head = spec.nope_dim + spec.v_dim
    stored = Matrix.whole(name, spec.heads * per_head, spec.kv_rank)
    absorb = load.empty(len(heads), spec.kv_rank, spec.nope_dim, dtype=load.dtype)
    expand = load.empty(len(heads), spec.v_dim, spec.kv_rank, dtype=load.dtype)
    for place, head in enumerate(heads):
        first_key = head * per_head
        first_value = first_key + spec.nope_dim
        load.dense_into(absorb[place].T, stored._replace(rows=slice(first_key, first_value)))
        load.dense_into(expand[place], stored._replace(rows=slice(first_value, first_key + per_head)))
    return absorb, expand


class MLA:
    def __init__(self, context: BuildContext, name: str, spec: MLASpec) -> None:
        self.context, self.spec = context, spec
        load, hidden, eps = context.load, context.spec.hidden, context.spec.eps
        down = [
            Matrix.whole(f"{name}.q_a_proj", spec.q_rank, hidden),
            Matrix.whole(f"{name}.kv_a_proj_with_mqa", spec.kv_rank + spec.rope_dim, hidden),
        ]
        up = [context.column_parallel(f"{name}.q_b_proj", spec.heads * (spec.nope_dim + spec.rope_dim), spec.q_rank)]
        self.indexer = None
        index = spec.indexer
        if index and (not index.optional or f"{name}.indexer.wk.weight" in load.checkpoint):
            self.indexer = Indexer(context, f"{name}.indexer", index)
            # The latent goes last because its rows end inside an FP8 block.
            down.insert(1, Matrix.whole(f"{name}.indexer.wk", index.dim, hidden))
            up.append(Matrix.whole(f"{name}.indexer.wq_b", index.heads * index.dim, spec.q_rank))
        self.down = load.fused(*down)
        self.up = load.fused(*up)
        self.q_norm = load.norm(f"{name}.q_a_layernorm", spec.q_rank, eps)
        self.kv_norm = load.norm(f"{name}.kv_a_layernorm", spec.kv_rank, eps)
        # A rank attends with its own heads, except in a pass that is split by token, where it takes them all.
        own_heads = spec.heads // context.tp.size
        own = range(context.tp.rank * own_heads, (context.tp.rank + 1) * own_heads)
        held = range(spec.heads) if is_sparse(context.spec) else own
        self.absorb_all, self.expand_all = head_projections(context, f"{name}.kv_b_proj", spec, held)
        self.absorb = self.absorb_all[own.start - held.start : own.stop - held.start]
        self.expand = self.expand_all[own.start - held.start : own.stop - held.start]
        self.query_width = own_heads * (spec.nope_dim + spec.rope_dim)
        self.out = load.fused(context.row_parallel(f"{name}.o_proj", hidden, spec.heads * spec.v_dim))
        self.fp8 = self.down.quantized

    def allocate(self, tokens: int, dtype: torch.dtype) -> list[Store]:
        load = self.context.load
        self.cache = LatentCache(
            Store.allocate((tokens, self.spec.kv_rank), dtype, load.device),
            Store.allocate((tokens, self.spec.rope_dim), load.dtype, load.device),
        )
        if self.indexer:
            self.indexer.allocate(tokens)
        return self._stores

    def storage(self) -> list[Storage]:
        """Every head shares the latents, so each DCP group has all of them."""
        return paged(self._stores, holders=self.context.tp.size // self.context.dcp.size)

    @property
    def _stores(self) -> list[Store]:
        return [*self.cache, self.indexer.cache] if self.indexer else list(self.cache)

    @property
    def keys(self) -> LayerKeys:
        return LayerKeys(self.cache, self.indexer.cache if self.indexer else None)

    def fill_cache(self, x: Activation, batch: Batch) -> None:
        self._project_latents(x, self.keys, batch)

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        ops = self.context.ops
        q, index_k, kv = self._down(x)
        q_latent = ops.mla_latents(q, kv, self.q_norm, self.kv_norm, self.cache, forward.batch, self.up.quantized)
        q, index_q = ops.linear(q_latent, self.up).tensor_split([self.query_width], -1)
        index = None
        if self.indexer and not forward.keep_selection:
            index = IndexInputs(index_q, index_k, ops.linear(x, self.indexer.head_weights))
        heads = reduce(ops.join_rows, [self._attend(segment, q, index) for segment in forward.segments])
        return Partial(ops.linear(heads, self.out))

    def attend_split(self, x: Activation, prompt: Segment, own: OwnRows) -> Partial:
        """For a pass that is split by token: x holds this rank's rows, and the result every row of the prompt."""
        ops, dtype = self.context.ops, x.values.dtype
        new_keys = self.keys.empty(own.split.own_rows)
        q_latent, index_query = self._project_latents(x, new_keys, own.staging)
        q_latent, all_keys = own.split.all_gather_latents(q_latent, new_keys.tensors)
        ops.scatter_rows(all_keys, self.keys.tensors, prompt.batch.write_at)
        q = own.split.to_owners(ops, ops.linear(q_latent, self.up.rows(0, self.query_width)), dtype)
        query = ops.mla_query(q, self.absorb_all, own.batch)
        if prompt.keys:
            prompt.keys.next_layer()
        if self.indexer and index_query:
            index_keys = prompt.keys.index if prompt.keys else self.indexer.cache
            prompt.selection = ops.index_select(index_query, index_keys, own.batch, self.indexer.spec.top_k)
        heads = ops.mla_output(self._attend_in_place(query, prompt), self.expand_all, self.out.quantized)
        return Partial(ops.linear(own.split.from_owners(heads), self.out))

    def _down(self, x: Activation) -> Sequence[Terms]:
        """The query's latent, the indexer's key (which may be empty) and the key's latent, before their norms."""
        spec = self.spec
        return self.context.ops.linear(x, self.down).tensor_split([spec.q_rank, -spec.kv_rank - spec.rope_dim], -1)

    def _project_latents(self, x: Activation, keys: LayerKeys, batch: Batch) -> tuple[Activation, IndexQuery | None]:
        """All that the replicated weights give: it writes `keys`, and returns the query's latent and the indexer's."""
        ops = self.context.ops
        q, index_k, kv = self._down(x)
        q_latent = ops.mla_latents(q, kv, self.q_norm, self.kv_norm, LatentCache(*keys.cache), batch, self.up.quantized)
        if self.indexer is None or keys.indexer is None:
            return q_latent, None
        index_q = ops.linear(q_latent, self.up.rows(self.query_width, len(self.up.values)))
        inputs = IndexInputs(index_q, index_k, ops.linear(x, self.indexer.head_weights))
        return q_latent, self.indexer.query(inputs, keys.indexer, batch)

    def _attend(self, segment: Segment, q: Terms, index: IndexInputs | None) -> Activation:
        """The heads' outputs for one segment. `q` and `index` hold every row of the pass."""
        ops, batch = self.context.ops, segment.batch
        queries_travel = self.context.dcp.size > 1 and not segment.keys
        query = None if queries_travel else ops.mla_query(q[segment.rows], self.absorb, batch)
        index_query = None
        if self.indexer and index:
            index_query = self.indexer.query(index.rows(segment.rows), self.indexer.cache, batch)
        if segment.keys:
            segment.keys.next_layer()
        if self.indexer and index_query:
            segment.selection = self.indexer.select(index_query, segment)
        if query is None:
            return self._attend_across(q[segment.rows], segment)
        return ops.mla_output(self._attend_in_place(query, segment), self.expand, self.out.quantized)

    def _attend_across(self, q: Terms, segment: Segment) -> Activation:
        """Send the queries to the DCP group's keys."""
        ops, tp, dcp, scale = self.context.ops, self.context.tp, self.context.dcp, self.spec.scale

        def attend(query: Tensor, batch: Batch, rows: slice) -> AttentionState:
            if segment.selection is None:
                return ops.dense_mla(query, self.cache, batch, scale)
            return ops.sparse_mla(query, self.cache, Selection(*(x[rows] for x in segment.selection)), scale)

        own = LatentWeights(self.absorb, self.expand)
        group = None
        if len(self.absorb_all) == self.spec.heads:
            first = (tp.rank - dcp.rank) * len(self.absorb)
            heads = slice(first, first + dcp.size * len(self.absorb))
            group = LatentWeights(self.absorb_all[heads], self.expand_all[heads])
        return mla_across(dcp, ops, q, segment.batch, attend, own, group, self.out.quantized)

    def _attend_in_place(self, query: Tensor, segment: Segment) -> AttentionState:
        """Over the keys that the segment has gathered, or else over those in this rank's cache."""
        ops, scale = self.context.ops, self.spec.scale

        def dense(cache: Sequence[Store], batch: Batch) -> AttentionState:
            return ops.dense_mla(query, LatentCache(*cache), batch, scale)

        def sparse(cache: Sequence[Store], selection: Selection, into: AttentionState | None = None) -> AttentionState:
            return ops.sparse_mla(query, LatentCache(*cache), selection, scale, into)

        keys, selection = segment.keys, segment.selection
        if selection is None:
            return keys.attend_dense(dense) if keys else dense(self.cache, segment.batch)
        return keys.attend_sparse(selection, sparse) if keys else sparse(self.cache, selection)
