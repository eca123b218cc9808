"""The bookkeeping inside a step, one small launch for each op."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import empty_activation
from braid.ops.step import Accepted, Paging
from braid.ops.tensors import BLOCK, Activation, Batch

ROWS = tl.constexpr(8)  # Rows, or requests, for each program.
COLUMNS = tl.constexpr(8)  # Covers a token and MAX_DRAFTS drafts.
SPAN = tl.constexpr(2048)  # Channels that one program of `join_rows` copies.
SCALE_BLOCK = tl.constexpr(BLOCK)


@triton.jit(do_not_specialize=["rows", "group", "offset", "shard", "shards", "pages"])
def _locate(
    starts: tl.tensor, slots: tl.tensor, page_table: tl.tensor, frequencies: tl.tensor, positions: tl.tensor,
    visible: tl.tensor, write_at: tl.tensor, rotation: tl.tensor, rows: int, group: int, offset: int, shard: int,
    shards: int, pages: int, amplitude: float, PAGE: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Before it waits, it reads RoPE's frequencies."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    pair = tl.arange(0, BLOCK)[None, :]
    frequency = tl.load(frequencies + pair, pair < PAIRS)
    release()
    wait()
    real = row < rows
    start = tl.load(starts + row, real, -1)
    slot = tl.load(slots + row // group, real, 0)
    live = (start >= 0) & (slot > 0)
    position = tl.where(live, start + offset, -1)
    key, owned = position // shards, live & (position % shards == shard)
    page = tl.load(page_table + slot * pages + key // PAGE, owned)
    tl.store(positions + row, position, real)
    tl.store(visible + row, (position + shards - shard) // shards, real)
    tl.store(write_at + row, tl.where(owned, page * PAGE + key % PAGE, -1), real)
    angle = position[:, None].to(tl.float32) * frequency
    at = rotation + row[:, None] * 2 * PAIRS + pair
    inside = real[:, None] & (pair < PAIRS)
    tl.store(at, amplitude * tl.cos(angle), inside)
    tl.store(at + PAIRS, amplitude * tl.sin(angle), inside)


def locate(positions: Tensor, offset: int, slots: Tensor, paging: Paging) -> Batch:
    table, frequencies, shard, shards, amplitude = paging
    rows = len(positions)
    group = len(positions) // len(slots)
    pairs = len(frequencies)
    moved, visible, write_at = (torch.empty_like(positions) for _ in range(3))
    rotation = frequencies.new_empty(rows, 2, pairs)
    launch(
        _locate, _grid(rows), positions, slots, table, frequencies, moved, visible, write_at, rotation,
        rows, group, offset, shard, shards, table.shape[1], amplitude,
        PAGE_TOKENS, pairs, triton.next_power_of_2(max(1, pairs)),
    )  # fmt: skip
    return Batch(group, slots, moved, visible, write_at, rotation, table, shard, shards)


@triton.jit(do_not_specialize=["requests", "group", "stride"])
def _prepare_decode(
    slots: tl.tensor, state: tl.tensor, ids: tl.tensor, positions: tl.tensor, requests: int, group: int, stride: int,
) -> None:  # fmt: skip
    request = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    release()
    wait()
    slot = tl.load(slots + request, request < requests, 0)
    real = (request < requests) & (column < group)
    saved = state + slot * stride
    tl.store(ids + request * group + column, tl.load(saved + 1 + column, real & (slot > 0), 0), real)
    tl.store(positions + request * group + column, tl.where(slot > 0, tl.load(saved) + column, -1), real)


def prepare_decode(slots: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    group = state.shape[1] - 1
    ids, positions = (slots.new_empty(len(slots) * group) for _ in range(2))
    launch(
        _prepare_decode,
        _grid(len(slots)),
        slots,
        state,
        ids,
        positions,
        len(slots),
        group,
        state.stride(0),
        num_warps=2,
    )
    return ids, positions


@triton.jit(do_not_specialize=["requests", "group"])
def _accept(
    ids: tl.tensor, sampled: tl.tensor, slots: tl.tensor, counts: tl.tensor, last_rows: tl.tensor, requests: int,
    group: int,
) -> None:  # fmt: skip
    request = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    release()
    wait()
    real = request < requests
    at = request[:, None] * group + column
    drafted = real[:, None] & (column + 1 < group)
    same = tl.load(ids + at + 1, drafted, -1) == tl.load(sampled + at, drafted, -2)
    agreed = tl.min(tl.where(same, COLUMNS, column), 1)
    tl.store(counts + request, tl.where(tl.load(slots + request, real) > 0, agreed + 1, 0), real)
    tl.store(last_rows + request, request * group + agreed, real)


def accept(ids: Tensor, sampled: Tensor, slots: Tensor) -> Accepted:
    accepted = Accepted(torch.empty_like(slots), torch.empty_like(slots))
    launch(_accept, _grid(len(slots)), ids, sampled, slots, *accepted, *ids.shape, num_warps=2)
    return accepted


@triton.jit
def _take_rows(
    rows: tl.tensor, sources: tl.tuple, targets: tl.tuple, WIDTHS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    release()
    wait()
    row = tl.load(rows + tl.program_id(0))
    for i in tl.static_range(len(sources)):
        values = tl.load(sources[i] + row * WIDTHS[i] + column, column < WIDTHS[i])
        tl.store(targets[i] + tl.program_id(0) * WIDTHS[i] + column, values, column < WIDTHS[i])


def take_rows(rows: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    taken = [tensor.new_empty(len(rows), *tensor.shape[1:]) for tensor in tensors]
    widths = tuple(tensor[0].numel() for tensor in tensors)
    launch(_take_rows, (len(rows), triton.cdiv(max(widths), 1024)), rows, tuple(tensors), tuple(taken), widths, 1024)
    return taken


@triton.jit
def _copy_row(
    source: tl.tuple, target: tl.tuple, row: tl.tensor, rows: tl.tensor, target_row: tl.tensor, target_rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """This program's SPAN channels of one row, between two `Activation`s with `rows` and `target_rows` rows."""
    channel = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = channel < WIDTH
    for part in tl.static_range(min(2, len(source))):  # The values, then the codes.
        x = tl.load(source[part] + row * WIDTH + channel, inside)
        tl.store(target[part] + target_row * WIDTH + channel, x, inside)
    if len(source) > 2:
        block = tl.program_id(1) * (SPAN // SCALE_BLOCK) + tl.arange(0, SPAN // SCALE_BLOCK)
        _, _, source_scales = source
        _, _, target_scales = target
        scales = tl.load(source_scales + block * rows + row, block < WIDTH // SCALE_BLOCK)
        tl.store(target_scales + block * target_rows + target_row, scales, block < WIDTH // SCALE_BLOCK)


@triton.jit(do_not_specialize=["first_rows", "second_rows"])
def _join_rows(
    first: tl.tuple, second: tl.tuple, joined: tl.tuple, first_rows: tl.tensor, second_rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    rows = first_rows + second_rows
    release()
    wait()
    if row < first_rows:
        _copy_row(first, joined, row, first_rows, row, rows, WIDTH)
    else:
        _copy_row(second, joined, row - first_rows, second_rows, row, rows, WIDTH)


def join_rows(first: Activation, second: Activation) -> Activation:
    first_rows, width = first.values.shape
    second_rows = len(second.values)
    rows = first_rows + second_rows
    joined = empty_activation(rows, width, first.values.dtype, first.values.device, fp8=first.codes is not None)
    tensors = [tuple(tensor for tensor in each if tensor is not None) for each in (first, second, joined)]
    launch(_join_rows, (rows, triton.cdiv(width, SPAN.value)), *tensors, first_rows, second_rows, width)
    return joined


@triton.jit(do_not_specialize=["requests", "stride"])
def _save_rows(
    state: tl.tensor, slots: tl.tensor, positions: tl.tensor, tokens: tl.tuple, requests: int, stride: int,
) -> None:  # fmt: skip
    request = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    release()
    wait()
    real = request < requests
    saved = state + tl.load(slots + request, real, 0) * stride
    tl.store(saved, tl.load(positions + request, real) + 1, real)
    for i in tl.static_range(len(tokens)):
        tl.store(saved + 1 + i, tl.load(tokens[i] + request, real), real)


def save_rows(state: Tensor, slots: Tensor, positions: Tensor, tokens: Sequence[Tensor]) -> None:
    launch(
        _save_rows, _grid(len(slots)), state, slots, positions, tuple(tokens), len(slots), state.stride(0), num_warps=1
    )


def _grid(rows: int) -> tuple[int]:
    return (triton.cdiv(rows, ROWS.value),)
