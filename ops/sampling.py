"""Exact sampling over a sharded vocabulary, with messages of a fixed size.

A sample is the token with the greatest `value + temperature * noise` among those that the filters keep (Gumbel-max).
Every filter keeps the tokens at or above some value, ties included. So the sample lies on the Pareto front of
value and noisy value: the overall winner, then the winner among tokens of a greater value than that one, and so on up
to the peak. The front holds about ln(vocabulary) tokens, and the sample is the first of them that passes:

- min_p compares it with the peak;
- top_k compares it with the k-th greatest value, which a radix select finds one byte a round from summed histograms;
- top_p compares the summed mass above it with the mass that the other two leave.

Floats travel as keys: int32s that sort as the floats do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.protocol import MAX_BAD_WORD_TOKENS, MAX_TOP_LOGPROBS

# A slot's settings, in int32 columns. All zeros is plain greedy sampling.
SEED = 0  # int64, so two columns
TEMPERATURE, TOP_P, MIN_GAP, PRESENCE, FREQUENCY, REPETITION = range(2, 8)  # float32; MIN_GAP is T * ln(min_p)
TOP_K, FILTERED, TABLES, GRAMMAR = range(8, 12)  # The last three say what is in use.
LISTED = 12  # How many of the likeliest tokens to list; at least 1 if the request wants logprobs.
STOPS_FROM = 13  # The first input position that a stop token may follow.
WORDS = 14  # How many rows of `bad_words` count.
THINK_START, THINK_END, BUDGET = range(15, 18)
COUNTDOWN = 18  # The end token is forced at 1. It is -1 before the reasoning opens, and 0 with nothing to enforce.
RECENT = 20  # The last WORD_TOKENS generated tokens, oldest first, with -1 for none.
WORD_TOKENS = MAX_BAD_WORD_TOKENS
SETTINGS = RECENT + WORD_TOKENS

IN_PROMPT, IS_STOP, GENERATED = 1, 2, 4  # A token's flags are the sum of these, with GENERATED once for each time.
BARRED = -1e30  # Finite, so that min_tokens and bad words give way where a grammar or allow-list leaves nothing else.
EMPTY = -(2**31)  # Below every key.

# Candidates have fields of FRONT int32s each: four for the front, then two for the likeliest tokens.
FRONT = 32  # A longer front, under one row in a million of the flattest logits, loses entries just below its peak.
NOISY, VALUE, ID, RAW, TOP_RAW, TOP_ID = range(6)
FIELDS = 6

# A round's message, in int32 columns: a histogram's cells (bins), where they begin, the rank sought, then a payload.
ROUNDS, CELLS = 4, 256
BASE, SOUGHT, PAYLOAD = CELLS, CELLS + 1, CELLS + 4
MESSAGE = PAYLOAD + FIELDS * FRONT

# The last round's payload, in int64 columns. Masses are relative to the peak and in fixed point, so they add exactly.
MASS_ABOVE, RAW_ABOVE = 0, FRONT  # For each token of the front.
MASS_KEPT, MASS_PAST_CELLS, RAW_MASS = range(2 * FRONT, 2 * FRONT + 3)
UNIT = 2.0**40

RECORD = 2 + 2 * MAX_TOP_LOGPROBS  # A token's logprob and rank, the likeliest ids, their logprobs; floats as bits.
RANK = 1  # The record's column for the token's rank.
NO_TOKEN = -1  # That column holds this, asked for or not, if every value of the row was NaN or masked.

GOLDEN, MIX_1, MIX_2 = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15  # SplitMix64's, signed.


class SamplerState(NamedTuple):
    """Each slot's request. The tables cover this rank's ids, which begin at `first_id`."""

    settings: Tensor  # [slots, SETTINGS], int32
    token_flags: Tensor  # [slots, ids], int32; meaningful with TABLES
    bias: Tensor  # [slots, ids], float32; meaningful with TABLES
    bad_words: Tensor  # [slots, words, WORD_TOKENS], int32, padded with -1 at the start
    masks: Tensor  # [slots, group, bytes], uint8: a grammar's bits, from the byte that holds `first_id`
    first_id: int


class SampleRounds(NamedTuple):
    """One rank's rows, on their way through the rounds."""

    logits: Tensor  # [rows, ids], float32, raw
    values: Tensor  # [rows, ids], float32, after masks, bias and penalties
    slots: Tensor  # [rows], 0 for padding
    messages: Tensor  # [ROUNDS, rows, MESSAGE], int32, zero at first


def find_candidates(
    logits: Tensor, ids: Tensor, positions: Tensor, slots: Tensor, state: SamplerState
) -> tuple[SampleRounds, Tensor]:
    """Start the rounds, and give the candidates [rows, splits, FIELDS * FRONT] of some splits of this rank's ids."""
    group = ids.shape[1]
    own_ids = _own_ids(logits, state)
    slots = slots.repeat_interleave(group) * (positions >= 0)
    rounds = SampleRounds(logits, torch.zeros_like(logits), slots, slots.new_zeros(ROUNDS, len(slots), MESSAGE))
    candidates = []
    for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        values = rounds.values[row]
        settings = state.settings[slot]
        raw = to_key(logits[row])
        if slot:
            adjusted = _adjust(logits[row], ids[row // group, 1 : row % group + 1], position, slot, state)
            values.copy_(adjusted.nan_to_num(-torch.inf, neginf=-torch.inf).clamp(max=-BARRED))
        noisy = _perturb(values[None], positions[row, None], settings[None], state)[0]
        candidates.append(_select([to_key(noisy), to_key(values), own_ids, raw, raw, own_ids], settings))
    return rounds, torch.stack(candidates)[:, None]


def merge_candidates(candidates: Tensor, rounds: SampleRounds, state: SamplerState, out: Tensor) -> Tensor:
    """Merge the candidates of splits, or of ranks, into out [rows, FIELDS * FRONT]. Rows may be strided.

    Returns the value and id of each front's first token, [rows, 2], which is all that a greedy row sends.
    """
    for row, fields in enumerate(candidates.unflatten(2, (FIELDS, FRONT)).transpose(1, 2).flatten(2)):
        out[row] = _select(list(fields), state.settings[rounds.slots[row]])
    return out[:, [VALUE * FRONT, ID * FRONT]]


def top_k_histogram(round_index: int, received: Tensor, rounds: SampleRounds, state: SamplerState) -> None:
    """Write one round's histogram. received: [ranks, rows, MESSAGE], the round before; round 0 ignores it."""
    top_k = state.settings[rounds.slots, TOP_K]
    for row in top_k.nonzero().flatten().tolist():
        base, sought = -CELLS // 2, int(top_k[row])
        if round_index:
            cell, sought = _find_cell(received[:, row])
            base = cell * CELLS
        cells = (to_key(rounds.values[row]).long() >> 8 * (ROUNDS - 1 - round_index)) - base
        message = rounds.messages[round_index, row]
        message[:CELLS] = cells[(cells >= 0) & (cells < CELLS)].bincount(minlength=CELLS)
        message[BASE], message[SOUGHT] = base, sought


def sum_masses(candidates: Tensor, rounds: SampleRounds, state: SamplerState) -> None:
    """Write the last round's payload, after its histogram. candidates: [rows, FIELDS * FRONT], of all ranks."""
    for row, settings in enumerate(state.settings[rounds.slots]):
        reals = settings.view(torch.float32)
        fields = candidates[row].view(FIELDS, FRONT)
        message = rounds.messages[-1, row]
        front = fields[:, fields[VALUE] != EMPTY]
        sums = message[PAYLOAD:].view(torch.int64)
        if settings[FILTERED] and reals[TOP_P] < 1:
            values = rounds.values[row]
            keys = to_key(values)
            peak = from_key(front[VALUE, -1])
            mass = _mass(values, peak, reals[TEMPERATURE])
            sums[MASS_ABOVE:][: front.shape[1]] = torch.stack([((keys > key) * mass).sum() for key in front[VALUE]])
            sums[MASS_KEPT] = (mass * (values >= peak + reals[MIN_GAP])).sum()
            sums[MASS_PAST_CELLS] = (mass * (keys > message[BASE] + CELLS - 1)).sum()
        if settings[LISTED]:
            sums[RAW_ABOVE:][: front.shape[1]] = (to_key(rounds.logits[row]) > front[RAW, :, None]).sum(1)
            sums[RAW_MASS] = _mass(rounds.logits[row], from_key(fields[TOP_RAW, 0]), 1.0).sum()


def pick_tokens(
    candidates: Tensor, received: Tensor, rounds: SampleRounds, state: SamplerState
) -> tuple[Tensor, Tensor]:
    """Tokens [rows] and records [rows, RECORD], from the last round. A record is filled only as far as was asked."""
    fields = candidates.unflatten(1, (FIELDS, FRONT))
    tokens = fields[:, ID, 0].clone()
    records = candidates.new_zeros(len(candidates), RECORD)
    for row, settings in enumerate(state.settings[rounds.slots]):
        place = 0
        sums = received[:, row, PAYLOAD:].view(torch.int64).sum(0)
        if settings[FILTERED]:
            place = int(_passes(fields[row, VALUE], received[:, row], sums, settings).int().argmax())
            tokens[row] = fields[row, ID, place]
        if settings[LISTED]:
            top = from_key(fields[row, TOP_RAW, :MAX_TOP_LOGPROBS])
            log_total = (sums[RAW_MASS] / UNIT).log()
            records[row] = pack_record(
                from_key(fields[row, RAW, place]) - top[0] - log_total,
                sums[RAW_ABOVE + place] + 1,
                fields[row, TOP_ID, :MAX_TOP_LOGPROBS],
                top - top[0] - log_total,
            )
    records[from_key(fields[:, VALUE].amax(1)) == -torch.inf, RANK] = NO_TOKEN
    return tokens, records


def argmax_tokens(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """As `pick_tokens`, for greedy rows. pairs: [ranks, rows, 2], each rank's greatest value as a key, and its id."""
    best, tokens = best_pair(_pair(pairs[..., 0], ~pairs[..., 1]).T)
    records = tokens.new_zeros(len(tokens), RECORD)
    records[from_key((best >> 32).int()) == -torch.inf, RANK] = NO_TOKEN
    return tokens, records


def update_history(slots: Tensor, tokens: Tensor, counts: Tensor, state: SamplerState) -> None:
    """Add the first counts[i] of tokens [requests, group] to each slot's history."""
    for slot, run, count in zip(slots.tolist(), tokens, counts.tolist(), strict=True):
        settings, run = state.settings[slot], run[:count]
        settings[COUNTDOWN] = count_down(settings.tolist(), run.tolist())
        if settings[WORDS]:
            settings[RECENT:] = torch.cat([settings[RECENT:], run])[-WORD_TOKENS:]
        if settings[TABLES]:
            state.token_flags[slot] += GENERATED * (run[:, None] == _own_ids(state.token_flags, state)).sum(0)


def draft_candidates(logits: Tensor, positions: Tensor, offset: int, slots: Tensor, state: SamplerState) -> Tensor:
    """The unfiltered winners of some splits of this rank's ids, as pairs [rows, splits] for `best_pair`."""
    noisy, index = _perturb(logits, positions + offset, state.settings[slots], state).max(1, keepdim=True)
    return _pair(to_key(noisy), ~(index + state.first_id))


def best_pair(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's greatest pair and its id. A pair is an int64: a key, then the id's complement so that low ids win."""
    best = pairs.amax(1)
    return best, (~best).int()


def count_down(settings: list[int], tokens: list[int]) -> int:
    """COUNTDOWN after these tokens."""
    left = settings[COUNTDOWN]
    for token in tokens if left else ():
        if left > 0:
            left = 0 if token == settings[THINK_END] else max(left - 1, 1)
        elif left < 0 and token == settings[THINK_START]:
            left = settings[BUDGET] + 1
    return left


def pack_record(value: Tensor, rank: Tensor, top_ids: Tensor, top_values: Tensor) -> Tensor:
    parts = [value[..., None].view(torch.int32), rank[..., None].int(), top_ids.int(), top_values.view(torch.int32)]
    return torch.cat(parts, -1)


def to_key(x: Tensor) -> Tensor:
    bits = (x + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def from_key(key: Tensor) -> Tensor:
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).view(torch.float32)


def gumbel(seeds: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
    """Noise [rows, ids]. High noise comes from draws near 0, where float32 keeps all 63 bits' worth of tail."""
    streams = _mix(_mix(seeds) + (positions.long() + 1) * GOLDEN)
    bits = _mix(streams[:, None] + ids.long() * GOLDEN) & (2**63 - 1)
    uniform = (bits.float() * 2.0**-63).clamp(2.0**-64, 1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _mix(z: Tensor) -> Tensor:
    z = (z ^ ((z >> 30) & (2**34 - 1))) * MIX_1
    z = (z ^ ((z >> 27) & (2**37 - 1))) * MIX_2
    return z ^ ((z >> 31) & (2**33 - 1))


def _own_ids(table: Tensor, state: SamplerState) -> Tensor:
    return state.first_id + torch.arange(table.shape[-1], dtype=torch.int32, device=table.device)


def _pair(high: Tensor, low: Tensor) -> Tensor:
    return (high.long() << 32) | (low.long() & 0xFFFFFFFF)


def _perturb(values: Tensor, positions: Tensor, settings: Tensor, state: SamplerState) -> Tensor:
    temperature = settings.view(torch.float32)[:, TEMPERATURE, None]
    if not temperature.any():
        return values
    return values + temperature * gumbel(settings.view(torch.int64)[:, SEED], positions, _own_ids(values, state))


def _mass(values: Tensor, peak: Tensor, temperature: Tensor | float) -> Tensor:
    return (((values - peak) / temperature).exp().nan_to_num(0) * UNIT).long()


def _adjust(x: Tensor, drafts: Tensor, position: int, slot: int, state: SamplerState) -> Tensor:
    """One row's values. `drafts` are the tokens between the slot's history and this row's sample."""
    settings = state.settings[slot]
    reals = state.settings[slot].view(torch.float32)
    ids = _own_ids(x, state)
    if count_down(settings.tolist(), drafts.tolist()) == 1:
        return torch.where(ids == settings[THINK_END], 0.0, -torch.inf)
    if settings[TABLES]:
        token_flags = state.token_flags[slot] + GENERATED * (drafts[:, None] == ids).sum(0)
        times = token_flags // GENERATED
        x = x + state.bias[slot]
        repeated = torch.where(x > 0, x / reals[REPETITION], x * reals[REPETITION])
        x = torch.where(token_flags & ~IS_STOP > 0, repeated, x)
        x = x - reals[FREQUENCY] * times - reals[PRESENCE] * (times > 0)
        x = torch.where((token_flags & IS_STOP > 0) & (position < settings[STOPS_FROM]), x.clamp(max=BARRED), x)
    if settings[WORDS]:
        words = state.bad_words[slot, : int(settings[WORDS])]
        recent = torch.cat([settings[RECENT:], drafts])
        begun = ((words[:, :-1] < 0) | (words[:, :-1] == recent[1 - WORD_TOKENS :])).all(1)
        x = torch.where(torch.isin(ids, words[begun, -1]), x.clamp(max=BARRED), x)
    if settings[GRAMMAR]:
        allowed = (state.masks[slot, len(drafts), ids // 8 - state.first_id // 8] >> (ids % 8)) & 1
        x = torch.where(allowed > 0, x, -torch.inf)
    return x


def _select(fields: list[Tensor], settings: Tensor) -> Tensor:
    """One row's candidates, from the fields of several splits. An unfiltered row's front stops at its winner."""
    out = settings.new_full((FIELDS, FRONT), EMPTY)
    front = []
    noisy, value = fields[NOISY], fields[VALUE]
    while (best := noisy.max()) != EMPTY:
        tied = (noisy == best).nonzero()[:, 0]
        front.append(int(tied[value[tied].argmax()]))
        if not settings[FILTERED]:
            break
        noisy = noisy.masked_fill(value <= value[front[-1]], EMPTY)
    del front[FRONT - 1 : -1]
    out[:TOP_RAW, : len(front)] = torch.stack([field[front] for field in fields[:TOP_RAW]])
    if settings[LISTED]:
        pairs = _pair(fields[TOP_RAW], ~fields[TOP_ID])
        top = pairs.topk(min(int(settings[LISTED]), len(pairs))).values
        out[TOP_RAW:, : len(top)] = torch.stack([top >> 32, ~top]).int()
    return out.flatten()


def _find_cell(received: Tensor) -> tuple[int, int]:
    """The cell that holds the sought value, and its rank within that cell. received: [ranks, MESSAGE]."""
    counts = received[:, :CELLS].sum(0)
    sought = int(received[0, SOUGHT])
    cell = int((counts.flip(0).cumsum(0) >= sought).sum()) - 1
    return int(received[0, BASE]) + cell, sought - int(counts[cell + 1 :].sum())


def _passes(keys: Tensor, received: Tensor, sums: Tensor, settings: Tensor) -> Tensor:
    """Which of the front's values the filters keep."""
    reals = settings.view(torch.float32)
    peak = from_key(keys.max())
    kept = sums[MASS_KEPT]
    passes = from_key(keys) >= peak + reals[MIN_GAP]
    if settings[TOP_K]:
        kth, _ = _find_cell(received)
        cells = received[0, BASE] + torch.arange(CELLS, dtype=torch.int32, device=keys.device)
        inside = received[:, :CELLS].sum(0) * (cells >= kth) * _mass(from_key(cells), peak, reals[TEMPERATURE])
        kept = kept.minimum(sums[MASS_PAST_CELLS] + inside.sum())
        passes &= keys >= kth
    if reals[TOP_P] < 1:
        passes &= sums[MASS_ABOVE:][:FRONT] < reals[TOP_P] * kept
    return passes | (keys == keys.max())
