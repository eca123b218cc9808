"""Gated DeltaNet. Decode with heads of 128 is deltanet.cu, and all else these four launches: convolve; couple a
group's rows; run through the groups; gate and remember.

Within a group the delta rule is a triangular system. With its inverse at hand, a group costs the matrix four small
GEMMs, and only those are sequential.
"""

import torch
import triton
import triton.language as tl

from braid.config import PREFILL_GROUP, ConfigError
from braid.ops import deltanet
from braid.ops.deltanet import DeltaWeights, Recurrent
from braid.ops.kernels.launch import gpu, launch, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import BLOCK, empty_activation, load_total, store_activation
from braid.ops.tensors import Activation, Batch, Terms

KEPT = tl.constexpr(deltanet.KEPT)
SPAN = tl.constexpr(1024)  # Channels for one program of `_finish`.


def check_dim(dim: int) -> None:
    if dim not in (16, 32, 64, 128):
        raise ConfigError(f"the GPU kernels need linear attention heads of 16, 32, 64 or 128 channels, not {dim}")


def terms_macros(name: str, terms: Terms) -> dict[str, int]:
    """The layout of `terms`, for `Terms` in delta_rule.cu."""
    sizes = dict(PARTS=terms.shape[1], BYTES=terms.element_size(), ROW=terms.stride(0), PART=terms.stride(1))
    return {f"{name}_{size}": value for size, value in sizes.items()}


@triton.jit
def count_still_pending(count: tl.tensor, group: tl.tensor) -> tl.tensor:
    """How many of `count` pending rows stay pending: all, if a group fits after them."""
    return tl.where((count > 0) & (count + group <= KEPT), count, 0)


@triton.jit
def count_groups(slots: tl.tensor, slot: tl.tensor, first: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """How many of the groups from `first` on belong to `slot`."""
    count = 0
    for start in range(first, groups, 512):
        later = start + tl.arange(0, 512)
        count += tl.sum((tl.load(slots + later, later < groups, -1) == slot).to(tl.int32))
    return count


@triton.jit
def inverted(overlap: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The inverse of I + overlap, which is zero but below the diagonal of its first ROWS rows.

    It doubles diagonal blocks. A power series would cancel badly when keys repeat.
    """
    below, across = tl.arange(0, KEPT)[:, None], tl.arange(0, KEPT)[None, :]
    inverse = tl.where(below == across, 1.0, tl.where(below ^ across == 1, -overlap, 0.0))
    for level in tl.static_range(1, 4):
        if 1 << level < ROWS:
            corner = tl.where((below ^ across) >> level == 1, overlap, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corner), inverse)
    return inverse


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["slots", "positions"])
def _convolve(
    x: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    taps: tl.tensor,
    kept: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    group: tl.tensor,
    PARTS: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One head of queries, keys or values for one group, and the count of pending rows that the group follows."""
    number, head, i = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)[:, None]
    row, channel = number.to(tl.int64) * group + i, head * DIM + tl.arange(0, DIM)[None, :]
    wait()
    release()
    slot, position = tl.load(slots + number), tl.load(positions + row, i < group, -1)
    continued = tl.load(slots + number - 1, number > 0, -1) == slot
    first, start = tl.load(positions + number * group), tl.load(starts + slot * (CHANNELS // DIM - 2 * KEY_HEADS))
    kept += slot.to(tl.int64) * KEPT * CHANNELS + channel
    total = tl.zeros((ROWS, DIM), tl.float32)
    for back in tl.static_range(TAPS):
        here, exists = (i >= back) | continued, position >= back
        fresh = load_total(x + (row - back) * row_stride + channel, part_stride, exists & here, PARTS)
        old = tl.load(kept + (position - back) % KEPT * CHANNELS, exists & ~here, 0.0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel).to(tl.float32)
        total += tl.where(here, fresh.to(old.dtype), old).to(tl.float32) * tap
    total *= tl.sigmoid(total)
    if head < 2 * KEY_HEADS:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(out + row * CHANNELS + channel, total, i < group)
    tl.store(counts + number, tl.where((first > 0) & ~continued, first - start, 0), head == 0)


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["positions"])
def _couple(
    mixed: tl.tensor,
    ab: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    rate: tl.tensor,
    shift: tl.tensor,
    positions: tl.tensor,
    couplings: tl.tensor,
    decays: tl.tensor,
    group: tl.tensor,
    PARTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For one group and head: the running decay, the map from errors to updates, and that from updates to outputs.

    Before it waits, it reads its weights.
    """
    number, head, i = tl.program_id(0), tl.program_id(1), tl.arange(0, KEPT)
    row, below, across = number * group + i, i[:, None], i[None, :]
    slope, offset = tl.load(rate + head), tl.load(shift + head)
    wait()
    release()
    live = tl.load(positions + row, i < group, -1) >= 0
    mixed += (row[:, None] * (2 * KEY_HEADS + HEADS) + head // (HEADS // KEY_HEADS)) * DIM + tl.arange(0, DIM)[None, :]
    q, k = tl.load(mixed, (i < group)[:, None], 0.0), tl.load(mixed + KEY_HEADS * DIM, (i < group)[:, None], 0.0)
    a = load_total(ab + row * row_stride + head, part_stride, i < group, PARTS) + offset
    b = load_total(ab + row * row_stride + HEADS + head, part_stride, i < group, PARTS)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    decay, step = tl.cumsum(tl.where(live, slope * softplus, 0.0), 0), tl.where(live, tl.sigmoid(b), 0.0)
    between = tl.where(below >= across, tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0)), 0.0)
    overlap = tl.where(below > across, tl.dot(k, k.T) * between * step[:, None], 0.0)
    inverse = inverted(overlap, ROWS)
    couplings += (number * HEADS + head) * 2 * KEPT * KEPT + below * KEPT + across
    tl.store(couplings, inverse * step[None, :])
    tl.store(couplings + KEPT * KEPT, tl.dot(q, k.T) * between)
    tl.store(decays + (number * HEADS + head) * KEPT + i, decay)


@triton.jit
def _apply(matrix: tl.tensor, updates: tl.tensor, keys: tl.tensor, decay: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The matrix [values, keys] after the first `count` of a group's updates [values, KEPT]."""
    i = tl.arange(0, KEPT)
    whole = tl.sum(tl.where(i == count - 1, decay, 0.0))
    left = tl.where(i < count, tl.exp(tl.minimum(whole - decay, 0.0)), 0.0)
    return tl.dot((updates * left[None, :]).to(keys.dtype), keys, matrix * tl.exp(whole))


@triton.jit
def _advance(
    matrix: tl.tensor,
    mixed: tl.tensor,
    couplings: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    group: tl.tensor,
    value: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Write one group's outputs, and return its updates, keys and decay."""
    DIM: tl.constexpr = matrix.shape[1]
    head, i = tl.program_id(1), tl.arange(0, KEPT)
    row, held = (i + number * group)[:, None], (i < group)[:, None]
    mixed += row * (2 * KEY_HEADS + HEADS) * DIM
    query = mixed + head // (HEADS // KEY_HEADS) * DIM + tl.arange(0, DIM)[None, :]
    q, k = tl.load(query, held, 0.0), tl.load(query + KEY_HEADS * DIM, held, 0.0)
    v = tl.load(mixed + (2 * KEY_HEADS + head) * DIM + value[None, :], held, 0.0)
    couplings += (number * HEADS + head) * 2 * KEPT * KEPT + i[:, None] * KEPT + i[None, :]
    inverse, reading = tl.load(couplings), tl.load(couplings + KEPT * KEPT)
    decay = tl.load(decays + (number * HEADS + head) * KEPT + i)
    rounded, left = matrix.to(k.dtype), tl.exp(decay)[None, :]
    updates = tl.dot((v.T - tl.dot(rounded, k.T) * left).to(k.dtype), inverse.T)
    result = tl.dot(updates.to(k.dtype), reading.T, tl.dot(rounded, q.T) * left)
    tl.store(out + (row * HEADS + head) * DIM + value[None, :], result.T * DIM**-0.5, held)
    return updates, k, decay


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _recur(
    mixed: tl.tensor,
    couplings: tl.tensor,
    decays: tl.tensor,
    counts: tl.tensor,
    matrices: tl.tensor,
    pending_keys: tl.tensor,
    pending_updates: tl.tensor,
    pending_decays: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,
    PREFILL: tl.constexpr,
) -> None:
    """VALUES rows of one head's matrix, through all of a request's groups. The programs of its first group do that.

    Before it waits, it reads everything but the results of `_couple`, which releases only after it has waited itself.
    """
    release()
    value, head, number = tl.program_id(0) * VALUES + tl.arange(0, VALUES), tl.program_id(1), tl.program_id(2)
    i, key = tl.arange(0, KEPT), tl.arange(0, DIM)[None, :]
    slot, position = tl.load(slots + number).to(tl.int64), tl.load(positions + number * group)
    count = tl.load(counts + number, cache_modifier=".cg")
    if (position >= 0) & (tl.load(slots + number - 1, number > 0, -1) != slot):
        home = matrices + ((slot * HEADS + head) * DIM + value[:, None]) * DIM + key
        matrix = tl.load(home, position > 0, 0.0)
        kept = slot * KEPT + i
        pending = pending_updates + (kept[:, None] * HEADS + head) * DIM + value[None, :]
        taken = (i < count)[:, None]
        keys = tl.load(pending_keys + (kept[:, None] * HEADS + head) * DIM + key, taken, 0.0)
        decay = tl.load(pending_decays + kept * HEADS + head, i < count, 0.0)
        matrix = _apply(matrix, tl.load(pending, taken, 0.0).T, keys, decay, count)
        wait()
        last = number
        if PREFILL:
            last += count_groups(slots, slot, number + 1, groups)
            for n in range(number, last):
                updates, keys, decay = _advance(matrix, mixed, couplings, decays, out, n, KEPT, value, KEY_HEADS, HEADS)
                matrix = _apply(matrix, updates, keys, decay, KEPT)
        if count_still_pending(count, group) == 0:
            tl.store(home, matrix)
        updates, keys, decay = _advance(matrix, mixed, couplings, decays, out, last, group, value, KEY_HEADS, HEADS)
        tl.store(pending + count_still_pending(count, group) * HEADS * DIM, updates.T, (i < group)[:, None])
    else:
        wait()


@triton.jit(do_not_specialize=["group", "rows"], do_not_specialize_on_alignment=["slots", "positions"])
def _finish(
    x: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    mixed: tl.tensor,
    decays: tl.tensor,
    counts: tl.tensor,
    heads: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    starts: tl.tensor,
    pending_keys: tl.tensor,
    pending_decays: tl.tensor,
    kept: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Norm and gate SPAN of a row's outputs, and write what the kernels before this one were still reading.

    Before it waits, it reads its weights, the batch, the pending decays and the counts that `_convolve` wrote.
    """
    WIDTH: tl.constexpr = HEADS * DIM
    CHANNELS: tl.constexpr = 2 * KEYS + WIDTH
    release()
    row, first = tl.program_id(0), tl.program_id(1) * SPAN
    head, number = first // DIM + tl.arange(0, SPAN // DIM), row // group
    channel = head[:, None] * DIM + tl.arange(0, DIM)[None, :]
    weight = tl.load(gain + tl.arange(0, DIM)[None, :]).to(tl.float32)
    x += row.to(tl.int64) * row_stride + channel
    slot, position = tl.load(slots + number).to(tl.int64), tl.load(positions + row)
    stay = count_still_pending(tl.load(counts + number, cache_modifier=".cg"), group)
    last = tl.load(slots + number + 1, (number + 1) * group < rows, -1) != slot
    last &= tl.load(positions + number * group) >= 0
    overtaken = tl.load(positions + row + KEPT, row + KEPT < rows, -1) == position + KEPT
    overtaken &= tl.load(slots + (row + KEPT) // group, row + KEPT < rows, -1) == slot
    recent, place = (position >= 0) & ~overtaken & (channel < CHANNELS), slot * KEPT + stay + row % group
    before = tl.load(pending_decays + (slot * KEPT + stay - 1) * HEADS + head, (stay > 0) & (head < HEADS), 0.0)
    wait()  # As in `_recur`, what `_convolve` saw or wrote could be read at once.
    inputs = load_total(x, part_stride, recent, PARTS)
    key = head[:, None] // (WIDTH // KEYS) * DIM + tl.arange(0, DIM)[None, :]
    keys = tl.load(mixed + row * CHANNELS + KEYS + key, last & (channel < WIDTH))
    decay = tl.load(decays + (number * HEADS + head) * KEPT + row % group, last & (head < HEADS))
    if first < WIDTH:
        out = tl.load(heads + row * WIDTH + channel, (position >= 0) & (channel < WIDTH), 0.0).to(tl.float32)
        gate = load_total(x + CHANNELS, part_stride, channel < WIDTH, PARTS)
        out *= tl.rsqrt(tl.sum(out * out, 1) / DIM + eps)[:, None] * weight * gate * tl.sigmoid(gate)
        block = first // BLOCK + tl.arange(0, SPAN // BLOCK)
        store_activation(
            values, codes, scales, out.reshape(SPAN // BLOCK, BLOCK), row, block, block * BLOCK < WIDTH, rows, WIDTH
        )
    tl.store(kept + (slot * KEPT + position % KEPT) * CHANNELS + channel, inputs, recent)
    tl.store(pending_keys + place * WIDTH + channel, keys, last & (channel < WIDTH))
    tl.store(pending_decays + place * HEADS + head, before + decay, last & (head < HEADS))
    tl.store(starts + slot * HEADS + head, position, last & (place == slot * KEPT) & (head < HEADS))


def _decode(qkvz: Terms, ab: Terms, weights: DeltaWeights, state: Recurrent, batch: Batch, result: Activation) -> None:
    taps, channels = weights.taps.shape
    _, _, heads, dim = state.keys.shape
    key_heads, group = (channels // dim - heads) // 2, batch.group
    macros = dict(GROUP=group, KEPT=KEPT.value, TAPS=taps, HEADS=heads, KEY_HEADS=key_heads)
    macros |= terms_macros("X", qkvz) | terms_macros("AB", ab)
    inputs = qkvz, ab, weights.taps, weights.rate, weights.shift, weights.norm.weight, float(weights.norm.eps)
    program = Program("deltanet.cu", 256, 70208 + 864 * group, tuple(macros.items()))
    program.launch("decode", len(batch.slots) * heads, *inputs, *state, batch.slots, batch.positions, *result)


def delta_net(qkvz: Terms, ab: Terms, weights: DeltaWeights, state: Recurrent, batch: Batch, fp8: bool) -> Activation:
    rows, parts, _ = qkvz.shape
    taps, channels = weights.taps.shape
    _, _, heads, dim = state.keys.shape
    check_dim(dim)
    key_heads, group, groups = (channels // dim - heads) // 2, batch.group, len(batch.slots)
    result = empty_activation(rows, heads * dim, weights.taps.dtype, qkvz.device, fp8)
    prefill = group == PREFILL_GROUP
    if dim == 128 and group <= 8 and gpu().hopper_kernels:
        _decode(qkvz, ab, weights, state, batch, result)
        return result

    x = qkvz, *qkvz.stride()[:2]
    where = batch.slots, batch.positions
    tile = triton.next_power_of_2(group)
    mixed = weights.taps.new_empty(rows, channels)
    out = weights.taps.new_empty(rows, heads * dim)
    couplings = mixed.new_empty(groups, heads, 2, KEPT.value, KEPT.value)
    counts = torch.empty_like(batch.slots)
    decays = mixed.new_empty(groups, heads, KEPT.value, dtype=torch.float32)

    arguments = *x, weights.taps, state.inputs, state.start, *where, mixed, counts, group, parts, taps, key_heads
    launch(_convolve, (groups, channels // dim), *arguments, channels, dim, tile, num_warps=min(4, max(1, tile // 2)))

    gates = ab, *ab.stride()[:2], weights.rate, weights.shift
    sizes = group, ab.shape[1], key_heads, heads, dim, tile
    launch(_couple, (groups, heads), mixed, *gates, batch.positions, couplings, decays, *sizes, num_warps=1)

    values, pending = min(64, dim), (state.keys, state.updates, state.decays)
    arguments = mixed, couplings, decays, counts, state.matrix, *pending, *where, out, group, groups, key_heads, heads
    launch(_recur, (dim // values, heads, groups), *arguments, dim, values, prefill, num_stages=3 if prefill else 1)

    norm = weights.norm.weight, weights.norm.eps
    kept = state.start, state.keys, state.decays, state.inputs
    arguments = *x, mixed, decays, counts, out, *norm, *kept, *where, *result, group, rows
    launch(_finish, (rows, triton.cdiv(channels, SPAN.value)), *arguments, parts, key_heads * dim, heads, dim)
    return result
