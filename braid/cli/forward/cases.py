"""The steps that `braid bench forward` can time, as they are written on its command line."""

import re
from typing import NamedTuple

from braid.config import ConfigError, count_tokens

ROOM = 1024  # Positions that a request may gain while it is timed.
_COUNT, _CONTEXT = r"([1-9]\d*k?)", r"(\d+[km]?)"


class Case(NamedTuple):
    """Decoding requests, a prompt's chunk, or both in one step."""

    name: str
    requests: int = 0
    context: int = 0
    rows: int = 0  # Of the chunk.
    depth: int = 0  # The tokens before the chunk.

    @classmethod
    def parse(cls, name: str) -> "Case":
        decode, prefill = f"{_COUNT}x{_CONTEXT}", f"{_COUNT}@{_CONTEXT}"
        for pattern in (f"{decode}()()", f"()(){prefill}", rf"{decode}\+{prefill}"):
            if found := re.fullmatch(pattern, name.lower()):
                return cls(name, *(int(str(count_tokens(number or 0))) for number in found.groups()))
        raise ConfigError(
            f"'{name}' is neither REQUESTSxCONTEXT, such as 16x32k, nor ROWS@CONTEXT, such as 8k@32k, "
            "nor the two joined by +"
        )

    @property
    def lengths(self) -> list[int]:
        """The most tokens that each of its sequences comes to hold. The chunk's is last."""
        return [self.context + ROOM] * self.requests + [self.depth + self.rows + ROOM] * bool(self.rows)
