"""Hyper-connections, with one launch before a sublayer and one after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import BLOCK, empty_activation, load_total, store_activation
from braid.ops.streams import Mix, MixWeights
from braid.ops.tensors import Activation, Norm, Terms

SPAN = tl.constexpr(1024)  # Channels that one program of `update_streams` takes.


@triton.jit(do_not_specialize=["rows"])
def _read_streams(
    streams: tl.tensor,
    projected: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    posts: tl.tensor,
    carries: tl.tensor,
    rows: tl.tensor,
    mix_eps: tl.tensor,
    norm_eps: tl.tensor,
    PARTS: tl.constexpr,
    STREAMS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program a row. Before it waits, it reads only the norm's gain."""
    row = tl.program_id(0)
    block = tl.arange(0, BLOCKS)
    channel = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    weight = tl.load(gain + channel, channel < HIDDEN, 0.0)
    release()
    wait()
    streams += row.to(tl.int64) * STREAMS * HIDDEN + channel
    projected += row * row_stride
    squares = tl.zeros(channel.shape, tl.float32)
    for i in tl.static_range(STREAMS):
        x = tl.load(streams + i * HIDDEN, channel < HIDDEN, 0.0).to(tl.float32)
        squares += x * x
    factor = tl.rsqrt(tl.sum(squares) / (STREAMS * HIDDEN) + norm_eps)

    mixed = tl.zeros(channel.shape, tl.float32)
    for i in tl.static_range(STREAMS):
        logit = load_total(projected + i, part_stride, True, PARTS) * factor * tl.load(scale) + tl.load(base + i)
        mixed += (tl.sigmoid(logit) + mix_eps) * tl.load(streams + i * HIDDEN, channel < HIDDEN, 0.0).to(tl.float32)
    mixed *= tl.rsqrt(tl.sum(mixed * mixed) / HIDDEN + norm_eps) * weight.to(tl.float32)
    store_activation(values, codes, scales, mixed, row, block, block * BLOCK < HIDDEN, rows, HIDDEN)

    stream = tl.arange(0, STREAMS)
    post = load_total(projected + STREAMS + stream, part_stride, stream < STREAMS, PARTS)
    post = post * factor * tl.load(scale + 1) + tl.load(base + STREAMS + stream)
    tl.store(posts + row * STREAMS + stream, 2 * tl.sigmoid(post))

    pair = stream[:, None] * STREAMS + stream[None, :]
    carry = load_total(projected + 2 * STREAMS + pair, part_stride, pair >= 0, PARTS)
    carry = carry * factor * tl.load(scale + 2) + tl.load(base + 2 * STREAMS + pair)
    carry = tl.exp(carry - tl.max(carry, 1)[:, None])
    carry = carry / tl.sum(carry, 1)[:, None] + mix_eps
    carry /= tl.sum(carry, 0)[None, :] + mix_eps
    for _ in range(ITERATIONS - 1):
        carry /= tl.sum(carry, 1)[:, None] + mix_eps
        carry /= tl.sum(carry, 0)[None, :] + mix_eps
    tl.store(carries + row * STREAMS * STREAMS + pair, carry)


def read_streams(
    streams: Tensor, projected: Terms, weights: MixWeights, norm: Norm, fp8: bool
) -> tuple[Activation, Mix]:
    rows, count, hidden = streams.shape
    result = empty_activation(rows, hidden, streams.dtype, streams.device, fp8)
    mix = Mix(
        post=streams.new_empty(rows, count, dtype=torch.float32),
        carry=streams.new_empty(rows, count, count, dtype=torch.float32),
    )
    inputs = streams, projected, *projected.stride()[:2], weights.base, weights.scale, norm.weight
    launch(
        _read_streams,
        (rows,),
        *inputs,
        *result,
        *mix,
        rows,
        weights.eps,
        norm.eps,
        PARTS=projected.shape[1],
        STREAMS=count,
        ITERATIONS=weights.iterations,
        HIDDEN=hidden,
        BLOCKS=triton.next_power_of_2(triton.cdiv(hidden, BLOCK.value)),
    )
    return result, mix


@triton.jit
def _update_streams(
    streams: tl.tensor,
    update: tl.tensor,
    posts: tl.tensor,
    carries: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """SPAN channels of all of one row's streams. It reads nothing before it waits."""
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    stream = tl.arange(0, STREAMS)[:, None]
    release()
    wait()
    added = tl.load(update + row * HIDDEN + channel, channel < HIDDEN, 0.0).to(tl.float32)
    result = tl.load(posts + row * STREAMS + stream) * added
    for i in tl.static_range(STREAMS):
        x = tl.load(streams + (row * STREAMS + i) * HIDDEN + channel, channel < HIDDEN, 0.0).to(tl.float32)
        result += tl.load(carries + (row * STREAMS + i) * STREAMS + stream) * x
    tl.store(out + (row * STREAMS + stream) * HIDDEN + channel, result, channel < HIDDEN)


def update_streams(streams: Tensor, update: Tensor, mix: Mix) -> Tensor:
    rows, count, hidden = streams.shape
    out = torch.empty_like(streams)
    launch(_update_streams, (rows, triton.cdiv(hidden, SPAN.value)), streams, update, *mix, out, count, hidden)
    return out
