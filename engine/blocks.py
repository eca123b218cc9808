"""Numbered blocks with reference counts, a prefix cache over them, and the hashes that it finds them by."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from enum import IntEnum

from braid.protocol import Ids

RETURN_S = 30.0  # For this long after its turn ends, an agent is expected back.


class Reuse(IntEnum):
    """Who may come back for a block that nobody uses. The lowest is evicted first."""

    IDLE = 0  # Nobody has, for RETURN_S.
    FIRST_TURN = 1  # A prompt that continued nothing, and may or may not open a conversation.
    CONVERSATION = 2  # A prompt that continued an earlier one.


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self._users = [0] * blocks
        self._reuse = [Reuse.IDLE] * blocks
        # For each kind of reuse, its unused blocks in the order of eviction, with the time of their release.
        self._unused = [OrderedDict[int, float]() for _ in Reuse]
        self._unused[Reuse.IDLE].update(dict.fromkeys(range(blocks), 0.0))
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._now = 0.0

    @property
    def free(self) -> int:
        """Blocks that nobody uses, cached or not."""
        return sum(map(len, self._unused))

    def unused(self, reuse: Reuse) -> int:
        return len(self._unused[reuse])

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def in_use(self, blocks: Iterable[int]) -> int:
        return sum(self._users[block] > 0 for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._users[block]:
                del self._unused[self._reuse[block]][block]
            self._users[block] += 1

    def take(self, count: int) -> list[int]:
        """Evict so many blocks, for one user."""
        assert count <= self.free, "the caller must check for room"
        blocks: list[int] = []
        for unused in self._unused:
            while unused and len(blocks) < count:
                blocks.append(unused.popitem(last=False)[0])
        for block in blocks:
            self._users[block] = 1
            self._reuse[block] = Reuse.IDLE
            if (block_hash := self._hash_of.pop(block, None)) is not None:
                del self._block_of[block_hash]
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def release(self, blocks: list[int], reuse: Reuse = Reuse.IDLE) -> None:
        """A sequence's end is evicted before its start, and blocks that cache nothing before either.

        A block keeps the highest reuse that any of its users gave it, so a shared start outlasts every ending.
        """
        for block in reversed(blocks):
            cached = block in self._hash_of
            if not cached:
                self._reuse[block] = Reuse.IDLE
            elif reuse > self._reuse[block]:
                self._reuse[block] = reuse
            self._users[block] -= 1
            if not self._users[block]:
                unused = self._unused[self._reuse[block]]
                unused[block] = self._now
                if not cached:
                    unused.move_to_end(block, last=False)

    def advance(self, now: float) -> None:
        """Set the clock, and stop expecting the agents that have stayed away."""
        self._now = now
        self._expire(released_by=now - RETURN_S)

    def reset(self) -> None:
        """Empty the prefix cache. Blocks that are in use stay with their users."""
        self._block_of.clear()
        self._hash_of.clear()
        self._expire(released_by=self._now)

    def _expire(self, released_by: float) -> None:
        for unused in self._unused[Reuse.FIRST_TURN :]:
            while unused and next(iter(unused.values())) <= released_by:
                block, released = unused.popitem(last=False)
                self._reuse[block] = Reuse.IDLE
                self._unused[Reuse.IDLE][block] = released


class SavedStates:
    """Copies of what layers keep for each slot. Each is in a spare slot, under the hash of the block before it."""

    def __init__(self, slots: range) -> None:
        self._slots = slots
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # In the order of eviction.

    def find(self, block_hash: bytes) -> int | None:
        return self._slot_of.get(block_hash)

    def slot(self, block_hash: bytes) -> int:
        """Where that state is, or else where to save it."""
        if block_hash in self._slot_of:
            self._slot_of.move_to_end(block_hash)
        elif len(self._slot_of) < len(self._slots):
            self._slot_of[block_hash] = self._slots[len(self._slot_of)]
        else:
            _, evicted = self._slot_of.popitem(last=False)
            self._slot_of[block_hash] = evicted
        return self._slot_of[block_hash]

    def reset(self) -> None:
        self._slot_of.clear()


def extend_block_hashes(block_hashes: list[bytes], tokens: Ids, block_tokens: int, salt: str) -> None:
    """Add a hash for each further whole block of `tokens`: a digest of everything that its contents depend on.

    That includes the token after the block, which the draft layer's last row takes as its input. It also
    means that a prompt's last token is never cached, and that one has to be computed to sample from.
    """
    tail = memoryview(tokens[len(block_hashes) * block_tokens :])
    for start in range(0, len(tail) - block_tokens, block_tokens):
        before = block_hashes[-1] if block_hashes else hashlib.sha256(salt.encode()).digest()
        block_hashes.append(hashlib.sha256(before + tail[start : start + block_tokens + 1]).digest())
