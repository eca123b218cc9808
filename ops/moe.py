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
    groups: tuple[int, int] = (1, 1)  # Runs of experts, and how many a row keeps: those whose best two score most.


class Experts(NamedTuple):
    """The routed experts, then the shared ones, which every token visits."""

    gate_up: Weight  # [experts, 2 * width, hidden]
    down: Weight  # [experts, hidden, width]


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each row's experts and their float32 weights, both [rows, top_k]. A tie goes to the lower id."""
    scores = logits(x, router.weight[: len(router.bias)])
    scores = scores.softmax(-1) if router.softmax else scores.sigmoid()
    biased = (scores + router.bias).unflatten(1, (router.groups[0], -1))
    dropped = biased.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)[:, router.groups[1] :]
    biased.scatter_(1, dropped[..., None].expand(-1, -1, biased.shape[2]), -torch.inf)
    ids = biased.flatten(1).argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
    weights = scores.gather(1, ids)
    return ids, weights / (weights.sum(-1, keepdim=True) + 1e-20) * router.scale


def shared_weight(x: Tensor, router: Router) -> Tensor | float:
    return logits(x, router.weight[-1:]).sigmoid() if len(router.weight) > len(router.bias) else 1.0


def moe(x: Activation, router: Router, experts: Experts, positions: Tensor) -> Terms:
    """The weighted outputs of each row's experts. Padding rows (position -1) visit none, and give zeros."""
    ids, weights = route(x.values, router)
    share = weights.new_zeros(len(ids), len(experts.down.values)).scatter(1, ids, weights)
    share[:, len(router.bias) :] = shared_weight(x.values, router)
    share *= positions[:, None] >= 0
    out = torch.zeros_like(x.values, dtype=torch.float32)
    for expert in share.any(0).nonzero().flatten().tolist():
        rows = share[:, expert].nonzero().flatten()
        gate_up, down = (Weight(w.values[expert], w.scales[expert] if w.scales is not None else None) for w in experts)
        visitors = Activation(x.values[rows])
        if x.codes is not None and x.scales is not None:
            visitors = Activation(x.values[rows], x.codes[rows], x.scales[:, rows])
        out[rows] += mlp(visitors, gate_up, down)[:, 0] * share[rows, expert, None]
    return out[:, None]
