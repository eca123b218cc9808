"""MLA without RoPE, over the tokens that its own indexer picks.

That indexer keeps one key for each pool: a few consecutive tokens, as in average pooling. See `ops/pools.py`.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from braid.comm.dcp import LatentWeights, mla_across
from braid.comm.group import Partial
from braid.model.context import BuildContext, ForwardContext, Segment
from braid.model.indexer import RowShare, allocate_index_keys
from braid.model.loader import Matrix
from braid.model.mla import head_projections
from braid.model.spec import PooledMLASpec
from braid.model.storage import Storage, paged
from braid.ops.indexer import IndexQuery
from braid.ops.mla import LatentCache
from braid.ops.paged import Store
from braid.ops.pools import RECENT, Pools, PoolWeights
from braid.ops.tensors import Activation, AttentionState, Batch, Selection, Terms, Weight


class PoolInputs(NamedTuple):
    """One segment's inputs to the indexer."""

    projected: Terms  # Keys, gates and head weights, side by side and before the norm.
    pools: Batch  # The rows, with pools for their keys.


class PooledIndexer:
    """Its weights are replicated and never quantised, and its queries and their scoring are shared out."""

    cache: Store
    recent: Tensor  # No prefix cache needs it, since a block ends where a pool does.

    def __init__(self, context: BuildContext, name: str, spec: PooledMLASpec) -> None:
        self.context = context
        self.spec = spec.indexer
        self.pool = spec.pool
        load, hidden, heads, dim = context.load, context.spec.hidden, self.spec.heads, self.spec.dim
        self.query = Weight(load.dense(Matrix.whole(f"{name}.wq_b", heads * dim, spec.mla.q_rank)))
        key = load.dense(Matrix.whole(f"{name}.wk", dim, hidden))
        gate = load.tensor(f"{name}.index_kpool_compress_gate", dim, hidden)
        head_weights = load.dense(Matrix.whole(f"{name}.weights_proj", heads, hidden))
        self.from_hidden = Weight(load.derived(lambda *parts: torch.cat(parts), key, gate, head_weights))
        self.weights = PoolWeights(
            key_norm=load.norm(f"{name}.k_norm", dim, eps=1e-6, bias=True),
            offsets=load.tensor(f"{name}.index_kpool_compress_ape", spec.pool, dim),
        )

    def allocate(self, tokens: int) -> Store:
        self.cache = allocate_index_keys(self.context, tokens // self.pool, self.spec.dim)
        return self.cache

    def allocate_slots(self, slots: int) -> None:
        self.recent = self.query.values.new_zeros(slots, RECENT, 2, self.spec.dim, dtype=torch.float32)

    def project(self, x: Activation, segments: Sequence[Segment]) -> list[PoolInputs]:
        """It must precede `mla_latents`, so that the indexer's kernels can read their batch before they wait."""
        ops = self.context.ops
        projected = ops.linear(x, self.from_hidden)
        inputs = []
        for segment in segments:
            segment.pools = segment.pools or ops.locate_pools(segment.batch, self.pool)
            inputs.append(PoolInputs(projected[segment.rows], segment.pools))
        return inputs

    def cache_pools(self, inputs: PoolInputs, queries: Terms, rows: slice) -> IndexQuery:
        """Cache the pools that the segment completes. `queries` are those of its `rows` alone, and so is the result."""
        keys, gates, head_weights = inputs.projected.tensor_split([self.spec.dim, 2 * self.spec.dim], -1)
        pools = Pools(self.cache, self.recent)
        return self.context.ops.pool_query(queries, keys, gates, head_weights[rows], self.weights, pools, inputs.pools)

    def fill_cache(self, inputs: PoolInputs) -> None:
        """Nothing is scored, so one blank query stands for them all."""
        self.cache_pools(inputs, inputs.projected.new_zeros(1, 1, len(self.query.values)), slice(1))

    def select(self, inputs: PoolInputs, q_latent: Tensor, batch: Batch) -> Selection:
        """Cache one segment's pools, and pick the tokens that each of its rows attends to."""
        ops, tp, dcp = self.context.ops, self.context.tp, self.context.dcp
        share = RowShare.of(inputs.pools, tp, dcp)
        query = self.cache_pools(inputs, ops.linear(Activation(q_latent[share.rows]), self.query), share.rows)
        own = ops.index_candidates(query, self.cache, share.batch, self.spec.top_k // self.pool)
        candidates = dcp.all_gather(own) if share.whole else tp.all_gather(own).unflatten(0, (-1, dcp.size))
        return ops.expand_pools(candidates, batch, self.pool)


class PooledMLA:
    def __init__(self, context: BuildContext, name: str, spec: PooledMLASpec) -> None:
        self.context = context
        self.spec = mla = spec.mla
        load, hidden, eps = context.load, context.spec.hidden, context.spec.eps
        self.down = load.fused(
            Matrix.whole(f"{name}.q_a_proj", mla.q_rank, hidden),
            Matrix.whole(f"{name}.kv_a_proj_with_mqa", mla.kv_rank, hidden),
        )
        self.up = load.fused(context.column_parallel(f"{name}.q_b_proj", mla.heads * mla.nope_dim, mla.q_rank))
        self.q_norm = load.norm(f"{name}.q_a_layernorm", mla.q_rank, eps)
        self.kv_norm = load.norm(f"{name}.kv_a_layernorm", mla.kv_rank, eps)
        count = mla.heads // context.tp.size
        own_heads = range(context.tp.rank * count, (context.tp.rank + 1) * count)
        self.absorb, self.expand = head_projections(context, f"{name}.kv_b_proj", mla, own_heads)
        self.out = load.fused(context.row_parallel(f"{name}.o_proj", hidden, mla.heads * mla.v_dim))
        self.indexer = PooledIndexer(context, f"{name}.indexer", spec)
        self.fp8 = self.down.quantized

    def allocate(self, tokens: int, dtype: torch.dtype) -> list[Store]:
        load = self.context.load
        self.cache = LatentCache(
            latent=Store.allocate((tokens, self.spec.kv_rank), dtype, load.device),
            rope=Store.allocate((tokens, 0), load.dtype, load.device),
        )
        return [self.cache.latent, self.indexer.allocate(tokens)]

    def storage(self) -> list[Storage]:
        holders = self.context.tp.size // self.context.dcp.size
        pools = [storage._replace(tokens_per_row=self.indexer.pool) for storage in paged([self.indexer.cache], holders)]
        return paged([self.cache.latent], holders) + pools

    def fill_cache(self, x: Activation, batch: Batch) -> None:
        [inputs] = self.indexer.project(x, [Segment(batch, slice(None))])
        self._latents(x, batch)
        self.indexer.fill_cache(inputs)

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        ops = self.context.ops
        selecting = [] if forward.keep_selection else forward.segments
        index = self.indexer.project(x, selecting) if selecting else []
        q_latent = self._latents(x, forward.batch)
        q = ops.linear(q_latent, self.up)
        for segment, inputs in zip(selecting, index, strict=True):
            segment.selection = self.indexer.select(inputs, q_latent.values[segment.rows], segment.batch)
        heads = reduce(ops.join_rows, [self._attend(segment, q) for segment in forward.segments])
        return Partial(ops.linear(heads, self.out))

    def _latents(self, x: Activation, batch: Batch) -> Activation:
        """Cache the rows' key latents, and return their query latents."""
        ops = self.context.ops
        q, kv = ops.linear(x, self.down).tensor_split([self.spec.q_rank], -1)
        return ops.mla_latents(q, kv, self.q_norm, self.kv_norm, self.cache, batch, self.up.quantized)

    def _attend(self, segment: Segment, q: Terms) -> Activation:
        """The heads' outputs for one segment. `q` holds every row of the pass."""
        ops, dcp, batch, fp8 = self.context.ops, self.context.dcp, segment.batch, self.out.quantized

        def attend(query: Tensor, _: Batch, rows: slice) -> AttentionState:
            assert segment.selection is not None
            return ops.sparse_mla(query, self.cache, Selection(*(x[rows] for x in segment.selection)), self.spec.scale)

        if dcp.size > 1:
            own = LatentWeights(self.absorb, self.expand)
            return mla_across(dcp, ops, q[segment.rows], batch, attend, own, group=None, fp8=fp8)
        query = ops.mla_query(q[segment.rows], self.absorb, batch)
        return ops.mla_output(attend(query, batch, slice(None)), self.expand, fp8)
