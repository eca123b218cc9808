"""How a prefill is laid over the ranks: whether its rows are split by token, and whether keys or queries travel."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch

from braid.comm.world import World
from braid.config import PAGE_TOKENS
from braid.model.spec import GQASpec, MLASpec, PooledMLASpec, Spec
from braid.protocol import EngineInfo

MIN_ROWS = 256  # A prefill with fewer is neither split nor gathers keys. Its exchanges are as small as a decode's.
PIECE_KEYS = 1 << 19  # The most gathered keys that are at hand at once.
MAX_PIECES = 4
NODE_RANKS = 8  # A larger group spans nodes.
# A byte of queries or outputs costs as much as this many of keys, which travel a layer ahead and are copied once.
QUERY_BYTE_COST = 2


@dataclass(frozen=True)
class PrefillLayout:
    """It follows from the settings alone, so all ranks agree. The default neither splits nor gathers."""

    split_ranks: int = 1  # Among how many ranks a large prefill's rows are dealt out.
    block_tokens: int = PAGE_TOKENS
    keys_per_row: float = 0  # So many keys cost as much to gather as one row's queries and outputs cost to move.
    piece_keys: int = 0
    max_pieces: int = 0

    @classmethod
    def choose(cls, spec: Spec, world: World, sizes: EngineInfo, dtype: torch.dtype, cache_dtype: torch.dtype) -> Self:
        split_ranks = world.tp.size if is_sparse(spec) else 1
        pooled = any(isinstance(layer.attention, PooledMLASpec) for layer in spec.layers)  # Its queries always travel.
        if world.dcp.size == 1 or pooled:
            return cls(split_ranks)
        block_tokens = PAGE_TOKENS * world.dcp.size
        keys_per_row = QUERY_BYTE_COST * _break_even(spec, world, dtype.itemsize, cache_dtype.itemsize)
        longest = sizes.blocks * block_tokens
        # An unused piece costs sparse attention two empty launches, but dense attention a pass over its outputs.
        most_keys = sizes.max_num_seqs * longest if is_sparse(spec) else longest
        most_keys = min(most_keys, int(keys_per_row * sizes.max_num_batched_tokens) + 1)
        piece_keys = -(-min(most_keys, PIECE_KEYS) // block_tokens) * block_tokens
        return cls(split_ranks, block_tokens, keys_per_row, piece_keys, min(MAX_PIECES, -(-most_keys // piece_keys)))

    def limited_to(self, world: World) -> Self:
        """On GPUs, keys are gathered by ranks that map each other's memory, since their sizes vary within a graph.

        Rows can go through the library, but not usefully between nodes, where a sum moves far fewer bytes.
        """
        if world.device.type != "cuda":
            return self
        through_library = world.tp.size <= NODE_RANKS and world.dcp.size == 1
        split_ranks = self.split_ranks if world.tp.maps_peers or through_library else 1
        max_pieces = self.max_pieces if all(world.poll(world.dcp.maps_peers)) else 0
        return replace(self, split_ranks=split_ranks, max_pieces=max_pieces)

    def pieces(self, rows: int) -> int:
        """How many pieces of keys a prefill of so many rows has launches for. With 0, it never gathers."""
        if rows < MIN_ROWS or not self.max_pieces:
            return 0
        return min(self.max_pieces, -(-int(self.keys_per_row * rows) // self.piece_keys))

    def gathers_keys(self, rows: int, contexts: Iterable[int]) -> bool:
        """Whether moving the keys is the cheaper way, for chunks that end at these depths, padded to `rows`."""
        keys = sum(context + -context % self.block_tokens for context in contexts)
        return keys <= min(self.keys_per_row * rows, self.pieces(rows) * self.piece_keys)

    def splits(self, rows: int) -> bool:
        """Whether a prefill is split by token, given that every rank has all of its keys."""
        return self.split_ranks > 1 and rows >= MIN_ROWS and rows % self.split_ranks == 0


def is_sparse(spec: Spec) -> bool:
    """Whether every layer is MLA over the keys that an indexer picks."""
    first = spec.layers[0].attention
    every_layer = all(isinstance(layer.attention, MLASpec) for layer in spec.layers)
    return every_layer and isinstance(first, MLASpec) and first.indexer is not None


def _break_even(spec: Spec, world: World, value_bytes: int, cache_bytes: int) -> float:
    """The bytes of one row's queries and outputs within a DCP group, over those of one key.

    MLA's are counted inside the latent space. Sparse MLA sends about half as many, but cannot then split its rows.
    """
    tp, dcp = world.tp.size, world.dcp.size
    for layer in spec.layers:
        match layer.attention:
            case MLASpec(heads=heads, kv_rank=rank, rope_dim=rope):
                return heads // tp * dcp * (2 * rank + rope) * value_bytes / (rank * cache_bytes + rope * value_bytes)
            case GQASpec(heads=heads):  # Under DCP a rank holds one KV head.
                return heads // tp * dcp * value_bytes / cache_bytes
    return 0
