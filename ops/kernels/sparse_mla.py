"""Sparse MLA. Heads in multiples of 64 run `sparse_mla.cu`, and `attend` takes the rest."""

import torch
import triton
from torch import Tensor

from braid.ops.kernels.attention import AttentionTiling, attend
from braid.ops.kernels.launch import gpu
from braid.ops.kernels.mla_decode import fits_hopper_mla
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.paged import count_splits, empty_attended
from braid.ops.mla import LatentCache
from braid.ops.tensors import AttentionState, Selection

HEADS = 64  # In a work item.
KEYS = 64  # In a tile.
MAX_ITEMS = 32  # For one block.
MAX_SPLITS = 8  # A DCP8 rank has about 4 tiles of a row's keys, and each further split is more to merge.


def _narrow_tiling(units: int, fp8: bool, splits: int) -> AttentionTiling | None:
    """A few rows of 64 heads leave most of the card idle, and `attend`'s blocks of fewer heads finish sooner."""
    if units <= 2:
        return AttentionTiling(queries=8, stages=1, resident=4, splits=splits)
    if units <= (8 if fp8 else 4):
        return AttentionTiling(queries=16, stages=1, resident=2, splits=splits)
    return None


def sparse_mla(
    q: Tensor, cache: LatentCache, selection: Selection, scale: float, into: AttentionState | None = None
) -> AttentionState:
    rows, heads, width = q.shape
    rank = cache.latent.values.shape[1]
    top_k = selection.cache_rows.shape[1]
    if not fits_hopper_mla(rank, width - rank) or heads % HEADS or q.dtype != torch.bfloat16:
        return attend(q, cache, selection, scale, into)
    units, multiprocessors = rows * heads // HEADS, gpu().multiprocessors
    splits = count_splits(units, multiprocessors, min(MAX_SPLITS, triton.cdiv(top_k, KEYS)))
    fp8 = cache.latent.scales is not None
    if narrow := _narrow_tiling(units, fp8, splits):
        return attend(q, cache, selection, scale, into, narrow)

    attended = empty_attended(q, splits, rank) if into is None else into
    splits = attended.lse.shape[1]
    items = units * splits
    blocks = min(items, multiprocessors * triton.cdiv(items, multiprocessors * MAX_ITEMS))
    macros = ("HEADS", heads), ("FP8", int(fp8)), ("INTO", int(into is not None))
    tensors = q, *cache.latent, cache.rope.values, *selection, *attended
    program = Program("sparse_mla.cu", 512, 227 * 1024, macros)
    program.launch("sparse_mla", blocks, *tensors, scale, top_k, units, splits)
    return attended
