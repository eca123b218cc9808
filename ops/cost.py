"""What one call of an op cannot avoid: the bytes of weights and cache that it reads, and its arithmetic."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from braid.config import PAGE_TOKENS
from braid.ops.moe import EVERY_EXPERT, ExpertShard, Router, Routing, local_ids, route
from braid.ops.tensors import Batch, Selection


class Cost(NamedTuple):
    bytes: float = 0
    flops: float = 0  # Of BF16. Two of FP8 count as one, since they take as long.


class Count(NamedTuple):
    """Of experts or keys."""

    distinct: float  # Each is read once, however many rows use it.
    uses: float  # By one row each.


class Load(Protocol):
    """The part of a cost that depends on the data."""

    def routed(self, x: Tensor, router: Router, positions: Tensor) -> Count:
        """The routed experts that the rows will choose."""

    def visited(self, routing: Routing, experts: int, shard: ExpertShard = EVERY_EXPERT) -> Count:
        """The first `experts` of the shard, among those that the rows have chosen."""

    def selected(self, selection: Selection) -> Count: ...

    def visible(self, batch: Batch) -> Count: ...


def cost(op: str, args: tuple[Any, ...], load: Load) -> Cost:
    match op, args:
        case "linear" | "mlp", (x, *weights):
            return _gemms(weights, len(x.values))
        case "logits" | "mla_query", (x, weight, *_):
            return _gemms(weight, len(x))
        case "mla_output", (attended, weight, *_):
            return _gemms(weight, len(attended.lse))
        case "read_streams", (streams, weights, *_):
            return _gemms(weights.projection, len(streams))
        case "select_experts", (x, router, *_):
            return _gemms(router.weight, len(x))
        case "moe", (x, router, experts, positions, *_):
            routed = load.routed(x.values, router, positions)
            shared = len(experts.down.values) - len(router.bias)
            visits = Count(routed.distinct + shared, routed.uses + shared * routed.uses / router.top_k)
            return _sum(_gemms(router.weight, len(positions)), _experts(experts, visits))
        case "moe_nvfp4", (x, router, gate_up, down, _, positions, *_):
            visits = load.routed(x, router, positions)
            return _sum(_gemms(router.weight, len(x)), _experts((gate_up, down), visits))
        case "run_experts", (_, routing, experts, *shard):
            return _experts(experts, load.visited(routing, len(experts.down.values), *shard))
        case "run_experts_nvfp4", (_, routing, gate_up, down, *_):
            return _experts((gate_up, down), load.visited(routing, len(_tensors(down)[0])))
        case "sparse_mla", (q, cache, selection, *_):
            return _attention(cache, load.selected(selection), q.shape[1] * (q.shape[2] + cache.latent.values.shape[1]))
        case "dense_mla", (q, cache, batch, *_):
            return _attention(cache, load.visible(batch), q.shape[1] * (q.shape[2] + cache.latent.values.shape[1]))
        case "gqa", (q, cache, batch, *_):
            return _attention(cache, load.visible(batch), 2 * q.shape[1] * q.shape[2])
        case "index_select" | "index_candidates", (query, cache, batch, *_):
            return _attention(cache, load.visible(batch), _multiplications(query.heads) / len(query.heads))
        case "delta_net" | "kimi_delta", (_, _, _, state, batch, *_):  # A matrix is written when pending rows fill up.
            requests = min(len(batch.slots), len(state.matrix))
            return Cost(requests * state.matrix[0].nbytes * (1 + batch.group / state.keys.shape[1]))
    return Cost()


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _multiplications(x: Tensor) -> float:
    """For one row, with x as the weight. NVFP4 packs four values in an int16, and runs as BF16."""
    return 4 * x.numel() if x.dtype == torch.int16 else x.numel() * min(1, x.itemsize / 2)


def _sum(a: Cost, b: Cost) -> Cost:
    return Cost(a.bytes + b.bytes, a.flops + b.flops)


def _gemms(weights: object, rows: int) -> Cost:
    tensors = _tensors(weights)
    return Cost(sum(x.nbytes for x in tensors), 2 * rows * sum(map(_multiplications, tensors)))


def _experts(weights: object, visits: Count) -> Cost:
    one = _gemms([x[0] for x in _tensors(weights)], rows=1)
    return Cost(one.bytes * visits.distinct, one.flops * visits.uses)


def _attention(cache: object, keys: Count, multiplications: float) -> Cost:
    return Cost(sum(x[0].nbytes for x in _tensors(cache)) * keys.distinct, 2 * multiplications * keys.uses)


class MeasuredLoad:
    """Read from the tensors themselves, which waits for the device."""

    def __init__(self) -> None:
        self.visits: list[Tensor] = []  # For each layer of experts so far, the rows that visited each.

    def routed(self, x: Tensor, router: Router, positions: Tensor) -> Count:
        ids, _ = route(x[positions >= 0], router)
        self.visits.append(visits := ids.flatten().bincount(minlength=len(router.bias)))
        return Count(int(visits.count_nonzero()), int(visits.sum()))

    def visited(self, routing: Routing, experts: int, shard: ExpertShard = EVERY_EXPERT) -> Count:
        ids = routing.ids
        local = local_ids(ids, shard)
        visits = local[(local >= 0) & (local < experts)].bincount(minlength=experts)
        shared = int(((ids == ids[:1]) | (ids < 0)).all(0).sum()) if len(ids) > 1 else 0  # Their slots never vary.
        self.visits.append(visits[: max(1, experts - shared)])
        return Count(int(visits.count_nonzero()), int(visits.sum()))

    def selected(self, selection: Selection) -> Count:
        places = torch.arange(selection.cache_rows.shape[1], device=selection.counts.device)
        chosen = selection.cache_rows[places < selection.counts[:, None]]
        return Count(int(chosen.bincount().count_nonzero()), len(chosen))

    def visible(self, batch: Batch) -> Count:
        slots = batch.slots.long()
        by_group = batch.visible.view(-1, batch.group).amax(1)
        by_slot = by_group.new_zeros(len(batch.page_table)).scatter_reduce(0, slots, by_group, "amax")
        return Count(int(by_slot.sum()), int(batch.visible.sum()))


class AssumedLoad(NamedTuple):
    """For meta tensors: `requests` of one context, no padding, and experts and keys that are chosen evenly."""

    requests: int
    context: int
    shards: int  # The ranks that share out a request's keys.

    def routed(self, x: Tensor, router: Router, positions: Tensor) -> Count:
        return _evenly(len(router.bias), len(positions), router.top_k)

    def visited(self, routing: Routing, experts: int, shard: ExpertShard = EVERY_EXPERT) -> Count:
        rows, slots = routing.ids.shape
        return _evenly(experts, rows, slots / shard.size)

    def selected(self, selection: Selection) -> Count:
        rows, top_k = selection.cache_rows.shape
        uses = rows * min(top_k, self.context) / self.shards
        return Count(min(uses, self.requests * self.context / self.shards), uses)

    def visible(self, batch: Batch) -> Count:
        keys = min(self.context / batch.shards, batch.page_table.shape[1] * PAGE_TOKENS)
        return Count(min(self.requests, len(batch.slots)) * keys, len(batch.visible) * keys)


def _evenly(experts: int, rows: int, choices: float) -> Count:
    return Count(experts * (1 - (1 - min(1, choices / experts)) ** rows), rows * choices)
