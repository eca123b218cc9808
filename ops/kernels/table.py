"""The kernel for each op of `braid.ops.table.Ops`. Each has the signature of its torch reference.

Most run on any GPU, and take a path for Hopper by themselves where `launch.gpu()` allows it and the shapes suit it.
"""

from braid.ops.gpu import Gpu
from braid.ops.kernels import (
    candidates,
    deltanet,
    dense,
    dense_mla,
    gather,
    gemm,
    gqa,
    index_query,
    indexer,
    kda,
    mla,
    moe,
    nvfp4,
    packing,
    paged,
    pointwise,
    pools,
    sampling,
    sparse_mla,
    step,
    streams,
    top_k,
)
from braid.ops.kernels.launch import running_on
from braid.ops.table import Backend

KERNELS: Backend = {
    "embed": dense.embed,
    "sum_terms": dense.sum_terms,
    "add_norm": dense.add_norm,
    "linear": gemm.linear,
    "logits": gemm.logits,
    "mlp": dense.mlp,
    "moe_nvfp4": nvfp4.moe_nvfp4,
    "select_experts": moe.select_experts,
    "run_experts": moe.run_experts,
    "run_experts_nvfp4": nvfp4.run_experts_nvfp4,
    "moe": moe.moe,
    "merge": paged.merge,
    "merge_heads": paged.merge_heads,
    "join_heads": paged.join_heads,
    "mla_latents": mla.mla_latents,
    "mla_query": mla.mla_query,
    "sparse_mla": sparse_mla.sparse_mla,
    "dense_mla": dense_mla.dense_mla,
    "mla_output": mla.mla_output,
    "gqa_query": gqa.gqa_query,
    "gqa": gqa.gqa,
    "add_bias": pointwise.add_bias,
    "gate_heads": pointwise.gate_heads,
    "delta_net": deltanet.delta_net,
    "index_query": index_query.index_query,
    "index_candidates": indexer.index_candidates,
    "index_merge": indexer.index_merge,
    "index_quotas": indexer.index_quotas,
    "index_keep": indexer.index_keep,
    "index_select": indexer.index_select,
    "copy_strided": gather.copy_strided,
    "scatter_rows": gather.scatter_rows,
    "cut_selection": gather.cut_selection,
    "kimi_delta": kda.kimi_delta,
    "locate_pools": pools.locate_pools,
    "pool_query": pools.pool_query,
    "expand_pools": pools.expand_pools,
    "read_streams": streams.read_streams,
    "update_streams": streams.update_streams,
    "move_rows": packing.move_rows,
    "locate": step.locate,
    "prepare_decode": step.prepare_decode,
    "accept": step.accept,
    "take_rows": step.take_rows,
    "join_rows": step.join_rows,
    "save_rows": step.save_rows,
    "find_candidates": candidates.find_candidates,
    "merge_candidates": candidates.merge_candidates,
    "top_k_histogram": sampling.top_k_histogram,
    "sum_masses": sampling.sum_masses,
    "pick_tokens": sampling.pick_tokens,
    "argmax_tokens": sampling.argmax_tokens,
    "update_history": sampling.update_history,
    "draft_candidates": candidates.draft_candidates,
    "best_pair": sampling.best_pair,
}

# In place of those above that run on Hopper alone.
PORTABLE: Backend = {
    "index_candidates": top_k.index_candidates,
    "index_merge": top_k.index_merge,
    "index_quotas": top_k.index_quotas,
    "index_keep": top_k.index_keep,
    "index_select": top_k.index_select,
}


def kernels_for(gpu: Gpu) -> Backend:
    """The best kernel for each op that `gpu` can run."""
    chosen = KERNELS if gpu.hopper_kernels else {**KERNELS, **PORTABLE}
    return {name: running_on(gpu)(kernel) for name, kernel in chosen.items()}
