"""Each session's latest turn, kept to say why the next one missed the prefix cache."""

from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from braid.protocol import EngineInfo, Ids, Output, Request, packed

KEPT_TOKENS = 16 << 20  # In about 64 MB.
TURN_TOKENS = 256  # What a turn's bookkeeping is counted as.
_STRIDE = 4096

Reason = Literal["hit", "diverged", "evicted", "other_replica", "not_cached", "unknown"]
_DETAILS: dict[Reason, str] = {
    "hit": "The prompt agrees with the last turn of this session that this ingress served, and reused it",
    "diverged": "The prompt parts from the last turn of this session that this ingress served",
    "evicted": "The replica that ran the earlier turn no longer held all that matched",
    "other_replica": "The earlier turn ran on another replica",
    "not_cached": "Prefix caching is off, or prompt_logprobs bypassed it",
    "unknown": "This ingress knows no earlier turn of this session: there was none, another ingress served it, "
    "it was forgotten, or the request names no session",
}


class Explanation(Struct, frozen=True):
    reason: Reason
    detail: str
    matched_tokens: int | None = None
    diverged_in: str | None = None


@dataclass(frozen=True, eq=False)
class Turn:
    tokens: Ids  # The prompt, then the answer.
    prompt_tokens: int
    replica: str


Compare = Callable[[Turn | None, Output], Awaitable[None]]


class Sessions:
    """A turn is compared only with the one that it replaces. So whoever has a session's key, salt and id still gets
    only one guess at each of its turns."""

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()  # Oldest first.
        self._tokens = 0

    async def watch(
        self, session: bytes, request: Request, outputs: AsyncGenerator[Output, None], compare: Compare | None
    ) -> AsyncGenerator[Output, None]:
        """`outputs`, unchanged. The request becomes the session's turn at its first token, which awaits `compare`."""
        turn, generated, replica = None, list[int](), ""
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    generated += output.tokens
                    replica = output.replica
                    if turn is None and output.tokens:
                        earlier = self._swap(session, turn := Turn(request.prompt, len(request.prompt), replica))
                        if compare:
                            await compare(earlier, output)
                    yield output
        finally:
            if turn and self._turns.get(session) is turn:  # No engine has computed the last token.
                self._swap(session, Turn(turn.tokens + packed(generated[:-1]), turn.prompt_tokens, replica))

    def _swap(self, session: bytes, turn: Turn) -> Turn | None:
        if earlier := self._turns.pop(session, None):
            self._tokens -= len(earlier.tokens) + TURN_TOKENS
        self._turns[session] = turn
        self._tokens += len(turn.tokens) + TURN_TOKENS
        while self._tokens > KEPT_TOKENS:
            self._tokens -= len(self._turns.popitem(last=False)[1].tokens) + TURN_TOKENS
        return earlier


UNKNOWN = Explanation("unknown", _DETAILS["unknown"])
NOT_CACHED = Explanation("not_cached", _DETAILS["not_cached"])


def explain(
    earlier: Turn, request: Request, first: Output, info: EngineInfo, place: Callable[[int, int], str]
) -> Explanation:
    """`place` names the part of the request that holds a position, given the earlier turn's token there."""
    common = _common_length(earlier.tokens, request.prompt)
    # A prompt that stops short has diverged too, or one that ends in a guess would show whether the guess is right.
    diverged = common < len(earlier.tokens) and not common == len(request.prompt) == earlier.prompt_tokens
    at = min(common, len(request.prompt) - 1)

    def blocks(tokens: int) -> int:
        """As the cache counts. A finer count would let a caller test another's text token by token."""
        return max(tokens - 1, 0) // info.block_tokens * info.block_tokens

    due = matched = blocks(common)
    if info.saved_states:  # A recurrent model resumes only from the state after the prompt's last whole block.
        due = saved if (saved := blocks(earlier.prompt_tokens)) <= matched else 0
    reason: Reason = "diverged" if diverged else "hit"
    if first.cached_tokens < due:
        reason = "evicted" if first.replica == earlier.replica else "other_replica"
    return Explanation(reason, _DETAILS[reason], matched, place(at, earlier.tokens[at]) if diverged else None)


def _common_length(old: Ids, new: Ids) -> int:
    most, at = min(len(old), len(new)), 0
    while at + _STRIDE <= most and old[at : at + _STRIDE] == new[at : at + _STRIDE]:
        at += _STRIDE
    return next((index for index in range(at, most) if old[index] != new[index]), most)
