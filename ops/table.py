"""The ops that a model calls, chosen once at start-up."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import torch

from braid.config import ConfigError
from braid.ops import (
    deltanet,
    dense,
    dense_mla,
    gqa,
    indexer,
    mla,
    moe,
    nvfp4,
    packing,
    paged,
    pointwise,
    sampling,
    step,
)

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
    index_select = staticmethod(indexer.index_select)
    move_rows = staticmethod(packing.move_rows)
    locate = staticmethod(step.locate)
    open_decode = staticmethod(step.open_decode)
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

    kernels = False
    reason = "torch references"

    @classmethod
    def names(cls) -> list[str]:
        return [name for name, member in vars(Ops).items() if isinstance(member, staticmethod)]

    def fill(self, backend: Backend) -> None:
        """Run these ops with these functions from now on."""
        if unknown := backend.keys() - set(self.names()):
            raise ValueError(f"there is no op named {', '.join(sorted(unknown))}")
        for name, function in backend.items():
            setattr(self, name, function)

    def use_kernels(self) -> Self:
        from braid.ops.kernels.table import HOPPER  # A CPU install has no Triton.

        if missing := set(self.names()) - HOPPER.keys():
            raise NotImplementedError(f"ops/kernels/table.py lists no kernel for {', '.join(sorted(missing))}")
        self.fill(HOPPER)
        self.kernels, self.reason = True, "Triton kernels for Hopper"
        return self


def select_ops(device: torch.device, dtype: torch.dtype) -> Ops:
    ops = Ops()
    if device.type != "cuda":
        ops.reason += ": no CUDA device"
    elif dtype == torch.float32:
        ops.reason += ": the kernels do not run float32"
    elif torch.cuda.get_device_capability(device)[0] != 9:
        ops.reason += f": the kernels are written for Hopper, and this is {torch.cuda.get_device_name(device)}"
    else:
        try:
            ops.use_kernels()
        except ModuleNotFoundError as error:
            raise ConfigError(f"a Hopper GPU needs '{error.name}': reinstall Braid with a CUDA torch") from error
    return ops
