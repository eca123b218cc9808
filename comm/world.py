"""The groups that one rank belongs to."""

import logging
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from braid.comm.collectives import TorchCollectives
from braid.comm.group import Group
from braid.comm.simulated import simulated_group
from braid.config import Config, ConfigError
from braid.ops.link import Link

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    tp: Group = field(default_factory=Group)
    dcp: Group = field(default_factory=Group)  # Neighbouring ranks that share out one sequence's KV.
    host_group: dist.ProcessGroup | None = None
    store: dist.Store | None = None
    link: Link | None = None  # Only where the peers are simulated.

    def poll(self, value: T) -> list[T]:
        """Every rank's value, so that all make the same choice at start-up."""
        return [value] if self.host_group is None else poll(self.host_group, value)


def poll(group: dist.ProcessGroup, value: T) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def connect(config: Config, store: dist.Store, rank: int, device: torch.device) -> World:
    """Join the other ranks, over NCCL or gloo alone. A CUDA device must already be the current one."""
    if device.type == "cpu" and config.communication_backend != "auto":
        raise ConfigError(f"communication_backend '{config.communication_backend}' needs GPUs, and there are none")
    tp, dcp = config.tensor_parallel_size, config.decode_context_parallel_size
    if config.benchmark_simulated_node:
        log.warning("OUTPUTS ARE WRONG: benchmark_simulated_node runs one rank of %d, with random weights", tp)
        link = Link(device)
        whole = simulated_group(tp, link)
        return World(device, whole, whole if dcp == tp else simulated_group(dcp, link), link=link)
    if tp == 1:
        return World(device)
    timeout = timedelta(days=1)  # Deadlines are the supervisor's: ranks may be hours apart while they load.
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=store, rank=rank, world_size=tp, timeout=timeout)

    def neighbours(size: int) -> Group:
        if size == 1:
            return Group()
        group, _ = dist.new_subgroups(size, timeout=timeout, backend="nccl" if device.type == "cuda" else "gloo")
        return Group(rank % size, size, TorchCollectives(group))

    everyone = neighbours(tp)
    return World(device, everyone, everyone if dcp == tp else neighbours(dcp), dist.group.WORLD, store)
