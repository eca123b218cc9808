"""Choosing the engine's sizes, and giving the KV pool what the weights and the worst step leave."""

from dataclasses import dataclass

import torch
from msgspec.structs import replace

from braid.config import PAGE_TOKENS, PREFILL_GROUP, Config, ConfigError
from braid.engine.scheduler import lookahead
from braid.model.spec import Spec
from braid.protocol import EngineInfo

AUTO_DRAFTS = (1, 3, 5)  # Each count has its own graphs.
GPU_SEQS, CPU_SEQS = 128, 16  # The defaults of `max_num_seqs`,
GPU_BATCHED_TOKENS, CPU_BATCHED_TOKENS = 8192, 512  # and of `max_num_batched_tokens`.
CPU_POOL_BYTES = 1 << 29
MAX_BLOCKS = 1 << 18  # Only a toy model would reach it.
GIB = 1 << 30
CONTEXT_TOKENS = 128 << 10  # A coding agent's usual context, in which a pool's capacity is stated.
SAVED_STATES = 2  # For each sequence of a recurrent model.
STATE_BYTES = 8 * GIB  # A rank's recurrent matrices stay within this, unless `max_num_seqs` is set.


def choose_sizes(config: Config, spec: Spec, device: torch.device) -> EngineInfo:
    """`blocks` is what one longest sequence needs, until `MemoryPlan.fit` has seen the memory."""
    if config.num_speculative_tokens == "auto":
        draft_counts = AUTO_DRAFTS if spec.draft else (0,)
    else:
        draft_counts = (config.num_speculative_tokens,)
    *fewer, drafts = draft_counts
    if drafts and not spec.draft:
        raise ConfigError(f"num_speculative_tokens is {drafts}, but the checkpoint has no MTP layer")
    length = config.max_model_len or spec.max_positions
    if length > spec.max_positions:
        raise ConfigError(f"max_model_len ({length}) exceeds the model's {spec.max_positions} positions")
    seqs = GPU_SEQS if device.type == "cuda" else CPU_SEQS
    rows = GPU_BATCHED_TOKENS if device.type == "cuda" else CPU_BATCHED_TOKENS
    if state := spec.state_bytes // config.layout.tp:
        seqs = min(seqs, STATE_BYTES // (state * (1 + SAVED_STATES)))
    seqs = config.max_num_seqs or seqs
    saved = SAVED_STATES * seqs if config.enable_prefix_caching else 1
    block_tokens = PAGE_TOKENS * config.layout.dcp
    return EngineInfo(
        vocab_size=spec.vocab,
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=(config.max_num_batched_tokens or rows) // PREFILL_GROUP * PREFILL_GROUP,
        block_tokens=block_tokens,
        blocks=-(-(length + lookahead(drafts)) // block_tokens),
        drafts=drafts,
        saved_states=saved if state else 0,
        fewer_drafts=tuple(fewer),
    )


@dataclass(frozen=True)
class MemoryPlan:
    """One rank's bytes."""

    weights: int
    scratch: int  # The worst step's.
    block: int  # One page of every layer's cache.
    room: int | None  # What is left for the pool on a GPU.

    def blocks(self, config: Config, sizes: EngineInfo) -> int:
        pool_bytes = CPU_POOL_BYTES if self.room is None else max(0, self.room)
        blocks = min(MAX_BLOCKS, pool_bytes // self.block)
        if config.kv_cache_tokens:
            wanted = config.kv_cache_tokens // sizes.block_tokens
            if self.room is not None and wanted * self.block > self.room:
                raise ConfigError(f"kv_cache_tokens is too high. There is room for {self.describe(sizes, blocks)}")
            blocks = wanted
        elif self.room is None and config.max_model_len:
            blocks = max(blocks, sizes.blocks)
        return blocks

    def fit(self, config: Config, sizes: EngineInfo) -> EngineInfo:
        """`sizes` with the pool's blocks, and a default `max_model_len` cut to what they hold."""
        blocks = self.blocks(config, sizes)
        longest = blocks * sizes.block_tokens - lookahead(sizes.drafts)
        if longest < (config.max_model_len or 2):
            pool = self.describe(sizes, blocks)
            raise ConfigError(
                f"one sequence of max_model_len ({sizes.max_model_len}) does not fit in {pool}. "
                "Lower max_model_len or max_num_batched_tokens; or raise kv_cache_tokens, gpu_memory_utilization "
                "or decode_context_parallel_size; or set kv_cache_dtype to fp8"
            )
        return replace(sizes, blocks=blocks, max_model_len=min(sizes.max_model_len, longest))

    def describe(self, sizes: EngineInfo, blocks: int) -> str:
        scratch = "" if self.room is None else f" and {self.scratch / GIB:.2f} GiB of scratch"
        return (
            f"a KV pool of {blocks * sizes.block_tokens:,} tokens ({blocks * self.block / GIB:.2f} GiB a rank), "
            f"beside {self.weights / GIB:.2f} GiB of weights{scratch}"
        )


def spare_gpu_bytes(config: Config, free: int, total: int) -> int:
    """This rank's part of what is free on its card, within `gpu_memory_utilization`."""
    return int(free - (1 - config.gpu_memory_utilization) * total) // config.ranks_per_gpu
