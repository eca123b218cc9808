"""Sampling's rounds: the sums that decide which candidate passes the filters. The only atomics add integers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.candidates import K, count_down, from_key, history, real, split_row, to_key
from braid.ops.kernels.launch import SMS, launch, release, wait
from braid.ops.sampling import RECORD, SampleRounds, SamplerState


@triton.jit
def _summed(words: tl.tensor, stride: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """The sum of these words over all ranks' messages."""
    total = tl.load(words)
    for rank in tl.static_range(1, RANKS):
        total += tl.load(words + rank * stride)
    return total


@triton.jit
def _find_cell(received: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The cell that holds the sought value, and its rank within that cell."""
    sought = tl.load(received + K.SOUGHT)
    past = tl.sum(counts) - tl.cumsum(counts) + counts < sought
    cell = K.CELLS - 1 - tl.sum(past.to(tl.int32))
    return tl.load(received + K.BASE) + cell, sought - tl.sum(tl.where(past, counts, 0))


@triton.jit
def _sums(message: tl.tensor) -> tl.tensor:
    """The last round's payload."""
    return (message + K.PAYLOAD).to(tl.pointer_type(tl.int64))


@triton.jit
def _mass(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(x > -float("inf"), tl.exp((x - peak) / temperature), 0.0)


@triton.jit
def _fixed(mass: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The sum of the wanted masses, in fixed point."""
    return (tl.sum(tl.where(wanted, mass, 0.0)) * K.UNIT).to(tl.int64)


@triton.jit
def _entry(field: tl.tensor, place: tl.tensor) -> tl.tensor:
    """field[place], for one field of the front."""
    return tl.max(tl.where(tl.arange(0, K.FRONT) == place, field, K.EMPTY))


@triton.jit(do_not_specialize=["round_index", "rank_stride"])
def _top_k_histogram(
    values: tl.tensor, slots: tl.tensor, settings: tl.tensor, received: tl.tensor, message: tl.tensor,
    round_index: tl.tensor, rank_stride: tl.tensor, RANKS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    split = tl.program_id(1)
    cells = tl.arange(0, K.CELLS)
    received += row * K.MESSAGE
    message += row * K.MESSAGE
    release()
    wait()
    sought = tl.load(settings + tl.load(slots + row) * K.SETTINGS + K.TOP_K)
    if sought:
        base = -K.CELLS // 2
        counts = tl.zeros([K.CELLS], tl.int32)
        if round_index > 0:
            cell, sought = _find_cell(received, _summed(received + cells, rank_stride, RANKS))
            base = cell * K.CELLS
        for start in range(split * BLOCK, WIDTH, tl.num_programs(1) * BLOCK):
            column = start + tl.arange(0, BLOCK)
            x = tl.load(values + row.to(tl.int64) * WIDTH + column, column < WIDTH, other=0.0)
            keys = to_key(x) >> 8 * (K.ROUNDS - 1 - round_index)
            counted = (column < WIDTH) & (keys >= base) & (keys <= base + (K.CELLS - 1))
            if tl.max(counted.to(tl.int32)):
                counts += tl.histogram(tl.where(counted, keys - base, 0), K.CELLS, counted)
        tl.atomic_add(message + cells, counts, counts > 0, sem="relaxed")
        tl.store(message + K.BASE, base, split == 0)
        tl.store(message + K.SOUGHT, sought, split == 0)


def top_k_histogram(round_index: int, received: Tensor, rounds: SampleRounds, state: SamplerState) -> None:
    rows, width = rounds.values.shape
    splits, options = split_row(width)
    tensors = rounds.values, rounds.slots, state.settings, received, rounds.messages[round_index]
    programs = min(splits, triton.cdiv(4 * SMS, rows))  # Most rows have no top_k, and idle programs cost time too.
    launch(
        _top_k_histogram, (rows, programs), *tensors, round_index, received.stride(0), RANKS=len(received), **options
    )


@triton.jit
def _sum_masses(
    candidates: tl.tensor, logits: tl.tensor, values: tl.tensor, slots: tl.tensor, settings: tl.tensor,
    message: tl.tensor, candidates_stride: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lane = tl.arange(0, K.FRONT)
    candidates += row * candidates_stride
    message += row * K.MESSAGE
    release()
    wait()
    front = tl.load(candidates + K.VALUE * K.FRONT + lane)
    settings += tl.load(slots + row) * K.SETTINGS
    filtered = tl.load(settings + K.FILTERED)
    top_p = real(settings + K.TOP_P)
    listed = tl.load(settings + K.LISTED)
    sums = _sums(message)
    length = tl.sum((front != K.EMPTY).to(tl.int32))
    if (filtered > 0) & (top_p < 1):
        x = tl.load(values + row.to(tl.int64) * WIDTH + column, column < WIDTH, other=-float("inf"))
        keys = to_key(x)
        peak = from_key(tl.max(front))
        base = tl.load(message + K.BASE)
        mass = _mass(x, peak, real(settings + K.TEMPERATURE))
        floor = peak + real(settings + K.MIN_GAP)
        above = tl.zeros([K.FRONT], tl.int64)
        for place in range(length - 1):
            above = tl.where(lane == place, _fixed(mass, keys > _entry(front, place)), above)
        tl.atomic_add(sums + K.MASS_ABOVE + lane, above, above > 0, sem="relaxed")
        tl.atomic_add(sums + K.MASS_KEPT, _fixed(mass, x >= floor), sem="relaxed")
        tl.atomic_add(sums + K.MASS_PAST_CELLS, _fixed(mass, keys > base + (K.CELLS - 1)), sem="relaxed")
    if listed:
        x = tl.load(logits + row.to(tl.int64) * stride + column, column < WIDTH, other=-float("inf"))
        raws = tl.load(candidates + K.RAW * K.FRONT + lane)
        peak = from_key(tl.load(candidates + K.TOP_RAW * K.FRONT))
        above = tl.zeros([K.FRONT], tl.int64)
        for place in range(length):
            above = tl.where(lane == place, tl.sum((to_key(x) > _entry(raws, place)).to(tl.int32)), above)
        tl.atomic_add(sums + K.RAW_ABOVE + lane, above, above > 0, sem="relaxed")
        tl.atomic_add(sums + K.RAW_MASS, _fixed(_mass(x, peak, 1.0), column < WIDTH), sem="relaxed")


def sum_masses(candidates: Tensor, rounds: SampleRounds, state: SamplerState) -> None:
    rows, width = rounds.values.shape
    splits, options = split_row(width)
    strides = (candidates.stride(0), rounds.logits.stride(0))
    inputs = candidates, rounds.logits, rounds.values, rounds.slots, state.settings
    launch(_sum_masses, (rows, splits), *inputs, rounds.messages[-1], *strides, **options)


@triton.jit(do_not_specialize=["rank_stride"])
def _pick_tokens(
    candidates: tl.tensor, received: tl.tensor, slots: tl.tensor, settings: tl.tensor, tokens: tl.tensor,
    records: tl.tensor, candidates_stride: tl.tensor, rank_stride: tl.tensor, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    lane = tl.arange(0, K.FRONT)
    candidates += row * candidates_stride
    received += row * K.MESSAGE
    records += row * K.RECORD
    sums = _sums(received)
    sums_stride = rank_stride // 2
    release()
    wait()
    settings += tl.load(slots + row) * K.SETTINGS
    keys = tl.load(candidates + K.VALUE * K.FRONT + lane)
    ids = tl.load(candidates + K.ID * K.FRONT + lane)
    above = _summed(sums + K.MASS_ABOVE + lane, sums_stride, RANKS)
    kept = _summed(sums + K.MASS_KEPT, sums_stride, RANKS)
    filtered = tl.load(settings + K.FILTERED)
    top_p = real(settings + K.TOP_P)
    listed = tl.load(settings + K.LISTED)
    peak = from_key(tl.max(keys))
    passes = from_key(keys) >= peak + real(settings + K.MIN_GAP)
    if tl.load(settings + K.TOP_K):
        counts = _summed(received + tl.arange(0, K.CELLS), rank_stride, RANKS)
        kth, _ = _find_cell(received, counts)
        cells = tl.load(received + K.BASE) + tl.arange(0, K.CELLS)
        mass = counts * _mass(from_key(cells), peak, real(settings + K.TEMPERATURE))
        past = _summed(sums + K.MASS_PAST_CELLS, sums_stride, RANKS)
        kept = tl.minimum(kept, past + _fixed(mass, (cells >= kth) & (counts > 0)))
        passes &= keys >= kth
    if top_p < 1:
        passes &= above.to(tl.float32) < top_p * kept.to(tl.float32)
    place = tl.min(tl.where(passes | (keys == tl.max(keys)) | (filtered == 0), lane, K.FRONT))
    tl.store(tokens + row, _entry(ids, place))
    rank = _summed(sums + K.RAW_ABOVE + place, sums_stride, RANKS) + 1
    tl.store(records + K.RANK, tl.where(peak == -float("inf"), K.NO_TOKEN, tl.where(listed > 0, rank, 0)))
    if listed:
        peak = from_key(tl.load(candidates + K.TOP_RAW * K.FRONT))
        shown = lane < K.MAX_TOP_LOGPROBS
        log_total = tl.log(_summed(sums + K.RAW_MASS, sums_stride, RANKS).to(tl.float32) / K.UNIT)
        value = from_key(tl.load(candidates + K.RAW * K.FRONT + place)) - peak - log_total
        top = from_key(tl.load(candidates + K.TOP_RAW * K.FRONT + lane)) - peak - log_total
        tl.store(records, value.to(tl.int32, bitcast=True))
        tl.store(records + 2 + lane, tl.load(candidates + K.TOP_ID * K.FRONT + lane), shown)
        tl.store(records + 2 + K.MAX_TOP_LOGPROBS + lane, top.to(tl.int32, bitcast=True), shown)


def pick_tokens(
    candidates: Tensor, received: Tensor, rounds: SampleRounds, state: SamplerState
) -> tuple[Tensor, Tensor]:
    rows = len(candidates)
    tokens = candidates.new_empty(rows)
    records = candidates.new_empty(rows, RECORD)
    tensors = candidates, received, rounds.slots, state.settings, tokens, records
    strides = candidates.stride(0), received.stride(0)
    launch(_pick_tokens, (rows,), *tensors, *strides, RANKS=len(received), num_warps=1)
    return tokens, records


@triton.jit
def _argmax_tokens(
    pairs: tl.tensor, tokens: tl.tensor, records: tl.tensor, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    rank = tl.minimum(tl.arange(0, BLOCK), RANKS - 1)
    pairs += (rank * tl.num_programs(0) + row) * 2
    release()
    wait()
    keys = tl.load(pairs)
    ids = tl.load(pairs + 1)
    tl.store(tokens + row, tl.min(tl.where(keys == tl.max(keys), ids, 2**31 - 1)))
    tl.store(records + row * K.RECORD + K.RANK, tl.where(from_key(tl.max(keys)) == -float("inf"), K.NO_TOKEN, 0))


def argmax_tokens(pairs: Tensor) -> tuple[Tensor, Tensor]:
    ranks, rows, _ = pairs.shape
    tokens = pairs.new_empty(rows)
    records = pairs.new_empty(rows, RECORD)
    launch(
        _argmax_tokens, (rows,), pairs, tokens, records, RANKS=ranks, BLOCK=triton.next_power_of_2(ranks), num_warps=1
    )
    return tokens, records


@triton.jit(do_not_specialize=["stride", "first_id"])
def _update_history(
    slots: tl.tensor, tokens: tl.tensor, counts: tl.tensor, settings: tl.tensor, token_flags: tl.tensor,
    stride: tl.tensor, first_id: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    lane = tl.arange(0, K.WORD_TOKENS)
    tokens += request * stride
    release()
    wait()
    slot = tl.load(slots + request)
    count = tl.load(counts + request)
    settings += slot * K.SETTINGS
    left = tl.load(settings + K.COUNTDOWN)
    words = tl.load(settings + K.WORDS)
    tables = tl.load(settings + K.TABLES)
    if left:
        for at in range(count):
            left = count_down(left, tl.load(tokens + at), settings)
        tl.debug_barrier()
        tl.store(settings + K.COUNTDOWN, left, count > 0)
    if words:
        recent = history(settings, tokens, count, 0)
        tl.debug_barrier()
        tl.store(settings + K.RECENT + lane, recent, count > 0)
    if tables:
        column = tl.load(tokens + lane, lane < count, other=-1) - first_id
        own = (column >= 0) & (column < WIDTH)
        tl.atomic_add(token_flags + slot.to(tl.int64) * WIDTH + column, K.GENERATED, own, sem="relaxed")


def update_history(slots: Tensor, tokens: Tensor, counts: Tensor, state: SamplerState) -> None:
    arguments = (slots, tokens.contiguous(), counts, state.settings, state.token_flags, tokens.shape[1], state.first_id)
    launch(_update_history, (len(slots),), *arguments, WIDTH=state.token_flags.shape[1], num_warps=1)


@triton.jit(do_not_specialize=["row_stride", "split_stride"])
def _best_pair(
    pairs: tl.tensor, out: tl.tensor, tokens: tl.tensor, row_stride: tl.tensor, split_stride: tl.tensor,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    split = tl.minimum(tl.arange(0, BLOCK), SPLITS - 1)
    release()
    wait()
    best = tl.max(tl.load(pairs + row * row_stride + split * split_stride))
    tl.store(out + row, best)
    tl.store(tokens + row, -1 - best.to(tl.int32))


def best_pair(pairs: Tensor) -> tuple[Tensor, Tensor]:
    rows, splits = pairs.shape
    best = pairs.new_empty(rows)
    tokens = pairs.new_empty(rows, dtype=torch.int32)
    options = {"SPLITS": splits, "BLOCK": triton.next_power_of_2(splits), "num_warps": 1}
    launch(_best_pair, (rows,), pairs, best, tokens, *pairs.stride(), **options)
    return best, tokens
