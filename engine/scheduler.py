"""Continuous batching: requests and results go in, plans and outputs come out.

This is policy alone: who runs, and how many rows each gets. Every step takes all decoding requests, and fills the
rest of its time with prompt rows. A step is planned while the one before it still runs, so the scheduler knows
lengths only up to a bound.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

from msgspec.structs import replace

from braid.engine.admission import WaitingQueue
from braid.engine.buckets import mixed_rows, prefill_rows
from braid.engine.drafts import DraftTuner
from braid.engine.kv_cache import Allocation, KVCacheManager
from braid.engine.plan import Admission, Chunk, NewBlocks, StepPlan, StepResult
from braid.engine.policy import Policy
from braid.engine.sequence import Sequence
from braid.engine.step_time import PrefillBudget, StepTimes
from braid.protocol import EngineInfo, Output, Request, Stats

# The step after a long one is planned late, so that requests which arrive meanwhile can join it. This much of the
# long step's expected time is left for planning and for error.
PLANNING_S = 0.02
PLANNING_SHARE = 0.1


def lookahead(drafts: int) -> int:
    """How far past its known tokens a sequence may write: a step in flight, the next one, and its drafts."""
    return 3 * (drafts + 1)


@dataclass(eq=False)
class RunningSequence:
    """A sequence between its admission and its end or preemption. Results for a run that is over are dropped."""

    sequence: Sequence
    allocation: Allocation
    blocks_sent: int = 0  # Blocks that the ranks have been told of. They learn of the run with its first chunk.
    decoding: bool = False  # Its last chunk has been planned.
    generated: int = 0  # Tokens, in this run.
    inflight_steps: int = 0  # Steps in flight that will each give it at least one token.

    @property
    def slot(self) -> int:
        return self.allocation.slot


class Scheduler:
    def __init__(self, info: EngineInfo, prefix_caching: bool = True, policy: Policy | None = None) -> None:
        self.info = info
        self.policy = policy or Policy()
        self.cache = KVCacheManager(info, prefix_caching)
        self.running: dict[str, RunningSequence] = {}
        self.step_times = StepTimes()
        self.tuner = DraftTuner(info.draft_counts)
        self._lookahead = lookahead(info.drafts)
        self._waiting = WaitingQueue(self.cache, self.policy, self._lookahead)
        self._mixed_rows = mixed_rows(info)
        self._prefill_rows = prefill_rows(info)
        self._inflight: deque[tuple[StepPlan, list[RunningSequence]]] = deque()
        self._arrivals = itertools.count()
        self._oldest_passed = 0  # Steps in a row in which the oldest prompt in prefill did not go first.
        self._backlog = False  # A full step of prompt tokens has queued behind the longest, and not drained yet.
        self._counters = Stats(accepted_by_position=[0] * info.drafts)

    def __contains__(self, request_id: str) -> bool:
        waiting = (sequence.request.id for sequence in self._waiting.sequences)
        return request_id in self.running or request_id in waiting

    @property
    def idle(self) -> bool:
        return self.cache.idle and not (self._waiting.sequences or self._inflight)

    def submit(self, request: Request, now: float = 0.0) -> None:
        if not (self._waiting.sequences or self._prefilling()):
            self._backlog = False
        self._waiting.add(Sequence.of(request, next(self._arrivals), now, self.info.max_model_len), now)

    def abort(self, request_id: str) -> None:
        if run := self.running.get(request_id):
            self._release(run)
        else:
            self._waiting.remove(request_id)

    def reset_prefix_cache(self, now: float = 0.0) -> None:
        """Requests that have not had their first chunk start again, so that they use nothing from before."""
        unstarted = [run for run in self.running.values() if not run.blocks_sent]
        for run in unstarted:
            self._release(run)
        self.cache.reset()
        for run in unstarted:
            self._waiting.add(run.sequence, now)

    def plan(self, now: float = 0.0) -> StepPlan | None:
        """The next step. With or without one, the ranks must first start `cache.take_transfers()`."""
        assert len(self._inflight) < 2, "`lookahead` covers one step in flight"
        self.cache.begin_step(now)
        self._swap_out_long_answers(now)
        decoders = self._make_room_to_decode(now)
        chunks = self._plan_chunks(len(decoders), now)
        runs = decoders + list(chunks)
        if not runs:
            return None
        admissions = [self._admission(run, chunk.start, now) for run, chunk in chunks.items() if not run.blocks_sent]
        new_blocks = []
        for run in runs:
            if run.decoding:
                run.inflight_steps += 1
            if run.blocks_sent < len(run.allocation.blocks):
                new_blocks.append(NewBlocks(run.slot, run.blocks_sent, run.allocation.blocks[run.blocks_sent :]))
                run.blocks_sent = len(run.allocation.blocks)
        constrained = any(run.decoding and run.sequence.request.sampling.grammar for run in runs)
        plan = StepPlan(
            admissions=admissions,
            new_blocks=new_blocks,
            decoding=[run.slot for run in decoders],
            chunks=list(chunks.values()),
            copies=self.cache.take_copies(),
            constrained=constrained,
            drafts=self._choose_drafts(len(decoders), fixed=bool(chunks) or constrained),
        )
        self._inflight.append((plan, runs))
        return plan

    def commit(self, results: list[StepResult], seconds: float | None = None) -> list[Output]:
        """Take the results of the oldest step in flight, in the order of its slots, and learn from its time."""
        plan, runs = self._inflight.popleft()
        self._count(plan)
        if seconds:
            self._observe(plan, results, seconds)
        outputs = []
        for index, (run, result) in enumerate(zip(runs, results, strict=True)):
            sequence = run.sequence
            if self.running.get(sequence.request.id) is not run:
                continue
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs
            if not result.tokens:
                continue
            if plan.drafts and index < len(plan.decoding):
                self._count_drafts(plan.drafts, accepted=len(result.tokens) - 1)
            run.inflight_steps -= 1
            output = sequence.extend(result)
            outputs.append(output)
            run.generated += len(output.tokens)
            self._counters.generated_tokens += len(output.tokens)
            self.cache.commit(run.allocation, len(sequence.tokens) - 1)
            if output.finish:
                self._release(run)
        return outputs

    def planning_delay(self, plan: StepPlan) -> float:
        """How long after this step starts the next should be planned."""
        if not plan.chunks:
            return 0.0
        return max(0.0, (1 - PLANNING_SHARE) * self.step_times.predict(plan) - PLANNING_S)

    def stats(self) -> Stats:
        waiting = self._waiting.sequences
        behind_the_oldest = self._prefilling()[1:]
        return replace(
            self._counters,
            running=len(self.running),
            waiting=len(waiting),
            waiting_tokens=sum(sequence.uncomputed for sequence in waiting + behind_the_oldest),
            blocked=sum(sequence.blocked for sequence in waiting),
            blocked_short=sum(sequence.reserving and not sequence.long for sequence in waiting),
            kv_usage=self.cache.usage,
            context_usage=self.cache.context_usage,
            offloaded_tokens=self.cache.offloaded_tokens,
            restored_tokens=self.cache.restored_tokens,
            accepted_by_position=list(self._counters.accepted_by_position),
        )

    def _swap_out_long_answers(self, now: float) -> None:
        """In a full pool, long answers take turns at waiting, since a moment matters less to them than to a turn."""
        while returning := self._waiting.first_without_room(now):
            candidates = [
                run
                for run in self.running.values()
                if run.generated >= self.policy.time_slice
                and run.sequence.request.priority >= returning.request.priority
                and not run.sequence.starved
                and self.cache.can_swap_out(run.allocation)
            ]
            if not candidates:
                return
            self._preempt(max(candidates, key=attrgetter("generated")), now, self.policy.swapped_out_s)

    def _make_room_to_decode(self, now: float) -> list[RunningSequence]:
        """The runs that decode in this step. If the pool runs out, the least important is preempted."""
        decoders = [
            run
            for run in self.running.values()
            if run.decoding and len(run.sequence.tokens) + run.inflight_steps < run.sequence.max_len
        ]
        preempted: list[RunningSequence] = []
        for run in decoders:
            tokens = len(run.sequence.tokens) + self._lookahead
            while run not in preempted and not self.cache.grow(run.allocation, tokens):
                victim = max(self.running.values(), key=attrgetter("sequence.preemption_key"))
                self._preempt(victim, now)
                preempted.append(victim)
        return [run for run in decoders if run not in preempted]

    def _plan_chunks(self, decoding_requests: int, now: float) -> dict[RunningSequence, Chunk]:
        prefilling = self._prefilling()
        if not (prefilling or self._waiting.sequences):
            return {}
        tokens = [sequence.uncomputed for sequence in prefilling + self._waiting.sequences]
        if sum(tokens) - max(tokens) >= self.info.max_num_batched_tokens:
            self._backlog = True
        self._waiting.begin_round(now)
        prompts = self._prompts_by_urgency(prefilling, decoding_requests)
        budget = self._budget(decoding_requests)
        chunks: dict[RunningSequence, Chunk] = {}
        latest_finishing = -1  # The last to arrive of the prompts that end in this step.
        for sequence in prompts:
            if not decoding_requests and sequence.long and sequence.arrival_order < latest_finishing:
                break  # It would make this a long step, and so delay the first token of a turn that has passed it.
            run = self.running.get(sequence.request.id) or self._admit(sequence)
            if run is None:
                continue
            if not run.allocation.ready:
                if sequence.long:  # Others would only hold blocks behind it.
                    self._waiting.hold_long_prompts()
                continue
            if chunk := self._next_chunk(run, budget):
                chunks[run] = chunk
            if budget.exhausted or not chunk:
                break
            if run.decoding:
                latest_finishing = max(latest_finishing, sequence.arrival_order)
        return chunks

    def _prompts_by_urgency(self, prefilling: list[Sequence], decoding_requests: int) -> list[Sequence]:
        """Prefilling and waiting alike: by priority, then short turns, then by arrival with a handicap for length."""

        def urgency(sequence: Sequence) -> tuple[int, bool, float, int]:
            due = sequence.queued_at + sequence.uncomputed * self.policy.token_s
            return sequence.request.priority, sequence.long, due, sequence.arrival_order

        prompts = sorted(prefilling + self._waiting.sequences, key=urgency)
        if decoding_requests and self._waiting.crowded:  # Quick steps end turns, and so free blocks.
            prompts = [sequence for sequence in prompts if not self._waiting.yields_to_agents(sequence)]
        promoted = self._waiting.starved
        first = next(iter(promoted + prompts), None)
        passed = bool(prefilling) and prefilling[0] is not first
        self._oldest_passed = self._oldest_passed + 1 if passed else 0
        if self._oldest_passed == self.policy.oldest_first_every:
            self._oldest_passed = 0
            promoted.insert(0, prefilling[0])
        return promoted + [sequence for sequence in prompts if sequence not in promoted]

    def _prefilling(self) -> list[Sequence]:
        """The admitted prompts that have rows left, oldest first."""
        return sorted(
            (run.sequence for run in self.running.values() if not run.decoding), key=attrgetter("arrival_order")
        )

    def _budget(self, decoding_requests: int) -> PrefillBudget:
        if decoding_requests:
            return PrefillBudget(self.step_times.costs, self.policy.step_s, decoding_requests, self._mixed_rows)
        # A backlog with nobody decoding is batch work, for which the largest steps are the fastest.
        full_depth = math.inf if self._backlog else self.policy.full_chunk_depth
        return PrefillBudget.by_depth(full_depth, self._prefill_rows)

    def _admit(self, sequence: Sequence) -> RunningSequence | None:
        allocation = self._waiting.admit(sequence)
        if allocation is None:
            return None
        run = self.running[sequence.request.id] = RunningSequence(sequence, allocation)
        return run

    def _next_chunk(self, run: RunningSequence, budget: PrefillBudget) -> Chunk | None:
        sequence = run.sequence
        start = len(sequence.tokens) - sequence.uncomputed
        rows = min(sequence.uncomputed, budget.rows_at(start))
        if not rows:
            return None
        end = self.cache.begin_chunk(run.allocation, start, start + rows)
        self.cache.commit(run.allocation, end)
        budget.spend(start, end - start)
        sequence.uncomputed -= end - start
        run.decoding = not sequence.uncomputed
        return Chunk(
            run.slot,
            start,
            sequence.tokens[start:end].tolist(),
            next_token=None if run.decoding else sequence.tokens[end],
            score=None if sequence.prompt_logprobs is None else sequence.request.prompt_logprobs,
        )

    def _admission(self, run: RunningSequence, start: int, now: float) -> Admission:
        """For a run whose first chunk, from position `start`, is in this step."""
        sequence, request = run.sequence, run.sequence.request
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(start, len(request.prompt))
            sequence.queued_s = now - sequence.arrived
            self._counters.prompt_tokens += len(request.prompt)
            self._counters.cached_tokens += sequence.cached_tokens
        generated = sequence.tokens[len(request.prompt) :].tolist()
        return Admission(run.slot, replace(request, generated=generated))

    def _choose_drafts(self, decoding_requests: int, fixed: bool) -> int:
        if not decoding_requests:
            return 0
        return self.info.mixed_drafts if fixed else self.tuner.choose(decoding_requests)

    def _observe(self, plan: StepPlan, results: list[StepResult], seconds: float) -> None:
        if plan.chunks:
            self.step_times.observe(plan, seconds)
        if plan.decoding:
            gained = [len(result.tokens) for result in results[: len(plan.decoding)]]
            self.tuner.observe(plan.drafts, gained, None if plan.chunks else seconds)

    def _count(self, plan: StepPlan) -> None:
        self._counters.steps += 1
        self._counters.step_tokens += len(plan.decoding) * (plan.drafts + 1)
        self._counters.step_tokens += sum(len(chunk.tokens) for chunk in plan.chunks)

    def _count_drafts(self, drafts: int, accepted: int) -> None:
        self._counters.drafts += 1
        self._counters.draft_tokens += drafts
        for position in range(accepted):
            self._counters.accepted_by_position[position] += 1

    def _preempt(self, run: RunningSequence, now: float, delay_s: float = 0.0) -> None:
        self._release(run)
        if run.sequence.prompt_logprobs:
            run.sequence.prompt_logprobs.clear()
        self._waiting.add(run.sequence, now, delay_s)
        self._counters.preemptions += 1

    def _release(self, run: RunningSequence) -> None:
        del self.running[run.sequence.request.id]
        self.cache.free(run.allocation)
