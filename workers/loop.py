"""The step loop. Rank 0 schedules, and stays one step ahead of its device; the other ranks do as it says."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from braid.engine.grammar import Constraint
from braid.engine.offload import Transfer
from braid.engine.pace import Pace
from braid.engine.plan import Plan
from braid.engine.scheduler import Scheduler
from braid.engine.sequence import check
from braid.protocol import Abort, Command, Output, Profile, Request, Update, decoder_of, encode
from braid.workers.worker import Worker

COMPILE_WAIT_S = 0.002  # With nothing to run, a grammar is awaited this long before commands are looked for again.
T = TypeVar("T")


class Link(Protocol):
    def receive(self, wait: bool) -> list[Command] | None:
        """New commands, or None to shut down. With `wait`, it blocks for a moment if there are none."""

    def send(self, update: Update) -> None: ...

    def broadcast(self, order: bytes) -> None: ...

    def next_order(self) -> bytes | None: ...


class Order(Struct, array_like=True):
    """What every rank does next, in this order."""

    transfers: list[Transfer] = []
    launch: Plan | None = None
    land: bool = False
    masks: dict[int, bytes] | None = None
    trace: bool | None = None


class Leader:
    def __init__(self, worker: Worker, link: Link) -> None:
        self.worker, self.link = worker, link
        self.scheduler = Scheduler(worker.info, worker.config.enable_prefix_caching)
        self._compiling: dict[str, tuple[Request, Future[Constraint]]] = {}
        self._constraints: dict[str, Constraint] = {}
        self._outputs: list[Output] = []
        self._flying: Plan | None = None
        self._flying_since = self._launching_s = 0.0
        self._pace = Pace()

    @property
    def idle(self) -> bool:
        """Whether only a command can bring more work."""
        return self.scheduler.idle and not self._compiling

    def tick(self, commands: list[Command]) -> None:
        """Launch a step, then land the one before it."""
        for command in commands:
            self._obey(command)
        self._collect_grammars()
        transfers = self.scheduler.host.transfers()
        plan, flying = self.scheduler.plan(time.monotonic(), self._pace.rows_at), self._flying
        if not flying:
            self._flying_since = time.monotonic()
        self._tell(Order(transfers, plan, land=flying is not None))
        self.worker.transfer(transfers)
        launching_s = _timed(self.worker.launch, plan) if plan else 0.0
        if flying:
            self._land(flying)
        if plan and plan.constrained:  # The device verifies meanwhile.
            masks = self._masks(plan)
            self._tell(Order(masks=masks))
            launching_s += _timed(self.worker.resume, masks)
        self._flying, self._launching_s = plan, launching_s
        if flying or commands or transfers or self._outputs:
            self.link.send(Update(self._outputs, self.scheduler.stats()))
            self._outputs = []

    def _obey(self, command: Command) -> None:
        if isinstance(command, Request):
            self._submit(command)
        elif isinstance(command, Abort):
            self._drop(command.id)
        elif isinstance(command, Profile):
            self._tell(Order(trace=command.on))
            self.worker.trace.switch(command.on)
        else:
            self.scheduler.forget()

    def _submit(self, request: Request) -> None:
        try:
            if request.id in self.scheduler or request.id in self._compiling:
                raise ValueError(f"the id '{request.id}' was used twice")
            check(request, self.worker.info.vocab_size, self.worker.info.max_model_len)
        except ValueError as error:
            return self._fail(request.id, error)
        if request.sampling.seed is None:
            request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(63)))
        if request.sampling.grammar:
            self._compiling[request.id] = request, self.worker.grammars.compile(request)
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

    def _land(self, plan: Plan) -> None:
        if not self.worker.graphs:  # The host did its work while launching it, and has since done the next step's.
            self._flying_since = time.monotonic() - self._launching_s
        results, now = self.worker.land(), time.monotonic()
        seconds, self._flying_since = now - self._flying_since, now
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
            self._pace.observe(plan.chunks, seconds)

    def _masks(self, plan: Plan) -> dict[int, bytes]:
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

    def _tell(self, order: Order) -> None:
        if self.worker.world.tp.size > 1 and order != Order():
            self.link.broadcast(encode(order))


def _timed(call: Callable[[T], None], argument: T) -> float:
    start = time.monotonic()
    call(argument)
    return time.monotonic() - start


def lead(worker: Worker, link: Link) -> None:
    leader = Leader(worker, link)
    while (commands := link.receive(wait=leader.idle)) is not None:
        leader.tick(commands)


def follow(worker: Worker, link: Link) -> None:
    decoder = decoder_of(Order)
    while (message := link.next_order()) is not None:
        order: Order = decoder.decode(message)
        worker.transfer(order.transfers)
        if order.launch:
            worker.launch(order.launch)
        if order.land:
            worker.land()
        if order.masks is not None:
            worker.resume(order.masks)
        if order.trace is not None:
            worker.trace.switch(order.trace)
