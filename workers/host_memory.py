"""How much of a node's memory a replica may pin for its host cache."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pynvml

from braid.config import Config, ConfigError

if TYPE_CHECKING:
    from braid.comm.world import World

GIB = 1 << 30
AUTO_SHARE = 0.5  # Of a node's or container's memory, what all of its replicas together take by default.
LEFT_FREE = 0.2  # They always leave this much of it available. Ray kills workers once only 0.05 is.
NVIDIA = "0x10de"
DISPLAY_CLASS = "0x03"


class CgroupFiles(NamedTuple):
    mount: str
    limit: str
    used: tuple[str, ...]  # The fields of `memory.stat` that cannot be reclaimed.


CGROUP_V1 = CgroupFiles("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
CGROUP_V2 = CgroupFiles("sys/fs/cgroup", "memory.max", ("anon", "shmem"))


class Memory(NamedTuple):
    """In bytes. Cached files count as available."""

    total: int
    available: int

    @property
    def for_caches(self) -> float:
        return max(0.0, min(AUTO_SHARE * self.total, self.available - LEFT_FREE * self.total))


def auto_bytes_per_gpu(visible_gpus: int, root: Path = Path("/")) -> int:
    """Each GPU gets an equal part, so replicas that start together cannot count the same memory twice.

    A container's limit is shared by the GPUs that it sees. The node's memory is shared by all on its bus.
    """
    node = _node_memory(root)
    if node is None:
        return 0
    shares = [node.for_caches / max(visible_gpus, _gpus_on_bus(root))]
    shares += [limit.for_caches / visible_gpus for limit in _cgroup_limits(root)]
    return int(min(shares))


def visible_gpus() -> int | None:
    """By NVML, which ignores the CUDA_VISIBLE_DEVICES that Ray gives a worker."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return None


def available_bytes(root: Path = Path("/")) -> float:
    limits = [_node_memory(root), *_cgroup_limits(root)]
    return min((limit.available for limit in limits if limit), default=float("inf"))


def check_host_memory(config: Config, world: "World") -> None:
    """Refuse a size that the kernel would grant, and then kill a process for using."""
    if config.kv_offload_gb == "auto" or not config.kv_offload_gb:
        return
    nodes = world.poll((socket.gethostname(), available_bytes()))
    for node, available in nodes:
        wanted = config.kv_offload_gb * sum(name == node for name, _ in nodes) / len(nodes)
        if wanted * GIB > available:
            raise ConfigError(
                f"kv_offload_gb ({config.kv_offload_gb:g}) is too high: it would pin {wanted:.1f} GiB on {node}, "
                f"which has {available / GIB:.1f} GiB available"
            )


def _node_memory(root: Path) -> Memory | None:
    try:
        kilobytes = _fields(root / "proc/meminfo")
        return Memory(kilobytes["MemTotal:"] << 10, kilobytes["MemAvailable:"] << 10)
    except (OSError, KeyError):
        return None


def _cgroup_limits(root: Path) -> Iterator[Memory]:
    """Of this process's control group and of those above it, in either version of the hierarchy."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            files = CGROUP_V2
        elif "memory" in controllers.split(","):
            files = CGROUP_V1
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / files.mount / level for level in (group, *group.parents)):
            try:
                limit = int((folder / files.limit).read_text())
            except (OSError, ValueError):  # With no limit, the file says "max".
                continue
            used = 0
            with suppress(OSError):
                stat = _fields(folder / "memory.stat")
                used = sum(stat.get(name, 0) for name in files.used)
            yield Memory(limit, limit - used)


def _gpus_on_bus(root: Path) -> int:
    count = 0
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            count += vendor == NVIDIA and kind.startswith(DISPLAY_CLASS)
    return count


def _fields(file: Path) -> dict[str, int]:
    """Of a file whose lines begin with a name and a number."""
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
