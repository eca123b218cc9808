"""Running one function on every rank of a replica, in plain processes on this machine."""

import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from braid.comm.world import World, connect
from braid.config import Config, ConfigError
from braid.logs import log_to_stderr
from braid.placement.ranks import assign_ranks, local_locations
from braid.workers.rank import bind_device


def on_ranks(config: Config, work: Callable[[World], Any]) -> Any:
    """What `work` returns on rank 0. `config.device` is settled, and `work` can be pickled."""
    ranks = config.rank_processes
    if config.device == "cuda" and (found := torch.cuda.device_count()) * config.ranks_per_gpu < ranks:
        raise ConfigError(f"{ranks} ranks need as many GPUs, and torch sees {found}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (config, work, Path(folder)), ranks)
        except torch.multiprocessing.ProcessExitedException:
            if refusal := next(Path(folder).glob("refusal-*"), None):
                raise ConfigError(refusal.read_text()) from None
            raise
        return pickle.loads(Path(folder, "result").read_bytes())


def _rank(rank: int, config: Config, work: Callable[[World], Any], folder: Path) -> None:
    log_to_stderr(f"rank {rank}", "info")
    try:
        device = bind_device(config, assign_ranks(config, local_locations(config))[rank])
        world = connect(config, dist.FileStore(str(folder / "store"), config.rank_processes), rank, device)
        result = work(world)
    except ConfigError as error:
        (folder / f"draft-{rank}").write_text(str(error))
        (folder / f"draft-{rank}").rename(folder / f"refusal-{rank}")  # Another rank's exit may end this one.
        os._exit(1)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    world.poll(None)
    os._exit(0)  # Tearing down process groups can hang.
