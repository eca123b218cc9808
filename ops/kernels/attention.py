"""Attention over pages or over selected keys, for MLA and GQA. The queries that share a key read it once.

On Hopper, the widths in `TUNED` run `attention.cu`. The Triton kernel here takes any widths, on any GPU.
Both take `k_cache` and `aux_cache`: GQA's keys and values, or MLA's latents and their RoPE channels.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from braid.config import PAGE_TOKENS
from braid.ops.kernels.launch import INTERPRETED, SMS, gpu, launch, on_hopper, release, wait
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.paged import (
    LOG2E,
    NO_SCORE,
    count_splits,
    empty_attended,
    padded,
    softmax_end,
    softmax_step,
    split_range,
    split_weights,
)
from braid.ops.kernels.tiles import widen_fp8
from braid.ops.paged import Store
from braid.ops.tensors import AttentionState, Batch, Selection

KEYS = tl.constexpr(PAGE_TOKENS)
FLOAT16_MAX = tl.constexpr(65504.0)
REGISTER_QUERIES = tl.constexpr(64 * 256)  # The most channels of queries that fit in a block's registers.


@triton.jit
def _widen_once(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """FP8 latents as `dtype`, for both of their GEMMs.

    The `mov` is opaque to Triton, which would otherwise widen them for each GEMM, and transpose them a byte at a time.
    """
    wide = widen_fp8(codes).to(tl.float16)
    if dtype != tl.float16:
        wide = wide.to(tl.float32).to(dtype)
    if not INTERPRETED:
        wide = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [wide], wide.dtype, is_pure=False, pack=2)
    return wide


@triton.jit(do_not_specialize=["group", "width"])
def _attend(
    q: tl.tensor,
    k_cache: tl.tensor,
    k_scales: tl.tensor,
    aux_cache: tl.tensor,
    aux_scales: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    width: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    QUERIES: tl.constexpr,
    DIM_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    INTO: tl.constexpr,
) -> None:
    """QUERIES of the `group * HEADS_PER_KV` queries that one group has for one KV head, over one split of its keys."""
    query_tiles = tl.cdiv(group * HEADS_PER_KV, QUERIES)
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    query = tile % query_tiles * QUERIES + tl.arange(0, QUERIES)
    channel = tl.arange(0, DIM_TILE)[None, :]
    row = (tile // query_tiles * group + query // HEADS_PER_KV).to(tl.int64)
    head = kv_head * HEADS_PER_KV + query % HEADS_PER_KV
    live = query < group * HEADS_PER_KV
    rope_channel = tl.arange(0, ROPE_TILE)[None, :]
    q += (row * KV_HEADS * HEADS_PER_KV + head)[:, None] * (DIM + ROPE)
    wait()
    release()
    table += (tile // query_tiles if slots is None else tl.load(slots + tile // query_tiles)) * width
    seen = tl.load(visible + row, live, other=0)
    queries = tl.load(q + channel, live[:, None] & (channel < DIM), other=0.0)
    if ROPE:
        queries_rope = tl.load(q + DIM + rope_channel, live[:, None] & (rope_channel < ROPE), other=0.0)
    # FP8 widens to float16 in one instruction, and to bfloat16 in several. But converted queries stay in registers.
    if k_scales is not None and (QUERIES * DIM_TILE <= REGISTER_QUERIES or queries.dtype != tl.bfloat16):
        queries = tl.clamp(queries.to(tl.float32), -FLOAT16_MAX, FLOAT16_MAX).to(tl.float16)
    start, end = split_range(tl.max(seen), split, splits, KEYS)
    running_max = tl.full((QUERIES,), NO_SCORE, tl.float32)
    exp_sum = tl.zeros((QUERIES, KEYS), tl.float32)
    total = tl.zeros((QUERIES, DIM_TILE), tl.float32)
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        if slots is None:
            at = tl.load(table + key, key < end, other=0).to(tl.int64)
        else:
            at = (tl.load(table + first // KEYS).to(tl.int64) * KEYS + tl.arange(0, KEYS)) * KV_HEADS + kv_head
        mask = (key < end)[:, None] & (channel < DIM)
        stored = tl.load(k_cache + at[:, None] * DIM + channel, mask, other=0.0)
        if ROPE or aux_cache is None:
            k = stored.to(queries.dtype) if k_scales is None else _widen_once(stored, queries.dtype)
            v = k
        else:
            k = widen_fp8(stored).to(queries.dtype)
            v = widen_fp8(tl.load(aux_cache + at[:, None] * DIM + channel, mask, other=0.0)).to(queries.dtype)
        scores, v_scales = tl.dot(queries, tl.trans(k)), None
        if k_scales is not None:
            scores *= tl.load(k_scales + at, key < end, other=0.0)[None, :]
            value_scales = k_scales if aux_scales is None else aux_scales
            v_scales = tl.load(value_scales + at, key < end, other=0.0)[None, :]
        if ROPE:
            rope = tl.load(
                aux_cache + at[:, None] * ROPE + rope_channel, (key < end)[:, None] & (rope_channel < ROPE), other=0.0
            )
            scores = tl.dot(queries_rope, tl.trans(rope), scores)
        scores = tl.where(key[None, :] < seen[:, None], scores * (scale * LOG2E), -float("inf"))
        if v_scales is not None and queries.dtype == tl.bfloat16:  # It has the range for weights times scales.
            weights, correction, running_max, exp_sum = softmax_step(scores, None, running_max, exp_sum, 1)
            weights *= v_scales
        else:
            weights, correction, running_max, exp_sum = softmax_step(scores, v_scales, running_max, exp_sum, 1)
        total = tl.dot(weights.to(queries.dtype), v, total * correction[:, None])
    factor, merged_lse = softmax_end(running_max, exp_sum, 1)
    place = (row * splits + split) * (KV_HEADS * HEADS_PER_KV) + head
    out += place[:, None] * DIM + channel
    total *= factor[:, None]
    if INTO:
        live &= start < end
        earlier_lse = tl.load(lse + place, live, other=-float("inf"))
        earlier = tl.load(out, (earlier_lse > -float("inf"))[:, None] & (channel < DIM), other=0.0)
        shares, merged_lse = split_weights(tl.join(earlier_lse, merged_lse))
        earlier_share, share = tl.split(shares)
        total = earlier * earlier_share[:, None] + total * share[:, None]
        tl.debug_barrier()  # Several threads read each LSE, and one writes it.
    tl.store(lse + place, merged_lse, live)
    tl.store(out, total, live[:, None] & (channel < DIM))


class AttentionTiling(NamedTuple):
    queries: int  # In a block.
    stages: int
    resident: int  # Blocks on a multiprocessor.
    splits: int
    warps: int = 4  # Of the Triton kernel.


class Pipeline(NamedTuple):
    most_units: float  # It serves up to this many of `Shape.units`.
    stages: int
    resident: int
    least_tiles: int = 1  # Of a selection's keys, for one block.
    warps: int = 4  # Of the Triton kernel.


def _always(stages: int, resident: int) -> list[Pipeline]:
    return [Pipeline(math.inf, stages, resident)]


# For `attention.cu`, by (dim, rope, FP8, queries in a block). Four resident blocks leave registers for `mla_output` to
# fetch its weights.
TUNED: dict[tuple[int, int, bool, int], list[Pipeline]] = {
    (512, 64, True, 8): [Pipeline(2, 3, 1), Pipeline(32, 3, 1, least_tiles=2), *_always(2, 2)],
    (512, 64, True, 16): _always(2, 2),
    (512, 64, True, 32): _always(1, 2),
    (512, 64, False, 8): [Pipeline(2, 2, 1), Pipeline(4, 1, 4), Pipeline(SMS, 2, 1), *_always(1, 2)],
    (512, 64, False, 16): [Pipeline(SMS, 2, 1), *_always(1, 2)],
    (512, 0, True, 8): [Pipeline(4, 2, 4), Pipeline(32, 3, 1), *_always(2, 2)],
    (512, 0, True, 16): [Pipeline(32, 3, 1, least_tiles=2), *_always(2, 2)],
    (512, 0, True, 32): _always(2, 2),
    **{(512, 0, False, queries): [Pipeline(SMS, 2, 1), *_always(1, 2)] for queries in (8, 16)},
    **{(128, 0, True, queries): _always(3, 2) for queries in (8, 16, 64)},
    **{(128, 0, True, queries): _always(2, 3) for queries in (32, 48)},
    **{(256, 0, True, queries): _always(2, 2) for queries in (8, 16, 32)},
}


WIDE_UNITS = 32  # The Triton kernel takes 64 of MLA's queries to a block, not 16, if that leaves so many blocks.


class Shape(NamedTuple):
    dim: int
    rope: int
    fp8: bool
    kv_heads: int
    groups: int
    queries: int  # That one group has for one KV head.
    latent: bool  # The keys are the values too, as in MLA.

    @property
    def cuda_tiles(self) -> list[int]:
        """The numbers of queries in a block for which `attention.cu` is tuned, if it can run."""
        if not on_hopper() or self.latent != (self.dim == 512):  # That width is tuned for MLA, and the rest for GQA.
            return []
        return sorted(queries for *widths, queries in TUNED if widths == [self.dim, self.rope, self.fp8])

    def units(self, tile: int) -> int:
        """The blocks for each split of the keys, if each takes `tile` queries."""
        return self.groups * triton.cdiv(self.queries, tile) * self.kv_heads


def _triton_tiles(shape: Shape) -> list[int]:
    """The numbers of queries in a block that fit on the GPU."""
    if shape.latent:
        roomy = gpu().capability[0] == 9 and shape.dim <= 512  # Triton 3.6 cannot compile 64 for a B200.
        return [64] if roomy and shape.queries >= 64 and shape.units(64) >= WIDE_UNITS else [16]
    return [16, 32] if shape.dim > 128 and gpu().little_shared_memory else [16, 32, 64]


def _triton_pipeline(shape: Shape, tile: int) -> list[Pipeline]:
    if shape.latent and shape.fp8 and tile == 16 and shape.dim <= 512 and gpu().capability[0] == 9:
        return [Pipeline(4, 1, 1, warps=8), *_always(1, 2)]
    if shape.latent:  # FP8 keys take a second buffer, in which they are widened.
        return [Pipeline(math.inf, 1 if shape.fp8 and gpu().little_shared_memory else 2, 1, warps=8)]
    return _always(5 if shape.dim <= 128 else 3, 2)


def _choose_tiling(shape: Shape, keys: Batch | Selection) -> AttentionTiling:
    choices = shape.cuda_tiles or _triton_tiles(shape)
    tile = next((choice for choice in choices if choice >= shape.queries), choices[-1])
    units = shape.units(tile)
    pipelines = TUNED[shape.dim, shape.rope, shape.fp8, tile] if shape.cuda_tiles else _triton_pipeline(shape, tile)
    pipeline = next(each for each in pipelines if units <= each.most_units)
    blocks = pipeline.resident * SMS
    if isinstance(keys, Selection):
        key_tiles = max(1, round(keys.cache_rows.shape[1] / KEYS.value))  # A few more keys are not worth a split.
        tiles_each = max(pipeline.least_tiles, triton.cdiv(key_tiles, count_splits(units, blocks, key_tiles)))
        splits = triton.cdiv(key_tiles, tiles_each)
    else:
        most = min(64 if shape.latent else 128, triton.cdiv(keys.page_table.shape[1], 2))
        splits = count_splits(units, blocks, most)
    return AttentionTiling(tile, pipeline.stages, pipeline.resident, splits, pipeline.warps)


def attend(
    q: Tensor,
    cache: tuple[Store, Store],
    keys: Batch | Selection,
    scale: float,
    into: AttentionState | None = None,
    tiling: AttentionTiling | None = None,
) -> AttentionState:
    """`cache` holds GQA's keys and values, or MLA's latents and their RoPE part, which may have no channels.

    With `into`, which only a `Selection` may have, each split of the keys is merged into the same split of it.
    """
    rows, heads, width = q.shape
    k_store, aux_store = cache
    dim = k_store.values.shape[-1]
    vectors = k_store.values.shape[:-1].numel()
    kv_heads = vectors // len(k_store.values)
    rope = width - dim
    fp8 = k_store.scales is not None
    if isinstance(keys, Selection):
        table, slots, visible, group = keys.cache_rows, None, keys.counts, 1
    else:
        table, slots, visible, group = keys.page_table, keys.slots, keys.visible, keys.group
    no_aux = aux_store.values.shape[-1] == 0
    shape = Shape(dim, rope, fp8, kv_heads, rows // group, group * heads // kv_heads, latent=no_aux or rope > 0)
    tiling = tiling or _choose_tiling(shape, keys)
    attended = empty_attended(q, tiling.splits, dim) if into is None else into
    units, splits = shape.units(tiling.queries), attended.lse.shape[1]

    stores = *k_store, *((None, None) if no_aux else aux_store)
    arguments = q, *stores, table, slots, visible, *attended, scale, group, table.shape[1]
    sizes = {
        "KV_HEADS": kv_heads,
        "HEADS_PER_KV": heads // kv_heads,
        "DIM": dim,
        "ROPE": rope,
        "QUERIES": tiling.queries,
    }
    sizes["INTO"] = int(into is not None)
    if shape.cuda_tiles:
        key_bytes = sum(store.values.shape[-1] * store.values.element_size() for store in cache)
        # The source asserts that its `Shared` fits.
        shared_bytes = tiling.stages * KEYS.value * (key_bytes + 12) + tiling.queries * (2 * width + 152)
        macros = sizes | {"SPARSE": int(slots is None), "FP8": int(fp8), "LATENT": int(shape.latent)}
        macros |= {"STAGES": tiling.stages, "RESIDENT": tiling.resident}
        macros["PREFETCH"] = tiling.stages if slots is None and units <= 2 * SMS else 0
        program = Program("attention.cu", 128, shared_bytes, tuple(macros.items()))
        program.launch("attend", units * splits, *arguments, vectors, units)
    else:
        widths = {"DIM_TILE": padded(dim), "ROPE_TILE": padded(rope)}
        launch(
            _attend, (units, splits), *arguments, **sizes, **widths, num_stages=tiling.stages, num_warps=tiling.warps
        )
    return attended
