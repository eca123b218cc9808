"""Continuous batching: requests and results go in, plans and outputs come out.

A step is planned while the one before it still runs, so the scheduler knows lengths only up to a bound.
The ranks run steps strictly in order, and two shortcuts follow from that: blocks and slots may be reused
as soon as they are released, and a prompt's blocks may be shared as soon as their chunk is planned.
"""

import itertools
from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from msgspec.structs import replace

from braid.config import PREFILL_GROUP
from braid.engine.blocks import BlockPool, SavedStates, extend_block_hashes
from braid.engine.drafts import DraftTuner
from braid.engine.offload import HostCache
from braid.engine.plan import Admission, Chunk, NewBlocks, StepPlan, StepResult
from braid.engine.sequence import Sequence
from braid.protocol import EngineInfo, Output, Request, Stats, packed

HEADROOM_TOKENS = 512  # Admission leaves every running request room for this much more output.


def lookahead(drafts: int) -> int:
    """How far past its known tokens a sequence may write: a step in flight, the next one, and its drafts."""
    return 3 * (drafts + 1)


@dataclass(eq=False)
class RunningSequence:
    """A sequence between its admission and its end or preemption. Results for a run that is over are dropped."""

    sequence: Sequence
    slot: int
    blocks: list[int]
    planned: int  # Positions cached or planned, while it prefills.
    published: int  # Blocks offered to the prefix cache.
    stops: set[int]  # Positions where its prefill pauses, to save its recurrent state.
    announced: int = 0  # Blocks that the ranks have been told of.
    decoding: bool = False
    awaited: int = 0  # Steps in flight that will each give it at least one token.


class Scheduler:
    def __init__(self, info: EngineInfo, prefix_caching: bool = True, headroom: int = HEADROOM_TOKENS) -> None:
        self.info, self.pool = info, BlockPool(info.blocks)
        self.tuner = DraftTuner(info.draft_counts)
        self._prefix_caching, self._headroom = prefix_caching, headroom
        self._waiting: list[Sequence] = []
        self.running: dict[str, RunningSequence] = {}
        self._slots = list(range(info.max_num_seqs, 0, -1))  # Slot 0 is padding.
        self._states = SavedStates(range(info.max_num_seqs + 1, info.max_num_seqs + 1 + info.saved_states))
        self.host = HostCache(info, self.pool, self._states)
        self._inflight: deque[tuple[StepPlan, list[RunningSequence]]] = deque()
        self._arrivals = itertools.count()
        self._prefilled_last = False
        self._counters = Stats(accepted_by_position=[0] * info.drafts)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.running or any(sequence.request.id == request_id for sequence in self._waiting)

    @property
    def idle(self) -> bool:
        return not (self._waiting or self.running or self._inflight or self.host.held)

    def submit(self, request: Request, now: float = 0.0) -> None:
        limit = min(len(request.prompt) + request.max_tokens, self.info.max_model_len)
        order = (request.priority, next(self._arrivals))
        sequence = Sequence(request, order, now, limit, packed(request.prompt) + packed(request.generated))
        if request.prompt_logprobs is not None and not request.generated:
            sequence.scores = []
        insort(self._waiting, sequence, key=attrgetter("order"))

    def abort(self, request_id: str) -> None:
        if run := self.running.get(request_id):
            self._release(run)
        else:
            self._waiting = [sequence for sequence in self._waiting if sequence.request.id != request_id]

    def forget(self) -> None:
        """Empty the prefix cache."""
        self.pool.forget()
        self.host.forget()

    def plan(self, now: float = 0.0, rows_at: Callable[[int], int] | None = None) -> StepPlan | None:
        """The next step. Prefill and decode take turns, and then a prefill has at most `rows_at` its depth."""
        assert len(self._inflight) < 2, "`lookahead` covers one step in flight"
        decoders = [run for run in self._ranked() if run.decoding and self._unfinished(run)]
        step = None
        if not (decoders and self._prefilled_last):
            step = self._plan_prefill(rows_at if decoders else None, now)
        self._prefilled_last = step is not None
        plan, runs = step or self._plan_decode(decoders)
        if not runs:
            return None
        for run in runs:
            run.awaited += run.decoding
            if run.announced < len(run.blocks):
                plan.new_blocks.append(NewBlocks(run.slot, run.announced, run.blocks[run.announced :]))
                run.announced = len(run.blocks)
        plan = replace(plan, constrained=any(run.decoding and run.sequence.request.sampling.grammar for run in runs))
        if plan.decoding:
            plan = replace(plan, drafts=self.info.grammar_drafts if plan.constrained else self.tuner.choose(len(runs)))
        self._inflight.append((plan, runs))
        return plan

    def commit(self, results: list[StepResult]) -> list[Output]:
        """Land the oldest step in flight. `results` follow its plan's slots."""
        plan, runs = self._inflight.popleft()
        counters, outputs = self._counters, []
        counters.steps += 1
        counters.step_tokens += sum(len(c.tokens) for c in plan.chunks) + len(plan.decoding) * (plan.drafts + 1)
        for run, result in zip(runs, results, strict=True):
            sequence = run.sequence
            if self.running.get(sequence.request.id) is not run:
                continue
            if sequence.scores is not None:
                sequence.scores += result.scores
            if not result.tokens:
                continue
            if plan.drafts:
                counters.drafts += 1
                counters.draft_tokens += plan.drafts
                for position in range(len(result.tokens) - 1):
                    counters.accepted_by_position[position] += 1
            run.awaited -= 1
            outputs.append(output := sequence.extend(result))
            counters.generated_tokens += len(output.tokens)
            self._publish(run, len(sequence.tokens) - 1)
            if output.finish:
                self._release(run)
        return outputs

    def stats(self) -> Stats:
        return replace(
            self._counters,
            running=len(self.running),
            waiting=len(self._waiting),
            waiting_tokens=sum(len(sequence.tokens) for sequence in self._waiting),
            kv_usage=1 - self.pool.free / self.pool.size,
            offloaded_tokens=self.host.saved_blocks * self.info.block_tokens,
            restored_tokens=self.host.restored_blocks * self.info.block_tokens,
            accepted_by_position=list(self._counters.accepted_by_position),
        )

    def _plan_prefill(
        self, rows_at: Callable[[int], int] | None, now: float
    ) -> tuple[StepPlan, list[RunningSequence]] | None:
        plan, runs, rows, share = (
            StepPlan(),
            [],
            self.info.max_num_batched_tokens,
            1.0,
        )  # What is left of the step's time.
        begun = deque(run for run in self._ranked() if not run.decoding)
        while rows >= PREFILL_GROUP and share > 0 and (run := self._next_prompt(begun, plan, now)):
            sequence, start = run.sequence, run.planned
            if start in run.stops:
                run.stops.remove(start)
                plan.copies.append((run.slot, self._state_at(sequence, start)))
            most = min(rows, max(PREFILL_GROUP, int(share * rows_at(start)))) if rows_at else rows
            run.planned = end = min(len(sequence.tokens), start + most - most % PREFILL_GROUP, *run.stops)
            run.decoding = end == len(sequence.tokens)
            next_token = None if run.decoding else sequence.tokens[end]
            score = None if sequence.scores is None else sequence.request.prompt_logprobs
            plan.chunks.append(Chunk(run.slot, start, sequence.tokens[start:end].tolist(), next_token, score))
            self._publish(run, end)
            runs.append(run)
            rows -= (taken := end - start + (start - end) % PREFILL_GROUP)
            if rows_at:  # A remainder under one group is no room.
                share = share - taken / rows_at(start) if most - taken >= PREFILL_GROUP else 0
        return (plan, runs) if runs else None

    def _next_prompt(self, begun: deque[RunningSequence], plan: StepPlan, now: float) -> RunningSequence | None:
        """Prompts that have begun go first, unless one of a higher priority waits and can start."""
        if not begun:
            return self._admit(plan, now)
        urgent = self._waiting and self._waiting[0].request.priority < begun[0].sequence.request.priority
        return (self._admit(plan, now) if urgent else None) or begun.popleft()

    def _admit(self, plan: StepPlan, now: float) -> RunningSequence | None:
        """Start the first in line, if all of its prompt fits and nobody is likely to be preempted for it."""
        if not (self._waiting and self._slots) or self.host.held:
            return None
        sequence = self._waiting[0]
        cached, stops = self._match(sequence)
        due = {self._hash_at(run.sequence, stop) for run in self.running.values() for stop in run.stops}
        if stops and not due.isdisjoint(sequence.block_hashes[len(cached) :]):
            return None  # Another is about to save a state that spares it more.
        owed = sum(self._blocks(run.sequence, self._headroom) - len(run.blocks) for run in self.running.values())
        if self._blocks(sequence, self._headroom) - self.pool.in_use(cached) + owed > self.pool.free:
            return None
        if sequence.scores is None and self.host.restore(sequence.block_hashes):
            return None
        del self._waiting[0]
        self.pool.share(cached)
        blocks = cached + self.pool.take(self._blocks(sequence) - len(cached))
        run = RunningSequence(
            sequence, self._slots.pop(), blocks, len(cached) * self.info.block_tokens, len(cached), stops
        )
        if cached and self.info.saved_states:
            plan.copies.append((self._state_at(sequence, run.planned), run.slot))
        request = sequence.request
        self.running[request.id] = run
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.queued_s = min(run.planned, len(request.prompt)), now - sequence.arrived
            self._counters.prompt_tokens += len(request.prompt)
            self._counters.cached_tokens += sequence.cached_tokens
        generated = sequence.tokens[len(request.prompt) :].tolist()
        plan.admissions.append(Admission(run.slot, replace(request, generated=generated)))
        return run

    def _match(self, sequence: Sequence) -> tuple[list[int], set[int]]:
        """The cached blocks that it can start from, and its `RunningSequence.stops`.

        A recurrent model can start only from a saved state. It saves one after its last whole block, for the
        conversation's next turn, and one where it parts from the cached text, for others that will part there.
        """
        if not self._prefix_caching or sequence.scores is not None:
            return [], set()
        block_hashes = self._block_hashes(sequence)
        cached = self.pool.match(block_hashes)
        if not self.info.saved_states:
            return cached, set()
        usable = self._states.match(block_hashes[: len(cached)])
        known = len(cached) + len(self.host.blocks.match(block_hashes[len(cached) :]))
        return cached[:usable], {
            count * self.info.block_tokens for count in (known, len(block_hashes)) if count > usable
        }

    def _plan_decode(self, decoders: list[RunningSequence]) -> tuple[StepPlan, list[RunningSequence]]:
        runs = []
        for run in decoders:
            needed = self._blocks(run.sequence) - len(run.blocks)
            while needed > self.pool.free and run.sequence.request.id in self.running:
                self._preempt(self._ranked()[-1])
            if run.sequence.request.id in self.running:
                run.blocks += self.pool.take(needed)
                runs.append(run)
        return StepPlan(decoding=[run.slot for run in runs]), runs

    def _preempt(self, run: RunningSequence) -> None:
        self._release(run)
        if run.sequence.scores:
            run.sequence.scores.clear()
        insort(self._waiting, run.sequence, key=attrgetter("order"))
        self._counters.preemptions += 1

    def _release(self, run: RunningSequence) -> None:
        del self.running[run.sequence.request.id]
        self._slots.append(run.slot)
        self.pool.release(run.blocks)
        self.host.blocks.offer(run.sequence.block_hashes[: run.published])

    def _publish(self, run: RunningSequence, computed: int) -> None:
        if self._prefix_caching and computed // self.info.block_tokens > run.published:
            block_hashes = self._block_hashes(run.sequence)
            whole = min(len(block_hashes), computed // self.info.block_tokens)
            for index in range(run.published, whole):
                self.pool.publish(run.blocks[index], block_hashes[index])
            self.host.blocks.offer(block_hashes[run.published : whole])
            run.published = whole

    def _block_hashes(self, sequence: Sequence) -> list[bytes]:
        extend_block_hashes(sequence.block_hashes, sequence.tokens, self.info.block_tokens, sequence.request.cache_salt)
        return sequence.block_hashes

    def _hash_at(self, sequence: Sequence, position: int) -> bytes:
        """The name of the block that ends there."""
        return sequence.block_hashes[position // self.info.block_tokens - 1]

    def _state_at(self, sequence: Sequence, position: int) -> int:
        """The slot that has, or is to get, its recurrent state there."""
        self.host.states.offer([block_hash := self._hash_at(sequence, position)])
        return self._states.slot(block_hash)

    def _blocks(self, sequence: Sequence, more_tokens: int = 0) -> int:
        tokens = min(len(sequence.tokens) + more_tokens, sequence.limit) + lookahead(self.info.drafts)
        return -(-tokens // self.info.block_tokens)

    def _ranked(self) -> list[RunningSequence]:
        return sorted(self.running.values(), key=attrgetter("sequence.order"))

    @staticmethod
    def _unfinished(run: RunningSequence) -> bool:
        return len(run.sequence.tokens) + run.awaited < run.sequence.limit
