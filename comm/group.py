"""A group of ranks and its collectives: gloo on CPU, NCCL on GPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from braid.ops.table import Ops
from braid.ops.tensors import Activation, Norm, Terms


@dataclass(frozen=True, slots=True)
class Partial:
    """One rank's share of a sum across ranks. Not a Tensor, so that it cannot be read before it is closed."""

    terms: Terms


class Group:
    """On meta tensors the collectives give shapes and move nothing, so they need no process group."""

    def __init__(self, rank: int = 0, size: int = 1, process_group: dist.ProcessGroup | None = None) -> None:
        self.rank, self.size, self._group = rank, size, process_group

    def add_norm(
        self, ops: Ops, update: Partial, residual: Tensor | None, norm: Norm, fp8: bool
    ) -> tuple[Activation, Tensor]:
        """Close the sum, then as `Ops.add_norm`. Every rank gets the same bits."""
        terms = update.terms
        if self.size > 1:
            terms = ops.sum_terms(terms, norm.weight.dtype)[:, None]
            self._run(dist.all_reduce, terms)
        return ops.add_norm(terms, residual, norm, fp8)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, in rank order: [size, *x.shape]."""
        if self.size == 1:
            return x[None]
        out = x.new_empty(self.size * x.numel())
        self._run(dist.all_gather_into_tensor, out, x.contiguous().flatten())
        return out.view(self.size, *x.shape)

    def exchange(self, x: Tensor) -> Tensor:
        """Send x[r] to rank r. Returns what each rank sent here, in rank order."""
        if self.size == 1:
            return x
        out = x.new_empty(x.shape)
        self._run(dist.all_to_all_single, out, x.contiguous())
        return out

    def _run(self, collective: Callable[..., object], *tensors: Tensor) -> None:
        if not tensors[0].is_meta:
            collective(*tensors, group=self._group)
