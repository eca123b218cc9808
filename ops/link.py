"""The links of a simulated node: the rule that times them, and their counters. kernels/link.cu applies the rule."""

from typing import NamedTuple

import torch
from torch import Tensor

HOP_US = 3  # For each hop of our own kernels.
CALL_US = 20  # For each call of NCCL.
BYTES_PER_US = 350_000  # Of those that the busiest rank receives or sends.


class Traffic(NamedTuple):
    """What one rank has exchanged."""

    hops: int = 0
    calls: int = 0
    bytes: int = 0

    @property
    def us(self) -> float:
        """The rule's time, if nothing overlaps."""
        return self.hops * HOP_US + self.calls * CALL_US + self.bytes / BYTES_PER_US

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(self.hops + other.hops, self.calls + other.calls, self.bytes + other.bytes)


class Link:
    """One rank's link, on its device, where kernels keep time on it and count. All of the rank's groups share it."""

    def __init__(self, device: torch.device) -> None:
        self.state = torch.zeros(5, dtype=torch.int64, device=device)  # link.cu's `Link`.
        self._instant = self.state[:1]
        self._counters = self.state[2:]

    def set_instant(self, instant: bool) -> None:
        """While it is instant, transfers do their local work and are counted, but wait for nothing."""
        self._instant.fill_(instant)

    def count(self, traffic: Traffic) -> None:
        """For transfers that no kernel carries."""
        for counter, amount in zip(self._counters, traffic, strict=True):
            counter += amount

    def take_traffic(self) -> Traffic:
        """Since the last call. It waits for the device."""
        traffic = Traffic(*self._counters.tolist())
        self._counters.zero_()
        return traffic


class Content(NamedTuple):
    """What a message holds. Real peers ignore it, and simulated ones use it to answer with the right kind of data."""

    activations: bool = False  # Of tokens, in any float type.
    experts: int = 0  # If not 0, it holds int32 ids of this many experts. Other values stay as they are.
    by_row: bool = False  # In an all-to-all, part r is about rank r's rows, so all answers are about this rank's.


def peer_content(content: Content, x: Tensor, ranks: int) -> tuple[int, int]:
    """The fields of link.cu's `PeerContent`: the sign bits in a word of x, and how many experts' ids may change."""
    signs = sum(0x80 << 8 * byte for byte in range(x.itemsize - 1, 4, x.itemsize)) if content.activations else 0
    nearby = 1 << (ranks - 1).bit_length()  # An id stays within its run of this many.
    return signs, content.experts // nearby * nearby


def as_sent_by(peer: int, x: Tensor, content: Content, ranks: int) -> Tensor:
    """The reference for `PeerContent`, though it flips other signs."""
    if content.experts:
        _, experts = peer_content(content, x, ranks)
        return torch.where((x >= 0) & (x < experts), x ^ peer, x)
    if content.activations and peer:
        flipped = (torch.arange(x.numel(), device=x.device) * peer * 0.618).remainder(1) < 0.5
        return torch.where(flipped.view(x.shape), -x.float(), x.float()).to(x.dtype)
    return x
