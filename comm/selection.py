"""The one place that decides which fast routes a group gets. Every rank of a group reaches the same verdict."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib import metadata

import torch
import torch.distributed as dist

from braid.comm.backends import CommBackend, FlashInferBackend, SymmMemBackend
from braid.comm.crossovers import Crossovers
from braid.comm.group import Group, Route
from braid.comm.self_test import SelfTest
from braid.comm.simulated import with_simulated_routes
from braid.comm.world import World, poll
from braid.config import ConfigError

log = logging.getLogger(__name__)

STAGE_S = 60.0
COMPILE_S = 420.0  # FlashInfer builds its module with nvcc on first use.
FLASHINFER_VERSION = "0.7.6"  # Its workspace's layout is not a public interface.


@dataclass(frozen=True)
class GroupInfo:
    """What the verdict depends on. It is the same on every rank of the group."""

    backend: str  # `communication_backend`
    width: int  # The model's.
    limits: Crossovers
    free_bytes: int  # The least on any of the group's cards.
    multicast: bool
    obstacle: str | None  # Why the ranks cannot run kernels over shared buffers.


def open_routes(
    world: World, plain: Group, info: GroupInfo, progress: Callable[[str], None]
) -> tuple[Group, list[str]]:
    """`plain` with the routes that passed their trial, and why any others did not. All ranks of the world call this."""
    if plain.size == 1 or info.backend == "nccl":
        return plain, []
    if world.link:  # Simulated peers need no trial, and have only our own kernels.
        if info.backend == "flashinfer":
            return plain, ["flashinfer: it is not simulated"]
        if info.obstacle:
            return plain, [f"symm_mem: {info.obstacle}"]
        return with_simulated_routes(plain, world.link, info.width, info.limits), []
    selector = BackendSelector(world, plain, info, progress)
    routes = list[Route]()
    refusals = list[str]()
    for backend in ("flashinfer", "symm_mem"):
        if info.backend in ("auto", backend) and _wanted(backend, info):
            found, reasons = selector.open(backend)
            routes += found
            refusals += reasons
    if info.backend != "auto" and not (routes or refusals) and plain.size == world.tp.size:
        refusals.append("communication_crossovers turns all its routes off")
    errors = world.poll(refusals[-1] if info.backend != "auto" and refusals and not routes else None)
    selector.close()
    if error := next(filter(None, errors), None):
        raise ConfigError(f"communication_backend '{info.backend}' cannot run: {error}")
    return plain.with_routes(routes), refusals


def _wanted(backend: str, info: GroupInfo) -> bool:
    limits = info.limits
    return bool(limits.flashinfer if backend == "flashinfer" else limits.one_shot or limits.two_shot or limits.swap)


class BackendSelector:
    """A stage runs in a thread, so that a rank that stalls in it can still say so, over a group that no stage uses."""

    def __init__(self, world: World, plain: Group, info: GroupInfo, progress: Callable[[str], None]) -> None:
        self._world, self._plain, self._info, self._progress = world, plain, info, progress
        self._votes, _ = dist.new_subgroups(plain.size, timeout=timedelta(days=1), backend="gloo")
        # One for each attempt, since a failure leaves it out of step. Making one takes the whole world.
        self._spare = [self._peers() for _ in range(3)]

    def open(self, backend: str) -> tuple[list[Route], list[str]]:
        info = self._info
        refusals = list[str]()
        if obstacle := info.obstacle or self._vote(lambda: self._check(backend)):
            return [], [f"{backend}: {obstacle}"]
        for candidate in self._candidates(backend):
            routes = [route for route in candidate.routes() if route.limit]
            if not (failure := self._attempt(candidate, routes)):
                return routes, refusals
            refusals.append(f"{candidate.name}: {failure}")
        return [], refusals

    def close(self) -> None:
        for group in (self._votes, *self._spare):
            dist.destroy_process_group(group)

    def _peers(self) -> dist.ProcessGroup:
        return dist.new_subgroups(self._plain.size, timeout=timedelta(seconds=STAGE_S), backend="gloo")[0]

    def _check(self, backend: str) -> tuple[str, ...]:
        """Returns the versions that ranks must share."""
        width, size = self._info.width, self._plain.size
        if width % 8 or width > 8192:
            raise RuntimeError(f"the hidden size must be a multiple of 8 up to 8192, not {width}")
        if size > 8 or (backend == "flashinfer" and size not in (2, 4, 8)):
            raise RuntimeError(f"it does not take groups of {size}")
        if backend == "symm_mem":
            return (torch.__version__,)
        version = metadata.version("flashinfer-python")
        if not version.startswith(FLASHINFER_VERSION):
            raise RuntimeError(f"flashinfer-python is {version}, not {FLASHINFER_VERSION}")
        return torch.__version__, version

    def _candidates(self, backend: str) -> Iterator[CommBackend]:
        """In order of preference."""
        info = self._info
        if backend == "flashinfer":
            yield FlashInferBackend(self._plain, info.width, info.limits.flashinfer)
            return
        for multicast in (True, False) if info.multicast else (False,):
            yield SymmMemBackend(self._plain, self._world.device, info.width, info.limits, multicast)

    def _attempt(self, candidate: CommBackend, routes: list[Route]) -> str | None:
        if candidate.nbytes > self._info.free_bytes:
            return f"it needs {candidate.nbytes >> 20} MiB on each card, and one has {self._info.free_bytes >> 20} free"
        device = self._world.device
        trial = SelfTest(self._plain, routes, candidate.width, device)
        if device.type == "cuda":
            torch.cuda.synchronize()
        poll(self._votes, None)  # Deadlines start together.
        for stage, work in (candidate.stages(self._spare.pop()) | {"trial": trial.run}).items():
            task = Task(work, device)
            seconds = COMPILE_S if stage == "compiling" else STAGE_S
            with self._store_timeout():
                task.finish(seconds, f"{candidate.name}: {stage}", self._progress)
            if failure := self._verdict(task):
                trial.abandon()
                Task(partial(_wind_up, candidate, task), device).finish(STAGE_S, "falling back", self._progress)
                if task.on_device:
                    raise RuntimeError(f"{candidate.name} hangs the GPU ({failure}); set communication_backend to nccl")
                return f"{stage}: {failure}"
        return None

    def _vote(self, check: Callable[[], object]) -> str | None:
        task = Task(check, self._world.device)
        task.finish(STAGE_S, "checking versions", self._progress)
        return self._verdict(task)

    def _verdict(self, task: "Task") -> str | None:
        """Why the group may not go on: a rank failed or stalled, or the results differ."""
        outcomes = poll(self._votes, task.outcome)
        first = self._world.tp.rank - self._plain.rank
        for rank, (state, detail) in enumerate(outcomes, first):
            if state == "failed":  # That stalls the others, so it is the likelier cause.
                return f"rank {rank} failed ({detail})"
        if stalled := [rank for rank, (state, _) in enumerate(outcomes, first) if state == "stalled"]:
            return f"ranks {stalled} stalled"
        results = [result for _, result in outcomes]
        return None if results.count(results[0]) == len(results) else f"the ranks differ: {results}"

    @contextmanager
    def _store_timeout(self) -> Iterator[None]:
        """torch's rendezvous waits on the store, perhaps with the GIL held, and only the store's timeout ends that."""
        store = self._world.store
        assert store is not None
        before = store.timeout  # type: ignore[attr-defined]
        store.set_timeout(timedelta(seconds=0.9 * STAGE_S))
        try:
            yield
        finally:
            store.set_timeout(before)


class Task(threading.Thread):
    """Work on a thread and a stream of its own, which can be left behind."""

    def __init__(self, work: Callable[[], object], device: torch.device) -> None:
        super().__init__(name="comm set-up", daemon=True)
        self._work, self.device = work, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.outcome: tuple[str, object] = "stalled", None

    def run(self) -> None:
        try:
            if self._stream:
                torch.cuda.set_device(self.device)  # A new thread starts on device 0.
                torch.cuda.set_stream(self._stream)
            result = self._work()
            if self._stream:
                self._stream.synchronize()
            self.outcome = "done", result
        except Exception as error:
            log.debug("a stage failed", exc_info=True)
            first_line, _, _ = str(error).partition("\n")
            self.outcome = "failed", f"{type(error).__name__}: {first_line}"

    def finish(self, seconds: float, stage: str, progress: Callable[[str], None]) -> None:
        """Start the work, and wait for it at most so long."""
        self.start()
        deadline = time.monotonic() + seconds
        while self.is_alive() and (left := deadline - time.monotonic()) > 0:
            progress(stage)
            self.join(min(left, 1))

    @property
    def on_device(self) -> bool:
        return bool(self._stream and not self._stream.query())


def _wind_up(candidate: CommBackend, task: Task) -> None:
    """End any kernel that waits for a peer, then free the buffers. A stalled task keeps them until it wakes."""
    while task.is_alive() or task.on_device:
        if task.on_device or task.device.type == "cpu":
            candidate.unblock()
        time.sleep(0.05)
    candidate.close()
