"""Keeps each request going when its replica is lost, unless the request is what brings replicas down."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, contextmanager

from msgspec.structs import replace

from braid.api.backend import Unavailable
from braid.config import Config
from braid.deployments.mailbox import Mailbox
from braid.deployments.switchboard import Switchboard
from braid.deployments.wire import STATUS_S
from braid.protocol import Output, Request

log = logging.getLogger(__name__)

SUSPECT_LOSSES = 2
TRIAL_TOKENS = 16
MAX_LOSSES = 4
QUARANTINE_S = 600.0


class Streams:
    """A request caught in a second loss may be the cause, so it goes on trial: such requests restart one at a time,
    and one that is lost again before it is well under way is refused. So are its copies, since clients retry."""

    def __init__(self, config: Config, board: Switchboard) -> None:
        self._config, self._board = config, board
        self._admitted = 0
        self._trial = asyncio.Lock()
        self._quarantine: list[tuple[Request, float]] = []  # Each with the time of its release.

    @contextmanager
    def admission(self, sequences: int) -> Iterator[None]:
        if self._board.fleet.overloaded(self._admitted, self._config.max_queued_requests):
            raise Unavailable(f"The queue is full (max_queued_requests is {self._config.max_queued_requests}).")
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        seed = request.sampling.seed
        sampling = replace(request.sampling, seed=secrets.randbits(63) if seed is None else seed)
        attempt = replace(request, sampling=sampling, generated=list(request.generated))
        cached_tokens, losses = None, 0
        while not self._quarantined(request):
            async with AsyncExitStack() as stack:
                mailbox, guilty = await self._start(stack, attempt, suspect=losses >= SUSPECT_LOSSES)
                while output := await mailbox.take():
                    if cached_tokens is None:
                        cached_tokens, attempt = output.cached_tokens, replace(attempt, prompt_logprobs=None)
                    output.id, output.cached_tokens, output.replica = request.id, cached_tokens, mailbox.replica
                    attempt.generated.extend(output.tokens)
                    last = output.finish is not None
                    yield output
                    if last:
                        return
            assert mailbox.lost is not None
            if not mailbox.lost.started:
                await asyncio.sleep(STATUS_S)
                continue
            losses += 1
            log.warning("request %r lost its replica (loss %d): %s", request.id, losses, mailbox.lost.reason)
            if guilty:
                self._quarantine.append((_likeness(request), time.monotonic() + QUARANTINE_S))
                break
            if losses == MAX_LOSSES or not self._config.resume_timeout_s:
                cause = mailbox.lost.reason.partition(":")[0]  # The rest may quote another client's request.
                raise Unavailable(f"The engine that ran this request was lost: {cause}.")
        refusal = f"Engines kept failing on this request, so it is refused for {QUARANTINE_S:g} s"
        yield Output(request.id, finish="error", error=refusal)

    def _quarantined(self, request: Request) -> bool:
        self._quarantine = [(held, until) for held, until in self._quarantine if until > time.monotonic()]
        return any(held == _likeness(request) for held, _ in self._quarantine)

    async def _start(self, stack: AsyncExitStack, attempt: Request, suspect: bool) -> tuple[Mailbox, bool]:
        """Send it to a replica, until `stack` closes. Also returns whether it was lost during its trial."""
        await self._board.await_replica()  # Suspects wait together, or each would wait out the limit in its turn.
        if not suspect:
            return stack.enter_context(self._board.dispatch(attempt)), False
        async with self._trial:
            await self._board.await_replica()
            mailbox = stack.enter_context(self._board.dispatch(attempt))
            await mailbox.fill(TRIAL_TOKENS)
        return mailbox, mailbox.lost is not None


def _likeness(request: Request) -> Request:
    """Equal for a request and its retry, which has another id and may have another seed."""
    return replace(request, id="", sampling=replace(request.sampling, seed=0))
