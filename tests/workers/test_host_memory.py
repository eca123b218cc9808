"""The host cache's size, from files that stand for a node's."""

from types import SimpleNamespace

import pytest
import torch

from braid.config import Config, ConfigError
from braid.workers import offload
from braid.workers.host_memory import auto_bytes_per_gpu, available_bytes
from braid.workers.memory import GIB
from tests.engine.toy import sizes


def node(root, available_gb=1000, gpus_on_bus=8, files=None):
    files = {"proc/meminfo": f"MemTotal: {1024 << 20} kB\nMemAvailable: {available_gb << 20} kB\n"} | (files or {})
    devices = [("0x10de", "0x030200")] * gpus_on_bus + [("0x10de", "0x068000"), ("0x1a03", "0x030000")]
    for number, (vendor, kind) in enumerate(devices):
        files |= {f"sys/bus/pci/devices/{number}/vendor": vendor, f"sys/bus/pci/devices/{number}/class": kind}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}".strip() + "\n")
    return root


def version_2(limit, group="", folder=""):
    stat = f"anon {8 * GIB}\nfile {90 * GIB}\nshmem {2 * GIB}"
    base = f"sys/fs/cgroup/{folder}"
    return {"proc/self/cgroup": f"0::/{group}", f"{base}/memory.max": limit, f"{base}/memory.stat": stat}


VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_cache {90 * GIB}\ntotal_rss {10 * GIB}",
}


@pytest.mark.parametrize(
    ("files", "available_gb"),
    [
        (version_2("max"), 1000),
        (version_2(2000 * GIB), 1000),
        (version_2(100 * GIB), 90),
        (version_2(100 * GIB, group="job/task", folder="job"), 90),
        (VERSION_1, 90),
    ],
)
def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path, files, available_gb):
    assert available_bytes(node(tmp_path, files=files)) == available_gb * GIB


@pytest.mark.parametrize(
    ("visible", "options", "gigabytes"),
    [
        pytest.param(8, {}, 64, id="half of a whole node"),
        pytest.param(8, dict(gpus_on_bus=0), 64, id="no bus to be seen"),
        pytest.param(1, {}, 64, id="a container with one GPU and no limit"),
        pytest.param(2, dict(files=version_2(100 * GIB)), 25, id="a container with a limit"),
        pytest.param(8, dict(available_gb=400), (400 - 204.8) / 8, id="a busy node"),
        pytest.param(8, dict(available_gb=100), 0, id="a full node"),
    ],
)
def test_the_default_is_a_gpus_share_of_what_the_node_can_spare(tmp_path, visible, options, gigabytes):
    assert auto_bytes_per_gpu(visible, node(tmp_path, **options)) / GIB == pytest.approx(gigabytes)


def world_of(*shares):
    """Rank 0 of so many, to which the others answer a poll with these values."""
    tp = SimpleNamespace(rank=0, size=len(shares) + 1)
    return SimpleNamespace(rank=0, tp=tp, device=torch.device("cpu"), poll=lambda own: [own, *shares])


@pytest.mark.parametrize(
    ("own", "peer", "slots"),
    [(4000, 9000, {"block": 100}), (9000, 4000, {"block": 100}), (400, 9000, {}), (10**9, 10**9, {"block": 160})],
)
def test_ranks_agree_on_the_least_share_if_it_is_larger_than_the_pool(monkeypatch, own, peer, slots):
    monkeypatch.setattr(offload, "visible_gpus", lambda: 8)
    monkeypatch.setattr(offload, "auto_bytes_per_gpu", lambda gpus: own)
    layouts = {"block": offload.RowLayout([], holders=1, width=10, piece_rows=1, outbox_rows=1)}
    assert offload._count_slots(Config(model="x"), world_of(peer), layouts, sizes(blocks=10)) == slots


def test_if_a_rank_cannot_pin_the_default_gives_way_and_a_chosen_size_is_refused(caplog):
    arguments = world_of("rank 1 could not pin"), {"block": (4, 4)}, lambda stage: None
    assert offload._pin_all(Config(model="x"), *arguments) == {}
    assert "Host cache: off, since rank 1 could not pin" in caplog.text
    with pytest.raises(ConfigError, match="kv_offload_gb is too high: rank 1"):
        offload._pin_all(Config(model="x", kv_offload_gb=1), *arguments)
