"""One ingress's lines to the replicas: Serve calls carry requests out, and a ZeroMQ socket brings outputs back."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

import ray
import zmq
import zmq.asyncio
from msgspec import DecodeError, msgpack
from msgspec.structs import replace
from ray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError
from ray.serve.handle import DeploymentHandle

from braid.api.backend import STOPPED, Unavailable
from braid.config import Config
from braid.deployments.fleet import STALE_S, Fleet
from braid.deployments.mailbox import Mailbox
from braid.deployments.wire import STATUS_S, SUBSCRIBE_S, VERSION, Delivery, Farewell, Lost, Push, Status
from braid.placement import bundles, cluster
from braid.protocol import EngineInfo, Finish, Output, Profile, Request, ResetPrefixCache, encode
from braid.workers.channel import listen, lossless

log = logging.getLogger(__name__)

CHUNK_S = 0.00025  # Each stream is woken at most once in this time x the streams: about twice what a chunk costs.
UNPACED_STREAMS = 8
ORPHAN_OUTPUTS = 16  # A request that nobody awaits is told to end at its first output, and again after so many.
LATE_OUTPUT_S = 10.0  # A call may return before its last output arrives, but not by this much.
COMPLAIN_S = 30.0


class ReplicaClient:
    def __init__(self, config: Config, replicas: DeploymentHandle[Any]) -> None:
        self._config, self._replicas = config, replicas
        self._socket = lossless(zmq.asyncio.Context.instance().socket(zmq.PULL))
        self._endpoint = listen(self._socket, cluster.own_node(), ray.util.get_node_ip_address())
        self.fleet, self._heard = Fleet(), asyncio.Event()
        self.info: EngineInfo | None = None  # From the last status. It outlasts its replica.
        self._closed = False
        self._waiters = 0
        self._mailboxes: dict[str, Mailbox] = {}
        self._held: set[Mailbox] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self._tasks = [asyncio.create_task(job) for job in (self._listen(), self._subscribe(), self._watch())]
        if not config.autoscaling.min_replicas:
            self._start(self._meet_a_replica())

    def check(self) -> None:
        """Raises whatever has ended a background task."""
        for task in self._tasks:
            if task.done():
                task.result()

    def close(self) -> None:
        """Every request is woken, tries for another replica, and is refused."""
        self._closed = True
        self._heard.set()
        for mailbox in self._mailboxes.values():
            mailbox.lose(Lost("the server is shutting down", started=False))

    async def control(self, command: ResetPrefixCache | Profile) -> None:
        with suppress(DeploymentUnavailableError):  # No replica, so nothing to tell.
            await self._replicas.broadcast("control", command).results_async()

    async def await_replica(self) -> None:
        if self.fleet.live:
            return
        config = self._config
        limit = config.resume_timeout_s if config.autoscaling.min_replicas else config.startup_timeout_s
        wake = self._call("report_to", self._endpoint)  # A call queued in Serve is what starts a first replica.
        self._waiters += 1
        try:
            async with asyncio.timeout(limit):
                while not self.fleet.live:
                    self._refuse_if_closed()
                    self._heard.clear()
                    await self._heard.wait()
        except TimeoutError:
            raise Unavailable(f"No replica is ready, and none became ready in {limit:g} s.") from None
        finally:
            self._waiters -= 1
            wake.cancel()

    @contextmanager
    def dispatch(self, request: Request, suspect: bool) -> Iterator[Mailbox]:
        """The Serve call stays open while the request runs, so that draining counts it and cancelling aborts it."""
        self._refuse_if_closed()
        key = secrets.token_hex(12)  # Clients choose request ids, and may repeat them.
        try:
            payload = encode(replace(request, id=key))
        except (OverflowError, UnicodeError) as error:
            refused = Mailbox("")
            refused.put(0, Output(key, finish="error", error=f"The request holds a value out of range: {error}"))
            yield refused
            return
        prefer = self.fleet.rank(request)
        mailbox = self._mailboxes[key] = Mailbox(prefer[0])
        call = self._call("generate", payload, self._endpoint, prefer=prefer, suspect=suspect)
        self._start(self._await_call(call, mailbox))
        stopped = False
        try:
            yield mailbox
        except asyncio.CancelledError as error:
            stopped = error.args == (STOPPED,)
            raise
        finally:
            del self._mailboxes[key]
            if not mailbox.finished:
                self._start(self._end_call(call, key, mailbox.replica if stopped else None))

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise Unavailable("The server is shutting down.")

    async def _meet_a_replica(self) -> None:
        """An ingress that has never seen one is not healthy, so no request may ever come to wake an empty fleet."""
        while self.info is None and not self._closed:
            with suppress(Unavailable):
                await self.await_replica()

    async def _end_call(self, call: Any, key: str, stopped_on: str | None) -> None:
        """A cancellation carries no reason, so a replica is told first if it was a stop string that ended it."""
        if stopped_on:
            await self._stop(key, stopped_on, "stop")
        call.cancel()

    async def _stop(self, key: str, replica: str, reason: Finish) -> None:
        with suppress(Exception):
            await asyncio.wait_for(self._call("stop", key, reason, prefer=[replica]), SUBSCRIBE_S)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Outside the HTTP request's context, or all its calls would share one id, on which Serve's router spins."""
        return Context().run(getattr(self._replicas, method).remote, *args, **kwargs)

    def _start(self, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job)
        self._chores.add(task)  # The loop keeps only a weak reference.
        task.add_done_callback(self._chores.discard)

    async def _await_call(self, call: Any, mailbox: Mailbox) -> None:
        try:
            lost = await call
        except (RequestCancelledError, asyncio.CancelledError):
            lost = Lost("its call was cancelled")
        except Exception as error:
            self.fleet.members.pop(mailbox.replica, None)  # If it lives after all, its next status brings it back.
            lost = Lost(f"the process or node of replica {mailbox.replica} is gone ({type(error).__name__})")
        if lost is None and not mailbox.finished:
            await asyncio.sleep(LATE_OUTPUT_S)
        mailbox.lose(lost or Lost("its last output did not arrive"))

    async def _listen(self) -> None:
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
                case Status() if push.version >= VERSION:
                    self.fleet.hear(push)
                    self.info = push.info
                    self._heard.set()
                case Farewell():
                    self.fleet.members.pop(push.replica, None)

    def _deliver(self, delivery: Delivery) -> None:
        """A first or last output leaves at once. Under load the others gather, so that chunks do not eat the core."""
        paced = len(self._mailboxes) > UNPACED_STREAMS
        for number, output in delivery.outputs:
            if mailbox := self._mailboxes.get(output.id):
                mailbox.replica = delivery.replica
                mailbox.put(number, output)
                if not paced or number == 0 or output.finish:
                    mailbox.wake()
                    continue
                if not self._held:
                    asyncio.get_running_loop().call_later(CHUNK_S * len(self._mailboxes), self._release)
                self._held.add(mailbox)
            elif not output.finish and number % ORPHAN_OUTPUTS == 0:
                # Serve can drop a cancellation that comes just as the replica accepts the call.
                self._start(self._stop(output.id, delivery.replica, "abort"))

    def _release(self) -> None:
        while self._held:
            self._held.pop().wake()

    async def _subscribe(self) -> None:
        """Ask every replica that Serve routes to for its statuses, over and over, since replicas come and go."""
        while True:
            with suppress(Exception):  # There may be no replica, or one that is dying.
                calls = self._replicas.broadcast("report_to", self._endpoint)
                await calls.results_async(timeout_s=SUBSCRIBE_S, return_exceptions=True)
            await asyncio.sleep(SUBSCRIBE_S if self.fleet.live else STATUS_S)

    async def _watch(self) -> None:
        alone_s = 0.0
        while True:
            await asyncio.sleep(STATUS_S)
            for name in self.fleet.tick(self._config.step_timeout_s):
                for mailbox in self._mailboxes.values():
                    if mailbox.replica == name:
                        mailbox.lose(Lost(f"replica {name} went silent"))
            wanted = self._waiters or self._mailboxes or self._config.autoscaling.min_replicas
            alone_s = alone_s + STATUS_S if wanted and not self.fleet.live else 0.0
            if alone_s > STALE_S:  # A call that missed the last replica would wait in Serve's queue without limit.
                for mailbox in self._mailboxes.values():
                    if mailbox.replica not in self.fleet.members:
                        mailbox.lose(Lost("no replica took it", started=False))
            if alone_s >= COMPLAIN_S:
                alone_s = 0.0
                with suppress(Exception):  # Only a log line, and Ray's head may be what is down.
                    log.warning("no replica is ready yet: %s", await asyncio.to_thread(self._describe_need))

    def _describe_need(self) -> str:
        return bundles.describe_need(self._config, cluster.nodes(), ray.available_resources())
