"""The numbers that shape scheduling. `docs/scheduling.md` explains the rules that they belong to."""

from dataclasses import dataclass

from braid.config import TARGET_STEP_MS

LONG_PROMPT_TOKENS = 16384


@dataclass(frozen=True)
class Policy:
    step_s: float = TARGET_STEP_MS / 1000  # Beside decoding requests, prompt rows fill a step up to this time.
    full_chunk_depth: int = 32768  # With nothing decoding and no backlog, chunks that start deeper than this shrink.
    long_tokens: int = LONG_PROMPT_TOKENS  # A prompt with more than this to compute is long. Others are short turns.
    token_s: float = 0.0003  # In the order of prompts, each token to compute counts as arriving this much later.
    oldest_first_every: int = 4  # The oldest prompt in prefill goes first in at least one of so many steps.
    headroom: int = 512  # Admission leaves every running request room for this many more tokens.
    agents_share: float = 0.25  # The most of the pool that long prompts leave to agents between turns.
    crowded: float = 0.15  # With less of the pool free than this, long prompts get only their assured steps.
    time_slice: int = 512  # After so many tokens in one run, an answer may be swapped out for a returning agent.
    swapped_out_s: float = 2.0  # It then counts as returning itself after this long.
    reserve_s: float = 2.0  # A request that has waited this long and does not fit reserves the blocks that come free.
    backfill_share: float = 1 / 16  # Those that start ahead of it may hold this much of the pool between them.
    starved_s: float = 20.0  # After this long as the oldest in the queue, or paused in an answer, a request goes first.
