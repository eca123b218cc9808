"""KDA in four launches: prepare, recur, remember and finish.

On Hopper, with heads of 128, a prefill's first two are kda_prepare.cu and kda_recur.cu, and decode is kda_decode.cu.

Within a group of rows, let G be the running sum of the decays' logarithms, and S the matrix before it. The group's
updates U solve (I + beta A) U = beta (V - (K exp G) S), where A holds the decayed overlaps of each key with the earlier
ones. `_prepare` inverts that for all groups at once, and only the recurrence takes the groups in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops import tensors
from braid.ops.deltanet import Recurrent
from braid.ops.kda import KDAWeights
from braid.ops.kernels.deltanet import KEPT, check_dim, count_groups, count_still_pending, inverted, terms_macros
from braid.ops.kernels.launch import SMS, gpu, launch, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import BLOCK, empty_activation, load_total, store_activation
from braid.ops.tensors import Activation, Batch, Terms

# What `_prepare` leaves for each group and head, as tiles of [KEPT, dim] in the model's dtype. The queries and keys
# are decayed from the group's start to their row, and the late keys from their row to the group's end.
QUERIES, KEYS, LATE_KEYS, VALUES, TILES = map(tl.constexpr, range(5))

GROUPS_A_BLOCK = 4  # Of kda_prepare.cu.
SOLVERS, STAGES = 2, 12  # Of kda_recur.cu. With so many stages, each block has a multiprocessor to itself.


@triton.jit
def _convolved(
    qkv: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    taps: tl.tensor,
    position: tl.tensor,
    follows: tl.tensor,
    kept: tl.tensor,
    channel: tl.tensor,
    PARTS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """SiLU of the causal convolution for the group at `qkv`. Earlier rows are there if it `follows`, or else `kept`."""
    i = tl.arange(0, KEPT)[:, None]
    total = tl.zeros((KEPT, channel.shape[1]), tl.float32)
    for back in tl.static_range(TAPS):
        here, exists = follows | (i >= back), position >= back
        fresh = load_total(qkv + (i - back) * row_stride + channel, part_stride, exists & here, PARTS)
        old = tl.load(kept + (position - back) % KEPT * CHANNELS + channel, exists & ~here, 0.0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel).to(tl.float32)
        total += tl.where(here, fresh.to(old.dtype), old).to(tl.float32) * tap
    return total * tl.sigmoid(total)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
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
    kept: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    couplings: tl.tensor,
    remaining: tl.tensor,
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
    i, j, key = tl.arange(0, KEPT)[:, None], tl.arange(0, KEPT)[None, :], tl.arange(0, DIM)[None, :]
    top, channel = number.to(tl.int64) * group, head * DIM + key
    release()
    wait()
    first, position = tl.load(positions + top), tl.load(positions + top + i, i < group, -1)
    slot = tl.load(slots + number).to(tl.int64)
    follows = tl.load(slots + number - 1, number > 0, -1) == slot
    continued = tl.load(slots + number + 1, number + 1 < groups, -1) == slot
    if first < 0:
        return
    live = position >= 0

    gates += top * gates_row + i * gates_row
    step = tl.where(live, tl.sigmoid(load_total(gates + 2 * DIM + head, gates_part, live, GATES_PARTS)), 0.0)
    forget = _projected(gates + key, gates_part, live, tl.load(up + channel.T * DIM + key), GATES_PARTS)
    forget = (forget + tl.load(shifts + channel)) * tl.load(rates + head)
    each = tl.where(live, lower_bound * tl.sigmoid(forget), 0.0)
    decay = tl.cumsum(each, 0)

    source = qkv + top * qkv_row, qkv_row, qkv_part, taps, position, follows, kept + slot * (KEPT * 3 * WIDTH)
    q = _unit(_convolved(*source, channel, QKV_PARTS, TAPS, 3 * WIDTH))
    k = _unit(_convolved(*source, WIDTH + channel, QKV_PARTS, TAPS, 3 * WIDTH))
    v = _convolved(*source, 2 * WIDTH + channel, QKV_PARTS, TAPS, 3 * WIDTH)
    unit = (number * HEADS + head).to(tl.int64)
    tiles += unit * (TILES * KEPT * DIM) + (i * DIM + key)
    tl.store(tiles + VALUES * KEPT * DIM, v)

    count = tl.load(starts + slot * HEADS + head, (first > 0) & ~follows, first)
    count = tl.minimum(tl.maximum(first - count, 0), KEPT)  # A benchmark starts deep in a context that it skipped.
    tl.store(counts + number, count, head == 0)
    if not continued:
        stay = count_still_pending(count, group)
        before = tl.load(pending_decays + (slot * KEPT + stay - 1) * WIDTH + channel, stay > 0, 0.0)
        tl.store(last_keys + (top + i) * WIDTH + channel, k, i < group)
        tl.store(last_decays + (top + i) * WIDTH + channel, before + decay, i < group)

    left, left_at_end = tl.exp(decay), tl.exp(tl.sum(each, 0))[None, :]
    queries, keys, undecayed = q * left, k * left, k * tl.exp(-decay)  # `LOWEST_DECAY` keeps these in range.
    tl.store(tiles + QUERIES * KEPT * DIM, queries)
    tl.store(tiles + KEYS * KEPT * DIM, keys)
    tl.store(tiles + LATE_KEYS * KEPT * DIM, undecayed * left_at_end)
    tl.store(remaining + unit * DIM + key, left_at_end)
    couplings += unit * (2 * KEPT * KEPT) + (i * KEPT + j)
    tl.store(couplings + KEPT * KEPT, tl.where(j <= i, tl.dot(queries, undecayed.T), 0.0))
    tl.store(couplings, inverted(tl.where(j < i, tl.dot(keys, undecayed.T), 0.0) * step, KEPT) * step.T)


@triton.jit
def _advance(
    matrix: tl.tensor,
    tiles: tl.tensor,
    couplings: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    group: tl.tensor,
    value: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Write one group's outputs, and return its updates [values, KEPT]."""
    DIM: tl.constexpr = matrix.shape[1]
    head, i, key = tl.program_id(1), tl.arange(0, KEPT)[:, None], tl.arange(0, DIM)[None, :]
    unit = (head + number * HEADS).to(tl.int64)
    tiles += unit * (TILES * KEPT * DIM) + i * DIM
    queries, keys = tl.load(tiles + QUERIES * KEPT * DIM + key), tl.load(tiles + KEYS * KEPT * DIM + key)
    values = tl.load(tiles + VALUES * KEPT * DIM + value[None, :])
    couplings += unit * (2 * KEPT * KEPT) + i * KEPT + tl.arange(0, KEPT)[None, :]
    inverse, reading = tl.load(couplings), tl.load(couplings + KEPT * KEPT)
    rounded = matrix.to(keys.dtype)
    updates = tl.dot((values.T - tl.dot(rounded, keys.T)).to(keys.dtype), inverse.T).to(keys.dtype)
    result = tl.dot(updates, reading.T, tl.dot(rounded, queries.T))
    row = (i + number * group).to(tl.int64)
    tl.store(out + (row * HEADS + head) * DIM + value[None, :], result.T, i < group)
    return updates


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _recur(
    tiles: tl.tensor,
    couplings: tl.tensor,
    remaining: tl.tensor,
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
    SPLIT: tl.constexpr,
) -> None:
    """SPLIT values of one head's matrix, through all of a request's groups. The programs of its first group do that."""
    WIDTH: tl.constexpr = HEADS * DIM
    value, head, number = tl.program_id(0) * SPLIT + tl.arange(0, SPLIT), tl.program_id(1), tl.program_id(2)
    i, key = tl.arange(0, KEPT)[:, None], tl.arange(0, DIM)[None, :]
    release()
    wait()
    slot, position = tl.load(slots + number).to(tl.int64), tl.load(positions + number * group)
    if (position < 0) | (tl.load(slots + number - 1, number > 0, -1) == slot):
        return
    count = tl.load(counts + number)
    pending = slot * KEPT * WIDTH + head * DIM
    whole = tl.load(pending_decays + pending + (count - 1) * WIDTH + key, count > 0, 0.0)
    pending += i * WIDTH
    keys = tl.load(pending_keys + pending + key, i < count, 0.0)
    keys = (keys * tl.exp(whole - tl.load(pending_decays + pending + key, i < count, 0.0))).to(keys.dtype)
    pending_updates += pending + value[None, :]
    matrices += ((slot * HEADS + head) * DIM + value[:, None]) * DIM + key
    matrix = tl.load(matrices, position > 0, 0.0) * tl.exp(whole)
    matrix = tl.dot(tl.load(pending_updates, i < count, 0.0).T, keys, matrix)

    last = number + count_groups(slots, slot, number + 1, groups)
    for n in range(number, last):
        unit = (head + n * HEADS).to(tl.int64)
        late_keys = tl.load(tiles + (unit * TILES + LATE_KEYS) * (KEPT * DIM) + i * DIM + key)
        updates = _advance(matrix, tiles, couplings, out, n, KEPT, value, HEADS)
        matrix = tl.dot(updates, late_keys, matrix * tl.load(remaining + unit * DIM + key))
    stay = count_still_pending(count, group)
    if stay == 0:
        tl.store(matrices, matrix)
    updates = _advance(matrix, tiles, couplings, out, last, group, value, HEADS)
    tl.store(pending_updates + stay * WIDTH, updates.T, i < group)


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
    kept: tl.tensor,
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
    number, head, i = tl.program_id(0), tl.program_id(1), tl.arange(0, KEPT)[:, None]
    row, channel = number.to(tl.int64) * group + i, head * DIM + tl.arange(0, DIM)[None, :]
    release()
    wait()
    slot, first = tl.load(slots + number).to(tl.int64), tl.load(positions + number * group)
    if (first < 0) | (tl.load(slots + number + 2, number + 2 < groups, -1) == slot):
        return
    continued = tl.load(slots + number + 1, number + 1 < groups, -1) == slot
    live = tl.load(positions + row, i < group, -1) >= 0
    recent = live & (tl.load(positions + row + KEPT, continued & live, -1) < 0)  # Only groups of KEPT are continued.
    for section in range(3):
        inputs = load_total(qkv + row * row_stride + section * WIDTH + channel, part_stride, recent, PARTS)
        tl.store(kept + ((slot * KEPT + (first + i) % KEPT) * 3 + section) * WIDTH + channel, inputs, recent)
    if not continued:
        stay = count_still_pending(tl.load(counts + number), group)
        source, target = row * WIDTH + channel, (slot * KEPT + stay + i) * WIDTH + channel
        tl.store(pending_keys + target, tl.load(last_keys + source, i < group), i < group)
        tl.store(pending_decays + target, tl.load(last_decays + source, i < group), i < group)
        tl.store(starts + slot * HEADS + head, first, stay == 0)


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
    row, block = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    channel, key = block * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, DIM)[None, :]
    held, inside = (row < rows)[:, None], channel < WIDTH
    release()
    wait()
    live = tl.load(positions + row[:, None], held, -1) >= 0
    x = tl.load(heads + row[:, None] * WIDTH + channel, held & inside, 0.0)
    weights = tl.load(up + (WIDTH + channel.T) * DIM + key, inside.T, 0.0)
    gate = _projected(gates + row[:, None].to(tl.int64) * row_stride + DIM + key, part_stride, held, weights, PARTS)
    x = x.to(tl.float32).reshape(ROWS, BLOCK // DIM, DIM) * DIM**-0.5  # The queries' scale comes in here.
    x = (x * tl.rsqrt(tl.sum(x * x, 2) / DIM + eps)[:, :, None]).reshape(ROWS, BLOCK)
    x *= tl.load(gain + channel % DIM).to(tl.float32) * tl.sigmoid(gate)
    store_activation(values, codes, scales, tl.where(live, x, 0.0), row, block, row < rows, rows, WIDTH)


def _macros(qkv: Terms, gates: Terms, weights: KDAWeights, **more: int) -> tuple[tuple[str, int], ...]:
    sizes = dict(KEPT=KEPT.value, TAPS=len(weights.taps), HEADS=len(weights.rate), **more)
    return tuple((sizes | terms_macros("QKV", qkv) | terms_macros("GATES", gates)).items())


def _requests_per_block(requests: int, heads: int, group: int) -> int:
    """For kda_decode.cu: the fewest for which all blocks fit in one wave, with two blocks on each multiprocessor."""
    most = min(8, 20 // group)  # For two blocks' shared memory.
    return min(most, triton.cdiv(requests, max(1, 2 * SMS // heads)))


def _recur_on_hopper(arguments: tuple[Tensor, ...], groups: int, heads: int) -> None:
    macros = ("KEPT", KEPT.value), ("HEADS", heads), ("STAGES", STAGES)
    program = Program("kda_recur.cu", 32 * SOLVERS + 64, STAGES * (15360 + 512 * SOLVERS), macros)
    shares = min(groups, triton.cdiv(max(groups, 512), 32) | 1)  # Odd, so that requests of one length spread out.
    program.launch("recur", shares * heads * 8 // SOLVERS, *arguments, groups)


def kimi_delta(qkv: Terms, gates: Terms, weights: KDAWeights, state: Recurrent, batch: Batch, fp8: bool) -> Activation:
    heads, dim = state.keys.shape[2:]
    check_dim(dim)
    rows, group, groups = len(qkv), batch.group, len(batch.slots)
    result = empty_activation(rows, heads * dim, weights.taps.dtype, qkv.device, fp8)
    projecting = weights.taps, weights.up, weights.rate, weights.shift, float(weights.lower_bound)
    norm = weights.norm.weight, float(weights.norm.eps)
    where = batch.slots, batch.positions
    tuned = dim == 128 and gpu().hopper_kernels
    if tuned and group <= 8:
        each = _requests_per_block(groups, heads, group)
        macros = _macros(qkv, gates, weights, GROUP=group, REQUESTS=each)
        program = Program("kda_decode.cu", 256, 272 + each * (5120 + 4276 * group + 8 * group**2), macros)
        operands = qkv, gates, *projecting, *norm, *state, len(state.matrix), *where
        program.launch("decode", triton.cdiv(groups, each) * heads, *operands, *result, groups)
        return result

    tiles = weights.taps.new_empty(groups, heads, TILES.value, KEPT.value, dim)
    couplings = weights.taps.new_empty(groups, heads, 2, KEPT.value, KEPT.value)
    remaining = state.decays.new_empty(groups, heads, dim)
    counts = torch.empty_like(batch.slots)
    prepared = tiles, couplings, remaining, counts
    last = torch.empty_like(result.values), state.decays.new_empty(rows, heads * dim)
    unnormed = torch.empty_like(result.values)
    qkv_terms, gates_terms = ((terms, *terms.stride()[:2]) for terms in (qkv, gates))
    recurring = *prepared, state.matrix, state.keys, state.updates, state.decays, *where, unnormed
    if tuned and group == KEPT.value:
        program = Program("kda_prepare.cu", 32 * GROUPS_A_BLOCK, 12544 * GROUPS_A_BLOCK, _macros(qkv, gates, weights))
        inputs = qkv, gates, *projecting, state.start, state.inputs, *where
        program.launch("prepare", triton.cdiv(groups, GROUPS_A_BLOCK) * heads, *inputs, *prepared, *last, groups)
        _recur_on_hopper(recurring, groups, heads)
    else:
        remembered = state.start, state.decays, state.inputs
        arguments = *qkv_terms, *gates_terms, *projecting, *remembered, *where, *prepared, *last, group, groups
        launch(_prepare, (groups, heads), *arguments, qkv.shape[1], gates.shape[1], heads, dim, len(weights.taps))
        split = min(64, dim)
        launch(_recur, (dim // split, heads, groups), *recurring, groups, group, heads, dim, split, num_stages=3)

    written = state.start, state.keys, state.decays, state.inputs
    arguments = *qkv_terms, counts, *last, *written, *where, group, groups
    launch(_remember, (groups, heads), *arguments, qkv.shape[1], heads, dim)

    row_tile = 64
    grid = triton.cdiv(rows, row_tile), triton.cdiv(heads * dim, tensors.BLOCK)
    arguments = unnormed, *gates_terms, weights.up, *norm, batch.positions, *result, rows
    launch(_finish, grid, *arguments, gates.shape[1], heads * dim, dim, row_tile, num_warps=8)
    return result
