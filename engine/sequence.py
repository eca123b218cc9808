"""One request as the engine holds it."""

from dataclasses import dataclass, field
from typing import Self

from braid.engine.plan import StepResult
from braid.protocol import Ids, Logprob, Output, Request, packed


@dataclass(eq=False)
class Sequence:
    request: Request
    arrival_order: int
    arrived: float
    max_len: int  # The most tokens that it may reach, its prompt included.
    tokens: Ids
    block_hashes: list[bytes] = field(default_factory=list)  # Of its whole blocks, for the prefix cache.
    drafts: list[int] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None  # A list while they are being computed.
    cached_tokens: int | None = None  # None until its first chunk.
    queued_s: float = 0.0  # From its arrival to its first chunk. Only its first output reports it.

    # While it waits, these are as of its last match against the cache.
    uncomputed: int = 0  # Tokens that its prefill has yet to compute.
    long: bool = False  # See `Policy.long_tokens`.
    returning: bool = False  # Most of the blocks that it needs hold a cached context that nobody is using.
    needed_blocks: int = 0
    matched_at: float = 0.0

    queued_at: float = 0.0  # When it last joined the queue.
    blocked: bool = False  # When it last tried to start, it did not fit.
    reserving: bool = False  # It is blocked, and has waited long enough to reserve the blocks that come free.
    starved: bool = False  # It has waited too long, and is never passed over again.
    backfilled: bool = False  # It started ahead of a request that is reserving.

    @classmethod
    def of(cls, request: Request, arrival_order: int, arrived: float, max_model_len: int) -> Self:
        max_len = min(len(request.prompt) + request.max_tokens, max_model_len)
        sequence = cls(request, arrival_order, arrived, max_len, packed(request.prompt) + packed(request.generated))
        if request.prompt_logprobs is not None and not request.generated:
            sequence.prompt_logprobs = []
        return sequence

    @property
    def answering(self) -> bool:
        """Whether its client has had tokens, and so sees any wait as a pause in the answer."""
        return len(self.tokens) > len(self.request.prompt)

    @property
    def preemption_key(self) -> tuple[bool, int, int]:
        """The highest is preempted first."""
        return not self.starved, self.request.priority, self.arrival_order

    def extend(self, result: StepResult) -> Output:
        """Take a step's tokens, as far as a stop token or the limit."""
        if result.error:
            return Output(self.request.id, finish="error", error=result.error, fault=True)
        output = Output(self.request.id, cached_tokens=self.cached_tokens or 0, queued_s=self.queued_s)
        for token in result.tokens:
            self.tokens.append(token)
            output.tokens.append(token)
            if token in self.request.stop_token_ids:
                output.finish = "stop"
            elif len(self.tokens) == self.max_len:
                output.finish = "length"
            if output.finish:
                break
        output.logprobs = result.logprobs[: len(output.tokens)]
        output.prompt_logprobs = self.prompt_logprobs or []
        self.drafts = result.drafts
        self.prompt_logprobs = None
        self.queued_s = 0.0
        return output
