"""From the places that a scheduler handed out to ranks and device ordinals."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from braid.config import Config, ConfigError

MAX_THREADS = 16


@dataclass(frozen=True)
class Location:
    """What a process knows of its place before it has a rank."""

    node: str
    host: str  # The address at which other nodes reach it.
    cores: int  # Of the whole node.
    gpu: str | None = None  # The id it was given: an index on the node, or a UUID.
    visible: str | None = None  # Its CUDA_VISIBLE_DEVICES.


@dataclass(frozen=True)
class RankPlacement:
    rank: int
    node: str
    host: str
    ordinal: int  # Of its CUDA device, if it uses one.
    threads: int
    spans_nodes: bool  # Whether any rank of its replica is on another node.


def wants_all_gpus_visible(config: Config) -> bool:
    """Under Ray's masking every rank is cuda:0, which buffers shared between GPUs refuse. NCCL does not mind."""
    possible = config.device == "cuda" and config.rank_processes > 1 and config.dtype != "float32"
    return possible and config.communication_backend != "nccl"


def ordinal(location: Location) -> int:
    """CUDA numbers the visible devices from 0, so an id is the ordinal only where all are visible."""
    if location.gpu is None:
        return 0
    if location.visible is None and location.gpu.isdigit():
        return int(location.gpu)
    visible = [name.strip() for name in (location.visible or "").split(",")]
    if location.gpu not in visible:
        raise ConfigError(f"GPU {location.gpu} on {location.host} is not in CUDA_VISIBLE_DEVICES ({location.visible})")
    return visible.index(location.gpu)


def assign_ranks(config: Config, locations: Sequence[Location]) -> list[RankPlacement]:
    """One for each location. Ranks go by node, from the first location's, then by device, so neighbours share one."""
    for (node, gpu), ranks in Counter((location.node, location.gpu) for location in locations).items():
        if gpu is not None and ranks > config.ranks_per_gpu:
            raise ConfigError(
                f"{ranks} ranks were given GPU {gpu} of node {node}, but ranks_per_gpu is {config.ranks_per_gpu}"
            )
    nodes = [location.node for location in locations]

    def position(index: int) -> tuple[int, int, int, str]:
        location = locations[index]
        gpu = location.gpu or ""  # Under Ray's masking every ordinal is 0. By length first, "9" comes before "10".
        return nodes.index(location.node), ordinal(location), len(gpu), gpu

    order = sorted(range(len(locations)), key=position)
    placements = []
    for index, location in enumerate(locations):
        threads = (location.cores - 1) // nodes.count(location.node)  # One core is left for serving.
        placement = RankPlacement(
            rank=order.index(index),
            node=location.node,
            host=location.host,
            ordinal=ordinal(location),
            threads=min(max(threads, 1), MAX_THREADS),
            spans_nodes=len(set(nodes)) > 1,
        )
        placements.append(placement)
    return placements


def local_locations(config: Config) -> list[Location]:
    """Locations on this machine, on its first visible GPUs."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = range(config.rank_processes)
    return [Location("local", "127.0.0.1", cores, str(rank // config.ranks_per_gpu)) for rank in ranks]
