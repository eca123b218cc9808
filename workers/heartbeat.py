"""The thread through which a rank tells its supervisor that it lives, and how far it has come."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import zmq
from huggingface_hub.constants import HF_HUB_CACHE
from msgspec import msgpack

from braid.config import Config
from braid.placement.ranks import RankPlacement
from braid.workers.channel import ChannelAddress, connect, lossless
from braid.workers.nvml import GpuMonitor
from braid.workers.transport import Heartbeat, ZmqTransport
from braid.workers.watchdog import BEAT_S


class StepCounts(Protocol):
    @property
    def launched(self) -> int: ...

    @property
    def collected(self) -> int: ...


class HeartbeatThread:
    def __init__(
        self,
        context: "zmq.Context[Any]",
        config: Config,
        placement: RankPlacement,
        supervisor: ChannelAddress,
        transport: ZmqTransport,
    ) -> None:
        self._config, self._placement, self._transport = config, placement, transport
        self._stage = "importing torch"
        self._progress_calls = 0
        self._runner: StepCounts | None = None
        self._gpu: GpuMonitor | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._run, args=(context, supervisor), name="heartbeat", daemon=True).start()

    def progress(self, stage: str) -> None:
        self._stage = stage
        self._progress_calls += 1

    def serving(self, runner: StepCounts, gpu: GpuMonitor | None) -> None:
        self._runner, self._gpu = runner, gpu
        self.progress("serving")

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, context: "zmq.Context[Any]", address: ChannelAddress) -> None:
        with connect(lossless(context.socket(zmq.DEALER)), address, self._placement.node) as supervisor:
            while True:
                supervisor.send(msgpack.encode(self._beat()))
                if self._stopped.wait(BEAT_S):
                    return

    def _beat(self) -> Heartbeat:
        runner, progress = self._runner, self._progress_calls
        if not runner:  # Importing and downloading make no calls, but they are progress.
            progress += len(sys.modules) + _downloaded_bytes(self._config)
        return Heartbeat(
            rank=self._placement.rank,
            pid=os.getpid(),
            stage=self._stage,
            progress=progress,
            polls=self._transport.polls,
            launched=runner.launched if runner else 0,
            collected=runner.collected if runner else 0,
            gpu=self._gpu.read() if self._gpu else None,
        )


def _downloaded_bytes(config: Config) -> int:
    """Of the model in this node's Hugging Face cache, whichever rank is downloading it."""
    total = 0
    for folder, _, names in os.walk(Path(HF_HUB_CACHE, "models--" + config.model.replace("/", "--"))):
        for name in names:
            with suppress(OSError):  # A finished file is renamed.
                total += os.stat(Path(folder, name)).st_blocks * 512
    return total
