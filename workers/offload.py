"""Carries out transfers between the KV pool and pinned host memory, beside the steps.

A row here is one block of the pool, or one slot's state, in all layers together.

A save is packed into a buffer on the steps' own stream, so the next step may overwrite its rows, and a side stream
copies the buffer out. A load runs on side streams alone, a piece at a time, and no step waits for it.

Ranks that hold the same KV each keep one share of every block. They gather the shares when a load is completed, on the
steps' stream, which keeps all collectives in the order of the plans.
"""

import itertools
import logging
import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from braid.comm.group import Group
from braid.comm.world import World
from braid.config import PAGE_TOKENS, Config, ConfigError
from braid.engine.host_cache import KVTransfer, RowKind
from braid.model.transformer import Transformer
from braid.ops.packing import packing
from braid.ops.table import Ops
from braid.protocol import EngineInfo
from braid.workers.host_memory import auto_bytes_per_gpu, check_host_memory, visible_gpus
from braid.workers.memory import GIB

log = logging.getLogger(__name__)

LOAD_BYTES = 64 << 20  # One piece of a load. Its copy covers the last piece's wait for a gap between kernels.
LOAD_STREAMS = 2  # One piece is unpacked while the next crosses the link.
GATHER_BYTES = 256 << 20  # What all ranks together gather in one call.
AUTO_POOLS = 16  # By default the host holds at most so many times the KV pool.
WORD = 4  # Rows move as int32.


class RowLayout(NamedTuple):
    """How a rank moves one kind of row."""

    tensors: list[Tensor]  # [rows, words], int32
    holders: int  # Ranks whose rows are the same.
    width: int  # Words in a rank's share of a row.
    piece_rows: int  # Shares in one piece of a load.
    outbox_rows: int  # Shares in the buffer for saves and gathers.

    @property
    def share_bytes(self) -> int:
        return WORD * self.width

    @property
    def staging_bytes(self) -> int:
        return (LOAD_STREAMS * self.piece_rows + self.outbox_rows) * self.share_bytes


def row_layouts(config: Config, model: Transformer, sizes: EngineInfo, on_gpu: bool) -> dict[RowKind, RowLayout]:
    """From what the layers say that they store. There are none if the host cache is off."""
    if not config.kv_offload_gb or not config.enable_prefix_caching:
        return {}
    if config.kv_offload_gb == "auto" and not on_gpu:
        return {}
    ranks = model.context.tp.size

    def lay_out(tensors: list[Tensor], holders: int, longest_load: int, usual_save: int) -> RowLayout:
        words = [tensor.view(torch.int32) for tensor in tensors]
        width = -(-sum(tensor.shape[1] for tensor in words) // holders)
        piece_rows = max(1, min(longest_load, LOAD_BYTES // (WORD * width)))
        gathered = max(1, min(longest_load, GATHER_BYTES // (ranks * WORD * width))) if holders > 1 else 0
        return RowLayout(words, holders, width, piece_rows, max(ranks * gathered, usual_save))

    storage = model.storage()
    pages = [x.tensor.view(len(x.tensor) * x.tokens_per_row // PAGE_TOKENS, -1) for x in storage if x.paged]
    layouts: dict[RowKind, RowLayout] = {}
    layouts["block"] = lay_out(
        pages,
        holders=min(x.holders for x in storage if x.paged),
        longest_load=-(-sizes.max_model_len // sizes.block_tokens),
        usual_save=-(-sizes.max_num_batched_tokens // sizes.block_tokens),
    )
    if states := [x.tensor.view(len(x.tensor), -1) for x in storage if not x.paged]:
        holders = min(x.holders for x in storage if not x.paged)
        layouts["state"] = lay_out(states, holders, longest_load=1, usual_save=1)
    return layouts


def staging_bytes(config: Config, model: Transformer, sizes: EngineInfo) -> int:
    """On a GPU."""
    return sum(layout.staging_bytes for layout in row_layouts(config, model, sizes, on_gpu=True).values())


class Offloader:
    """A rank's side of the host cache. It has no copiers if that is off."""

    def __init__(
        self, config: Config, world: World, model: Transformer, sizes: EngineInfo, progress: Callable[[str], None]
    ) -> None:
        check_host_memory(config, world)  # It was checked before loading too, but that takes minutes.
        layouts = row_layouts(config, model, sizes, on_gpu=world.device.type == "cuda")
        slots = _count_slots(config, world, layouts, sizes)
        shapes = {kind: (count, layouts[kind].width) for kind, count in slots.items()}
        hosts = _pin_all(config, world, shapes, progress)
        context = model.context
        self.copiers = {
            kind: KVCopier(layouts[kind], host, context.ops, context.tp, context.dcp) for kind, host in hosts.items()
        }
        self._loads: dict[int, tuple[KVTransfer, list[torch.cuda.Event]]] = {}  # Under way, by id.
        slots = {kind: len(host) for kind, host in hosts.items()}
        self.info = replace(sizes, host_blocks=slots.get("block", 0), host_states=slots.get("state", 0))
        if hosts and world.rank == 0:
            gigabytes = sum(host.nbytes for host in hosts.values()) / GIB
            tokens = self.info.host_blocks * sizes.block_tokens
            log.info("Host cache: %s tokens, in %.1f GiB of pinned memory a rank", f"{tokens:,}", gigabytes)

    @property
    def loading(self) -> bool:
        return bool(self._loads)

    def start(self, transfers: list[KVTransfer]) -> None:
        """They follow every step that is queued, and each other."""
        for transfer in transfers:
            copier = self.copiers[transfer.kind]
            if transfer.direction == "save":
                copier.save(transfer.host_slots, transfer.rows)
            else:
                self._loads[transfer.id] = transfer, copier.load(transfer.host_slots, transfer.rows)

    def finished(self) -> list[int]:
        """The loads that have ended on this rank. Its peers started them at the same time."""
        return [id_ for id_, (_, events) in self._loads.items() if all(event.query() for event in events)]

    def complete(self, transfer_ids: list[int]) -> None:
        """Every step that is queued from now on sees these loads' rows. All ranks must call it alike."""
        for transfer_id in transfer_ids:
            transfer, events = self._loads.pop(transfer_id)
            self.copiers[transfer.kind].complete(transfer.rows, events)


class SideStream(NamedTuple):
    """A side stream with its staging buffer. A CPU has no stream, and copies at once."""

    stream: torch.cuda.Stream | None
    buffer: Tensor  # [shares, width]


class KVCopier:
    """Moves one kind of row."""

    def __init__(self, layout: RowLayout, host: Tensor, ops: Ops, tp: Group, dcp: Group) -> None:
        self.host = host  # [slots, width]
        self._ops = ops
        self._tp = tp
        self._device = layout.tensors[0].device
        self._cuda = self._device.type == "cuda"
        stride = dcp.size
        share = self._tp.rank // stride % layout.holders
        first_holder = self._tp.rank - share * stride
        self._holders = range(first_holder, first_holder + layout.holders * stride, stride)
        self._own_share = packing(layout.tensors, layout.width, share)
        self._all_shares = packing(layout.tensors, layout.width)
        self._outbox = self._side_stream(layout.outbox_rows, layout.width)
        self._inboxes = [self._side_stream(layout.piece_rows, layout.width) for _ in range(LOAD_STREAMS)]
        self._next_inbox = itertools.cycle(self._inboxes)
        if self._cuda:
            weakref.finalize(self, _drain, [self._outbox, *self._inboxes], host).atexit = False
        self.save([0], [0])  # Compiles and connects. Row 0 returns as it was.
        for _ in self._inboxes:
            self.complete([0], self.load([0], [0]))

    def save(self, host_slots: list[int], rows: list[int]) -> None:
        outbox = self._outbox
        for piece in _pieces(len(rows), len(outbox.buffer)):
            self._await_outbox()
            packed = outbox.buffer[: len(rows[piece])]
            self._ops.move_rows(self._own_share, self._upload(rows[piece]), packed[None], unpack=False)
            with self._aside(outbox):
                for host, staged in self._contiguous(host_slots[piece], packed):
                    host.copy_(staged, non_blocking=True)

    def load(self, host_slots: list[int], rows: list[int]) -> list[torch.cuda.Event]:
        """Returns the events that mark its end."""
        used: set[torch.cuda.Stream | None] = set()
        for piece in _pieces(len(rows), len(self._inboxes[0].buffer)):
            inbox = next(self._next_inbox)
            packed = inbox.buffer[: len(rows[piece])]
            with self._aside(inbox):
                for host, staged in self._contiguous(host_slots[piece], packed):
                    staged.copy_(host, non_blocking=True)
                self._ops.move_rows(self._own_share, self._upload(rows[piece]), packed[None], unpack=True)
            used.add(inbox.stream)
        return [stream.record_event() for stream in used if stream is not None]

    def complete(self, rows: list[int], events: list[torch.cuda.Event]) -> None:
        for event in events:
            torch.cuda.current_stream().wait_event(event)
        if len(self._holders) == 1:
            return
        self._await_outbox()
        ranks, holders = self._tp.size, self._holders
        for piece in _pieces(len(rows), len(self._outbox.buffer) // ranks):
            at = self._upload(rows[piece])
            shares = self._outbox.buffer[: ranks * len(at)].view(ranks, len(at), -1)
            self._ops.move_rows(self._own_share, at, shares[self._tp.rank, None], unpack=False)
            self._tp.all_gather_in_place(shares)
            self._ops.move_rows(self._all_shares, at, shares[holders.start : holders.stop : holders.step], unpack=True)

    def _side_stream(self, shares: int, width: int) -> SideStream:
        stream = torch.cuda.Stream(priority=-1) if self._cuda else None  # Its small kernels slip between a step's.
        return SideStream(stream, torch.zeros(shares, width, dtype=torch.int32, device=self._device))

    def _contiguous(self, slots: list[int], staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run of neighbouring slots, with its place in `staged`."""
        breaks = [at for at in range(1, len(slots)) if slots[at] != slots[at - 1] + 1]
        for start, end in itertools.pairwise([0, *breaks, len(slots)]):
            yield self.host[slots[start] : slots[start] + end - start], staged[start:end]

    def _upload(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, pin_memory=self._cuda).to(self._device, non_blocking=True)

    def _await_outbox(self) -> None:
        if self._outbox.stream is not None:
            torch.cuda.current_stream().wait_stream(self._outbox.stream)

    @contextmanager
    def _aside(self, side: SideStream) -> Iterator[None]:
        """The body follows all the steps and saves that are queued so far, and holds up none of the later ones."""
        if side.stream is None or self._outbox.stream is None:
            yield
            return
        side.stream.wait_stream(torch.cuda.current_stream())
        side.stream.wait_stream(self._outbox.stream)
        with torch.cuda.stream(side.stream):
            yield


def _pieces(count: int, most: int) -> Iterator[slice]:
    return (slice(start, start + most) for start in range(0, count, most))


def _drain(sides: list[SideStream], host: Tensor) -> None:
    """The buffers and the host's memory must outlive the last copy."""
    for side in sides:
        assert side.stream is not None
        side.stream.synchronize()


def _count_slots(
    config: Config, world: World, layouts: dict[RowKind, RowLayout], sizes: EngineInfo
) -> dict[RowKind, int]:
    """How many rows of each kind the host holds. The kinds share its memory equally."""
    if not layouts:
        return {}
    if config.kv_offload_gb != "auto":
        each = int(config.kv_offload_gb * GIB) // (world.tp.size * len(layouts))
        for kind, layout in layouts.items():
            if each < layout.share_bytes:
                least = world.tp.size * len(layouts) * layout.share_bytes / GIB
                raise ConfigError(f"kv_offload_gb ({config.kv_offload_gb:g}) is too low: one {kind} needs {least:.3g}")
        return {kind: each // layout.share_bytes for kind, layout in layouts.items()}

    gpus = visible_gpus() or torch.cuda.device_count()
    each = min(world.poll(auto_bytes_per_gpu(gpus))) // (config.ranks_per_gpu * len(layouts))
    pool_bytes = sizes.blocks * layouts["block"].share_bytes
    if each <= pool_bytes:
        if world.rank == 0:
            log.info("Host cache: off, since this replica's share of host memory is no larger than its KV pool")
        return {}
    each = min(each, AUTO_POOLS * pool_bytes)
    return {kind: max(1, each // layout.share_bytes) for kind, layout in layouts.items()}


def _pin_all(
    config: Config, world: World, shapes: dict[RowKind, tuple[int, int]], progress: Callable[[str], None]
) -> dict[RowKind, Tensor]:
    """A size that was asked for must be had. The default gives way, on all ranks or none."""
    if not shapes:
        return {}
    hosts = {}
    fault = None
    try:
        hosts = {kind: pin(shape, world.device, progress) for kind, shape in shapes.items()}
    except OSError as error:
        gigabytes = sum(WORD * slots * width for slots, width in shapes.values()) / GIB
        fault = f"rank {world.rank} could not pin {gigabytes:.1f} GiB ({error})"
    fault = next(filter(None, world.poll(fault)), None)
    if fault is None:
        return hosts
    if config.kv_offload_gb != "auto":
        raise ConfigError(f"kv_offload_gb is too high: {fault}")
    if world.rank == 0:
        log.warning("Host cache: off, since %s", fault)
    return {}


def pin(shape: tuple[int, int], device: torch.device, progress: Callable[[str], None]) -> Tensor:
    """torch's own pinned allocator would round the size up to a power of two."""
    memory = mmap.mmap(-1, WORD * shape[0] * shape[1], flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    host = torch.frombuffer(memory, dtype=torch.int32).view(shape)
    for part in host.view(-1).split(GIB // WORD):
        progress("pinning host memory")
        part.zero_()
    if device.type == "cuda":
        from cuda.bindings import driver  # Through the runtime, a refusal would also fail torch's next launch.

        (code,) = driver.cuMemHostRegister(host.data_ptr(), host.nbytes, 0)
        if code != driver.CUresult.CUDA_SUCCESS:
            raise OSError(driver.cuGetErrorString(code)[1].decode())
        weakref.finalize(host, _unpin, host.data_ptr(), memory).atexit = False
    return host


def _unpin(address: int, memory: mmap.mmap) -> None:
    """Holding `memory` keeps it mapped until then."""
    from cuda.bindings import driver

    driver.cuMemHostUnregister(address)
