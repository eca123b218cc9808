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
from braid.deployments.mailbox import Mailbox
from braid.deployments.replica_client import ReplicaClient
from braid.deployments.wire import STATUS_S
from braid.protocol import Output, Request, packed

log = logging.getLogger(__name__)

SUSPECT_STRIKES = 2  # From here on a request starts alone; see `quarantine`.
REFUSED_STRIKES = 6  # Reached at once by a request that is lost while it starts alone.
MAX_LOSSES = 4  # For one try of the client's.
REMEMBERED_S = 3600.0


class _Record(NamedTuple):
    strikes: int
    lapses_at: float


class Strikes:
    """The losses that unfinished requests were caught in. A client's retry, with any id and seed, inherits them."""

    def __init__(self) -> None:
        self._held: dict[bytes, _Record] = {}  # Oldest first.

    def of(self, request: Request) -> int:
        now = time.monotonic()
        for digest in list(takewhile(lambda digest: self._held[digest].lapses_at <= now, self._held)):
            del self._held[digest]
        if not self._held:  # As nearly always, which spares hashing the prompt.
            return 0
        record = self._held.get(_digest(request))
        return record.strikes if record else 0

    def raise_to(self, request: Request, strikes: int) -> None:
        digest = _digest(request)
        if earlier := self._held.pop(digest, None):
            strikes = max(strikes, earlier.strikes)
        self._held[digest] = _Record(strikes, time.monotonic() + REMEMBERED_S)

    def forgive(self, request: Request) -> None:
        self._held.pop(_digest(request), None)


def _digest(request: Request) -> bytes:
    rest = replace(request, id="", prompt=packed(), sampling=replace(request.sampling, seed=0))
    return sha256(repr(rest).encode() + request.prompt).digest()


class Streams:
    def __init__(self, config: Config, client: ReplicaClient) -> None:
        self._config, self._client = config, client
        self._admitted = 0
        self._strikes = Strikes()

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
        cached_tokens, losses, strikes = None, 0, 0
        while (strikes := max(strikes, self._strikes.of(request))) < REFUSED_STRIKES:
            if not self._client.fleet.live:
                await self._client.await_replica()
                continue  # A copy of it may have been lost meanwhile.
            with self._dispatch(request, attempt, strikes) as mailbox:
                while output := await mailbox.take():
                    if cached_tokens is None:
                        cached_tokens = output.cached_tokens
                        attempt = replace(attempt, prompt_logprobs=None)  # They came with this output.
                    output.id = request.id
                    output.cached_tokens = cached_tokens
                    output.replica = mailbox.replica
                    attempt.generated.extend(output.tokens)
                    last = output.finish is not None
                    if last and strikes:
                        self._strikes.forgive(request)
                    yield output
                    if last:
                        return
            lost = mailbox.lost
            assert lost is not None
            if not lost.started:
                await asyncio.sleep(STATUS_S)
                continue
            losses += 1
            strikes = REFUSED_STRIKES if lost.on_trial else strikes + 1
            self._strikes.raise_to(request, strikes)
            log.warning("request %r lost its replica (loss %d): %s", request.id, losses, lost.reason)
            if strikes < REFUSED_STRIKES and (losses == MAX_LOSSES or self._config.resume_timeout_s == 0):
                cause = lost.reason.partition(":")[0]  # The rest may quote another client's request.
                raise Unavailable(f"The engine that ran this request was lost: {cause}.")
        yield Output(
            request.id, finish="error", error="Engines kept failing on this request, so it is refused for an hour"
        )

    @contextmanager
    def _dispatch(self, request: Request, attempt: Request, strikes: int) -> Iterator[Mailbox]:
        """A request that reaches a stop string has finished too, though it ends by being cancelled."""
        try:
            with self._client.dispatch(attempt, suspect=strikes >= SUSPECT_STRIKES) as mailbox:
                yield mailbox
        except asyncio.CancelledError as error:
            if strikes and error.args == (STOPPED,):
                self._strikes.forgive(request)
            raise
