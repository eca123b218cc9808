"""The step loop. Rank 0 schedules, and stays one step ahead of its device; the other ranks do as it says."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from braid.engine.chunk_size import ChunkSizer
from braid.engine.grammar import Constraint
from braid.engine.offload import Transfer
from braid.engine.plan import StepPlan
from braid.engine.scheduler import Scheduler
from braid.engine.sequence import check
from braid.protocol import Abort, Command, Output, Profile, Request, Update, decoder_of, encode
from braid.workers.model_runner import ModelRunner

COMPILE_WAIT_S = 0.002  # With nothing to run, a grammar is awaited this long before commands are looked for again.
T = TypeVar("T")


class Link(Protocol):
    def receive(self, wait: bool) -> list[Command] | None:
        """New commands, or None to shut down. With `wait`, it blocks for a moment if there are none."""

    def send(self, update: Update) -> None: ...

    def broadcast(self, order: bytes) -> None: ...

    def next_order(self) -> bytes | None: ...


class RankCommand(Struct, array_like=True):
    """What every rank does next, in this order."""

    transfers: list[Transfer] = []
    launch: StepPlan | None = None
    collect: bool = False
    masks: dict[int, bytes] | None = None
    trace: bool | None = None


class Leader:
    def __init__(self, runner: ModelRunner, link: Link) -> None:
        self.runner, self.link = runner, link
        self.scheduler = Scheduler(runner.info, runner.config.enable_prefix_caching)
        self._compiling: dict[str, tuple[Request, Future[Constraint]]] = {}
        self._constraints: dict[str, Constraint] = {}
        self._outputs: list[Output] = []
        self._inflight: StepPlan | None = None
        self._inflight_since = self._launching_s = 0.0
        self._chunk_sizer = ChunkSizer()

    @property
    def idle(self) -> bool:
        """Whether only a command can bring more work."""
        return self.scheduler.idle and not self._compiling

    def tick(self, commands: list[Command]) -> None:
        """Launch a step, then land the one before it."""
        for command in commands:
            self._handle(command)
        self._collect_grammars()
        transfers = self.scheduler.host.transfers()
        plan, inflight = self.scheduler.plan(time.monotonic(), self._chunk_sizer.rows_at), self._inflight
        if not inflight:
            self._inflight_since = time.monotonic()
        self._broadcast(RankCommand(transfers, plan, collect=inflight is not None))
        self.runner.transfer(transfers)
        launching_s = _timed(self.runner.launch, plan) if plan else 0.0
        if inflight:
            self._collect(inflight)
        if plan and plan.constrained:  # The device verifies meanwhile.
            masks = self._masks(plan)
            self._broadcast(RankCommand(masks=masks))
            launching_s += _timed(self.runner.resume, masks)
        self._inflight, self._launching_s = plan, launching_s
        if inflight or commands or transfers or self._outputs:
            self.link.send(Update(self._outputs, self.scheduler.stats()))
            self._outputs = []

    def _handle(self, command: Command) -> None:
        if isinstance(command, Request):
            self._submit(command)
        elif isinstance(command, Abort):
            self._drop(command.id)
        elif isinstance(command, Profile):
            self._broadcast(RankCommand(trace=command.on))
            self.runner.trace.switch(command.on)
        else:
            self.scheduler.forget()

    def _submit(self, request: Request) -> None:
        try:
            if request.id in self.scheduler or request.id in self._compiling:
                raise ValueError(f"the id '{request.id}' was used twice")
            check(request, self.runner.info.vocab_size, self.runner.info.max_model_len)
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

    def _collect(self, plan: StepPlan) -> None:
        if not self.runner.graphs:  # The host did its work while launching it, and has since done the next step's.
            self._inflight_since = time.monotonic() - self._launching_s
        results, now = self.runner.collect(), time.monotonic()
        seconds, self._inflight_since = now - self._inflight_since, now
        for output in self.scheduler.commit(results):
            self._outputs.append(output)
            if output.finish:
                self._constraints.pop(output.id, None)
            elif constraint := self._constraints.get(output.id):
                try:
                    constraint.advance(output.tokens)
                except ValueError as error:
                    self._outputs.pop()
                    self._fail(output.id, error)
        if plan.decoding:
            self.scheduler.tuner.observe(plan.drafts, [len(result.tokens) for result in results], seconds)
        else:
            self._chunk_sizer.observe(plan.chunks, seconds)

    def _masks(self, plan: StepPlan) -> dict[int, bytes]:
        masks, slots = {}, set(plan.slots)
        for request_id, constraint in list(self._constraints.items()):
            run = self.scheduler.running.get(request_id)
            if run and run.decoding and run.slot in slots:
                try:
                    masks[run.slot] = constraint.masks(run.sequence.drafts[: plan.drafts])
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
        if self.runner.world.tp.size > 1 and order != RankCommand():
            self.link.broadcast(encode(order))


def _timed(call: Callable[[T], None], argument: T) -> float:
    start = time.monotonic()
    call(argument)
    return time.monotonic() - start


def lead(runner: ModelRunner, link: Link) -> None:
    leader = Leader(runner, link)
    while (commands := link.receive(wait=leader.idle)) is not None:
        leader.tick(commands)


def follow(runner: ModelRunner, link: Link) -> None:
    decoder = decoder_of(RankCommand)
    while (message := link.next_order()) is not None:
        order: RankCommand = decoder.decode(message)
        runner.transfer(order.transfers)
        if order.launch:
            runner.launch(order.launch)
        if order.collect:
            runner.collect()
        if order.masks is not None:
            runner.resume(order.masks)
        if order.trace is not None:
            runner.trace.switch(order.trace)
