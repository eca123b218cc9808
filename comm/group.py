"""A group of ranks and its collectives. Each call takes the first fast route that fits, or else NCCL or gloo."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from braid.ops.table import Ops
from braid.ops.tensors import Activation, Norm, Terms

OPEN_ROWS = 128  # Up to this many rows, saving the launch that sums the terms outweighs any other difference.


@dataclass(frozen=True, slots=True)
class Partial:
    """One rank's share of a sum across ranks. Not a Tensor, so that it cannot be read before it is closed."""

    terms: Terms


class AllReduce(NamedTuple):
    name: str
    limit: int  # Bytes of the sum.
    add_norm: Callable[[Ops, Terms, Tensor | None, Norm, bool], tuple[Activation, Tensor]]
    sums_terms: bool  # Whether its kernel takes terms that are still open.


class AllToAll(NamedTuple):
    name: str
    limit: int  # Bytes that one rank receives.
    all_to_all: Callable[[Sequence[Tensor]], list[Tensor]]


Route = AllReduce | AllToAll


class Group:
    """All ranks make the same calls with the same shapes, on one stream, and so take the same routes.

    On meta tensors the collectives give shapes and move nothing, so they need no process group.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, process_group: dist.ProcessGroup | None = None, routes: Sequence[Route] = ()
    ) -> None:
        self.rank, self.size, self._group, self.routes = rank, size, process_group, routes
        self.plain = str(dist.get_backend(process_group)) if process_group else "none"
        self.calls = Counter[str]()  # By route. A graph's count once, when it is captured.

    def with_routes(self, routes: Sequence[Route]) -> "Group":
        return Group(self.rank, self.size, self._group, routes)

    def add_norm(
        self, ops: Ops, update: Partial, residual: Tensor | None, norm: Norm, fp8: bool
    ) -> tuple[Activation, Tensor]:
        """Close the sum, then as `Ops.add_norm`. Every rank gets the same bits."""
        terms = update.terms
        if self.size == 1:
            return ops.add_norm(terms, residual, norm, fp8)
        rows, parts, _ = terms.shape
        fitting = [r for r in self.routes if isinstance(r, AllReduce) and rows * norm.weight.nbytes <= r.limit]
        if parts > 1 and rows <= OPEN_ROWS:
            fitting.sort(key=lambda all_reduce: not all_reduce.sums_terms)
        if not fitting:
            terms = ops.sum_terms(terms, norm.weight.dtype)[:, None]
            self._run(dist.all_reduce, terms)
            return ops.add_norm(terms, residual, norm, fp8)
        all_reduce = fitting[0]
        if terms.dtype != norm.weight.dtype or (parts > 1 and not all_reduce.sums_terms):
            terms = ops.sum_terms(terms, norm.weight.dtype)[:, None]
        self._count(all_reduce.name, terms)
        return all_reduce.add_norm(ops, terms, residual, norm, fp8)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, in rank order: [size, *x.shape]."""
        return self.all_gather_many(x)[0]

    def all_gather_many(self, *xs: Tensor) -> list[Tensor]:
        """`all_gather` for one or two tensors, in one message."""
        received = self.all_to_all(*(x.reshape(1, 1, -1).expand(1, self.size, -1) for x in xs))
        return [out.view(self.size, *x.shape) for out, x in zip(received, xs, strict=True)]

    def all_gather_in_place(self, x: Tensor) -> None:
        """Fill x[r] from rank r. Any bits pass unchanged, and nothing is allocated."""
        if self.size > 1:
            self._run(dist.all_gather_into_tensor, x.view(-1), x[self.rank].view(-1))

    def exchange(self, x: Tensor) -> Tensor:
        """Send x[r] to rank r. Returns what each rank sent here, in rank order."""
        return self.all_to_all(x.reshape(1, self.size, -1))[0].view(x.shape)

    def all_to_all(self, *parts: Tensor) -> list[Tensor]:
        """For one or two parts [rows, size, any width], in one message: send part[:, r] to rank r.

        Each result is contiguous, and its [:, r] came from rank r. A part that is expanded over `size` is a gather.
        """
        if self.size == 1:
            return list(parts)
        if all(part.shape[2] * part.itemsize % 4 == 0 for part in parts):
            size = sum(part.numel() * part.itemsize for part in parts)
            for route in self.routes:
                if isinstance(route, AllToAll) and 0 < size <= route.limit:
                    self._count(route.name, parts[0])
                    return route.all_to_all(parts)
        return self._plain_all_to_all(parts)

    def _plain_all_to_all(self, parts: Sequence[Tensor]) -> list[Tensor]:
        same = all(part.stride(1) == 0 for part in parts)
        pieces = [part[:, : 1 if same else None].transpose(0, 1) for part in parts]
        pieces = [piece.contiguous().view(-1).view(torch.uint8).view(len(piece), -1) for piece in pieces]
        sent = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
        received = sent.new_empty(self.size, sent.shape[1])
        self._run(dist.all_gather_into_tensor if same else dist.all_to_all_single, received.view(-1), sent.view(-1))
        return [
            piece.contiguous().view(part.dtype).view(self.size, len(part), -1).transpose(0, 1).contiguous()
            for piece, part in zip(received.split([piece.shape[1] for piece in pieces], 1), parts, strict=True)
        ]

    def _run(self, collective: Callable[..., object], *tensors: Tensor) -> None:
        self._count(self.plain, tensors[0])
        if not tensors[0].is_meta:
            collective(*tensors, group=self._group)

    def _count(self, route: str, message: Tensor) -> None:
        if not message.is_meta:
            self.calls[route] += 1
