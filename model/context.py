"""What every part of a model is built with, and what it is given in a pass."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from braid.comm.group import Group, Partial
from braid.model.loader import Loader, Matrix
from braid.model.spec import Spec
from braid.ops.paged import Store
from braid.ops.table import Ops
from braid.ops.tensors import Activation, Batch, Norm, Selection


@dataclass(frozen=True)
class BuildContext:
    spec: Spec
    ops: Ops
    tp: Group
    dcp: Group
    load: Loader

    def norm(self, name: str, width: int) -> Norm:
        weight = self.load.tensor(f"{name}.weight", width, dtype=torch.float32)
        return Norm((weight + 1 if self.spec.norms_add_one else weight).to(self.load.dtype), self.spec.eps)

    def by_rows(self, name: str, rows: int, columns: int) -> Matrix:
        """This rank's share of the outputs."""
        return Matrix.whole(name, rows, columns).row_share(self.tp.rank, self.tp.size)

    def by_columns(self, name: str, rows: int, columns: int) -> Matrix:
        """This rank's share of the inputs, so that the product is a `Partial`."""
        return Matrix.whole(name, rows, columns).column_share(self.tp.rank, self.tp.size)


class CachePlan(NamedTuple):
    rows: int  # Positions that this rank holds.
    dtype: torch.dtype  # The model's, or FP8.


@dataclass
class ForwardContext:
    batch: Batch
    selection: Selection | None = None  # The latest indexer's keys, which the layers above it reuse.
    keep_selection: bool = False  # Indexers stand aside, and `selection` serves every layer.


class Sublayer(Protocol):
    fp8: bool  # Whether its input must come quantised.

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial: ...


class Attention(Sublayer, Protocol):
    def allocate(self, plan: CachePlan) -> list[Store]:
        """Replace the cache with an empty one, and return all of it."""


def nbytes(*stores: Store) -> int:
    return sum(tensor.nbytes for store in stores for tensor in store if tensor is not None)
