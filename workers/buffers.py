"""What the host writes for a step and reads back from it. Each way it is one buffer, so that it takes one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.config import PREFILL_GROUP
from braid.engine.buckets import padded
from braid.engine.plan import Chunk
from braid.ops.sampling import RECORD

FIRST_DRAFT = 2  # A slot's state is its next position, the token there, and then that token's drafts.


@dataclass(frozen=True)
class PrefillInputs:
    """Views of the buffer that `lay_out` fills. Zeros, with positions of -1, are padding."""

    ids: Tensor  # [rows]
    next_ids: Tensor  # [rows]; -1 - i stands for the token that chunk i is about to sample
    positions: Tensor  # [rows]
    group_slots: Tensor  # [rows / PREFILL_GROUP]
    slots: Tensor  # [chunks]; 0 unless the chunk is its prompt's last
    last_rows: Tensor  # [chunks]
    last_positions: Tensor  # [chunks]

    @classmethod
    def view(cls, buffer: Tensor, rows: int, chunks: int) -> "PrefillInputs":
        """The buffer has one row for each field."""
        field = dict(zip(PREFILL_FIELDS, buffer, strict=True))
        return cls(
            ids=field["ids"][:rows],
            next_ids=field["next_ids"][:rows],
            positions=field["positions"][:rows],
            group_slots=field["group_slots"][: rows // PREFILL_GROUP],
            slots=field["slots"][:chunks],
            last_rows=field["last_rows"][:chunks],
            last_positions=field["last_positions"][:chunks],
        )


PREFILL_FIELDS = [field.name for field in fields(PrefillInputs)]


def lay_out(chunks: Sequence[Chunk], most_rows: int) -> Tensor:
    """A buffer on the host for `PrefillInputs`. Each chunk starts a new group of rows."""
    buffer = np.zeros((len(PREFILL_FIELDS), most_rows), np.int32)
    field = dict(zip(PREFILL_FIELDS, buffer, strict=True))
    field["positions"][:] = -1
    field["last_positions"][:] = -1
    first = 0
    for number, chunk in enumerate(chunks):
        count = len(chunk.tokens)
        end = first + count
        last = end - 1
        field["ids"][first:end] = chunk.tokens
        field["next_ids"][first:last] = field["ids"][first + 1 : end]
        field["positions"][first:end] = np.arange(chunk.start, chunk.start + count)
        field["group_slots"][first // PREFILL_GROUP : padded(end) // PREFILL_GROUP] = chunk.slot
        if chunk.next_token is None:
            field["next_ids"][last] = -1 - number
            field["slots"][number] = chunk.slot
            field["last_rows"][number] = last
            field["last_positions"][number] = field["positions"][last]
        else:
            field["next_ids"][last] = chunk.next_token
        first = padded(end)
    return torch.from_numpy(buffer)


class SegmentOutputs(NamedTuple):
    """What a segment's chunks or requests gained. A chunk samples one row, and a request one more than its drafts."""

    counts: NDArray[np.int32]  # [requests], how many of its tokens stand
    tokens: NDArray[np.int32]  # [requests, rows of each]
    records: NDArray[np.int32]  # [requests, rows of each, RECORD]


class StepOutputs(NamedTuple):
    drafts: NDArray[np.int32]  # [slots, drafts], which the next step will verify
    prefill: SegmentOutputs
    decode: SegmentOutputs


@dataclass(frozen=True)
class OutputLayout:
    """A step leaves every slot's state, then for each segment its counts, tokens and logprob records."""

    state_shape: tuple[int, ...]
    chunks: int
    requests: int
    drafts: int

    @property
    def size(self) -> int:
        sampled_rows = self.chunks + self.requests * (self.drafts + 1)
        return prod(self.state_shape) + self.chunks + self.requests + sampled_rows * (1 + RECORD)

    def read(self, buffer: NDArray[np.int32]) -> StepOutputs:
        def take(*shape: int) -> NDArray[np.int32]:
            nonlocal buffer
            taken, buffer = np.split(buffer, [prod(shape)])
            return taken.reshape(shape)

        def take_segment(requests: int, rows: int) -> SegmentOutputs:
            return SegmentOutputs(take(requests), take(requests, rows), take(requests, rows, RECORD))

        return StepOutputs(
            drafts=take(*self.state_shape)[:, FIRST_DRAFT:],
            prefill=take_segment(self.chunks, 1),
            decode=take_segment(self.requests, self.drafts + 1),
        )
