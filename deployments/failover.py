"""Keeps each request going when its replica is lost, unless the request is what brings replicas down."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from braid.api.backend import STOPPED, Unavailable
from braid.config import Config
from braid.deployments.output_collector import OutputCollector
from braid.deployments.replica_client import ReplicaClient
from braid.deployments.wire import STATUS_S
from braid.protocol import Output, Request, packed

log = logging.getLogger(__name__)

SUSPECT_LOSSES = 2  # From here on a request starts alone; see `quarantine`.
REFUSED_LOSSES = 6  # Reached at once by a request that is lost while it starts alone.
MAX_LOSSES_A_TRY = 4  # Then the client gets a 503, and may try again.
REMEMBERED_S = 3600.0


class _Losses(NamedTuple):
    total: int
    expires_at: float


class LossHistory:
    """The losses that unfinished requests were caught in. A client's retry, with any id and seed, inherits them."""

    def __init__(self) -> None:
        self._known: dict[bytes, _Losses] = {}  # Oldest first.

    def of(self, request: Request) -> int:
        now = time.monotonic()
        for digest in list(takewhile(lambda digest: self._known[digest].expires_at <= now, self._known)):
            del self._known[digest]
        if not self._known:  # As nearly always, which spares hashing the prompt.
            return 0
        record = self._known.get(_digest(request))
        return record.total if record else 0

    def raise_to(self, request: Request, losses: int) -> None:
        digest = _digest(request)
        if earlier := self._known.pop(digest, None):
            losses = max(losses, earlier.total)
        self._known[digest] = _Losses(losses, time.monotonic() + REMEMBERED_S)

    def clear(self, request: Request) -> None:
        self._known.pop(_digest(request), None)


def _digest(request: Request) -> bytes:
    rest = replace(request, id="", prompt=packed(), sampling=replace(request.sampling, seed=0))
    return sha256(repr(rest).encode() + request.prompt).digest()


class Failover:
    def __init__(self, config: Config, client: ReplicaClient) -> None:
        self._config, self._client = config, client
        self._admitted = 0
        self._history = LossHistory()

    @contextmanager
    def admission(self, sequences: int) -> Iterator[Callable[[], None]]:
        if self._client.fleet.overloaded(self._admitted, self._config.max_queued_requests):
            raise Unavailable(f"The queue is full (max_queued_requests is {self._config.max_queued_requests}).")

        def free() -> None:
            nonlocal sequences
            if sequences:
                sequences -= 1
                self._admitted -= 1

        self._admitted += sequences
        try:
            yield free
        finally:
            while sequences:
                free()

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        seed = request.sampling.seed
        sampling = replace(request.sampling, seed=secrets.randbits(63) if seed is None else seed)
        attempt = replace(request, sampling=sampling, generated=list(request.generated))
        cached_tokens = None
        losses = 0  # With those of the client's earlier tries.
        losses_this_try = 0
        while (losses := max(losses, self._history.of(request))) < REFUSED_LOSSES:
            if not self._client.fleet.live:
                await self._client.await_replica()
                continue  # A copy of it may have been lost meanwhile.
            with self._dispatch(request, attempt, losses) as collector:
                while output := await collector.get():
                    if cached_tokens is None:
                        cached_tokens = output.cached_tokens
                        attempt = replace(attempt, prompt_logprobs=None)  # They came with this output.
                    output.id = request.id
                    output.cached_tokens = cached_tokens
                    output.replica = collector.replica
                    attempt.generated.extend(output.tokens)
                    last = output.finish is not None
                    if last and losses:
                        self._history.clear(request)
                    yield output
                    if last:
                        return
            lost = collector.lost
            assert lost is not None
            if not lost.started:
                await asyncio.sleep(STATUS_S)
                continue
            losses_this_try += 1
            losses = REFUSED_LOSSES if lost.isolated else losses + 1
            self._history.raise_to(request, losses)
            log.warning("request %r lost its replica (loss %d): %s", request.id, losses_this_try, lost.reason)
            if losses < REFUSED_LOSSES and (losses_this_try == MAX_LOSSES_A_TRY or self._config.resume_timeout_s == 0):
                cause = lost.reason.partition(":")[0]  # The rest may quote another client's request.
                raise Unavailable(f"The engine that ran this request was lost: {cause}.")
        yield Output(
            request.id, finish="error", error="Engines kept failing on this request, so it is refused for an hour"
        )

    @contextmanager
    def _dispatch(self, request: Request, attempt: Request, losses: int) -> Iterator[OutputCollector]:
        """A request that reaches a stop string has finished too, though it ends by being cancelled."""
        try:
            with self._client.dispatch(attempt, suspect=losses >= SUSPECT_LOSSES) as collector:
                yield collector
        except asyncio.CancelledError as error:
            if losses and error.args == (STOPPED,):
                self._history.clear(request)
            raise
