"""Memory that is reserved at start-up for a group's large exchanges, which deliver straight into it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from braid.comm.collectives import CommBuffers
from braid.comm.group import Group
from braid.config import PAGE_TOKENS
from braid.ops.gather import Chunks, PageCopy, Transfer
from braid.ops.table import Ops

FLAG_BYTES = 4096  # The kernels' flags come first.
ALIGNMENT = 1024


class Region:
    """A span of a workspace, from which tensors are cut one after another."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._used = 0

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        tensor = self._memory[self._used : self._used + size].view(dtype).view(*shape)
        self._used += aligned(size)
        return tensor


def aligned(nbytes: int) -> int:
    """What a tensor takes of a `Region`."""
    return nbytes + -nbytes % ALIGNMENT


class Workspace:
    """Where the ranks have mapped each other's memory, an exchange is one kernel. Elsewhere NCCL or gloo carries it."""

    def __init__(self, group: Group, nbytes: int, device: torch.device, ops: Ops) -> None:
        """All ranks of the group must make theirs within a minute of one another.

        `ops` pack and unpack the transfers that the library carries.
        """
        self.group = group
        self._ops = ops
        self.nbytes = FLAG_BYTES + nbytes
        self._buffer = None if device.type == "meta" else group.symmetric_buffer(self.nbytes)
        self._peers = None
        if self._buffer is None:
            whole = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        else:
            from braid.ops.kernels.push import PeerWorkspace  # Only a GPU needs Triton.

            whole = self._buffer.local
            self._peers = PeerWorkspace(group.rank, group.size, whole, self._buffer.pointers, self._buffer.link)
        self.memory = whole[FLAG_BYTES:]

    def exchange(self, transfers: Sequence[Transfer]) -> None:
        """Carry out the transfers in one hop. No rank may still be reading their targets, which lie in `memory`."""
        remote = [transfer for transfer in transfers if not transfer.local]
        if not self.group.maps_peers:
            self._send_through_library(remote)
            for transfer in transfers:
                if transfer.local:
                    self._ops.copy_strided(transfer.source, transfer.target)
            return
        self.group.add_traffic(hops=1, nbytes=sum(transfer.target.nbytes for transfer in remote))
        if self._peers:  # On the meta device there are none.
            self.group.calls["push"] += 1
            self._peers.exchange(transfers)

    def _send_through_library(self, transfers: Sequence[Transfer]) -> None:
        """The library takes contiguous tensors, so an end that is not goes through a staging tensor."""
        same_for_all = all(transfer.source.stride(0) == 0 for transfer in transfers)
        messages = []
        for source, target, _, content in transfers:
            sent = self._packed(source[:1])[0] if same_for_all else self._packed(source)
            received = target if target.is_contiguous() else target.new_empty(target.shape)
            messages.append(CommBuffers(received, sent, content))
        if same_for_all:
            self.group.all_gather_into(messages)
        else:
            self.group.all_to_all_into(messages)
        for transfer, message in zip(transfers, messages, strict=True):
            if message.out is not transfer.target:
                self._ops.copy_strided(message.out, transfer.target)

    def _packed(self, source: Tensor) -> Tensor:
        """A transfer's source as it travels: contiguous, with its parts summed."""
        shape = (*source.shape[:3], source.shape[-1])
        if source.shape == shape and source.is_contiguous():
            return source
        packed = source.new_empty(shape)
        self._ops.copy_strided(source, packed)
        return packed

    def gather_pages(
        self, copies: Sequence[PageCopy], chunks: Chunks, page_table: Tensor, *, cached: bool, fresh: bool
    ) -> None:
        """Fill each copy's target with all ranks' keys of the blocks that it holds.

        `cached` sends the blocks that earlier steps have filled, once every rank has finished with the targets.
        `fresh` sends the rest. On its own it must follow a call with `cached`, for the same targets.
        """
        if self._peers:
            self.group.calls["gather_pages"] += 1
            self._peers.gather_pages(copies, chunks, page_table, cached=cached, fresh=fresh)
            return
        if self.memory.is_meta:
            return
        places: list[int] = []
        pages: list[int] = []
        for slot, cached_blocks, blocks, first_block in chunks.table.tolist():
            span = slice(0 if cached else cached_blocks, blocks if fresh else cached_blocks)
            places += range(first_block + span.start, first_block + span.stop)
            pages += page_table[slot, span].tolist()
        for copy in copies:
            self._gather_through_library(copy, torch.tensor(places) - copy.first_block, torch.tensor(pages))

    def _gather_through_library(self, copy: PageCopy, places: Tensor, pages: Tensor) -> None:
        """The CPU's path, and the kernel's reference. No graph could hold it, since the host chooses the pages."""
        key_bytes = copy.cache[0].nbytes
        own = copy.cache.view(torch.uint8).view(-1, PAGE_TOKENS, key_bytes)
        target = copy.target.view(torch.uint8).view(-1, PAGE_TOKENS, self.group.size, key_bytes)
        held = (places >= 0) & (places < len(target))
        if held.any():
            target[places[held]] = self.group.all_gather(own[pages[held]]).permute(1, 2, 0, 3)
