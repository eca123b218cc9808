"""The sizes that steps are padded to. Each has a CUDA graph, so there are few."""

from braid.config import PREFILL_GROUP
from braid.protocol import EngineInfo

# A mixed step is padded to at least one decoding request for so many prompt rows, whose time dwarfs the padding's.
ROWS_PER_REQUEST = 128
SLOW_ROWS_PER_REQUEST = 32  # For rows that move their queries between DCP ranks, where others gather keys.


def padded(tokens: int) -> int:
    """The rows that a chunk of so many tokens takes."""
    return tokens + -tokens % PREFILL_GROUP


def round_up(count: int, buckets: list[int]) -> int:
    return next(bucket for bucket in buckets if bucket >= count)


def prefill_rows(info: EngineInfo) -> list[int]:
    """For a step of prompt rows alone."""
    return _ladder(PREFILL_GROUP, info.max_num_batched_tokens)


def decode_requests(info: EngineInfo) -> list[int]:
    """For a step of decoding requests alone."""
    every_count = range(1, min(info.max_num_seqs, 16) + 1)
    return sorted({*every_count, *_ladder(8, info.max_num_seqs)})


def mixed_rows(info: EngineInfo) -> list[int]:
    """The prompt rows of a mixed step. Each pairs with each of `mixed_requests`, so both lists are coarse."""
    return _ladder(256, info.max_num_batched_tokens, doubling_from=2048)


def mixed_requests(info: EngineInfo, rows: int, *, slow_rows: bool) -> list[int]:
    """The decoding requests of a mixed step with so many prompt rows."""
    least = min(info.max_num_seqs, rows // (SLOW_ROWS_PER_REQUEST if slow_rows else ROWS_PER_REQUEST))
    return [requests for requests in _ladder(16, info.max_num_seqs, doubling_from=64) if requests >= least]


def most_rows(info: EngineInfo) -> int:
    """In any pass. The decoding requests' rows come on top of `max_num_batched_tokens`."""
    mixed = info.max_num_batched_tokens + info.max_num_seqs * (info.mixed_drafts + 1)
    return max(mixed, info.max_num_seqs * (info.drafts + 1))


def _ladder(unit: int, most: int, doubling_from: int | None = None) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12... units, up to `most`, so that at most a third is padding until the sizes only double."""
    doubled = [unit << power for power in range(most.bit_length())]
    between = [3 * size for size in doubled if doubling_from is None or 3 * size < doubling_from]
    return sorted({min(size, most) for size in doubled + between})
