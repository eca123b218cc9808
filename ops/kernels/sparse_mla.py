"""Sparse MLA. Heads in multiples of 64 run `sparse_mla.cu`, and `attend` takes the rest."""

import torch
import triton
from torch import Tensor

from braid.ops.kernels.attention import attend
from braid.ops.kernels.launch import SMS
from braid.ops.kernels.mla_decode import published
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.paged import count_splits, empty_attended
from braid.ops.mla import LatentCache
from braid.ops.tensors import Attended, Selection

HEADS = 64  # In a work item.
KEYS = 64  # In a tile.
MAX_ITEMS = 32  # For one block.
MAX_SPLITS = 8


def program(heads: int, fp8: bool, into: bool) -> Program:
    macros = {"HEADS": heads, "FP8": int(fp8), "STAGES": 3 if fp8 else 2, "INTO": int(into)}
    macros |= dict(GATE=34 if fp8 else 0, SCORE_GROUP=2, SCORE_PENDING=2, SCORE_AHEAD=1, RUN=4)
    macros |= dict(
        SUM_GROUP=2, SUM_PENDING=1, SUM_AHEAD=0, LOADER_REGISTERS=24, SUMMER_REGISTERS=176, SCORER_REGISTERS=136
    )
    return Program("sparse_mla.cu", 512, 227 * 1024, tuple(macros.items()))


def sparse_mla(
    q: Tensor, cache: LatentCache, selection: Selection, scale: float, into: Attended | None = None
) -> Attended:
    rows, heads, width = q.shape
    rank, top_k = cache.latent.values.shape[1], selection.cache_rows.shape[1]
    if not published(rank, width - rank) or heads % HEADS or q.dtype != torch.bfloat16:
        return attend(q, cache, selection, scale, into)
    units = rows * heads // HEADS
    attended = into or empty_attended(q, count_splits(units, SMS, min(MAX_SPLITS, triton.cdiv(top_k, KEYS))), rank)
    splits = attended.lse.shape[1]
    items = units * splits
    blocks = min(items, SMS * triton.cdiv(items, SMS * MAX_ITEMS))
    tensors = q, *cache.latent, cache.rope.values, *selection, *attended
    kernel = program(heads, cache.latent.scales is not None, into is not None)
    kernel.launch("sparse_mla", blocks, *tensors, scale, top_k, units, splits)
    return attended
