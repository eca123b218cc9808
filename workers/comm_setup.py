"""Gives a rank's groups their fast routes, from the cards that they sit on and the messages that they will carry."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from braid.comm.crossovers import Crossovers, fit_limits, look_up, read_table
from braid.comm.group import Group
from braid.comm.selection import GroupInfo, open_routes
from braid.comm.world import World
from braid.config import Config
from braid.ops.table import Ops
from braid.placement.topology import GpuInfo, can_multicast, obstacle, read_card, stay_near

log = logging.getLogger(__name__)


def own_card(device: torch.device) -> GpuInfo:
    properties = torch.cuda.get_device_properties(device)
    return read_card(f"GPU-{properties.uuid}", properties.name, torch.cuda.current_device())


def open_fast_routes(
    config: Config, world: World, ops: Ops, width: int, rows: int, progress: Callable[[str], None]
) -> World:
    """`rows` is the most in any pass. TP and DCP groups are judged apart, unless they are the same ranks."""
    measured = read_table(config.communication_crossovers) if config.communication_crossovers else []
    if world.device.type == "cuda":
        stay_near(own_card(world.device))
    if world.tp.size == 1 or world.device.type != "cuda":
        return world
    cards = world.poll(own_card(world.device))
    measured = world.poll(measured)[0]  # Rank 0's, in case the nodes' files differ.
    return choose_routes(config, world, cards, ops.why_not_hopper, measured, width, rows, progress)


def choose_routes(
    config: Config,
    world: World,
    cards: list[GpuInfo],
    unfit: str | None,
    measured: list[Crossovers],
    width: int,
    rows: int,
    progress: Callable[[str], None],
) -> World:
    """`unfit` says why the ranks cannot run our kernels. It covers the dtype and the compute capability."""
    backend = config.communication_backend

    def with_fast_routes(name: str, group: Group, sum_rows: int) -> Group:
        first = world.rank - group.rank
        own = cards[first : first + group.size]
        logs = group.rank == 0 and group.size > 1
        crossovers = look_up(measured, own[0].name, group.size)
        limits = fit_limits(crossovers, backend, 2 * width, sum_rows)
        if logs and measured and crossovers not in measured:
            log.warning("communication_crossovers has no row for %d ranks of %r", group.size, own[0].name)
        free = min(card.free_bytes for card in own)
        blocked = obstacle(own, config.ranks_per_gpu)
        multicast = can_multicast(own) and sum_rows > 0
        info = GroupInfo(backend, width, limits, free, multicast, blocked or unfit)
        group, refusals = open_routes(world, group, info, progress)
        if logs:
            routes = "".join(f"{route.name} to {route.limit >> 10:,} KiB, " for route in group.routes)
            reasons = "".join(f". Not {refusal}" for refusal in refusals)
            level = logging.WARNING if any(refusal.startswith("symm_mem") for refusal in refusals) else logging.INFO
            last = first + group.size - 1
            log.log(level, "%s ranks %d to %d use %s%s%s", name, first, last, routes, group.plain, reasons)
        return group

    tp = with_fast_routes("TP", world.tp, rows)
    dcp = tp if world.dcp.size == tp.size else with_fast_routes("DCP", world.dcp, sum_rows=0)
    return replace(world, tp=tp, dcp=dcp)
