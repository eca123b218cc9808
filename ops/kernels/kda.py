"""KDA in four launches: prepare, recur, remember and finish.

On Hopper, with heads of 128, a prefill's first two are kda_prepare.cu and kda_recur.cu, and decode is kda_decode.cu.

It is the chunked delta rule of deltanet.py, whose terms it uses, with a decay for each key channel. Within a group of
rows, let G be the cumulative sum of the decays' logarithms, and S the matrix before it. The group's updates U solve
(I + beta A) U = beta (V - (K exp G) S). `_prepare` inverts that for all groups at once, and only the recurrence takes
the groups in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops import tensors
from braid.ops.deltanet import Recurrent
from braid.ops.kda import KDAWeights
from braid.ops.kernels.deltanet import CHUNK, check_dim, count_groups, count_still_pending, inverted, terms_macros
from braid.ops.kernels.launch import SMS, gpu, launch, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import BLOCK, empty_activation, load_total, store_activation, strided
from braid.ops.tensors import Activation, Batch, Terms

# What `_prepare` leaves for each group and head, as tiles of [CHUNK, dim] in the model's dtype. The queries and keys
# are decayed from the group's start to their row, and KEYS_TO_END from their row to the group's end.
QUERIES, KEYS, KEYS_TO_END, VALUES, TILES = map(tl.constexpr, range(5))

GROUPS_PER_BLOCK = 4  # Of kda_prepare.cu.
# Of kda_recur.cu. With so many stages, each block has a multiprocessor to itself.
CONSUMER_WARPS, STAGES = 2, 12


class Prepared(NamedTuple):
    """What `_prepare` leaves for the recurrence."""

    tiles: Tensor  # [groups, heads, TILES, CHUNK, dim]
    chunk_matrices: Tensor  # [groups, heads, 2, CHUNK, CHUNK]: T, then QK
    chunk_decays: Tensor  # [groups, heads, dim], float32: the factor by which a group decays the matrix
    counts: Tensor  # [groups]: the pending rows that a group follows


@triton.jit
def _convolved(
    qkv: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    taps: tl.tensor,
    position: tl.tensor,
    follows: tl.tensor,
    conv_state: tl.tensor,
    channel: tl.tensor,
    PARTS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """SiLU of the causal convolution for the group at `qkv`.

    Earlier rows are in `qkv` too if the group `follows` another of its request, and otherwise in `conv_state`.
    """
    i = tl.arange(0, CHUNK)[:, None]
    total = tl.zeros((CHUNK, channel.shape[1]), tl.float32)
    for back in tl.static_range(TAPS):
        here, exists = follows | (i >= back), position >= back
        fresh = load_total(qkv + (i - back) * row_stride + channel, part_stride, exists & here, PARTS)
        old = tl.load(conv_state + (position - back) % CHUNK * CHANNELS + channel, exists & ~here, 0.0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel).to(tl.float32)
        total += tl.where(here, fresh.to(old.dtype), old).to(tl.float32) * tap
    return total * tl.sigmoid(total)


@triton.jit
def _l2_norm(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _projected(
    low_rank: tl.tensor, part_stride: tl.tensor, live: tl.tensor, up: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """A gate before its sigmoid, from pointers to its low-rank terms [rows, dim] and the weights [channels, dim]."""
    return tl.dot(load_total(low_rank, part_stride, live, PARTS).to(up.dtype), up.T)


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _prepare(
    qkv: tl.tensor,
    qkv_row: tl.tensor,
    qkv_part: tl.tensor,
    gates: tl.tensor,
    gates_row: tl.tensor,
    gates_part: tl.tensor,
    taps: tl.tensor,
    up: tl.tensor,
    rates: tl.tensor,
    shifts: tl.tensor,
    lower_bound: tl.tensor,
    starts: tl.tensor,
    pending_decays: tl.tensor,
    conv_state: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    chunk_matrices: tl.tensor,
    chunk_decays: tl.tensor,
    counts: tl.tensor,
    last_keys: tl.tensor,
    last_decays: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    QKV_PARTS: tl.constexpr,
    GATES_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """One group and head. Padding rows get no decay and no update.

    `counts` gets the number of pending rows that the group follows. A request's last group also leaves the keys and
    decays that `_remember` makes pending.
    """
    WIDTH: tl.constexpr = HEADS * DIM
    number, head = tl.program_id(0), tl.program_id(1)
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    key = tl.arange(0, DIM)[None, :]
    first_row, channel = number.to(tl.int64) * group, head * DIM + key
    release()
    wait()
    first = tl.load(positions + first_row)
    position = tl.load(positions + first_row + i, i < group, -1)
    slot = tl.load(slots + number).to(tl.int64)
    follows = tl.load(slots + number - 1, number > 0, -1) == slot
    continued = tl.load(slots + number + 1, number + 1 < groups, -1) == slot
    if first < 0:
        return
    live = position >= 0

    gates += first_row * gates_row + i * gates_row
    beta = tl.where(live, tl.sigmoid(load_total(gates + 2 * DIM + head, gates_part, live, GATES_PARTS)), 0.0)
    forget = _projected(gates + key, gates_part, live, tl.load(up + channel.T * DIM + key), GATES_PARTS)
    forget = (forget + tl.load(shifts + channel)) * tl.load(rates + head)
    row_decay = tl.where(live, lower_bound * tl.sigmoid(forget), 0.0)
    decay = tl.cumsum(row_decay, 0)

    source = (
        qkv + first_row * qkv_row,
        qkv_row,
        qkv_part,
        taps,
        position,
        follows,
        conv_state + slot * (CHUNK * 3 * WIDTH),
    )
    q = _l2_norm(_convolved(*source, channel, QKV_PARTS, TAPS, 3 * WIDTH))
    k = _l2_norm(_convolved(*source, WIDTH + channel, QKV_PARTS, TAPS, 3 * WIDTH))
    v = _convolved(*source, 2 * WIDTH + channel, QKV_PARTS, TAPS, 3 * WIDTH)
    unit = (number * HEADS + head).to(tl.int64)
    tiles += unit * (TILES * CHUNK * DIM) + (i * DIM + key)
    tl.store(tiles + VALUES * CHUNK * DIM, v)

    count = tl.load(starts + slot * HEADS + head, (first > 0) & ~follows, first)
    count = tl.minimum(tl.maximum(first - count, 0), CHUNK)  # A benchmark starts deep in a context that it skipped.
    tl.store(counts + number, count, head == 0)
    if not continued:
        still_pending = count_still_pending(count, group)
        before = tl.load(pending_decays + (slot * CHUNK + still_pending - 1) * WIDTH + channel, still_pending > 0, 0.0)
        tl.store(last_keys + (first_row + i) * WIDTH + channel, k, i < group)
        tl.store(last_decays + (first_row + i) * WIDTH + channel, before + decay, i < group)

    decay_factor = tl.exp(decay)
    chunk_decay = tl.exp(tl.sum(row_decay, 0))[None, :]
    queries = q * decay_factor
    keys = k * decay_factor
    undecayed = k * tl.exp(-decay)  # `LOWEST_DECAY` keeps it in range.
    tl.store(tiles + QUERIES * CHUNK * DIM, queries)
    tl.store(tiles + KEYS * CHUNK * DIM, keys)
    tl.store(tiles + KEYS_TO_END * CHUNK * DIM, undecayed * chunk_decay)
    tl.store(chunk_decays + unit * DIM + key, chunk_decay)
    chunk_matrices += unit * (2 * CHUNK * CHUNK) + (i * CHUNK + j)
    tl.store(chunk_matrices + CHUNK * CHUNK, tl.where(j <= i, tl.dot(queries, undecayed.T), 0.0))
    tl.store(chunk_matrices, inverted(tl.where(j < i, tl.dot(keys, undecayed.T), 0.0) * beta, CHUNK) * beta.T)


@triton.jit
def _advance(
    matrix: tl.tensor,
    tiles: tl.tensor,
    chunk_matrices: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    group: tl.tensor,
    value: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Write one group's outputs, and return its updates [values, CHUNK]."""
    DIM: tl.constexpr = matrix.shape[1]
    head = tl.program_id(1)
    i = tl.arange(0, CHUNK)[:, None]
    key = tl.arange(0, DIM)[None, :]
    unit = (head + number * HEADS).to(tl.int64)
    tiles += unit * (TILES * CHUNK * DIM) + i * DIM
    queries = tl.load(tiles + QUERIES * CHUNK * DIM + key)
    keys = tl.load(tiles + KEYS * CHUNK * DIM + key)
    values = tl.load(tiles + VALUES * CHUNK * DIM + value[None, :])
    chunk_matrices += unit * (2 * CHUNK * CHUNK) + i * CHUNK + tl.arange(0, CHUNK)[None, :]
    inverse = tl.load(chunk_matrices)
    qk = tl.load(chunk_matrices + CHUNK * CHUNK)
    rounded = matrix.to(keys.dtype)
    updates = tl.dot((values.T - tl.dot(rounded, keys.T)).to(keys.dtype), inverse.T).to(keys.dtype)
    result = tl.dot(updates, qk.T, tl.dot(rounded, queries.T))
    row = (i + number * group).to(tl.int64)
    tl.store(out + (row * HEADS + head) * DIM + value[None, :], result.T, i < group)
    return updates


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _recur(
    tiles: tl.tensor,
    chunk_matrices: tl.tensor,
    chunk_decays: tl.tensor,
    counts: tl.tensor,
    matrices: tl.tensor,
    pending_keys: tl.tensor,
    pending_updates: tl.tensor,
    pending_decays: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    group: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """VALUE_TILE values of one head's matrix, through all of a request's groups.

    The programs of its first group do that.
    """
    WIDTH: tl.constexpr = HEADS * DIM
    value = tl.program_id(0) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    head = tl.program_id(1)
    number = tl.program_id(2)
    i, key = tl.arange(0, CHUNK)[:, None], tl.arange(0, DIM)[None, :]
    release()
    wait()
    slot = tl.load(slots + number).to(tl.int64)
    position = tl.load(positions + number * group)
    if (position < 0) | (tl.load(slots + number - 1, number > 0, -1) == slot):
        return
    count = tl.load(counts + number)
    pending = slot * CHUNK * WIDTH + head * DIM
    last_decay = tl.load(pending_decays + pending + (count - 1) * WIDTH + key, count > 0, 0.0)
    pending += i * WIDTH
    keys = tl.load(pending_keys + pending + key, i < count, 0.0)
    keys = (keys * tl.exp(last_decay - tl.load(pending_decays + pending + key, i < count, 0.0))).to(keys.dtype)
    pending_updates += pending + value[None, :]
    matrices += ((slot * HEADS + head) * DIM + value[:, None]) * DIM + key
    matrix = tl.load(matrices, position > 0, 0.0) * tl.exp(last_decay)
    matrix = tl.dot(tl.load(pending_updates, i < count, 0.0).T, keys, matrix)

    last = number + count_groups(slots, slot, number + 1, groups)
    for n in range(number, last):
        unit = (head + n * HEADS).to(tl.int64)
        keys_to_end = tl.load(tiles + (unit * TILES + KEYS_TO_END) * (CHUNK * DIM) + i * DIM + key)
        updates = _advance(matrix, tiles, chunk_matrices, out, n, CHUNK, value, HEADS)
        matrix = tl.dot(updates, keys_to_end, matrix * tl.load(chunk_decays + unit * DIM + key))
    still_pending = count_still_pending(count, group)
    if still_pending == 0:
        tl.store(matrices, matrix)
    updates = _advance(matrix, tiles, chunk_matrices, out, last, group, value, HEADS)
    tl.store(pending_updates + still_pending * WIDTH, updates.T, i < group)


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _remember(
    qkv: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    counts: tl.tensor,
    last_keys: tl.tensor,
    last_decays: tl.tensor,
    starts: tl.tensor,
    pending_keys: tl.tensor,
    pending_decays: tl.tensor,
    conv_state: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """For one group and head, write the state that the kernels before this one were still reading."""
    WIDTH: tl.constexpr = HEADS * DIM
    number = tl.program_id(0)
    head = tl.program_id(1)
    i = tl.arange(0, CHUNK)[:, None]
    row = number.to(tl.int64) * group + i
    channel = head * DIM + tl.arange(0, DIM)[None, :]
    release()
    wait()
    slot = tl.load(slots + number).to(tl.int64)
    first = tl.load(positions + number * group)
    if (first < 0) | (tl.load(slots + number + 2, number + 2 < groups, -1) == slot):
        return
    continued = tl.load(slots + number + 1, number + 1 < groups, -1) == slot
    live = tl.load(positions + row, i < group, -1) >= 0
    # Only groups of CHUNK rows are continued.
    recent = live & (tl.load(positions + row + CHUNK, continued & live, -1) < 0)
    for section in range(3):
        inputs = load_total(qkv + row * row_stride + section * WIDTH + channel, part_stride, recent, PARTS)
        tl.store(conv_state + ((slot * CHUNK + (first + i) % CHUNK) * 3 + section) * WIDTH + channel, inputs, recent)
    if not continued:
        still_pending = count_still_pending(tl.load(counts + number), group)
        source = row * WIDTH + channel
        target = (slot * CHUNK + still_pending + i) * WIDTH + channel
        tl.store(pending_keys + target, tl.load(last_keys + source, i < group), i < group)
        tl.store(pending_decays + target, tl.load(last_decays + source, i < group), i < group)
        tl.store(starts + slot * HEADS + head, first, still_pending == 0)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def _finish(
    heads: tl.tensor,
    gates: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    up: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Norm and gate BLOCK channels of ROWS rows."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    block = tl.program_id(1)
    channel = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    key = tl.arange(0, DIM)[None, :]
    in_batch, inside = (row < rows)[:, None], channel < WIDTH
    release()
    wait()
    live = tl.load(positions + row[:, None], in_batch, -1) >= 0
    x = tl.load(heads + row[:, None] * WIDTH + channel, in_batch & inside, 0.0)
    weights = tl.load(up + (WIDTH + channel.T) * DIM + key, inside.T, 0.0)
    gate = _projected(gates + row[:, None].to(tl.int64) * row_stride + DIM + key, part_stride, in_batch, weights, PARTS)
    x = x.to(tl.float32).reshape(ROWS, BLOCK // DIM, DIM) * DIM**-0.5  # The queries' scale comes in here.
    x = (x * tl.rsqrt(tl.sum(x * x, 2) / DIM + eps)[:, :, None]).reshape(ROWS, BLOCK)
    x *= tl.load(gain + channel % DIM).to(tl.float32) * tl.sigmoid(gate)
    store_activation(values, codes, scales, tl.where(live, x, 0.0), row, block, row < rows, rows, WIDTH)


def _macros(qkv: Terms, gates: Terms, weights: KDAWeights, **more: int) -> tuple[tuple[str, int], ...]:
    sizes = dict(CHUNK=CHUNK.value, TAPS=len(weights.taps), HEADS=len(weights.rate), **more)
    return tuple((sizes | terms_macros("QKV", qkv) | terms_macros("GATES", gates)).items())


def _requests_per_block(requests: int, heads: int, group: int) -> int:
    """For kda_decode.cu: the fewest for which all blocks fit in one wave, with two blocks on each multiprocessor."""
    most = min(8, 20 // group)  # For two blocks' shared memory.
    return min(most, triton.cdiv(requests, max(1, 2 * SMS // heads)))


def _decode(qkv: Terms, gates: Terms, weights: KDAWeights, state: Recurrent, batch: Batch, result: Activation) -> None:
    requests = len(batch.slots)
    heads = len(weights.rate)
    group = batch.group
    block_requests = _requests_per_block(requests, heads, group)
    macros = _macros(qkv, gates, weights, GROUP=group, REQUESTS=block_requests)
    shared_bytes = 272 + block_requests * (5120 + 4276 * group + 8 * group**2)  # The source asserts that it is enough.
    Program("kda_decode.cu", 256, shared_bytes, macros).launch(
        "decode", triton.cdiv(requests, block_requests) * heads, qkv, gates,
        weights.taps, weights.up, weights.rate, weights.shift, float(weights.lower_bound),
        weights.norm.weight, float(weights.norm.eps),
        *state, len(state.matrix), batch.slots, batch.positions, *result, requests,
    )  # fmt: skip


def _recur_on_hopper(prepared: Prepared, state: Recurrent, batch: Batch, out: Tensor) -> None:
    groups, heads = prepared.tiles.shape[:2]
    macros = ("CHUNK", CHUNK.value), ("HEADS", heads), ("STAGES", STAGES)
    program = Program("kda_recur.cu", 32 * CONSUMER_WARPS + 64, STAGES * (15360 + 512 * CONSUMER_WARPS), macros)
    sets = min(groups, triton.cdiv(max(groups, 512), 32) | 1)  # Odd, so that requests of one length spread out.
    program.launch(
        "recur", sets * heads * 8 // CONSUMER_WARPS, *prepared,
        state.matrix, state.keys, state.updates, state.decays,
        batch.slots, batch.positions, out, groups,
    )  # fmt: skip


def kimi_delta(qkv: Terms, gates: Terms, weights: KDAWeights, state: Recurrent, batch: Batch, fp8: bool) -> Activation:
    heads, dim = state.keys.shape[2:]
    check_dim(dim)
    rows, group, groups = len(qkv), batch.group, len(batch.slots)
    result = empty_activation(rows, heads * dim, weights.taps.dtype, qkv.device, fp8)
    tuned = dim == 128 and gpu().hopper_kernels
    if tuned and group <= 8:
        _decode(qkv, gates, weights, state, batch, result)
        return result

    prepared = Prepared(
        tiles=weights.taps.new_empty(groups, heads, TILES.value, CHUNK.value, dim),
        chunk_matrices=weights.taps.new_empty(groups, heads, 2, CHUNK.value, CHUNK.value),
        chunk_decays=state.decays.new_empty(groups, heads, dim),
        counts=torch.empty_like(batch.slots),
    )
    last_keys = torch.empty_like(result.values)
    last_decays = state.decays.new_empty(rows, heads * dim)
    unnormed = torch.empty_like(result.values)
    if tuned and group == CHUNK.value:
        macros = _macros(qkv, gates, weights)
        Program("kda_prepare.cu", 32 * GROUPS_PER_BLOCK, 12544 * GROUPS_PER_BLOCK, macros).launch(
            "prepare", triton.cdiv(groups, GROUPS_PER_BLOCK) * heads, qkv, gates,
            weights.taps, weights.up, weights.rate, weights.shift, float(weights.lower_bound),
            state.start, state.inputs, batch.slots, batch.positions,
            *prepared, last_keys, last_decays, groups,
        )  # fmt: skip
        _recur_on_hopper(prepared, state, batch, unnormed)
    else:
        launch(
            _prepare, (groups, heads), *strided(qkv), *strided(gates),
            taps=weights.taps, up=weights.up, rates=weights.rate, shifts=weights.shift,
            lower_bound=float(weights.lower_bound),
            starts=state.start, pending_decays=state.decays, conv_state=state.inputs,
            slots=batch.slots, positions=batch.positions, group=group, groups=groups,
            **prepared._asdict(), last_keys=last_keys, last_decays=last_decays,
            QKV_PARTS=qkv.shape[1], GATES_PARTS=gates.shape[1], HEADS=heads, DIM=dim, TAPS=len(weights.taps),
        )  # fmt: skip
        value_tile = min(64, dim)
        launch(
            _recur, (dim // value_tile, heads, groups), *prepared,
            matrices=state.matrix, pending_keys=state.keys, pending_updates=state.updates, pending_decays=state.decays,
            slots=batch.slots, positions=batch.positions, group=group, groups=groups,
            out=unnormed,
            HEADS=heads, DIM=dim, VALUE_TILE=value_tile,
            num_stages=3,
        )  # fmt: skip
    launch(
        _remember, (groups, heads), *strided(qkv), prepared.counts, last_keys, last_decays,
        starts=state.start, pending_keys=state.keys, pending_decays=state.decays, conv_state=state.inputs,
        slots=batch.slots, positions=batch.positions, group=group, groups=groups,
        PARTS=qkv.shape[1], HEADS=heads, DIM=dim,
    )  # fmt: skip
    row_tile = 64
    launch(
        _finish, (triton.cdiv(rows, row_tile), triton.cdiv(heads * dim, tensors.BLOCK)), unnormed, *strided(gates),
        up=weights.up, gain=weights.norm.weight, eps=float(weights.norm.eps),
        positions=batch.positions, rows=rows,
        values=result.values, codes=result.codes, scales=result.scales,
        PARTS=gates.shape[1], WIDTH=heads * dim, DIM=dim, ROWS=row_tile,
        num_warps=8,
    )  # fmt: skip
    return result
