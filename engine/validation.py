"""The checks that a request must pass before the scheduler sees it."""

import math
from collections.abc import Iterable

import numpy as np

from braid.protocol import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, MAX_TOP_LOGPROBS, Request, packed


def _below(tokens: Iterable[int], limit: int) -> bool:
    """Several times faster than min and max, which would hold up a step for a long prompt."""
    try:
        return bool(np.asarray(packed(tokens)).max() < limit)
    except ValueError:
        return False


def check_request(request: Request, vocab_size: int, max_model_len: int) -> None:
    """Raise ValueError for whatever could harm the step that it would share with others."""
    sampling = request.sampling
    length = len(request.prompt) + len(request.generated)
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
