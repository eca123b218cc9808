"""The values that pass between ops, and block FP8."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from braid.config import PAGE_TOKENS

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128  # Channels that share one FP8 scale.

Terms: TypeAlias = Tensor
"""[rows, parts, width]: a value whose sum over `parts` is still open, so that the next kernel can close it.

The splits of a split-K GEMM and a token's experts are such parts. The dtype is float32 or the model's. Only the last
dimension is sure to be contiguous, since callers slice fused projections.
"""


class Activation(NamedTuple):
    """The input of a GEMM. `codes` and `scales` are present when the weight is FP8."""

    values: Tensor  # [rows, width], the model's dtype, contiguous
    codes: Tensor | None = None  # [rows, width], FP8
    scales: Tensor | None = None  # [width / BLOCK, rows], float32


class Weight(NamedTuple):
    values: Tensor  # [..., out, in], the model's dtype or FP8
    scales: Tensor | None = None  # [..., ceil(out / BLOCK), in / BLOCK], float32, multiplied in
    channel_scales: Tensor | None = None  # [..., out], float32, multiplied in as well; only beside `scales`

    @property
    def quantized(self) -> bool:
        return self.scales is not None

    def rows(self, start: int, stop: int) -> "Weight":
        """A view of some outputs of one matrix. With FP8, they start at a whole block."""
        scales = None if self.scales is None else self.scales[start // BLOCK : -(-stop // BLOCK)]
        channel_scales = None if self.channel_scales is None else self.channel_scales[start:stop]
        return Weight(self.values[start:stop], scales, channel_scales)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        rows, columns = self.values.shape[-2:]
        scales = self.scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
        values = self.values.float() * scales[..., :rows, :columns]
        if self.channel_scales is not None:
            values *= self.channel_scales[..., None]
        return values.to(dtype)

    def select(self, expert: int | list[int]) -> "Weight":
        """From a stack of experts' weights."""
        scales = None if self.scales is None else self.scales[expert]
        channel_scales = None if self.channel_scales is None else self.channel_scales[expert]
        return Weight(self.values[expert], scales, channel_scales)


class Norm(NamedTuple):
    weight: Tensor  # [width], the model's dtype
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    """Where the rows of one pass sit in their sequences and in this rank's cache. All indices are int32.

    Rows come in groups of `group` consecutive positions of one request: a token and its drafts, or part
    of a prefill chunk. Any row may be padding, but within a group padding comes last. Ops must stay in
    bounds and give finite values for padding rows, and should spend no time on them.

    A rank keeps every `shards`-th position, starting at `shard`. Its n-th key of a request is cache row
    `page_table[slot, n // PAGE_TOKENS] * PAGE_TOKENS + n % PAGE_TOKENS`.
    """

    group: int
    slots: Tensor  # [rows / group], each group's row of `page_table`
    positions: Tensor  # [rows], -1 for padding
    visible: Tensor  # [rows], how many of this rank's keys the row may attend to; 0 for padding
    write_at: Tensor  # [rows], the cache row for the new key; -1 for padding or another rank's position
    rotation: Tensor  # [rows, 2, rope_dim / 2], float32: RoPE's cosines, then its sines
    page_table: Tensor  # [slots, pages], contiguous; its width bounds `visible`
    shard: int = 0
    shards: int = 1
    page_keys: int = PAGE_TOKENS  # Fewer where a key stands for several tokens. Only the indexer's scores allow that.

    def groups(self, first: int, end: int) -> "Batch":
        """A view of some consecutive groups."""
        rows = slice(first * self.group, end * self.group)
        return replace(
            self,
            slots=self.slots[first:end],
            positions=self.positions[rows],
            visible=self.visible[rows],
            write_at=self.write_at[rows],
            rotation=self.rotation[rows],
        )


class AttentionState(NamedTuple):
    """Attention over disjoint parts of the keys: a kernel's splits, or the ranks of a DCP group."""

    out: Tensor  # [rows, splits, heads, dim], float32 or the model's dtype; anything where `lse` is -inf
    lse: Tensor  # [rows, splits, heads], float32, natural log; -inf for a split with no keys


class Selection(NamedTuple):
    """The keys on this rank that each row of sparse attention reads."""

    cache_rows: Tensor  # [rows, top_k], int32, contiguous; only the first `counts` of a row mean anything
    counts: Tensor  # [rows], int32


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes for x, and one float32 scale for each vector along its last dimension."""
    x = x.float()
    scales = x.abs().amax(-1).clamp(min=1e-10) / FP8_MAX
    return (x / scales[..., None]).to(FP8), scales


def activation(values: Tensor, fp8: bool) -> Activation:
    if not fp8:
        return Activation(values)
    codes, scales = quantize(values.unflatten(-1, (-1, BLOCK)))
    return Activation(values, codes.flatten(-2), scales.T.contiguous())


def join_batches(batches: Sequence[Batch]) -> Batch:
    """The batches' rows, one after another. Where there are several, each row becomes a group of its own."""
    if len(batches) == 1:
        return batches[0]
    return replace(
        batches[0],
        group=1,
        slots=torch.cat([batch.slots[:, None].expand(-1, batch.group).flatten() for batch in batches]),
        positions=torch.cat([batch.positions for batch in batches]),
        visible=torch.cat([batch.visible for batch in batches]),
        write_at=torch.cat([batch.write_at for batch in batches]),
        rotation=torch.cat([batch.rotation for batch in batches]),
    )


def total(terms: Terms) -> Tensor:
    return terms.sum(1, dtype=torch.float32)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)


def rotate(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """RoPE on the first channels of x [rows, heads, dim], as many as `rotation` covers."""
    cos, sin = rotation[:, None].unbind(2)
    width = 2 * cos.shape[-1]
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned, x[..., width:]], -1)
