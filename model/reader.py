"""Reads a checkpoint at the speed of its storage: once for each node, in file order, and in large reads.

A rank needs a slice of almost every tensor, and a slice of columns touches all of its pages. Ranks that each fetched
their own would read the checkpoint several times over, in small pieces. So the ranks of a node share a ring of host
memory, which holds a few windows of the checkpoint. Each reads its share of the coming windows, while it copies its
slices out of the current one.
"""

import math
import mmap
import os
import secrets
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from braid.model.checkpoint import Checkpoint, Extent, Read

WINDOW_BYTES = 128 << 20
RING_WINDOWS = 3  # One is being copied out, while storage has two to work on.
READ_BYTES = 8 << 20
READS_IN_FLIGHT = 32  # On a node. Network storage needs many to reach its rate.
GAP_BYTES = 64 << 10  # Unwanted bytes between two tensors are read too, up to this many, rather than split a read.
ALIGNMENT = 64
SCALES = "_scale", "_scale_inv", "_scale_2"  # After a weight's name. They come whole with each band of it.

Poll = Callable[[Any], list[Any]]  # Every rank's value, as `World.poll` gives them. It is also a barrier.


class Band(NamedTuple):
    """Whole rows of a stored tensor. Ranks that want the same rows must cut them into the same bands."""

    name: str
    start: int
    stop: int


class Window:
    """Bands that are in host memory together, and where their bytes lie there."""

    def __init__(self, bands: list[Band], extents: Iterable[Extent]) -> None:
        self.bands = bands
        self.runs = _join_neighbours(extents)
        self.positions: list[int] = []
        self.size = 0
        for run in self.runs:
            position = self.size + (run.start - self.size) % ALIGNMENT  # Tensors stay as aligned as in the file.
            self.positions.append(position)
            self.size = position + run.size

    def reads(self) -> Iterator[Extent]:
        for run in self.runs:
            for start in range(run.start, run.stop, READ_BYTES):
                yield Extent(run.file, start, min(start + READ_BYTES, run.stop))

    def bytes_of(self, extent: Extent, buffer: memoryview) -> memoryview:
        index = bisect_right(self.runs, (extent.file, extent.start, math.inf)) - 1
        run = self.runs[index]
        assert run.file == extent.file and run.start <= extent.start and extent.stop <= run.stop, "it was not declared"
        position = self.positions[index] + extent.start - run.start
        return buffer[position : position + extent.size]

    def read(self, checkpoint: Checkpoint, buffer: memoryview, name: str, part: tuple[slice, ...]) -> Tensor:
        stored = checkpoint[name]
        return stored.view(self.bytes_of(stored.extent(part), buffer), part)


def _join_neighbours(extents: Iterable[Extent]) -> list[Extent]:
    runs: list[Extent] = []
    for extent in sorted(extents):
        if runs and runs[-1].file == extent.file and extent.start <= runs[-1].stop + GAP_BYTES:
            runs[-1] = runs[-1]._replace(stop=max(runs[-1].stop, extent.stop))
        else:
            runs.append(extent)
    return runs


def plan_windows(checkpoint: Checkpoint, bands: Iterable[Band]) -> list[Window]:
    """In file order. It is a function of its arguments alone, so the ranks of a node agree on it."""
    located = sorted((checkpoint[band.name].extent((slice(band.start, band.stop),)), band) for band in bands)
    windows = []
    members = list[Band]()
    extents = list[Extent]()
    size = 0
    for rows, band in located:
        scales = (checkpoint.get(band.name + suffix) for suffix in SCALES)
        needed = [rows, *(stored.extent() for stored in scales if stored)]
        band_size = sum(extent.size for extent in needed)
        if members and size + band_size > WINDOW_BYTES:
            windows.append(Window(members, extents))
            members = []
            extents = []
            size = 0
        members.append(band)
        extents += needed
        size += band_size
    return [*windows, Window(members, extents)] if members else windows


class Offer(NamedTuple):
    """What a rank tells the others before the reading starts."""

    memory: str  # The path of a memory file of its own, which only the processes of its node can open.
    token: str  # That file's name.
    bands: list[tuple[str, int, int]]  # As plain tuples, which pickle several times faster.

    def is_on_this_node(self) -> bool:
        with suppress(OSError):
            return self.token in os.readlink(self.memory)
        return False


def read_windows(checkpoint: Checkpoint, bands: Collection[Band], poll: Poll) -> Iterator[tuple[list[Band], Read]]:
    """Each window's bands, those of the node's other ranks included, and a `Read` that lasts until the next window.

    Every rank must run it to its end. The ring is an anonymous file, so it needs no room in /dev/shm and cannot leak.
    """
    token = f"braid-weights-{secrets.token_hex(8)}"
    with open(os.memfd_create(token), "rb") as own_memory:
        own = Offer(f"/proc/{os.getpid()}/fd/{own_memory.fileno()}", token, [(*band,) for band in bands])
        neighbours = [offer for offer in poll(own) if offer.is_on_this_node()]
        own_place = [offer.token for offer in neighbours].index(token)
        wanted = {band for offer in neighbours for band in offer.bands}
        windows = plan_windows(checkpoint, map(Band._make, wanted))
        buffers = _open_ring(neighbours[0].memory, windows)
        rounds = max(poll(len(windows)))  # Nodes may differ. After this, all have opened their ring.

    with ThreadPoolExecutor(-(-READS_IN_FLIGHT // len(neighbours)), "braid-read") as readers:
        pending = deque[list[Future[None]]]()

        def start_reading(number: int) -> None:
            if number >= len(windows):
                return
            window = windows[number]
            buffer = buffers[number % RING_WINDOWS]
            first = (own_place + number) % len(neighbours)  # Ranks take turns, since the first may get one more.
            share = list(window.reads())[first :: len(neighbours)]
            pending.append([readers.submit(extent.read_into, window.bytes_of(extent, buffer)) for extent in share])

        for number in range(RING_WINDOWS - 1):
            start_reading(number)
        for number in range(rounds):
            for read in pending.popleft() if pending else ():
                read.result()
            poll(None)  # All have read their share of this window, and are done with the last one's buffer.
            start_reading(number + RING_WINDOWS - 1)
            if number < len(windows):
                window = windows[number]
                yield window.bands, partial(window.read, checkpoint, buffers[number % RING_WINDOWS])


def _open_ring(path: str, windows: list[Window]) -> list[memoryview]:
    """Its pages are mapped at once, so that no copy to a GPU meets a page fault."""
    buffer_size = max((window.size for window in windows), default=1)
    buffer_size += -buffer_size % mmap.PAGESIZE
    size = buffer_size * min(RING_WINDOWS, max(len(windows), 1))
    with open(path, "r+b") as file:
        file.truncate(size)
        ring = memoryview(mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    return [ring[start : start + buffer_size] for start in range(0, size, buffer_size)]
