"""Ops, groups and a sampler that also give each call's inputs to the reference, and note how far the two differ.

The error is that of the worst row, relative to the row's norm, so one wrong row cannot hide among thousands.
It is 1 at most, as for integers that differ and for NaN. Both get the same inputs, so a fault stays with its op.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from braid.comm.group import ANYTHING, Group, Partial
from braid.comm.workspace import Workspace
from braid.ops import paged, sampling
from braid.ops.deltanet import Recurrent
from braid.ops.gather import Chunks, PageCopy, Transfer
from braid.ops.gqa import KVCache
from braid.ops.indexer import IndexQuery
from braid.ops.link import Content
from braid.ops.mla import LatentCache
from braid.ops.moe import Router, route
from braid.ops.packing import packing
from braid.ops.pools import Pools
from braid.ops.step import Accepted
from braid.ops.streams import Mix
from braid.ops.table import Ops
from braid.ops.tensors import FP8, Activation, AttentionState, Batch, Norm, Selection, Terms, total
from braid.workers.sampler import Sampled, Sampler

CLOSE = 2**-6  # Two steps of BF16.
COARSE = 2**-4  # Half a step of FP8: for its codes, and for ops that quantise between two GEMMs.
REQUANTIZING = ("mlp", "moe", "run_experts")
GREEDY_OPS = ("find_candidates", "merge_candidates", "argmax_tokens")
FILTERING_OPS = ("find_candidates", "merge_candidates", "top_k_histogram", "sum_masses", "pick_tokens")
SAMPLING_OPS = (*FILTERING_OPS, "argmax_tokens")  # Only their outcome is specified.
WRITTEN = (paged.Store, LatentCache, KVCache, Recurrent, Pools, sampling.SamplerState)
WRITTEN_ARGUMENTS = {("save_rows", 0), ("scatter_rows", 1), ("sparse_mla", 4)}


@dataclass
class Finding:
    comparisons: int = 0
    error: float = 0.0  # That which came nearest to its limit, or furthest past it.
    limit: float = CLOSE
    rows: int = 0  # Of the tensor that had it.


@dataclass
class Comparisons:
    progress: Callable[[str], None]
    findings: dict[str, Finding] = field(default_factory=dict)
    enabled: bool = True
    _seen: set[object] = field(default_factory=set)

    def wants(self, name: str, args: object) -> bool:
        """Once for each set of shapes, since those choose a kernel's variant. All ranks give the same answer."""
        leaves = (x.group if isinstance(x, Batch) else x for x in tree_leaves(args))
        key = name, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if not self.enabled or key in self._seen:
            return False
        self._seen.add(key)
        self.progress(name)
        return True

    def compare(self, name: str, got: object, want: object, live: Tensor | None = None, limit: float = CLOSE) -> None:
        """Rows that are not `live` need only be finite."""
        finding = self.findings.setdefault(name, Finding())
        finding.comparisons += 1
        for ours, theirs in zip(_comparable(got), _comparable(want), strict=True):
            error = _error(ours, theirs, live)
            bound = COARSE if theirs.dtype == FP8 else limit
            if error / bound > finding.error / finding.limit:
                finding.error = error
                finding.limit = bound
                finding.rows = len(theirs)


def _comparable(value: Any) -> Iterator[Tensor]:
    """A result's tensors, rows first, without what an implementation is free to choose."""
    match value:
        case Activation(values, codes, scales):
            yield from _comparable([values, codes, None if scales is None else scales.T])
        case AttentionState():
            out, lse = paged.merge(value)
            yield from (out, lse.exp())
        case Selection(cache_rows, counts):
            selected = torch.arange(cache_rows.shape[1], device=counts.device) < counts[:, None]
            yield cache_rows.where(selected, -1).sort().values
        case Accepted(counts, last_rows):
            yield from (counts, last_rows * (counts > 0))
        case Batch():
            yield from (
                value.positions,
                value.visible,
                value.write_at,
                value.rotation * (value.positions >= 0).view(-1, 1, 1),
            )
        case Tensor():
            yield value
        case tuple() | list():
            for part in value:
                yield from _comparable(part)


def _error(got: Tensor, want: Tensor, live: Tensor | None) -> float:
    if got.shape != want.shape:
        return 1.0
    got, want = (x.reshape(len(x), -1) for x in (got, want))
    if want.is_floating_point():
        got = got.float()
        want = want.float()
        errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-20)
    else:
        errors = (got != want).any(1).float()
    if live is not None and len(live) == len(errors):
        errors = errors.where(live | ~got.isfinite().all(1), 0)
    return float(errors.nan_to_num(1).clamp(max=1).max())


def _bits(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each as one row of bytes, so that any difference is an error of 1."""
    return [tensor.cpu().flatten().view(torch.uint8)[None] for tensor in tensors]


def compared_ops(chosen: Ops, comparisons: Comparisons) -> Ops:
    ops = copy.copy(chosen)
    for name in Ops.names():
        if name not in (*SAMPLING_OPS, "move_rows", "copy_strided"):  # The `compare_*` functions cover these.
            setattr(ops, name, partial(_run_both, comparisons, name, getattr(chosen, name)))
    return ops


def _run_both(comparisons: Comparisons, name: str, kernel: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not comparisons.wants(name, (args, options)):
        return kernel(*args, **options)
    if name in ("index_select", "index_candidates"):
        query, keys, *others = args
        args = *_exactly_scored(query, keys), *others
    written = [at for at, arg in enumerate(args) if isinstance(arg, WRITTEN) or (name, at) in WRITTEN_ARGUMENTS]
    copies = [copy.deepcopy(arg) if at in written else arg for at, arg in enumerate(args)]
    want = getattr(Ops, name)(*copies, **options)
    result = got = kernel(*args, **options)
    live = next((arg.positions >= 0 for arg in args if isinstance(arg, Batch)), None)
    if name in ("embed", "linear", "mlp", "moe", "moe_nvfp4", "run_experts", "run_experts_nvfp4", "add_bias"):
        got = total(got)
        want = total(want)
    if name in ("moe", "moe_nvfp4"):
        live = _clearly_routed(args[0].values if name == "moe" else args[0], args[1])
    elif name == "select_experts":  # Two experts whose scores are close may rightly come in either order.
        got, want = ([x.gather(1, each.ids.argsort(stable=True)) for x in each] for each in (got, want))
        live = _clearly_routed(args[0], args[1])
    elif name == "draft_candidates":
        got = sampling.best_pair(got)[1]
        want = sampling.best_pair(want)[1]
        _logits, _positions, _offset, slots, _state = args
        live = slots > 0
    elif name == "save_rows":  # Padding rows race for slot 0.
        args = (args[0][1:],)
        copies = [copies[0][1:]]
    limit = COARSE if name in REQUANTIZING and args[0].codes is not None else CLOSE
    if want is not None:
        comparisons.compare(name, got, want, live, limit)
    for at in written:
        comparisons.compare(name, args[at], copies[at])
    return result


def _exactly_scored(query: IndexQuery, cache: paged.Store) -> tuple[IndexQuery, paged.Store]:
    """The same in small whole numbers, so that no order of summing changes a score, and selections must be equal."""

    def whole(x: Tensor, most: int) -> Tensor:
        return (most * x.float() / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-20)).round().to(x.dtype)

    scales = None if cache.scales is None else cache.scales.log2().round().exp2()
    return IndexQuery(whole(query.heads, 3), whole(query.weights, 7)), paged.Store(whole(cache.values, 3), scales)


def _clearly_routed(x: Tensor, router: Router) -> Tensor:
    """The rows whose experts a nudge does not change. In the others, rounding may rightly choose either way."""
    nudges = [5e-4 * torch.randn_like(x, dtype=torch.float32) for _ in range(3)]
    choices = torch.stack([route(x * (1 + sign * nudge), router)[0].sort()[0] for nudge in nudges for sign in (1, -1)])
    return (choices == choices[0]).all(0).all(1)


class ComparedGroup(Group):
    """Holds whichever route a message takes, NCCL included, to gloo on the host."""

    def __init__(self, name: str, group: Group, host: Group, comparisons: Comparisons) -> None:
        super().__init__(group.rank, group.size, group.collectives, group.routes)
        self.name, self.host, self._comparisons = name, host, comparisons

    def add_norm(
        self, ops: Ops, update: Partial, residual: Tensor | None, norm: Norm, fp8: bool
    ) -> tuple[Activation, Tensor]:
        if self.size == 1 or not self._comparisons.wants(f"{self.name} sum", (update.terms, residual, fp8)):
            return super().add_norm(ops, update, residual, norm, fp8)
        before = self.calls.copy()
        want = Ops.add_norm(self._sum_on_host(update), residual, norm, fp8)
        got = super().add_norm(ops, update, residual, norm, fp8)
        self._comparisons.compare(f"{self.name} sum by {', '.join(self.calls - before)}", got, want)
        return got

    def update_streams(self, ops: Ops, streams: Tensor, update: Partial, mix: Mix) -> Tensor:
        if self.size == 1 or not self._comparisons.wants(f"{self.name} sum into streams", update.terms):
            return super().update_streams(ops, streams, update, mix)
        before = self.calls.copy()
        want = Ops.update_streams(streams, self._sum_on_host(update), mix)
        got = super().update_streams(ops, streams, update, mix)
        self._comparisons.compare(f"{self.name} sum into streams by {', '.join(self.calls - before)}", got, want)
        return got

    def all_gather_many(self, *xs: Tensor, contents: Sequence[Content] = ()) -> list[Tensor]:
        return self._exchange(Group.all_gather_many, xs)

    def all_to_all_many(self, *xs: Tensor, content: Content = ANYTHING) -> list[Tensor]:
        return self._exchange(Group.all_to_all_many, xs)

    def gather_heads(self, ops: Ops, terms: Terms, dtype: torch.dtype) -> Tensor:
        if not self._comparisons.wants(f"{self.name} queries", terms):
            return super().gather_heads(ops, terms, dtype)
        want = self.host.gather_heads(Ops(), terms.cpu(), dtype)
        got = super().gather_heads(ops, terms, dtype)
        self._comparisons.compare(f"{self.name} gather of queries", got.cpu(), want)
        return got

    def reduce_heads(
        self, ops: Ops, attended: AttentionState, dtype: torch.dtype, fp8: bool
    ) -> tuple[Activation, Tensor]:
        if not self._comparisons.wants(f"{self.name} outputs", (attended, fp8)):
            return super().reduce_heads(ops, attended, dtype, fp8)
        want, _ = self.host.reduce_heads(Ops(), AttentionState(*(x.cpu() for x in attended)), dtype, fp8)
        got, lse = super().reduce_heads(ops, attended, dtype, fp8)
        self._comparisons.compare(f"{self.name} merge of outputs", got.values.cpu(), want.values)
        return got, lse

    def _sum_on_host(self, update: Partial) -> Terms:
        closed = total(update.terms).cpu()
        self.host.all_reduce(closed)
        return closed.to(update.terms.device)[:, None]

    def _exchange(self, call: Callable[..., list[Tensor]], parts: Sequence[Tensor]) -> list[Tensor]:
        if self.size == 1 or not self._comparisons.wants(f"{self.name} exchange", parts):
            return call(self, *parts)
        want = call(self.host, *(part.cpu() for part in parts))
        before = self.calls.copy()
        got = call(self, *parts)
        self._comparisons.compare(f"{self.name} exchange by {', '.join(self.calls - before)}", _bits(got), _bits(want))
        return got


def compare_workspace(workspace: Workspace, comparisons: Comparisons) -> None:
    """Holds its exchanges to gloo's on the host, to the bit. Its group is a `ComparedGroup`."""
    group = workspace.group
    exchange = workspace.exchange
    gather_pages = workspace.gather_pages
    assert isinstance(group, ComparedGroup)
    plain = Workspace(group.host, 0, torch.device("cpu"), Ops())

    def compare(name: str, got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
        comparisons.compare(f"{group.name} {name}", _bits(got), _bits(want))

    def both_exchanges(transfers: Sequence[Transfer]) -> None:
        exchange(transfers)
        if comparisons.wants(f"{group.name} rows", [transfer.source for transfer in transfers]):
            blank = [torch.empty(transfer.target.shape, dtype=transfer.target.dtype) for transfer in transfers]
            plain.exchange([Transfer(x.source.cpu(), to, x.local) for x, to in zip(transfers, blank, strict=True)])
            compare("exchange of rows", [transfer.target for transfer in transfers], blank)

    def both_gathers(copies: Sequence[PageCopy], chunks: Chunks, page_table: Tensor, **which: bool) -> None:
        gather_pages(copies, chunks, page_table, **which)
        if comparisons.wants(
            f"{group.name} keys", (chunks, which, [(each.target, each.first_block) for each in copies])
        ):
            on_host = [PageCopy(x.cache.cpu(), x.target.to("cpu", copy=True), x.first_block) for x in copies]
            got = [each.target.clone() for each in on_host]
            plain.gather_pages(on_host, chunks, page_table, **which)
            compare("gather of keys", got, [each.target for each in on_host])

    workspace.exchange = both_exchanges  # type: ignore[method-assign]
    workspace.gather_pages = both_gathers  # type: ignore[method-assign]


def compare_sampler(sampler: Sampler, comparisons: Comparisons) -> None:
    sample = sampler.sample
    plain = copy.copy(sampler)  # They share the requests' state, which sampling only reads.
    plain._ops = Ops()

    def both(logits: Tensor, ids: Tensor, positions: Tensor, slots: Tensor, greedy: bool = False) -> Sampled:
        got = sample(logits, ids, positions, slots, greedy)
        if comparisons.wants("sampling", (ids, greedy)):
            live = (positions >= 0) & (slots > 0).repeat_interleave(ids.shape[1])
            ours, theirs = (  # A padding row's record is never written.
                [x.tokens, None if greedy else x.records[:, 0].view(torch.float32).exp().where(live, 0)]
                for x in (got, plain.sample(logits, ids, positions, slots, greedy))
            )
            comparisons.compare(", ".join(GREEDY_OPS if greedy else FILTERING_OPS), ours, theirs, live)
        return got

    sampler.sample = both  # type: ignore[method-assign]


def compare_move_rows(ops: Ops, tensors: list[Tensor], comparisons: Comparisons) -> None:
    """What offloading does to the cache: pack some rows, and unpack them over others. tensors: [rows, any], int32."""
    width = sum(x.shape[1] for x in tensors)
    results = []
    source, target = torch.randperm(len(tensors[0]), device=tensors[0].device)[: len(tensors[0]) // 2 * 2].chunk(2)
    for move in (ops.move_rows, Ops.move_rows):
        own = [x.clone() for x in tensors]
        packed = tensors[0].new_zeros(1, len(source), width)
        move(packing(own, width), source, packed, unpack=False)
        move(packing(own, width), target, packed, unpack=True)
        results.append([packed[0], *own])
    comparisons.compare("move_rows", results[0], results[1])
