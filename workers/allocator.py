"""torch's CUDA allocator, emulated, for planning memory on the meta device."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 1 << 20


class Block(NamedTuple):
    size: int
    small: bool  # Blocks of up to 1 MiB have a pool of their own.


class Allocator(TorchDispatchMode):
    """Follows what torch's CUDA allocator would reserve: segments that it splits by best fit, and keeps."""

    def __init__(self) -> None:
        super().__init__()
        self.reserved = self.used = 0
        self._free: dict[int, Block] = {}  # By address.
        self._end = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not any(returned.alias_info for returned in func._schema.returns):
            for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
                if size := storage.nbytes() + -storage.nbytes() % 512:
                    weakref.finalize(storage, self._release, *self._take(size)).atexit = False
        return result

    def _take(self, size: int) -> tuple[int, Block]:
        """An address, and the block there."""
        small = size <= MIB
        fits = [(free.size, at) for at, free in self._free.items() if free.small == small and free.size >= size]
        if fits:
            room, at = min(fits)
            del self._free[at]
        else:
            room = _segment_bytes(size)
            at = self._end
            self.reserved += room
            self._end += room + 1  # The gap keeps segments from merging.
        if room - size > (0 if small else MIB):
            self._free[at + size] = Block(room - size, small)
            room = size
        self.used += room
        return at, Block(room, small)

    def _release(self, at: int, block: Block) -> None:
        """It merges with the free blocks on both sides."""
        self.used -= block.size
        end = at + block.size
        if following := self._free.pop(end, None):
            end += following.size
        first = next((start for start, free in self._free.items() if start + free.size == at), at)
        self._free[first] = Block(end - first, block.small)


def _segment_bytes(size: int) -> int:
    if size <= MIB:
        return 2 * MIB
    if size < 10 * MIB:
        return 20 * MIB
    return size + -size % (2 * MIB)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that `work` would reserve on a GPU."""
    with Allocator() as allocator:
        work()
    return allocator.reserved
