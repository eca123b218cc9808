"""The step program: run the model, then sample, accept and draft, with no help from the host.

A step has prompt rows, decoding requests or both. It reads fixed buffers and device state, and its shapes depend
on a `GraphKey` alone, so a GPU captures each key in CUDA graphs once. A CPU runs the same code directly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from braid.config import PREFILL_GROUP
from braid.model.context import ForwardContext
from braid.model.transformer import Transformer
from braid.ops.step import Paging
from braid.ops.tensors import Batch, Selection
from braid.protocol import EngineInfo
from braid.workers.buffers import FIRST_DRAFT, OutputLayout, PrefillInputs, lay_out
from braid.workers.sampler import Sampled, Sampler

SCORE_ROWS = 128  # Prompt logprobs are computed so many rows at a time, which bounds their logits.


@dataclass(frozen=True, kw_only=True)
class GraphKey:
    """The padded shape of a step."""

    prefill_rows: int = 0
    requests: int = 0  # Those that decode.
    drafts: int = 0  # Each decoding request verifies so many, and every request that gains a token gets so many.
    gather_keys: bool = False  # Under DCP, the prompt rows' keys travel rather than their queries.

    @property
    def rows(self) -> int:
        return self.prefill_rows + self.requests * (self.drafts + 1)

    def __str__(self) -> str:
        counts = {"prompt rows": self.prefill_rows, "decoding": self.requests, "drafts": self.drafts}
        parts = [f"{count} {name}" for name, count in counts.items() if count]
        if self.gather_keys:
            parts.append("gathered keys")
        return f"a step ({', '.join(parts)})"


@dataclass(frozen=True)
class SegmentInputs:
    """One segment's rows, and those among them that are sampled: a chunk's last, and all of a decoding request's."""

    ids: Tensor  # [rows]
    batch: Batch
    slots: Tensor  # [requests]; 0 for padding, and for a chunk that does not end its prompt
    sampled_positions: Tensor  # [sampled rows]


@dataclass(frozen=True)
class SegmentLogits:
    inputs: SegmentInputs
    ids: Tensor  # [requests, sampled rows of each], the inputs of those rows
    logits: Tensor  # [sampled rows, this rank's share of the vocabulary]


@dataclass(frozen=True)
class ForwardOutputs:
    """What the forward phase leaves for the sample phase."""

    key: GraphKey
    context: ForwardContext
    hidden_states: Tensor  # [rows, hidden], after the final norm
    prefill: SegmentLogits | None
    decode: SegmentLogits | None


@dataclass(frozen=True)
class SegmentTokens:
    """What one segment's requests gained, and where their drafts start from."""

    slots: Tensor  # [requests]
    counts: Tensor  # [requests], how many of the sampled tokens stand
    sampled: Sampled
    next_ids: Tensor  # [rows], the token that follows each row
    last_rows: Tensor  # [requests], the segment's row that gave the last token that stands


class StepProgram:
    def __init__(self, model: Transformer, sizes: EngineInfo, pages: int, accepted_length: int | None = None) -> None:
        """`pages` is the most that one sequence can hold. `accepted_length` is for benchmarks, and spoils outputs."""
        context = model.context
        device = context.load.device
        self.model = model
        self.ops = context.ops
        self._max_num_seqs = sizes.max_num_seqs
        slots = sizes.max_num_seqs + 1  # Slot 0 is padding.
        most_rows = sizes.max_num_batched_tokens

        def buffer(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        model.allocate_states(slots + sizes.saved_states)
        self.sampler = Sampler(slots, sizes.vocab_size, context.tp, self.ops, device)
        frequencies = torch.tensor(context.spec.frequencies, dtype=torch.float32, device=device)
        self.paging = Paging(
            buffer(slots, pages), frequencies, context.dcp.rank, context.dcp.size, context.spec.rope_amplitude
        )
        self.state = buffer(slots, FIRST_DRAFT + sizes.drafts)  # Each slot's next position, token and drafts.
        self.decode_slots = buffer(sizes.max_num_seqs)
        self.prefill_buffer = lay_out([], most_rows).to(device)
        self.prefill_hidden = model.embedding.new_zeros(most_rows, context.spec.hidden)  # Hidden states, for `score`.
        largest = GraphKey(prefill_rows=most_rows, requests=sizes.max_num_seqs, drafts=sizes.drafts)
        self.outputs = buffer(self.output_layout(largest).size)
        self._fixed_acceptance: tuple[Tensor, Tensor] | None = None
        if accepted_length:  # Inputs and samples that agree for just so long.
            samples = buffer(sizes.max_num_seqs, sizes.drafts + 1)
            samples[:, accepted_length - 1 :] = 1
            self._fixed_acceptance = torch.zeros_like(samples), samples

    def forward(self, key: GraphKey) -> ForwardOutputs:
        """The first phase: one pass of the model over both segments, as far as the logits. It needs no masks."""
        prefill = self._prepare_prefill(key) if key.prefill_rows else None
        decode = self._prepare_decode(key) if key.requests else None
        context = ForwardContext.of(
            prefill=prefill.batch if prefill else None,
            decode=decode.batch if decode else None,
        )
        ids = _join([segment.ids for segment in (prefill, decode) if segment])
        hidden_states = self.model(ids, context, key.gather_keys)

        sampled_states = []
        if prefill:
            prompt_states = self.prefill_hidden[: key.prefill_rows].copy_(hidden_states[: key.prefill_rows])
            last_rows = self._prefill_inputs(key).last_rows
            last_ids, last_states = self.ops.take_rows(last_rows, [prefill.ids, prompt_states])
            sampled_states.append(last_states)
        if decode:
            sampled_states.append(hidden_states[key.prefill_rows :])
        prefill_logits, decode_logits = self.model.logits(_join(sampled_states)).tensor_split([self.most_chunks(key)])
        return ForwardOutputs(
            key,
            context,
            hidden_states,
            prefill=SegmentLogits(prefill, last_ids[:, None], prefill_logits) if prefill else None,
            decode=SegmentLogits(decode, decode.ids.view(key.requests, -1), decode_logits) if decode else None,
        )

    def sample(self, forwarded: ForwardOutputs, greedy: bool = False) -> None:
        """The second phase: sample, accept, draft, and fill `outputs`. With `greedy`, every request `is_greedy`."""
        segments = []
        if forwarded.prefill:
            segments.append(self._sample_prefill(forwarded.prefill, forwarded.key))
        if forwarded.decode:
            segments.append(self._sample_decode(forwarded.decode, greedy))
        self._draft(forwarded, segments)
        parts = [self.state.flatten()]
        for segment in segments:
            parts += [segment.counts, segment.sampled.tokens, segment.sampled.records.flatten()]
        torch.cat(parts, out=self.outputs[: self.output_layout(forwarded.key).size])

    def run(self, key: GraphKey, greedy: bool = False) -> None:
        self.sample(self.forward(key), greedy)

    def greedy_forms(self, key: GraphKey) -> tuple[bool, ...]:
        """The values of `greedy` worth preparing. It saves a few exchanges, which only a decode step would notice."""
        return (False, True) if self.model.context.tp.size > 1 and not key.prefill_rows else (False,)

    def most_chunks(self, key: GraphKey) -> int:
        return min(self._max_num_seqs, key.prefill_rows // PREFILL_GROUP)

    def output_layout(self, key: GraphKey) -> OutputLayout:
        return OutputLayout(tuple(self.state.shape), self.most_chunks(key), key.requests, key.drafts)

    def score(self, first_row: int, count: int) -> Tensor:
        """Logprob records for the tokens that follow `count` of the last step's prompt rows, up to SCORE_ROWS."""
        rows = slice(first_row, first_row + count)
        tokens = PrefillInputs.view(self.prefill_buffer, rows.stop, chunks=0).next_ids[rows]
        hidden_states = self.prefill_hidden.new_zeros(SCORE_ROWS, self.prefill_hidden.shape[1])
        hidden_states[:count] = self.prefill_hidden[rows]
        records = self.sampler.score(self.model.logits(hidden_states), functional.pad(tokens, (0, SCORE_ROWS - count)))
        return records[:count]

    def _prefill_inputs(self, key: GraphKey) -> PrefillInputs:
        return PrefillInputs.view(self.prefill_buffer, key.prefill_rows, self.most_chunks(key))

    def _prepare_prefill(self, key: GraphKey) -> SegmentInputs:
        inputs = self._prefill_inputs(key)
        batch = self.ops.locate(inputs.positions, 0, inputs.group_slots, self.paging)
        return SegmentInputs(inputs.ids, batch, inputs.slots, inputs.last_positions)

    def _prepare_decode(self, key: GraphKey) -> SegmentInputs:
        slots = self.decode_slots[: key.requests]
        ids, positions = self.ops.prepare_decode(slots, self.state[:, : FIRST_DRAFT + key.drafts])
        return SegmentInputs(ids, self.ops.locate(positions, 0, slots, self.paging), slots, positions)

    def _sample_prefill(self, segment: SegmentLogits, key: GraphKey) -> SegmentTokens:
        inputs = self._prefill_inputs(key)
        slots = segment.inputs.slots
        sampled = self.sampler.sample(segment.logits, segment.ids, segment.inputs.sampled_positions, slots)
        counts = slots.clamp(max=1)
        self.sampler.commit(slots, sampled.tokens[:, None], counts)
        sampling_chunk = (-1 - inputs.next_ids).clamp(min=0)
        next_ids = torch.where(inputs.next_ids < 0, sampled.tokens[sampling_chunk], inputs.next_ids)
        return SegmentTokens(slots, counts, sampled, next_ids, inputs.last_rows)

    def _sample_decode(self, segment: SegmentLogits, greedy: bool) -> SegmentTokens:
        slots = segment.inputs.slots
        positions = segment.inputs.sampled_positions
        sampled = self.sampler.sample(segment.logits, segment.ids, positions, slots, greedy=greedy)
        tokens = sampled.tokens.view(len(slots), -1)
        if self._fixed_acceptance:
            fixed_ids, fixed_tokens = self._fixed_acceptance
            accepted = self.ops.accept(fixed_ids[: len(slots)], fixed_tokens[: len(slots)], slots)
        else:
            accepted = self.ops.accept(segment.ids, tokens, slots)
        self.sampler.commit(slots, tokens, accepted.counts)
        return SegmentTokens(slots, accepted.counts, sampled, sampled.tokens, accepted.last_rows)

    def _draft(self, forwarded: ForwardOutputs, gains: Sequence[SegmentTokens]) -> None:
        """Leave each slot's new token and its drafts for the next step.

        Every row fills the draft layer's cache from the target's hidden states. Rows after a rejected draft leave
        wrong entries, as they do in the target, and later steps overwrite them. A decode step fills the cache in
        its first pass. Prompt rows are too many to attend for, so with them the cache is filled beforehand.
        All other passes take one row for each request, whichever segment it came from.
        """
        drafts = forwarded.key.drafts
        batch = forwarded.context.batch
        shares_keys = self.model.context.spec.drafts_share_keys
        segments = zip(forwarded.context.segments, gains, strict=True)
        next_ids = _join([gain.next_ids for gain in gains])
        last_rows = _join([_shift(gain.last_rows, segment.rows.start) for segment, gain in segments])
        slots = _join([gain.slots for gain in gains])

        selection = None
        if not drafts:
            token, positions = self.ops.take_rows(last_rows, [next_ids, batch.positions])
        elif forwarded.prefill:
            self.model.fill_draft_cache(next_ids, forwarded.hidden_states, batch)
            token, positions, hidden_states = self.ops.take_rows(
                last_rows, [next_ids, batch.positions, forwarded.hidden_states]
            )
            first_pass = ForwardContext.of(decode=self.ops.locate(positions, 0, slots, self.paging))
            hidden_states = self.model.draft(token, hidden_states, first_pass)
            selection = first_pass.segments[0].selection if shares_keys else None
        else:
            first_pass = ForwardContext.of(decode=batch)
            hidden_states = self.model.draft(next_ids, forwarded.hidden_states, first_pass, last_rows)
            shared = first_pass.segments[0].selection if shares_keys else None
            token, positions, *keys = self.ops.take_rows(last_rows, [next_ids, batch.positions, *(shared or ())])
            selection = Selection(*keys) if keys else None

        tokens = [token]
        for ahead in range(drafts):
            if ahead:
                later_pass = ForwardContext.of(decode=self.ops.locate(positions, ahead, slots, self.paging))
                later_pass.keep_selection = selection is not None
                later_pass.segments[0].selection = selection
                hidden_states = self.model.draft(tokens[-1], hidden_states, later_pass)
            tokens.append(self.sampler.draft(self.model.logits(hidden_states), positions, ahead + 1, slots))
        self.ops.save_rows(self.state, slots, positions, tokens)


def _join(parts: Sequence[Tensor]) -> Tensor:
    """The segments' rows, one after another. One segment costs no launch."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _shift(rows: Tensor, first_row: int) -> Tensor:
    return rows + first_row if first_row else rows
