"""KDA in three launches, a group of rows at a time.

Within a group, let G be the running sum of the decays' logarithms, and S the matrix before it. The group's updates U
solve (I + beta A) U = beta (V - (K exp G) S), where A holds the decayed products of each key with the earlier ones.
`_prepare` solves that for all groups at once, as U = U0 - W S. Only `_recur` then takes the groups in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import ConfigError
from braid.ops import deltanet
from braid.ops.deltanet import Recurrent
from braid.ops.kda import KDAWeights
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import load_total
from braid.ops.tensors import Batch, Terms

KEPT = tl.constexpr(deltanet.KEPT)  # Also the height of a tile, which holds one group.
# What `_prepare` leaves for each group and head, as tiles of [KEPT, dim] in the model's dtype.
QUERIES, KEYS, W, U0, TILES = map(tl.constexpr, range(5))


@triton.jit
def _convolved(
    qkv: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    taps: tl.tensor,
    kept: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    follows: tl.tensor,
    channel: tl.tensor,
    PARTS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """SiLU of the causal convolution for one group. Rows before it are in this pass if it `follows`, or else `kept`."""
    total = tl.zeros((KEPT, channel.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        exists = position >= back
        here = follows | (tl.arange(0, KEPT)[:, None] >= back)
        x = load_total(qkv + (row - back).to(tl.int64) * row_stride + channel, part_stride, exists & here, PARTS)
        old = tl.load(kept + (position - back) % KEPT * CHANNELS + channel, exists & ~here, 0.0)
        x = tl.where(here, x.to(old.dtype), old).to(tl.float32)
        total += x * tl.load(taps + tap * CHANNELS + channel).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit(do_not_specialize=["group"], do_not_specialize_on_alignment=["slots", "positions"])
def _prepare(
    qkv: tl.tensor,
    qkv_row: tl.tensor,
    qkv_part: tl.tensor,
    forget: tl.tensor,
    forget_row: tl.tensor,
    forget_part: tl.tensor,
    beta: tl.tensor,
    beta_row: tl.tensor,
    beta_part: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    shifts: tl.tensor,
    lower_bound: tl.tensor,
    kept: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    decays: tl.tensor,
    couplings: tl.tensor,
    group: tl.tensor,
    QKV_PARTS: tl.constexpr,
    FORGET_PARTS: tl.constexpr,
    BETA_PARTS: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One group and head. Padding rows get no decay and no update. It reads nothing before it waits."""
    WIDTH: tl.constexpr = HEADS * DIM
    number, head = tl.program_id(0), tl.program_id(1)
    line, column = tl.arange(0, KEPT)[:, None], tl.arange(0, KEPT)[None, :]
    row, channel = number * group + line, head * DIM + tl.arange(0, DIM)[None, :]
    release()
    wait()
    if tl.load(positions + number * group) < 0:
        return
    position = tl.load(positions + row, line < group, -1)
    live = position >= 0
    slot = tl.load(slots + number)
    follows = tl.load(slots + number - 1, number > 0, -1) == slot
    source = qkv, qkv_row, qkv_part, taps, kept + slot.to(tl.int64) * (KEPT * 3 * WIDTH), row, position, follows
    q = _unit(_convolved(*source, channel, QKV_PARTS, TAPS, 3 * WIDTH)) * DIM**-0.5
    k = _unit(_convolved(*source, WIDTH + channel, QKV_PARTS, TAPS, 3 * WIDTH))
    v = _convolved(*source, 2 * WIDTH + channel, QKV_PARTS, TAPS, 3 * WIDTH)
    step = tl.where(live, tl.sigmoid(load_total(beta + row * beta_row + head, beta_part, live, BETA_PARTS)), 0.0)
    forgetting = load_total(forget + row.to(tl.int64) * forget_row + channel, forget_part, live, FORGET_PARTS)
    forgetting = (forgetting + tl.load(shifts + channel)) * tl.load(rates + head)
    each = tl.where(live, lower_bound * tl.sigmoid(forgetting), 0.0)
    decay = tl.cumsum(each, 0)

    centred = decay - tl.sum(each, 0)[None, :] / 2  # Both factors of a pair's decay then stay in range.
    earlier = tl.trans(k * tl.exp(-centred))
    coupling = tl.where(column <= line, tl.dot(q * tl.exp(centred), earlier), 0.0)
    overlap = tl.where(column < line, tl.dot(k * tl.exp(centred), earlier), 0.0) * step
    # With N nilpotent, the inverse of I + N is (I - N)(I + N^2)(I + N^4)(I + N^8).
    inverse = tl.where(column == line, 1.0, 0.0) - overlap
    for _ in tl.static_range(3):
        overlap = tl.dot(overlap, overlap, input_precision="ieee")
        inverse += tl.dot(inverse, overlap, input_precision="ieee")

    unit = (number * HEADS + head).to(tl.int64)
    place = line * DIM + tl.arange(0, DIM)[None, :]
    tiles += unit * (TILES * KEPT * DIM) + place
    tl.store(tiles + QUERIES * KEPT * DIM, q * tl.exp(decay))
    tl.store(tiles + KEYS * KEPT * DIM, k)
    tl.store(tiles + W * KEPT * DIM, tl.dot(inverse, k * tl.exp(decay) * step))
    tl.store(tiles + U0 * KEPT * DIM, tl.dot(inverse, v * step))
    tl.store(decays + unit * (KEPT * DIM) + place, decay)
    tl.store(couplings + unit * (KEPT * KEPT) + line * KEPT + column, coupling)


@triton.jit
def _applied(matrix: tl.tensor, keys: tl.tensor, updates: tl.tensor, decays: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """The matrix [values, keys] after some rows, given the decay through each of them and through the `whole` run."""
    return tl.dot(tl.trans(updates), keys.to(tl.float32) * tl.exp(whole - decays), matrix * tl.exp(whole))


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _recur(
    tiles: tl.tensor,
    decays: tl.tensor,
    couplings: tl.tensor,
    matrices: tl.tensor,
    starts: tl.tensor,
    pending_keys: tl.tensor,
    pending_updates: tl.tensor,
    pending_decays: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """VALUES of one head's value channels. The program of a request's first group takes all of its groups."""
    number, head = tl.program_id(0), tl.program_id(1)
    line, column = tl.arange(0, KEPT)[:, None], tl.arange(0, KEPT)[None, :]
    key, value = tl.arange(0, DIM)[None, :], tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    release()
    wait()
    slot = tl.load(slots + number)
    position = tl.load(positions + number * group)
    if (position < 0) | (tl.load(slots + number - 1, number > 0, -1) == slot):
        return
    matrices += ((slot.to(tl.int64) * HEADS + head) * DIM + value[:, None]) * DIM + key
    pending = (slot.to(tl.int64) * KEPT * HEADS + head) * DIM
    lines = pending + line * (HEADS * DIM)
    count = tl.where(position > 0, position - tl.load(starts + slot * HEADS + head), 0)
    count = tl.minimum(tl.maximum(count, 0), KEPT)  # A benchmark starts deep in a context that it never computed.
    whole = tl.load(pending_decays + pending + (count - 1) * (HEADS * DIM) + key, count > 0, 0.0)
    matrix = _applied(
        tl.load(matrices, position > 0, 0.0),
        tl.load(pending_keys + lines + key, line < count, 0.0),
        tl.load(pending_updates + lines + value[None, :], line < count, 0.0).to(tl.float32),
        tl.load(pending_decays + lines + key, line < count, 0.0),
        whole,
    )
    tl.debug_barrier()  # Other threads write the updates that these have read.

    more = position >= 0
    while more:
        unit = (number * HEADS + head).to(tl.int64)
        tile = tiles + unit * (TILES * KEPT * DIM) + line * DIM
        before = tl.trans(matrix)
        updates = tl.load(tile + U0 * KEPT * DIM + value[None, :]).to(tl.float32)
        updates -= tl.dot(tl.load(tile + W * KEPT * DIM + key).to(tl.float32), before)
        result = tl.dot(tl.load(tile + QUERIES * KEPT * DIM + key).to(tl.float32), before)
        result = tl.dot(tl.load(couplings + unit * (KEPT * KEPT) + line * KEPT + column), updates, result)
        row = (number * group + line).to(tl.int64)
        tl.store(out + (row * HEADS + head) * DIM + value[None, :], result, line < group)
        number += 1
        more = tl.load(slots + number, number < groups, -1) == slot
        if more:
            decay = decays + unit * (KEPT * DIM) + key
            keys = tl.load(tile + KEYS * KEPT * DIM + key)
            matrix = _applied(matrix, keys, updates, tl.load(decay + line * DIM), tl.load(decay + (KEPT - 1) * DIM))
        else:
            tl.store(matrices, matrix)
            tl.store(pending_updates + lines + value[None, :], updates)


@triton.jit(do_not_specialize=["group", "groups"], do_not_specialize_on_alignment=["slots", "positions"])
def _finish(
    qkv: tl.tensor,
    qkv_row: tl.tensor,
    qkv_part: tl.tensor,
    tiles: tl.tensor,
    decays: tl.tensor,
    heads: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    starts: tl.tensor,
    pending_keys: tl.tensor,
    pending_decays: tl.tensor,
    kept: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    QKV_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Norm one group's outputs for one head, and write the state that the kernels before this one were reading."""
    WIDTH: tl.constexpr = HEADS * DIM
    number, head = tl.program_id(0), tl.program_id(1)
    line, key = tl.arange(0, KEPT)[:, None], tl.arange(0, DIM)[None, :]
    row, channel = (number * group + line).to(tl.int64), head * DIM + key
    release()
    wait()
    position = tl.load(positions + row, line < group, -1)
    live = position >= 0
    x = tl.load(heads + row * WIDTH + channel, live, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * tl.load(gain + key).to(tl.float32)
    tl.store(out + row * WIDTH + channel, x, line < group)

    slot = tl.load(slots + number).to(tl.int64)
    continued = tl.load(slots + number + 1, number + 1 < groups, -1) == slot
    overtaken = tl.load(positions + row + KEPT, continued & live, -1) >= 0  # Only groups of KEPT rows are continued.
    recent = live & ~overtaken
    for section in tl.static_range(3):
        inputs = load_total(qkv + row * qkv_row + section * WIDTH + channel, qkv_part, recent, QKV_PARTS)
        tl.store(kept + ((slot * KEPT + position % KEPT) * 3 + section) * WIDTH + channel, inputs, recent)
    first = tl.load(positions + number * group)
    if (first >= 0) & ~continued:
        unit = (number * HEADS + head).to(tl.int64)
        pending = (slot * KEPT + line) * WIDTH + channel
        tl.store(pending_keys + pending, tl.load(tiles + (unit * TILES + KEYS) * (KEPT * DIM) + line * DIM + key))
        tl.store(pending_decays + pending, tl.load(decays + unit * (KEPT * DIM) + line * DIM + key))
        tl.store(starts + slot * HEADS + head, first)


def kimi_delta(qkv: Terms, forget: Terms, beta: Terms, weights: KDAWeights, state: Recurrent, batch: Batch) -> Tensor:
    heads, dim = state.keys.shape[2:]
    if dim not in (16, 32, 64, 128):
        raise ConfigError(f"the GPU kernels need linear attention heads of 16, 32, 64 or 128 channels, not {dim}")
    rows, groups = len(qkv), len(batch.slots)
    tiles = weights.taps.new_empty(groups, heads, TILES.value, KEPT.value, dim)
    decays = qkv.new_empty(groups, heads, KEPT.value, dim, dtype=torch.float32)
    couplings = qkv.new_empty(groups, heads, KEPT.value, KEPT.value, dtype=torch.float32)
    unnormed = qkv.new_empty(rows, heads * dim, dtype=torch.float32)
    out = weights.taps.new_empty(rows, heads * dim)
    where = batch.slots, batch.positions
    sizes = {"HEADS": heads, "DIM": dim}

    terms = [argument for x in (qkv, forget, beta) for argument in (x, *x.stride()[:2])]
    gates = weights.taps, weights.rate, weights.shift, weights.lower_bound
    parts = {"QKV_PARTS": qkv.shape[1], "FORGET_PARTS": forget.shape[1], "BETA_PARTS": beta.shape[1]}
    arguments = *terms, *gates, state.inputs, *where, tiles, decays, couplings, batch.group
    launch(_prepare, (groups, heads), *arguments, **parts, TAPS=len(weights.taps), **sizes)

    values = min(32, dim)
    pending = state.matrix, state.start, state.keys, state.updates, state.decays
    arguments = tiles, decays, couplings, *pending, *where, unnormed, batch.group, groups
    launch(_recur, (groups, heads, dim // values), *arguments, **sizes, VALUES=values)

    norm = unnormed, weights.norm.weight, weights.norm.eps
    written = state.start, state.keys, state.decays, state.inputs
    arguments = qkv, *qkv.stride()[:2], tiles, decays, *norm, *written, *where, out, batch.group, groups
    launch(_finish, (groups, heads), *arguments, QKV_PARTS=qkv.shape[1], **sizes)
    return out
