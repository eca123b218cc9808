"""Starts a replica's ranks, talks to rank 0, and notices when any rank dies or sticks. Needs neither Ray nor torch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import zmq
import zmq.asyncio
from msgspec import msgpack

from braid.config import Config, ConfigError
from braid.placement.ranks import Location, RankPlacement, assign_ranks
from braid.protocol import Command, EngineInfo, Update, encode
from braid.workers.channel import ChannelAddress, listen, lossless
from braid.workers.transport import Failed, FindRendezvous, Heartbeat, Ready, Rendezvous, Report, Stop
from braid.workers.watchdog import BEAT_S, Watchdog

log = logging.getLogger(__name__)

# Runs a rank, which reports to that address, and says how it ended. Cancelling it kills the rank.
RankLauncher = Callable[[Config, RankPlacement, ChannelAddress], Awaitable[str]]

GRACE_S = 0.3  # When one rank dies the others fail in their collectives, and their reports may come first.
STOP_S = 2.0


class EngineError(RuntimeError):
    """A rank died, failed or stopped making progress, which ends the whole engine. The message names the rank."""


class Supervisor:
    """Crash-only: after any fault, `wait` raises and every rank is killed. Use it from one event loop."""

    def __init__(self, config: Config, on_update: Callable[[Update], None]) -> None:
        self._config, self._on_update = config, on_update
        self._socket = lossless(zmq.asyncio.Context.instance().socket(zmq.ROUTER))
        self.watchdog = Watchdog(config)
        self._ranks: list[asyncio.Future[str]] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._infos: dict[int, EngineInfo] = {}
        self._failures: dict[int, Failed] = {}
        self._exits: dict[int, str] = {}
        self._stall: str | None = None
        self._ready = asyncio.Event()
        self._trouble = asyncio.Event()

    async def start(self, locations: Sequence[Location], launchers: Sequence[RankLauncher]) -> EngineInfo:
        """Run a rank at each location and wait until all are ready. Raises ConfigError or EngineError.

        The first location is on the caller's node.
        """
        try:
            placements = assign_ranks(self._config, locations)
            here = placements[0]
            address = listen(self._socket, here.node, here.host if here.spans_nodes else None)
            for placement, run in zip(placements, launchers, strict=True):
                self._ranks.append(asyncio.ensure_future(run(self._config, placement, address)))
                self._ranks[-1].add_done_callback(partial(self._exited, placement.rank))
            self._tasks = [asyncio.create_task(job) for job in (self._listen(), self._watch())]
            await self._ready.wait()
            if self._trouble.is_set():
                await self.wait()
        except BaseException:
            await self._kill()
            raise
        pids = self.watchdog.pids
        hosts = {placement.rank: placement.host for placement in placements}
        log.info(
            "ready: %s", ", ".join(f"rank {rank} is process {pids[rank]} on {hosts[rank]}" for rank in sorted(hosts))
        )
        return self._infos[0]

    def send(self, command: Command | Stop) -> None:
        if not self._socket.closed:
            self._socket.send_multipart([b"rank 0", encode(command)])

    async def wait(self) -> None:
        """Never returns: raises ConfigError or EngineError once the engine is lost and its ranks are killed."""
        await self._trouble.wait()
        await asyncio.sleep(GRACE_S)
        error = self._verdict()
        await self._kill()
        raise error

    async def close(self) -> None:
        if self._ranks and not self._socket.closed:
            self.send(Stop())
            await asyncio.wait(self._ranks, timeout=STOP_S)
        await self._kill()

    async def _kill(self) -> None:
        jobs: list[asyncio.Future[Any]] = [*self._tasks, *self._ranks]
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        self._socket.close()

    def _verdict(self) -> Exception:
        for failed in self._failures.values():
            if failed.bad_config:
                return ConfigError(failed.message)
        causes = [self._stall] if self._stall else []
        causes += [f"rank {rank} died: {how}" for rank, how in self._exits.items() if rank not in self._failures]
        causes += [f"rank {rank} failed: {failed.message}" for rank, failed in self._failures.items()]
        return EngineError(causes[0])

    def _alarm(self) -> None:
        self._trouble.set()
        self._ready.set()

    def _exited(self, rank: int, run: asyncio.Future[str]) -> None:
        if not run.cancelled():
            self._exits[rank] = repr(run.exception()) if run.exception() else run.result()
            self._alarm()

    async def _watch(self) -> None:
        while not self._stall:
            await asyncio.sleep(BEAT_S)
            self._stall = self.watchdog.tick()
        self._alarm()

    async def _listen(self) -> None:
        decoder: msgpack.Decoder[Report] = msgpack.Decoder(Report)
        rendezvous = b""
        askers: list[bytes] = []
        try:
            while True:
                sender, data = await self._socket.recv_multipart()
                match report := decoder.decode(data):
                    case Update():
                        self._on_update(report)
                    case Heartbeat():
                        self.watchdog.hear(report)
                    case Rendezvous():
                        rendezvous = data
                    case FindRendezvous():
                        askers.append(sender)
                    case Ready():
                        self._infos[report.rank] = report.info
                        if len(self._infos) == len(self._ranks):
                            self.watchdog.start_serving()
                            self._ready.set()
                    case Failed():
                        self._failures[report.rank] = report
                        self._alarm()
                while rendezvous and askers:
                    await self._socket.send_multipart([askers.pop(), rendezvous])
        except Exception as error:
            log.exception("could not handle a rank's report")
            self._stall = f"could not handle a rank's report: {error!r}"
            self._alarm()
