"""Grammars as token masks, through llguidance. Only rank 0 runs this."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from braid.protocol import Request

Phase = Literal["may_reason", "reasoning", "matching", "ended"]


class Constraint:
    """One request's place in its grammar. Both methods raise ValueError if the matcher fails."""

    def __init__(self, matcher: LLMatcher, rewinds: bool, tokenizer: LLTokenizer, request: Request) -> None:
        self._matcher = matcher
        self._rewinds = rewinds
        self._eos = tokenizer.eos_token
        self._size = -(-tokenizer.vocab_size // 32) * 4  # A mask's bytes.
        self._ends = request.stop_token_ids or (self._eos,)  # A request that ignores its end pads with it.
        self._thinking = thinking = request.sampling.thinking
        self._phase: Phase = "matching"
        if thinking:
            self._phase = "reasoning" if thinking.open else "may_reason"
        # A turn that ended inside its reasoning would escape the grammar.
        self._reasoning_mask = bytearray(b"\xff" * self._size)
        if thinking:
            for token in {self._eos, *self._ends} - {thinking.end_token}:
                _forbid(self._reasoning_mask, token)
        self.advance(request.generated)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._phase = self._take(self._matcher, self._phase, token)

    def masks(self, drafts: Sequence[int]) -> bytes:
        """What may come next, and after each draft: a bit an id, in whole int32s. The state stays as it is."""
        # Rolling back takes microseconds, whereas a copy grows with the text: 4 ms at 10,000 tokens.
        matcher = self._matcher if self._rewinds or not drafts else self._matcher.deep_copy()
        phase = self._phase
        consumed = 0  # Drafts that the matcher has taken.
        masks = [self._mask(matcher, phase)]
        for draft in drafts:
            if _allows(masks[-1], draft):
                before = phase
                phase = self._take(matcher, phase, draft)
                if phase == "matching" and before != "reasoning":
                    consumed += 1
            else:  # It cannot be sampled, so the rows behind it are never used.
                phase = "ended"
            masks.append(self._mask(matcher, phase))
        if consumed and self._rewinds:
            matcher.rollback(consumed)
            _check(matcher)
        return b"".join(masks)

    def _take(self, matcher: LLMatcher, phase: Phase, token: int) -> Phase:
        if self._thinking and phase == "reasoning":
            return "matching" if token == self._thinking.end_token else phase
        if self._thinking and phase == "may_reason" and token == self._thinking.start_token:
            return "reasoning"
        if phase == "ended" or (token in self._ends and matcher.is_accepting()):
            return "ended"
        matcher.consume_token(token)
        _check(matcher)
        return "matching"

    def _mask(self, matcher: LLMatcher, phase: Phase) -> bytes | bytearray:
        if phase == "reasoning":
            return self._reasoning_mask
        mask = bytearray(self._size if phase == "ended" else matcher.compute_bitmask()[: self._size])
        _check(matcher)
        _forbid(mask, self._eos)  # The request's own ends take its place.
        extra = list(self._ends) if phase == "ended" or matcher.is_accepting() else []
        if self._thinking and phase == "may_reason":
            extra.append(self._thinking.start_token)
        for token in extra:
            _allow(mask, token)
        return mask


class Grammars:
    """Compiles on threads, during which llguidance frees the GIL, and keeps the latest results."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._file = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._threads = ThreadPoolExecutor(4, "grammar")
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def compile(self, request: Request) -> Future[Constraint]:
        """The request's constraint, past `request.generated`. The future fails only with ValueError."""
        return self._threads.submit(self._constraint, request)

    def preload(self) -> None:
        """Read the tokenizer now, which the first grammar would otherwise do. That holds the GIL for a second or so."""
        with suppress(ValueError):  # Each request with a grammar will report it.
            self._load()

    def _constraint(self, request: Request) -> Constraint:
        matcher, rewinds = self._compiled(request.sampling.grammar)
        return Constraint(matcher.deep_copy(), rewinds, self._load(), request)

    def _compile(self, grammar: str) -> tuple[LLMatcher, bool]:
        """A matcher at its start, and whether it can roll back: `stop=` and `max_tokens=` rules cannot."""
        matcher = LLMatcher(self._load(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        first = int.from_bytes(matcher.compute_bitmask(), "little")  # A grammar that matches nothing fails only here.
        _check(matcher)
        probe = matcher.deep_copy()
        allowed_token = first.bit_length() - 1
        return matcher, probe.consume_token(allowed_token) and probe.rollback(1)

    def _load(self) -> LLTokenizer:
        with self._loading:
            if self._tokenizer is None:
                try:
                    tokenizer = LLTokenizer(self._file.read_text("utf-8"), n_vocab=self._vocab_size)
                except (OSError, ValueError) as error:
                    raise ValueError(f"grammars need the checkpoint's tokenizer.json: {_cause(error)}") from error
                if not tokenizer.is_special_token(tokenizer.eos_token):
                    raise ValueError("grammars need an end-of-text token, and none was found in tokenizer.json")
                self._tokenizer = tokenizer
            return self._tokenizer


def _allows(mask: bytes | bytearray, token: int) -> bool:
    return bool(mask[token // 8] & (1 << token % 8))


def _allow(mask: bytearray, token: int) -> None:
    mask[token // 8] |= 1 << token % 8


def _forbid(mask: bytearray, token: int) -> None:
    mask[token // 8] &= ~(1 << token % 8)


def _cause(error: OSError | ValueError) -> object:
    """Without the file's path, since clients see this."""
    return error.strerror if isinstance(error, OSError) else error


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:300]
        raise ValueError(f"the grammar failed: {cause}")
