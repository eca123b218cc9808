"""From the places that a scheduler handed out to ranks and device ordinals."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from braid.config import Config, ConfigError

MAX_THREADS = 16


@dataclass(frozen=True)
class Slot:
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


def ordinal(slot: Slot) -> int:
    """CUDA numbers the visible devices from 0, so an id is the ordinal only where all are visible."""
    if slot.gpu is None:
        return 0
    if slot.visible is None and slot.gpu.isdigit():
        return int(slot.gpu)
    visible = [name.strip() for name in (slot.visible or "").split(",")]
    if slot.gpu not in visible:
        raise ConfigError(f"GPU {slot.gpu} on {slot.host} is not in CUDA_VISIBLE_DEVICES ({slot.visible})")
    return visible.index(slot.gpu)


def assign_ranks(config: Config, slots: Sequence[Slot]) -> list[RankPlacement]:
    """One for each slot. Ranks go by node, the first slot's first, then by device, so neighbours share a node."""
    for (node, gpu), ranks in Counter((slot.node, slot.gpu) for slot in slots).items():
        if gpu is not None and ranks > config.ranks_per_gpu:
            raise ConfigError(
                f"{ranks} ranks were given GPU {gpu} of node {node}, but ranks_per_gpu is {config.ranks_per_gpu}"
            )
    nodes = [slot.node for slot in slots]

    def position(index: int) -> tuple[int, int, int, str]:
        slot = slots[index]
        return nodes.index(slot.node), ordinal(slot), len(slot.gpu or ""), slot.gpu or ""

    order = sorted(range(len(slots)), key=position)
    placements = []
    for index, slot in enumerate(slots):
        threads = (slot.cores - 1) // nodes.count(slot.node)  # One core is left for serving.
        placement = RankPlacement(
            rank=order.index(index),
            node=slot.node,
            host=slot.host,
            ordinal=ordinal(slot),
            threads=min(max(threads, 1), MAX_THREADS),
            spans_nodes=len(set(nodes)) > 1,
        )
        placements.append(placement)
    return placements


def local_slots(config: Config) -> list[Slot]:
    """Slots on this machine, on its first visible GPUs."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = range(config.rank_processes)
    return [Slot("local", "127.0.0.1", cores, str(rank // config.ranks_per_gpu)) for rank in ranks]
