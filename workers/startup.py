"""From settings to a step that is ready to run: check, load, compile, plan memory, capture."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from braid.comm.world import World, last_rank, with_dcp
from braid.config import PAGE_TOKENS, Config, ConfigError
from braid.engine.buckets import most_rows
from braid.engine.plan import StepPlan
from braid.files import check_revision, checkpoint_folder
from braid.logs import logging_stages
from braid.model.checkpoint import Checkpoint
from braid.model.context import BuildContext
from braid.model.families import read_spec
from braid.model.loader import Loader
from braid.model.outline import assumed_checkpoint
from braid.model.prefill import PrefillLayout
from braid.model.random_weights import RandomCheckpoint
from braid.model.spec import Spec
from braid.model.transformer import Transformer
from braid.ops.table import Ops, select_ops
from braid.ops.tensors import FP8
from braid.protocol import EngineInfo
from braid.workers.auto_dcp import RankCard, dcp_choices, least_dcp, wanted_tokens
from braid.workers.comm_setup import open_fast_routes
from braid.workers.first_layers import first_layers, layers_with_every_kernel
from braid.workers.graphs import Buckets, GraphMemory, Graphs, largest_first, largest_of_each_kind
from braid.workers.memory import CONTEXT_TOKENS, MemoryPlan, choose_sizes, spare_gpu_bytes
from braid.workers.offload import staging_bytes
from braid.workers.step import GraphKey, StepProgram

log = logging.getLogger(__name__)

META = torch.device("meta")


@dataclass(frozen=True)
class ModelPlan:
    """Everything that decides what a rank builds."""

    spec: Spec
    checkpoint: Checkpoint
    world: World
    ops: Ops
    dtype: torch.dtype
    cache_dtype: torch.dtype
    sizes: EngineInfo
    to_fp8: str | None = None  # The modules to quantise while loading.
    accepted_length: int | None = None
    expert_parallel_size: int | Literal["auto"] = "auto"
    prefill: PrefillLayout = field(default_factory=PrefillLayout)
    layers: range | None = None  # The decoder layers to build, if not all.

    def build(self, device: torch.device, loaded: Callable[[int], None]) -> StepProgram:
        """The model and its step, with a cache of one block. Off the meta device, all ranks build together."""
        loader = Loader(self.checkpoint, self.dtype, device, self.to_fp8)
        context = BuildContext(self.spec, self.ops, self.world.tp, self.world.dcp, loader, self.expert_parallel_size)
        model = Transformer(context, drafting=self.sizes.drafts > 0, layers=self.layers)
        loader.fill(self.world.poll, loaded)
        return self.step(model)

    def step(self, model: Transformer) -> StepProgram:
        self.allocate(model, blocks=1)
        if model.context.load.device != META:
            self.world.poll(None)  # Ranks finish loading far apart, and map their workspaces together.
        model.reserve_workspaces(self.prefill, most_rows(self.sizes))
        return StepProgram(model, self.sizes, self.sizes.blocks, self.accepted_length)

    def allocate(self, model: Transformer, blocks: int) -> int:
        """Replace the model's KV cache with one of so many blocks. Returns its bytes on this rank."""
        return model.allocate(blocks * PAGE_TOKENS, self.cache_dtype)


def plan_model(config: Config, spec: Spec, checkpoint: Checkpoint, world: World) -> ModelPlan:
    """All that can be decided without a device: the ops are the references, and the groups have no fast routes."""
    spec.check_split(config.layout)
    if spec.draft and not any(name.startswith(f"{spec.draft.root}.") for name in checkpoint):
        spec = replace(spec, draft=None)  # transformers saves the field, but not the layer.
    half = config.dtype == "bfloat16" or (config.dtype == "auto" and world.device.type == "cuda")
    dtype = torch.bfloat16 if half else torch.float32
    sizes = choose_sizes(config, spec, world.device)
    cache_dtype = FP8 if config.kv_cache_dtype == "fp8" else dtype
    to_fp8 = config.quantized_modules if config.quantization else None
    accepted = config.benchmark_accepted_length
    return ModelPlan(
        spec,
        checkpoint,
        world,
        Ops(),
        dtype,
        cache_dtype,
        sizes,
        to_fp8=to_fp8,
        accepted_length=accepted,
        expert_parallel_size=config.layout.ep,
        prefill=PrefillLayout.choose(spec, world, sizes, dtype, cache_dtype),
    )


def select_backends(config: Config, plan: ModelPlan, progress: Callable[[str], None]) -> ModelPlan:
    """With the kernels and the routes that all ranks can run."""
    if config.kernel_cache_dir:
        _keep_kernels_in(Path(config.kernel_cache_dir).expanduser())
    world, sizes = plan.world, plan.sizes
    ops = select_ops(world.device, plan.dtype, portable=config.kernel_backend == "portable")
    if len(set(world.poll(ops.gpu and ops.gpu.capability))) > 1:  # Their copies of a result must agree to the bit.
        ops = Ops()
        ops.reason += ": the ranks' GPUs would run different kernels"
    if world.link and ops.gpu and ops.gpu.capability[0] != 9:  # The simulated peers are kernels for Hopper.
        raise ConfigError(f"a simulated node needs a Hopper GPU, and this is {ops.gpu.name}")
    rows = most_rows(sizes)
    if not ops.why_not_hopper:
        from braid.ops.kernels import deepgemm  # Only a GPU needs Triton.

        deepgemm.enable_if_all_ranks_can(ops, rows, world.device, world.poll)
    world.adapt(ops)
    world = open_fast_routes(config, world, ops, plan.spec.hidden, rows, progress)
    return replace(plan, ops=ops, world=world, prefill=plan.prefill.limited_to(world))


def find_model(config: Config, world: World) -> tuple[Spec, Checkpoint]:
    spec = read_spec(checkpoint_folder(config, weights=False), config.hf_overrides)
    spec.check_split(config.layout)  # These two before any download: a refusal should be quick.
    choose_sizes(config, spec, world.device)
    folder = checkpoint_folder(config, weights=not config.random_weights)
    if config.random_weights:
        return spec, RandomCheckpoint(assumed_checkpoint(folder, spec), world.device)
    checkpoint = Checkpoint.open(folder)
    check_revision(config, folder)
    return spec, checkpoint


def resolve_dcp(config: Config, spec: Spec, checkpoint: Checkpoint, cards: Sequence[RankCard]) -> Config:
    """The settings with a number for a DCP size of `auto`, given each rank's card."""
    if config.decode_context_parallel_size != "auto":
        return config
    choices = dcp_choices(spec, config.layout, [card.host for card in cards])
    size = 1
    if len(choices) > 1:
        plan = plan_model(config, spec, checkpoint, last_rank(config.layout, torch.device("cuda")))
        model = plan.build(META, lambda _: None).model
        states = sum(storage.tensor.nbytes for storage in model.storage() if not storage.paged)
        total = min(card.total_bytes for card in cards)
        room = spare_gpu_bytes(config, total, total) - model.context.load.nbytes - states
        size = least_dcp(choices, wanted_tokens(config, plan.sizes), room, plan.allocate(model, blocks=1))
    return config.model_copy(update={"decode_context_parallel_size": size})


def _rank_cards(world: World) -> list[RankCard]:
    own = RankCard(socket.gethostname(), torch.cuda.get_device_properties(world.device).total_memory)
    return world.describe_ranks(own)


def warm_up(step: StepProgram, keys: Iterable[GraphKey], progress: Callable[[str], None]) -> None:
    """Run every shape on padding. Kernels and their scratch depend on shapes alone, so this meets them all."""
    for key in keys:
        progress(f"warming up {key}")
        forwarded = step.forward(key)
        for greedy in step.greedy_forms(key):
            step.sample(forwarded, greedy)
        del forwarded


class Scratch(NamedTuple):
    """Bytes, as measured without graphs."""

    steps: int
    scoring: int

    @property
    def total(self) -> int:
        return self.steps + self.scoring

    def with_graphs(self, graphs: GraphMemory) -> int:
        """Steps run in the graphs' pool, and a prompt is scored outside it."""
        return max(self.steps, graphs.pool) + self.scoring + graphs.driver


def measure_scratch(
    step: StepProgram,
    keys: Sequence[GraphKey],
    progress: Callable[[str], None],
    peak: Callable[[Callable[[], object]], int],
    layers: int | None = None,
) -> Scratch:
    """`peak` gives the most memory that some work reserves.

    With `layers`, only the largest key of each kind runs through more than so many.
    """

    def run_every_key() -> None:
        if layers is None:
            return warm_up(step, keys, progress)
        largest = largest_of_each_kind(keys)
        warm_up(step, largest, progress)
        warm_up(first_layers(step, layers), [key for key in keys if key not in largest], progress)

    return Scratch(steps=peak(run_every_key), scoring=peak(lambda: step.score(0, 1)))


@dataclass(frozen=True)
class Started:
    config: Config  # With the DCP size that was chosen.
    world: World
    step: StepProgram
    info: EngineInfo
    buckets: Buckets
    graphs: Graphs | None


def start(config: Config, world: World, progress: Callable[[str], None], plans: Sequence[StepPlan] = ()) -> Started:
    """All of one rank's start-up, in step with the others. With `plans`, only steps of their shapes are prepared."""
    began = time.monotonic()
    progress = logging_stages(progress)
    progress("finding the checkpoint")
    spec, checkpoint = find_model(config, world)
    chosen = config.decode_context_parallel_size == "auto"
    if chosen and world.device.type == "cuda":  # CPU ranks share their node's memory, so they keep a size of 1.
        config = resolve_dcp(config, spec, checkpoint, _rank_cards(world))
        world = with_dcp(world, config.layout)
    plan = select_backends(config, plan_model(config, spec, checkpoint, world), progress)
    buckets = Buckets(plan.sizes, plan.prefill, fine=world.device.type == "cpu")
    keys = largest_first(map(buckets.fit, plans) if plans else buckets)
    meta_step = plan.build(META, lambda _: None)
    weight_bytes = meta_step.model.context.load.nbytes
    layers = max(world.poll(layers_with_every_kernel(meta_step.model)))
    with compiling(plan.ops):  # Kernels compile on the meta device while the weights load.
        if plan.ops.kernels:
            warm_up(first_layers(meta_step, layers), keys, progress)
        step = _load(plan, weight_bytes, progress)
        loaded = time.monotonic()
        progress("compiling kernels")
        if plan.ops.kernels:
            log.info("Compiling kernels. Later starts find them in the cache")
    compiled = time.monotonic()

    graphs = Graphs(step, keys, plan.sizes.mixed_drafts) if plan.ops.kernels and not config.enforce_eager else None
    scratch, room = 0, None
    if world.device.type == "cuda":
        eager = measure_scratch(step, keys, progress, _peak_bytes, layers if graphs else None)
        scratch = eager.total
        world.poll(None)  # Ranks that share a card must all have let go of their scratch.
        spare = min(world.poll(spare_gpu_bytes(config, *torch.cuda.mem_get_info())))
        if graphs:
            measured = graphs.measure(progress)
            sizes_mib = measured.pool >> 20, measured.driver >> 20
            log.debug("The graphs of %d shapes will take %d MiB, and %d MiB in the driver", len(keys), *sizes_mib)
            scratch = eager.with_graphs(measured)
        scratch += staging_bytes(config, step.model, plan.sizes)
        room = min(world.poll(spare - scratch))
    block_bytes = plan.allocate(meta_step.model, blocks=1)
    memory = MemoryPlan(weights=weight_bytes, scratch=scratch, block=block_bytes, room=room)
    info = memory.fit(config, plan.sizes)
    plan.allocate(step.model, info.blocks)
    if graphs:
        graphs.capture(progress)

    if world.rank == 0:
        log.info("Ops: %s. Steps run %s", plan.ops.reason, "as CUDA graphs" if graphs else "eagerly")
        log.debug("Each op runs: %s", ", ".join(plan.ops.sources()))
        if world.tp.size > 1:
            how = "Chose" if chosen else "With"
            room_for = f"room for {info.blocks * info.block_tokens / CONTEXT_TOKENS:.1f} contexts of 128k"
            log.info("%s decode_context_parallel_size %d: %s", how, world.dcp.size, room_for)
        log.info("Memory: %s", memory.describe(info, info.blocks))
        log.info("Limits: %s", describe_limits(info))
        times = loaded - began, compiled - loaded, time.monotonic() - compiled
        log.info("Ready after %.0f s of loading, %.0f s more of compiling and %.0f s of warming up", *times)
        if length := config.benchmark_accepted_length:
            log.warning("OUTPUTS ARE WRONG: benchmark_accepted_length makes every decode step give %d tokens", length)
    return Started(config, world, step, info, buckets, graphs)


def describe_limits(info: EngineInfo) -> str:
    """Under the names of the settings that would change them."""
    return (
        f"max_model_len {info.max_model_len}, max_num_seqs {info.max_num_seqs}, "
        f"max_num_batched_tokens {info.max_num_batched_tokens}, "
        f"num_speculative_tokens {' or '.join(map(str, info.draft_counts))}"
    )


def _keep_kernels_in(folder: Path) -> None:
    """Each library writes its files atomically or under a lock, so replicas may share the folder."""
    libraries = {
        "TRITON_CACHE_DIR": "triton",
        "DG_JIT_CACHE_DIR": "deep_gemm",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    }
    for variable, name in libraries.items():
        try:
            (folder / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"kernel_cache_dir cannot be written: {error}") from None
        os.environ[variable] = str(folder.resolve() / name)


def compiling(ops: Ops) -> AbstractContextManager[None]:
    if not ops.kernels:
        return nullcontext()
    from braid.ops.kernels import launch  # Only a GPU needs Triton.

    return launch.compiling()


def _load(plan: ModelPlan, size: int, progress: Callable[[str], None]) -> StepProgram:
    log.info("Loading %.2f GiB of weights on each rank", size / 2**30)
    done = 0

    def loaded(count: int) -> None:
        nonlocal done
        done += count
        progress(f"loading weights, {done / size:.0%}")

    return plan.build(plan.world.device, loaded)


def _peak_bytes(work: Callable[[], object]) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    work()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved() - before
