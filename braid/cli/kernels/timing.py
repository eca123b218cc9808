"""Timing an op and the libraries that do the same work, as the engine runs ops: in a CUDA graph, one after another."""

import importlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from braid.cli.cards import bandwidth_of
from braid.config import ConfigError
from braid.ops.table import select_ops

# Beside this one. Each has OPS: for each op's name, a generator of its cases.
MODULES = "dense", "attention", "indexer", "models", "sampling"
FP8_RATE = 1.5e15  # FLOP a second: about what a large FP8 GEMM reaches on either card. BF16 has half.

Calls = Sequence[Callable[[], object]]
"""One op on enough distinct weights or keys that L2 cannot hold them."""


class KernelCase(NamedTuple):
    op: str
    shape: str
    calls: Calls
    size: float  # The bytes that one call must move.
    flop: float = 0  # Its arithmetic in FP8, where one in BF16 counts twice.
    libraries: Mapping[str, Callable[[], Calls]] = {}  # Each imports its library, and gives the same work.


class Result(NamedTuple):
    op: str
    shape: str
    us: float
    floor_us: float
    libraries: dict[str, float | str]  # Microseconds, or why there are none.


def card_name(hopper: bool = False) -> str:
    """The name of this machine's GPU, on which the kernels must run. With `hopper`, the tuned ones must."""
    ops = select_ops(torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.bfloat16)
    if not ops.kernels or (hopper and ops.why_not_hopper):
        needed = "a Hopper GPU" if hopper else "a GPU"
        raise ConfigError(f"this benchmark needs {needed}, and this machine would run the {ops.reason}")
    return torch.cuda.get_device_name()


def cases(ops: Sequence[str], device: str = "cuda") -> Iterator[KernelCase]:
    """The cases of the named ops, or of all. While one is out, `device` is torch's default."""
    known = {op: make for name in MODULES for op, make in importlib.import_module(f"{__package__}.{name}").OPS.items()}
    if unknown := [op for op in ops if op not in known]:
        raise ConfigError(f"there is no op named {unknown[0]!r}: choose from {', '.join(known)}")
    with torch.device(device):
        for op in ops or known:
            torch.manual_seed(0)
            yield from known[op]()


def compiled_cases(ops: Sequence[str]) -> Iterator[KernelCase]:
    from braid.ops.kernels.launch import compiling  # Only a GPU needs Triton.

    with compiling():
        for case in cases(ops):
            case.calls[0]()
    return cases(ops)


def replay_us(calls: Calls, repeats: int = 10) -> float:
    """The median time of one call."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(calls)


def _library_us(make: Callable[[], Calls]) -> float | str:
    try:
        return replay_us(make())
    except ModuleNotFoundError:
        return "missing"
    except Exception as error:  # A library that refuses a shape, or cannot compile here, costs only its own cell.
        return f"failed with {type(error).__name__}: {' '.join(str(error).split())[:100]}"


def floor_us(size: float, flop: float = 0) -> float:
    """The least time to move `size` bytes, or for the arithmetic."""
    return max(size / bandwidth_of(torch.cuda.get_device_name()), flop / FP8_RATE) * 1e6


def measure(case: KernelCase) -> Result:
    us = replay_us(case.calls)
    libraries = {name: _library_us(make) for name, make in case.libraries.items()}
    return Result(case.op, case.shape, us, floor_us(case.size, case.flop), libraries)
