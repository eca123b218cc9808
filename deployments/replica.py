"""The deployment that owns one engine: it starts the ranks, relays their outputs, and exits if any rank is lost."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import zmq
from msgspec import ValidationError, msgpack
from msgspec.structs import replace
from ray import serve

from braid.config import Config
from braid.deployments.liveness import end_if_frozen
from braid.deployments.metrics import Meter, RayExporter, Timeline
from braid.deployments.prefixes import PrefixIndex, prompt_hashes, session_hashes
from braid.deployments.quarantine import STARTING_TOKENS, Quarantine
from braid.deployments.scaling import demand
from braid.deployments.wire import STATUS_S, Delivery, Lost, Push, Status, Unsubscribed, model_version_of
from braid.logs import log_to_stderr
from braid.placement import cluster
from braid.protocol import Abort, Finish, Output, Profile, Request, ResetPrefixCache, Stats, Update, decoder_of
from braid.workers.actor import spawn
from braid.workers.channel import ChannelAddress, connect
from braid.workers.supervisor import Supervisor

log = logging.getLogger(__name__)

LEASE_S = 10.0  # An ingress with no request here gets statuses for this long after it last asked.
BACKLOG = 1 << 16  # Messages held for an ingress that does not read. Beyond it they drop, and its requests resume.
EXIT_S = 0.3  # For the last messages to leave.
_REQUESTS = decoder_of(Request)


@dataclass
class _Subscriber:
    socket: "zmq.Socket[bytes]"
    prefix_hashes: list[int]
    asked_at: float = 0.0

    def push(self, message: Push) -> None:
        with suppress(zmq.Again):
            self.socket.send(msgpack.encode(message), zmq.NOBLOCK)


@dataclass
class _OpenRequest:
    ingress: ChannelAddress
    timeline: Timeline
    done: asyncio.Future[Lost | None]
    outputs: int = 0

    def resolve(self, lost: Lost | None) -> None:
        if not self.done.done():  # Its call may just have been cancelled.
            self.done.set_result(lost)


class Replica:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._model_version = model_version_of(context.app_name, config)
        end_if_frozen(f"replica {self._name}")
        log_to_stderr(f"replica {self._name}", config.log_level)
        self._config = config
        self._stats = Stats()
        self._meter = Meter()
        self._requests: dict[str, _OpenRequest] = {}
        self._quarantine = Quarantine()
        self._subscribers: dict[ChannelAddress, _Subscriber] = {}
        self._lost: Lost | None = None
        self._busy = False  # Whether it has had a request since Serve last asked for its demand.
        self._tasks: list[asyncio.Task[None]] = []
        self._engine = Supervisor(config, self._relay)
        try:
            self._info = await self._engine.start(*await spawn(config, self._name, self._model_version))
        except Exception as error:
            log.error("cannot start: %s", error)
            raise
        self._prefixes = PrefixIndex(self._info)
        self._tasks = [asyncio.create_task(loop) for loop in (self._exit_with_engine(), self._report())]

    async def generate(
        self, payload: bytes, ingress: ChannelAddress, model_version: str, prefer: list[str], suspect: bool = False
    ) -> Lost | None:
        """Run an encoded `Request` to its end, pushing its outputs to that ingress. `prefer` is for the router."""
        if model_version != self._model_version:
            return Lost("the replica holds other weights", started=False)
        try:
            request: Request = _REQUESTS.decode(payload)
        except ValidationError as error:
            refusal = Output(msgpack.decode(payload)["id"], finish="error", error=str(error))
            self._subscriber(ingress).push(Delivery(self._name, [(0, refusal)]))
            return None
        opened = _OpenRequest(ingress, Timeline(len(request.prompt)), asyncio.get_running_loop().create_future())
        try:
            await self._quarantine.enter(request, suspect)
            opened.timeline.queued_s = time.monotonic() - opened.timeline.arrived
            if self._lost:
                return replace(self._lost, started=False)
            self._engine.send(request)
            self._subscriber(ingress)
            self._requests[request.id] = opened
            self._busy = True
            self._remember(request)
            return await opened.done
        finally:
            self._quarantine.leave(request.id)
            self._end(request.id, "abort")

    async def stop(self, request_id: str, reason: Finish, prefer: list[str]) -> None:
        """For what only the ingress can see: the text has reached a stop string, or a cancellation was lost."""
        self._end(request_id, reason)

    async def report_to(self, ingress: ChannelAddress, model_version: str) -> bool:
        """Returns whether that ingress may use this replica."""
        if model_version == self._model_version:
            self._subscriber(ingress)
        return model_version == self._model_version

    async def control(self, command: ResetPrefixCache | Profile) -> None:
        self._engine.send(command)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        least = self._busy / self._info.max_num_seqs  # Short requests come and go between two samples.
        self._busy = bool(self._requests)
        stats = self._quarantine.with_held_requests(self._stats)
        return {"demand": max(demand(stats, self._info, self._config.autoscaling), least)}

    async def reconfigure(self, user_config: object) -> None:
        """Without this, Serve would stop every replica of a config that has a `user_config`."""
        log.error("user_config is ignored: settings go under args")

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        for subscriber in self._subscribers.values():
            subscriber.push(Unsubscribed(self._name))
        await self._engine.close()

    def _end(self, request_id: str, reason: Finish) -> None:
        if opened := self._requests.pop(request_id, None):
            self._engine.send(Abort(request_id))
            self._meter.finish(opened.timeline, reason)
            opened.resolve(None)

    def _subscriber(self, ingress: ChannelAddress) -> _Subscriber:
        if ingress not in self._subscribers:
            socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
            socket.sndhwm, socket.linger = BACKLOG, 0
            connect(socket, ingress, cluster.own_node())
            self._subscribers[ingress] = _Subscriber(socket, list(self._prefixes.prefix_hashes))
        self._subscribers[ingress].asked_at = time.monotonic()
        return self._subscribers[ingress]

    def _remember(self, request: Request) -> None:
        prefix_hashes = session_hashes(request)
        if self._config.enable_prefix_caching:
            prefix_hashes += prompt_hashes(request, self._info.block_tokens)
        prefix_hashes.reverse()
        self._prefixes.add(prefix_hashes)
        for subscriber in self._subscribers.values():
            subscriber.prefix_hashes += prefix_hashes

    def _relay(self, update: Update) -> None:
        batches: dict[ChannelAddress, list[tuple[int, Output]]] = defaultdict(list)
        for output in update.outputs:
            if opened := self._requests.get(output.id):
                batches[opened.ingress].append((opened.outputs, output))
                opened.outputs += 1
                self._meter.output(opened.timeline, output)
                if opened.timeline.tokens >= STARTING_TOKENS:
                    self._quarantine.leave(output.id)
                if output.finish:
                    self._requests.pop(output.id).resolve(None)
        for ingress, outputs in batches.items():
            self._subscribers[ingress].push(Delivery(self._name, outputs))
        self._meter.step(self._stats, update.stats)
        self._stats = update.stats

    async def _report(self) -> None:
        exporter = RayExporter(self._config.model_names[0])
        while not self._lost:
            status = Status(
                replica=self._name,
                info=self._info,
                stats=self._quarantine.with_held_requests(self._stats),
                finished=self._meter.finished,
                histograms=self._meter.histograms,
                gpus=self._engine.watchdog.gpus,
            )
            in_use = {opened.ingress for opened in self._requests.values()}
            for ingress, subscriber in list(self._subscribers.items()):
                subscriber.push(replace(status, prefix_hashes=subscriber.prefix_hashes))
                subscriber.prefix_hashes = []
                if ingress in in_use:
                    subscriber.asked_at = time.monotonic()
                elif time.monotonic() - subscriber.asked_at > LEASE_S:
                    subscriber.push(Unsubscribed(self._name))
                    self._subscribers.pop(ingress).socket.close(linger=1000)
            exporter.export(status)
            await asyncio.sleep(STATUS_S)

    async def _exit_with_engine(self) -> None:
        """Exiting is the quickest way out of Serve's routing, and Ray then frees the placement group."""
        try:
            await self._engine.wait()
        except Exception as error:
            log.error("%s; ending the replica, with %d requests open", error, len(self._requests))
            self._lost = Lost(str(error))
        for subscriber in self._subscribers.values():
            subscriber.push(Unsubscribed(self._name))
        culprit = self._quarantine.culprit(self._stats)
        for request_id, opened in self._requests.items():
            opened.resolve(self._lost and replace(self._lost, isolated=request_id == culprit))
        await asyncio.sleep(EXIT_S)
        os._exit(1)
