"""The indexer on Hopper: a kernel for the query, then one for the scores and one for their top-k."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import triton
from torch import Tensor

from braid.config import PAGE_TOKENS, ConfigError
from braid.ops.indexer import IndexQuery
from braid.ops.kernels.index_query import index_query
from braid.ops.kernels.index_scores import MAX_ROW_TILES, score_keys, score_width, tile_rows
from braid.ops.kernels.launch import SMS
from braid.ops.kernels.nvrtc import Program
from braid.ops.paged import Store
from braid.ops.tensors import Batch, Selection

__all__ = ["index_candidates", "index_keep", "index_merge", "index_query", "index_quotas", "index_select"]

SCORE_BYTES = 1 << 29  # The most scratch memory that scores take. More rows are scored a chunk at a time.
MAX_TOP_K = 4096


def index_select(query: IndexQuery, cache: Store, batch: Batch, top_k: int, lead: int = 0) -> Selection:
    selection, total = empty_selection(batch, top_k), len(batch.visible)
    for rows, chunk, scores in scored_chunks(query, cache, batch, skip=top_k):
        tensors = scores, chunk.visible, chunk.slots, batch.page_table, *selection
        scalars = batch.group, batch.page_table.shape[1], (rows.start - lead) % total, total
        _top_k("index_select", len(scores), top_k, *tensors, *scalars)
    return selection


def index_candidates(query: IndexQuery, cache: Store, batch: Batch, top_k: int, padding: int = 0) -> Tensor:
    candidates = batch.visible.new_empty(len(batch.visible) + padding, 2, top_k)
    for rows, chunk, scores in scored_chunks(query, cache, batch, skip=0):
        out = candidates[rows] if rows.stop < len(batch.visible) else candidates[rows.start :]
        _top_k(
            "index_candidates", len(out), top_k, scores, chunk.visible, out, *scores.shape, batch.shard, batch.shards
        )
    return candidates


def index_merge(candidates: Tensor, batch: Batch) -> Selection:
    shards, share_rows, _, top_k = candidates.shape[-4:]
    assert shards == batch.shards and candidates.is_contiguous()
    selection = empty_selection(batch, top_k)
    pages = batch.page_table.shape[1]
    arguments = candidates, batch.slots, batch.page_table, *selection, batch.group, pages
    _top_k("index_merge", len(batch.visible), top_k, *arguments, batch.shard, shards, share_rows)
    return selection


def index_quotas(candidates: Tensor) -> Tensor:
    shards, rows, _, top_k = candidates.shape
    assert candidates.is_contiguous()
    quotas = candidates.new_empty(shards, rows)
    cluster = 8 if 8 * rows <= 2 * SMS else 1
    _program(top_k, cluster, 512).launch("index_quotas", rows * cluster, candidates, quotas, shards)
    return quotas


def index_keep(candidates: Tensor, quotas: Tensor, batch: Batch) -> Selection:
    rows, _, top_k = candidates.shape
    selection = empty_selection(batch, top_k)
    pages = batch.page_table.shape[1]
    arguments = candidates, quotas, batch.slots, batch.page_table, *selection, batch.group, pages, batch.shards
    _program(top_k, 1, 512).launch("index_keep", rows, *arguments)
    return selection


def empty_selection(batch: Batch, top_k: int) -> Selection:
    return Selection(batch.visible.new_empty(len(batch.visible), top_k), torch.empty_like(batch.visible))


def scored_chunks(query: IndexQuery, cache: Store, batch: Batch, skip: int) -> Iterator[tuple[slice, Batch, Tensor]]:
    """Even chunks of whole groups: their rows, their batch, and their scores, which the next chunk overwrites."""
    group = batch.group
    groups = len(batch.slots)
    width = score_width(batch)
    row_tiles = triton.cdiv(group, tile_rows(group, query.heads.shape[1]))
    most = max(1, min(SCORE_BYTES // (4 * group * width), MAX_ROW_TILES // row_tiles))
    chunks = triton.cdiv(groups, most)
    step = triton.cdiv(groups, chunks)
    scores = batch.visible.new_empty(step * group, width)
    for first in range(0, groups, step):
        rows = slice(first * group, (first + step) * group)
        chunk = replace(batch, slots=batch.slots[first : first + step], visible=batch.visible[rows])
        score_keys(IndexQuery(query.heads[rows], query.weights[rows]), cache, chunk, skip, scores)
        yield rows, chunk, scores[: len(chunk.visible)]


def _top_k(kernel: str, rows: int, top_k: int, *arguments: Tensor | int) -> None:
    # Few rows would leave multiprocessors idle. With many, two small blocks on each hide one another's barriers.
    cluster = 8 if 8 * rows <= SMS else 1
    threads = 1024 if cluster == 1 and rows <= SMS else 512
    _program(top_k, cluster, threads).launch(kernel, rows * cluster, *arguments)


def _program(top_k: int, cluster: int, threads: int) -> Program:
    if top_k > MAX_TOP_K or top_k % 4:
        raise ConfigError(f"index_topk is {top_k}, and the GPU kernels need a multiple of 4 up to {MAX_TOP_K}")
    macros = ("TOP_K", top_k), ("PAGE", PAGE_TOKENS), ("CLUSTER", cluster)
    return Program("top_k.cu", threads, 73 * 1024 + 4 * top_k, macros)
