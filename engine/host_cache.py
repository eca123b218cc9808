"""The prefix cache's second tier, in host memory: what it holds, and the copies that the ranks must make.

Whatever a step adds to the prefix cache is saved before the next step, so eviction never waits. The ranks start
transfers in order, after every step that was planned before. A save then needs no reply. A load runs beside
later steps, and its rows must be left alone until its id comes back.
"""

import itertools
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from braid.engine.blocks import BlockPool, Reuse
from braid.protocol import EngineInfo

RowKind = Literal["block", "state"]


class KVTransfer(Struct, frozen=True, array_like=True):
    """Copies between the host's slots and the device's rows. A row is a block of the pool, or a slot's state."""

    id: int
    direction: Literal["save", "load"]
    kind: RowKind
    host_slots: list[int]  # Rising, so that neighbours move as one.
    rows: list[int]


class HostPool(BlockPool):
    """The host's slots for one kind of row."""

    def __init__(self, kind: RowKind, slots: int, ids: Iterator[int], due: list[KVTransfer]) -> None:
        """Transfers take their ids from `ids` and join `due`. All pools share both."""
        super().__init__(slots)
        self.saved = self.loaded = 0  # Rows, since the start.
        self._kind, self._ids, self._due = kind, ids, due
        self._loading: dict[int, list[int]] = {}  # The slots that each load holds, by its id.

    def save(self, block_hashes: list[bytes], rows: list[int]) -> list[int]:
        """Save the rows that the host lacks, as far as it has room. The caller must release the slots returned."""
        slots = [self.find(block_hash) for block_hash in block_hashes]
        self.share(slot for slot in slots if slot is not None)
        missing = [index for index, slot in enumerate(slots) if slot is None][: self.free]
        if missing:
            fresh = sorted(self.take(len(missing)))
            for index, slot in zip(missing, fresh, strict=True):
                self.publish(slot, block_hashes[index])
                slots[index] = slot
            self._due.append(KVTransfer(next(self._ids), "save", self._kind, fresh, [rows[index] for index in missing]))
            self.saved += len(missing)
        return [slot for slot in slots if slot is not None]

    def load(self, block_hashes: list[bytes], rows: list[int]) -> int:
        """Start to fill these rows, all of which the host must have. Returns the transfer's id."""
        slots = [self._block_of[block_hash] for block_hash in block_hashes]
        self.share(slots)
        row_of = dict(zip(slots, rows, strict=True))
        rising = sorted(slots)
        transfer = KVTransfer(next(self._ids), "load", self._kind, rising, [row_of[slot] for slot in rising])
        self._due.append(transfer)
        self._loading[transfer.id] = slots
        return transfer.id

    def complete(self, transfer_id: int) -> None:
        slots = self._loading.pop(transfer_id, [])
        self.release(slots, Reuse.CONVERSATION)
        self.loaded += len(slots)


class HostCache:
    def __init__(self, info: EngineInfo) -> None:
        ids = itertools.count()
        self._due: list[KVTransfer] = []
        self.blocks = HostPool("block", info.host_blocks, ids, self._due)
        self.states = HostPool("state", info.host_states, ids, self._due)

    def take_transfers(self) -> list[KVTransfer]:
        transfers = self._due.copy()
        self._due.clear()
        return transfers

    def complete(self, transfer_id: int) -> None:
        self.blocks.complete(transfer_id)
        self.states.complete(transfer_id)

    def advance(self, now: float) -> None:
        self.blocks.advance(now)
        self.states.advance(now)

    def reset(self) -> None:
        self.blocks.reset()
        self.states.reset()
