"""Each slot's sampling state on the device, and the exchanges that make all ranks choose the same tokens."""

import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from braid.comm.group import Group
from braid.config import MAX_DRAFTS
from braid.ops import sampling
from braid.ops.sampling import PAYLOAD, ROUNDS, WORD_TOKENS, SamplerState
from braid.ops.table import Ops
from braid.protocol import MAX_BAD_WORDS, MAX_TOP_LOGPROBS, Logprob, Request

LARGEST = 2**30  # Caps counts that must fit in an int32, and temperatures.


class Sampled(NamedTuple):
    tokens: Tensor  # [rows], int32
    records: Tensor  # [rows, RECORD], int32, for `read_logprob`; meaningful where the request wants logprobs


def read_logprob(record: list[int], top: int) -> Logprob:
    """`top` is at most what the request asked for."""
    value_bits, rank, *listed = record
    top_ids, top_bits = listed[:top], listed[-MAX_TOP_LOGPROBS:][:top]
    value, *top_values = struct.unpack(f"{1 + top}f", struct.pack(f"{1 + top}i", value_bits, *top_bits))
    return Logprob(value, rank, top_ids, top_values)


def is_greedy(request: Request) -> bool:
    """Whether its greatest value is all that the request needs."""
    return request.sampling.temperature <= 1 / LARGEST and request.logprobs is None


class Sampler:
    """Slot 0 is padding. Rank r holds the r-th of `tp.size` equal ranges of ids.

    `sample`, `commit` and `draft` may be captured in a graph. `admit` and `constrain` run between steps, in stream
    order, and never wait for the device. ops/sampling.py explains the method.
    """

    def __init__(self, slots: int, vocab_size: int, tp: Group, ops: Ops, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._width = vocab_size // tp.size
        self._tp = tp
        self._ops = ops
        first_id = tp.rank * self._width
        self._mask_bytes = slice(first_id // 8, -(-(first_id + self._width) // 8))
        mask_shape = (slots, 1 + MAX_DRAFTS, self._mask_bytes.stop - self._mask_bytes.start)
        self._state = SamplerState(
            settings=torch.zeros(slots, sampling.SETTINGS, dtype=torch.int32, device=device),
            token_flags=torch.zeros(slots, self._width, dtype=torch.int32, device=device),
            bias=torch.zeros(slots, self._width, dtype=torch.float32, device=device),
            bad_words=torch.zeros(slots, MAX_BAD_WORDS, WORD_TOKENS, dtype=torch.int32, device=device),
            masks=torch.zeros(mask_shape, dtype=torch.uint8, device=device),
            first_id=first_id,
        )

    def admit(self, slot: int, request: Request) -> None:
        """Start or resume a request, whose seed is set. `request.generated` counts as committed."""
        settings = _settings(request, self._vocab_size)
        _upload(self._state.settings[slot], settings)
        if settings[sampling.TABLES]:
            _upload(self._state.token_flags[slot], self._token_flags(request))
            _upload(self._state.bias[slot], self._bias(request))
        if words := request.sampling.bad_words:
            padded = [(-1,) * (WORD_TOKENS - len(word)) + tuple(word) for word in words]
            _upload(self._state.bad_words[slot, : len(words)], np.array(padded, np.int32))

    def constrain(self, masks: dict[int, bytes]) -> None:
        """Set the next `sample`'s masks for every slot with a grammar: a bit an id, in whole int32s.

        A chunk has one mask, and a decoding request one for each of its rows.
        """
        if not masks:
            return
        table = self._state.masks
        mask_size = -(-self._vocab_size // 32) * 4
        most_rows = max(map(len, masks.values())) // mask_size
        own = np.zeros((len(masks), most_rows, table.shape[2]), np.uint8)
        for rows, packed in zip(own, masks.values(), strict=True):
            given = np.frombuffer(packed, np.uint8).reshape(-1, mask_size)
            rows[: len(given)] = given[:, self._mask_bytes]
        staged = table.new_empty(own.shape)
        slots = table.new_empty(len(masks), dtype=torch.int64)
        _upload(staged, own)
        _upload(slots, np.fromiter(masks, np.int64))
        table[slots, :most_rows] = staged

    def sample(self, logits: Tensor, ids: Tensor, positions: Tensor, slots: Tensor, greedy: bool = False) -> Sampled:
        """The token that follows each row. With `greedy`, every request must satisfy `is_greedy`.

        logits: [requests * group, this rank's ids], float32. ids: [requests, group], each row's input; a row counts
        the drafts up to its own as history. positions: [requests * group], the inputs', -1 for padding.
        """
        ops, state = self._ops, self._state
        rounds, splits = ops.find_candidates(logits, ids, positions, slots, state)
        candidates = rounds.messages[0, :, PAYLOAD:]
        received = rounds.messages[:1]
        pairs = ops.merge_candidates(splits, rounds, state, candidates)
        if greedy:
            return Sampled(*ops.argmax_tokens(self._tp.all_gather(pairs)))
        for round_index in range(ROUNDS):
            ops.top_k_histogram(round_index, received, rounds, state)
            if round_index == ROUNDS - 1:
                ops.sum_masses(candidates, rounds, state)
            received = self._tp.all_gather(rounds.messages[round_index])
            if round_index == 0 and self._tp.size > 1:
                ops.merge_candidates(received[:, :, PAYLOAD:].transpose(0, 1), rounds, state, candidates)
        return Sampled(*ops.pick_tokens(candidates, received, rounds, state))

    def commit(self, slots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Add the first counts[i] of tokens [requests, group] to each slot's history."""
        self._ops.update_history(slots, tokens, counts, self._state)

    def draft(self, logits: Tensor, positions: Tensor, offset: int, slots: Tensor) -> Tensor:
        """A guess [requests] at the sample for `positions + offset`: the same temperature and noise, nothing else."""
        best, tokens = self._ops.best_pair(self._ops.draft_candidates(logits, positions, offset, slots, self._state))
        if self._tp.size > 1:
            _, tokens = self._ops.best_pair(self._tp.all_gather(best).T)
        return tokens

    def score(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Full records [rows, RECORD] for the given tokens [rows]."""
        own = tokens.long()[:, None] - self._state.first_id
        elsewhere = (own < 0) | (own >= self._width)
        own_value = logits.gather(1, own.clamp(0, self._width - 1)).masked_fill(elsewhere, -math.inf)
        values, log_totals = self._tp.all_gather_many(own_value, logits.logsumexp(1, keepdim=True))
        value = values.amax(0)
        log_total = log_totals.logsumexp(0)
        rank = 1 + self._tp.all_gather((logits > value).sum(1, dtype=torch.int32)).sum(0)
        top_values, top_ids = self._top_logits(logits)
        return sampling.pack_record((value - log_total)[:, 0], rank, top_ids, top_values - log_total)

    def _top_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's MAX_TOP_LOGPROBS greatest values on any rank, and their ids.

        They travel with the rows last, so that the ranks' lists arrive as one.
        """
        listed = min(MAX_TOP_LOGPROBS, self._width)
        own_values = logits.new_empty(listed, len(logits))
        own_ids = torch.empty_like(own_values, dtype=torch.int64)
        torch.topk(logits, listed, out=(own_values.T, own_ids.T))
        own_ids += self._state.first_id
        values, ids = (x.flatten(0, 1).T for x in self._tp.all_gather_many(own_values, own_ids))
        best = values.topk(MAX_TOP_LOGPROBS)
        return best.values, ids.gather(1, best.indices)

    def _own(self, ids: Iterable[int]) -> NDArray[np.int64]:
        """The columns of those ids that this rank holds."""
        columns = np.fromiter(ids, np.int64) - self._state.first_id
        return columns[(columns >= 0) & (columns < self._width)]

    def _token_flags(self, request: Request) -> NDArray[np.int32]:
        times = np.bincount(self._own(request.generated), minlength=self._width)
        token_flags = times.astype(np.int32) * sampling.GENERATED
        token_flags[self._own(request.stop_token_ids)] |= sampling.IS_STOP
        if request.sampling.repetition_penalty != 1:
            token_flags[self._own(request.prompt)] |= sampling.IN_PROMPT
        return token_flags

    def _bias(self, request: Request) -> NDArray[np.float32]:
        allowed = request.sampling.allowed_token_ids
        bias = np.zeros(self._width, np.float32)
        for token, amount in request.sampling.logit_bias.items():
            if 0 <= token - self._state.first_id < self._width:
                bias[token - self._state.first_id] = amount
        if allowed is not None:
            bias[np.isin(np.arange(self._width), self._own(allowed), invert=True)] = -np.inf
        return bias


def _settings(request: Request, vocab_size: int) -> NDArray[np.int32]:
    asked = request.sampling
    row = np.zeros(sampling.SETTINGS, np.int32)
    reals = row.view(np.float32)
    row.view(np.int64)[sampling.SEED] = asked.seed or 0
    if asked.temperature > 1 / LARGEST:
        reals[sampling.TEMPERATURE] = temperature = min(asked.temperature, LARGEST)
        reals[sampling.TOP_P] = asked.top_p
        reals[sampling.MIN_GAP] = temperature * math.log(asked.min_p) if asked.min_p else -math.inf
        row[sampling.TOP_K] = asked.top_k if 0 < asked.top_k < vocab_size else 0
        row[sampling.FILTERED] = asked.top_p < 1 or asked.min_p > 0 or row[sampling.TOP_K] > 0
    penalties = (asked.presence_penalty, asked.frequency_penalty, asked.repetition_penalty)
    reals[sampling.PRESENCE : sampling.REPETITION + 1] = np.clip(penalties, -LARGEST, LARGEST)
    biased = bool(asked.logit_bias) or asked.allowed_token_ids is not None
    too_short = asked.min_tokens > len(request.generated) and bool(request.stop_token_ids)
    row[sampling.TABLES] = penalties != (0, 0, 1) or biased or too_short
    row[sampling.GRAMMAR] = bool(asked.grammar)
    row[sampling.LISTED] = 0 if request.logprobs is None else max(request.logprobs, 1)
    row[sampling.STOPS_FROM] = min(len(request.prompt) + asked.min_tokens - 1, LARGEST)
    row[sampling.WORDS] = len(asked.bad_words)
    row[sampling.RECENT :] = ([-1] * WORD_TOKENS + request.generated[-WORD_TOKENS:])[-WORD_TOKENS:]
    if (thinking := asked.thinking) and thinking.budget is not None:
        budget = min(thinking.budget, LARGEST)
        row[sampling.THINK_START : sampling.BUDGET + 1] = thinking.start_token, thinking.end_token, budget
        row[sampling.COUNTDOWN] = budget + 1 if thinking.open else -1
        row[sampling.COUNTDOWN] = sampling.count_down(row.tolist(), request.generated)
    return row


def _upload(target: Tensor, values: NDArray[np.generic]) -> None:
    """Torch keeps a pinned buffer out of reuse until its copy has run."""
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
