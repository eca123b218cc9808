"""What one rank holds and reads, found by running the server's own start-up and steps on the meta device."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from braid.cli.outline import Outline
from braid.comm.world import last_rank
from braid.config import PAGE_TOKENS, Config, ConfigError
from braid.ops.moe import Router
from braid.ops.table import Ops
from braid.workers.graphs import Buckets
from braid.workers.memory import MemoryPlan, spare_gpu_bytes
from braid.workers.offload import staging_bytes
from braid.workers.startup import META, ModelPlan, measure_scratch, plan_model
from braid.workers.step import GraphKey

MIB = 1 << 20
CONTEXT_BYTES = 700 * MIB  # CUDA's context, with the kernels loaded.
GRAPH_BYTES = 512 * MIB
GROUP_BYTES = 768 * MIB  # An allowance for one group's NCCL and symmetric buffers. Not measured on several GPUs.


class Allocator(TorchDispatchMode):
    """Follows what torch's CUDA allocator would reserve: segments that it splits by best fit, and keeps."""

    def __init__(self) -> None:
        super().__init__()
        self.reserved = self.used = 0
        self._free: dict[int, tuple[int, bool]] = {}  # By address: a size, and whether it is in the pool of small ones.
        self._end = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not any(returned.alias_info for returned in func._schema.returns):
            for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
                if size := storage.nbytes() + -storage.nbytes() % 512:
                    weakref.finalize(storage, self._release, *self._take(size), size <= MIB).atexit = False
        return result

    def _take(self, size: int) -> tuple[int, int]:
        small = size <= MIB
        fits = [(room, at) for at, (room, pool) in self._free.items() if pool == small and room >= size]
        if fits:
            room, at = min(fits)
            del self._free[at]
        else:
            room, at = 2 * MIB if small else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB), self._end
            self.reserved, self._end = self.reserved + room, at + room + 1  # The gap keeps segments from merging.
        if room - size > (0 if small else MIB):
            self._free[at + size], room = (room - size, small), size
        self.used += room
        return at, room

    def _release(self, at: int, size: int, small: bool) -> None:
        self.used -= size
        size += self._free.pop(at + size, (0,))[0]
        first = next((start for start, (room, _) in self._free.items() if start + room == at), at)
        self._free[first] = at + size - first, small


def _peak_bytes(work: Callable[[], object]) -> int:
    with Allocator() as allocator:
        work()
    return allocator.reserved


class Footprint:
    """The last rank of a replica, on Hopper. Building a model is slow, so one serves every DCP size and KV dtype."""

    def __init__(self, config: Config, outline: Outline) -> None:
        try:
            from braid.ops.kernels.launch import dry_run

            self._ops, self._dry_run = Ops().use_kernels(), dry_run
        except ModuleNotFoundError as error:
            raise ConfigError(f"tracing the kernels needs '{error.name}', which is made for Linux") from error
        if config.dtype == "float32":
            raise ConfigError("only the kernels' memory can be planned, and they do not run dtype float32")
        weights = list[int]()
        self._outline = outline
        self._world = last_rank(config.layout, torch.device("cuda"))
        self._held = Allocator()
        with self._held:
            self._step = self._plan_model(config).build(META, weights.append)
        self.weights = sum(weights)
        layers = range(min(len(outline.spec.layers), 2 * outline.spec.typical_layers))
        self._first_layers = self._plan_model(config).build(META, lambda _: None, layers).model

    def _plan_model(self, config: Config) -> ModelPlan:
        dcp = self._world.dcp  # The built model holds this group, so it is changed in place.
        dcp.size = config.layout.dcp
        dcp.rank = dcp.size - 1
        plan = replace(plan_model(config, self._outline.spec, self._outline.checkpoint, self._world), ops=self._ops)
        self.sizes = plan.sizes
        return plan

    def memory(self, config: Config, total: int) -> MemoryPlan:
        """On an empty card of `total` bytes. `sizes`, `other` and `step_bytes` then describe this `config`."""
        plan = self._plan_model(config)
        model = self._step.model
        with self._held:
            self._step = plan.step(model)
        groups = len({config.layout.tp, config.layout.dcp} - {1})
        self.other = self._held.used - self.weights + CONTEXT_BYTES + groups * GROUP_BYTES
        buckets = Buckets(plan.sizes, plan.prefill)
        with self._dry_run():  # Further layers, and the other buckets, fit in what these leave.
            largest = buckets.mixed[-1], buckets.prefill[-1], buckets.decode[-1]
            scratch = measure_scratch(plan.step(self._first_layers), largest, lambda _: None, _peak_bytes)
        scratch += GRAPH_BYTES + staging_bytes(config, model, plan.sizes)
        room = spare_gpu_bytes(config, total, total) - self.weights - self.other - scratch
        return MemoryPlan(self.weights, scratch, plan.allocate(model, blocks=1), room)

    def step_bytes(self, requests: int, context: int) -> int:
        """What a decode step must read, with the most drafts and evenly spread routing."""
        ops, reads = self._ops, list[float]()
        kernels, sequence = dict(vars(ops)), Sequence(context, self._world.dcp.size)

        def counted(name: str, *args: Any, **options: Any) -> Any:
            reads.append(sequence.reads(name, args))
            return kernels[name](*args, **options)

        vars(ops).update({name: partial(counted, name) for name, kernel in kernels.items() if callable(kernel)})
        with self._dry_run():
            self._step.run(GraphKey(requests=requests, drafts=self.sizes.drafts))
        vars(ops).update(kernels)
        return int(sum(reads))


class Sequence(NamedTuple):
    length: int
    shards: int

    def reads(self, op: str, args: tuple[Any, ...]) -> float:
        """The bytes of weights and cache that one call cannot avoid. Every cache holds one page."""
        match op, args:
            case "linear" | "mlp" | "logits" | "mla_query" | "mla_output", (_, *weights):
                return _bytes(weights)
            case "moe", (_, router, experts, positions):
                count, routed = len(experts.down.values), len(router.bias)
                return _bytes(router) + _bytes(experts) * (count - routed * _idle(router, len(positions))) / count
            case "moe_nvfp4", (_, router, gate_up, down, _, positions):
                return _bytes(router) + _bytes((gate_up, down)) * (1 - _idle(router, len(positions)))
            case "sparse_mla", (q, cache, selection, _):
                return len(q) * self._keys(cache, min(self.length, selection.cache_rows.shape[1]))
            case "dense_mla" | "gqa" | "index_select" | "index_candidates", (_, cache, batch, _):
                return len(batch.slots) * self._keys(cache, self.length)
            case "delta_net", (_, _, _, state, batch, _):  # A matrix is written back when its pending rows fill.
                return (1 + batch.group / state.keys.shape[1]) * len(batch.slots) * state.matrix[0].nbytes
        return 0

    def _keys(self, cache: object, count: int) -> float:
        return _bytes(cache) / PAGE_TOKENS * count / self.shards


def _bytes(tree: object) -> int:
    return sum(x.nbytes for x in tree_leaves(tree) if isinstance(x, Tensor))


def _idle(router: Router, rows: int) -> float:
    """The share of the routed experts that none of the rows visits."""
    return (1 - router.top_k / len(router.bias)) ** rows
