"""Where one request's outputs wait for its reader."""

import asyncio

from braid.deployments.wire import Lost
from braid.protocol import Output


class OutputCollector:
    """Outputs that the reader has not taken merge into one, which then costs a single chunk."""

    def __init__(self, replica: str) -> None:
        self.replica = replica
        self.lost: Lost | None = None
        self.finished = False
        self._received = 0
        self._unread: Output | None = None
        self._ready = asyncio.Event()

    @property
    def has_output(self) -> bool:
        return self._received > 0

    def put(self, number: int, output: Output) -> None:
        """Does not wake the reader: the ingress chooses when."""
        if self.lost:
            return
        if number != self._received:
            return self.mark_lost(Lost("some of its outputs did not arrive"))
        self._received += 1
        self.finished = output.finish is not None
        if self._unread is None:
            self._unread = output
        else:
            self._unread.tokens += output.tokens
            self._unread.logprobs += output.logprobs
            self._unread.finish = output.finish
            self._unread.error = output.error
            self._unread.fault = output.fault

    def abort(self, reason: str) -> None:
        """End the request here, though its replica lives."""
        if not self.finished:
            self.put(self._received, Output("", finish="abort", error=reason))
            self.wake()

    def mark_lost(self, lost: Lost) -> None:
        if not (self.finished or self.lost):
            self.lost = lost
            self.wake()

    def wake(self) -> None:
        self._ready.set()

    async def get(self) -> Output | None:
        """None once the request is lost and all that came before has been taken."""
        while not (self.lost or self.finished or self._unread):
            self._ready.clear()
            await self._ready.wait()
        output, self._unread = self._unread, None
        return output
