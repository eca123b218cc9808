"""The ops that a model calls, chosen once at start-up."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import torch

from braid.config import ConfigError
from braid.ops import (
    deltanet,
    dense,
    dense_mla,
    gather,
    gqa,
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
    step,
    streams,
)
from braid.ops.gpu import H200, OLDEST, Gpu

Backend: TypeAlias = Mapping[str, Callable[..., Any]]
"""A function for each of some ops, by the op's name."""


class Ops:
    """Every op, as its torch reference until a backend fills its place."""

    embed = staticmethod(dense.embed)
    sum_terms = staticmethod(dense.sum_terms)
    add_norm = staticmethod(dense.add_norm)
    linear = staticmethod(dense.linear)
    logits = staticmethod(dense.logits)
    mlp = staticmethod(dense.mlp)
    moe_nvfp4 = staticmethod(nvfp4.moe_nvfp4)
    select_experts = staticmethod(moe.select_experts)
    run_experts = staticmethod(moe.run_experts)
    run_experts_nvfp4 = staticmethod(nvfp4.run_experts_nvfp4)
    moe = staticmethod(moe.moe)
    merge = staticmethod(paged.merge)
    merge_heads = staticmethod(paged.merge_heads)
    join_heads = staticmethod(paged.join_heads)
    mla_latents = staticmethod(mla.mla_latents)
    mla_query = staticmethod(mla.mla_query)
    sparse_mla = staticmethod(mla.sparse_mla)
    dense_mla = staticmethod(dense_mla.dense_mla)
    mla_output = staticmethod(mla.mla_output)
    gqa_query = staticmethod(gqa.gqa_query)
    gqa = staticmethod(gqa.gqa)
    add_bias = staticmethod(pointwise.add_bias)
    gate_heads = staticmethod(pointwise.gate_heads)
    delta_net = staticmethod(deltanet.delta_net)
    index_query = staticmethod(indexer.index_query)
    index_candidates = staticmethod(indexer.index_candidates)
    index_merge = staticmethod(indexer.index_merge)
    index_quotas = staticmethod(indexer.index_quotas)
    index_keep = staticmethod(indexer.index_keep)
    index_select = staticmethod(indexer.index_select)
    copy_strided = staticmethod(gather.copy_strided)
    scatter_rows = staticmethod(gather.scatter_rows)
    cut_selection = staticmethod(gather.cut_selection)
    kimi_delta = staticmethod(kda.kimi_delta)
    locate_pools = staticmethod(pools.locate_pools)
    pool_query = staticmethod(pools.pool_query)
    expand_pools = staticmethod(pools.expand_pools)
    read_streams = staticmethod(streams.read_streams)
    update_streams = staticmethod(streams.update_streams)
    move_rows = staticmethod(packing.move_rows)
    locate = staticmethod(step.locate)
    prepare_decode = staticmethod(step.prepare_decode)
    accept = staticmethod(step.accept)
    take_rows = staticmethod(step.take_rows)
    join_rows = staticmethod(step.join_rows)
    save_rows = staticmethod(step.save_rows)
    find_candidates = staticmethod(sampling.find_candidates)
    merge_candidates = staticmethod(sampling.merge_candidates)
    top_k_histogram = staticmethod(sampling.top_k_histogram)
    sum_masses = staticmethod(sampling.sum_masses)
    pick_tokens = staticmethod(sampling.pick_tokens)
    argmax_tokens = staticmethod(sampling.argmax_tokens)
    update_history = staticmethod(sampling.update_history)
    draft_candidates = staticmethod(sampling.draft_candidates)
    best_pair = staticmethod(sampling.best_pair)

    gpu: Gpu | None = None  # The one that the kernels were chosen for.
    reason = "torch references"

    @property
    def kernels(self) -> bool:
        return self.gpu is not None

    @property
    def why_not_hopper(self) -> str | None:
        """Why kernels for Hopper, such as those that exchange between ranks, cannot run beside these ops."""
        return None if self.gpu and self.gpu.hopper_kernels else self.reason

    @classmethod
    def names(cls) -> list[str]:
        return [name for name, member in vars(Ops).items() if isinstance(member, staticmethod)]

    def sources(self) -> list[str]:
        """The function that runs each op, such as `kernels.gemm.linear`."""
        functions = (getattr(self, name) for name in self.names())
        return [f"{function.__module__.removeprefix('braid.ops.')}.{function.__name__}" for function in functions]

    def fill(self, backend: Backend) -> None:
        """Run these ops with these functions from now on."""
        if unknown := backend.keys() - set(self.names()):
            raise ValueError(f"there is no op named {', '.join(sorted(unknown))}")
        for name, function in backend.items():
            setattr(self, name, function)

    def use_kernels(self, gpu: Gpu = H200) -> Self:
        from braid.ops.kernels.table import kernels_for  # Triton is slow to import, and exists only for Linux.

        backend = kernels_for(gpu)
        if missing := set(self.names()) - backend.keys():
            raise NotImplementedError(f"ops/kernels/table.py lists no kernel for {', '.join(sorted(missing))}")
        self.fill(backend)
        self.gpu, self.reason = gpu, "kernels tuned for Hopper"
        if not gpu.hopper_kernels:
            widened = "" if gpu.has_fp8 else ", with FP8 widened to FP16"
            self.reason = f"portable Triton kernels on {gpu.name}{widened}"
        return self


def select_ops(device: torch.device, dtype: torch.dtype, portable: bool = False) -> Ops:
    ops = Ops()
    if device.type != "cuda":
        ops.reason += ": no CUDA device"
    elif dtype == torch.float32:
        ops.reason += ": the kernels do not run float32"
    elif (gpu := Gpu.of(device, portable)).capability < OLDEST:
        ops.reason += f": the kernels need Ampere or later, and this is {gpu.name}"
    else:
        try:
            ops.use_kernels(gpu)
        except ModuleNotFoundError as error:
            raise ConfigError(f"the kernels need '{error.name}': reinstall Braid with a CUDA torch") from error
    return ops
