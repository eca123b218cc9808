"""The deployment behind the HTTP port: it sends each request to a replica, and to another if that one is lost."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from contextvars import Context
from typing import Any

import ray
import zmq
import zmq.asyncio
from msgspec import DecodeError, msgpack
from msgspec.structs import replace
from ray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError
from ray.serve.handle import DeploymentHandle

from braid.api.app import create_app
from braid.api.backend import STOPPED, Unavailable
from braid.config import Config
from braid.deployments import metrics
from braid.deployments.fleet import STALE_S, Fleet
from braid.deployments.mailbox import Mailbox
from braid.deployments.wire import STATUS_S, SUBSCRIBE_S, Delivery, Farewell, Lost, Push, Status
from braid.placement import bundles, cluster
from braid.protocol import EngineInfo, Output, Profile, Request, ResetPrefixCache
from braid.recording import Recorder
from braid.workers.link import bind, lossless
from braid.workers.logs import log_to_stderr

log = logging.getLogger(__name__)

CHUNK_S = 0.0004  # Each stream is woken at most once in this time x the streams: about twice what a chunk costs.
UNPACED_STREAMS = 8
TRIAL_TOKENS = 16
MAX_LOSSES = 4
LATE_OUTPUT_S = 10.0  # A call may return before its last output arrives, but not by this much.
COMPLAIN_S = 30.0


class Ingress:
    """Implements `api.backend.Backend`."""

    async def __init__(self, config: Config, replicas: DeploymentHandle[Any], recording_key: bytes) -> None:  # type: ignore[misc]
        log_to_stderr("ingress")
        self._config, self._replicas = config, replicas
        self._recorder = Recorder(config.recording_dir, recording_key) if config.recording_dir else None
        self._socket = lossless(zmq.asyncio.Context.instance().socket(zmq.PULL))
        self._address = bind(self._socket, ray.util.get_node_ip_address())
        self._fleet, self._heard = Fleet(), asyncio.Event()
        self._info: EngineInfo | None = None
        self._streams = 0
        self._mailboxes: dict[str, Mailbox] = {}
        self._held: set[Mailbox] = set()
        self._trial = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()
        self._tasks = [asyncio.create_task(job) for job in (self._listen(), self._subscribe(), self._watch())]

    def __serve_build_asgi_app__(self) -> Any:
        return create_app(self._config, self)

    def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        outputs = self._generate(request)
        return self._recorder.watch(request, outputs) if self._recorder else outputs

    async def _generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """A request caught in a second loss may be the cause, so it goes on trial: such requests restart one at a
        time, and one that is lost again before it is well under way fails."""
        if self._fleet.overloaded(self._streams, self._config.max_queued_requests):
            raise Unavailable(f"The queue is full (max_queued_requests is {self._config.max_queued_requests}).")
        seed = request.sampling.seed
        sampling = replace(request.sampling, seed=secrets.randbits(63) if seed is None else seed)
        attempt = replace(request, sampling=sampling, generated=list(request.generated))
        cached_tokens, losses = None, 0
        self._streams += 1
        try:
            while True:
                async with AsyncExitStack() as stack:
                    trial = await stack.enter_async_context(AsyncExitStack())
                    if losses >= 2:
                        await self._await_replica()  # Together, or each would wait out the limit in its turn.
                        await trial.enter_async_context(self._trial)
                    await self._await_replica()
                    mailbox = stack.enter_context(self._dispatch(attempt))
                    if losses >= 2:
                        await mailbox.fill(TRIAL_TOKENS)
                        await trial.aclose()
                    guilty = losses >= 2 and mailbox.lost is not None
                    while output := await mailbox.take():
                        if cached_tokens is None:
                            cached_tokens, attempt = output.cached_tokens, replace(attempt, prompt_logprobs=None)
                        output.id, output.cached_tokens, output.replica = request.id, cached_tokens, mailbox.replica
                        attempt.generated.extend(output.tokens)
                        last = output.finish is not None
                        yield output
                        if last:
                            return
                assert mailbox.lost is not None
                if not mailbox.lost.started:
                    await asyncio.sleep(STATUS_S)
                    continue
                losses += 1
                log.warning("request %r lost its replica (loss %d): %s", request.id, losses, mailbox.lost.reason)
                if guilty or losses == MAX_LOSSES or not self._config.resume_timeout_s:
                    raise Unavailable(f"The engine that ran this request was lost: {mailbox.lost.reason}.")
        finally:
            self._streams -= 1

    async def info(self) -> EngineInfo:
        if self._info is None:
            await self._await_replica()
        assert self._info is not None
        return self._info

    async def healthy(self) -> bool:
        """A fleet that may scale to zero can serve without a replica, once it has had one."""
        return bool(self._fleet.live) or (self._config.autoscaling.min_replicas == 0 and self._info is not None)

    async def metrics(self) -> bytes:
        return metrics.render(self._config.model_names[0], [member.status for member in self._fleet.live.values()])

    async def control(self, command: ResetPrefixCache | Profile) -> None:
        with suppress(DeploymentUnavailableError):  # No replica, so nothing to tell.
            await self._replicas.broadcast("control", command).results_async()

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    async def _await_replica(self) -> None:
        if self._fleet.live:
            return
        config = self._config
        limit = config.resume_timeout_s if config.autoscaling.min_replicas else config.startup_timeout_s
        wake = self._call("report_to", self._address)  # A call queued in Serve is what starts a first replica.
        try:
            async with asyncio.timeout(limit):
                while not self._fleet.live:
                    self._heard.clear()
                    await self._heard.wait()
        except TimeoutError:
            raise Unavailable(f"No replica is ready, and none became ready in {limit:g} s.") from None
        finally:
            wake.cancel()

    @contextmanager
    def _dispatch(self, request: Request) -> Iterator[Mailbox]:
        """The Serve call stays open while the request runs, so that draining counts it and cancelling aborts it."""
        key = secrets.token_hex(12)  # Clients choose request ids, and may repeat them.
        try:
            payload = msgpack.encode(replace(request, id=key))
        except (OverflowError, UnicodeError) as error:
            refused = Mailbox("")
            refused.put(0, Output(key, finish="error", error=f"The request holds a value out of range: {error}"))
            yield refused
            return
        prefer = self._fleet.rank(request)
        mailbox = self._mailboxes[key] = Mailbox(prefer[0])
        call = self._call("generate", payload, self._address, prefer=prefer)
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

    async def _end_call(self, call: Any, key: str, stopped_on: str | None) -> None:
        """A cancellation carries no reason, so a replica is told first if it was a stop string that ended it."""
        if stopped_on:
            with suppress(Exception):
                await asyncio.wait_for(self._call("stop", key, prefer=[stopped_on]), SUBSCRIBE_S)
        call.cancel()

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
            self._fleet.members.pop(mailbox.replica, None)  # If it lives after all, its next status brings it back.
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
                case Status():
                    self._fleet.hear(push)
                    self._info = push.info
                    self._heard.set()
                case Farewell():
                    self._fleet.members.pop(push.replica, None)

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

    def _release(self) -> None:
        while self._held:
            self._held.pop().wake()

    async def _subscribe(self) -> None:
        """Ask every replica that Serve routes to for its statuses, over and over, since replicas come and go."""
        while True:
            with suppress(Exception):  # There may be no replica, or one that is dying.
                calls = self._replicas.broadcast("report_to", self._address)
                await calls.results_async(timeout_s=SUBSCRIBE_S, return_exceptions=True)
            await asyncio.sleep(SUBSCRIBE_S if self._fleet.live else STATUS_S)

    async def _watch(self) -> None:
        alone_s = 0.0
        while True:
            await asyncio.sleep(STATUS_S)
            for name in self._fleet.tick(self._config.step_timeout_s):
                for mailbox in self._mailboxes.values():
                    if mailbox.replica == name:
                        mailbox.lose(Lost(f"replica {name} went silent"))
            wanted = self._streams or self._config.autoscaling.min_replicas
            alone_s = alone_s + STATUS_S if wanted and not self._fleet.live else 0.0
            if alone_s > STALE_S:  # A call that missed the last replica would wait in Serve's queue without limit.
                for mailbox in self._mailboxes.values():
                    if mailbox.replica not in self._fleet.members:
                        mailbox.lose(Lost("no replica took it", started=False))
            if alone_s >= COMPLAIN_S:
                alone_s = 0.0
                with suppress(Exception):  # Only a log line, and Ray's head may be what is down.
                    log.warning("no replica is ready yet: %s", await asyncio.to_thread(self._describe_need))

    def _describe_need(self) -> str:
        return bundles.describe_need(self._config, cluster.nodes(), ray.available_resources())
