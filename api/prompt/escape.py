"""Keeps a caller's text from becoming the tokens that give a prompt its structure."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from braid.api.prompt import numbers

T = TypeVar("T")
# Put inside a token's spelling, it makes the tokenizer take that as plain text. No request can hold a lone surrogate.
BREAK = "\ud800"
WINDOW_CHARS = 64 << 10  # One substitution holds the GIL, and an object for each match.
_ENCODER = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.text))


class Escaper:
    def __init__(self, spellings: Iterable[str]) -> None:
        rests: dict[str, list[str]] = {}
        for spelling in spellings:
            rests.setdefault(spelling[0], []).append(re.escape(spelling[1:]))
        self._patterns = {first: re.compile(f"{re.escape(first)}(?={'|'.join(rest)})") for first, rest in rests.items()}

    def text(self, text: str) -> str:
        for first, pattern in self._patterns.items():
            if first in text:
                text = BREAK.join((first + BREAK).join(pattern.split(window)) for window in _windows(pattern, text))
        return text

    def value(self, value: T) -> T:
        """Every string in a JSON value, its keys too."""
        escaped = self.text(_ENCODER.encode(value).decode())
        return numbers.loads(escaped) if BREAK in escaped else value


def _windows(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    """Each but the last ends with a match."""
    start = 0
    while found := pattern.search(text, start + WINDOW_CHARS):
        yield text[start : found.end()]
        start = found.end()
    yield text[start:]


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")
