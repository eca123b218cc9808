"""Launching the collectives of collectives.cu and heads.cu. lamport.cu explains how they work.

Their references are in comm/group.py.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.kernels.launch import SMS
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import empty_activation
from braid.ops.link import Content, peer_content
from braid.ops.streams import FUSED_STREAMS, Mix
from braid.ops.tensors import BLOCK, Activation, AttentionState, Norm, Terms

EMPTY = -1
MAX_BLOCKS = 1024
SWAP_BLOCK_BYTES = 8192  # Of a swap, for one block.
HEAD_THREADS = 256
SHARED_BYTES = 2048


class BufferLayout(NamedTuple):
    """Of each half of a buffer, in bytes: flags, then a slot of `swap` for each rank, then sums."""

    half_bytes: int
    slots_at: int
    slot_bytes: int
    sums_at: int


class PeerBuffers:
    """One rank's end of a group's buffers, which are laid out for messages up to the given bytes."""

    def __init__(
        self, rank: int, ranks: int, width: int, one_shot: int, two_shot: int, swap: int, link: Tensor | None = None
    ) -> None:
        """With a `link`, the peers are simulated, and every address given to `attach` is this rank's own."""
        self._link = link
        self.rank = rank
        self.ranks = ranks
        vectors = width // 8
        self._cluster = 4 if width % 1024 == 0 else 1
        threads = _round_up(vectors // self._cluster, 32)
        macros = ("RANKS", ranks), ("MAX_BLOCKS", MAX_BLOCKS), ("SIMULATED", int(link is not None))
        sizes = ("WIDTH", width), ("STREAMS", FUSED_STREAMS), ("CLUSTER", self._cluster)
        self.program = Program("collectives.cu", threads, SHARED_BYTES, (*macros, *sizes))
        self.heads_program = Program("heads.cu", HEAD_THREADS, SHARED_BYTES, (*macros, ("CLUSTER", 1)))

        two_shot_rows = two_shot // (2 * width)
        two_shot_bytes = two_shot_rows * 16 * (_round_up(vectors, ranks) + vectors)  # The shares, then the results.
        heads_bytes = swap + swap // 64  # Heads travel where the sums do, each block of them with an LSE.
        sums_bytes = max(ranks * one_shot, two_shot_bytes, heads_bytes)
        slots_at = 4 * MAX_BLOCKS
        slot_bytes = _round_up(swap // ranks + 16, 128)
        sums_at = slots_at + ranks * slot_bytes
        self._layout = BufferLayout(_round_up(sums_at + sums_bytes, 128), slots_at, slot_bytes, sums_at)
        self.nbytes = 2 * self._layout.half_bytes

    def attach(self, buffers: Sequence[int], multicast: int, device: torch.device) -> None:
        """Take the address of each rank's buffer of `nbytes`. All must be filled with EMPTY before the first call."""
        self._turns = torch.zeros(MAX_BLOCKS, dtype=torch.int32, device=device)
        link = 0 if self._link is None else self._link.data_ptr()
        fields = [self.rank, *self._layout, self._turns.data_ptr(), multicast, *buffers, link]  # A `BufferTable`.
        self._table = torch.tensor(fields).to(device)
        self._null = self._turns.new_empty(0)
        # Blocks wait for their peers, so there are no more than the card runs at once.
        self._sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else SMS

    def add_norm(
        self, terms: Terms, residual: Tensor | None, norm: Norm, fp8: bool, shots: int
    ) -> tuple[Activation, Tensor]:
        """As `Ops.add_norm` of all ranks' terms, which are BF16."""
        rows, parts, width = terms.shape
        assert terms.dtype == norm.weight.dtype == torch.bfloat16 and (residual is None or residual.is_contiguous())
        out = empty_activation(rows, width, terms.dtype, terms.device, fp8)
        stream = torch.empty_like(out.values)
        tensors = (self._null if x is None else x for x in (terms.contiguous(), residual, norm.weight, stream, *out))
        [eps_bits] = struct.unpack("i", struct.pack("f", norm.eps))
        kernel = "one_shot" if shots == 1 else "two_shot"
        self.program.launch(kernel, self._sum_blocks(rows), self._table, *tensors, rows, parts, eps_bits)
        return out, stream

    def update_streams(self, streams: Tensor, terms: Terms, mix: Mix, shots: int) -> Tensor:
        """As `Ops.update_streams` of all ranks' terms, which are BF16."""
        rows, parts, width = terms.shape
        assert terms.dtype == streams.dtype == torch.bfloat16 and streams.shape == (rows, FUSED_STREAMS, width)
        out = torch.empty_like(streams)
        kernel = "one_shot_streams" if shots == 1 else "two_shot_streams"
        tensors = terms.contiguous(), streams, *mix, out
        self.program.launch(kernel, self._sum_blocks(rows), self._table, *tensors, rows, parts)
        return out

    def _sum_blocks(self, rows: int) -> int:
        """Two a multiprocessor. At any size, three or more fit."""
        return min(rows, self._sms // 2) * self._cluster

    def all_to_all(self, xs: Sequence[Tensor], contents: Sequence[Content]) -> list[Tensor]:
        """As `AllToAll.all_to_all` of one or two tensors, each of whole 4-byte words."""
        outs = [x.new_empty(x.shape) for x in xs]
        arguments: list[Tensor | int] = []
        for x, out, content in zip(map(_aligned, xs), outs, contents, strict=True):
            arguments += [x, out, x.itemsize * x.shape[1], x.itemsize * x.stride(0)]
            arguments += peer_content(content, x, self.ranks)
        if len(xs) == 1:
            arguments += [self._null, self._null, 0, 0, 0, 0]
        peer_bytes = sum(out.nbytes for out in outs) // self.ranks
        blocks_per_peer = min(-(-peer_bytes // SWAP_BLOCK_BYTES), self._sms // self.ranks)
        self.program.launch("swap", blocks_per_peer * self.ranks, self._table, *arguments)
        return outs

    def gather_heads(self, terms: Terms) -> Tensor:
        """As `Group.gather_heads`, for BF16 terms of whole 16-byte vectors."""
        rows, parts, width = terms.shape
        out = terms.new_empty(rows, self.ranks * width)
        blocks = min(-(-rows * width // (8 * HEAD_THREADS)), 2 * self._sms)
        sizes = rows, parts, width // 8, terms.stride(0) // 8, terms.stride(1) // 8
        self.heads_program.launch("gather_heads", blocks, self._table, terms, out, *sizes)
        return out

    def reduce_heads(self, attended: AttentionState, fp8: bool) -> tuple[Activation, Tensor]:
        """As `Group.reduce_heads`, for BF16 heads of whole FP8 blocks."""
        rows, splits, all_heads, dim = attended.out.shape
        heads = all_heads // self.ranks
        assert attended.out.stride()[2:] == (dim, 1) and attended.lse.is_contiguous()
        merged = empty_activation(rows, heads * dim, attended.out.dtype, attended.out.device, fp8)
        lse = attended.lse.new_empty(rows, heads)
        tiles = rows * heads * dim // BLOCK
        at_once = HEAD_THREADS // (16 * self.ranks)
        blocks = min(-(-tiles // at_once), 2 * self._sms)
        sizes = rows, splits, heads, dim // BLOCK, attended.out.stride(0) // 8, attended.out.stride(1) // 8
        self.heads_program.launch("reduce_heads", blocks, self._table, *attended, *merged, lse, *sizes)
        return merged, lse


def _aligned(x: Tensor) -> Tensor:
    """The kernel moves 16 bytes at a time where the width allows, and otherwise 4."""
    unit = 4 if x.shape[1] * x.itemsize % 16 else 16
    offsets = x.storage_offset(), x.stride(0)
    if (x.stride(1) == 1 or x.shape[1] == 1) and not any(n * x.itemsize % unit for n in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit
