"""A second prefix cache, in host memory: what it holds, and what the ranks must copy between two steps.

Whatever a step adds to the prefix cache is copied out before the next step, so eviction never waits. A prefix
returns a round of blocks a step: loaded into staging beside one step, and put in the pool before the next.
The ranks make transfers and steps look as if they ran strictly in order, so nothing here waits for a reply.

A restore serves the prefix cache, not a request. It holds its own blocks, and aborts and preemption pass it by.
"""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from braid.engine.blocks import BlockPool, SavedStates
from braid.protocol import EngineInfo


class Transfer(Struct, frozen=True, array_like=True):
    """What to copy, in this order. A row is a block of the pool, or the slot of a saved state."""

    states: bool  # Recurrent states, or else blocks.
    arrivals: list[int]  # The rows that take what the last transfer loaded.
    saves: list[tuple[int, int]]  # A host slot, and the row to copy to it.
    loads: list[int]  # Host slots.


class HostPool(BlockPool):
    """The host's slots for one kind of row."""

    def __init__(self, slots: int, on_device: Callable[[bytes], int | None]) -> None:
        super().__init__(slots)
        self._on_device, self._offers = on_device, list[list[bytes]]()

    def offer(self, block_hashes: list[bytes]) -> None:
        """Have the next transfer save those that are missing, and count them all as just used."""
        if self.size:
            self._offers.append(block_hashes)

    def saves(self) -> list[tuple[int, int]]:
        saves: dict[int, int] = {}
        for block_hashes in self._offers:
            self.share(self._slots(block_hashes))
            absent = [
                (block_hash, self._on_device(block_hash))
                for block_hash in block_hashes
                if self.find(block_hash) is None
            ]
            new = [(block_hash, row) for block_hash, row in absent if row is not None][: self.free]
            for slot, (block_hash, row) in zip(
                sorted(self.take(len(new))), new, strict=True
            ):  # Neighbours move as one.
                self.publish(slot, block_hash)
                saves[slot] = row
            self.release(self._slots(block_hashes))
        self._offers.clear()
        return sorted(saves.items())

    def _slots(self, block_hashes: list[bytes]) -> list[int]:
        return [slot for slot in map(self.find, block_hashes) if slot is not None]


class HostCache:
    def __init__(self, info: EngineInfo, pool: BlockPool, states: SavedStates) -> None:
        self.blocks, self.states = HostPool(info.host_blocks, pool.find), HostPool(info.host_states, states.find)
        self.saved_blocks = self.restored_blocks = 0
        self._info, self._pool, self._saved_states = info, pool, states
        self.held: list[int] = []  # The whole prefix that is being restored. There is one at a time.
        self._due: deque[tuple[bytes, int]] = deque()  # Its names that are yet to load, each with its block.
        self._loading: list[tuple[bytes, int]] = []
        self._state_due: list[bytes] = []
        self._state_loading: list[bytes] = []

    def restore(self, block_hashes: list[bytes]) -> bool:
        """Start to fetch the longest usable prefix, unless the device has it. The pool must have room for it."""
        if not self.blocks.size:
            return False
        cached = self._pool.match(block_hashes)
        count = len(cached) + len(self.blocks.match(block_hashes[len(cached) :]))
        if self._info.saved_states:
            on_device = self._saved_states.match(block_hashes[:count])
            while count > on_device and self.states.find(block_hashes[count - 1]) is None:
                count -= 1
            self._state_due = [block_hashes[count - 1]] if count > on_device else []
        if not ((missing := block_hashes[len(cached) : count]) or self._state_due):
            return False
        self._pool.share(cached[:count])
        self._due = deque(zip(missing, fresh := self._pool.take(len(missing)), strict=True))
        self.held = cached[:count] + fresh
        self.blocks.offer(block_hashes[:count])
        self.states.offer(self._state_due)
        return True

    def transfers(self) -> list[Transfer]:
        """They must run after every step planned so far, and before the next."""
        both = [self._move_blocks(), self._move_states()]
        if not (self._loading or self._state_loading):
            self._end_restore()
        return [transfer for transfer in both if transfer.arrivals or transfer.saves or transfer.loads]

    def forget(self) -> None:
        self._end_restore()
        self.blocks.forget()
        self.states.forget()

    def _move_blocks(self) -> Transfer:
        for block_hash, block in self._loading:
            self._pool.publish(block, block_hash)
        arrivals, saves = [block for _, block in self._loading], self.blocks.saves()
        batch = [self._due.popleft() for _ in range(min(len(self._due), self._info.restore_blocks))]
        loads = sorted(zip(self.blocks.match(block_hash for block_hash, _ in batch), batch, strict=False))
        if len(loads) < len(batch):  # The host has evicted one meanwhile, and the rest are no use without it.
            self._due.clear()
        self._loading = [entry for _, entry in loads]
        self.saved_blocks += len(saves)
        self.restored_blocks += len(arrivals)
        return Transfer(False, arrivals, saves, [slot for slot, _ in loads])

    def _move_states(self) -> Transfer:
        """The state comes with the last blocks, so that it is not evicted while they load."""
        arrivals, saves = (
            [self._saved_states.slot(block_hash) for block_hash in self._state_loading],
            self.states.saves(),
        )
        loads = [] if self._due else self.states.match(self._state_due)
        self._state_loading = self._state_due if loads else []
        if loads:
            self._state_due = []
        return Transfer(True, arrivals, saves, loads)

    def _end_restore(self) -> None:
        self._pool.release(self.held)
        self._due.clear()
        self.held, self._loading, self._state_due, self._state_loading = [], [], [], []
