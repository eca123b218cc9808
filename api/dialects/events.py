"""The one stream of events, which each dialect writes in its own way."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from braid.protocol import Logprob

Kind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    """Final text. A "call" holds a tool's whole name, and the "arguments" after it join to its JSON."""

    kind: Kind
    text: str


class Delta(Struct):
    """What is new in one choice. Its last delta has `finish`."""

    index: int
    pieces: list[Piece] = []
    tokens: list[int] = []
    logprobs: list[Logprob] = []
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_reason: str | int | None = None  # The caller's stop string or stop token that matched.


class Usage(Struct):
    prompt: int
    cached: int = 0
    completion: int = 0
    reasoning: int = 0


def joined(pieces: Sequence[Piece]) -> list[Piece]:
    """The same text in the fewest pieces."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in pieces:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        else:
            runs.append((kind, [text]))
    return [Piece(kind, "".join(texts)) for kind, texts in runs]


def merged(deltas: Sequence[Delta]) -> Delta:
    """All of one choice's deltas as one."""
    last = deltas[-1]
    return Delta(
        last.index,
        joined([piece for delta in deltas for piece in delta.pieces]),
        [token for delta in deltas for token in delta.tokens],
        [logprob for delta in deltas for logprob in delta.logprobs],
        last.finish,
        last.stop_reason,
    )
