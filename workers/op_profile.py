"""Where a step's time goes, by op and by kernel."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from braid.ops.cost import Load, cost
from braid.ops.table import Ops
from braid.ops.tracing import traced

MARK = "spin_kernel"  # What `torch.cuda._sleep` launches.
OTHER = "other"  # Kernels that no op launched: exchanges, and torch's own.
SIDE = "side streams"  # They overlap the rest, so their time is no part of the total.
WAITING = "waiting"  # The main stream ran nothing.
HOLD_CYCLES = 100_000_000  # About 50 ms.


class Kernel(NamedTuple):
    name: str
    start_us: float
    end_us: float
    stream: int
    launch: int  # It rises in the order of launching.


@dataclass
class OpProfile:
    bytes: float = 0
    flops: float = 0
    kernels: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # Microseconds of each launch.

    @property
    def us(self) -> float:
        return sum(map(sum, self.kernels.values()))


def record_kernels(work: Callable[[], object]) -> list[Kernel]:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    assert trace.profiler is not None
    events = [event for event in trace.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    origin = min(event.start_ns() for event in events)
    return [
        Kernel(
            name=event.name(),
            start_us=(event.start_ns() - origin) / 1e3,
            end_us=(event.end_ns() - origin) / 1e3,
            stream=event.device_resource_id(),
            launch=event.correlation_id(),
        )
        for event in events
    ]


def record_replay(work: Callable[[], object]) -> list[Kernel]:
    """As `record_kernels`, with the device held until the host has queued the work."""

    def held() -> None:
        torch.cuda._sleep(HOLD_CYCLES)
        work()

    return [kernel for kernel in record_kernels(held) if MARK not in kernel.name]


def profile_ops(
    replayed: list[Kernel], run_eagerly: Callable[[], object], ops: Ops, load: Load
) -> dict[str, OpProfile]:
    """A step's graphs give the times. The same step, run eagerly, says whose kernels they are and what they cost."""
    profiles = defaultdict[str, OpProfile](OpProfile)
    owners: list[str | None] = [OTHER]  # Of the kernels after each mark. None is the counting of a cost.

    def mark(owner: str | None) -> None:
        owners.append(owner)
        torch.cuda._sleep(1)

    def marked(name: str, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        mark(None)
        counted = cost(name, args, load)
        profiles[name].bytes += counted.bytes
        profiles[name].flops += counted.flops
        mark(name)
        result = call()
        mark(OTHER)
        return result

    with traced(ops, marked):
        eager = record_kernels(run_eagerly)
    charge_kernels(replayed, owners_by_kernel(eager, owners), profiles)
    return {name: found for name, found in profiles.items() if found.kernels}


def owners_by_kernel(eager: list[Kernel], owners: list[str | None]) -> dict[str, deque[str]]:
    """For each kernel's name, the owner of each of its launches."""
    found, marks = defaultdict[str, deque[str]](deque), 0
    ordered = sorted(eager, key=lambda kernel: kernel.launch)
    main_stream = ordered[-1].stream
    for kernel in ordered:
        if MARK in kernel.name:
            marks += 1
        elif owner := owners[marks]:
            found[kernel.name].append(owner if kernel.stream == main_stream else SIDE)
    return found


def charge_kernels(replayed: list[Kernel], owners: dict[str, deque[str]], profiles: dict[str, OpProfile]) -> None:
    """A kernel starts before its predecessor ends, so each is charged only from that end to its own."""
    busy_until = min(kernel.start_us for kernel in replayed)
    for kernel in sorted(replayed, key=lambda kernel: kernel.start_us):
        launches = owners.get(kernel.name)
        owner = launches.popleft() if launches else OTHER
        if owner == SIDE:
            profiles[SIDE].kernels[kernel.name].append(kernel.end_us - kernel.start_us)
            continue
        if kernel.start_us > busy_until:
            profiles[WAITING].kernels[f"before {kernel.name}"].append(kernel.start_us - busy_until)
            busy_until = kernel.start_us
        profiles[owner].kernels[kernel.name].append(max(0, kernel.end_us - busy_until))
        busy_until = max(busy_until, kernel.end_us)
