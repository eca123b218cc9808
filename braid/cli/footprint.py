"""What one rank holds and how long its steps take, from the server's own start-up and steps on the meta device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from braid.cli.cards import GpuSpec
from braid.cli.outline import Outline
from braid.comm.crossovers import fit_limits, look_up
from braid.comm.group import Route
from braid.comm.simulated import simulated_group, with_simulated_routes
from braid.comm.world import last_rank
from braid.config import Config, ConfigError
from braid.engine.buckets import most_rows
from braid.engine.plan import Chunk, StepPlan
from braid.ops.cost import AssumedLoad, Cost, cost
from braid.ops.gpu import H200
from braid.ops.link import Link, Traffic
from braid.ops.table import Ops
from braid.ops.tensors import AttentionState
from braid.ops.tracing import traced
from braid.workers.allocator import MIB, Allocator, peak_bytes
from braid.workers.first_layers import first_layers, layers_with_every_kernel
from braid.workers.graphs import Buckets, largest_of_each_kind
from braid.workers.memory import MemoryPlan, spare_gpu_bytes
from braid.workers.offload import staging_bytes
from braid.workers.startup import META, ModelPlan, measure_scratch, plan_model
from braid.workers.step import GraphKey

CONTEXT_BYTES = 700 * MIB  # CUDA's context, with the kernels loaded.
# What the driver keeps for one layer of one segment of a graph, as GLM-5.2's took on an H200. DCP adds launches.
GRAPH_LAYER_BYTES = 64 << 10
DCP_GRAPH_LAYER_BYTES = 106 << 10
GROUP_BYTES = 768 * MIB  # An allowance for one group's NCCL and symmetric buffers. Not measured on several GPUs.
# These two are fitted to GLM-5.2's steps on a simulated node of H200s.
FLOPS = 400e12  # Of BF16, with the traffic of the activations folded in.
LAUNCH_US = 3.4  # For each op and each hop.


class StepEstimate(NamedTuple):
    floor_ms: float  # For reading its bytes, and nothing else.
    link_ms: float
    total_ms: float


class Footprint:
    """The last rank of a replica. Building a model is slow, so one serves every DCP size and KV dtype."""

    def __init__(self, config: Config, outline: Outline) -> None:
        try:
            from braid.ops.kernels.launch import dry_run

            self._ops = Ops().use_kernels(H200._replace(portable=config.kernel_backend == "portable"))
            self._dry_run = dry_run
        except ModuleNotFoundError as error:
            raise ConfigError(f"tracing the kernels needs '{error.name}', which is made for Linux") from error
        if config.dtype == "float32":
            raise ConfigError("only the kernels' memory can be planned, and they do not run dtype float32")
        weights = list[int]()
        self._outline = outline
        self._world = last_rank(config.layout, torch.device("cuda"))
        self._held = Allocator()
        plan = self._plan_model(config)
        with self._held:
            self._step = plan.build(META, weights.append)
        self.weights = sum(weights)
        self._layers = layers_with_every_kernel(self._step.model)

    def _plan_model(self, config: Config) -> ModelPlan:
        dcp = self._world.dcp  # The built model holds this group, so it is changed in place.
        dcp.size = config.layout.dcp
        dcp.rank = dcp.size - 1
        plan = replace(plan_model(config, self._outline.spec, self._outline.checkpoint, self._world), ops=self._ops)
        self.sizes = plan.sizes
        for group, sum_rows in ((self._world.tp, most_rows(plan.sizes)), (dcp, 0)):
            group.routes = _planned_routes(config, group.size, plan.spec.hidden, sum_rows)
        plan = replace(plan, prefill=plan.prefill.limited_to(self._world))
        self._buckets = Buckets(plan.sizes, plan.prefill)
        return plan

    def memory(self, config: Config, total: int) -> MemoryPlan:
        """On an empty card of `total` bytes. `sizes`, `other` and the estimates then describe this `config`."""
        plan = self._plan_model(config)
        model = self._step.model
        with self._held:
            self._step = plan.step(model)
        groups = len({config.layout.tp, config.layout.dcp} - {1})
        self.other = self._held.used - self.weights + CONTEXT_BYTES + groups * GROUP_BYTES
        buckets = self._buckets
        with self._dry_run():  # Further layers, and the other buckets, fit in what these leave.
            largest = largest_of_each_kind(buckets)
            short = first_layers(self._step, self._layers)
            scratch = measure_scratch(short, largest, lambda _: None, peak_bytes).total
        if not config.enforce_eager:
            passes = len(buckets.prefill) + len(buckets.decode) + 2 * len(buckets.mixed)  # One for each segment.
            passes += len(buckets.decode) // len(plan.sizes.draft_counts)  # With the grammars'.
            passes += len(buckets.decode) if config.layout.tp > 1 else 0  # And the greedy ones.
            layer_bytes = DCP_GRAPH_LAYER_BYTES if config.layout.dcp > 1 else GRAPH_LAYER_BYTES
            scratch += layer_bytes * passes * (len(model.stack.layers) + 1)
        scratch += staging_bytes(config, model, plan.sizes)
        room = spare_gpu_bytes(config, total, total) - self.weights - self.other - scratch
        self._block_bytes = plan.allocate(model, blocks=1)
        return MemoryPlan(self.weights, scratch, self._block_bytes, room)

    def decode(self, requests: int, context: int, card: GpuSpec) -> StepEstimate:
        """A step with the most drafts."""
        key = GraphKey(requests=requests, drafts=self.sizes.drafts)
        return self._estimate(key, AssumedLoad(requests, context, self._world.dcp.size), card)

    def prefill_rate(self, context: int, card: GpuSpec) -> float:
        """Tokens a second, in full chunks that end at a depth of `context`."""
        rows = min(context, self.sizes.max_num_batched_tokens)
        shards = self._world.dcp.size
        key = self._buckets.fit(StepPlan(chunks=[Chunk(1, context - rows, [0] * rows, None)]))
        step = self._estimate(key, AssumedLoad(1, context, 1 if key.gather_keys else shards), card)
        if not key.gather_keys:
            return 1e3 * rows / step.total_ms
        # The keys travel while the layer before them computes, but they share the links with everything else.
        keys = Traffic(bytes=self._block_bytes * (shards - 1) * context // self.sizes.block_tokens)
        return 1e3 * rows / max(step.total_ms, step.link_ms + keys.us / 1e3)

    def _estimate(self, key: GraphKey, load: AssumedLoad, card: GpuSpec) -> StepEstimate:
        """Reading, arithmetic, launches and links, one after another."""
        costs = list[Cost]()

        def count(name: str, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
            match name, args:
                # A further piece of the keys that the first stood for.
                case "sparse_mla", (*_, AttentionState()):
                    costs.append(Cost())
                case _:
                    costs.append(cost(name, args, load))
            return call()

        self._world.tp.traffic = self._world.dcp.traffic = Traffic()
        with self._dry_run(), traced(self._ops, count):
            self._step.run(key)
        traffic = self._world.tp.traffic.plus(self._world.dcp.traffic)
        floor_ms = 1e3 * sum(each.bytes for each in costs) / card.bandwidth
        arithmetic_ms = 1e3 * sum(each.flops for each in costs) / (FLOPS * card.arithmetic)
        launch_ms = (len(costs) + traffic.hops) * LAUNCH_US / 1e3
        link_ms = traffic.us / 1e3
        return StepEstimate(floor_ms, link_ms, floor_ms + arithmetic_ms + launch_ms + link_ms)


def _planned_routes(config: Config, ranks: int, width: int, sum_rows: int) -> Sequence[Route]:
    """The routes that a group would get on nodes of eight cards with NVLink, for meta tensors."""
    if config.communication_backend not in ("auto", "symm_mem") or config.kernel_backend == "portable":
        return ()
    link = Link(META)
    limits = fit_limits(look_up([], "", ranks), "symm_mem", 2 * width, sum_rows)
    return with_simulated_routes(simulated_group(ranks, link), link, width, limits).routes
