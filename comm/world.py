"""The groups that one rank belongs to."""

import logging
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from braid.comm.collectives import TorchCollectives
from braid.comm.group import Group
from braid.comm.simulated import embed_for_peers, serve_the_busiest_experts, simulated_group
from braid.config import Config, ConfigError
from braid.ops.link import Link
from braid.ops.table import Ops
from braid.parallel import GroupName, ParallelLayout

log = logging.getLogger(__name__)

T = TypeVar("T")
TIMEOUT = timedelta(days=1)  # Deadlines are the supervisor's: ranks may be hours apart while they load.


@dataclass(frozen=True)
class World:
    device: torch.device
    tp: Group = field(default_factory=Group)
    dcp: Group = field(default_factory=Group)  # Neighbouring ranks that share out one sequence's KV.
    host_group: dist.ProcessGroup | None = None
    store: dist.Store | None = None
    link: Link | None = None  # Only where the peers are simulated.

    @property
    def rank(self) -> int:
        """In the whole replica. Rank 0 schedules."""
        return self.tp.rank

    def poll(self, value: T) -> list[T]:
        """Every rank's value, so that all make the same choice at start-up."""
        return [value] if self.host_group is None else poll(self.host_group, value)

    def describe_ranks(self, own: T) -> list[T]:
        """As `poll`, with an entry for each simulated peer too, which is like this rank."""
        return [own] * self.tp.size if self.link else self.poll(own)

    def adapt(self, ops: Ops) -> None:
        """Keep this rank's work realistic where it depends on what simulated peers would have done."""
        if self.link:
            embed_for_peers(ops)
            serve_the_busiest_experts(ops)


def poll(group: dist.ProcessGroup, value: T) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def connect(config: Config, store: dist.Store, rank: int, device: torch.device) -> World:
    """Join the other ranks, over NCCL or gloo alone. A CUDA device must already be the current one."""
    if device.type == "cpu" and config.communication_backend != "auto":
        raise ConfigError(f"communication_backend '{config.communication_backend}' needs GPUs, and there are none")
    layout = config.layout
    world = World(device)
    if config.benchmark_simulated_node:
        log.warning("OUTPUTS ARE WRONG: benchmark_simulated_node runs one rank of %d, with random weights", layout.tp)
        world = World(device, link=Link(device))
    elif layout.world_size > 1:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=store, rank=rank, world_size=layout.world_size, timeout=TIMEOUT)
        world = World(device, host_group=dist.group.WORLD, store=store)
    return with_dcp(replace(world, tp=_open_group(world, layout, "tp")), layout)


def with_dcp(world: World, layout: ParallelLayout) -> World:
    """The same world, with that layout's DCP groups. Every rank must call it."""
    return replace(world, dcp=world.tp if layout.dcp == layout.tp else _open_group(world, layout, "dcp"))


def last_rank(layout: ParallelLayout, device: torch.device) -> World:
    """The last rank's world with no peers behind it, for planning on meta tensors."""
    return World(device, tp=Group(layout.tp - 1, layout.tp), dcp=Group(layout.dcp - 1, layout.dcp))


def _open_group(world: World, layout: ParallelLayout, name: GroupName) -> Group:
    size = layout.size(name)
    if world.link:
        return simulated_group(size, world.link)
    if size == 1:
        return Group()
    members = [list(ranks) for ranks in layout.groups(name)]
    backend = "nccl" if world.device.type == "cuda" else "gloo"
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=TIMEOUT, backend=backend)
    return Group(layout.rank_in(name, dist.get_rank()), size, TorchCollectives(group))
