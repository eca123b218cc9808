"""Grouped-query attention. With more ranks than KV heads, neighbouring ranks hold the same head."""

from braid.comm.dcp import attend_across
from braid.comm.group import Partial
from braid.model.context import CachePlan, Context, Pass, nbytes
from braid.model.loader import Matrix
from braid.model.spec import GQASpec
from braid.ops.gqa import KVCache
from braid.ops.paged import Store
from braid.ops.tensors import Activation


class GQA:
    def __init__(self, context: Context, name: str, spec: GQASpec) -> None:
        self.context, self.spec = context, spec
        load, tp, hidden, eps = context.load, context.tp, context.spec.hidden, context.spec.eps
        shares = min(tp.size, spec.kv_heads)
        keys, values = (
            Matrix.whole(f"{name}.{part}", spec.kv_heads * spec.dim, hidden).row_share(
                tp.rank * shares // tp.size, shares
            )
            for part in ("k_proj", "v_proj")
        )
        self.kv_heads = spec.kv_heads // shares
        inputs = context.by_rows(f"{name}.q_proj", spec.heads * spec.dim, hidden), keys, values
        self.qkv, self.bias = load.fused(*inputs), load.bias(*inputs) if spec.bias else None
        self.norms = None
        if spec.qk_norm:
            self.norms = load.norm(f"{name}.q_norm", spec.dim, eps), load.norm(f"{name}.k_norm", spec.dim, eps)
        self.out = load.fused(context.by_columns(f"{name}.o_proj", hidden, spec.heads * spec.dim))
        self.fp8 = self.qkv.quantized

    def allocate(self, plan: CachePlan) -> int:
        shape = (plan.rows, self.kv_heads, self.spec.dim)
        self.cache = KVCache(*(Store.allocate(shape, plan.dtype, self.context.load.device) for _ in range(2)))
        return nbytes(*self.cache)

    def __call__(self, x: Activation, step: Pass) -> Partial:
        ops, dtype = self.context.ops, x.values.dtype
        qkv = ops.linear(x, self.qkv)
        if self.bias is not None:
            qkv = ops.add_bias(qkv, self.bias)
        query = ops.gqa_query(qkv, self.norms, self.cache, step.batch, dtype)
        attended = attend_across(
            self.context.dcp, ops, query, lambda heads: ops.gqa(heads, self.cache, step.batch, self.spec.scale)
        )
        return Partial(ops.linear(ops.merge_heads(attended, dtype, self.out.quantized), self.out))
