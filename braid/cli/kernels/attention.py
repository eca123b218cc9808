"""MLA and GQA. Sparse rows choose their keys at random, so they share fewer than real ones do."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from braid.cli.kernels.inputs import normal
from braid.cli.kernels.timing import Calls, KernelCase
from braid.config import PAGE_TOKENS
from braid.ops.gqa import KVCache
from braid.ops.kernels import dense_mla as dense
from braid.ops.kernels import gqa as grouped
from braid.ops.kernels import mla, paged
from braid.ops.kernels import sparse_mla as sparse
from braid.ops.mla import LatentCache
from braid.ops.paged import Store, cache_rows
from braid.ops.step import Paging, locate
from braid.ops.tensors import FP8, Batch, Norm, Selection

KINDS = {"FP8": FP8, "BF16": torch.bfloat16}
SHAPES = (1, 4, 32768), (4, 4, 32768), (16, 4, 32768), (64, 4, 8192), (1, 8192, 32768)  # Requests, rows, context.
POOL = 1 << 21  # Tokens in the KV cache.
TOP_K = 2048
SCALE = 1 / 16
MLA_CHANNELS = 576 + 512  # Of a query and its result, and so the multiply-adds for each key.


class SparseInputs(NamedTuple):
    name: str
    cache: LatentCache
    batches: list[Batch]
    selections: list[Selection]  # One for each batch.
    size: int  # The bytes of the distinct keys that a call reads.


def store(dtype: torch.dtype, *shape: int) -> Store:
    if dtype != FP8:
        return Store(normal(POOL, *shape), None)
    return Store(normal(POOL, *shape, dtype=FP8, scale=50), (1 + torch.rand(POOL, *shape[:-1])) / 75)


def batches(requests: int, rows: int, context: int) -> list[Batch]:
    """The last `rows` positions of each request, on scattered pages that no other batch has. Slot 0 is padding."""
    tables = torch.randperm(POOL // PAGE_TOKENS, dtype=torch.int32).view(-1, requests, context // PAGE_TOKENS)
    positions = torch.arange(context - rows, context, dtype=torch.int32).repeat(requests)
    slots = torch.arange(1, requests + 1, dtype=torch.int32).repeat_interleave(max(1, rows // 16))
    pagings = (
        Paging(torch.cat([table[:1], table]), torch.rand(32), 0, 1) for table in tables[: 40 if rows < 16 else 2]
    )
    return [locate(positions, 0, slots, paging) for paging in pagings]


def label(requests: int, rows: int, context: int) -> str:
    return f"{requests} x {rows} rows at {context // 1024}k"


def _select(batch: Batch, context: int, count: int = TOP_K) -> Selection:
    keys = torch.rand(len(batch.visible), context, dtype=torch.float16).topk(count).indices.sort().values
    chosen = cache_rows(batch.page_table, batch.slots.repeat_interleave(batch.group)[:, None], keys)
    return Selection(functional.pad(chosen.int(), (0, TOP_K - count)), torch.full_like(batch.visible, count))


def _entry_bytes(cache: LatentCache | KVCache) -> int:
    return sum(x[0].nbytes for part in cache for x in part if x is not None)


def _flashinfer(q: Tensor, cache: LatentCache, tables: list[Tensor], page: int) -> Calls:
    """Its MLA, with a request for each line of a table. Pages of one key make it sparse."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    requests, pages = tables[0].shape
    scratch = torch.empty(128 << 20, dtype=torch.uint8)
    starts = torch.arange(requests + 1, dtype=torch.int32)
    lengths = torch.full_like(starts[1:], pages * page)
    query = tuple(q.split([512, 64], -1))
    stores = tuple(part.values.unflatten(0, (-1, page)) for part in cache)
    sizes = dict(num_heads=q.shape[1], head_dim_ckv=512, head_dim_kpe=64, page_size=page, sm_scale=SCALE)
    forms = dict(q_data_type=q.dtype, kv_data_type=q.dtype, query_layout="split", kv_cache_layout="split")
    calls = []
    for table in tables:
        metadata = MLAPlanMetadata.csr(starts * (len(q) // requests), starts * pages, table.flatten(), lengths)
        with torch.device("cpu"):
            wrapper = BatchMLAPagedAttentionWrapper(scratch, backend="fa3")
            wrapper.plan(metadata=metadata, causal=True, **sizes, **forms)
        calls.append(partial(wrapper.run, query=query, kv_cache=stores))
    return calls


def _mla_flop(queries: int, keys: int) -> int:
    """In BF16, which counts twice."""
    return 4 * queries * keys * MLA_CHANNELS


def _sparse_inputs() -> Iterator[SparseInputs]:
    """One TP8 rank of GLM-5.2."""
    for kind, dtype in KINDS.items():
        cache = LatentCache(store(dtype, 512), store(torch.bfloat16, 64))
        for requests, rows, context in SHAPES:
            every = batches(requests, rows, context)
            selections = [_select(batch, context) for batch in every]
            size = len(selections[0].cache_rows.unique()) * _entry_bytes(cache)
            yield SparseInputs(f"{label(requests, rows, context)}, {kind}", cache, every, selections, size)


def sparse_mla() -> Iterator[KernelCase]:
    """The heads of TP8, of TP4, and of TP8 x DCP4."""
    for name, cache, every, selections, size in _sparse_inputs():
        for heads in (8, 16, 32):
            q = normal(len(every[0].visible), heads, 576)
            calls = [partial(sparse.sparse_mla, q, cache, selection, SCALE) for selection in selections]
            tables = [selection.cache_rows for selection in selections]
            fp8 = cache.latent.scales is not None
            libraries = {} if fp8 else {"FlashInfer": partial(_flashinfer, q, cache, tables, 1)}
            flop = _mla_flop(len(q) * heads, TOP_K)
            yield KernelCase("sparse_mla", f"{name}, {heads} heads", calls, size, flop, libraries)


def sparse_mla_64() -> Iterator[KernelCase]:
    """All of GLM-5.2's heads: over all the selected keys in prefill, and over one DCP8 rank's share in decode."""
    context, share = 131072, TOP_K // 8
    for kind, dtype in KINDS.items():
        cache = LatentCache(store(dtype, 512), store(torch.bfloat16, 64))
        prefill = [((1, rows, context), TOP_K) for rows in (64, 256, 1024)]
        decode = [((requests, 4, context // 8), share) for requests in (1, 16, 64)]
        for (requests, rows, length), keys in prefill + decode:
            selections = [_select(batch, length, keys) for batch in batches(requests, rows, length)]
            q = normal(requests * rows, 64, 576)
            calls = [partial(sparse.sparse_mla, q, cache, selection, SCALE) for selection in selections]
            size = len(selections[0].cache_rows.unique()) * _entry_bytes(cache) + q.nbytes * MLA_CHANNELS // 576
            name = f"{label(requests, rows, length)}, {keys} keys, {kind}"
            yield KernelCase("sparse_mla_64", name, calls, size, _mla_flop(len(q) * 64, keys))


def _layer(
    cache: LatentCache, down: Tensor, q: Tensor, norms: list[Norm], weights: Tensor, batch: Batch, chosen: Selection
) -> None:
    absorb, expand = weights.split([8 * 512 * 192, 8 * 256 * 512])
    mla.mla_latents(down[..., :2048], down[..., 2048:], norms[0], norms[1], cache, batch, True)
    attended = sparse.sparse_mla(mla.mla_query(q, absorb.view(8, 512, 192), batch), cache, chosen, SCALE)
    mla.mla_output(attended, expand.view(8, 256, 512), True)


def mla_layer() -> Iterator[KernelCase]:
    """`mla_latents`, `mla_query`, `sparse_mla` and `mla_output` in a chain."""
    norms = [Norm(normal(2048), 1e-5), Norm(normal(512), 1e-5)]
    weights = normal(40, 8 * 512 * 448, scale=0.05)
    for name, cache, every, selections, size in _sparse_inputs():
        rows = len(every[0].visible)
        parts = 4 if rows <= 64 else 2 if rows <= 256 else 1  # The splits of the GEMM before.
        down = normal(rows, 2 * parts if parts > 1 else 1, 2624)
        q = normal(rows, parts, 2048, scale=0.5)
        calls = [
            partial(_layer, cache, down, q, norms, *each) for each in zip(weights, every, selections, strict=False)
        ]
        yield KernelCase("mla_layer", name, calls, size + weights[0].nbytes, _mla_flop(rows * 8, TOP_K))


def dense_mla() -> Iterator[KernelCase]:
    """One TP8 rank of DeepSeek-V3, with the merge of its splits."""

    def attend(q: Tensor, cache: LatentCache, batch: Batch) -> None:
        paged.merge_heads(dense.dense_mla(q, cache, batch, SCALE), q.dtype, False)

    for kind, dtype in KINDS.items():
        cache = LatentCache(store(dtype, 512), store(torch.bfloat16, 64))
        for requests, rows in (1, 4), (16, 1), (16, 4):
            q = normal(requests * rows, 16, 576)
            every = batches(requests, rows, 32768)[:8]
            keys = requests * 32768
            library = {"FlashInfer": partial(_flashinfer, q, cache, [b.page_table[1:] for b in every], PAGE_TOKENS)}
            name = f"{label(requests, rows, 32768)}, {kind}"
            calls = [partial(attend, q, cache, b) for b in every]
            size = keys * _entry_bytes(cache)
            yield KernelCase(
                "dense_mla", name, calls, size, _mla_flop(rows * 16, keys), {} if dtype == FP8 else library
            )


def _sdpa(q: Tensor, kv_heads: int) -> Calls:
    """All the queries for a KV head become rows of one head, so that its keys are read once."""
    caches = normal(4, 2, 16, kv_heads, 32768, 128)
    return [partial(functional.scaled_dot_product_attention, q.view(16, kv_heads, -1, 128), *kv) for kv in caches]


def gqa() -> Iterator[KernelCase]:
    """One rank of Qwen3-8B at TP2 and of GLM-4.7 at TP8, with the merge of its splits."""

    def attend(q: Tensor, cache: KVCache, batch: Batch) -> None:
        paged.merge_heads(grouped.gqa(q, cache, batch, SCALE), q.dtype, True)

    for (heads, kv_heads), (kind, dtype) in product([(16, 4), (12, 1)], KINDS.items()):
        cache = KVCache(store(dtype, kv_heads, 128), store(dtype, kv_heads, 128))
        keys = 16 * 32768
        for rows in 1, 4:
            q = normal(16 * rows, heads, 128)
            name = f"{label(16, rows, 32768)}, {heads} heads on {kv_heads}, {kind}"
            calls = [partial(attend, q, cache, batch) for batch in batches(16, rows, 32768) * 2]
            library = {} if dtype == FP8 else {"torch's SDPA, unpaged": partial(_sdpa, q, kv_heads)}
            yield KernelCase("gqa", name, calls, keys * _entry_bytes(cache), 4 * keys * rows * heads * 256, library)


OPS = {
    "sparse_mla": sparse_mla,
    "sparse_mla_64": sparse_mla_64,
    "mla_layer": mla_layer,
    "dense_mla": dense_mla,
    "gqa": gqa,
}
