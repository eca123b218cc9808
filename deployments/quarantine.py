"""Starts a request that may crash engines alone on a replica, so that the next crash shows whether it is the cause."""

import asyncio
from typing import NamedTuple

from msgspec.structs import replace

from braid.protocol import Request, Stats

STARTING_TOKENS = 16  # A request that brings a replica down is expected to do so again within this many.


class _Held(NamedTuple):
    request: Request
    suspect: bool
    turn: asyncio.Event


class Quarantine:
    """A suspect waits until all that started before it are under way, and nothing starts until it is too.

    Requests that are held meanwhile pass in the engine's own order: by priority, then by arrival.
    """

    def __init__(self) -> None:
        self._isolated: str | None = None  # The id of the suspect that is starting.
        self._starting: set[str] = set()  # Those that the engine has, and that have made fewer than STARTING_TOKENS.
        self._held: dict[str, _Held] = {}

    async def enter(self, request: Request, suspect: bool) -> None:
        """`leave` must follow, even if this is cancelled."""
        held = self._held[request.id] = _Held(request, suspect, asyncio.Event())
        self._admit()
        await held.turn.wait()

    def leave(self, request_id: str) -> None:
        """It is under way, or has ended. Saying so again does nothing."""
        if self._held.pop(request_id, None) or request_id in self._starting:
            self._starting.discard(request_id)
            if request_id == self._isolated:
                self._isolated = None
            self._admit()

    def culprit(self, engine: Stats) -> str | None:
        """Who is blamed if the engine is lost now. A suspect that may still be in its queue has done nothing."""
        return None if engine.waiting else self._isolated

    def with_held_requests(self, engine: Stats) -> Stats:
        """The engine's stats, with the held requests among those that wait."""
        tokens = sum(len(held.request.prompt) + len(held.request.generated) for held in self._held.values())
        return replace(engine, waiting=engine.waiting + len(self._held), waiting_tokens=engine.waiting_tokens + tokens)

    def _admit(self) -> None:
        while self._held and not self._isolated:
            request, suspect, turn = min(self._held.values(), key=lambda held: held.request.priority)
            if suspect and self._starting:
                return
            del self._held[request.id]
            self._isolated = request.id if suspect else None
            self._starting.add(request.id)
            turn.set()
