"""GLM-5.2's indexer."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from braid.cli.kernels.attention import SHAPES, TOP_K, batches, label, store
from braid.cli.kernels.inputs import normal
from braid.cli.kernels.timing import Calls, KernelCase
from braid.config import PAGE_TOKENS
from braid.ops.kernels import indexer as kernels
from braid.ops.paged import Store
from braid.ops.tensors import FP8, Batch, Norm

HEADS, DIM = 32, 128


def _layer(projections: list[Tensor], norm: Norm, cache: Store, batch: Batch) -> None:
    q, k, weights = projections
    kernels.index_select(kernels.index_query(q, k, weights, norm, cache, batch, True), cache, batch, TOP_K)


def _deep_gemm(every: list[Batch], cache: Store, context: int) -> Calls:
    """From finished queries to unsorted positions. It scores at most two rows for each read of the keys."""
    import deep_gemm

    assert cache.scales is not None
    pages = [part.view(torch.uint8).view(len(part) // PAGE_TOKENS, -1) for part in (cache.values, cache.scales)]
    keys = torch.cat(pages, 1).view(-1, PAGE_TOKENS, 1, DIM + 4)
    lengths = every[0].visible.view(-1, 2)
    q = normal(len(lengths), 2, HEADS, DIM, dtype=FP8)
    weights = torch.randn(2 * len(lengths), HEADS)
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_TOKENS, deep_gemm.get_num_sms())

    def select(table: Tensor) -> None:
        deep_gemm.fp8_paged_mqa_logits(q, keys, weights, lengths, table, plan, context).topk(TOP_K, sorted=False)

    return [partial(select, batch.page_table[1:].repeat_interleave(batch.group // 2, 0)) for batch in every]


def indexer() -> Iterator[KernelCase]:
    """`index_query` and `index_select` in a chain."""
    cache, norm = store(FP8, DIM), Norm(normal(DIM), 1e-6, normal(DIM))
    for requests, rows, context in *SHAPES, (4, 4, 131072):
        projections = [normal(requests * rows, 4 if rows < 16 else 1, width) for width in (HEADS * DIM, DIM, HEADS)]
        every = batches(requests, rows, context)
        calls = [partial(_layer, projections, norm, cache, batch) for batch in every]
        size = requests * context * (DIM + 4)
        flop = 2 * HEADS * DIM * requests * rows * (context - rows // 2)
        library = {"deep_gemm and torch.topk": partial(_deep_gemm, every, cache, context)} if rows < 16 else {}
        yield KernelCase("indexer", label(requests, rows, context), calls, size, flop, library)


OPS = {"indexer": indexer}
