"""The KV pool as numbered blocks, with the prefix cache. A block is one page on each rank of a DCP group."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

from braid.protocol import Ids


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self._users = [0] * blocks
        self._unused = OrderedDict.fromkeys(range(blocks))  # In the order of eviction.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """Blocks that no sequence uses, cached or not."""
        return len(self._unused)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def match(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for as many of the first `block_hashes` as possible."""
        blocks = []
        for block_hash in block_hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def in_use(self, blocks: list[int]) -> int:
        return sum(self._users[block] > 0 for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._users[block] += 1
            self._unused.pop(block, None)

    def take(self, count: int) -> list[int]:
        blocks = [self._unused.popitem(last=False)[0] for _ in range(count)]
        for block in blocks:
            self._users[block] = 1
            if (block_hash := self._hash_of.pop(block, None)) is not None:
                del self._block_of[block_hash]
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def release(self, blocks: list[int]) -> None:
        """A sequence's end is evicted before its start, and blocks that cache nothing before either."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                self._unused[block] = None
                self._unused.move_to_end(block, last=block in self._hash_of)

    def forget(self) -> None:
        self._block_of.clear()
        self._hash_of.clear()


class SavedStates:
    """Copies of recurrent state, each in a spare slot and named after the block that it follows."""

    def __init__(self, slots: range) -> None:
        self._spare = list(slots)
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # In the order of eviction.

    def find(self, block_hash: bytes) -> int | None:
        return self._slot_of.get(block_hash)

    def match(self, block_hashes: list[bytes]) -> int:
        """How many of these blocks the latest saved state covers."""
        return next((count for count in range(len(block_hashes), 0, -1) if block_hashes[count - 1] in self._slot_of), 0)

    def slot(self, block_hash: bytes) -> int:
        """Where that state is, or else where to save it."""
        if block_hash not in self._slot_of:
            self._slot_of[block_hash] = self._spare.pop() if self._spare else self._slot_of.popitem(last=False)[1]
        self._slot_of.move_to_end(block_hash)
        return self._slot_of[block_hash]


def extend_block_hashes(block_hashes: list[bytes], tokens: Ids, block_tokens: int, salt: str) -> None:
    """Name each further whole block of `tokens` by a digest of everything that its contents depend on.

    That includes the token after the block, which the draft layer's last row takes as its input. It also
    means that a prompt's last token is never cached, and that one has to be computed to sample from.
    """
    tail = memoryview(tokens[len(block_hashes) * block_tokens :])
    for start in range(0, len(tail) - block_tokens, block_tokens):
        before = block_hashes[-1] if block_hashes else hashlib.sha256(salt.encode()).digest()
        block_hashes.append(hashlib.sha256(before + tail[start : start + block_tokens + 1]).digest())
