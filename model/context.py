"""What every part of a model is built with, and what it is given in a pass."""

from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

import torch
from torch import Tensor

from braid.comm.group import Group, Partial
from braid.comm.keys import KeyGather, LayerKeys
from braid.comm.split import RowSplit
from braid.model.loader import Loader, Matrix
from braid.model.spec import Spec
from braid.model.storage import Storage
from braid.ops.paged import Store
from braid.ops.table import Ops
from braid.ops.tensors import Activation, Batch, Norm, Selection, join_batches


@dataclass(frozen=True)
class BuildContext:
    spec: Spec
    ops: Ops
    tp: Group
    dcp: Group
    load: Loader
    expert_parallel_size: int | Literal["auto"] = "auto"

    def norm(self, name: str, width: int) -> Norm:
        if not self.spec.norms_add_one:
            return self.load.norm(name, width, self.spec.eps)
        stored = self.load.tensor(f"{name}.weight", width, dtype=torch.float32)
        return Norm(self.load.derived(lambda stored: (stored + 1).to(self.load.dtype), stored), self.spec.eps)

    def column_parallel(self, name: str, outputs: int, inputs: int) -> Matrix:
        """This rank's share of the outputs, which are the stored matrix's rows."""
        return Matrix.whole(name, outputs, inputs).row_share(self.tp.rank, self.tp.size)

    def row_parallel(self, name: str, outputs: int, inputs: int) -> Matrix:
        """This rank's share of the inputs, which are the stored matrix's columns. The GEMM gives a `Partial`."""
        return Matrix.whole(name, outputs, inputs).column_share(self.tp.rank, self.tp.size)


@dataclass
class Segment:
    """The prompt rows of a pass, or its decoding rows. Whatever reads a sequence's past runs once for each segment."""

    batch: Batch
    rows: slice  # Where its rows are among those of the pass.
    selection: Selection | None = None  # The latest indexer's keys, which the layers above it reuse.
    keys: KeyGather | None = None  # If a prefill gathers its keys. `selection` then counts among the gathered ones.
    pools: Batch | None = None  # Its rows with pools for their keys, once a pooled indexer has located them.


@dataclass(frozen=True)
class OwnRows:
    """This rank's share of a prefill segment that is split by token."""

    split: RowSplit
    batch: Batch  # As its rows see all of their keys, whether those were gathered or are in this rank's cache.
    staging: Batch  # The same rows, which write their new keys to consecutive rows.

    @classmethod
    def of(cls, split: RowSplit, prompt: Segment) -> Self:
        batch = prompt.keys.locate(split.own_batch) if prompt.keys else split.own_batch(prompt.batch)
        consecutive = torch.arange(split.own_rows, dtype=torch.int32, device=batch.positions.device)
        return cls(split, batch, replace(batch, write_at=consecutive))


@dataclass
class ForwardContext:
    """One pass: the rows of the prefill segment, then those of the decode segment. Either may be absent.

    Prompt rows come in multiples of 16, so putting them first keeps both segments' slices aligned.
    """

    batch: Batch  # All rows, for the ops that treat each row alone, such as writing to the cache.
    prefill: Segment | None = None
    decode: Segment | None = None
    keep_selection: bool = False  # Indexers do not run, and each segment's `selection` serves every layer.

    @classmethod
    def of(cls, *, prefill: Batch | None = None, decode: Batch | None = None) -> Self:
        forward = cls(join_batches([batch for batch in (prefill, decode) if batch]))
        prefill_rows = len(prefill.positions) if prefill else 0
        if prefill:
            forward.prefill = Segment(prefill, slice(0, prefill_rows))
        if decode:
            forward.decode = Segment(decode, slice(prefill_rows, len(forward.positions)))
        return forward

    @property
    def segments(self) -> list[Segment]:
        """In the order of their rows."""
        return [segment for segment in (self.prefill, self.decode) if segment]

    @property
    def positions(self) -> Tensor:
        """[rows], -1 for padding."""
        return self.batch.positions


class Sublayer(Protocol):
    fp8: bool  # Whether its input must come quantised.

    def __call__(self, x: Activation, forward: ForwardContext) -> Partial: ...


class Attention(Sublayer, Protocol):
    def allocate(self, tokens: int, dtype: torch.dtype) -> list[Store]:
        """Replace the cache with an empty one for so many of this rank's tokens, and return all of it."""

    def storage(self) -> list[Storage]: ...

    @property
    def keys(self) -> LayerKeys: ...

    def fill_cache(self, x: Activation, batch: Batch) -> None:
        """Cache the rows' keys, and attend to nothing."""


def nbytes(*stores: Store) -> int:
    return sum(tensor.nbytes for store in stores for tensor in store if tensor is not None)
