"""What Messages and Responses share: an answer is a row of blocks, and only the last is open."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import msgspec

from braid.api.dialects.events import Delta, Kind
from braid.api.dialects.schema import Json

_EXACT = msgspec.json.Decoder(Json, float_hook=msgspec.Raw)


@dataclass
class ContentBlock:
    kind: Kind  # A call's arguments belong to its block.
    name: str = ""  # Of the tool.
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def arguments(self) -> Json | None:
        """None for a call that was cut short or is malformed. Numbers are encoded again as they were written."""
        try:
            return _EXACT.decode(self.text)
        except (ValueError, RecursionError):
            return None


class BlockWriter(ABC):
    """Turns deltas into the opening, growing and closing of blocks. Each method returns server-sent events."""

    def __init__(self) -> None:
        self._block: ContentBlock | None = None
        self._last = Delta(0)
        self._begun = False

    def delta(self, delta: Delta) -> bytes:
        self._last = delta
        events = [self._begin_once()]
        for kind, text in delta.pieces:
            if self._block is None or kind == "call" or kind not in (self._block.kind, "arguments"):
                if self._block:
                    events.append(self._close(self._block, last=False))
                self._block = ContentBlock(kind, text if kind == "call" else "")
                events.append(self._open(self._block))
            if kind != "call":
                self._block.texts.append(text)
                events.append(self._grow(self._block, text))
        if delta.finish and self._block:
            events.append(self._close(self._block, last=True))
        return b"".join(events)

    def _begin_once(self) -> bytes:
        begun = self._begun
        self._begun = True
        return b"" if begun else self._begin()

    @abstractmethod
    def _begin(self) -> bytes: ...
    @abstractmethod
    def _open(self, block: ContentBlock) -> bytes: ...
    @abstractmethod
    def _grow(self, block: ContentBlock, text: str) -> bytes: ...
    @abstractmethod
    def _close(self, block: ContentBlock, *, last: bool) -> bytes: ...
