"""Lets a request that may be poisonous start alone on a replica, so that a loss can be laid at its door."""

import asyncio

STARTING_TOKENS = 16  # A request that brings a replica down is expected to do so again within this many.


class Gate:
    """A suspect waits until all that started before it are under way, and nothing starts until it is too.

    The engine takes requests in turn anyway, so this adds little to their wait.
    """

    def __init__(self) -> None:
        self.on_trial: str | None = None
        self._starting: set[str] = set()
        self._turn, self._clear = asyncio.Lock(), asyncio.Event()
        self._clear.set()

    async def enter(self, name: str, suspect: bool) -> None:
        async with self._turn:
            if suspect or self.on_trial:
                await self._clear.wait()
            self.on_trial = name if suspect else None
            self._starting.add(name)
            self._clear.clear()

    def leave(self, name: str) -> None:
        """It is under way, or has ended. Saying so again does nothing."""
        self._starting.discard(name)
        if not self._starting:
            self.on_trial = None
            self._clear.set()
