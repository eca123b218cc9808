"""`decode_context_parallel_size: auto`. DCP multiplies the KV pool but adds exchanges, so the least that suffices wins.

It is chosen before any weight loads, and from the card's size alone, so that equal replicas choose alike.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from braid.config import PAGE_TOKENS, Config, ConfigError
from braid.model.spec import Spec
from braid.parallel import ParallelLayout
from braid.protocol import EngineInfo
from braid.workers.memory import CONTEXT_TOKENS, GIB

FLEET_CONTEXTS = 32  # A pool suits a fleet if it holds this many agents' contexts.
SCRATCH_BYTES = 8 * GIB  # For what cannot be measured yet: scratch, graphs and buffers. GLM-5.2 takes about this.


class RankCard(NamedTuple):
    host: str
    total_bytes: int


def dcp_choices(spec: Spec, layout: ParallelLayout, hosts: Sequence[str]) -> list[int]:
    """The sizes, rising, that the model allows and that keep each group inside a node. `hosts` are the ranks'."""
    choices = []
    for size in range(1, layout.tp + 1):
        if layout.tp % size:
            continue
        candidate = replace(layout, dcp=size)
        try:
            spec.check_split(candidate)
        except ConfigError:
            continue
        if all(len({hosts[rank] for rank in group}) == 1 for group in candidate.groups("dcp")):
            choices.append(size)
    return choices


def wanted_tokens(config: Config, sizes: EngineInfo) -> int:
    if config.kv_cache_tokens:
        return config.kv_cache_tokens
    fleet = min(FLEET_CONTEXTS, sizes.max_num_seqs) * min(CONTEXT_TOKENS, sizes.max_model_len)
    return max(fleet, config.max_model_len or 0)


def least_dcp(choices: Sequence[int], wanted: int, room: int, page_bytes: int) -> int:
    """The first choice whose pool holds the `wanted` tokens, or else the last. `room` is a rank's, beside its model."""
    rank_tokens = (room - SCRATCH_BYTES) // page_bytes * PAGE_TOKENS
    return next((size for size in choices if size * rank_tokens >= wanted), choices[-1])
