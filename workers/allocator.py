"""torch's CUDA allocator, emulated, for planning memory on the meta device."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 1 << 20


class Allocator(TorchDispatchMode):
    """Follows what torch's CUDA allocator would reserve: segments that it splits by best fit, and keeps."""

    def __init__(self) -> None:
        super().__init__()
        self.reserved = self.used = 0
        self._free: dict[int, tuple[int, bool]] = {}  # By address: a size, and whether it is in the pool of small ones.
        self._end = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not any(returned.alias_info for returned in func._schema.returns):
            for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
                if size := storage.nbytes() + -storage.nbytes() % 512:
                    weakref.finalize(storage, self._release, *self._take(size), size <= MIB).atexit = False
        return result

    def _take(self, size: int) -> tuple[int, int]:
        small = size <= MIB
        fits = [(room, at) for at, (room, pool) in self._free.items() if pool == small and room >= size]
        if fits:
            room, at = min(fits)
            del self._free[at]
        else:
            room, at = 2 * MIB if small else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB), self._end
            self.reserved, self._end = self.reserved + room, at + room + 1  # The gap keeps segments from merging.
        if room - size > (0 if small else MIB):
            self._free[at + size], room = (room - size, small), size
        self.used += room
        return at, room

    def _release(self, at: int, size: int, small: bool) -> None:
        self.used -= size
        size += self._free.pop(at + size, (0,))[0]
        first = next((start for start, (room, _) in self._free.items() if start + room == at), at)
        self._free[first] = at + size - first, small


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that `work` would reserve on a GPU."""
    with Allocator() as allocator:
        work()
    return allocator.reserved
