"""Attention over keys that are shared out between the ranks of a DCP group."""

from collections.abc import Callable

from torch import Tensor

from braid.comm.group import Group
from braid.ops.table import Ops
from braid.ops.tensors import Attended


def attend_across(dcp: Group, ops: Ops, query: Tensor, attend: Callable[[Tensor], Attended]) -> Attended:
    """This rank's heads over every rank's keys, as one split from each rank. query: [rows, heads, dim].

    Queries travel and keys stay put, in prefill too, so memory grows with the rows and not with the context.
    """
    if dcp.size == 1:
        return attend(query)
    rows, heads, dim = query.shape
    [queries] = dcp.all_to_all_rows(query.reshape(rows, 1, -1).expand(-1, dcp.size, -1))
    out, lse = dcp.all_to_all_rows(
        *(x.view(rows, dcp.size, -1) for x in ops.merge(attend(queries.view(rows, -1, dim))))
    )
    return Attended(out.unflatten(-1, (heads, -1)), lse)
