"""The bytes of weights and cache that one call of an op must read, counted from its own arguments."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from braid.ops.moe import Router, route
from braid.ops.tensors import Batch, Selection


def bytes_read(op: str, args: tuple[Any, ...]) -> int:
    match op, args:
        case "linear" | "logits" | "mla_query" | "mla_output", (_, weight, *_):
            return _size(weight)
        case "mlp", (_, *weights):
            return _size(weights)
        case "moe", (x, router, experts, positions):
            shared = len(experts.down.values) - len(router.bias)
            return _size(router.weight) + _each(experts) * (_touched(x.values, router, positions) + shared)
        case "moe_nvfp4", (x, router, gate_up, down, _, positions):
            return _size(router.weight) + _each((gate_up, down)) * _touched(x, router, positions)
        case "sparse_mla", (_, cache, Selection(rows, counts), _):
            chosen = rows[rows.new_tensor(range(rows.shape[1])) < counts[:, None]]
            return _each(cache) * len(chosen.unique())
        case "dense_mla" | "gqa" | "index_select" | "index_candidates", (_, cache, batch, _):
            return _each(cache) * _keys(batch)
        case "delta_net", (_, _, _, state, batch, _):
            read = _each(state.matrix) * len(batch.slots[batch.slots > 0].unique())
            return read + read * batch.group // state.keys.shape[1]  # It is written back when its pending rows fill up.
    return 0


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _size(value: object) -> int:
    return sum(tensor.nbytes for tensor in _tensors(value))


def _each(value: object) -> int:
    """Of one expert, or one cached position."""
    return sum(tensor[0].nbytes for tensor in _tensors(value))


def _touched(x: Tensor, router: Router, positions: Tensor) -> int:
    return len(route(x[positions >= 0], router)[0].unique())


def _keys(batch: Batch) -> int:
    """A request's keys count once, however many rows see them."""
    most = batch.visible.view(-1, batch.group).amax(1)
    return sum(int(most[batch.slots == slot].max()) for slot in batch.slots.unique())
