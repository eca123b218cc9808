"""Keeps each request going when its replica is lost, unless the request is what brings replicas down."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack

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


class Streams:
    """A request caught in a second loss may be the cause, so it goes on trial: such requests restart one at a time,
    and one that is lost again before it is well under way fails."""

    def __init__(self, config: Config, board: Switchboard) -> None:
        self._config, self._board = config, board
        self._open = 0
        self._trial = asyncio.Lock()

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        if self._board.fleet.overloaded(self._open, self._config.max_queued_requests):
            raise Unavailable(f"The queue is full (max_queued_requests is {self._config.max_queued_requests}).")
        seed = request.sampling.seed
        sampling = replace(request.sampling, seed=secrets.randbits(63) if seed is None else seed)
        attempt = replace(request, sampling=sampling, generated=list(request.generated))
        cached_tokens, losses = None, 0
        self._open += 1
        try:
            while True:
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
                if guilty or losses == MAX_LOSSES or not self._config.resume_timeout_s:
                    raise Unavailable(f"The engine that ran this request was lost: {mailbox.lost.reason}.")
        finally:
            self._open -= 1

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
