"""A simulated node: one real rank, whose peers answer as it would, after the time that the links would take.

A sum gives this rank's own share, an all-to-all gives back what was sent, and a gather gives copies. The outputs mean
nothing, but the work is that of a real rank. ops/link.py has the rule for the links.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from braid.comm.backends import SymmMemBackend
from braid.comm.collectives import CommBuffers
from braid.comm.crossovers import Crossovers
from braid.comm.group import Group, SymmetricBuffer
from braid.ops.link import Content, Link, Traffic, as_sent_by
from braid.ops.moe import EVERY_EXPERT, Experts, ExpertShard, Routing
from braid.ops.table import Ops
from braid.ops.tensors import Activation, Terms


class SimulatedCollectives:
    """Each call costs the bytes that a rank receives in NCCL's ring. This is rank 0."""

    name = "simulated nccl"

    def __init__(self, ranks: int, link: Link) -> None:
        self._ranks, self.link = ranks, link

    def all_reduce(self, x: Tensor) -> None:
        self._call([CommBuffers(x, x)], 2 * x.nbytes)

    def all_gather(self, messages: Sequence[CommBuffers]) -> None:
        self._call(messages, sum(message.out.nbytes for message in messages))

    def all_to_all(self, messages: Sequence[CommBuffers]) -> None:
        messages = [CommBuffers(out, x[0] if content.by_row else x) for out, x, content in messages]
        self._call(messages, sum(message.out.nbytes for message in messages))

    def _call(self, messages: Sequence[CommBuffers], nbytes: int) -> None:
        """`nbytes` includes this rank's own part, which crosses no link."""
        assert all(message.out.is_contiguous() and message.x.is_contiguous() for message in messages)
        self._mirror(messages, nbytes * (self._ranks - 1) // self._ranks)

    def _mirror(self, messages: Sequence[CommBuffers], received: int) -> None:
        if self.link.state.is_cuda:
            from braid.ops.kernels.mirror import mirror  # Only a GPU needs Triton.

            mirror(self.link, messages, self._ranks, received)
            return
        self.link.count(Traffic(calls=1, bytes=received))
        for out, x, content in messages:
            for peer, copy in enumerate(out.view(-1, *x.shape) if x.numel() else ()):
                copy.copy_(as_sent_by(peer, x, content, self._ranks))


class SimulatedSymmMemBackend(SymmMemBackend):
    """Our own kernels, with this rank's buffer in place of every peer's."""

    def __init__(self, group: Group, device: torch.device, width: int, limits: Crossovers, link: Link) -> None:
        super().__init__(group, device, width, limits, multicast=False, link=link.state)
        from braid.ops.kernels.collectives import EMPTY  # Only a GPU needs Triton.

        self._ranks, self._link = group.size, link
        self._buffer = torch.full((self.nbytes // 4,), EMPTY, dtype=torch.int32, device=device)
        self._peers.attach([self._buffer.data_ptr()] * group.size, 0, device)

    def _all_to_all(self, xs: Sequence[Tensor], contents: Sequence[Content]) -> list[Tensor]:
        pairs = zip(xs, contents, strict=True)
        return super()._all_to_all([x[:1].expand_as(x) if kind.by_row else x for x, kind in pairs], contents)

    def _allocate_more(self, nbytes: int) -> SymmetricBuffer:
        local = torch.zeros(nbytes, dtype=torch.uint8, device=self._device)
        pointers = torch.tensor([local.data_ptr()] * self._ranks).to(self._device)
        return SymmetricBuffer(local, pointers, self._link.state)


def simulated_group(size: int, link: Link) -> Group:
    return Group(0, size, SimulatedCollectives(size, link)) if size > 1 else Group()


def with_simulated_routes(group: Group, link: Link, width: int, limits: Crossovers) -> Group:
    """The routes of ours that a real group would take. FlashInfer's is not simulated, so its sums take ours too."""
    if group.size == 1 or group.size > 8 or width > 8192 or width % (8 * group.size):
        return group
    backend = SimulatedSymmMemBackend(group, link.state.device, width, limits, link)
    return group.with_routes([route for route in backend.routes() if route.limit])


def embed_for_peers(ops: Ops) -> None:
    """A token in a peer's share of the vocabulary takes a row of this rank's. As zeros, all would route alike."""
    embed = ops.embed
    ops.fill({"embed": lambda ids, table, first_id: embed(ids % len(table), table, first_id)})


def serve_the_busiest_experts(ops: Ops) -> None:
    """With expert parallelism, this rank gets the visits of the group that has most, since a step waits for that one.

    Finding that group takes a dozen small launches, which a real rank does not pay for.
    """
    run = ops.run_experts

    def run_busiest(x: Activation, routing: Routing, experts: Experts, shard: ExpertShard = EVERY_EXPERT) -> Terms:
        if shard.size > 1:
            ids = routing.ids
            routed = shard.size * shard.routed
            owners = ids.flatten() // shard.routed
            busiest = (owners == torch.arange(shard.size, device=ids.device)[:, None]).sum(1).argmax()
            moved = (ids + (shard.rank - busiest) * shard.routed) % routed
            routing = routing._replace(ids=moved.where((ids >= 0) & (ids < routed), ids))
        return run(x, routing, experts, shard)

    ops.fill({"run_experts": run_busiest})
