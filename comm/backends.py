"""The two sources of fast routes: our kernels over torch's symmetric memory, and FlashInfer's all-reduce."""

import importlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from braid.comm.crossovers import Crossovers
from braid.comm.group import AllReduce, AllToAll, Group, Route, SymmetricBuffer
from braid.ops.link import Content
from braid.ops.streams import Mix
from braid.ops.table import Ops
from braid.ops.tensors import Activation, Norm, Terms

NO_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"  # torch reads it anew each time.
_OPERATORS_CHOICE = os.environ.get(NO_MULTICAST, "0")


class CommBackend(Protocol):
    """Buffers that a group shares, sized once, and the routes through them. Sums are BF16, `width` channels a row."""

    name: str
    width: int
    nbytes: int

    def routes(self) -> list[Route]:
        """Known from the start, and usable once every stage has run."""

    def stages(self, peers: dist.ProcessGroup) -> dict[str, Callable[[], None]]:
        """The steps of set-up. All ranks finish one before any begins the next. `peers` is a gloo group."""

    def unblock(self) -> None:
        """Overwrite what this rank's kernels wait for, so that they end, with wrong results."""

    def close(self) -> None: ...


class SymmMemBackend:
    def __init__(
        self,
        group: Group,
        device: torch.device,
        width: int,
        limits: Crossovers,
        multicast: bool,
        link: Tensor | None = None,
    ) -> None:
        from braid.ops.kernels.collectives import PeerBuffers  # Only a GPU needs Triton.

        self.name, self.width = "symm_mem with multicast" if multicast else "symm_mem", width
        self._device, self._limits, self._multicast = device, limits, multicast
        self._peers = PeerBuffers(group.rank, group.size, width, limits.one_shot, limits.two_shot, limits.swap, link)
        self.nbytes = self._peers.nbytes
        self._buffer: Tensor | None = None
        self._handle: Any = None

    def routes(self) -> list[Route]:
        return [
            self._all_reduce("one_shot", self._limits.one_shot, shots=1),
            self._all_reduce("two_shot", self._limits.two_shot, shots=2),
            AllToAll("swap", self._limits.swap, self._all_to_all, self._allocate_more, self._peers),
        ]

    def stages(self, peers: dist.ProcessGroup) -> dict[str, Callable[[], None]]:
        return {"compiling": self._compile, "allocating": self._allocate, "rendezvous": partial(self._meet, peers)}

    def unblock(self) -> None:
        if self._buffer is not None:
            _overwrite(self._buffer)

    def close(self) -> None:
        self._buffer = self._handle = None

    def _compile(self) -> None:
        from braid.ops.kernels.launch import compiling

        with compiling():
            self._peers.program.launch("swap", 1)
            self._peers.heads_program.launch("gather_heads", 1)

    def _allocate(self) -> None:
        from braid.ops.kernels.collectives import EMPTY

        self._buffer = symmetric_words(self.nbytes // 4, self._device).fill_(EMPTY)

    def _meet(self, peers: dist.ProcessGroup) -> None:
        assert self._buffer is not None
        self._host_group = peers
        allow_multicast(self._multicast)
        self._handle = rendezvous(self._buffer, peers)
        if self._multicast and not self._handle.multicast_ptr:
            raise RuntimeError("the driver gave no multicast address")
        self._peers.attach(self._handle.buffer_ptrs, self._handle.multicast_ptr if self._multicast else 0, self._device)

    def _all_reduce(self, name: str, limit: int, shots: int) -> AllReduce:
        kernels = partial(self._add_norm, shots), partial(self._update_streams, shots)
        return AllReduce(name, limit, *kernels, fused=True, shots=shots)

    def _add_norm(
        self, shots: int, ops: Ops, terms: Terms, residual: Tensor | None, norm: Norm, fp8: bool
    ) -> tuple[Activation, Tensor]:
        assert terms.shape[2] == self.width
        return self._peers.add_norm(terms, residual, norm, fp8, shots)

    def _update_streams(self, shots: int, ops: Ops, streams: Tensor, terms: Terms, mix: Mix) -> Tensor:
        assert terms.shape[2] == self.width
        return self._peers.update_streams(streams, terms, mix, shots)

    def _allocate_more(self, nbytes: int) -> SymmetricBuffer:
        words = symmetric_words(-(-nbytes // 4), self._device)
        allow_multicast(False)
        handle = rendezvous(words, self._host_group)
        pointers = torch.tensor(handle.buffer_ptrs).to(self._device)
        return SymmetricBuffer(words.view(torch.uint8)[:nbytes], pointers, None, (words, handle))

    def _all_to_all(self, xs: Sequence[Tensor], contents: Sequence[Content]) -> list[Tensor]:
        """Bound to the backend, not its `PeerBuffers`, so that the route keeps the buffer alive."""
        return self._peers.all_to_all(xs, contents)


def symmetric_words(count: int, device: torch.device) -> Tensor:
    """torch's own `empty` draws on a pool, which would keep the memory after a failed trial."""
    words = torch._C._distributed_c10d._SymmetricMemory.empty_strided_p2p((count,), (1,), torch.int32, device)
    torch.cuda.synchronize()  # torch zeroes it on the default stream, which must not land after the caller's writes.
    return words


def allow_multicast(allowed: bool) -> None:
    """torch sets multicast up in every rendezvous, wanted or not, and that can hang on a broken fabric."""
    os.environ[NO_MULTICAST] = _OPERATORS_CHOICE if allowed else "1"


def rendezvous(buffer: Tensor, peers: dist.ProcessGroup) -> Any:
    return torch._C._distributed_c10d._SymmetricMemory.rendezvous(buffer, peers.group_name)


class FlashInferBackend:
    name = "flashinfer"

    def __init__(self, group: Group, width: int, limit: int) -> None:
        self._rank, self._size, self.width, self._limit = group.rank, group.size, width, limit
        self.nbytes = 4 * group.size * limit
        self._workspace: Any = None
        self._awaited: list[Tensor] = []

    def routes(self) -> list[Route]:
        return [AllReduce(self.name, self._limit, self._add_norm, self._update_streams, fused=False)]

    def stages(self, peers: dist.ProcessGroup) -> dict[str, Callable[[], None]]:
        return {"compiling": self._compile, "rendezvous": partial(self._meet, peers)}

    def unblock(self) -> None:
        for words in self._awaited:
            _overwrite(words)

    def close(self) -> None:
        workspace, self._workspace, self._awaited = self._workspace, None, []
        if workspace is not None:
            self._api.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(workspace.ipc_handles)
            workspace.destroy()

    def _compile(self) -> None:
        self._api = importlib.import_module("flashinfer.comm")
        self._api.trtllm_ar.get_trtllm_comm_module()

    def _meet(self, peers: dist.ProcessGroup) -> None:
        allow_multicast(False)
        sizes = self._size, self._rank, self._limit // (2 * self.width), self.width, torch.bfloat16
        backend = importlib.import_module("flashinfer.comm.comm_backend").TorchDistBackend(peers)
        self._workspace = self._api.create_allreduce_fusion_workspace("trtllm", *sizes, comm_backend=backend)
        for addresses, size in zip(self._workspace.ipc_handles[1:], ("flag_size", "lamport_buffer_size"), strict=True):
            shape = (self._workspace.metadata[size] // 4,)
            data = addresses[self._rank], False
            view = SimpleNamespace(__cuda_array_interface__=dict(shape=shape, typestr="<i4", data=data, version=2))
            self._awaited.append(torch.as_tensor(view))

    def _add_norm(
        self, ops: Ops, terms: Terms, residual: Tensor | None, norm: Norm, fp8: bool
    ) -> tuple[Activation, Tensor]:
        """Its kernel needs a residual and cannot write Hopper's FP8 scales. Otherwise our norm follows a bare sum."""
        local, patterns = terms[:, 0].contiguous(), self._api.AllReduceFusionPattern
        stream = torch.empty_like(local)
        if residual is None or fp8:
            self._launch(local, patterns.kAllReduce, output=stream)
            return ops.add_norm(stream[:, None], residual, norm, fp8)
        normed = torch.empty_like(local)
        inputs = dict(residual_in=residual, rms_gamma=norm.weight, rms_eps=norm.eps)
        self._launch(local, patterns.kARResidualRMSNorm, residual_out=stream, norm_out=normed, **inputs)
        return Activation(normed), stream

    def _update_streams(self, ops: Ops, streams: Tensor, terms: Terms, mix: Mix) -> Tensor:
        local = terms[:, 0].contiguous()
        update = torch.empty_like(local)
        self._launch(local, self._api.AllReduceFusionPattern.kAllReduce, output=update)
        return ops.update_streams(streams, update[:, None], mix)

    def _launch(self, local: Tensor, pattern: int, **arguments: Any) -> None:
        if not local.is_meta:
            self._api.allreduce_fusion(
                local, self._workspace, pattern, launch_with_pdl=True, fp32_acc=True, **arguments
            )


def _overwrite(words: Tensor) -> None:
    """From the host, since a waiting kernel may leave no room for another. To no kernel does 3 mean missing."""
    words.copy_(torch.full(words.shape, 3, dtype=torch.int32))
