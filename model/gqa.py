"""Grouped-query attention. With more ranks than KV heads, neighbouring ranks hold the same head."""

from functools import reduce

import torch
from torch import Tensor

from braid.comm.dcp import attend_across
from braid.comm.group import Partial
from braid.comm.keys import LayerKeys
from braid.model.context import BuildContext, ForwardContext, Segment
from braid.model.loader import Matrix
from braid.model.spec import GQASpec
from braid.model.storage import Storage, paged
from braid.ops.gqa import KVCache
from braid.ops.paged import Store
from braid.ops.tensors import Activation, AttentionState, Batch, Terms


class GQA:
    def __init__(self, context: BuildContext, name: str, spec: GQASpec) -> None:
        self.context, self.spec = context, spec
        load, tp, hidden = context.load, context.tp, context.spec.hidden
        shares = min(tp.size, spec.kv_heads)
        stored = (Matrix.whole(f"{name}.{part}_proj", spec.kv_heads * spec.dim, hidden) for part in "kv")
        keys, values = (matrix.row_share(tp.rank * shares // tp.size, shares) for matrix in stored)
        self.kv_heads = spec.kv_heads // shares
        queries = context.column_parallel(f"{name}.q_proj", spec.heads * spec.dim * (1 + spec.gated), hidden)
        inputs = [queries, keys, values]
        heads = spec.heads // tp.size
        if spec.gated:  # Each head's query is stored before its gate. Here the gates go last.
            halves = [queries.row_share(half, 2 * heads) for half in range(2 * heads)]
            head_queries, head_gates = halves[0::2], halves[1::2]
            inputs = [*head_queries, keys, values, *head_gates]
        self.qkv_width = (heads + 2 * self.kv_heads) * spec.dim
        self.qkv = load.fused(*inputs)
        self.bias = load.bias(*inputs) if spec.bias else None
        self.norms = None
        if spec.qk_norm:
            self.norms = context.norm(f"{name}.q_norm", spec.dim), context.norm(f"{name}.k_norm", spec.dim)
        self.out = load.fused(context.row_parallel(f"{name}.o_proj", hidden, spec.heads * spec.dim))
        self.fp8 = self.qkv.quantized

    def allocate(self, tokens: int, dtype: torch.dtype) -> list[Store]:
        shape = (tokens, self.kv_heads, self.spec.dim)
        self.cache = KVCache(*(Store.allocate(shape, dtype, self.context.load.device) for _ in range(2)))
        return list(self.cache)

    def storage(self) -> list[Storage]:
        ranks_a_head = max(1, self.context.tp.size // self.spec.kv_heads)
        return paged(self.cache, holders=ranks_a_head // self.context.dcp.size)

    @property
    def keys(self) -> LayerKeys:
        return LayerKeys(self.cache)

    def fill_cache(self, x: Activation, batch: Batch) -> None:
        self._project(x, batch)

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial:
        ops = self.context.ops
        query, gate = self._project(x, forward.batch)
        heads = reduce(ops.join_rows, [self._attend(segment, query) for segment in forward.segments])
        if self.spec.gated:
            heads = ops.gate_heads(heads.values, gate, self.out.quantized)
        return Partial(ops.linear(heads, self.out))

    def _project(self, x: Activation, batch: Batch) -> tuple[Tensor, Terms]:
        """Cache the rows' keys and values, and return their queries and their gates, if any."""
        ops = self.context.ops
        qkv, gate = ops.linear(x, self.qkv).tensor_split([self.qkv_width], -1)
        if self.bias is not None:
            qkv = ops.add_bias(qkv, self.bias)
        return ops.gqa_query(qkv, self.norms, self.cache, batch, x.values.dtype), gate

    def _attend(self, segment: Segment, query: Tensor) -> Activation:
        """The heads' outputs for one segment. `query` holds every row of the pass."""
        ops, scale = self.context.ops, self.spec.scale
        query = query[segment.rows]
        fp8 = self.out.quantized and not self.spec.gated
        if segment.keys:
            segment.keys.next_layer()
            attended = segment.keys.attend_dense(lambda piece, batch: ops.gqa(query, KVCache(*piece), batch, scale))
            return ops.merge_heads(attended, query.dtype, fp8)

        def attend(heads: Tensor, batch: Batch, rows: slice) -> AttentionState:
            return ops.gqa(heads, self.cache, batch, scale)

        return attend_across(self.context.dcp, ops, query, segment.batch, attend, fp8)
