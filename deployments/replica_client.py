"""How an ingress reaches the replicas: Serve calls carry requests out, and a ZeroMQ socket brings outputs back."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

import ray
import zmq
import zmq.asyncio
from msgspec import DecodeError, msgpack
from msgspec.structs import replace
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError
from ray.serve.handle import DeploymentHandle

from braid.api.backend import STOPPED, Unavailable
from braid.config import Config
from braid.deployments.fleet import STALE_S, Fleet
from braid.deployments.liveness import FROZEN_S
from braid.deployments.output_collector import OutputCollector
from braid.deployments.replacement import Replacements
from braid.deployments.wire import STATUS_S, SUBSCRIBE_S, Delivery, Lost, Push, Status, Unsubscribed
from braid.placement import bundles, cluster
from braid.protocol import EngineInfo, Finish, Output, Profile, Request, ResetPrefixCache, encode
from braid.workers.actor import replicas_with_ranks
from braid.workers.channel import listen, lossless

log = logging.getLogger(__name__)

CHUNK_S = 0.00025  # Each stream is woken at most once in this time x the streams: about twice what a chunk costs.
UNPACED_STREAMS = 8
ORPHAN_OUTPUTS = 16  # A request that nobody awaits is told to end at its first output, and again after so many.
LATE_OUTPUT_S = 10.0  # A call may return before its last output arrives, but not by this much.
COMPLAIN_S = 30.0
NO_REPLACEMENT_S = 120.0  # How long a request waits while no replica is starting.
GRPC_BYTES = 3 << 20  # Safely under Serve's default limit of 4 MiB, which a prompt of a million tokens exceeds.


def _call(method: Any, *args: Any, **kwargs: Any) -> Any:
    """Outside the HTTP request's context, or all its calls would share one id, on which Serve's router spins."""
    return Context().run(method.remote, *args, **kwargs)


class ReplicaClient:
    def __init__(self, config: Config, replicas: DeploymentHandle[Any], model_version: str) -> None:
        self._config, self._replicas, self._model_version = config, replicas, model_version
        self._socket = lossless(zmq.asyncio.Context.instance().socket(zmq.PULL))
        self._address = listen(self._socket, cluster.own_node(), ray.util.get_node_ip_address())
        self.fleet = Fleet()
        self._fleet_changed = asyncio.Event()
        self.info: EngineInfo | None = None  # From the last status. It outlasts its replica.
        self._closed = False
        self._superseded = False  # Whether every replica that Serve routes to holds other weights.
        self._waiters = 0
        self._progress_at = -math.inf  # When a replica was last seen to be on its way.
        self._collectors: dict[str, OutputCollector] = {}
        self._held: set[OutputCollector] = set()  # Those with outputs whose readers are not woken yet.
        self._short_tasks: set[asyncio.Task[None]] = set()
        loops = self._receive(), self._subscribe(), self._watch_for_silence(), self._watch_replacements()
        self._tasks = [asyncio.create_task(loop) for loop in loops]
        if not config.autoscaling.min_replicas:
            self._start(self._wake_first_replica())

    def check(self) -> None:
        """Raises whatever has ended a background task."""
        for task in self._tasks:
            if task.done():
                task.result()

    def close(self) -> None:
        """Every request is woken, tries for another replica, and is refused."""
        self._closed = True
        self._fleet_changed.set()
        for collector in self._collectors.values():
            collector.mark_lost(Lost("the server is shutting down", started=False))

    async def control(self, command: ResetPrefixCache | Profile) -> None:
        with suppress(DeploymentUnavailableError):  # No replica, so nothing to tell.
            await self._replicas.broadcast("control", command).results_async()

    async def await_handover(self) -> None:
        """While only replicas of other weights serve, the old ingress must stay. Serve keeps it until this returns."""
        while (usable := await self._ask_for_statuses()) and not any(usable):
            await asyncio.sleep(SUBSCRIBE_S)

    async def await_replica(self) -> None:
        """Raises `Unavailable` once no replica has been on its way for too long, or at `resume_timeout_s`."""
        if self.fleet.live:
            return
        began = time.monotonic()
        # A call that is queued in Serve is what starts a first replica.
        wake = _call(self._replicas.report_to, self._address, self._model_version)
        self._waiters += 1
        try:
            while not self.fleet.live:
                self._refuse_if_retired()
                now = time.monotonic()
                deadline = self._deadline(began)
                if now >= deadline:
                    raise Unavailable(f"No replica is ready, and none became ready in {now - began:.0f} s.")
                self._fleet_changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(deadline - now):
                        await self._fleet_changed.wait()
        finally:
            self._waiters -= 1
            wake.cancel()

    def _deadline(self, began: float) -> float:
        config = self._config
        since = max(began, self._progress_at)
        if not config.autoscaling.min_replicas:  # A node may have to be found first.
            return since + config.startup_timeout_s
        if config.resume_timeout_s is None:
            return since + NO_REPLACEMENT_S
        return began + config.resume_timeout_s

    @contextmanager
    def dispatch(self, request: Request, suspect: bool) -> Iterator[OutputCollector]:
        """The Serve call stays open while the request runs, so that draining counts it and cancelling aborts it."""
        self._refuse_if_retired()
        engine_id = secrets.token_hex(12)  # Clients choose request ids, and may repeat them.
        try:
            payload = encode(replace(request, id=engine_id))
        except (OverflowError, UnicodeError) as error:
            refused = OutputCollector("")
            refused.put(0, Output(engine_id, finish="error", error=f"The request holds a value out of range: {error}"))
            yield refused
            return
        prefer = self.fleet.preferred(request)
        collector = self._collectors[engine_id] = OutputCollector(prefer[0])
        # Serve's gRPC transport refuses a large message. Ray's own calls are slower, but take any size.
        replicas = self._replicas.options(_by_reference=True) if len(payload) > GRPC_BYTES else self._replicas
        call = _call(replicas.generate, payload, self._address, self._model_version, prefer=prefer, suspect=suspect)
        self._start(self._await_call(call, collector))
        stopped = False
        try:
            yield collector
        except asyncio.CancelledError as error:
            stopped = error.args == (STOPPED,)
            raise
        finally:
            del self._collectors[engine_id]
            if not collector.finished:
                self._start(self._end_call(call, engine_id, collector.replica if stopped else None))

    def _refuse_if_retired(self) -> None:
        if self._closed:
            raise Unavailable("The server is shutting down.")
        if self._superseded:  # Serve is about to route to the next ingress, so a retry will be served.
            raise Unavailable("The model is being replaced.")

    async def _wake_first_replica(self) -> None:
        """An ingress that has never seen one is not healthy, so no request may ever come to wake an empty fleet."""
        while self.info is None and not self._closed:
            with suppress(Unavailable):
                await self.await_replica()
            await asyncio.sleep(SUBSCRIBE_S)

    async def _end_call(self, call: Any, engine_id: str, stopped_on: str | None) -> None:
        """A cancellation carries no reason, so a replica is told first if it was a stop string that ended it."""
        if stopped_on:
            await self._stop(engine_id, stopped_on, "stop")
        call.cancel()

    async def _stop(self, engine_id: str, replica: str, reason: Finish) -> None:
        with suppress(Exception):
            await asyncio.wait_for(_call(self._replicas.stop, engine_id, reason, prefer=[replica]), SUBSCRIBE_S)

    def _start(self, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job)
        self._short_tasks.add(task)  # The loop keeps only a weak reference.
        task.add_done_callback(self._short_tasks.discard)

    async def _await_call(self, call: Any, collector: OutputCollector) -> None:
        try:
            lost = await call
        except (RequestCancelledError, asyncio.CancelledError):
            lost = Lost("its call was cancelled")
        except RayActorError as error:
            self.fleet.suspend(collector.replica)
            lost = Lost(f"the process or node of replica {collector.replica} is gone ({type(error).__name__})")
        except Exception as error:  # It says nothing against the replica or the request.
            log.error("a call to replica %s failed: %r", collector.replica, error)
            if not collector.has_output:  # Another try would do no better.
                return collector.abort(f"The request could not be handed to a replica ({type(error).__name__}).")
            lost = Lost("its call broke off", started=False)
        if lost is None and not collector.finished:
            await asyncio.sleep(LATE_OUTPUT_S)
        collector.mark_lost(lost or Lost("its last output did not arrive"))

    async def _receive(self) -> None:
        decoder: msgpack.Decoder[Push] = msgpack.Decoder(Push)
        while True:
            try:
                push = decoder.decode(await self._socket.recv())
            except DecodeError as error:  # From a replica of another version, during an update.
                log.warning("dropped a message from a replica: %s", error)
                continue
            match push:
                case Delivery():
                    self._deliver(push)
                case Status():
                    self.fleet.update(push)
                    self.info = push.info
                    self._fleet_changed.set()
                case Unsubscribed():
                    self.fleet.members.pop(push.replica, None)

    def _deliver(self, delivery: Delivery) -> None:
        """A first or last output leaves at once. Under load the others gather, so that chunks do not eat the core."""
        paced = len(self._collectors) > UNPACED_STREAMS
        for number, output in delivery.outputs:
            if collector := self._collectors.get(output.id):
                collector.replica = delivery.replica
                collector.put(number, output)
                if not paced or number == 0 or output.finish:
                    collector.wake()
                    continue
                if not self._held:
                    asyncio.get_running_loop().call_later(CHUNK_S * len(self._collectors), self._wake_held)
                self._held.add(collector)
            elif not output.finish and number % ORPHAN_OUTPUTS == 0:
                # Serve can drop a cancellation that comes just as the replica accepts the call.
                self._start(self._stop(output.id, delivery.replica, "abort"))

    def _wake_held(self) -> None:
        while self._held:
            self._held.pop().wake()

    async def _subscribe(self) -> None:
        """Over and over, since replicas come and go."""
        while True:
            await self._ask_for_statuses()
            await asyncio.sleep(SUBSCRIBE_S if self.fleet.live else STATUS_S)

    async def _ask_for_statuses(self) -> list[bool]:
        """For each replica that Serve routes to, whether this ingress may use it."""
        try:
            calls = self._replicas.broadcast("report_to", self._address, self._model_version)
            answers = await calls.results_async(timeout_s=SUBSCRIBE_S, return_exceptions=True)
        except Exception:  # There may be no replica, or one that is dying.
            answers = []
        self._superseded = bool(answers) and all(answer is False for answer in answers)
        if self._superseded:
            self._fleet_changed.set()
        return [answer is True for answer in answers]

    async def _watch_replacements(self) -> None:
        replacements = Replacements()
        while True:
            await asyncio.sleep(SUBSCRIBE_S)
            if self.fleet.live:
                replacements = Replacements()
            elif self._waiters:
                with suppress(Exception):  # Ray's head may be what is down.
                    if replacements.observe(await asyncio.to_thread(replicas_with_ranks, self._model_version)):
                        self._progress_at = time.monotonic()

    async def _watch_for_silence(self) -> None:
        alone_s = 0.0
        while True:
            await asyncio.sleep(STATUS_S)
            for name in self.fleet.tick(min(self._config.step_timeout_s, FROZEN_S)):
                for collector in self._collectors.values():
                    if collector.replica == name:
                        collector.mark_lost(Lost(f"replica {name} went silent"))
            wanted = self._waiters or self._collectors or self._config.autoscaling.min_replicas
            alone_s = alone_s + STATUS_S if wanted and not self.fleet.live else 0.0
            if alone_s > STALE_S:  # A call that missed the last replica would wait in Serve's queue without limit.
                for collector in self._collectors.values():
                    if collector.replica not in self.fleet.members:
                        collector.mark_lost(Lost("no replica took it", started=False))
            if alone_s >= COMPLAIN_S:
                alone_s = 0.0
                with suppress(Exception):  # Only a log line, and Ray's head may be what is down.
                    starting = await asyncio.to_thread(replicas_with_ranks, self._model_version)
                    if not starting:  # One that loads says so itself.
                        log.warning("no replica is ready yet: %s", await asyncio.to_thread(self._describe_need))

    def _describe_need(self) -> str:
        return bundles.describe_need(self._config, cluster.nodes(), ray.available_resources())
