"""Carries out transfers between the KV pool and pinned host memory, beside the steps.

Only the steps' own stream touches the pool or joins a collective, so both stay in the order of the plans. It packs
rows into a staging buffer and unpacks them from it. A side stream copies between that buffer and the host.

Ranks that hold the same KV each keep one share of every block, and gather the shares when it returns.
"""

import itertools
import mmap
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from braid.comm.world import World
from braid.config import PAGE_TOKENS, Config, ConfigError
from braid.engine.offload import Transfer
from braid.model.spec import GQASpec
from braid.model.transformer import Transformer
from braid.ops.packing import packing
from braid.protocol import EngineInfo
from braid.workers.memory import GIB

LOAD_BYTES = 64 << 20  # What a rank loads beside one step. PCIe must finish it sooner than a decode step does.
GATHER_BYTES = 512 << 20  # What all ranks together load, if they must gather it.


class Layout(NamedTuple):
    """How a rank keeps one kind of row: blocks, or recurrent states."""

    tensors: list[Tensor]  # [rows, words], int32
    holders: int  # Ranks whose rows are the same.
    width: int  # Words in a rank's share of a row.
    slots: int  # Shares that its host memory holds.
    loads: int  # The most in one transfer.
    staged: int  # Shares that its staging buffer holds.


def layouts(config: Config, model: Transformer, sizes: EngineInfo) -> list[Layout]:
    """For blocks, and then for a recurrent model's states, which get half of the memory."""
    if not config.kv_offload_gb:
        return []
    tp, dcp = config.tensor_parallel_size, config.decode_context_parallel_size
    pages = [x.view(len(x) // PAGE_TOKENS, -1) for store in model.stores for x in store if x is not None]
    states = [x.view(len(x), -1) for layer in model.stack.recurrents for x in layer.state]
    mixers = (layer.attention for layer in model.context.spec.layers)
    kv_heads = max(mixer.kv_heads if isinstance(mixer, GQASpec) else 1 for mixer in mixers)

    def lay_out(kind: str, tensors: list[Tensor], holders: int, most_loads: int, usual_saves: int) -> Layout:
        words = [x.view(torch.int32) for x in tensors]
        width, parts = -(-sum(x.shape[1] for x in words) // holders), tp * (2 if states else 1)
        if not (slots := int(config.kv_offload_gb * GIB) // (parts * 4 * width)):
            least = parts * 4 * width / GIB
            raise ConfigError(f"kv_offload_gb ({config.kv_offload_gb:g}) is too low: one {kind} needs {least:.3g}")
        senders = tp if holders > 1 else 1
        loads = max(1, min(most_loads, min(LOAD_BYTES, GATHER_BYTES // senders) // (4 * width)))
        return Layout(words, holders, width, slots, loads, max(senders * loads, usual_saves))

    longest, chunk = (-(-n // sizes.block_tokens) for n in (sizes.max_model_len, sizes.max_num_batched_tokens))
    blocks = lay_out("block", pages, max(1, tp // kv_heads) // dcp, longest, chunk)
    return [blocks, lay_out("recurrent state", states, 1, 1, 1)] if states else [blocks]


def staging_bytes(config: Config, model: Transformer, sizes: EngineInfo) -> int:
    return sum(4 * layout.staged * layout.width for layout in layouts(config, model, sizes))


def with_host(config: Config, model: Transformer, sizes: EngineInfo) -> EngineInfo:
    if not (kinds := layouts(config, model, sizes)):
        return sizes
    states = sum(layout.slots for layout in kinds[1:])
    return replace(sizes, host_blocks=kinds[0].slots, host_states=states, restore_blocks=kinds[0].loads)


class KVCopier:
    def __init__(self, layout: Layout, model: Transformer, progress: Callable[[str], None]) -> None:
        context, device = model.context, model.context.load.device
        self._layout, self._ops, self._tp, step = layout, context.ops, context.tp, context.dcp.size
        share = self._tp.rank // step % layout.holders
        first = self._tp.rank - share * step
        self._holders = slice(first, first + layout.holders * step, step)
        self._own, self._all = packing(layout.tensors, layout.width, share), packing(layout.tensors, layout.width)
        self._staging = torch.zeros(layout.staged, layout.width, dtype=torch.int32, device=device)
        self._side = torch.cuda.Stream() if device.type == "cuda" else None
        self.host = self._allocate(progress)
        self.run(Transfer(False, [], [(0, 0)], [0]))  # Compiles and connects. Row 0 returns as it was.
        self.run(Transfer(False, [0], [], []))

    def run(self, transfer: Transfer) -> None:
        if transfer.arrivals:
            self._await_copies()
            inbox = self._inbox(len(transfer.arrivals))
            if len(inbox) > 1:
                self._tp.all_gather_in_place(inbox)
                inbox = inbox[self._holders]
            self._ops.move_rows(self._all, self._upload(transfer.arrivals), inbox, unpack=True)
        for start in range(0, len(transfer.saves), len(self._staging)):
            slots, rows = map(list, zip(*transfer.saves[start : start + len(self._staging)], strict=True))
            self._await_copies()
            self._ops.move_rows(self._own, self._upload(rows), self._staging[None, : len(rows)], unpack=False)
            with self._aside():
                for host, staged in self._runs(slots, self._staging):
                    host.copy_(staged, non_blocking=True)
        if transfer.loads:
            inbox = self._inbox(len(transfer.loads))
            with self._aside():
                for host, staged in self._runs(transfer.loads, inbox[self._tp.rank % len(inbox)]):
                    staged.copy_(host, non_blocking=True)

    def _inbox(self, count: int) -> Tensor:
        """[ranks that gather, count, width]"""
        senders = self._tp.size if self._layout.holders > 1 else 1
        return self._staging[: senders * count].view(senders, count, -1)

    def _runs(self, slots: list[int], staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run of neighbouring slots, with its place in `staged`."""
        breaks = [at for at in range(1, len(slots)) if slots[at] != slots[at - 1] + 1]
        for start, end in itertools.pairwise([0, *breaks, len(slots)]):
            yield self.host[slots[start] : slots[start] + end - start], staged[start:end]

    def _upload(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, pin_memory=self._side is not None).to(self._staging.device, non_blocking=True)

    def _await_copies(self) -> None:
        if self._side is not None:
            torch.cuda.current_stream().wait_stream(self._side)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The body follows all that is queued so far, and holds up nothing until `_await_copies`."""
        if self._side is None:
            yield
            return
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            yield

    def _allocate(self, progress: Callable[[str], None]) -> Tensor:
        """torch's own pinned allocator would round the size up to a power of two."""
        size = 4 * self._layout.slots * self._layout.width
        refusal = f"kv_offload_gb is too high: rank {self._tp.rank} could not pin {size / GIB:.1f} GiB"
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise ConfigError(f"{refusal} ({error.strerror})") from error
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        host = torch.frombuffer(memory, dtype=torch.int32)
        for part in host.split(GIB // 4):
            progress("pinning host memory")
            part.zero_()
        if self._side is not None:
            runtime = torch.cuda.cudart()
            if int(code := runtime.cudaHostRegister(host.data_ptr(), size, 0)):
                raise ConfigError(f"{refusal} ({runtime.cudaGetErrorString(code)})")
            weakref.finalize(self, _unpin, self._side, host, self._staging).atexit = False
        return host.view(self._layout.slots, -1)


def _unpin(side: torch.cuda.Stream, host: Tensor, staging: Tensor) -> None:
    """Both tensors must outlive the last copy."""
    side.synchronize()
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def check_host_memory(config: Config, world: World) -> None:
    """Refuse a size that the kernel would grant, and then kill a process for using."""
    if not config.kv_offload_gb:
        return
    nodes = world.poll((socket.gethostname(), _available_bytes()))
    for node, available in nodes:
        wanted = config.kv_offload_gb * sum(name == node for name, _ in nodes) / len(nodes)
        if wanted * GIB > available:
            raise ConfigError(
                f"kv_offload_gb ({config.kv_offload_gb:g}) is too high: it would pin {wanted:.1f} GiB on {node}, "
                f"which has {available / GIB:.1f} GiB available"
            )


def _available_bytes(proc: Path = Path("/proc"), cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Within the container's limit too. Cached files count as available."""

    def field(file: Path, name: str) -> int:
        words = file.read_text().split()
        return int(words[words.index(name) + 1])

    available = float("inf")
    with suppress(OSError, ValueError):
        available = field(proc / "meminfo", "MemAvailable:") << 10
    with suppress(OSError, ValueError):  # With no limit, the file says "max".
        used = sum(field(cgroup / "memory.stat", name) for name in ("anon", "shmem"))
        available = min(available, int((cgroup / "memory.max").read_text()) - used)
    return available
