"""What one replica asks of the cluster."""

import math
from collections.abc import Mapping, Sequence

from braid.config import Config

Resources = Mapping[str, float]

CPU_SHARE = 0.1  # Ray refuses an empty bundle. A small share lets several CPU ranks fit on a laptop.
ACCELERATOR_SHARE = 0.001  # A node has 1 of the resource that names its kind of GPU.


def choose_device(config: Config, nodes: Sequence[Resources]) -> Config:
    """Settle `device: auto` once for the whole application: CUDA if any node has a GPU."""
    if config.device != "auto":
        return config
    device = "cuda" if config.accelerator_type or any(node.get("GPU") for node in nodes) else "cpu"
    return Config.checked(**config.model_dump() | {"device": device})


def bundle(config: Config) -> dict[str, float]:
    """One rank's resources."""
    if config.device == "cpu":
        return {"CPU": CPU_SHARE}
    resources = {"GPU": math.floor(1e4 / config.ranks_per_gpu) / 1e4}  # Ray counts in ten-thousandths.
    if config.accelerator_type:
        resources[f"accelerator_type:{config.accelerator_type}"] = ACCELERATOR_SHARE
    return resources


def strategy(config: Config, nodes: Sequence[Resources]) -> str:
    """Keep a replica on one node if any node is large enough, even when that means waiting for it."""
    name, need = _need(config)
    return "STRICT_PACK" if any(node.get(name, 0) >= need for node in _eligible(config, nodes)) else "PACK"


def describe_need(config: Config, nodes: Sequence[Resources], free: Resources) -> str:
    name, need = _need(config)
    sizes = [node.get(name, 0) for node in _eligible(config, nodes)]
    largest = f"its largest node has {max(sizes, default=0):g}"
    if kind := config.accelerator_type:  # Ray does not say which kind the free GPUs are.
        return f"a replica needs {need:g} {kind} (accelerator_type); the cluster has {sum(sizes):g}, and {largest}"
    available = f"the cluster has {sum(sizes):g}, of which {free.get(name, 0):g} are free"
    return f"a replica needs {need:g} {name}; {available}, and {largest}"


def _eligible(config: Config, nodes: Sequence[Resources]) -> list[Resources]:
    return [node for node in nodes if all(name in node for name in bundle(config))]


def _need(config: Config) -> tuple[str, float]:
    name = "CPU" if config.device == "cpu" else "GPU"
    return name, round(bundle(config)[name] * config.rank_processes, 4)
