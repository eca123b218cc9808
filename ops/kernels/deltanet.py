"""Gated DeltaNet. On Hopper, decode with heads of 128 is deltanet.cu. All else is four launches: convolve, solve,
recur and finish.

This is the chunked delta rule, with one group of rows as a chunk. A head's state is its `matrix` S, to which each row
adds its key times its update. A group's updates are U = T (V - K S), and its outputs Q S + QK U, both with the decays
applied. The two chunk matrices need no state, so only four small GEMMs a group are sequential:

- T is the inverse of I + beta A, times beta. A holds the overlaps: each key's dot products with the earlier keys.
- QK holds each query's dot products with the keys up to its own.

A request's last rows stay pending, outside the matrix, so that rejected drafts need no rollback: see `ops/deltanet.py`.
"""

import torch
import triton
import triton.language as tl

from braid.config import PREFILL_GROUP, ConfigError
from braid.ops import deltanet
from braid.ops.deltanet import DeltaWeights, Recurrent
from braid.ops.kernels.launch import gpu, launch, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tiles import BLOCK, empty_activation, load_total, store_activation, strided
from braid.ops.tensors import Activation, Batch, Terms

CHUNK = tl.constexpr(deltanet.CHUNK)  # The rows in a prefill's group, and the most that can be pending.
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
    return tl.where((count > 0) & (count + group <= CHUNK), count, 0)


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
    """The inverse of I + overlap, where `overlap` is strictly lower triangular and zero past its first ROWS rows.

    It inverts diagonal blocks of 2 rows, then of 4, 8 and 16. A power series would cancel badly when keys repeat.
    """
    i_row = tl.arange(0, CHUNK)[:, None]
    i_column = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i_row == i_column, 1.0, tl.where(i_row ^ i_column == 1, -overlap, 0.0))
    for level in tl.static_range(1, 4):
        if 1 << level < ROWS:
            corner = tl.where((i_row ^ i_column) >> level == 1, overlap, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corner), inverse)
    return inverse


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["slots", "positions"])
def _convolve(
    x: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    taps: tl.tensor,
    conv_state: tl.tensor,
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
    number = tl.program_id(0)
    head = tl.program_id(1)
    i = tl.arange(0, ROWS)[:, None]
    row = number.to(tl.int64) * group + i
    channel = head * DIM + tl.arange(0, DIM)[None, :]
    wait()
    release()
    slot = tl.load(slots + number)
    position = tl.load(positions + row, i < group, -1)
    follows = tl.load(slots + number - 1, number > 0, -1) == slot
    first = tl.load(positions + number * group)
    start = tl.load(starts + slot * (CHANNELS // DIM - 2 * KEY_HEADS))
    conv_state += slot.to(tl.int64) * CHUNK * CHANNELS + channel
    total = tl.zeros((ROWS, DIM), tl.float32)
    for back in tl.static_range(TAPS):
        here, exists = (i >= back) | follows, position >= back
        fresh = load_total(x + (row - back) * row_stride + channel, part_stride, exists & here, PARTS)
        old = tl.load(conv_state + (position - back) % CHUNK * CHANNELS, exists & ~here, 0.0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel).to(tl.float32)
        total += tl.where(here, fresh.to(old.dtype), old).to(tl.float32) * tap
    total *= tl.sigmoid(total)
    if head < 2 * KEY_HEADS:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(out + row * CHANNELS + channel, total, i < group)
    tl.store(counts + number, tl.where((first > 0) & ~follows, first - start, 0), head == 0)


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["positions"])
def _solve(
    mixed: tl.tensor,
    ab: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    rate: tl.tensor,
    shift: tl.tensor,
    positions: tl.tensor,
    chunk_matrices: tl.tensor,
    decays: tl.tensor,
    group: tl.tensor,
    PARTS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For one group and head: the cumulative decay, and the chunk matrices T and QK.

    Before it waits, it reads its weights.
    """
    number = tl.program_id(0)
    head = tl.program_id(1)
    i = tl.arange(0, CHUNK)
    row, i_row, i_column = number * group + i, i[:, None], i[None, :]
    slope, offset = tl.load(rate + head), tl.load(shift + head)
    wait()
    release()
    live = tl.load(positions + row, i < group, -1) >= 0
    mixed += (row[:, None] * (2 * KEY_HEADS + HEADS) + head // (HEADS // KEY_HEADS)) * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(mixed, (i < group)[:, None], 0.0)
    k = tl.load(mixed + KEY_HEADS * DIM, (i < group)[:, None], 0.0)
    a = load_total(ab + row * row_stride + head, part_stride, i < group, PARTS) + offset
    b = load_total(ab + row * row_stride + HEADS + head, part_stride, i < group, PARTS)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    decay = tl.cumsum(tl.where(live, slope * softplus, 0.0), 0)
    beta = tl.where(live, tl.sigmoid(b), 0.0)
    between = tl.where(i_row >= i_column, tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0)), 0.0)
    overlap = tl.where(i_row > i_column, tl.dot(k, k.T) * between * beta[:, None], 0.0)
    inverse = inverted(overlap, ROWS)
    chunk_matrices += (number * HEADS + head) * 2 * CHUNK * CHUNK + i_row * CHUNK + i_column
    tl.store(chunk_matrices, inverse * beta[None, :])
    tl.store(chunk_matrices + CHUNK * CHUNK, tl.dot(q, k.T) * between)
    tl.store(decays + (number * HEADS + head) * CHUNK + i, decay)


@triton.jit
def _apply(matrix: tl.tensor, updates: tl.tensor, keys: tl.tensor, decay: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The matrix [values, keys] after the first `count` of a group's updates [values, CHUNK]."""
    i = tl.arange(0, CHUNK)
    last_decay = tl.sum(tl.where(i == count - 1, decay, 0.0))
    decay_factor = tl.where(i < count, tl.exp(tl.minimum(last_decay - decay, 0.0)), 0.0)
    return tl.dot((updates * decay_factor[None, :]).to(keys.dtype), keys, matrix * tl.exp(last_decay))


@triton.jit
def _advance(
    matrix: tl.tensor,
    mixed: tl.tensor,
    chunk_matrices: tl.tensor,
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
    head, i = tl.program_id(1), tl.arange(0, CHUNK)
    row, in_group = (i + number * group)[:, None], (i < group)[:, None]
    mixed += row * (2 * KEY_HEADS + HEADS) * DIM
    query = mixed + head // (HEADS // KEY_HEADS) * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(query, in_group, 0.0)
    k = tl.load(query + KEY_HEADS * DIM, in_group, 0.0)
    v = tl.load(mixed + (2 * KEY_HEADS + head) * DIM + value[None, :], in_group, 0.0)
    chunk_matrices += (number * HEADS + head) * 2 * CHUNK * CHUNK + i[:, None] * CHUNK + i[None, :]
    inverse = tl.load(chunk_matrices)
    qk = tl.load(chunk_matrices + CHUNK * CHUNK)
    decay = tl.load(decays + (number * HEADS + head) * CHUNK + i)
    rounded, decay_factor = matrix.to(k.dtype), tl.exp(decay)[None, :]
    updates = tl.dot((v.T - tl.dot(rounded, k.T) * decay_factor).to(k.dtype), inverse.T)
    result = tl.dot(updates.to(k.dtype), qk.T, tl.dot(rounded, q.T) * decay_factor)
    tl.store(out + (row * HEADS + head) * DIM + value[None, :], result.T * DIM**-0.5, in_group)
    return updates, k, decay


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _recur(
    mixed: tl.tensor,
    chunk_matrices: tl.tensor,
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

    Before it waits, it reads the batch, the state and `_convolve`'s counts. That is safe because `_solve` releases
    only after it has waited itself.
    """
    release()
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    head = tl.program_id(1)
    number = tl.program_id(2)
    i, key = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    slot = tl.load(slots + number).to(tl.int64)
    position = tl.load(positions + number * group)
    count = tl.load(counts + number, cache_modifier=".cg")
    if (position >= 0) & (tl.load(slots + number - 1, number > 0, -1) != slot):
        stored = matrices + ((slot * HEADS + head) * DIM + value[:, None]) * DIM + key
        matrix = tl.load(stored, position > 0, 0.0)
        pending_row = slot * CHUNK + i
        pending = pending_updates + (pending_row[:, None] * HEADS + head) * DIM + value[None, :]
        is_pending = (i < count)[:, None]
        keys = tl.load(pending_keys + (pending_row[:, None] * HEADS + head) * DIM + key, is_pending, 0.0)
        decay = tl.load(pending_decays + pending_row * HEADS + head, i < count, 0.0)
        matrix = _apply(matrix, tl.load(pending, is_pending, 0.0).T, keys, decay, count)
        wait()
        last = number
        if PREFILL:
            last += count_groups(slots, slot, number + 1, groups)
            for n in range(number, last):
                updates, keys, decay = _advance(
                    matrix, mixed, chunk_matrices, decays, out, n, CHUNK, value, KEY_HEADS, HEADS
                )
                matrix = _apply(matrix, updates, keys, decay, CHUNK)
        if count_still_pending(count, group) == 0:
            tl.store(stored, matrix)
        updates, keys, decay = _advance(
            matrix, mixed, chunk_matrices, decays, out, last, group, value, KEY_HEADS, HEADS
        )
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
    conv_state: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Norm and gate SPAN of a row's outputs, and write the state that the kernels before this one were still reading.

    Before it waits, it reads its weights, the batch, the pending decays and the counts that `_convolve` wrote.
    That is safe for the same reason as in `_recur`.
    """
    WIDTH: tl.constexpr = HEADS * DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + WIDTH
    release()
    row, first = tl.program_id(0), tl.program_id(1) * SPAN
    head, number = first // DIM + tl.arange(0, SPAN // DIM), row // group
    channel = head[:, None] * DIM + tl.arange(0, DIM)[None, :]
    weight = tl.load(gain + tl.arange(0, DIM)[None, :]).to(tl.float32)
    x += row.to(tl.int64) * row_stride + channel
    slot = tl.load(slots + number).to(tl.int64)
    position = tl.load(positions + row)
    still_pending = count_still_pending(tl.load(counts + number, cache_modifier=".cg"), group)
    last = tl.load(slots + number + 1, (number + 1) * group < rows, -1) != slot
    last &= tl.load(positions + number * group) >= 0
    overtaken = tl.load(positions + row + CHUNK, row + CHUNK < rows, -1) == position + CHUNK
    overtaken &= tl.load(slots + (row + CHUNK) // group, row + CHUNK < rows, -1) == slot
    recent = (position >= 0) & ~overtaken & (channel < CHANNELS)
    place = slot * CHUNK + still_pending + row % group
    before = tl.load(
        pending_decays + (slot * CHUNK + still_pending - 1) * HEADS + head, (still_pending > 0) & (head < HEADS), 0.0
    )
    wait()
    inputs = load_total(x, part_stride, recent, PARTS)
    key = head[:, None] // (WIDTH // KEY_WIDTH) * DIM + tl.arange(0, DIM)[None, :]
    keys = tl.load(mixed + row * CHANNELS + KEY_WIDTH + key, last & (channel < WIDTH))
    decay = tl.load(decays + (number * HEADS + head) * CHUNK + row % group, last & (head < HEADS))
    if first < WIDTH:
        out = tl.load(heads + row * WIDTH + channel, (position >= 0) & (channel < WIDTH), 0.0).to(tl.float32)
        gate = load_total(x + CHANNELS, part_stride, channel < WIDTH, PARTS)
        out *= tl.rsqrt(tl.sum(out * out, 1) / DIM + eps)[:, None] * weight * gate * tl.sigmoid(gate)
        block = first // BLOCK + tl.arange(0, SPAN // BLOCK)
        store_activation(
            values, codes, scales, out.reshape(SPAN // BLOCK, BLOCK), row, block, block * BLOCK < WIDTH, rows, WIDTH
        )
    tl.store(conv_state + (slot * CHUNK + position % CHUNK) * CHANNELS + channel, inputs, recent)
    tl.store(pending_keys + place * WIDTH + channel, keys, last & (channel < WIDTH))
    tl.store(pending_decays + place * HEADS + head, before + decay, last & (head < HEADS))
    tl.store(starts + slot * HEADS + head, position, last & (place == slot * CHUNK) & (head < HEADS))


def _key_heads(weights: DeltaWeights, state: Recurrent) -> int:
    heads, dim = state.keys.shape[2:]
    return (weights.taps.shape[1] // dim - heads) // 2


def _decode(qkvz: Terms, ab: Terms, weights: DeltaWeights, state: Recurrent, batch: Batch, result: Activation) -> None:
    heads = state.keys.shape[2]
    macros = dict(GROUP=batch.group, CHUNK=CHUNK.value, TAPS=len(weights.taps))
    macros |= dict(HEADS=heads, KEY_HEADS=_key_heads(weights, state))
    macros |= terms_macros("X", qkvz) | terms_macros("AB", ab)
    shared_bytes = 70208 + 864 * batch.group  # The source asserts that its `Shared` fits.
    Program("deltanet.cu", 256, shared_bytes, tuple(macros.items())).launch(
        "decode",
        len(batch.slots) * heads,
        qkvz,
        ab,
        weights.taps,
        weights.rate,
        weights.shift,
        weights.norm.weight,
        float(weights.norm.eps),
        *state,
        batch.slots,
        batch.positions,
        *result,
    )


def delta_net(qkvz: Terms, ab: Terms, weights: DeltaWeights, state: Recurrent, batch: Batch, fp8: bool) -> Activation:
    rows, parts, _ = qkvz.shape
    taps, channels = weights.taps.shape
    heads, dim = state.keys.shape[2:]
    check_dim(dim)
    group, groups = batch.group, len(batch.slots)
    result = empty_activation(rows, heads * dim, weights.taps.dtype, qkvz.device, fp8)
    if dim == 128 and group <= 8 and gpu().hopper_kernels:
        _decode(qkvz, ab, weights, state, batch, result)
        return result

    key_heads = _key_heads(weights, state)
    row_tile = triton.next_power_of_2(group)
    mixed = weights.taps.new_empty(rows, channels)
    unnormed = weights.taps.new_empty(rows, heads * dim)
    chunk_matrices = mixed.new_empty(groups, heads, 2, CHUNK.value, CHUNK.value)
    counts = torch.empty_like(batch.slots)
    decays = mixed.new_empty(groups, heads, CHUNK.value, dtype=torch.float32)
    launch(
        _convolve, (groups, channels // dim), *strided(qkvz),
        taps=weights.taps, conv_state=state.inputs, starts=state.start,
        slots=batch.slots, positions=batch.positions, group=group,
        out=mixed, counts=counts,
        PARTS=parts, TAPS=taps, KEY_HEADS=key_heads, CHANNELS=channels, DIM=dim, ROWS=row_tile,
        num_warps=min(4, max(1, row_tile // 2)),
    )  # fmt: skip
    launch(
        _solve, (groups, heads), mixed, *strided(ab),
        rate=weights.rate, shift=weights.shift,
        positions=batch.positions, group=group,
        chunk_matrices=chunk_matrices, decays=decays,
        PARTS=ab.shape[1], KEY_HEADS=key_heads, HEADS=heads, DIM=dim, ROWS=row_tile,
        num_warps=1,
    )  # fmt: skip
    value_tile = min(64, dim)
    prefill = group == PREFILL_GROUP
    launch(
        _recur, (dim // value_tile, heads, groups), mixed, chunk_matrices, decays, counts,
        matrices=state.matrix, pending_keys=state.keys, pending_updates=state.updates, pending_decays=state.decays,
        slots=batch.slots, positions=batch.positions, group=group, groups=groups,
        out=unnormed,
        KEY_HEADS=key_heads, HEADS=heads, DIM=dim, VALUES=value_tile, PREFILL=prefill,
        num_stages=3 if prefill else 1,
    )  # fmt: skip
    launch(
        _finish, (rows, triton.cdiv(channels, SPAN.value)), *strided(qkvz), mixed, decays, counts, unnormed,
        gain=weights.norm.weight, eps=weights.norm.eps,
        starts=state.start, pending_keys=state.keys, pending_decays=state.decays, conv_state=state.inputs,
        slots=batch.slots, positions=batch.positions, group=group, rows=rows,
        values=result.values, codes=result.codes, scales=result.scales,
        PARTS=parts, KEY_WIDTH=key_heads * dim, HEADS=heads, DIM=dim,
    )  # fmt: skip
    return result
