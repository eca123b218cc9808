"""Times every route on this machine's GPUs, in CUDA graphs as the engine runs them, to find their crossovers."""

import math
import os
import statistics
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from braid.cli.ranks import on_ranks
from braid.comm.crossovers import MIB, Crossovers, choose_limits, choose_sum_limits, read_table, write_row
from braid.comm.group import Group, Partial
from braid.comm.world import World
from braid.config import Config, ConfigError
from braid.ops.table import Ops, select_ops
from braid.ops.tensors import BLOCK, Norm
from braid.workers.comm_setup import choose_routes, own_card

WIDEST = {"flashinfer": 16 * MIB, "one_shot": 8 * MIB, "two_shot": 64 * MIB, "swap": 64 * MIB}
CALLS, REPLAYS = 16, 5


def measure(config: Config, width: int, max_rows: int, output: Path) -> None:
    """Print the times, and put this card's and group size's row in `output`."""
    if output.exists():
        read_table(output)
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ConfigError(f"{output} cannot be written")
    if not (row := on_ranks(config, partial(_crossovers, config, width, max_rows))):
        raise ConfigError("no route but NCCL can run here, so there are no crossovers")
    write_row(output, row)


def _crossovers(config: Config, width: int, max_rows: int, world: World) -> Crossovers | None:
    ops = select_ops(world.device, torch.bfloat16)
    cards = world.poll(own_card(world.device))
    widest = Crossovers(gpu=cards[0].name, ranks=world.tp.size, **WIDEST)
    world = choose_routes(config, world, cards, ops.why_not_hopper, [widest], width, max_rows, lambda _: None)
    if not world.tp.routes:
        return None
    counts = [n for power in range(max_rows.bit_length()) for n in (2 << power, 3 << power) if n <= max_rows]
    sizes = [2 * width * rows for rows in (1, *counts)]
    sums = _time_routes(world, sizes, ("flashinfer", "one_shot", "two_shot"), partial(_sum, ops, width))
    limits = choose_sum_limits(sizes, sums) | choose_limits(sizes, _time_routes(world, sizes, ("swap",), _exchange))
    return widest.model_copy(update=limits)


def _time_routes(
    world: World, sizes: list[int], names: tuple[str, ...], prepare: Callable[[Group, int], Callable[[], object]]
) -> dict[str, list[float]]:
    def show(*cells: object) -> None:
        if world.rank == 0:
            print("".join(f"{cell:>14}" for cell in cells), flush=True)

    routes = {route.name: route for route in world.tp.routes}
    times = {name: list[float]() for name in (*names, "nccl")}
    show("KiB", *(f"{name} us" for name in times))
    for size in sizes:
        for name, column in times.items():
            fits = [routes[name]] if name in routes and size <= routes[name].limit else []
            runs = fits or name == "nccl"
            column.append(_time_us(world, prepare(world.tp.with_routes(fits), size)) if runs else math.inf)
        show(size >> 10, *(f"{column[-1]:.1f}" if column[-1] < math.inf else "-" for column in times.values()))
    return times


def _sum(ops: Ops, width: int, group: Group, size: int) -> Callable[[], object]:
    x = torch.randn(size // (2 * width), width, dtype=torch.bfloat16, device="cuda")
    return partial(group.add_norm, ops, Partial(x[:, None]), x, Norm(x[0], 1e-5), width % BLOCK == 0)


def _exchange(group: Group, size: int) -> Callable[[], object]:
    return partial(
        group.all_to_all, torch.zeros(group.size, size // (4 * group.size), dtype=torch.int32, device="cuda")
    )


def _time_us(world: World, call: Callable[[], object]) -> float:
    """The slowest rank's median. The first replay lines the ranks up, and is left out."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(CALLS):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    replay_ms = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
    return max(world.poll(replay_ms)) * 1e3 / CALLS
