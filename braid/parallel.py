"""How a replica's ranks are grouped."""

from dataclasses import dataclass
from typing import Literal

GroupName = Literal["tp", "dcp"]


@dataclass(frozen=True)
class ParallelLayout:
    """The size of each kind of group. A group is a run of neighbouring ranks, so a small one stays inside a node."""

    tp: int = 1  # Ranks that share out the heads, the MLPs and the vocabulary.
    dcp: int = 1  # Ranks that share out one sequence's KV.
    ep: int | Literal["auto"] = "auto"  # Groups that share out the routed experts. With `auto`, each layer chooses.

    def __post_init__(self) -> None:
        if self.tp % self.dcp:
            raise ValueError(f"decode_context_parallel_size ({self.dcp}) must divide tensor_parallel_size ({self.tp})")
        if self.ep != "auto" and self.ep < 1:
            raise ValueError(f"expert_parallel_size must be 'auto' or divide tensor_parallel_size, not {self.ep}")
        if self.ep != "auto" and self.tp % self.ep:
            raise ValueError(
                f"expert_parallel_size must be 'auto' or divide tensor_parallel_size ({self.tp}), not {self.ep}"
            )

    @property
    def world_size(self) -> int:
        """The ranks of one replica."""
        return self.tp

    def size(self, name: GroupName) -> int:
        return {"tp": self.tp, "dcp": self.dcp}[name]

    def groups(self, name: GroupName) -> list[range]:
        """The ranks of each group of that kind."""
        size = self.size(name)
        return [range(first, first + size) for first in range(0, self.world_size, size)]

    def rank_in(self, name: GroupName, rank: int) -> int:
        return rank % self.size(name)
