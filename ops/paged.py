"""What all attention shares: finding keys in pages, and merging splits of a softmax."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.tensors import Activation, AttentionState, Batch, activation, quantize


class Store(NamedTuple):
    """One cached vector for each cache row (and head), kept as it is or as FP8 with its own scale."""

    values: Tensor  # [cache rows, ..., dim]
    scales: Tensor | None  # [cache rows, ...], float32

    @classmethod
    def allocate(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Store":
        scales = torch.zeros(shape[:-1], dtype=torch.float32, device=device) if dtype.itemsize == 1 else None
        return cls(torch.zeros(shape, dtype=dtype, device=device), scales)

    def write(self, batch: Batch, x: Tensor) -> None:
        owned = batch.write_at >= 0
        at, x = batch.write_at[owned].long(), x[owned]
        if self.scales is not None:
            x, self.scales[at] = quantize(x)
        self.values[at] = x.to(self.values.dtype)

    def read(self, at: Tensor) -> Tensor:
        values = self.values[at].float()
        return values if self.scales is None else values * self.scales[at][..., None]


def cache_rows(page_table: Tensor, slots: Tensor, keys: Tensor, page_keys: int = PAGE_TOKENS) -> Tensor:
    """The cache rows of this rank's `keys`-th keys. `slots` and `keys` broadcast together."""
    return page_table[slots, keys // page_keys] * page_keys + keys % page_keys


def contexts(batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each group that sees keys: its rows, the keys' cache rows, and which row sees which key."""
    for number, visible in enumerate(batch.visible.view(-1, batch.group)):
        if count := int(visible.max()):
            keys = torch.arange(count, device=visible.device)
            rows = number * batch.group + torch.arange(batch.group, device=visible.device)
            at = cache_rows(batch.page_table, batch.slots[number], keys, batch.page_keys)
            yield rows, at, keys < visible[:, None]


def merge(attended: AttentionState, ranks: int = 1, target: AttentionState | None = None) -> AttentionState:
    """All the splits as one, in float32. Where no split has a key, the output is 0 and the LSE -inf.

    The heads are dealt out to `ranks`, one rank's rows after another's: [ranks * rows, 1, heads / ranks, dim].
    `target`, which is contiguous, receives the result.
    """
    weight = attended.lse.softmax(1)[..., None]  # NaN where every split is empty
    out = torch.where(weight > 0, weight * attended.out, 0.0).sum(1, keepdim=True)
    lse = attended.lse.logsumexp(1, keepdim=True)
    merged = AttentionState(torch.cat(out.chunk(ranks, 2)), torch.cat(lse.chunk(ranks, 2)))
    if target is not None:
        target.out.copy_(merged.out)
        target.lse.copy_(merged.lse)
    return merged


def merge_heads(attended: AttentionState, dtype: torch.dtype, fp8: bool, lse: Tensor | None = None) -> Activation:
    """The merged heads side by side, ready for the output projection. `lse` [rows, heads] receives their LSE."""
    merged = merge(attended)
    if lse is not None:
        lse.copy_(merged.lse[:, 0])
    return activation(merged.out.flatten(1).to(dtype), fp8)


def join_heads(by_rank: Tensor) -> Tensor:
    """The ranks' heads side by side: from [ranks, rows, width], contiguous, to [rows, ranks * width]."""
    return torch.cat(by_rank.unbind(), 1)
