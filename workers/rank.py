"""The life of one rank, the same in a Ray actor and in a plain process.

torch is imported inside the functions, once the heartbeat runs: on a cold disk the import alone can take minutes.
"""

import gc
import logging
import os
import socket
from datetime import timedelta
from typing import TYPE_CHECKING

import zmq

from braid.config import Config, ConfigError
from braid.logs import log_to_stderr
from braid.placement.ranks import RankPlacement
from braid.workers.channel import ChannelAddress
from braid.workers.heartbeat import HeartbeatThread
from braid.workers.nvml import GpuMonitor
from braid.workers.preflight import check_driver
from braid.workers.transport import Failed, Ready, Rendezvous, ZmqTransport

if TYPE_CHECKING:
    import torch
    from torch.distributed import Store

log = logging.getLogger(__name__)

GPU_RANK_THREADS = 4


def run_rank(config: Config, placement: RankPlacement, supervisor: ChannelAddress) -> None:
    """Serve until told to stop. A failure is reported to the supervisor, and the process must then end."""
    log_to_stderr(f"rank {placement.rank}", config.log_level, quiet=placement.rank > 0)
    context = zmq.Context()
    transport = ZmqTransport(context, placement, supervisor)
    heartbeat = HeartbeatThread(context, config, placement, supervisor, transport)
    try:
        _serve(config, placement, transport, heartbeat)
    except ConfigError as error:
        transport.send(Failed(placement.rank, str(error), bad_config=True))
    except Exception as error:
        transport.send(Failed(placement.rank, f"{type(error).__name__}: {error}", bad_config=False))
        log.exception("failed")
    finally:
        heartbeat.stop()
        transport.close()
        context.term()  # Waits for the last report to leave.


def _serve(config: Config, placement: RankPlacement, transport: ZmqTransport, heartbeat: HeartbeatThread) -> None:
    device = bind_device(config, placement)
    from braid.comm import world
    from braid.workers import loop
    from braid.workers.model_runner import ModelRunner

    heartbeat.progress("waiting for the other ranks")
    store = _rendezvous(config, placement, transport)
    runner = ModelRunner(config, world.connect(config, store, placement.rank, device), heartbeat.progress)
    gc.collect()
    gc.freeze()  # A full collection of everything that start-up made would stall many steps.
    heartbeat.serving(runner, open_monitor(device))
    transport.send(Ready(placement.rank, runner.info))
    if placement.rank:
        loop.follow(runner, transport)
    else:
        loop.lead(runner, transport)
        transport.broadcast(b"")


def bind_device(config: Config, placement: RankPlacement) -> "torch.device":
    if not placement.spans_nodes:  # gloo and NCCL would otherwise listen on the node's outside address.
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if config.ranks_per_gpu > 1:  # NCCL lets ranks share a card only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"braid-rank-{placement.rank}"
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    check_driver(config)
    import torch

    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.device_count()):
        torch.set_num_threads(placement.threads)
        return torch.device("cpu")
    if placement.ordinal >= (found := torch.cuda.device_count()):
        raise ConfigError(
            f"rank {placement.rank} needs GPU {placement.ordinal}, but torch {torch.__version__} sees {found} "
            f"on {placement.host}; lower tensor_parallel_size or set device to 'cpu'"
        )
    torch.set_num_threads(min(placement.threads, GPU_RANK_THREADS))
    try:
        torch.cuda.set_device(placement.ordinal)
    except RuntimeError as error:  # As when the fabric manager has not started. The CPU would be no substitute.
        raise ConfigError(f"CUDA cannot use GPU {placement.ordinal} on {placement.host}: {error}") from None
    return torch.device("cuda", placement.ordinal)


def open_monitor(device: "torch.device") -> GpuMonitor | None:
    import torch

    return GpuMonitor(f"GPU-{torch.cuda.get_device_properties(device).uuid}") if device.type == "cuda" else None


def _rendezvous(config: Config, placement: RankPlacement, transport: ZmqTransport) -> "Store":
    """Join the ranks' key-value store, and the channel for rank 0's orders."""
    from torch.distributed import HashStore, TCPStore

    ranks = config.rank_processes
    timeout = timedelta(days=1)  # Deadlines are the supervisor's.
    if ranks == 1:
        return HashStore()
    if placement.rank:
        rendezvous = transport.find_rendezvous()
        transport.follow_orders(rendezvous.orders)
        return TCPStore(rendezvous.host, rendezvous.port, ranks, is_master=False, timeout=timeout)
    # Given no socket, the store would listen on every interface.
    host = placement.host if placement.spans_nodes else "127.0.0.1"
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(
        host, port, ranks, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    transport.send(Rendezvous(host, port, transport.open_orders()))
    transport.await_followers(ranks - 1)
    return store
