"""An estimate of what one replica has cached, good enough to route by. A wrong guess only costs a prefill."""

from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from braid.protocol import EngineInfo, Request


def prompt_hashes(request: Request, block_tokens: int) -> list[int]:
    """A hash of the prompt up to the end of each whole block. It is the same in every process."""
    data = memoryview(request.prompt)
    running = blake2b(request.cache_salt.encode() + b"\0", digest_size=7)
    prefix_hashes = []
    for end in range(block_tokens, len(data) + 1, block_tokens):
        running.update(data[end - block_tokens : end])
        prefix_hashes.append(int.from_bytes(running.digest()))
    return prefix_hashes


def session_hashes(request: Request) -> list[int]:
    if request.session_id is None:
        return []
    return [int.from_bytes(blake2b(request.session_id.encode(), digest_size=7, person=b"session").digest())]


class PrefixIndex:
    """The hashes of the most recent prompts, as many as the replica has blocks on its devices or in host memory."""

    def __init__(self, info: EngineInfo) -> None:
        self._capacity = max(info.blocks, info.host_blocks)  # The host has a copy of what the devices have.
        self.prefix_hashes: OrderedDict[int, None] = OrderedDict()  # Oldest first.

    def add(self, prefix_hashes: Iterable[int]) -> None:
        """Give a prompt's hashes last to first, so that its tail is forgotten before its head, as in the engine."""
        for prefix_hash in prefix_hashes:
            self.prefix_hashes[prefix_hash] = None
            self.prefix_hashes.move_to_end(prefix_hash)
        while len(self.prefix_hashes) > self._capacity:
            self.prefix_hashes.popitem(last=False)

    def matched_blocks(self, prefix_hashes: list[int]) -> int:
        """How many of a prompt's leading blocks are held."""
        for index, prefix_hash in enumerate(prefix_hashes):
            if prefix_hash not in self.prefix_hashes:
                return index
        return len(prefix_hashes)
