"""A prefill's rows, dealt out among the TP ranks, and the exchanges between whole rows and shares of their heads.

Exchanges alternate between two directions: to the rows' owners, and back from them. Each direction has its own half
of the workspace, and a result is good until the next exchange begins. That is all the ordering there is: a rank cannot
finish an exchange before every peer has begun it, and by then they have finished with the one before.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from braid.comm.workspace import Region, Workspace
from braid.ops.gather import Transfer
from braid.ops.link import Content
from braid.ops.table import Ops
from braid.ops.tensors import Activation, Batch, Terms


class GatherInput(NamedTuple):
    """A tensor for `RowSplit.all_gather`."""

    own: Tensor  # This rank's prompt rows.
    decode: Tensor | None = None  # Rows that every rank has already, which go after the prompt's.
    transposed: bool = False  # It is [blocks, rows], as an `Activation`'s scales are.
    activations: bool = False  # These two are its `Content`.
    experts: int = 0


class RowSplit:
    """The ranks take turns at runs of rows, so that padding and depth fall evenly on them."""

    def __init__(self, workspace: Workspace, batch: Batch) -> None:
        self._workspace = workspace
        self._ranks = workspace.group.size
        self._rows = len(batch.positions)
        self.own_rows = self._rows // self._ranks
        self._run = math.gcd(self.own_rows, batch.group)
        self._turns = self.own_rows // self._run
        self._last_half = 1

    def own(self, x: Tensor) -> Tensor:
        """This rank's rows of a tensor that has them all."""
        runs = x.unflatten(0, (self._turns, self._ranks, self._run))
        return runs[:, self._workspace.group.rank].flatten(0, 1).contiguous()

    def own_batch(self, batch: Batch) -> Batch:
        """This rank's rows, with each run as a group."""
        slots = self.own(batch.slots.repeat_interleave(batch.group))[:: self._run].contiguous()
        return replace(
            batch,
            group=self._run,
            slots=slots,
            positions=self.own(batch.positions),
            visible=self.own(batch.visible),
            write_at=self.own(batch.write_at),
            rotation=self.own(batch.rotation),
        )

    def scatter_terms(self, ops: Ops, own_terms: Terms, dtype: torch.dtype) -> Terms:
        """From this rank's share of a sum for all rows, to every rank's share for its own rows."""
        partial = self._sendable(ops, own_terms, dtype)
        terms = self._half(0).take((self._ranks, self.own_rows, partial.shape[-1]), dtype)
        target = terms.unflatten(1, (self._turns, self._run))
        self._workspace.exchange([Transfer(self._by_owner(partial), target)])
        return terms.transpose(0, 1)

    def to_owners(self, ops: Ops, own_heads: Terms, dtype: torch.dtype) -> Terms:
        """From this rank's heads of all rows to all heads of its own rows."""
        heads = self._sendable(ops, own_heads, dtype)
        whole = self._half(0).take((self.own_rows, self._ranks * heads.shape[-1]), dtype)
        self._workspace.exchange([Transfer(self._by_owner(heads), self._by_heads(whole))])
        return whole[:, None]

    def from_owners(self, whole: Activation) -> Activation:
        """The reverse of `to_owners`. If there are codes, the values do not travel and must not be read."""
        region = self._half(1)
        shape = self._rows, whole.values.shape[1] // self._ranks
        if whole.codes is None or whole.scales is None:
            values = region.take(shape, whole.values.dtype)
            self._workspace.exchange([Transfer(self._by_heads(whole.values), self._by_owner(values))])
            return Activation(values)
        codes = region.take(shape, whole.codes.dtype)
        scales = region.take((len(whole.scales) // self._ranks, self._rows), torch.float32)
        own_scales = whole.scales.view(self._ranks, -1, self._turns, self._run)
        self._workspace.exchange(
            [
                Transfer(self._by_heads(whole.codes), self._by_owner(codes)),
                Transfer(own_scales, self._columns_by_owner(scales)),
            ]
        )
        return codes_alone(codes, scales, whole.values.dtype)

    def all_gather(self, tensors: Sequence[GatherInput]) -> list[Tensor]:
        """Each tensor's rows from all ranks, in the prompt's order, and then its decoding rows."""
        region = self._half(1)
        gathered = []
        transfers = []
        for tensor in tensors:
            if tensor.transposed:
                rows = self._rows + (0 if tensor.decode is None else tensor.decode.shape[1])
                whole = region.take((len(tensor.own), rows), tensor.own.dtype)
                prompt, decode = whole.tensor_split([self._rows], 1)
                source = tensor.own.view(-1, self._turns, self._run)
                target = self._columns_by_owner(prompt)
            else:
                rows = self._rows + (0 if tensor.decode is None else len(tensor.decode))
                whole = region.take((rows, *tensor.own.shape[1:]), tensor.own.dtype)
                prompt, decode = whole.view(rows, -1).tensor_split([self._rows])
                source = tensor.own.view(self._turns, 1, -1)
                target = self._by_owner(prompt).flatten(2)[:, :, None]
            gathered.append(whole)
            content = Content(activations=tensor.activations, experts=tensor.experts)
            transfers.append(Transfer(source.expand_as(target), target, content=content))
            if tensor.decode is not None:
                transfers.append(Transfer(tensor.decode.view_as(decode)[None, None], decode[None, None], local=True))
        self._workspace.exchange(transfers)
        return gathered

    def all_gather_latents(self, query: Activation, keys: Sequence[Tensor]) -> tuple[Activation, list[Tensor]]:
        """In one exchange. If the query has codes, its values do not travel and must not be read."""
        key_rows = [GatherInput(key, activations=key.dim() > 1) for key in keys]
        if query.codes is None or query.scales is None:
            values, *all_keys = self.all_gather([GatherInput(query.values, activations=True), *key_rows])
            return Activation(values), all_keys
        query_rows = GatherInput(query.codes, activations=True), GatherInput(query.scales, transposed=True)
        codes, scales, *all_keys = self.all_gather([*query_rows, *key_rows])
        return codes_alone(codes, scales, query.values.dtype), all_keys

    def _sendable(self, ops: Ops, terms: Terms, dtype: torch.dtype) -> Tensor:
        """Terms stay open where the kernel that sends or packs them can sum them too, which saves a pass over them."""
        _, parts, width = terms.shape
        if terms.dtype == dtype and parts == 1:
            return terms[:, 0]
        if terms.dtype == dtype == torch.bfloat16 and width % 8 == 0:
            return terms
        return ops.sum_terms(terms, dtype)

    def _half(self, half: int) -> Region:
        assert half != self._last_half, "a peer may still be reading this half"
        self._last_half = half
        return Region(self._workspace.memory.view(2, -1)[half])

    def _by_owner(self, x: Tensor) -> Tensor:
        """[rows, ...] as [owner, turn, row of the run, ...]."""
        return x.unflatten(0, (self._turns, self._ranks, self._run)).transpose(0, 1)

    def _columns_by_owner(self, x: Tensor) -> Tensor:
        """[blocks, rows] as [owner, block, turn, row of the run]."""
        return x.unflatten(1, (self._turns, self._ranks, self._run)).permute(2, 0, 1, 3)

    def _by_heads(self, x: Tensor) -> Tensor:
        """[own rows, all heads] as [the heads' rank, turn, row of the run, its heads]."""
        return x.view(self._turns, self._run, self._ranks, -1).permute(2, 0, 1, 3)


def codes_alone(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Activation:
    """An input for FP8 weights, whose values give a shape and a dtype and nothing else."""
    return Activation(codes.new_empty(1, 1, dtype=dtype).expand_as(codes), codes, scales)
