"""The life of one rank, the same in a Ray actor and in a plain process.

torch is imported inside the functions, once the heartbeat runs: on a cold disk the import alone can take minutes.
"""

import gc
import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zmq
from huggingface_hub.constants import HF_HUB_CACHE
from msgspec import msgpack

from braid.config import Config, ConfigError
from braid.logs import log_to_stderr
from braid.placement.seats import Seat
from braid.workers.link import Failed, Heartbeat, Link, Meet, Ready, connect, lossless
from braid.workers.nvml import Card
from braid.workers.watchdog import BEAT_S

if TYPE_CHECKING:
    import torch
    from torch.distributed import Store

    from braid.workers.worker import Worker

log = logging.getLogger(__name__)

GPU_RANK_THREADS = 4


def run_rank(config: Config, seat: Seat) -> None:
    """Serve until told to stop. A failure is reported to the supervisor, and the process must then end."""
    log_to_stderr(f"rank {seat.rank}", logging.WARNING if seat.rank else logging.INFO)
    context = zmq.Context()
    link = Link(context, seat)
    pulse = Pulse(context, config, seat, link)
    try:
        _serve(config, seat, link, pulse)
    except ConfigError as error:
        link.send(Failed(seat.rank, str(error), bad_config=True))
    except Exception as error:
        link.send(Failed(seat.rank, f"{type(error).__name__}: {error}", bad_config=False))
        log.exception("failed")
    finally:
        pulse.stop()
        link.close()
        context.term()  # Waits for the last report to leave.


class Pulse:
    """The heartbeat thread, and what it reports."""

    def __init__(self, context: "zmq.Context[Any]", config: Config, seat: Seat, link: Link) -> None:
        self._link, self._stage, self._calls = link, "importing torch", 0
        self._config = config
        self._worker: Worker | None = None
        self._card: Card | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, args=(context, seat), name="heartbeat", daemon=True).start()

    def progress(self, stage: str) -> None:
        self._stage = stage
        self._calls += 1

    def serving(self, worker: "Worker", card: Card | None) -> None:
        self._worker, self._card = worker, card
        self.progress("serving")

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self, context: "zmq.Context[Any]", seat: Seat) -> None:
        with connect(lossless(context.socket(zmq.DEALER)), seat.supervisor) as supervisor:
            while True:
                steps = (self._worker.launched, self._worker.landed) if self._worker else (0, 0)
                progress = self._calls
                if not self._worker:  # Importing and downloading make no calls, but they are progress.
                    progress += len(sys.modules) + _downloaded_bytes(self._config)
                gpu = self._card.read() if self._card else None
                beat = Heartbeat(seat.rank, os.getpid(), self._stage, progress, self._link.polls, *steps, gpu)
                supervisor.send(msgpack.encode(beat))
                if self._stopped.wait(BEAT_S):
                    return


def _serve(config: Config, seat: Seat, link: Link, pulse: Pulse) -> None:
    device = bind_device(config, seat)
    from braid.comm import world
    from braid.workers import loop
    from braid.workers.worker import Worker

    pulse.progress("waiting for the other ranks")
    store = _meet(config, seat, link)
    worker = Worker(config, world.connect(config, store, seat.rank, device), pulse.progress)
    gc.collect()
    gc.freeze()  # A full collection of everything that start-up made would stall many steps.
    pulse.serving(worker, open_card(device))
    link.send(Ready(seat.rank, worker.info))
    if seat.rank:
        loop.follow(worker, link)
    else:
        loop.lead(worker, link)
        link.broadcast(b"")


def bind_device(config: Config, seat: Seat) -> "torch.device":
    if config.ranks_per_gpu > 1:  # NCCL lets ranks share a card only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"braid-rank-{seat.rank}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    import torch

    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        torch.set_num_threads(seat.threads)
        return torch.device("cpu")
    if seat.ordinal >= (found := torch.cuda.device_count()):
        raise ConfigError(
            f"rank {seat.rank} needs GPU {seat.ordinal}, but torch {torch.__version__} sees {found} on {seat.host}; "
            "lower tensor_parallel_size or set device to 'cpu'"
        )
    torch.set_num_threads(min(seat.threads, GPU_RANK_THREADS))
    torch.cuda.set_device(seat.ordinal)
    return torch.device("cuda", seat.ordinal)


def open_card(device: "torch.device") -> Card | None:
    import torch

    return Card(f"GPU-{torch.cuda.get_device_properties(device).uuid}") if device.type == "cuda" else None


def _meet(config: Config, seat: Seat, link: Link) -> "Store":
    """Join the ranks' key-value store, and through it the channel for rank 0's orders."""
    from torch.distributed import HashStore, TCPStore

    ranks, timeout = config.tensor_parallel_size, timedelta(days=1)  # Deadlines are the supervisor's.
    if ranks == 1:
        return HashStore()
    if seat.rank:
        meet = link.find_store()
        store = TCPStore(meet.host, meet.port, ranks, False, timeout)
        link.follow_orders(store.get("braid/orders").decode())
        return store
    # Given no socket, the store would listen on every interface.
    listener = socket.create_server((seat.host, 0), family=socket.AF_INET6 if ":" in seat.host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(seat.host, port, ranks, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())
    store.set("braid/orders", link.open_orders())
    link.send(Meet(seat.host, port))
    link.await_followers(ranks - 1)
    return store


def _downloaded_bytes(config: Config) -> int:
    """Of the model in this node's Hugging Face cache, whichever rank is downloading it."""
    total = 0
    for folder, _, names in os.walk(Path(HF_HUB_CACHE, "models--" + config.model.replace("/", "--"))):
        for name in names:
            with suppress(OSError):  # A finished file is renamed.
                total += os.stat(Path(folder, name)).st_blocks * 512
    return total
