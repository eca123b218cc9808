"""The bookkeeping inside a step, so that it needs nothing from the host. All indices are int32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.paged import cache_rows
from braid.ops.tensors import Activation, Batch


class Paging(NamedTuple):
    page_table: Tensor  # [slots, pages]
    frequencies: Tensor  # [rope_dim / 2], float32, radians for each position
    shard: int
    shards: int
    amplitude: float = 1.0  # On RoPE's cosines and sines.


class Accepted(NamedTuple):
    counts: Tensor  # [requests], tokens gained: the accepted drafts and one more; 0 for padding
    last_rows: Tensor  # [requests], the row that gave the last of them; some valid row for padding


def locate(positions: Tensor, offset: int, slots: Tensor, paging: Paging) -> Batch:
    """The batch whose rows are at `positions + offset`. Rows at -1, and those of slot 0, are padding."""
    group = len(positions) // len(slots)
    row_slots = slots.repeat_interleave(group)
    live = (positions >= 0) & (row_slots > 0)
    positions = torch.where(live, positions + offset, -1)
    visible = (positions + paging.shards - paging.shard) // paging.shards
    rows = cache_rows(paging.page_table, row_slots, positions * live // paging.shards)
    write_at = torch.where(live & (positions % paging.shards == paging.shard), rows, -1)
    angles = positions[:, None] * paging.frequencies
    rotation = paging.amplitude * torch.stack([angles.cos(), angles.sin()], 1)
    return Batch(group, slots, positions, visible, write_at, rotation, paging.page_table, paging.shard, paging.shards)


def prepare_decode(slots: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and positions of each slot's rows, both [requests * group]. Slot 0 is padding.

    state: [slots, 1 + group], each slot's next position, then the token there and its drafts. Rows may be strided.
    """
    rows, live = state[slots], slots[:, None] > 0
    positions = rows[:, :1] + torch.arange(state.shape[1] - 1, dtype=torch.int32, device=slots.device)
    return (rows[:, 1:] * live).flatten(), torch.where(live, positions, -1).flatten()


def accept(ids: Tensor, sampled: Tensor, slots: Tensor) -> Accepted:
    """Accept each request's drafts for as long as they equal what was sampled. ids, sampled: [requests, group]."""
    agreed = (ids[:, 1:] == sampled[:, :-1]).cumprod(1).sum(1, dtype=torch.int32)
    first_rows = torch.arange(len(ids), dtype=torch.int32, device=ids.device) * ids.shape[1]
    return Accepted((agreed + 1) * (slots > 0), first_rows + agreed)


def take_rows(rows: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those rows of each contiguous tensor."""
    return [tensor[rows] for tensor in tensors]


def join_rows(first: Activation, second: Activation) -> Activation:
    """The rows of `first`, then those of `second`."""
    values = torch.cat([first.values, second.values])
    if first.codes is None or first.scales is None or second.codes is None or second.scales is None:
        return Activation(values)
    return Activation(values, torch.cat([first.codes, second.codes]), torch.cat([first.scales, second.scales], 1))


def save_rows(state: Tensor, slots: Tensor, positions: Tensor, tokens: Sequence[Tensor]) -> None:
    """Record what `prepare_decode` will read: `tokens` follow `positions`. Each is [requests]. Further columns stay."""
    state[slots, : 1 + len(tokens)] = torch.stack([positions + 1, *tokens], 1)
