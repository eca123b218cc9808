"""All that the HTTP layer needs from whatever runs the engines."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from typing import Protocol

from braid.protocol import EngineInfo, Output, Profile, Request, ResetPrefixCache

STOPPED = "stopped"  # The message of the cancellation that ends a request whose text is complete, as at a stop string.


class Unavailable(Exception):
    """No engine can take or finish the request now. The client is told to retry, and is shown the message."""


class Backend(Protocol):
    def admission(self, sequences: int) -> AbstractContextManager[Callable[[], None]]:
        """Holds places in the queue for all of one HTTP request, so that none fails halfway. Raises `Unavailable`.

        Its value gives back one place.
        """

    def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """The request's outputs, up to the one with `finish`. Closing the generator aborts the request.

        An output whose finish is "error" is the engine refusing this request. Raises `Unavailable`.
        """

    async def info(self) -> EngineInfo:
        """Cached. May wait for a first replica, and may raise `Unavailable`."""

    async def healthy(self) -> bool: ...

    def idle_s(self) -> float:
        """The time since any engine finished a step."""

    async def metrics(self, key_name: str | None) -> bytes:
        """Every metric that the caller with this key may see, as Prometheus text."""

    async def control(self, command: ResetPrefixCache | Profile) -> None:
        """Hands the command to every engine."""
