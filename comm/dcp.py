"""Attention over keys that are shared out between the ranks of a DCP group. Here the queries travel, not the keys."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from braid.comm.group import Group
from braid.ops.indexer import IndexQuery
from braid.ops.link import Content
from braid.ops.paged import Store
from braid.ops.table import Ops
from braid.ops.tensors import Activation, AttentionState, Batch, Selection, Terms

SLICE_BYTES = 16 << 20  # The most queries that a rank receives at once. More rows go in slices, which bounds scratch.
MIN_NARROW_ROWS = 32  # From here on, fewer bytes on the links outweigh reading the weights of every rank's heads.
MIN_SHARED_ROWS = 32  # From here on, fewer bytes outweigh a second hop in the indexer's top-k.

Attend = Callable[[Tensor, Batch, slice], AttentionState]
"""Attention over this rank's keys, given some rows' queries [rows, heads, dim], their batch, and which they are."""


class LatentWeights(NamedTuple):
    """Some heads' ways into MLA's latent space and out of it."""

    absorb: Tensor  # [heads, kv_rank, nope_dim]
    expand: Tensor  # [heads, v_dim, kv_rank]


def attend_across(dcp: Group, ops: Ops, query: Tensor, batch: Batch, attend: Attend, fp8: bool) -> Activation:
    """This rank's heads over every rank's keys, side by side. query: [rows, heads, dim]."""
    if dcp.size == 1:
        return ops.merge_heads(attend(query, batch, slice(None)), query.dtype, fp8)

    def some_rows(part: Batch, rows: slice) -> Activation:
        attended = attend(_gather(dcp, ops, query[rows]), part, rows)
        return dcp.reduce_heads(ops, attended, query.dtype, fp8)[0]

    return _in_slices(ops, batch, dcp.size * query[0].nbytes, some_rows)


def mla_across(
    dcp: Group,
    ops: Ops,
    q: Terms,
    batch: Batch,
    attend: Attend,
    own: LatentWeights,
    group: LatentWeights | None,
    fp8: bool,
) -> Activation:
    """As `attend_across`, from queries that are not yet absorbed. `group` has all the group's heads, if this rank does.

    A head is about twice as wide inside the latent space as outside, so with many rows it crosses the links outside.
    """
    dtype = own.absorb.dtype
    heads = len(own.absorb)

    def absorbed(part: Batch, rows: slice) -> Activation:
        query = _gather(dcp, ops, ops.mla_query(q[rows], own.absorb, part))
        merged, lse = dcp.reduce_heads(ops, attend(query, part, rows), dtype, fp8=False)
        return ops.mla_output(AttentionState(merged.values.view(len(lse), 1, heads, -1), lse[:, None]), own.expand, fp8)

    def narrow(part: Batch, rows: slice) -> Activation:
        assert group is not None
        query = ops.mla_query(dcp.gather_heads(ops, q[rows], dtype)[:, None], group.absorb, part)
        attended = attend(query, part, rows)
        expanded = ops.mla_output(attended, group.expand, False).values
        # The splits are merged already. Each stands for the result again, so that their LSEs merge on the way.
        out = expanded.view(len(query), 1, dcp.size * heads, -1).expand(*attended.lse.shape, -1)
        return dcp.reduce_heads(ops, AttentionState(out, attended.lse), dtype, fp8)[0]

    _, kv_rank, nope_dim = own.absorb.shape
    if group is None or len(q) < MIN_NARROW_ROWS:
        width = q.shape[2] + heads * (kv_rank - nope_dim)
        some_rows = absorbed
    else:
        width = max(q.shape[2], heads * own.expand.shape[1])
        some_rows = narrow
    return _in_slices(ops, batch, dcp.size * width * dtype.itemsize, some_rows)


def select_across(dcp: Group, ops: Ops, query: IndexQuery, keys: Store, batch: Batch, top_k: int) -> Selection:
    """This rank's keys among the best of all ranks' candidates.

    With many rows, each rank takes the top-k for a share of them, and tells the others how many of their
    candidates to keep.
    """
    rows = len(batch.visible)
    if rows < MIN_SHARED_ROWS:
        return ops.index_merge(dcp.all_gather(ops.index_candidates(query, keys, batch, top_k)), batch)
    candidates = ops.index_candidates(query, keys, batch, top_k, -rows % dcp.size)
    own_share = dcp.all_to_all(candidates.unflatten(0, (dcp.size, -1)), Content(by_row=True))
    quotas = dcp.all_to_all(ops.index_quotas(own_share))
    return ops.index_keep(candidates[:rows], quotas.flatten()[:rows], batch)


def _gather(dcp: Group, ops: Ops, query: Tensor) -> Tensor:
    rows, _, dim = query.shape
    return dcp.gather_heads(ops, query.reshape(rows, 1, -1), query.dtype).view(rows, -1, dim)


def _in_slices(ops: Ops, batch: Batch, row_bytes: int, work: Callable[[Batch, slice], Activation]) -> Activation:
    most_groups = SLICE_BYTES // (batch.group * row_bytes)
    return _by_halves(ops, batch, range(len(batch.slots)), most_groups, work)


def _by_halves(
    ops: Ops, batch: Batch, groups: range, most: int, work: Callable[[Batch, slice], Activation]
) -> Activation:
    """Halve the batch's `groups` until at most so many are left, or one."""
    if len(groups) <= max(1, most):
        rows = slice(groups.start * batch.group, groups.stop * batch.group)
        return work(batch.groups(groups.start, groups.stop), rows)
    middle = len(groups) // 2
    return ops.join_rows(*(_by_halves(ops, batch, half, most, work) for half in (groups[:middle], groups[middle:])))
