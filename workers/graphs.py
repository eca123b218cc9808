"""The shapes that steps are padded to, and the two ways to run one: as CUDA graphs, or eagerly."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch

from braid.engine import buckets
from braid.engine.buckets import padded, round_up
from braid.engine.plan import StepPlan
from braid.protocol import EngineInfo
from braid.workers.step import Forwarded, GraphKey, StepProgram


class Buckets:
    """Every `GraphKey` that a plan can take."""

    def __init__(self, sizes: EngineInfo, *, fine: bool = False) -> None:
        """With `fine`, mixed steps are padded as little as the others. That suits a CPU, which prepares no shape."""
        self._drafts = sizes.drafts
        self._rows = buckets.prefill_rows(sizes)
        self._requests = buckets.decode_requests(sizes)
        self._mixed_rows = self._rows if fine else buckets.mixed_rows(sizes)
        self._mixed_requests = self._requests if fine else buckets.mixed_requests(sizes)
        self.prefill = [GraphKey(prefill_rows=rows, drafts=sizes.drafts) for rows in self._rows]
        self.decode = [
            GraphKey(requests=requests, drafts=drafts) for requests in self._requests for drafts in sizes.draft_counts
        ]
        self.mixed = [
            GraphKey(prefill_rows=rows, requests=requests, drafts=sizes.mixed_drafts)
            for rows in self._mixed_rows
            for requests in self._mixed_requests
        ]

    def __iter__(self) -> Iterator[GraphKey]:
        return iter(largest_first(self.mixed + self.prefill + self.decode))

    def fit(self, plan: StepPlan) -> GraphKey:
        rows = sum(padded(len(chunk.tokens)) for chunk in plan.chunks)
        requests = len(plan.decoding)
        if not requests:
            return GraphKey(prefill_rows=round_up(rows, self._rows), drafts=self._drafts)
        if not rows:
            return GraphKey(requests=round_up(requests, self._requests), drafts=plan.drafts)
        return GraphKey(
            prefill_rows=round_up(rows, self._mixed_rows),
            requests=round_up(requests, self._mixed_requests),
            drafts=plan.drafts,
        )


def largest_first(keys: Iterable[GraphKey]) -> list[GraphKey]:
    """Each key once, in the order in which the rest fit in the memory that the first leaves."""
    return sorted(dict.fromkeys(keys), key=attrgetter("rows"), reverse=True)


class Eager:
    """Runs the program directly, behind the same two calls as `Graphs`."""

    def __init__(self, step: StepProgram) -> None:
        self._step = step
        self._forwarded: dict[GraphKey, Forwarded] = {}

    def forward(self, key: GraphKey) -> None:
        self._forwarded[key] = self._step.forward(key)

    def sample(self, key: GraphKey, greedy: bool) -> None:
        self._step.sample(self._forwarded.pop(key), greedy)


class Graphs:
    """A graph for each key's forward phase, and one for each form of its sample phase.

    All graphs share one pool, so serving allocates nothing that start-up has not. What a forward graph leaves in
    the pool is safe there, because the next graph to run is always one of its own sample graphs.
    """

    def __init__(self, step: StepProgram, keys: Iterable[GraphKey], progress: Callable[[str], None]) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._forward: dict[GraphKey, torch.cuda.CUDAGraph] = {}
        self._sample: dict[tuple[GraphKey, bool], torch.cuda.CUDAGraph] = {}
        torch.cuda.synchronize()
        for key in keys:
            progress(f"capturing {key}")
            self.add(step, key)

    def add(self, step: StepProgram, key: GraphKey) -> None:
        with self._capturing() as graph:
            forwarded = step.forward(key)
        self._forward[key] = graph
        for greedy in step.greedy_forms(key):
            with self._capturing() as graph:
                step.sample(forwarded, greedy)
            self._sample[key, greedy] = graph

    def forward(self, key: GraphKey) -> None:
        self._forward[key].replay()

    def sample(self, key: GraphKey, greedy: bool) -> None:
        self._sample[key, greedy].replay()

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog is a thread.
            try:
                yield graph
            finally:
                graph.capture_end()
