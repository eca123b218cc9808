"""A group of ranks and its collectives. Each call takes the first fast route that fits, or else NCCL or gloo."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from braid.comm.collectives import Collectives, CommBuffers
from braid.ops.link import Content, Traffic
from braid.ops.streams import FUSED_STREAMS, Mix
from braid.ops.table import Ops
from braid.ops.tensors import BLOCK, Activation, AttentionState, Norm, Terms

OPEN_ROWS = 128  # Up to this many rows, saving the launch that sums the terms outweighs any other difference.
MAX_TENSORS = 2  # In one call of a fast all-to-all.
ANYTHING = Content()


@dataclass(frozen=True, slots=True)
class Partial:
    """One rank's share of a sum across ranks. Not a Tensor, so that it cannot be read before it is closed."""

    terms: Terms


class AllReduce(NamedTuple):
    name: str
    limit: int  # Bytes of the sum.
    add_norm: Callable[[Ops, Terms, Tensor | None, Norm, bool], tuple[Activation, Tensor]]
    update_streams: Callable[[Ops, Tensor, Terms, Mix], Tensor]
    fused: bool  # Whether its kernel takes terms that are still open, and updates streams itself.
    shots: int = 1


class SymmetricBuffer(NamedTuple):
    """Memory of one size on every rank of a group, which the others' kernels can read and write."""

    local: Tensor  # [bytes], uint8, zero at first. The peers' addresses are good for as long as this tuple lives.
    pointers: Tensor  # [ranks], int64, on the device: the address of each rank's buffer
    link: Tensor | None  # The `Link*` for link.cu, which is null unless the peers are simulated.
    handle: object = None


class HeadKernels(Protocol):
    """The two exchanges of attention under DCP, each fused with the work on both sides of it."""

    def gather_heads(self, terms: Terms) -> Tensor: ...

    def reduce_heads(self, attended: AttentionState, fp8: bool) -> tuple[Activation, Tensor]: ...


class AllToAll(NamedTuple):
    name: str
    limit: int  # Bytes that one rank receives.
    # Of each tensor x [size, any width], it sends x[r] to rank r. Each result's [r] came from rank r.
    all_to_all: Callable[[Sequence[Tensor], Sequence[Content]], list[Tensor]]
    allocate: Callable[[int], SymmetricBuffer] | None = None
    heads: HeadKernels | None = None


Route = AllReduce | AllToAll


class Group:
    """All ranks make the same calls with the same shapes, and so take the same routes.

    A group's fast routes serve one stream. Calls on any other stream go through `with_routes([])`.
    A message that is not contiguous is copied first, so the kernels of a step write theirs as they are sent.
    On meta tensors the collectives give shapes and move nothing, so they need no process group.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, collectives: Collectives | None = None, routes: Sequence[Route] = ()
    ) -> None:
        self.rank, self.size, self.collectives, self.routes = rank, size, collectives, routes
        self.plain = collectives.name if collectives else "none"  # The library, named as a route.
        self.calls = Counter[str]()  # By route. A graph's count once, when it is captured.
        self.traffic = Traffic()  # Counted likewise, and on meta tensors too.

    def with_routes(self, routes: Sequence[Route]) -> "Group":
        return Group(self.rank, self.size, self.collectives, routes)

    @property
    def maps_peers(self) -> bool:
        """Whether `symmetric_buffer` gives one."""
        return any(isinstance(route, AllToAll) and route.allocate for route in self.routes)

    def symmetric_buffer(self, nbytes: int) -> SymmetricBuffer | None:
        """None where the ranks cannot map each other's memory. All must call this within a minute of one another."""
        for route in self.routes:
            if isinstance(route, AllToAll) and route.allocate:
                return route.allocate(nbytes)
        return None

    def add_norm(
        self, ops: Ops, update: Partial, residual: Tensor | None, norm: Norm, fp8: bool
    ) -> tuple[Activation, Tensor]:
        """Close the sum, then as `Ops.add_norm`. Every rank gets the same bits."""
        terms = update.terms
        if self.size == 1:
            return ops.add_norm(terms, residual, norm, fp8)
        rows, parts, _ = terms.shape
        dtype = norm.weight.dtype
        if route := self._route_for_sum(terms, dtype, prefer_fused=parts > 1 and rows <= OPEN_ROWS):
            return route.add_norm(ops, _terms_for(route, ops, terms, dtype), residual, norm, fp8)
        return ops.add_norm(self._library_sum(ops, terms, dtype), residual, norm, fp8)

    def update_streams(self, ops: Ops, streams: Tensor, update: Partial, mix: Mix) -> Tensor:
        """Close the sum, then as `Ops.update_streams`. Every rank gets the same bits."""
        terms, dtype = update.terms, streams.dtype
        if self.size == 1:
            return ops.update_streams(streams, terms, mix)
        if streams.shape[1] == FUSED_STREAMS and (route := self._route_for_sum(terms, dtype, prefer_fused=True)):
            return route.update_streams(ops, streams, _terms_for(route, ops, terms, dtype), mix)
        return ops.update_streams(streams, self._library_sum(ops, terms, dtype), mix)

    def all_reduce(self, x: Tensor) -> None:
        """Replace x, which is contiguous, with the sum of all ranks' x."""
        if library := self._library(x, 2 * x.nbytes):
            library.all_reduce(x)

    def all_gather(self, x: Tensor, content: Content = ANYTHING) -> Tensor:
        """Every rank's x, in rank order: [size, *x.shape]."""
        return self.all_gather_many(x, contents=[content])[0]

    def all_gather_many(self, *xs: Tensor, contents: Sequence[Content] = ()) -> list[Tensor]:
        """`all_gather` for several tensors in one call. `contents`, if given, has an entry for each."""
        if self.size == 1:
            return [x[None] for x in xs]
        contents = contents or [ANYTHING] * len(xs)
        xs = tuple(x.contiguous() for x in xs)
        by_rank = [x.view(1, -1).expand(self.size, -1) for x in xs]
        if route := self._route_for_all_to_all(by_rank):
            received = route.all_to_all(by_rank, contents)
            return [out.view(self.size, *x.shape) for out, x in zip(received, xs, strict=True)]
        outs = [x.new_empty(self.size, *x.shape) for x in xs]
        self.all_gather_into(list(map(CommBuffers, outs, xs, contents)))
        return outs

    def all_gather_into(self, messages: Sequence[CommBuffers]) -> None:
        """As `Collectives.all_gather`: one call of the library, which allocates nothing."""
        if library := self._library(messages[0].x, _nbytes([message.out for message in messages])):
            library.all_gather(messages)

    def all_gather_in_place(self, *xs: Tensor) -> None:
        """Fill each x[r] from rank r."""
        self.all_gather_into([CommBuffers(x, x[self.rank]) for x in xs])

    def all_to_all(self, x: Tensor, content: Content = ANYTHING) -> Tensor:
        """Send x[r] to rank r. Returns what each rank sent here, in rank order."""
        return self.all_to_all_many(x, content=content)[0]

    def all_to_all_many(self, *xs: Tensor, content: Content = ANYTHING) -> list[Tensor]:
        """`all_to_all` for several tensors in one call."""
        if self.size == 1:
            return list(xs)
        xs = tuple(x.contiguous() for x in xs)
        by_rank = [x.view(self.size, -1) for x in xs]
        if route := self._route_for_all_to_all(by_rank):
            received = route.all_to_all(by_rank, [content] * len(xs))
            return [out.view(x.shape) for out, x in zip(received, xs, strict=True)]
        outs = [x.new_empty(x.shape) for x in xs]
        self.all_to_all_into([CommBuffers(out, x, content) for out, x in zip(outs, xs, strict=True)])
        return outs

    def all_to_all_into(self, messages: Sequence[CommBuffers]) -> None:
        """As `Collectives.all_to_all`: one call of the library, which allocates nothing."""
        if library := self._library(messages[0].x, _nbytes([message.out for message in messages])):
            library.all_to_all(messages)

    def gather_heads(self, ops: Ops, terms: Terms, dtype: torch.dtype) -> Tensor:
        """Each rank's sum of its own terms, side by side in rank order: [rows, size * width]."""
        rows, _, width = terms.shape
        if terms.dtype != dtype:
            terms = ops.sum_terms(terms, dtype)[:, None]
        aligned = all(n % 8 == 0 for n in (width, terms.storage_offset(), *terms.stride()[:2]))
        if aligned and (kernels := self._head_kernels(terms, rows * self.size * width)):
            return kernels.gather_heads(terms)
        sendable = terms.shape[1] == 1 and terms.is_contiguous()
        return ops.join_heads(self.all_gather(terms[:, 0] if sendable else ops.sum_terms(terms, dtype)))

    def reduce_heads(
        self, ops: Ops, attended: AttentionState, dtype: torch.dtype, fp8: bool
    ) -> tuple[Activation, Tensor]:
        """From all ranks' heads over this rank's keys, to its own heads over all keys, side by side.

        Also returns their LSE: [rows, own heads].
        """
        rows, _, heads, dim = attended.out.shape
        if dim % BLOCK == 0 and (kernels := self._head_kernels(attended.out, rows * heads * dim, lse=True)):
            return kernels.reduce_heads(attended, fp8)
        sent = (x.view(self.size, rows, *x.shape[2:]) for x in ops.merge(attended, self.size))
        received = AttentionState(*(x.transpose(0, 1) for x in self.all_to_all_many(*sent)))
        lse = received.lse.new_empty(rows, heads // self.size)
        return ops.merge_heads(received, dtype, fp8, lse), lse

    def _head_kernels(self, x: Tensor, values: int, lse: bool = False) -> HeadKernels | None:
        """The kernels that will bring this rank so many values like x's, whose call this counts."""
        for route in self.routes:
            if isinstance(route, AllToAll) and route.heads and x.dtype == torch.bfloat16 and 2 * values <= route.limit:
                lse_bytes = 4 * values // BLOCK if lse else 0
                self._count("heads", x, hops=1, nbytes=2 * values + lse_bytes)
                return route.heads
        return None

    def _route_for_sum(self, terms: Terms, dtype: torch.dtype, prefer_fused: bool) -> AllReduce | None:
        """The fast route that will sum these terms across the ranks, whose call this counts."""
        rows, _, width = terms.shape
        nbytes = rows * width * dtype.itemsize
        fitting = [route for route in self.routes if isinstance(route, AllReduce) and nbytes <= route.limit]
        if not fitting:
            return None
        if prefer_fused:
            fitting.sort(key=lambda route: not route.fused)
        route = fitting[0]
        copies = self.size if route.shots == 1 else 2
        self._count(route.name, terms, hops=route.shots, nbytes=copies * nbytes)
        return route

    def _library_sum(self, ops: Ops, terms: Terms, dtype: torch.dtype) -> Terms:
        """All ranks' terms, as one part."""
        terms = ops.sum_terms(terms, dtype)[:, None]
        self.all_reduce(terms)
        return terms

    def _route_for_all_to_all(self, xs: Sequence[Tensor]) -> AllToAll | None:
        """The fast route that will carry these tensors [size, any width], whose call this counts."""
        if len(xs) > MAX_TENSORS or any(x.shape[1] * x.itemsize % 4 for x in xs):
            return None
        nbytes = _nbytes(xs)
        for route in self.routes:
            if isinstance(route, AllToAll) and 0 < nbytes <= route.limit:
                self._count(route.name, xs[0], hops=1, nbytes=nbytes)
                return route
        return None

    def _library(self, message: Tensor, nbytes: int) -> Collectives | None:
        """The library, whose call this counts, or None if there is nothing to move."""
        if self.size == 1:
            return None
        self._count(self.plain, message, hops=0, nbytes=nbytes)
        if message.is_meta:
            return None
        assert self.collectives is not None
        return self.collectives

    def _count(self, route: str, message: Tensor, hops: int, nbytes: int) -> None:
        self.add_traffic(hops, nbytes)
        if not message.is_meta:
            self.calls[route] += 1

    def add_traffic(self, hops: int, nbytes: int) -> None:
        """No hops is a call of the library. `nbytes` come from all ranks alike, and this rank's own cross no link."""
        from_peers = nbytes * (self.size - 1) // self.size
        self.traffic = self.traffic.plus(Traffic(hops=hops, calls=0 if hops else 1, bytes=from_peers))


def _terms_for(route: AllReduce, ops: Ops, terms: Terms, dtype: torch.dtype) -> Terms:
    """The terms in a form that the route's kernel takes."""
    if terms.dtype != dtype or (terms.shape[1] > 1 and not route.fused):
        return ops.sum_terms(terms, dtype)[:, None]
    return terms


def _nbytes(tensors: Sequence[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)
