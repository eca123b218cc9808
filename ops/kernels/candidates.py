"""Sampling's pass over the logits: masks, penalties, noise, and the tokens that could still win.

A program takes one split of one row. It skips whatever the row's request does not use.

The tokens that could still win are the Pareto front of (value, value + noise), which `ops/sampling.py` explains.
`K` holds that module's constants.
"""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops import sampling
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.sampling import SampleRounds, SamplerState

# The reference's constants, as one constexpr: plain module attributes would be missing from Triton's cache key.
_constants = {name: tl.constexpr(value) for name, value in vars(sampling).items() if name.isupper()}
K = tl.constexpr(SimpleNamespace(**_constants))
vars(K).update(_constants)


def split_row(width: int) -> tuple[int, dict[str, int]]:
    """How many splits a row has, at most 128, and the launch options that go with them."""
    block = max(1024, triton.next_power_of_2(triton.cdiv(width, 128)))
    return triton.cdiv(width, block), {"WIDTH": width, "BLOCK": block}


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the float32 does. The two zeros are equal."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def real(address: tl.tensor) -> tl.tensor:
    """Load a float32 setting from its int32 column."""
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def count_down(countdown: tl.tensor, token: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """The thinking budget's COUNTDOWN after `token`, if it was `countdown` before."""
    inside = tl.where(token == tl.load(settings + K.THINK_END), 0, tl.maximum(countdown - 1, 1))
    opens = (countdown < 0) & (token == tl.load(settings + K.THINK_START))
    return tl.where(countdown > 0, inside, tl.where(opens, tl.load(settings + K.BUDGET) + 1, countdown))


@triton.jit
def history(settings: tl.tensor, tokens: tl.tensor, count: tl.tensor, skip: tl.constexpr) -> tl.tensor:
    """The slot's RECENT tokens after `count` more `tokens`, without the oldest `skip`, and padded at the end."""
    at = tl.arange(0, K.WORD_TOKENS) + count + skip - K.WORD_TOKENS
    new = tl.load(tokens + at, (at >= 0) & (at < count), other=-1)
    return tl.where(at < 0, tl.load(settings + K.RECENT + K.WORD_TOKENS + at, at < 0), new)


@triton.jit
def _mix(z: tl.tensor) -> tl.tensor:
    """SplitMix64's finaliser."""
    z = (z ^ (z.to(tl.uint64) >> 30).to(tl.int64)) * K.MIX_1
    z = (z ^ (z.to(tl.uint64) >> 27).to(tl.int64)) * K.MIX_2
    return z ^ (z.to(tl.uint64) >> 31).to(tl.int64)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    stream = _mix(_mix(seed) + (position.to(tl.int64) + 1) * K.GOLDEN)
    bits = _mix(stream + ids.to(tl.int64) * K.GOLDEN) & (2**63 - 1)
    u = tl.minimum(tl.maximum(bits.to(tl.float32) * 2.0**-63, 2.0**-64), 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))  # -log(1 - u) near 0
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _perturb(x: tl.tensor, ids: tl.tensor, position: tl.tensor, settings: tl.tensor) -> tl.tensor:
    temperature = real(settings + K.TEMPERATURE)
    seed = tl.load((settings + K.SEED).to(tl.pointer_type(tl.int64)))
    if temperature > 0:
        x += temperature * gumbel(seed, position, ids)
    return x


@triton.jit
def _penalize(
    x: tl.tensor, ids: tl.tensor, token_flags: tl.tensor, drafts: tl.tensor, draft_count: tl.tensor, settings: tl.tensor
) -> tl.tensor:
    for draft in range(draft_count):
        token_flags += tl.where(ids == tl.load(drafts + draft), K.GENERATED, 0)
    times = token_flags // K.GENERATED
    repetition = real(settings + K.REPETITION)
    repeated = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    x = tl.where((times > 0) | (token_flags & K.IN_PROMPT > 0), repeated, x)
    return x - real(settings + K.FREQUENCY) * times - tl.where(times > 0, real(settings + K.PRESENCE), 0.0)


@triton.jit
def _mask_bad_words(x: tl.tensor, ids: tl.tensor, words: tl.tensor, count: tl.tensor, recent: tl.tensor) -> tl.tensor:
    """Mask the last token of each bad word whose other tokens match `recent`."""
    column = tl.arange(0, K.WORD_TOKENS)[None, :]
    for start in range(0, count, 16):
        word = start + tl.arange(0, 16)
        tokens = tl.load(words + word[:, None] * K.WORD_TOKENS + column, word[:, None] < count, other=-1)
        agrees = (tokens < 0) | (tokens == recent[None, :]) | (column == K.WORD_TOKENS - 1)
        last = tl.max(tl.where(column == K.WORD_TOKENS - 1, tokens, -1), 1)
        last = tl.where(tl.min(agrees.to(tl.int32), 1) > 0, last, -1)
        token = tl.max(last)
        while token >= 0:
            x = tl.where(ids == token, tl.minimum(x, K.BARRED), x)
            token = tl.max(tl.where(last < token, last, -1))
    return x


@triton.jit
def _pareto_front(noisy: tl.tensor, value: tl.tensor, filtered: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The Pareto front's noisy keys, value keys and indices, from the best noisy key to the best value.

    Unless the row is `filtered`, only the first is needed. Candidates whose `noisy` is EMPTY do not count.
    """
    index, lane = tl.arange(0, noisy.shape[0]), tl.arange(0, K.FRONT)
    noisy_keys = tl.full([K.FRONT], K.EMPTY, tl.int32)
    values, indices = noisy_keys, tl.zeros([K.FRONT], tl.int32)
    place, best = 0, tl.max(noisy)
    while best != K.EMPTY:
        tied = tl.where(noisy == best, value, K.EMPTY)
        best_value = tl.max(tied)
        here = lane == tl.minimum(place, K.FRONT - 1)
        noisy_keys = tl.where(here, best, noisy_keys)
        values = tl.where(here, best_value, values)
        indices = tl.where(here, tl.min(tl.where(tied == best_value, index, noisy.shape[0])), indices)
        noisy = tl.where((value > best_value) & (filtered > 0), noisy, K.EMPTY)
        place, best = place + 1, tl.max(noisy)
    return noisy_keys, values, indices


@triton.jit
def _top_keys(keys: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The greatest `count` keys, and their indices."""
    index, lane = tl.arange(0, keys.shape[0]), tl.arange(0, K.FRONT)
    tops = tl.full([K.FRONT], K.EMPTY, tl.int32)
    indices = tl.zeros([K.FRONT], tl.int32)
    for place in range(count):
        best = tl.max(keys)
        at = tl.min(tl.where(keys == best, index, keys.shape[0]))
        tops = tl.where(lane == place, best, tops)
        indices = tl.where(lane == place, at, indices)
        keys = tl.where(index == at, K.EMPTY, keys)
    return tops, indices


@triton.jit
def _put(candidates: tl.tensor, field: tl.constexpr, entries: tl.tensor) -> None:
    """Write one field of a split's candidates."""
    tl.store(candidates + field * K.FRONT + tl.arange(0, K.FRONT), entries)


@triton.jit(do_not_specialize=["group", "first_id"])
def _find_candidates(
    logits: tl.tensor, inputs: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    settings: tl.tensor, token_flags: tl.tensor, bias: tl.tensor, bad_words: tl.tensor, masks: tl.tensor,
    values: tl.tensor, row_slots: tl.tensor, messages: tl.tensor, out: tl.tensor,
    stride: tl.tensor, words_stride: tl.tensor, masks_stride: tl.tensor, mask_bytes: tl.tensor,
    group: tl.tensor, first_id: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0), tl.program_id(1)
    column, draft_count = split * BLOCK + tl.arange(0, BLOCK), row % group
    ids = first_id + column
    inside = column < WIDTH
    drafts = inputs + row - draft_count + 1
    logits += row.to(tl.int64) * stride
    out += (row * tl.num_programs(1) + split) * (K.FIELDS * K.FRONT)
    release()
    wait()
    position = tl.load(positions + row)
    raw = tl.load(logits + column, inside, other=0.0)
    slot = tl.where(position >= 0, tl.load(slots + row // group), 0)
    settings += slot * K.SETTINGS
    tables = tl.load(settings + K.TABLES)
    words = tl.load(settings + K.WORDS)
    grammar = tl.load(settings + K.GRAMMAR)
    countdown = tl.load(settings + K.COUNTDOWN)
    filtered = tl.load(settings + K.FILTERED)
    top_logprobs = tl.load(settings + K.LISTED)
    if split == 0:
        tl.store(row_slots + row, slot)
        word = tl.arange(0, 2 * K.CELLS)
        for turn in tl.static_range(K.ROUNDS):
            tl.store(messages + (turn * tl.num_programs(0) + row) * K.MESSAGE + word, 0, word < K.MESSAGE)

    x = tl.where(slot > 0, raw, 0.0)
    if tables:
        flags = tl.load(token_flags + slot.to(tl.int64) * WIDTH + column, inside, other=0)
        x += tl.load(bias + slot.to(tl.int64) * WIDTH + column, inside, other=0.0)
        x = _penalize(x, ids, flags, drafts, draft_count, settings)
        x = tl.where(
            (flags & K.IS_STOP > 0) & (position < tl.load(settings + K.STOPS_FROM)), tl.minimum(x, K.BARRED), x
        )
    if words:
        x = _mask_bad_words(x, ids, bad_words + slot * words_stride, words, history(settings, drafts, draft_count, 1))
    if grammar:
        byte = tl.load(
            masks + slot * masks_stride + draft_count * mask_bytes - first_id // 8 + ids // 8, inside, other=0
        )
        x = tl.where((byte.to(tl.int32) >> (ids % 8)) & 1 > 0, x, -float("inf"))
    if countdown:
        for draft in range(draft_count):
            countdown = count_down(countdown, tl.load(drafts + draft), settings)
        if countdown == 1:
            x = tl.where(ids == tl.load(settings + K.THINK_END), 0.0, -float("inf"))
    x = tl.where(x == x, tl.minimum(x, -K.BARRED), -float("inf"))
    tl.store(values + row.to(tl.int64) * WIDTH + column, x, inside & (filtered > 0))

    noisy = tl.where(inside, to_key(_perturb(x, ids, position, settings)), K.EMPTY)
    noisy_keys, keys, at = _pareto_front(noisy, to_key(x), filtered)
    _put(out, K.NOISY, noisy_keys)
    _put(out, K.VALUE, keys)
    _put(out, K.ID, first_id + split * BLOCK + at)
    if top_logprobs:
        _put(out, K.RAW, to_key(tl.load(logits + split * BLOCK + at)))
        keys, at = _top_keys(tl.where(inside, to_key(raw), K.EMPTY), top_logprobs)
        _put(out, K.TOP_RAW, keys)
        _put(out, K.TOP_ID, first_id + split * BLOCK + at)


def find_candidates(
    logits: Tensor, ids: Tensor, positions: Tensor, slots: Tensor, state: SamplerState
) -> tuple[SampleRounds, Tensor]:
    rows, width = logits.shape
    splits, options = split_row(width)
    messages = slots.new_empty(sampling.ROUNDS, rows, sampling.MESSAGE)
    rounds = SampleRounds(logits, logits.new_empty(rows, width), slots.new_empty(rows), messages)
    out = slots.new_empty(rows, splits, sampling.FIELDS * sampling.FRONT)
    strides = (logits.stride(0), state.bad_words.stride(0), *state.masks.stride()[:2])
    inputs = logits, ids.contiguous(), positions, slots
    tables = state.settings, state.token_flags, state.bias, state.bad_words, state.masks
    outputs = rounds.values, rounds.slots, rounds.messages, out
    group = ids.shape[1]
    launch(_find_candidates, (rows, splits), *inputs, *tables, *outputs, *strides, group, state.first_id, **options)
    return rounds, out


@triton.jit(do_not_specialize=["row_stride", "split_stride"])
def _merge_candidates(
    candidates: tl.tensor, slots: tl.tensor, settings: tl.tensor, out: tl.tensor, pairs: tl.tensor,
    row_stride: tl.tensor, split_stride: tl.tensor, out_stride: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, index = tl.program_id(0), tl.arange(0, BLOCK)
    candidates += row * row_stride
    out += row * out_stride
    entries = candidates + index // K.FRONT * split_stride + index % K.FRONT
    inside = index < SPLITS * K.FRONT
    release()
    wait()
    noisy = tl.load(entries + K.NOISY * K.FRONT, inside, other=K.EMPTY)
    value = tl.load(entries + K.VALUE * K.FRONT, inside, other=K.EMPTY)
    settings += tl.load(slots + row) * K.SETTINGS
    filtered = tl.load(settings + K.FILTERED)
    top_logprobs = tl.load(settings + K.LISTED)
    noisy_keys, keys, at = _pareto_front(noisy, value, filtered)
    chosen = candidates + at // K.FRONT * split_stride + at % K.FRONT
    ids, lane = tl.load(chosen + K.ID * K.FRONT), tl.arange(0, K.FRONT)
    _put(out, K.NOISY, noisy_keys)
    _put(out, K.VALUE, keys)
    _put(out, K.ID, ids)
    tl.store(pairs + 2 * row + lane, keys, lane == 0)
    tl.store(pairs + 2 * row + 1 + lane, ids, lane == 0)
    if top_logprobs:
        _put(out, K.RAW, tl.load(chosen + K.RAW * K.FRONT))
        keys, at = _top_keys(tl.load(entries + K.TOP_RAW * K.FRONT, inside, other=K.EMPTY), top_logprobs)
        _put(out, K.TOP_RAW, keys)
        _put(out, K.TOP_ID, tl.load(candidates + at // K.FRONT * split_stride + at % K.FRONT + K.TOP_ID * K.FRONT))


def merge_candidates(candidates: Tensor, rounds: SampleRounds, state: SamplerState, out: Tensor) -> Tensor:
    rows, splits, _ = candidates.shape
    pairs = out.new_empty(rows, 2)
    block = triton.next_power_of_2(splits) * sampling.FRONT
    arguments = (candidates, rounds.slots, state.settings, out, pairs, *candidates.stride()[:2], out.stride(0))
    launch(_merge_candidates, (rows,), *arguments, SPLITS=splits, BLOCK=block, num_warps=max(1, block // 512))
    return pairs


@triton.jit(do_not_specialize=["offset", "first_id"])
def _draft_candidates(
    logits: tl.tensor, positions: tl.tensor, slots: tl.tensor, settings: tl.tensor, out: tl.tensor,
    stride: tl.tensor, offset: tl.tensor, first_id: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, split = tl.program_id(0), tl.program_id(1)
    column = split * BLOCK + tl.arange(0, BLOCK)
    release()
    wait()
    x = tl.load(logits + row.to(tl.int64) * stride + column, column < WIDTH, other=0.0)
    settings += tl.load(slots + row) * K.SETTINGS
    noisy = _perturb(x, first_id + column, tl.load(positions + row) + offset, settings)
    keys = tl.where(column < WIDTH, to_key(noisy), K.EMPTY)
    best = tl.max(keys)
    token = first_id + tl.min(tl.where(keys == best, column, WIDTH))
    tl.store(out + row * tl.num_programs(1) + split, (best.to(tl.int64) << 32) + (2**32 - 1) - token)


def draft_candidates(logits: Tensor, positions: Tensor, offset: int, slots: Tensor, state: SamplerState) -> Tensor:
    splits, options = split_row(logits.shape[1])
    out = slots.new_empty(len(logits), splits, dtype=torch.int64)
    arguments = (logits, positions.contiguous(), slots, state.settings, out, logits.stride(0), offset, state.first_id)
    launch(_draft_candidates, (len(logits), splits), *arguments, **options)
    return out
