"""Turns plans into steps on this rank's device, and finished steps into results. Only `collect` ever waits."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from braid.comm.world import World
from braid.config import PREFILL_GROUP, Config
from braid.engine.grammar import Grammars
from braid.engine.offload import Transfer
from braid.engine.plan import Chunk, StepPlan, StepResult
from braid.files import checkpoint_folder
from braid.ops.sampling import NO_TOKEN, RANK
from braid.workers.graphs import Buckets, padded
from braid.workers.offload import KVCopier, check_host_memory, layouts, with_host
from braid.workers.sampler import is_greedy, read_logprob
from braid.workers.startup import start
from braid.workers.step import SCORE_ROWS, GraphKey, PrefillInputs
from braid.workers.trace import Trace


@dataclass(frozen=True)
class InflightStep:
    """A launched step. Its tensors are on the host, and complete once `done` is."""

    plan: StepPlan
    shape: GraphKey
    tops: list[int | None]  # Each request's `logprobs`.
    outputs: Tensor
    scores: dict[int, list[Tensor]]  # By slot.
    done: torch.cuda.Event | None


class ModelRunner:
    def __init__(self, config: Config, world: World, progress: Callable[[str], None] = lambda stage: None) -> None:
        self.config, self.world, self._cuda = config, world, world.device.type == "cuda"
        check_host_memory(config, world)
        self.step, sizes, self.graphs = start(config, world, progress)
        check_host_memory(config, world)  # Again, since loading takes minutes.
        self.info = with_host(config, model := self.step.model, sizes)
        self.copiers = [KVCopier(layout, model, progress) for layout in layouts(config, model, sizes)]
        self.grammars = Grammars(checkpoint_folder(config, weights=False), self.info.vocab_size)
        if world.tp.rank == 0:
            self.grammars.preload()
        self.launched = self.collected = 0
        self.trace = Trace(config.profile_dir, world.tp.rank)
        self._buckets = Buckets(self.info, world.tp.size)
        self._greedy: dict[int, bool] = {}
        self._tops: dict[int, int | None] = {}
        self._inflight: deque[InflightStep] = deque()
        self._paused: tuple[StepPlan, GraphKey, Iterator[None]] | None = None

    def transfer(self, transfers: list[Transfer]) -> None:
        for transfer in transfers:
            self.copiers[transfer.states].run(transfer)

    def launch(self, plan: StepPlan) -> None:
        """Queue a step. A constrained one stops short of sampling until `resume` brings its masks."""
        self.launched += 1
        step = self.step
        for admission in plan.admissions:
            step.sampler.admit(admission.slot, admission.request)
            self._tops[admission.slot] = admission.request.logprobs
            self._greedy[admission.slot] = is_greedy(admission.request)
        shape = self._buckets.fit(plan, greedy=all(self._greedy[slot] for slot in plan.decoding))
        for source, target in plan.copies:
            step.model.copy_state(source, target)
        for new_blocks in plan.new_blocks:
            self._upload(step.paging.page_table[new_blocks.slot, new_blocks.start :], new_blocks.blocks)
        if plan.decoding:
            self._upload(step.decode_slots, plan.decoding + [0] * (shape.requests - len(plan.decoding)))
        else:
            self._upload(step.prefill_inputs, lay_out(plan.chunks, step.prefill_inputs.shape))
        program = self.graphs.run(shape) if self.graphs else step.run(shape)
        self._paused = plan, shape, program
        if plan.constrained:
            next(program)
        else:
            self.resume({})

    def resume(self, masks: dict[int, bytes]) -> None:
        assert self._paused is not None
        (plan, shape, program), self._paused = self._paused, None
        if masks:
            self.step.sampler.constrain(masks)
        list(program)
        outputs = self._download(self.step.outputs[: sum(self.step.output_sizes(shape))])
        scores, row = {}, 0
        for chunk in plan.chunks:
            if chunk.score is not None:
                scores[chunk.slot] = self._score(row, len(chunk.tokens) - (chunk.next_token is None))
            row += padded(len(chunk.tokens))
        done = torch.cuda.current_stream().record_event() if self._cuda else None
        self._inflight.append(
            InflightStep(plan, shape, [self._tops[slot] for slot in plan.slots], outputs, scores, done)
        )

    def collect(self) -> list[StepResult]:
        """Wait for the oldest step in flight."""
        inflight = self._inflight.popleft()
        if inflight.done:
            inflight.done.synchronize()
        self.collected += 1
        self.trace.count_step()
        if self.world.tp.rank:
            return []
        parts = np.split(inflight.outputs.numpy(), np.cumsum(self.step.output_sizes(inflight.shape))[:-1])
        drafts = parts[0].reshape(self.step.state.shape)[:, 2:].tolist()
        counts, tokens = parts[1].tolist(), parts[2].reshape(inflight.shape.requests, -1).tolist()
        records = parts[3].reshape(len(tokens), len(tokens[0]), -1)
        results = [StepResult(tokens[i][: counts[i]], drafts[slot]) for i, slot in enumerate(inflight.plan.slots)]
        for i, row in np.argwhere(records[..., RANK] == NO_TOKEN).tolist():
            if row < counts[i]:
                results[i].error = "no token is possible: the logits are NaN, or the constraints exclude each other"
        for i, top in enumerate(inflight.tops):
            if top is not None:
                results[i].logprobs = [read_logprob(record, top) for record in records[i, : counts[i]].tolist()]
        for i, chunk in enumerate(inflight.plan.chunks):
            if chunk.score is not None:
                pieces = inflight.scores[chunk.slot]
                results[i].scores = [read_logprob(record, chunk.score) for piece in pieces for record in piece.tolist()]
        return results

    def _score(self, first: int, count: int) -> list[Tensor]:
        next_ids = PrefillInputs(*self.step.prefill_inputs).next_ids[: first + count]
        rows = range(first, first + count, SCORE_ROWS)
        return [self._download(self.step.score(row, next_ids[row : row + SCORE_ROWS])) for row in rows]

    def _upload(self, buffer: Tensor, values: list[int] | Tensor) -> None:
        staged = torch.as_tensor(values, dtype=torch.int32)
        buffer[: len(staged)].copy_(staged.pin_memory() if self._cuda else staged, non_blocking=True)

    def _download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True, copy=True)


def lay_out(chunks: list[Chunk], shape: torch.Size) -> Tensor:
    buffer = np.zeros(shape, np.int32)
    ids, next_ids, positions, group_slots, slots, last_rows, last_positions = buffer  # As in `PrefillInputs`.
    positions[:] = last_positions[:] = -1
    row = 0
    for number, chunk in enumerate(chunks):
        count, end = len(chunk.tokens), row + len(chunk.tokens)
        ids[row:end] = chunk.tokens
        next_ids[row : end - 1] = ids[row + 1 : end]
        next_ids[end - 1] = -1 - number if chunk.next_token is None else chunk.next_token
        positions[row:end] = np.arange(chunk.start, chunk.start + count)
        group_slots[row // PREFILL_GROUP : padded(end) // PREFILL_GROUP] = chunk.slot
        if chunk.next_token is None:
            slots[number], last_rows[number], last_positions[number] = chunk.slot, end - 1, positions[end - 1]
        row = padded(end)
    return torch.from_numpy(buffer)
