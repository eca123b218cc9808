"""Where parsing, templates and tokenising run: off the event loop, which is busy with other requests' tokens."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

THREADS = 8  # Enough that a few long, cold prompts leave room for the rest.
LARGE_BODY_THREADS = 2  # A body takes several times its size while it is worked on.

has_large_body = ContextVar("has_large_body", default=False)  # Set in each request's task.
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Abandoned(BaseException):
    """Nobody awaits this work any longer. Like a cancellation, it passes through `except Exception`."""


class WorkerThreads:
    """Large bodies have threads of their own, so that they wait only for each other."""

    def __init__(self) -> None:
        self._usual = ThreadPoolExecutor(THREADS, "braid-input")
        self._large = ThreadPoolExecutor(LARGE_BODY_THREADS, "braid-input-large")

    async def run(self, work: Callable[[*Args], T], *args: *Args) -> T:
        threads = self._large if has_large_body.get() else self._usual
        context = copy_context()
        abandoned = threading.Event()
        context.run(_abandoned.set, abandoned)
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, lambda: context.run(work, *args))
        finally:
            abandoned.set()


def stop_if_abandoned() -> None:
    """Long work calls this as it goes, since a thread cannot be cancelled."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise Abandoned
