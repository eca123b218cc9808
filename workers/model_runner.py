"""Turns plans into steps on this rank's device, and finished steps into results. Only `collect` ever waits."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from braid.comm.world import World
from braid.config import Config
from braid.engine.buckets import padded
from braid.engine.grammar import Grammars
from braid.engine.plan import StepPlan, StepResult
from braid.files import checkpoint_folder
from braid.ops.sampling import NO_TOKEN, RANK
from braid.workers.buffers import SegmentOutputs, lay_out
from braid.workers.graphs import Eager
from braid.workers.host_memory import check_host_memory
from braid.workers.offload import Offloader
from braid.workers.sampler import is_greedy, read_logprob
from braid.workers.startup import start
from braid.workers.step import SCORE_ROWS, GraphKey
from braid.workers.trace import Trace


@dataclass(frozen=True)
class InflightStep:
    """A launched step. Its tensors are on the host, and complete once `done` is."""

    plan: StepPlan
    key: GraphKey
    logprobs: dict[int, int | None]  # By slot, the request's `logprobs`.
    outputs: Tensor
    prompt_records: dict[int, list[Tensor]]  # By slot, the logprob records of a chunk's own tokens.
    done: torch.cuda.Event | None


class ModelRunner:
    def __init__(
        self,
        config: Config,
        world: World,
        progress: Callable[[str], None] = lambda stage: None,
        plans: Sequence[StepPlan] = (),
    ) -> None:
        """With `plans`, only steps of their shapes are prepared, so that a benchmark starts quickly."""
        self._cuda = world.device.type == "cuda"
        check_host_memory(config, world)
        started = start(config, world, progress, plans)
        self.config = config = started.config
        self.world = world = started.world
        self.step = started.step
        self.buckets = started.buckets
        self.graphs = started.graphs
        self.program = started.graphs or Eager(started.step)
        self.offloader = Offloader(config, world, self.step.model, started.info, progress)
        self.info = self.offloader.info
        self.grammars = Grammars(checkpoint_folder(config, weights=False), self.info.vocab_size)
        if world.rank == 0:
            self.grammars.preload()
        self.launched = self.collected = 0
        self.trace = Trace(config.profile_dir, world.rank)
        self._greedy: dict[int, bool] = {}  # By slot.
        self._logprobs: dict[int, int | None] = {}  # By slot.
        self._inflight: deque[InflightStep] = deque()
        self._unsampled: StepPlan | None = None  # Its forward phase is queued, and its sample phase is not.

    @property
    def busy(self) -> bool:
        """Whether the device is still running the oldest step in flight."""
        done = self._inflight[0].done if self._inflight else None
        return done is not None and not done.query()

    def launch(self, plan: StepPlan) -> None:
        """Queue a step. A constrained one stops short of sampling until `sample_with_masks` brings its masks."""
        self.launched += 1
        key = self.buckets.fit(plan)
        self._update_slots(plan)
        if plan.chunks:
            self._upload(self.step.prefill_buffer, lay_out(plan.chunks, self.info.max_num_batched_tokens))
        if plan.decoding:
            padding = [0] * (key.requests - len(plan.decoding))
            self._upload(self.step.decode_slots, plan.decoding + padding)
        if plan.constrained:
            self.program.forward(key)
            self._unsampled = plan
        else:
            greedy = all(self._greedy[slot] for slot in plan.slots) and True in self.step.greedy_forms(key)
            self.program.run(key, greedy)
            self._queue_downloads(plan, key)

    def sample_with_masks(self, masks: dict[int, bytes]) -> None:
        """Queue the sample phase of the constrained step that was launched last."""
        plan = self._unsampled
        assert plan is not None, "no step is waiting for its masks"
        self._unsampled = None
        key = self.buckets.fit(plan)
        self.step.sampler.constrain(masks)
        self.program.sample(key)
        self._queue_downloads(plan, key)

    def _queue_downloads(self, plan: StepPlan, key: GraphKey) -> None:
        inflight = InflightStep(
            plan,
            key,
            logprobs={slot: self._logprobs[slot] for slot in plan.slots},
            outputs=self._download(self.step.outputs[: self.step.output_layout(key).size]),
            prompt_records=self._score_chunks(plan),
            done=torch.cuda.current_stream().record_event() if self._cuda else None,
        )
        self._inflight.append(inflight)

    def collect(self) -> list[StepResult]:
        """Wait for the oldest step in flight. Its results are the decoding requests', then the chunks'."""
        inflight = self._inflight.popleft()
        if inflight.done:
            inflight.done.synchronize()
        self.collected += 1
        self.trace.count_step()
        if self.world.rank:
            return []
        plan = inflight.plan
        outputs = self.step.output_layout(inflight.key).read(inflight.outputs.numpy())
        decoded = _read_results(outputs.decode, [inflight.logprobs[slot] for slot in plan.decoding])
        prefilled = _read_results(outputs.prefill, [inflight.logprobs[chunk.slot] for chunk in plan.chunks])
        for chunk, result in zip(plan.chunks, prefilled, strict=True):
            if chunk.score is not None:
                records = (record for piece in inflight.prompt_records[chunk.slot] for record in piece.tolist())
                result.prompt_logprobs = [read_logprob(record, chunk.score) for record in records]
        results = decoded + prefilled
        for result, drafts in zip(results, outputs.drafts[plan.slots].tolist(), strict=True):
            result.drafts = drafts
        return results

    def _update_slots(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self.step.sampler.admit(admission.slot, admission.request)
            self._logprobs[admission.slot] = admission.request.logprobs
            self._greedy[admission.slot] = is_greedy(admission.request)
        for source, target in plan.copies:
            self.step.model.copy_state(source, target)
        for new_blocks in plan.new_blocks:
            self._upload(self.step.paging.page_table[new_blocks.slot, new_blocks.start :], new_blocks.blocks)

    def _score_chunks(self, plan: StepPlan) -> dict[int, list[Tensor]]:
        scores = {}
        first = 0
        for chunk in plan.chunks:
            if chunk.score is not None:
                known = len(chunk.tokens) - (chunk.next_token is None)  # Rows whose next token is the prompt's.
                pieces = [(first + row, min(SCORE_ROWS, known - row)) for row in range(0, known, SCORE_ROWS)]
                scores[chunk.slot] = [self._download(self.step.score(row, count)) for row, count in pieces]
            first += padded(len(chunk.tokens))
        return scores

    def _upload(self, buffer: Tensor, values: list[int] | Tensor) -> None:
        staged = torch.as_tensor(values, dtype=torch.int32)
        buffer[: len(staged)].copy_(staged.pin_memory() if self._cuda else staged, non_blocking=True)

    def _download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True, copy=True)


def _read_results(outputs: SegmentOutputs, logprobs: list[int | None]) -> list[StepResult]:
    """One for each of a segment's real requests, whose `logprobs` settings are given."""
    counts = outputs.counts.tolist()
    tokens = outputs.tokens.tolist()
    ranks = outputs.records[..., RANK].tolist()
    results = []
    for number, top in enumerate(logprobs):
        count = counts[number]
        result = StepResult(tokens[number][:count])
        if NO_TOKEN in ranks[number][:count]:
            result.error = "no token is possible: the logits are NaN, or the constraints exclude each other"
        if top is not None:
            result.logprobs = [read_logprob(record, top) for record in outputs.records[number, :count].tolist()]
        results.append(result)
    return results
