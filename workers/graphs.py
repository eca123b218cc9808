"""The shapes that steps are padded to, and the two ways to run one: as CUDA graphs, or eagerly."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

import torch

from braid.engine import buckets
from braid.engine.buckets import padded, round_up
from braid.engine.plan import StepPlan
from braid.model.prefill import PrefillLayout
from braid.protocol import EngineInfo
from braid.workers.step import ForwardOutputs, GraphKey, StepProgram

TRIAL_KEYS = 8  # About so many are captured twice, to measure their memory.
DRIVER_PAGE_BYTES = 2 << 20  # The driver takes memory in these steps, so a reading may be low by about half of one.


class Buckets:
    """Every `GraphKey` that a plan can take."""

    def __init__(self, sizes: EngineInfo, layout: PrefillLayout, *, fine: bool = False) -> None:
        """With `fine`, mixed steps are padded as little as the others. That suits a CPU, which prepares no shape."""
        self._sizes = sizes
        self._layout = layout
        self._rows = buckets.prefill_rows(sizes)
        self._requests = buckets.decode_requests(sizes)
        self._mixed_rows = self._rows if fine else buckets.mixed_rows(sizes)
        self._mixed_requests = {
            (rows, gather_keys): self._requests if fine else self._coarse_requests(rows, gather_keys)
            for rows in self._mixed_rows
            for gather_keys in self._ways(rows)
        }
        self.prefill = [
            GraphKey(prefill_rows=rows, drafts=sizes.drafts, gather_keys=gather_keys)
            for rows in self._rows
            for gather_keys in self._ways(rows)
        ]
        self.decode = [
            GraphKey(requests=requests, drafts=drafts) for requests in self._requests for drafts in sizes.draft_counts
        ]
        self.mixed = [
            GraphKey(prefill_rows=rows, requests=requests, drafts=sizes.mixed_drafts, gather_keys=gather_keys)
            for (rows, gather_keys), counts in self._mixed_requests.items()
            for requests in counts
        ]

    def __iter__(self) -> Iterator[GraphKey]:
        return iter(largest_first(self.mixed + self.prefill + self.decode))

    def fit(self, plan: StepPlan) -> GraphKey:
        """The smallest that holds the plan."""
        rows = sum(padded(len(chunk.tokens)) for chunk in plan.chunks)
        requests = len(plan.decoding)
        if not rows:
            return GraphKey(requests=round_up(requests, self._requests), drafts=plan.drafts)
        rows = round_up(rows, self._mixed_rows if requests else self._rows)
        gather_keys = self._layout.gathers_keys(rows, (chunk.start + len(chunk.tokens) for chunk in plan.chunks))
        if not requests:
            return GraphKey(prefill_rows=rows, drafts=self._sizes.drafts, gather_keys=gather_keys)
        requests = round_up(requests, self._mixed_requests[rows, gather_keys])
        return GraphKey(prefill_rows=rows, requests=requests, drafts=plan.drafts, gather_keys=gather_keys)

    def _coarse_requests(self, rows: int, gather_keys: bool) -> list[int]:
        too_deep_to_gather = bool(self._layout.pieces(rows)) and not gather_keys
        return buckets.mixed_requests(self._sizes, rows, slow_rows=too_deep_to_gather)

    def _ways(self, rows: int) -> tuple[bool, ...]:
        """The values of `gather_keys` that a step with so many prompt rows may have."""
        return (False, True) if self._layout.pieces(rows) else (False,)


def largest_first(keys: Iterable[GraphKey]) -> list[GraphKey]:
    """Each key once, in the order in which the rest fit in the memory that the first leaves."""
    return sorted(dict.fromkeys(keys), key=attrgetter("rows"), reverse=True)


def largest_of_each_kind(keys: Iterable[GraphKey]) -> list[GraphKey]:
    """Of the steps that have the same segments and move their keys alike."""
    largest: dict[tuple[bool, bool, bool], GraphKey] = {}
    for key in largest_first(keys):
        largest.setdefault((key.prefill_rows > 0, key.requests > 0, key.gather_keys), key)
    return list(largest.values())


class Eager:
    """Runs the program directly, behind the same calls as `Graphs`."""

    def __init__(self, step: StepProgram) -> None:
        self._step = step
        self._forwarded: dict[GraphKey, ForwardOutputs] = {}

    def run(self, key: GraphKey, greedy: bool) -> None:
        self.forward(key)
        self._step.sample(self._forwarded.pop(key), greedy)

    def forward(self, key: GraphKey) -> None:
        self._forwarded[key] = self._step.forward(key)

    def sample(self, key: GraphKey) -> None:
        self._step.sample(self._forwarded.pop(key))


class GraphMemory(NamedTuple):
    pool: int  # Bytes for the steps' tensors.
    driver: int  # Bytes for the graphs themselves.


class Graphs:
    """A decode step is one graph. A step with prompt rows or a grammar is two, one for each phase.

    All graphs share one pool, so serving allocates nothing that start-up has not. What a forward graph leaves in
    the pool is safe there, because the next graph to run is always its own sample graph.
    """

    def __init__(self, step: StepProgram, keys: Sequence[GraphKey], grammar_drafts: int) -> None:
        """`keys` are in the order of `largest_first`. A decode step with a grammar must take `grammar_drafts`."""
        self._grammar_drafts = grammar_drafts
        self._step = step
        self._keys = keys
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._forward: dict[GraphKey, torch.cuda.CUDAGraph] = {}
        self._sample: dict[GraphKey, torch.cuda.CUDAGraph] = {}
        self._whole: dict[tuple[GraphKey, bool], torch.cuda.CUDAGraph] = {}  # By key, and whether it is greedy.

    def measure(self, progress: Callable[[str], None]) -> GraphMemory:
        """What all of the graphs will take.

        Graphs hold the KV cache's address, so the real ones exist only once that is sized. A few are therefore
        captured beforehand. Other processes may use the card meanwhile, so the extreme readings are left out.
        """
        reserved = torch.cuda.memory_reserved()
        largest, *others = self._keys
        self._capture(largest)  # It fills the pool, and pays what only a first graph does.
        readings = []
        for key in others[:: max(1, len(others) // TRIAL_KEYS)]:
            progress(f"measuring {key}")
            before = _bytes_outside_torch()
            self._capture(key)
            readings.append(_bytes_outside_torch() - before)
        quarter = len(readings) // 4
        middle = sorted(readings)[quarter : len(readings) - quarter]
        each = max(0, sum(middle)) // max(1, len(middle)) + DRIVER_PAGE_BYTES // 2
        return GraphMemory(pool=torch.cuda.memory_reserved() - reserved, driver=each * len(self._keys))

    def capture(self, progress: Callable[[str], None]) -> None:
        """Every key, for the model's caches as they are now."""
        for key in self._keys:
            progress(f"capturing {key}")
            self._capture(key)

    def run(self, key: GraphKey, greedy: bool) -> None:
        """Both phases, for a step that waits for no masks."""
        if key.prefill_rows:
            self.forward(key)
            self.sample(key)
        else:
            self._whole[key, greedy].replay()

    def forward(self, key: GraphKey) -> None:
        self._forward[key].replay()

    def sample(self, key: GraphKey) -> None:
        self._sample[key].replay()

    def _capture(self, key: GraphKey) -> None:
        torch.cuda.synchronize()
        if not key.prefill_rows:
            for greedy in self._step.greedy_forms(key):
                with self._capturing() as graph:
                    self._step.run(key, greedy)
                self._whole[key, greedy] = graph
        if key.prefill_rows or key.drafts == self._grammar_drafts:
            with self._capturing() as graph:
                forwarded = self._step.forward(key)
            self._forward[key] = graph
            with self._capturing() as graph:
                self._step.sample(forwarded)
            self._sample[key] = graph

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), _no_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog is a thread.
            try:
                yield graph
            finally:
                graph.capture_end()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A finaliser that waits for a stream or frees an old graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _bytes_outside_torch() -> int:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()
