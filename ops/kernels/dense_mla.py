"""Dense MLA. Many queries over a BF16 cache run `dense_mla.cu`, and `attend` takes the rest."""

import triton
from torch import Tensor

from braid.ops.kernels.attention import attend
from braid.ops.kernels.launch import SMS
from braid.ops.kernels.mla_decode import fits_hopper_mla
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.paged import count_splits, empty_attended
from braid.ops.mla import LatentCache
from braid.ops.tensors import AttentionState, Batch

QUERIES = 64  # In a block.


def dense_mla(q: Tensor, cache: LatentCache, batch: Batch, scale: float) -> AttentionState:
    rows, heads, width = q.shape
    rank, pages = cache.latent.values.shape[1], batch.page_table.shape[1]
    if not fits_hopper_mla(rank, width - rank) or cache.latent.scales is not None or batch.group * heads <= 16:
        return attend(q, cache, batch, scale)
    units = rows // batch.group * triton.cdiv(batch.group * heads, QUERIES)
    splits = count_splits(units, SMS, min(64, triton.cdiv(pages, 2)))
    attended = empty_attended(q, splits, rank)
    tensors = q, cache.latent.values, cache.rope.values, batch.page_table, batch.slots, batch.visible, *attended
    program = Program("dense_mla.cu", 256, 225 * 1024, (("HEADS", heads),))
    program.launch("dense_mla", units * splits, *tensors, scale, batch.group, pages, units)
    return attended
