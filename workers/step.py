"""The step program: verify, sample, accept and draft, with no help from the host.

It reads fixed buffers and device state, and its shapes depend on a bucket alone, so a GPU captures each
bucket in a CUDA graph once. A CPU runs the same code directly.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.config import PREFILL_GROUP
from braid.model.context import ForwardContext
from braid.model.transformer import Transformer
from braid.ops.sampling import RECORD
from braid.ops.step import Paging
from braid.ops.tensors import Selection
from braid.protocol import EngineInfo
from braid.workers.sampler import Sampled, Sampler

SCORE_ROWS = 128  # A prompt is scored in pieces of this many rows, which bounds its logits.


class GraphKey(NamedTuple):
    requests: int
    prefill_rows: int = 0  # 0 is a decode step, and only there do the rest apply.
    drafts: int = 0
    kind: Literal["any", "greedy", "grammar"] = "any"  # Every row is greedy; some row has a grammar.


class PrefillInputs(NamedTuple):
    """The rows of the buffer that the host fills. Zeros, with positions of -1, are padding."""

    ids: Tensor  # [rows]
    next_ids: Tensor  # [rows]; -1 - i stands for the token that request i is about to sample
    positions: Tensor  # [rows]
    group_slots: Tensor  # [rows / PREFILL_GROUP]
    slots: Tensor  # [requests]; 0 unless the request's chunk is its last
    last_rows: Tensor  # [requests]
    last_positions: Tensor  # [requests]


class StepProgram:
    def __init__(self, model: Transformer, sizes: EngineInfo, pages: int, accepted_length: int | None = None) -> None:
        """`pages` is the most that one sequence can hold. `accepted_length` is for benchmarks, and spoils outputs."""
        context, slots = model.context, sizes.max_num_seqs + 1
        self.model, self.ops, self.drafts, device = model, context.ops, sizes.drafts, context.load.device

        def buffer(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        model.allocate_states(slots + sizes.saved_states)
        rows = sizes.max_num_seqs * (sizes.drafts + 1)
        self.sampler = Sampler(slots, sizes.vocab_size, context.tp, self.ops, device)
        frequencies = torch.tensor(context.spec.frequencies, dtype=torch.float32, device=device)
        self.paging = Paging(buffer(slots, pages), frequencies, context.dcp.rank, context.dcp.size)
        self.state = buffer(slots, 2 + sizes.drafts)  # See `open_decode`.
        self.decode_slots = buffer(sizes.max_num_seqs)
        self.prefill_inputs = buffer(len(PrefillInputs._fields), sizes.max_num_batched_tokens)
        self.prefill_states = model.table.new_zeros(sizes.max_num_batched_tokens, context.spec.hidden)  # For scoring.
        PrefillInputs(*self.prefill_inputs).last_positions.fill_(-1)
        self.outputs = buffer(self.state.numel() + sizes.max_num_seqs + rows * (1 + RECORD))
        self._pinned = buffer(2, sizes.max_num_seqs, sizes.drafts + 1) if accepted_length else None
        if accepted_length and self._pinned is not None:  # Inputs and samples that agree for just so long.
            self._pinned[1, :, accepted_length - 1 :] = 1

    def run(self, shape: GraphKey) -> Iterator[None]:
        """Pauses once, between the logits and their sampling: grammar masks are not needed until then."""
        return self._prefill(shape.requests, shape.prefill_rows) if shape.prefill_rows else self._decode(shape)

    def score(self, first_row: int, tokens: Tensor) -> Tensor:
        """Logprob records for `tokens`, under the last prefill's rows from `first_row` on."""
        states = self.prefill_states.new_zeros(SCORE_ROWS, self.prefill_states.shape[1])
        states[: len(tokens)] = self.prefill_states[first_row : first_row + len(tokens)]
        records = self.sampler.score(self.model.logits(states), functional.pad(tokens, (0, SCORE_ROWS - len(tokens))))
        return records[: len(tokens)]

    def _decode(self, shape: GraphKey) -> Iterator[None]:
        requests, slots = shape.requests, self.decode_slots[: shape.requests]
        ids, positions = self.ops.open_decode(slots, self.state[:, : 2 + shape.drafts])
        batch = self.ops.locate(positions, 0, slots, self.paging)
        states = self.model(ids, ForwardContext.of(decode=batch))
        logits = self.model.logits(states)
        yield
        inputs = ids.view(requests, -1)
        sampled = self.sampler.sample(logits, inputs, positions, slots, greedy=shape.kind == "greedy")
        tokens = sampled.tokens.view(requests, -1)
        compared = (inputs, tokens) if self._pinned is None else self._pinned[:, :requests]
        counts, last_rows = self.ops.accept(compared[0], compared[1], slots)
        self.sampler.commit(slots, tokens, counts)
        self._draft(shape.drafts, sampled.tokens, states, ForwardContext.of(decode=batch), last_rows, slots)
        self._report(counts, sampled)

    def _prefill(self, requests: int, rows: int) -> Iterator[None]:
        inputs = PrefillInputs(*self.prefill_inputs)
        ids, next_ids, positions = (x[:rows] for x in inputs[:3])
        slots, last_rows, last_positions = (x[:requests] for x in inputs[4:])
        batch = self.ops.locate(positions, 0, inputs.group_slots[: rows // PREFILL_GROUP], self.paging)
        states = self.prefill_states[:rows].copy_(self.model(ids, ForwardContext.of(prefill=batch)))
        last_ids, last_states = self.ops.take_rows(last_rows, [ids, states])
        logits = self.model.logits(last_states)
        yield
        sampled = self.sampler.sample(logits, last_ids[:, None], last_positions, slots)
        counts = slots.clamp(max=1)
        self.sampler.commit(slots, sampled.tokens[:, None], counts)
        next_ids = torch.where(next_ids < 0, sampled.tokens[(-1 - next_ids).clamp(min=0)], next_ids)
        self._draft(self.drafts, next_ids, states, ForwardContext.of(prefill=batch), last_rows, slots)
        self._report(counts, sampled)

    def _draft(
        self, drafts: int, next_ids: Tensor, states: Tensor, first: ForwardContext, last_rows: Tensor, slots: Tensor
    ) -> None:
        """Leave each slot's new token and its drafts for the next step.

        The first pass takes every row, which fills the draft layer's cache from the target's own states. Rows
        after a rejected draft leave wrong entries, as they do in the target, and later steps overwrite them.
        """
        if drafts:
            state = self.model.draft(next_ids, states, first, last_rows)
        carried = [next_ids, first.positions]
        selection = first.segments[0].selection
        if selection and self.model.context.spec.drafts_share_keys:
            carried += selection
        token, positions, *keys = self.ops.take_rows(last_rows, carried)
        tokens = [token]
        for ahead in range(drafts):
            if ahead:
                step = ForwardContext.of(decode=self.ops.locate(positions, ahead, slots, self.paging))
                if keys:
                    step.segments[0].selection, step.keep_selection = Selection(*keys), True
                state = self.model.draft(tokens[-1], state, step)
            tokens.append(self.sampler.draft(self.model.logits(state), positions, ahead + 1, slots))
        self.ops.save_rows(self.state, slots, positions, tokens)

    def _report(self, counts: Tensor, sampled: Sampled) -> None:
        parts = [x.flatten() for x in (self.state, counts, *sampled)]
        torch.cat(parts, out=self.outputs[: sum(map(len, parts))])

    def output_sizes(self, shape: GraphKey) -> list[int]:
        """The lengths of what a step leaves in `outputs`: slot state, counts, tokens and logprob records."""
        rows = shape.requests * (shape.drafts + 1)
        return [self.state.numel(), shape.requests, rows, rows * RECORD]
