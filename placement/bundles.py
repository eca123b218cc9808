"""What one replica asks of the cluster."""

import math
from collections.abc import Mapping, Sequence

from braid.config import Config

Resources = Mapping[str, float]

CPU_SHARE = 0.1  # Ray refuses an empty bundle. A small share lets several CPU ranks fit on a laptop.


def choose_device(config: Config, nodes: Sequence[Resources]) -> Config:
    """Settle `device: auto` once for the whole application: CUDA if any node has a GPU."""
    if config.device != "auto":
        return config
    device = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
    return Config.checked(**config.model_dump() | {"device": device})


def bundle(config: Config) -> dict[str, float]:
    """One rank's resources."""
    if config.device == "cpu":
        return {"CPU": CPU_SHARE}
    return {"GPU": math.floor(1e4 / config.ranks_per_gpu) / 1e4}  # Ray counts in ten-thousandths.


def strategy(config: Config, nodes: Sequence[Resources]) -> str:
    """Keep a replica on one node if any node is large enough, even when that means waiting for it."""
    name, need = _need(config)
    return "STRICT_PACK" if any(node.get(name, 0) >= need for node in nodes) else "PACK"


def describe_need(config: Config, nodes: Sequence[Resources], free: Resources) -> str:
    name, need = _need(config)
    sizes = [node.get(name, 0) for node in nodes]
    return (
        f"a replica needs {need:g} {name}; the cluster has {sum(sizes):g}, of which {free.get(name, 0):g} are free, "
        f"and its largest node has {max(sizes, default=0):g}"
    )


def _need(config: Config) -> tuple[str, float]:
    [(name, share)] = bundle(config).items()
    return name, round(share * config.tensor_parallel_size, 4)
