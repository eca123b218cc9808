"""Timing ops as the engine runs them: in a CUDA graph, one after another."""

import statistics
from collections.abc import Callable, Sequence

import torch

BANDWIDTH = {"H200": 4.3e12, "H100": 3.15e12}  # Bytes a second, as measured on a large read.


def replay_us(calls: Sequence[Callable[[], object]], repeats: int = 10) -> float:
    """The median time of one call. Give calls on enough distinct weights that L2 cannot hold them."""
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
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1e3 / len(calls)


def floor_us(size: float) -> float:
    """The time that this card needs to move `size` bytes."""
    name = torch.cuda.get_device_name()
    return size / next(rate for card, rate in BANDWIDTH.items() if card in name) * 1e6
