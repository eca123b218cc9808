"""One request as the engine holds it, and the checks that it must pass first."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from braid.engine.plan import StepResult
from braid.protocol import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, MAX_TOP_LOGPROBS, Ids, Logprob, Output, Request, packed


@dataclass(eq=False)
class Sequence:
    request: Request
    number: int  # In the order of arrival.
    arrived: float
    limit: int  # The most tokens that it may reach, its prompt included.
    tokens: Ids
    block_hashes: list[bytes] = field(default_factory=list)  # Of its whole blocks, for the prefix cache.
    drafts: list[int] = field(default_factory=list)
    scores: list[Logprob] | None = None  # A list while its prompt is still being scored.
    cached_tokens: int | None = None  # None until its first chunk.
    queued_s: float = 0.0

    # While it waits, these are as of its last match against the cache.
    uncomputed: int = 0  # Tokens that its prefill has yet to compute.
    long: bool = False
    returning: bool = False  # Most of the blocks that it needs hold a cached context that nobody is using.
    needed_blocks: int = 0
    matched_at: float = 0.0

    queued_at: float = 0.0
    blocked: bool = False  # When it last tried to start, it did not fit.
    claiming: bool = False  # It is blocked, and has waited long enough to claim the blocks that come free.
    overdue: bool = False  # It has waited too long, and is never passed over again.
    passed_a_claim: bool = False

    @classmethod
    def of(cls, request: Request, number: int, arrived: float, max_model_len: int) -> Self:
        limit = min(len(request.prompt) + request.max_tokens, max_model_len)
        sequence = cls(request, number, arrived, limit, packed(request.prompt) + packed(request.generated))
        if request.prompt_logprobs is not None and not request.generated:
            sequence.scores = []
        return sequence

    @property
    def answering(self) -> bool:
        """Whether its client has had tokens, and so sees any wait as a pause in the answer."""
        return len(self.tokens) > len(self.request.prompt)

    @property
    def standing(self) -> tuple[bool, int, int]:
        """The highest is preempted first."""
        return not self.overdue, self.request.priority, self.number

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
            elif len(self.tokens) == self.limit:
                output.finish = "length"
            if output.finish:
                break
        output.logprobs, output.prompt_logprobs = result.logprobs[: len(output.tokens)], self.scores or []
        self.drafts, self.scores, self.queued_s = result.drafts, None, 0.0
        return output


def _below(tokens: Iterable[int], limit: int) -> bool:
    """Several times faster than min and max, which would hold up a step for a long prompt."""
    try:
        return bool(np.asarray(packed(tokens)).max() < limit)
    except ValueError:
        return False


def check(request: Request, vocab_size: int, max_model_len: int) -> None:
    """Raise ValueError for whatever could harm the step that it would share with others."""
    sampling, length = request.sampling, len(request.prompt) + len(request.generated)
    if not request.prompt:
        raise ValueError("the prompt is empty")
    if length >= max_model_len:
        raise ValueError(
            f"This model's maximum context length is {max_model_len} tokens. The prompt has {length}, "
            "which leaves no room for an answer."
        )
    thinking = sampling.thinking
    ids = {
        "prompt": request.prompt,
        "generated": request.generated,
        "stop_token_ids": request.stop_token_ids,
        "logit_bias": sampling.logit_bias,
        "allowed_token_ids": sampling.allowed_token_ids,
        "bad_words": [token for word in sampling.bad_words for token in word],
        "thinking": thinking and (thinking.start_token, thinking.end_token),
    }
    for name, tokens in ids.items():
        if tokens and not _below(tokens, vocab_size):
            raise ValueError(f"{name} has a token id outside the vocabulary (0 to {vocab_size - 1})")
    valid = {
        "max_tokens": request.max_tokens > len(request.generated),
        "min_tokens": 0 <= sampling.min_tokens < 2**31,
        "logprobs": 0 <= (request.logprobs or 0) <= MAX_TOP_LOGPROBS,
        "prompt_logprobs": 0 <= (request.prompt_logprobs or 0) <= MAX_TOP_LOGPROBS,
        "temperature": 0 <= sampling.temperature <= 1e6,
        "top_k": 0 <= sampling.top_k < 2**31,
        "top_p": 0 < sampling.top_p <= 1,
        "min_p": 0 <= sampling.min_p <= 1,
        "seed": -(2**63) <= (sampling.seed or 0) < 2**63,
        "presence_penalty": abs(sampling.presence_penalty) <= 1e6,
        "frequency_penalty": abs(sampling.frequency_penalty) <= 1e6,
        "repetition_penalty": 1e-6 <= sampling.repetition_penalty <= 1e6,
        "logit_bias": all(map(math.isfinite, sampling.logit_bias.values())),
        "allowed_token_ids": sampling.allowed_token_ids != (),
        "bad_words": len(sampling.bad_words) <= MAX_BAD_WORDS
        and all(0 < len(word) <= MAX_BAD_WORD_TOKENS for word in sampling.bad_words),
        "the thinking budget": not thinking or 0 <= (thinking.budget or 0) < 2**31,
    }
    for name, holds in valid.items():
        if not holds:
            raise ValueError(f"{name} is out of range")
