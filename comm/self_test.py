"""A short run of each route, on sums that BF16 holds exactly, against the group's plain collectives."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from braid.comm.group import AllReduce, AllToAll, Group, Partial, Route
from braid.ops.streams import FUSED_STREAMS, Mix
from braid.ops.table import Ops
from braid.ops.tensors import BLOCK, AttentionState, Norm

Case = Callable[[Group], Sequence[Tensor]]  # Its first result must be exact, and so must any of integers.

LARGE_CASES = 2  # A route's first cases are at its limit, and the rest are small.
ROUNDS = 8
TOLERANCES = 0, 2**-6, 2**-2  # For a case's results in turn: exact, two steps of BF16, two steps of FP8.
HOLD_CYCLES = 100_000_000  # About 50 ms, in which the host queues every round.


class TrialCall(NamedTuple):
    group: Group  # With one route.
    case: Case
    wanted: Sequence[Tensor]


class SelfTest:
    """Making one runs the plain collectives, so that a rank that stalls in `run` cannot leave them out of step."""

    def __init__(self, plain: Group, routes: Sequence[Route], width: int, device: torch.device) -> None:
        self._device = device
        self._own = torch.Generator(device).manual_seed(plain.rank)
        self._shared = torch.Generator(device).manual_seed(plain.size)
        self._singly: list[TrialCall] = []
        small = []
        for route in routes:
            cases = self._sums(route, width) if isinstance(route, AllReduce) else self._all_to_alls(route, plain.size)
            if isinstance(route, AllToAll) and route.heads:
                cases = chain(cases, self._heads(route, plain.size))
            calls = [TrialCall(plain.with_routes([route]), case, wanted=case(plain)) for case in cases]
            self._singly += calls
            small += calls[LARGE_CASES:]
        self._queued = random.Random(0).sample(small * ROUNDS, len(small) * ROUNDS)  # The same order on every rank.
        self._abandoned = False

    def run(self) -> int:
        """Raises unless every result is right. Returns a checksum of the results that ranks must share to the bit.

        Each case runs singly. The small ones then run back to back, as in a step, where a rank can get a call ahead.
        """
        calls = self._singly + self._queued
        singly = len(self._singly)
        cuda = self._device.type == "cuda"
        outputs = []
        checksum = 0
        for turn, (group, case, _) in enumerate(calls):  # Checks wait: a rank that left early would stall the others.
            if self._abandoned:
                return checksum
            if cuda and turn == singly:  # Python launches more slowly than these kernels run.
                torch.cuda._sleep(HOLD_CYCLES)
            outputs.append(case(group))
            if cuda and (turn < singly or turn == len(calls) - 1):
                torch.cuda.current_stream().synchronize()
        for (group, _, wanted), results in zip(calls, outputs, strict=True):
            [route] = group.routes
            for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
                slack = TOLERANCES[number] if got.is_floating_point() else 0
                if not (torch.allclose(got, want, rtol=slack, atol=slack / 16) if slack else torch.equal(got, want)):
                    raise RuntimeError(f"{route.name} and {group.plain} disagree on {list(got.shape)} values")
                if isinstance(route, AllReduce):
                    checksum = zlib.crc32(got.view(torch.uint8).cpu().numpy().data, checksum)
        return checksum

    def abandon(self) -> None:
        self._abandoned = True

    def _sums(self, route: AllReduce, width: int) -> Iterator[Case]:
        """The largest message fills each half of the buffer, and small ones then show whether it was emptied."""
        most = route.limit // (2 * width)
        norm = Norm(self._integers(self._shared, width).bfloat16(), 1e-5)
        for rows, parts, first, fp8 in (
            (most, 1, False, False),
            (most, 1, True, False),
            (1, 3, False, True),
            (3, 1, False, False),
        ):
            terms = self._integers(self._own, min(rows, most), parts, width).bfloat16()
            residual = None if first else self._integers(self._shared, len(terms), width).bfloat16()
            yield partial(_add_norm, terms, residual, norm, fp8 and width % BLOCK == 0)
        rows = min(2, most)
        streams = self._integers(self._shared, rows, FUSED_STREAMS, width).bfloat16()
        post = self._integers(self._shared, rows, FUSED_STREAMS).float()
        carry = self._integers(self._shared, rows, FUSED_STREAMS, FUSED_STREAMS).float()
        yield partial(_update_streams, streams, self._integers(self._own, rows, 1, width).bfloat16(), Mix(post, carry))

    def _all_to_alls(self, route: Route, size: int) -> Iterator[Case]:
        most = route.limit // (4 * size)
        for shapes in [(size, most)], [(1, most)], [(size, 1)], [(size, 2 * min(8, most // 4)), (size, 2)]:
            xs = [self._integers(self._own, *shape, bound=2**31 - 1).expand(size, -1) for shape in shapes]
            yield partial(_all_to_all, xs)

    def _heads(self, route: Route, size: int) -> Iterator[Case]:
        for rows in (1, 3):
            if 2 * rows * size * BLOCK <= route.limit:
                terms = self._integers(self._own, rows, 2, BLOCK).bfloat16()
                out = self._integers(self._own, rows, 1, size, BLOCK).bfloat16()
                yield partial(
                    _exchange_heads, terms, AttentionState(out, self._integers(self._own, rows, 1, size).float())
                )

    def _integers(self, generator: torch.Generator, *shape: int, bound: int = 4) -> Tensor:
        return torch.randint(-bound, bound + 1, shape, generator=generator, dtype=torch.int32, device=self._device)


def _add_norm(terms: Tensor, residual: Tensor | None, norm: Norm, fp8: bool, group: Group) -> list[Tensor]:
    out, stream = group.add_norm(Ops(), Partial(terms), residual, norm, fp8)
    if out.codes is None or out.scales is None:
        return [stream, out.values]
    return [stream, out.values, out.codes.float() * out.scales.T.repeat_interleave(BLOCK, 1)]


def _update_streams(streams: Tensor, terms: Tensor, mix: Mix, group: Group) -> list[Tensor]:
    return [group.update_streams(Ops(), streams, Partial(terms), mix)]


def _all_to_all(xs: list[Tensor], group: Group) -> list[Tensor]:
    """Each is [ranks, width]. Those that are expanded over the ranks are gathered."""
    if xs[0].stride(0) == 0:
        return group.all_gather_many(*(x[0] for x in xs))
    return group.all_to_all_many(*xs)


def _exchange_heads(terms: Tensor, attended: AttentionState, group: Group) -> list[Tensor]:
    merged, _ = group.reduce_heads(Ops(), attended, terms.dtype, fp8=False)
    return [group.gather_heads(Ops(), terms, terms.dtype), merged.values]
