"""The router and the experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from braid.ops.dense import logits, mlp
from braid.ops.tensors import Activation, Terms, Weight


class Router(NamedTuple):
    weight: Tensor  # [routed experts, hidden], the model's dtype; one more row is a gate on the shared experts
    bias: Tensor  # [routed experts], float32; it moves the choice, not the weights
    top_k: int
    scale: float
    softmax: bool = False  # The scores are a softmax over the experts, not sigmoids. The bias is then zero.
    groups: tuple[int, int] = (1, 1)  # n_group and topk_group. A row keeps the groups whose best two score most.


class Experts(NamedTuple):
    """The routed experts, then the shared ones, which every token visits."""

    gate_up: Weight  # [experts, 2 * width, hidden]
    down: Weight  # [experts, hidden, width]
    limit: float | None = None  # As in `mlp`.

    @property
    def by_blocks(self) -> bool:
        """Whether they are FP8, with a scale for each block and no others."""
        return all(weight.quantized and weight.channel_scales is None for weight in (self.gate_up, self.down))


class Routing(NamedTuple):
    """Each row's visits. Its slots are its `top_k` routed experts, then the shared ones. Both are contiguous."""

    ids: Tensor  # [rows, slots], int32; -1 throughout a padding row
    weights: Tensor  # [rows, slots], float32; 0 throughout a padding row


class ExpertShard(NamedTuple):
    """The visits that a rank serves under expert parallelism.

    It holds the `rank`-th of `size` runs of routed experts. It also holds the shared ones, for every `size`-th row.
    """

    rank: int = 0
    size: int = 1
    routed: int = 0  # The routed experts that it holds, which matters only if `size` is above 1.


EVERY_EXPERT = ExpertShard()


def local_ids(ids: Tensor, shard: ExpertShard) -> Tensor:
    """Each visit's expert in this rank's `Experts`, or -1 if the visit is not this rank's."""
    if shard.size == 1:
        return ids
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    all_routed = shard.routed * shard.size
    is_shared = ids >= all_routed
    owners = torch.where(is_shared, rows % shard.size, ids // shard.routed)
    local = torch.where(is_shared, ids - all_routed + shard.routed, ids % shard.routed)
    return local.where(owners == shard.rank, -1)


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each row's experts and their float32 weights, both [rows, top_k]. A tie goes to the lower id."""
    scores = logits(x, router.weight[: len(router.bias)])
    scores = scores.softmax(-1) if router.softmax else scores.sigmoid()
    groups, kept_groups = router.groups
    biased = (scores + router.bias).unflatten(1, (groups, -1))
    group_scores = biased.topk(2).values.sum(-1)
    dropped = group_scores.argsort(dim=-1, descending=True, stable=True)[:, kept_groups:]
    biased.scatter_(1, dropped[..., None].expand(-1, -1, biased.shape[2]), -torch.inf)
    ids = biased.flatten(1).argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
    weights = scores.gather(1, ids)
    return ids, weights / (weights.sum(-1, keepdim=True) + 1e-20) * router.scale


def shared_weight(x: Tensor, router: Router) -> Tensor | float:
    return logits(x, router.weight[-1:]).sigmoid() if len(router.weight) > len(router.bias) else 1.0


def select_experts(x: Tensor, router: Router, shared: int, positions: Tensor) -> Routing:
    """The `shared` experts are numbered after the routed ones. Padding rows (position -1) visit no expert."""
    ids, weights = route(x, router)
    shared_ids = len(router.bias) + torch.arange(shared, device=x.device).expand(len(x), -1)
    shared_weights = weights.new_ones(len(x), shared) * shared_weight(x, router)
    live = positions[:, None] >= 0
    return Routing(
        ids=torch.cat([ids, shared_ids], 1).where(live, -1).int(),
        weights=torch.cat([weights, shared_weights], 1).where(live, 0),
    )


def _weighted_sum(x: Activation, routing: Routing, experts: Experts) -> Terms:
    out = torch.zeros(x.values.shape, dtype=torch.float32, device=routing.ids.device)
    for expert in routing.ids[routing.ids >= 0].unique().tolist():
        rows, slots = (routing.ids == expert).nonzero().T
        gate_up, down = experts.gate_up.select(expert), experts.down.select(expert)
        visitors = Activation(x.values[rows])
        if x.codes is not None and x.scales is not None:
            visitors = Activation(x.values[rows], x.codes[rows], x.scales[:, rows])
        out[rows] += mlp(visitors, gate_up, down, experts.limit)[:, 0] * routing.weights[rows, slots, None]
    return out[:, None]


def run_experts(x: Activation, routing: Routing, experts: Experts, shard: ExpertShard = EVERY_EXPERT) -> Terms:
    """The weighted sum of each row's experts in `shard`, as contiguous terms in the model's dtype.

    FP8 experts read only the codes and scales of x. Padding rows give zeros.
    """
    local = routing._replace(ids=local_ids(routing.ids, shard))
    return _weighted_sum(x, local, experts).to(x.values.dtype)


def moe(x: Activation, router: Router, experts: Experts, positions: Tensor) -> Terms:
    """`select_experts` and `run_experts` in one, for a rank that holds every expert."""
    shared = len(experts.down.values) - len(router.bias)
    return _weighted_sum(x, select_experts(x.values, router, shared, positions), experts)
