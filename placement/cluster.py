"""What Ray knows about nodes and about this process. The rest of `placement` is pure."""

import os
from pathlib import Path

import ray

from braid.placement.bundles import Resources
from braid.placement.ranks import Location


def nodes() -> list[Resources]:
    """Each live node's resources. Before Ray has started, those of this machine."""
    if ray.is_initialized():
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [{"CPU": os.cpu_count() or 1, "GPU": len(list(Path("/dev").glob("nvidia[0-9]*")))}]


def own_node() -> str:
    return ray.get_runtime_context().get_node_id()


def own_location() -> Location:
    context = ray.get_runtime_context()
    node = own_node()
    cores = next(int(each["Resources"].get("CPU", 1)) for each in ray.nodes() if each["NodeID"] == node)
    gpu = next(iter(context.get_accelerator_ids().get("GPU", ())), None)
    return Location(node, ray.util.get_node_ip_address(), cores, gpu, os.environ.get("CUDA_VISIBLE_DEVICES"))
