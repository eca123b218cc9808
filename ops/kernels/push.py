"""Launching the exchanges of push.cu, which explains how they work. Their references are in comm/workspace.py."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.gather import Chunks, PageCopy, Transfer
from braid.ops.kernels.nvrtc import Program
from braid.ops.link import peer_content

MAX_TRANSFERS = 10
MAX_COPIES = 6
TASK_UNITS = 128
MAX_BLOCKS = 128  # Blocks wait for their peers, so there are no more than the card runs at once.
PUSH_WARPS = 16
GATHER_BLOCKS = 16  # Few and small, since they run beside other kernels.
GATHER_WARPS = 8

# The structs of push.cu.
PEERS = struct.Struct("3Pq")
TRANSFER = struct.Struct("P7q6i2I2i")
PAGE_COPY = struct.Struct("Pq6i")


class PeerWorkspace:
    """One rank's end of a workspace that all ranks of its group have mapped. It serves one of the two kernels."""

    def __init__(self, rank: int, ranks: int, local: Tensor, pointers: Tensor, link: Tensor | None) -> None:
        self._rank = rank
        self._ranks = ranks
        self._local = local
        self._signals = torch.zeros(MAX_BLOCKS, dtype=torch.int32, device=local.device)
        self._peers = PEERS.pack(_address(pointers), _address(self._signals), _address(link), rank)

    def exchange(self, transfers: Sequence[Transfer]) -> None:
        packed = []
        tasks = 0
        for transfer in transfers:
            _, outer, inner, width = transfer.target.shape
            width *= transfer.target.itemsize
            parts, part_stride = 1, 0
            if transfer.is_sum:
                parts = transfer.source.shape[3]
                part_stride = transfer.source.stride(3) * transfer.source.itemsize
            source_strides = _strides(transfer.source)
            target_strides = _strides(transfer.target)
            source, target = _address(transfer.source), self._offset(transfer.target)
            unit = _unit(width, source, target, *source_strides, *target_strides, part_stride)
            assert parts == 1 or (unit == 16 and transfer.source.dtype == torch.bfloat16)
            units = outer * inner * width // unit
            tasks += math.ceil(units / (TASK_UNITS if parts == 1 else 32))
            sizes = inner, width // unit, units, unit, tasks, transfer.local
            content = peer_content(transfer.content, transfer.source, self._ranks)
            packed.append(
                TRANSFER.pack(source, target, *source_strides, *target_strides, *sizes, *content, parts, part_stride)
            )
        link_bytes = sum(transfer.link_bytes for transfer in transfers)
        table = _table(packed, TRANSFER.size * MAX_TRANSFERS)
        exchange = self._peers + struct.pack("2q", link_bytes, len(packed)) + table
        blocks_per_peer = min(math.ceil(tasks / PUSH_WARPS), MAX_BLOCKS // self._ranks)
        program(self._ranks, PUSH_WARPS).launch("push", blocks_per_peer * self._ranks, exchange)

    def gather_pages(
        self, copies: Sequence[PageCopy], chunks: Chunks, page_table: Tensor, *, cached: bool, fresh: bool
    ) -> None:
        packed = []
        tasks = 0
        for copy in copies:
            key_bytes = copy.cache[0].nbytes
            unit = _unit(key_bytes)
            tasks += math.ceil(PAGE_TOKENS * key_bytes / (unit * TASK_UNITS))
            end_block = copy.first_block + len(copy.target) // (PAGE_TOKENS * self._ranks)
            sizes = copy.first_block, end_block, key_bytes, unit, tasks, 0
            packed.append(PAGE_COPY.pack(_address(copy.cache), self._offset(copy.target), *sizes))
        addresses = _address(chunks.table), _address(page_table)
        header = struct.pack("2P4iq", *addresses, len(chunks.table), page_table.shape[1], cached, fresh, len(packed))
        gather = self._peers + header + _table(packed, PAGE_COPY.size * MAX_COPIES)
        program(self._ranks, GATHER_WARPS).launch("gather_pages", GATHER_BLOCKS, gather)

    def _offset(self, view: Tensor) -> int:
        return int(view.storage_offset() * view.itemsize - self._local.storage_offset())


def program(ranks: int, copying_warps: int) -> Program:
    return Program("push.cu", 32 * (copying_warps + 1), 128, (("RANKS", ranks), ("PAGE", PAGE_TOKENS)))


def _address(x: Tensor | None) -> int:
    return 0 if x is None or x.is_meta else x.data_ptr()


def _strides(x: Tensor) -> list[int]:
    """In bytes, for the first three dimensions. The last is contiguous."""
    assert x.stride(-1) == 1 or x.shape[-1] == 1
    return [x.stride(dim) * x.itemsize if x.shape[dim] > 1 else 0 for dim in range(3)]


def _unit(*sizes: int) -> int:
    """The kernels move 16 bytes at a time where every size allows, and otherwise 4."""
    common = math.gcd(16, *sizes)
    assert common >= 4, "rows must be whole 4-byte words"
    return 16 if common == 16 else 4


def _table(entries: Sequence[bytes], size: int) -> bytes:
    table = b"".join(entries)
    assert len(table) <= size, "too many tensors for one launch"
    return table.ljust(size, b"\0")
