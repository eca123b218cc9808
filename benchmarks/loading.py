"""Time how fast some ranks on this machine load a checkpoint from storage, beside one plain sequential read of it.

    python benchmarks/loading.py CHECKPOINT --ranks 8 --device cuda

The files are evicted from the page cache before each pass. With several ranks and one GPU, they share it.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from braid.comm.group import Group
from braid.comm.world import World
from braid.config import Config
from braid.model.checkpoint import Checkpoint
from braid.model.families import read_spec
from braid.workers.startup import META, plan_model

READ_BYTES = 8 << 20


def evict(files):
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read_s(files):
    evict(files)
    buffer = bytearray(READ_BYTES)
    began = time.monotonic()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    seconds = time.monotonic() - began
    print(f"A plain read took {seconds:.2f} s", file=sys.stderr)
    return seconds


def own_counters():
    """Bytes of input, and kilobytes of memory, under the kernel's names."""
    files = Path("/proc/self/io"), Path("/proc/self/status")
    lines = [line for file in files if file.exists() for line in file.read_text().splitlines()]
    pairs = (line.split() for line in lines)
    return {pair[0].rstrip(":"): int(pair[1]) for pair in pairs if len(pair) > 1 and pair[1].isdecimal()}


def digest_of(model):
    """Of every tensor that the model's parts hold, other than their caches and workspaces."""
    digest = hashlib.sha256()
    seen = set()

    def visit(part):
        if isinstance(part, torch.Tensor):
            digest.update(part.contiguous().view(-1).view(torch.uint8).cpu().numpy())
        elif type(part).__module__.startswith("braid.model") and id(part) not in seen:
            seen.add(id(part))
            for name, value in sorted(getattr(part, "__dict__", {}).items()):
                if name not in ("context", "cache", "state", "states"):
                    for leaf in tree_leaves(value):
                        visit(leaf)

    visit(model)
    return digest.hexdigest()[:16]


def load(rank, arguments, store, files, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=arguments.ranks)
    device = torch.device("cuda", rank % torch.cuda.device_count()) if arguments.device == "cuda" else "cpu"
    device = torch.zeros(1, device=device).device
    world = World(device, Group(rank, arguments.ranks), host_group=dist.group.WORLD)
    folder = arguments.checkpoint
    config = Config(model=str(folder), dtype="bfloat16", max_model_len=1024, tensor_parallel_size=arguments.ranks)
    plan = plan_model(config, read_spec(folder), Checkpoint.open(folder), world)
    plan.build(META, lambda _: None)  # As a server does first. It also imports what torch loads lazily.
    world.poll(None)
    if rank == 0:
        evict(files)
    world.poll(None)
    before = own_counters()
    began = time.monotonic()
    peak = 0

    def note_memory(_):
        nonlocal peak
        now = own_counters()
        peak = max(peak, sum(now.get(name, 0) - before.get(name, 0) for name in ("RssShmem", "RssFile")))

    model = plan.build(device, note_memory).model
    world.poll(None)
    seconds = time.monotonic() - began
    after = own_counters()
    if rank == 0:
        print(f"Loaded in {seconds:.2f} s", file=sys.stderr)
    counts = {name: after.get(name, 0) - before.get(name, 0) for name in ("read_bytes", "rchar")}
    results.put((rank, {"seconds": seconds, "mapped_kib": peak, "digest": digest_of(model), **counts}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    files = sorted(arguments.checkpoint.glob("*.safetensors"))
    size = sum(path.stat().st_size for path in files)
    plain_s = [plain_read_s(files)]
    forking = multiprocessing.get_context("fork")
    results = forking.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        shared = arguments, Path(folder, "store"), files, results
        torch.multiprocessing.start_processes(load, shared, arguments.ranks, start_method="fork")
    ranks = [result for _, result in sorted(results.get() for _ in range(arguments.ranks))]
    plain_s.append(plain_read_s(files))
    report = {
        "checkpoint_gb": round(size / 1e9, 2),
        "plain_read_s_before_and_after": [round(seconds, 2) for seconds in plain_s],
        "load_s": round(ranks[0]["seconds"], 2),
        "storage_reads_per_byte": round(sum(rank["read_bytes"] for rank in ranks) / size, 3),
        "read_calls_per_byte": round(sum(rank["rchar"] for rank in ranks) / size, 3),
        "mapped_mib_of_a_rank": max(rank["mapped_kib"] for rank in ranks) >> 10,
        "digests": [rank["digest"] for rank in ranks],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
