"""The library's collectives, NCCL's or gloo's. Every call that a group makes to the library goes through here."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from braid.ops.link import Content

# torch 2.13 renames this call. Braid keeps the old name while it runs on 2.11.
warnings.filterwarnings("ignore", r"`torch.distributed.all_gather_into_tensor` is dep", FutureWarning)


class CommBuffers(NamedTuple):
    """One tensor of a call. Both ends are contiguous, and of one dtype."""

    out: Tensor
    x: Tensor
    content: Content = Content()


class Collectives(Protocol):
    """Calls run in the current stream, and make no copies of their own. Several messages are one call."""

    name: str

    def all_reduce(self, x: Tensor) -> None:
        """Replace x with the sum of all ranks' x."""

    def all_gather(self, messages: Sequence[CommBuffers]) -> None:
        """out is [ranks, *x.shape], and out[r] becomes rank r's x. x may be out[this rank]."""

    def all_to_all(self, messages: Sequence[CommBuffers]) -> None:
        """Both are [ranks, ...], and out[r] becomes rank r's x[this rank]."""


class TorchCollectives:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.name = str(dist.get_backend(group))

    def all_reduce(self, x: Tensor) -> None:
        dist.all_reduce(x, group=self._group)

    def all_gather(self, messages: Sequence[CommBuffers]) -> None:
        with self._as_one_call(messages):
            for message in messages:
                dist.all_gather_into_tensor(_bytes(message.out), _bytes(message.x), group=self._group)

    def all_to_all(self, messages: Sequence[CommBuffers]) -> None:
        with self._as_one_call(messages):
            for message in messages:
                dist.all_to_all_single(_bytes(message.out), _bytes(message.x), group=self._group)

    def _as_one_call(self, messages: Sequence[CommBuffers]) -> AbstractContextManager[object]:
        """NCCL launches a group of calls as one kernel. Gloo has no such groups."""
        device = messages[0].x.device
        if len(messages) == 1 or device.type != "cuda":
            return nullcontext()
        return dist._coalescing_manager(self._group, device)


def _bytes(x: Tensor) -> Tensor:
    """Neither library takes every dtype."""
    return x.view(-1).view(torch.uint8)
