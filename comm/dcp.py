"""Attention over keys that are shared out between the ranks of a DCP group."""

from collections.abc import Callable

import torch
from torch import Tensor

from braid.comm.group import Group
from braid.ops.table import Ops
from braid.ops.tensors import Attended


def attend_across(dcp: Group, ops: Ops, query: Tensor, attend: Callable[[Tensor], Attended]) -> Attended:
    """This rank's heads over every rank's keys, as one piece from each rank. query: [rows, heads, dim].

    Queries travel and keys stay put, in prefill too, so memory grows with the rows and not with the context.
    """
    if dcp.size == 1:
        return attend(query)
    rows, heads, _ = query.shape
    local = ops.merge(attend(dcp.gather(query).transpose(0, 1).flatten(1, 2).contiguous()))
    out, lse = (x.view(rows, dcp.size, -1).transpose(0, 1) for x in local)
    width = out.shape[-1]
    padding = lse.new_empty(dcp.size, rows, -heads % 16)  # Keeps every row of the message aligned.
    pieces = dcp.exchange(torch.cat([out, lse, padding], -1)).transpose(0, 1)
    return Attended(pieces[..., :width].unflatten(-1, (heads, -1)), pieces[..., width : width + heads])
