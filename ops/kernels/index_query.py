"""The indexer's queries and keys: norm, RoPE, FP8 and the cache write in one launch."""

import torch
import triton
import triton.language as tl

from braid.config import ConfigError
from braid.ops.indexer import IndexQuery
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import load_total, quantize
from braid.ops.paged import Store
from braid.ops.tensors import FP8, Batch, Norm, Terms


def index_query(
    q: Terms, k: Terms, weights: Terms, k_norm: Norm, cache: Store, batch: Batch, interleaved: bool
) -> IndexQuery:
    rows = len(q)
    heads = weights.shape[-1]
    dim = k.shape[-1]
    assert cache.scales is not None, "the kernels keep the indexer's keys in FP8"
    if heads > 64 or dim > 128 or dim % 16:
        raise ConfigError(f"the GPU indexer takes up to 64 heads of 16, 32, ... 128 channels, not {heads} of {dim}")
    query = IndexQuery(q.new_empty(rows, heads, dim, dtype=FP8), q.new_empty(rows, heads, dtype=torch.float32))
    block = 8 if q.shape[1] > 1 else 32  # Many parts mean few rows, where short programs matter more.
    launch(
        _index_query,
        (rows, 1 + triton.cdiv(heads, block)),
        q,
        k,
        weights,
        k_norm.weight,
        k_norm.bias,
        batch.rotation,
        batch.write_at,
        *query,
        *cache,
        *q.stride()[:2],
        *k.stride()[:2],
        *weights.stride()[:2],
        k_norm.eps,
        Q_PARTS=q.shape[1],
        K_PARTS=k.shape[1],
        WEIGHT_PARTS=weights.shape[1],
        HEADS=heads,
        DIM=dim,
        PAIRS=batch.rotation.shape[-1],
        INTERLEAVED=interleaved,
        BLOCK=block,
    )
    return query


@triton.jit
def _rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """RoPE on x [heads, channels], given each channel's cosine and signed sine."""
    if INTERLEAVED:
        even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        partner = tl.join(odd, even).reshape(x.shape)
    else:
        channel = tl.arange(0, x.shape[1])[None, :]
        partner = tl.gather(x, ((channel + PAIRS) % (2 * PAIRS)).broadcast_to(x.shape), 1)
    return x * cos + partner * sin


@triton.jit
def _index_query(
    q: tl.tensor,
    k: tl.tensor,
    weights: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    rotation: tl.tensor,
    write_at: tl.tensor,
    out_heads: tl.tensor,
    out_weights: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    q_row: tl.tensor,
    q_part: tl.tensor,
    k_row: tl.tensor,
    k_part: tl.tensor,
    weight_row: tl.tensor,
    weight_part: tl.tensor,
    eps: tl.tensor,
    Q_PARTS: tl.constexpr,
    K_PARTS: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's first program caches its key, and each of the others takes BLOCK of its heads.

    Before it waits, it reads the norm's weights.
    """
    release()
    row, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channel = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    inside = channel < DIM
    gain = tl.load(norm_weight + channel, inside & (job == 0), 0.0)
    bias = tl.load(norm_bias + channel, inside & (job == 0), 0.0)
    wait()

    pair, leads = (channel // 2, channel % 2 == 0) if INTERLEAVED else (channel % PAIRS, channel < PAIRS)
    cos = tl.load(rotation + row * 2 * PAIRS + pair, channel < 2 * PAIRS, 1.0)
    sin = tl.load(rotation + (row * 2 + 1) * PAIRS + pair, channel < 2 * PAIRS, 0.0) * tl.where(leads, -1.0, 1.0)
    if job == 0:
        at = tl.load(write_at + row).to(tl.int64)
        key = load_total(k + row * k_row + channel, k_part, inside, K_PARTS)
        key = tl.where(inside, key - tl.sum(key, 1)[:, None] / DIM, 0.0)
        key = key * tl.rsqrt(tl.sum(key * key, 1)[:, None] / DIM + eps) * gain + bias
        key_codes, key_scale = quantize(_rotate(key, cos, sin, PAIRS, INTERLEAVED), 1)
        tl.store(keys + at * DIM + channel, key_codes, inside & (at >= 0))
        tl.store(key_scales + at + tl.arange(0, 1), key_scale, at >= 0)
    else:
        head = (job - 1) * BLOCK + tl.arange(0, BLOCK)
        place = head[:, None] * DIM + channel
        live = (head < HEADS)[:, None] & inside
        weight = load_total(weights + row * weight_row + head, weight_part, head < HEADS, WEIGHT_PARTS)
        query = load_total(q + row * q_row + place, q_part, live, Q_PARTS)
        codes, scales = quantize(_rotate(query, cos, sin, PAIRS, INTERLEAVED), 1)
        tl.store(out_heads + row * (HEADS * DIM) + place, codes, live)
        tl.store(out_weights + row * HEADS + head, weight * (HEADS * DIM) ** -0.5 * scales, head < HEADS)
