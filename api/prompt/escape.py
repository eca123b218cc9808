"""Keeps a caller's text from becoming the tokens that give a prompt its structure."""

import re
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from braid.api.prompt import numbers

T = TypeVar("T")
# Put inside a token's spelling, it makes the tokenizer take that as plain text. No request can hold a lone surrogate.
BREAK = "\ud800"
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
                text = pattern.sub(lambda found: found[0] + BREAK, text)
        return text

    def value(self, value: T) -> T:
        """Every string in a JSON value, its keys too."""
        escaped = self.text(_ENCODER.encode(value).decode())
        return numbers.loads(escaped) if BREAK in escaped else value


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")
