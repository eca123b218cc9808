"""The step loop. Rank 0 schedules, and stays one step ahead of its device; the other ranks do as it says."""

import secrets
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Protocol, assert_never

from msgspec import Struct
from msgspec.structs import replace

from braid.engine.grammar import Constraint
from braid.engine.host_cache import KVTransfer
from braid.engine.plan import StepPlan
from braid.engine.policy import Policy
from braid.engine.scheduler import Scheduler
from braid.engine.validation import check_request
from braid.protocol import Abort, Command, Output, Profile, Request, ResetPrefixCache, Update, decoder_of, encode
from braid.workers.model_runner import ModelRunner

COMPILE_WAIT_S = 0.002  # With nothing to run, a grammar is awaited this long before commands are looked for again.
POLL_S = 0.0005  # How often the device is asked whether a step or a load has ended.


class Transport(Protocol):
    """How the loop reaches the replica and the other ranks. `ZmqTransport` is the real one."""

    def receive(self, wait: bool) -> list[Command] | None:
        """New commands, or None to shut down. With `wait`, it blocks for a moment if there are none."""

    def send(self, update: Update) -> None: ...

    def broadcast(self, order: bytes) -> None: ...

    def next_order(self) -> bytes | None: ...


class RankCommand(Struct, array_like=True):
    """What every rank does next, in this order."""

    completed: list[int] = []  # The ids of loads.
    transfers: list[KVTransfer] = []
    launch: StepPlan | None = None
    collect: bool = False
    masks: dict[int, bytes] | None = None
    trace: bool | None = None


@dataclass
class LaunchedStep:
    plan: StepPlan
    started: float  # When the device began it, which is no sooner than it ended the step before.
    launching_s: float  # The host's time. Without graphs, that is where the step runs.


class Leader:
    def __init__(self, runner: ModelRunner, transport: Transport) -> None:
        self.runner, self.transport = runner, transport
        policy = Policy(step_s=runner.config.target_step_ms / 1000)
        self.scheduler = Scheduler(runner.info, runner.config.enable_prefix_caching, policy)
        self._compiling: dict[str, tuple[Request, Future[Constraint]]] = {}
        self._constraints: dict[str, Constraint] = {}
        self._outputs: list[Output] = []
        self._inflight: LaunchedStep | None = None
        self._reported = self.scheduler.stats()

    @property
    def idle(self) -> bool:
        """Whether only a command can bring more work."""
        return self.scheduler.idle and not self._compiling

    def tick(self, commands: list[Command]) -> None:
        """Launch a step, then collect the one before it."""
        for command in commands:
            self._handle(command)
        self._collect_grammars()
        offloader, cache = self.runner.offloader, self.scheduler.cache
        previous = self._inflight
        completed = offloader.finished()
        cache.complete(completed)
        plan = self.scheduler.plan(time.monotonic())
        transfers = cache.take_transfers()

        self._broadcast(RankCommand(completed, transfers, plan, collect=previous is not None))
        offloader.complete(completed)
        offloader.start(transfers)
        self._inflight = self._launch(plan) if plan else None
        if previous:
            self._collect(previous)
        if self._inflight and self._inflight.plan.constrained:
            self._sample_with_masks(self._inflight)
        stats = self.scheduler.stats()
        if commands or self._outputs or stats != self._reported:
            self.transport.send(Update(self._outputs, stats))
            self._outputs = []
            self._reported = stats

    def wait_to_plan(self) -> None:
        """Wait until the next step should be planned. Requests and loads that arrive meanwhile can still join it."""
        if launched := self._inflight:
            plan_at = launched.started + self.scheduler.planning_delay(launched.plan)
            while time.monotonic() < plan_at and self.runner.busy:
                time.sleep(POLL_S)
        elif self.runner.offloader.loading and not self.runner.offloader.finished():
            time.sleep(POLL_S)

    def _handle(self, command: Command) -> None:
        match command:
            case Request():
                self._submit(command)
            case Abort():
                self._drop(command.id)
            case Profile():
                self._broadcast(RankCommand(trace=command.on))
                self.runner.trace.switch(command.on)
            case ResetPrefixCache():
                self.scheduler.reset_prefix_cache(time.monotonic())
            case _:
                assert_never(command)

    def _submit(self, request: Request) -> None:
        try:
            if request.id in self.scheduler or request.id in self._compiling:
                raise ValueError(f"the id '{request.id}' was used twice")
            check_request(request, self.runner.info.vocab_size, self.runner.info.max_model_len)
        except ValueError as error:
            return self._fail(request.id, error)
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(63)))
        if request.sampling.grammar:
            self._compiling[request.id] = request, self.runner.grammars.compile(request)
        else:
            self.scheduler.submit(request, time.monotonic())

    def _collect_grammars(self) -> None:
        if self._compiling and self.scheduler.idle:
            wait([future for _, future in self._compiling.values()], COMPILE_WAIT_S, FIRST_COMPLETED)
        for request, future in list(self._compiling.values()):
            if not future.done():
                continue
            del self._compiling[request.id]
            if error := future.exception():
                self._fail(request.id, error)
            else:
                self._constraints[request.id] = future.result()
                self.scheduler.submit(request, time.monotonic())

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        began = time.monotonic()
        self.runner.launch(plan)
        return LaunchedStep(plan, began, launching_s=time.monotonic() - began)

    def _sample_with_masks(self, launched: LaunchedStep) -> None:
        """The device runs the model while the masks are built."""
        masks = self._masks(launched.plan)
        self._broadcast(RankCommand(masks=masks))
        began = time.monotonic()
        self.runner.sample_with_masks(masks)
        launched.launching_s += time.monotonic() - began

    def _collect(self, launched: LaunchedStep) -> None:
        if not self.runner.graphs:  # The host did its work while launching it, and has since done the next step's.
            launched.started = time.monotonic() - launched.launching_s
        results = self.runner.collect()
        ended = time.monotonic()
        if self._inflight:
            self._inflight.started = ended
        for output in self.scheduler.commit(results, seconds=ended - launched.started):
            self._outputs.append(output)
            if output.finish:
                self._constraints.pop(output.id, None)
            elif constraint := self._constraints.get(output.id):
                try:
                    constraint.advance(output.tokens)
                except ValueError as error:
                    self._outputs.pop()
                    self._fail(output.id, error)

    def _masks(self, plan: StepPlan) -> dict[int, bytes]:
        """A decoding request's mask has a row for each draft too. A prompt's last chunk samples one row."""
        masks = {}
        decoding = set(plan.decoding)
        in_step = set(plan.slots)
        for request_id, constraint in list(self._constraints.items()):
            run = self.scheduler.running.get(request_id)
            if run and run.decoding and run.slot in in_step:
                drafts = run.sequence.drafts[: plan.drafts] if run.slot in decoding else []
                try:
                    masks[run.slot] = constraint.masks(drafts)
                except ValueError as error:
                    self._fail(request_id, error)
        return masks

    def _fail(self, request_id: str, error: BaseException) -> None:
        self._drop(request_id)
        self._outputs.append(Output(request_id, finish="error", error=str(error)))

    def _drop(self, request_id: str) -> None:
        self._compiling.pop(request_id, None)
        self._constraints.pop(request_id, None)
        self.scheduler.abort(request_id)

    def _broadcast(self, order: RankCommand) -> None:
        if self.runner.config.rank_processes > 1 and order != RankCommand():
            self.transport.broadcast(encode(order))


def lead(runner: ModelRunner, transport: Transport) -> None:
    leader = Leader(runner, transport)
    while (commands := transport.receive(wait=leader.idle)) is not None:
        leader.tick(commands)
        leader.wait_to_plan()


def follow(runner: ModelRunner, transport: Transport) -> None:
    decoder = decoder_of(RankCommand)
    while (message := transport.next_order()) is not None:
        order: RankCommand = decoder.decode(message)
        runner.offloader.complete(order.completed)
        runner.offloader.start(order.transfers)
        if order.launch:
            runner.launch(order.launch)
        if order.collect:
            runner.collect()
        if order.masks is not None:
            runner.sample_with_masks(order.masks)
        if order.trace is not None:
            runner.trace.switch(order.trace)
