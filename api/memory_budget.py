"""Bounds what all of an ingress's requests hold together: their bodies, and the answers that clients have not read."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from braid.api import limits
from braid.api.backend import Unavailable


class MemoryBudget:
    def __init__(self) -> None:
        self.body_bytes = 0
        self.unread_bytes = 0
        self.blocked: set[MemoryAccount] = set()  # Those whose client is not taking what is sent.

    @contextmanager
    def account(self) -> Iterator["MemoryAccount"]:
        account = MemoryAccount(self)
        try:
            yield account
        finally:
            self.body_bytes -= account.body_bytes
            account.close()


class MemoryAccount:
    """One HTTP request's share."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._closed = False
        self._sending_since = 0.0
        self.body_bytes = 0
        self.unread_bytes = 0
        self.disconnect: Callable[[], object] = lambda: None

    @property
    def large(self) -> bool:
        return self.body_bytes > limits.LARGE_BODY_BYTES

    @property
    def blocked_s(self) -> float:
        return time.monotonic() - self._sending_since if self in self._budget.blocked else 0.0

    def add_body(self, size: int) -> None:
        """Refuses rather than waits, since Serve reads a body whether or not anyone takes it.

        Large bodies get half of the room, so that they cannot shut the others out.
        """
        self.body_bytes += size
        self._budget.body_bytes += size
        room = limits.ALL_BODIES_BYTES // 2 if self.large else limits.ALL_BODIES_BYTES
        if size and self._budget.body_bytes > room:
            raise Unavailable("The server holds too many request bodies to take this one now.")

    def add_unread(self, size: int) -> None:
        """`size` is negative for what has been sent. Over the limit, the clients furthest behind are cut off."""
        if self._closed:
            return
        budget = self._budget
        self.unread_bytes += size
        budget.unread_bytes += size
        while budget.unread_bytes > limits.ALL_UNREAD_BYTES and budget.blocked:
            slowest = max(budget.blocked, key=lambda account: account.unread_bytes)
            if not slowest.unread_bytes:
                break
            slowest.close()
            slowest.disconnect()

    def begin_send(self) -> None:
        if not self._closed:
            self._sending_since = time.monotonic()
            self._budget.blocked.add(self)

    def end_send(self) -> None:
        self._budget.blocked.discard(self)

    def close(self) -> None:
        self._budget.unread_bytes -= self.unread_bytes
        self.unread_bytes = 0
        self._closed = True
        self.end_send()
