"""Compiles each new grammar in a child process before an engine sees it.

A small grammar can keep the compiler busy for minutes, or overflow its stack, which ends the process. Here that costs
one child. The child runs this file as a script, so the file imports nothing from Braid.
"""

import asyncio
import json
import resource
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

CPU_S = 3.0
MEMORY_BYTES = 4 << 30
STACK_BYTES = 2 << 20  # A quarter of an engine thread's, so that what passes here has room there.
REMEMBERED = 4096

_threads = ThreadPoolExecutor(4, "braid-trial")
_own = threading.local()  # Each thread keeps one child, which ends when its input closes.


class Trials:
    def __init__(self, special: dict[str, int]) -> None:
        """`special`: the tokens that a grammar may name."""
        self._special = json.dumps(special)
        self._passed: OrderedDict[bytes, None] = OrderedDict()

    async def problem_in(self, grammar: str) -> str:
        """Empty if there is none."""
        key = sha256(grammar.encode()).digest()
        if key not in self._passed:
            job = [self._special, grammar, CPU_S]
            if problem := await asyncio.get_running_loop().run_in_executor(_threads, _ask, job):
                return problem
        self._passed[key] = None
        self._passed.move_to_end(key)
        if len(self._passed) > REMEMBERED:
            self._passed.popitem(last=False)
        return ""


def _ask(job: object) -> str:
    child: subprocess.Popen[bytes] | None = getattr(_own, "child", None)
    if child is None or child.poll() is not None:
        pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
        child = _own.child = subprocess.Popen(command, stdin=pipe, stdout=pipe)
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(json.dumps(job).encode() + b"\n")
        child.stdin.flush()
    if answer := child.stdout.readline():
        return json.loads(answer)
    child.communicate()
    if child.returncode >= 0:  # Not a signal, so not the grammar's doing.
        raise ChildProcessError
    return "it is too complex"


class _Bytes:
    """A vocabulary of the special tokens and single bytes, which is all that compiling needs."""

    def __init__(self, special: dict[str, int]) -> None:
        self._first = max(special.values(), default=-1) + 1
        self.tokens = [b""] * self._first + [bytes([byte]) for byte in range(256)] + [b"<end>"]
        for text, token in special.items():
            self.tokens[token] = text.encode()
        self.eos_token_id, self.bos_token_id = len(self.tokens) - 1, None
        self.special_token_ids = [*special.values(), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._first + byte for byte in text]


@lru_cache(maxsize=1)
def _tokenizer(special: str) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(json.loads(special))), slices=[])


def _serve() -> None:
    for line in sys.stdin.buffer:
        special, grammar, seconds = json.loads(line)
        tokenizer = _tokenizer(special)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # A grammar that matches nothing fails only here.
        problem = matcher.get_error().partition("\n")[0][:300]
        del matcher
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(problem), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is already lower, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_serve).result()
