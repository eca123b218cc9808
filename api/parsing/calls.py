"""Separates content from tool calls as text arrives. However the text is split, the pieces join to the same."""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from braid.api.dialects.events import Kind, Piece
from braid.api.dialects.schema import Json
from braid.api.parsing.arguments import NON_STRINGS, may_fit, typed, types_of
from braid.api.parsing.formats import CallFormat, Tagged

T = TypeVar("T")
Reading = Generator[None, None, T]  # Yields when it needs more text.
MARKUP_CHARS = 512  # Markup that has not matched within this many characters is not markup.
_PROSE = r"(?=\s*[^\s<{]+\s+[^\s<])"  # Two plain words after an opener: it was only mentioned.
_JSON_MARKS = re.compile(r'\\.?|["{}<`]', re.S)


def undecided(text: str, markers: Sequence[str]) -> int:
    """Where the tail of `text` begins that may yet grow into a marker."""
    cut = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), cut)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, cut)
        cut = at if at >= 0 else cut
    return cut


class CallParser:
    def __init__(self, form: CallFormat, schemas: dict[str, Json], *, parallel: bool = True) -> None:
        self.calls = 0
        self.broken = False  # Whether a call was left unfinished.
        self.surplus = False  # Whether a second call began where only one is allowed. Nothing more is read.
        self._form, self._schemas, self._parallel = form, schemas, parallel
        self._text, self._gap = "", ""  # Unread text; newlines that are dropped if a call follows.
        self._after_call = self._ended = self._cut = False
        self._pieces: list[Piece] = []
        self._reader = self._read()

    def feed(self, text: str) -> list[Piece]:
        self._text += text
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, *, cut: bool) -> list[Piece]:
        """`cut`: the model did not end by itself, so an open call stays open and half its markup is dropped."""
        self._ended, self._cut = True, cut
        return self.feed("")

    def _read(self) -> Reading[None]:
        form = self._form
        while (yield from self._until((form.opener,), self._content)):
            head = yield from self._expect(form.name_pattern, _PROSE)
            if head is None and self._ended and self._cut and len(self._text) < MARKUP_CHARS:
                return
            if not (head and head.lastgroup):
                self._content(form.opener)
                continue
            while head and head.lastgroup:
                if self.calls and not self._parallel:
                    self.surplus = True
                    return
                closed = yield from self._call(head["name"])
                head = None
                if closed and form.section[1]:
                    head = yield from self._expect(form.name_pattern, rf"\s*{form.closer}")
                    closed = head is not None
                if not closed and not (yield from self._until((form.closer,), lambda _: None)):
                    return
        if not self._cut or self._text.isascii():  # Half of DeepSeek's opener cannot be ordinary text.
            self._content(self._text)
        self._emit("content", self._gap)

    def _call(self, name: str) -> Reading[bool]:
        """Reads from after the name. Returns whether the call's closing markup was there."""
        self.calls += 1
        self._gap, self._after_call = "", True
        self._emit("call", name)
        if tagged := self._form.tagged:
            return (yield from self._tagged(tagged, self._schemas.get(name, {})))
        whole = yield from self._json()
        self.broken |= not whole
        return whole and (yield from self._expect(self._form.end_pattern)) is not None

    def _tagged(self, tags: Tagged, parameters: Json) -> Reading[bool]:
        lead = "{"
        while (found := (yield from self._expect(tags.key_pattern, self._form.end_pattern))) and found.lastgroup:
            self._emit("arguments", f"{lead}{json.dumps(found['key'], ensure_ascii=False)}: ")
            lead = ", "
            declared = {"true": frozenset[str](), "false": NON_STRINGS}.get(found.groupdict().get("string", ""))
            if not (yield from self._value(tags, types_of(parameters, found["key"]) if declared is None else declared)):
                break
        else:
            if found or (self._ended and not self._cut and not self._text.strip()):
                self._emit("arguments", "{}" if lead == "{" else "}")
                return found is not None
        self.broken = True
        return False

    def _value(self, tags: Tagged, types: frozenset[str]) -> Reading[bool]:
        """A value is held only while it may be something other than a string."""
        held, streaming = "", False

        def take(text: str) -> None:
            nonlocal held, streaming
            held += text
            if not streaming and not may_fit(held[:64], types):
                streaming = True
                self._emit("arguments", '"')
            if streaming:
                self._emit("arguments", json.dumps(held, ensure_ascii=False)[1:-1])
                held = ""

        while end := (yield from self._until(tags.value_ends, take)):
            # The value may spell its own end marker. The real one comes before a key or the call's end.
            followed = yield from self._peek(tags.key_pattern, self._form.end_pattern)
            if followed or (self._ended and not self._cut and not self._text.strip()):
                self._emit("arguments", '"' if streaming else typed(held, types))
                return True
            if self._ended and tags.value_ends[-1] not in self._text:
                break  # What follows may be half of the next markup.
            take(end)
        return False

    def _json(self) -> Reading[bool]:
        """Passes one JSON object through as it is written."""
        if not self._text.startswith("{"):
            self._emit("arguments", "{}")
            return True
        depth, quoted = 0, False
        while True:
            cut, whole = len(self._text), None
            for mark in _JSON_MARKS.finditer(self._text):
                if mark[0] == "\\":  # What it escapes has not arrived.
                    cut = mark.start()
                elif mark[0] == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += {"{": 1, "}": -1}.get(mark[0], 0)
                    if depth == 0 or mark[0] in "<`":
                        cut, whole = mark.end() if depth == 0 else mark.start(), depth == 0
                        break
            self._emit("arguments", self._text[:cut])
            self._text = self._text[cut:]
            if whole is not None or self._ended:
                return bool(whole)
            yield

    def _until(self, markers: Sequence[str], take: Callable[[str], None]) -> Reading[str]:
        """Hands over the text before the first marker, then skips and returns it. Empty if the text ends first."""
        while True:
            text = self._text
            if hits := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
                at, marker = min(hits)
                self._text = text[at + len(marker) :]
                take(text[:at])
                return marker
            cut = undecided(text, markers)
            self._text = text[cut:]
            take(text[:cut])
            if self._ended:
                return ""
            yield

    def _expect(self, *patterns: str) -> Reading[re.Match[str] | None]:
        """Consumes the markup that comes next. None, with nothing consumed, if something else does."""
        if found := (yield from self._peek(*patterns)):
            self._text = self._text[found.end() :]
        return found

    def _peek(self, *patterns: str) -> Reading[re.Match[str] | None]:
        while True:
            for pattern in patterns:
                if found := re.match(pattern, self._text[:MARKUP_CHARS]):
                    return found
            if self._ended or len(self._text) >= MARKUP_CHARS:
                return None
            yield

    def _content(self, text: str) -> None:
        text = text.lstrip() if self._after_call else text
        if body := text.rstrip("\n"):
            self._emit("content", self._gap + body)
            self._gap, self._after_call = "", False
        self._gap += text[len(body) :]

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))


def trailing_calls(text: str, form: CallFormat, schemas: dict[str, Json], *, parallel: bool) -> list[Piece]:
    """Reasoning that ended the turn without closing: the whole calls at its very end are real ones."""
    blocks: list[list[Piece]] = []
    end = len(text)
    while (start := text.rfind(form.opener, 0, end)) >= 0:
        parser = CallParser(form, schemas, parallel=parallel)
        pieces = parser.feed(text[start:end]) + parser.finish(cut=False)
        if parser.broken or any(piece.kind == "content" for piece in pieces):
            break
        blocks.insert(0, pieces)
        end = start
    calls = [piece for block in (blocks if parallel else blocks[:1]) for piece in block]
    return [Piece("reasoning", text[:end]), *calls] if end else calls
