"""One sequence's tokens as text: whole characters, reasoning, stop strings, then tool calls."""

import codecs
from dataclasses import dataclass

from braid.api.dialects.events import Delta, Piece, Usage, joined
from braid.api.dialects.schema import RequestOptions
from braid.api.parsing.calls import CallOptions, CallParser, partial_marker_start, trailing_calls
from braid.api.prompt.tokenizer import Tokenizer
from braid.protocol import Output, Thinking


@dataclass(frozen=True)
class ParseOptions:
    """What to look for in a request's output. Completions look for nothing."""

    thinking: Thinking | None = None
    show_reasoning: bool = True
    calling: CallOptions | None = None  # None: no tool may be called.
    markers: frozenset[int] = frozenset()  # Special tokens that the parser must see.
    verbatim: bool = False  # The caller's constraint shapes the answer, so even its leading newlines count.
    json_or_calls: bool = False  # The answer is one or the other, so markup inside the JSON is only text.


class ChoiceParser:
    def __init__(
        self, index: int, tokenizer: Tokenizer, options: RequestOptions, parsing: ParseOptions, usage: Usage
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._usage = usage
        self._options = options
        self._parsing = parsing
        self._stops = [options.stop] if isinstance(options.stop, str) else options.stop
        self._hidden = tokenizer.special - parsing.markers if options.skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._calls = parsing.calling and CallParser(parsing.calling)
        self._may_be_json = parsing.json_or_calls  # Until the answer's first visible character.
        self._reasoning = bool(parsing.thinking and parsing.thinking.open)
        self._may_open = parsing.thinking is not None  # Until the first visible text.
        self._trim = parsing.thinking is not None and not parsing.verbatim  # Newlines that frame the markers.
        self._held = ""  # In reasoning, a call that may be only a thought; after it, the start of a stop string.
        self._matched: str | None = None
        self._count = 0
        self._pieces: list[Piece] = []

    def feed(self, output: Output) -> Delta:
        """A stop string ends the delta at the token that completed it, whatever else the output held."""
        delta = Delta(self._index)
        tokens = output.tokens if self._options.max_tokens != 0 else []
        end_token = tokens[-1] if tokens and output.finish == "stop" else None
        used = 0
        halted = False
        for used, token in enumerate(tokens, 1):
            self._count += 1
            if used < len(tokens) or end_token is None or self._options.include_stop_str_in_output:
                self._token(token)
            halted = self._matched is not None or bool(self._calls and self._calls.surplus)
            if halted:
                break
        self._usage.completion += used
        delta.tokens = tokens[:used]
        delta.logprobs = output.logprobs[:used]
        if halted or output.finish:
            at_limit = not halted and (output.finish == "length" or self._options.max_tokens == 0)
            self._finish(delta, None if halted else end_token, at_limit=at_limit)
        pieces = self._pieces
        self._pieces = []
        if not self._parsing.show_reasoning:
            pieces = [piece for piece in pieces if piece.kind != "reasoning"]
        delta.pieces = joined(pieces) if len(pieces) > 1 else pieces
        return delta

    def _finish(self, delta: Delta, end_token: int | None, *, at_limit: bool) -> None:
        """Flushes what was held, and says in `delta` why the choice has ended."""
        is_eos = end_token in self._tokenizer.end_ids and not self._options.ignore_eos
        stop_token = end_token if not is_eos and end_token in self._options.stop_token_ids else None
        called = self._flush(cut=at_limit or stop_token is not None or self._matched is not None)
        delta.stop_reason = self._matched or stop_token
        if at_limit:
            delta.finish = "length"
        elif not called or delta.stop_reason is not None:
            delta.finish = "stop"
        elif self._calls and self._calls.broken:  # Half a call, just as if it had run out of tokens.
            delta.finish = "length"
        else:
            delta.finish = "tool_calls"

    def _token(self, token: int) -> None:
        thinking = self._parsing.thinking
        if thinking and self._may_open and token == thinking.start_token:
            self._reasoning = True
            self._may_open = False
            self._held = ""
        elif thinking and self._reasoning and token == thinking.end_token:
            self._emit_reasoning(self._held + self._utf8.decode(b"", final=True))
            self._reasoning = False
            self._may_open = False
            self._held = ""
        else:
            self._usage.reasoning += self._reasoning
            if token not in self._hidden and (text := self._utf8.decode(self._tokenizer.bytes_of(token))):
                self._text(text)

    def _text(self, text: str) -> None:
        if self._may_open and text.strip():
            self._may_open = False
        if self._reasoning:
            self._think(text)
            return
        if self._trim:
            text = text.lstrip("\n")
        if text:
            self._trim = False
            self._answer(self._before_stop(text) if self._stops else text)

    def _think(self, text: str) -> None:
        """From a call's opener on, reasoning is held: only its end shows whether the call is a real one."""
        self._held += text
        cut = len(self._held)
        if calling := self._parsing.calling:
            openers = calling.form.openers
            starts = [start for opener in openers if (start := self._held.find(opener)) >= 0]
            cut = min(starts) if starts else partial_marker_start(self._held, openers)
        self._emit_reasoning(self._held[:cut])
        self._held = self._held[cut:]

    def _before_stop(self, new: str) -> str:
        """The text that is now known to come before any stop string."""
        old = len(self._held)
        text = self._held + new
        if self._count > self._options.min_tokens:
            hits = [(at, stop) for stop in self._stops if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0]
            if hits:
                at, self._matched = min(hits, key=lambda hit: (hit[0] + len(hit[1]), hit[0]))
                self._held = ""
                return text[: at + len(self._matched) * self._options.include_stop_str_in_output]
        cut = partial_marker_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def _answer(self, text: str) -> None:
        if self._calls and self._may_be_json and text.strip():
            self._may_be_json = False
            if not text.lstrip().startswith("<"):  # As every opener does, and no JSON.
                self._pieces += self._calls.finish(cut=False)
                self._calls = None
        if self._calls:
            self._pieces += self._calls.feed(text)
        elif text:
            self._pieces.append(Piece("content", text))

    def _emit_reasoning(self, text: str) -> None:
        if text:
            self._pieces.append(Piece("reasoning", text))

    def _flush(self, *, cut: bool) -> bool:
        """Releases all that was held. Returns whether the choice called a tool."""
        parsing = self._parsing
        if self._matched is None and (rest := self._utf8.decode(b"", final=True)):
            self._text(rest)
        if not self._reasoning:
            self._answer(self._held)
            self._pieces += self._calls.finish(cut=cut) if self._calls else []
            return bool(self._calls and self._calls.calls)
        if parsing.calling and not cut:
            pieces = trailing_calls(self._held, parsing.calling)
            self._pieces += pieces
            return any(piece.kind == "call" for piece in pieces)
        self._emit_reasoning(self._held)
        return False
