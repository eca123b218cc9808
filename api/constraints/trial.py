"""Compiles each new grammar in a child process before an engine sees it.

A grammar can keep the compiler busy for a long time, or overflow its stack, which ends the process. Here that costs
one child. The child runs this file as a script, so the file imports nothing from Braid.
"""

import asyncio
import json
import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

CPU_S = 3.0
QUICK_S = 0.1  # A grammar that needs longer starts again on other threads, so that small ones do not wait for it.
MEMORY_BYTES = 4 << 30
STACK_BYTES = 2 << 20  # A quarter of an engine thread's, so that what passes here has room there.
REMEMBERED_CHARS = 16 << 20
ENTRY_CHARS = 1024  # What an entry is counted as, besides its converted grammar.
TOO_COMPLEX = "it is too complex"
# Otherwise llguidance tokenises fixed text itself, and fails where that text spells a special token.
NO_FORCING = '\n%llguidance {"no_forcing": true}'

_quick = ThreadPoolExecutor(4, "braid-trial")
_slow = ThreadPoolExecutor(2, "braid-slow-trial")
_own = threading.local()  # Each thread keeps one child, which ends when its input closes.


class BadGrammar(Exception):
    pass


class Trial(NamedTuple):
    """What a child is asked."""

    special: str  # The special tokens, as JSON.
    grammar: str
    cpu_s: float
    texts: tuple[str, ...]  # Each must fit the grammar.


class Verdict(NamedTuple):
    problem: str = ""  # Empty if the grammar compiles.
    converted: str = ""  # Its Lark, if it was GBNF.


class TrialCompiler:
    def __init__(self, special: dict[str, int]) -> None:
        """`special`: the tokens that a grammar may name."""
        self._special = json.dumps(special)
        self._known = LRUCache[bytes, Verdict](REMEMBERED_CHARS, lambda verdict: ENTRY_CHARS + len(verdict.converted))

    async def compile(self, grammar: str) -> str:
        """A Lark or GBNF grammar as Lark that compiles. Raises `BadGrammar`."""
        key = sha256(grammar.encode()).digest()
        verdict = self._known.get(key)
        if verdict is None:
            verdict = await self._tried(grammar)
            with suppress(ValueError):  # It is larger than the whole cache.
                self._known[key] = verdict
        if verdict.problem:
            raise BadGrammar(verdict.problem)
        return (verdict.converted or grammar) + NO_FORCING

    async def check_texts(self, grammar: str, texts: list[str]) -> None:
        """Raises `BadGrammar` unless a grammar that has passed allows each of them."""
        if problem := (await self._tried(grammar.removesuffix(NO_FORCING), *texts)).problem:
            raise BadGrammar(problem)

    async def _tried(self, grammar: str, *texts: str) -> Verdict:
        loop = asyncio.get_running_loop()
        for threads, cpu_s in ((_quick, min(QUICK_S, CPU_S)), (_slow, CPU_S)):
            verdict = await loop.run_in_executor(threads, _ask, Trial(self._special, grammar, cpu_s, texts))
            if verdict.problem != TOO_COMPLEX:
                return verdict
        raise BadGrammar(TOO_COMPLEX)  # Not remembered, since a busy machine may be the cause.


def _ask(trial: Trial) -> Verdict:
    child: subprocess.Popen[bytes] | None = getattr(_own, "child", None)
    if child is None or child.poll() is not None:
        pipe = subprocess.PIPE
        command = [sys.executable, "-P", __file__]
        child = _own.child = subprocess.Popen(command, stdin=pipe, stdout=pipe)
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(json.dumps(trial).encode() + b"\n")
        child.stdin.flush()
    if answer := child.stdout.readline():
        return Verdict(*json.loads(answer))
    child.communicate()
    if child.returncode >= 0:  # Not a signal, so not the grammar's doing.
        raise ChildProcessError
    return Verdict(TOO_COMPLEX)


class _Bytes:
    """A vocabulary of the special tokens and single bytes, which is all that compiling needs."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special = special
        self._first = max(special.values(), default=-1) + 1
        self.tokens = [b""] * self._first + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        for text, token in special.items():
            self.tokens[token] = text.encode()
        self.eos_token_id = len(self.tokens) - 1
        self.bos_token_id = None
        self.special_token_ids = [*special.values(), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._first + byte for byte in text]

    def encode(self, text: str) -> list[int]:
        """The spelling of a special token becomes that token."""
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        tokens = []
        for part in re.split(f"({spellings})", text):
            tokens += [self._special[part]] if part in self._special else self(part.encode())
        return tokens


@lru_cache(maxsize=1)
def _vocabulary(special: str) -> _Bytes:
    return _Bytes(json.loads(special))


@lru_cache(maxsize=1)
def _tokenizer(special: str) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_vocabulary(special)), slices=[])


def _compile(grammar: str, tokenizer: LLTokenizer, texts: list[list[int]]) -> Verdict:
    try:
        lark = any_to_lark(grammar)
    except Exception:  # The GBNF reader raises many kinds.
        return Verdict("it is neither Lark nor GBNF")
    matcher = LLMatcher(tokenizer, lark + NO_FORCING, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # A grammar that matches nothing fails only here.
    for number, tokens in enumerate(texts):
        reader = matcher.deep_copy()
        if not (reader.consume_tokens(tokens) and reader.is_accepting()):
            return Verdict(f"number {number + 1} is not allowed")
    problem = matcher.get_error().partition("\n")[0][:300]
    return Verdict(problem, converted="" if lark is grammar else lark)


def _serve() -> None:
    for line in sys.stdin.buffer:
        trial = Trial(*json.loads(line))
        tokenizer = _tokenizer(trial.special)
        signal.setitimer(signal.ITIMER_PROF, trial.cpu_s)  # Its signal ends the process.
        texts = [_vocabulary(trial.special).encode(text) for text in trial.texts]
        verdict = _compile(trial.grammar, tokenizer, texts)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is already lower, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_serve).result()
