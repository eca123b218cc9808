"""The buckets that steps are padded to, and a CUDA graph for each."""

from collections.abc import Callable, Iterator

import torch

from braid.config import PREFILL_GROUP
from braid.engine.plan import StepPlan
from braid.protocol import EngineInfo
from braid.workers.step import GraphKey, StepProgram


def padded(tokens: int) -> int:
    return tokens + -tokens % PREFILL_GROUP


def _ladder(unit: int, most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12... units, up to `most`, so that at most a third of a step is padding."""
    rungs = {unit * size << power for power in range(most.bit_length()) for size in (1, 3)}
    return sorted({min(rung, most) for rung in rungs})


class Buckets:
    def __init__(self, sizes: EngineInfo, ranks: int) -> None:
        seqs, rows = sizes.max_num_seqs, _ladder(PREFILL_GROUP, sizes.max_num_batched_tokens)
        self._requests, self._ranks = sorted({*range(1, min(seqs, 16) + 1), *_ladder(8, seqs)}), ranks
        self.prefill = [GraphKey(min(seqs, n // PREFILL_GROUP), n) for n in rows]
        self.decode: list[GraphKey] = []
        for requests in self._requests:
            self.decode.append(GraphKey(requests, 0, sizes.grammar_drafts, "grammar"))
            for drafts in sizes.draft_counts:
                self.decode.append(GraphKey(requests, 0, drafts))
                if ranks > 1:  # What a greedy step saves is exchanges.
                    self.decode.append(GraphKey(requests, 0, drafts, "greedy"))

    def __iter__(self) -> Iterator[GraphKey]:
        """The largest first, so that the rest fit in the memory that it leaves."""
        return reversed(self.decode + self.prefill)

    def fit(self, plan: StepPlan, greedy: bool) -> GraphKey:
        if plan.decoding:
            requests = next(count for count in self._requests if count >= len(plan.decoding))
            if plan.constrained:
                return GraphKey(requests, 0, plan.drafts, "grammar")
            return GraphKey(requests, 0, plan.drafts, "greedy" if greedy and self._ranks > 1 else "any")
        rows = sum(padded(len(chunk.tokens)) for chunk in plan.chunks)
        return next(shape for shape in self.prefill if shape.prefill_rows >= rows)


class Graphs:
    """All graphs share one pool, so serving allocates nothing that start-up has not.

    A step that may have a grammar replays as two graphs, cut where the program pauses. What the first leaves in
    the pool is safe there, because no other graph runs between the two.
    """

    def __init__(self, step: StepProgram, buckets: Buckets, progress: Callable[[str], None]) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._graphs: dict[GraphKey, list[torch.cuda.CUDAGraph]] = {}
        torch.cuda.synchronize()
        for shape in buckets:
            progress(f"capturing {shape}")
            program, cut = step.run(shape), shape.prefill_rows or shape.kind == "grammar"
            self._graphs[shape] = [self._capture(program, to_end) for to_end in ((False, True) if cut else (True,))]

    def run(self, shape: GraphKey) -> Iterator[None]:
        for graph in self._graphs[shape]:
            graph.replay()
            yield

    def _capture(self, program: Iterator[None], to_end: bool) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog is a thread.
            try:
                list(program) if to_end else next(program)
            finally:
                graph.capture_end()
        return graph
