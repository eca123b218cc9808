"""Separates content from tool calls as text arrives. However the text is split, the pieces join to the same."""

import json
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from braid.api.dialects.events import Kind, Piece
from braid.api.json_schema.branches import TYPES
from braid.api.parsing.arguments import ArgumentTypes, bare_value_as_json, may_be_typed, with_controls_escaped
from braid.api.parsing.formats import CallFormat, Tagged

T = TypeVar("T")
Reading = Generator[None, None, T]  # Yields when it needs more text.
MARKUP_CHARS = 512  # Markup that has not matched within this many characters is not markup.
_PROSE = r"(?=\s*[^\s<{]+\s+[^\s<])"  # Two plain words after an opener: it was only mentioned.
_JSON_MARKS = re.compile(r'\\.?|["{}<`\x00-\x1f]', re.S)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.S)
# Where the format says whether a value is a string.
_MARKED_TYPES = {"true": frozenset({"string"}), "false": TYPES - {"string"}}


@dataclass(frozen=True)
class CallOptions:
    """How a request's calls are read."""

    form: CallFormat
    tools: dict[str, ArgumentTypes]
    parallel: bool = True
    # The tools that may be called only as a grammar allows. It leaves no tag out, so none is supplied for them.
    guarded: frozenset[str] = frozenset()


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw


def partial_marker_start(text: str, markers: Sequence[str]) -> int:
    """Where the tail of `text` begins that may yet grow into a marker."""
    cut = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), cut)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, cut)
        cut = at if at >= 0 else cut
    return cut


class CallParser:
    def __init__(self, calling: CallOptions) -> None:
        self.calls = 0
        self.broken = False  # Whether a call was left unfinished.
        self.surplus = False  # Whether a second call began where only one is allowed. Nothing more is read.
        self._calling = calling
        self._form = calling.form
        self._text = ""  # Not yet read.
        self._gap = ""  # Newlines that are dropped if a call follows.
        self._after_call = False
        self._unchecked = False  # Whether a call has ended where a grammar would still have been inside its value.
        self._ended = False
        self._cut = False
        self._pieces: list[Piece] = []
        self._reader = self._read()

    def feed(self, text: str) -> list[Piece]:
        self._text += text
        next(self._reader, None)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def finish(self, *, cut: bool) -> list[Piece]:
        """`cut`: the model did not end by itself, so an open call stays open and half its markup is dropped."""
        self._ended = True
        self._cut = cut
        return self.feed("")

    def _read(self) -> Reading[None]:
        form = self._form
        while opener := (yield from self._until(form.openers, self._content)):
            if opener == form.opener and not form.opens_with_text:
                head = yield from self._expect(form.name_pattern, _PROSE)
                if head is None and self._ended and self._cut and len(self._text) < MARKUP_CHARS:
                    return
                if head is None and (yield from self._rewritten()):
                    head = yield from self._expect(form.name_pattern)
            else:
                head = yield from self._loosely_opened(opener)
            if not (head and head.lastgroup):
                self._content(opener)
                continue
            while head and head.lastgroup:
                if self.calls and not self._calling.parallel:
                    self.surplus = True
                    return
                if self._unchecked and head["name"] in self._calling.guarded:
                    self.broken = True
                    return
                closed = yield from self._call(head["name"])
                head = None
                if closed and form.section_end:
                    head = yield from self._expect(form.name_pattern, rf"\s*{form.closer}")
                    closed = head is not None
                if not closed and not (yield from self._until((form.closer,), lambda _: None)):
                    return
        if not self._cut or self._text.isascii():  # Half of DeepSeek's opener cannot be ordinary text.
            self._content(self._text)
        self._emit("content", self._gap)

    def _rewritten(self) -> Reading[bool]:
        """Respells a call in JSON whose name comes last, or whose arguments are a string. Returns whether it did."""
        form = self._form
        if form.tagged or form.section_end or not self._text[:MARKUP_CHARS].lstrip().startswith("{"):
            return False
        while form.closer not in self._text and not self._ended:
            yield
        body, closer, rest = self._text.partition(form.closer)
        try:
            call = msgspec.json.decode(body, type=_JsonCall)
            arguments = bytes(call.arguments).decode()
            if arguments.startswith('"'):
                arguments = msgspec.json.decode(arguments, type=str).strip()
        except (ValueError, RecursionError):
            return False
        known = call.name in self._calling.tools and call.name not in self._calling.guarded
        if not (closer and known and arguments.startswith("{")):
            return False
        self._text = form.written(call.name, arguments).removeprefix(form.opener) + rest
        return True

    def _loosely_opened(self, start: str) -> Reading[re.Match[str] | None]:
        """From after a start that may be text: a call's head, which is consumed, or None."""
        form = self._form
        calling = self._calling
        assert form.loose is not None
        self._text = start + self._text
        head = yield from self._peek(form.loose.pattern, form.loose.mismatch)
        name = head["name"] if head and head.lastgroup else None
        is_call = name in calling.tools and (start == form.opener or name not in calling.guarded)
        if is_call and form.loose.needs_closer:
            while form.closer not in self._text and not self._ended:
                yield
            before, closer, _ = self._text.partition(form.closer)
            is_call = bool(closer) and before.rstrip().endswith("}") and form.opener not in before
        self._text = self._text[head.end() if head and is_call else len(start) :]
        return head if is_call else None

    def _call(self, name: str) -> Reading[bool]:
        """Reads from after the name. Returns whether the call's closing markup was there."""
        self.calls += 1
        self._gap = ""
        self._after_call = True
        self._emit("call", name)
        if tags := self._form.tagged:
            return (yield from self._tagged(tags, name))
        whole = yield from self._json()
        self.broken |= not whole
        return whole and (yield from self._expect(self._form.end_pattern)) is not None

    def _tagged(self, tags: Tagged, name: str) -> Reading[bool]:
        types = self._calling.tools.get(name) or ArgumentTypes(None)
        guarded = name in self._calling.guarded
        written: set[str] = set()

        def expected(key: str) -> bool:
            return key not in written and (key in types.keys or not types.keys)

        while (found := (yield from self._expect(*self._after_value(tags)))) and found.lastgroup:
            key = found["key"]
            self._emit("arguments", f"{', ' if written else '{'}{json.dumps(key, ensure_ascii=False)}: ")
            written.add(key)
            own = _MARKED_TYPES[found["string"]] if tags.marks_strings else types.of(key)
            if not (yield from self._value(tags, own, None if guarded else expected)):
                break
        else:
            if found or self._turn_ends_with(self._form.last_pattern):
                self._emit("arguments", "}" if written else "{}")
                return found is not None
        self.broken = True
        return False

    def _after_value(self, tags: Tagged) -> tuple[str, ...]:
        """Patterns for the next key or the call's end."""
        return tags.key_pattern, tags.damaged_key_pattern, self._form.end_pattern

    def _value(self, tags: Tagged, types: frozenset[str], expected: Callable[[str], bool] | None) -> Reading[bool]:
        """A value is held only while it may be something other than a string.

        `expected` tells whether a key may come next. With it, the value's end may be missing.
        """
        held = ""
        streaming = False

        def take(text: str) -> None:
            nonlocal held, streaming
            held += text
            if not streaming and not may_be_typed(held[:64], types):
                streaming = True
                self._emit("arguments", '"')
            if streaming:
                self._emit("arguments", json.dumps(held, ensure_ascii=False)[1:-1])
                held = ""

        markers = tags.value_ends + (tags.after_open_value if expected else ())
        while marker := (yield from self._until(markers, take)):
            if marker not in tags.value_ends:
                assert expected is not None
                quoted = _inside_json_string(held) and not marker.startswith("\n")  # JSON's strings have one line.
                complete = not quoted and (yield from self._left_open(tags, marker, expected))
                self._unchecked |= complete and tags.before_key not in marker
            elif expected is None and _inside_json_string(held) and "string" not in types:
                complete = False  # The grammar wrote JSON here, and will finish it.
            else:
                # The value may spell its own end marker. The real one comes before a key or the call's end.
                followed = yield from self._peek(*self._after_value(tags))
                complete = followed is not None or self._turn_ends_with(self._form.last_pattern)
                if not complete and self._ended and tags.value_ends[-1] not in self._text:
                    break  # What follows may be half of the next markup.
            if complete:
                self._emit(
                    "arguments", '"' if streaming else bare_value_as_json(held, types, python_words=tags.python_words)
                )
                return True
            take(marker)
        return False

    def _left_open(self, tags: Tagged, marker: str, expected: Callable[[str], bool]) -> Reading[bool]:
        """Whether `marker`, met inside a value, begins the next argument or ends the call. If so it is left unread.

        Values may quote such markup. So the key must be one that is still expected, and the call's end must come last
        in the turn or before another call. Before other text, the call's end must have a line to itself, and the value
        must never be closed.
        """
        form = self._form
        self._text = marker + self._text
        before_call = f"(?=\\s*</)(?:{form.end_pattern})\\s*(?:{'|'.join(map(re.escape, form.openers))})"
        found = yield from self._peek(tags.key_pattern, before_call)
        if found and (not found.lastgroup or expected(found["key"])):
            return True
        if self._turn_ends_with(f"(?:{form.end_pattern})\\s*|{form.last_pattern}"):
            return True
        own_line = re.match(r"\n<[^<>\n]*>\n", self._text[:MARKUP_CHARS])
        if own_line and (yield from self._peek(form.end_pattern)) and (yield from self._never_closed(tags)):
            return True
        self._text = self._text.removeprefix(marker)
        return False

    def _never_closed(self, tags: Tagged) -> Reading[bool]:
        """Whether each end of a value in the rest of the turn belongs to a key that is also there."""
        key = f"\n{tags.before_key}"
        markers = (key, tags.value_ends[-1])
        pattern = re.compile("|".join(map(re.escape, markers)))
        open_values = 0
        at = 0
        while True:
            for found in pattern.finditer(self._text, at):
                open_values += 1 if found[0] == key else -1
                at = found.end()
                if open_values < 0:
                    return False
            if self._ended:
                return not self._cut
            at = max(at, partial_marker_start(self._text, markers))
            yield

    def _turn_ends_with(self, pattern: str) -> bool:
        """Whether the model ended by itself, and the unread text is just this."""
        return self._ended and not self._cut and re.fullmatch(pattern, self._text) is not None

    def _json(self) -> Reading[bool]:
        """Passes one JSON object through as it is written, but escapes the control characters in its strings."""
        if not self._text.startswith("{"):
            self._emit("arguments", "{}")
            return True
        depth = 0
        quoted = False
        while True:
            cut = len(self._text)
            whole = None
            written = ""
            start = 0  # Of the text that is not yet in `written`.
            for mark in _JSON_MARKS.finditer(self._text):
                if mark[0] == "\\":  # What it escapes has not arrived.
                    cut = mark.start()
                elif mark[0] == '"':
                    quoted = not quoted
                elif quoted and mark[0] < " ":
                    written += self._text[start : mark.start()] + with_controls_escaped(mark[0])
                    start = mark.end()
                elif not quoted:
                    depth += {"{": 1, "}": -1}.get(mark[0], 0)
                    if depth == 0 or mark[0] in "<`":
                        cut = mark.end() if depth == 0 else mark.start()
                        whole = depth == 0
                        break
            self._emit("arguments", written + self._text[start:cut])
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
            cut = partial_marker_start(text, markers)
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
            self._gap = ""
            self._after_call = False
        self._gap += text[len(body) :]

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))


def _inside_json_string(text: str) -> bool:
    return text.lstrip().startswith(("[", "{")) and '"' in _JSON_STRING.sub("", text)


def trailing_calls(text: str, calling: CallOptions) -> list[Piece]:
    """Reasoning that ended the turn without closing: the whole calls at its very end are real ones."""
    form = calling.form
    blocks: list[list[Piece]] = []
    end = len(text)
    while (start := max(text.rfind(opener, 0, end) for opener in form.openers)) >= 0:
        before = text[:start].rstrip()
        if not text.startswith(form.opener, start) and before.endswith(form.opener):
            start = len(before) - len(form.opener)
        parser = CallParser(calling)
        pieces = parser.feed(text[start:end]) + parser.finish(cut=False)
        if parser.broken or any(piece.kind == "content" for piece in pieces):
            break
        blocks.insert(0, pieces)
        end = start
    calls = [piece for block in (blocks if calling.parallel else blocks[:1]) for piece in block]
    return [Piece("reasoning", text[:end]), *calls] if end else calls
