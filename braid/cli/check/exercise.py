"""One rank's part of `braid check`: the model's first layers, with random weights, through every size of step."""

import faulthandler
import itertools
import logging
import random
import threading
import zlib
from collections.abc import Callable
from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor
from torch.distributed import HashStore
from tqdm import tqdm

from braid.cli.check.comparisons import (
    ComparedGroup,
    Comparisons,
    Finding,
    compare_move_rows,
    compare_sampler,
    compare_workspace,
    compared_ops,
)
from braid.cli.outline import Outline
from braid.comm.world import World, connect
from braid.config import PREFILL_GROUP, Config, ConfigError
from braid.engine.plan import Chunk
from braid.model.checkpoint import Checkpoint
from braid.ops.tensors import FP8
from braid.protocol import Request, Sampling, packed
from braid.workers.buffers import lay_out
from braid.workers.graphs import Buckets
from braid.workers.offload import row_layouts
from braid.workers.startup import META, ModelPlan, compiling, plan_model, select_backends, warm_up
from braid.workers.step import GraphKey, StepProgram

LONG = 16384  # One sequence has this much context before any comparison, if `max_model_len` allows.
SAMPLINGS = [
    Sampling(top_p=0.9),
    Sampling(temperature=0),
    Sampling(temperature=0.7, top_k=40, min_p=0.02),
    Sampling(frequency_penalty=0.5, repetition_penalty=1.2),
]


class NoiseCheckpoint(Checkpoint):
    """Values that keep activations near 1. Ranks that read the same slice get the same ones.

    Unlike `RandomCheckpoint`, which is for timing, it varies every scale, norm and expert, so that a mix-up shows.
    """

    def __init__(self, outline: Checkpoint, device: torch.device) -> None:
        super().__init__(outline)
        self.device = device

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        module, _, kind = name.rpartition(".")
        stored = self[name]
        shape = [span.stop - span.start for span in part] or stored.shape
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{name}{part}".encode()))
        noise = torch.randn(shape, generator=generator, device=self.device)
        if stored.dtype == "U8":
            return noise.view(torch.int32).byte()
        if stored.dtype == "F8_E4M3":
            return (noise if kind == "weight" else (noise / 4).exp() / 4).to(FP8)
        if kind.startswith("weight_scale"):
            return (noise / 4).exp() * self[f"{module}.weight"].shape[1] ** -0.5
        if len(shape) > 1:
            return noise * stored.shape[-1] ** -0.5
        if kind == "weight":
            return 1 + noise / 5
        return 2 * noise - 3 if kind == "A_log" else noise / 20


def plan_first_layers(config: Config, outline: Outline, world: World) -> ModelPlan:
    """Enough layers to have one of each kind, and the draft layer."""
    checkpoint = NoiseCheckpoint(outline.checkpoint, world.device)
    plan = plan_model(config, outline.spec, checkpoint, world)
    return replace(plan, layers=range(outline.spec.typical_layers))


def check_rank(config: Config, outline: Outline, world: World) -> tuple[list[str], dict[str, Finding]]:
    """What the server would log of its choices, and each op's and route's worst result on any rank."""
    choices = list[str]()
    handler = logging.Handler()
    log = logging.getLogger("braid.workers.comm_setup")
    handler.emit = lambda record: choices.append(record.getMessage())  # type: ignore[method-assign]
    log.addHandler(handler)
    log.propagate = False
    stage = ""
    tqdm.set_lock(threading.RLock())  # Its own would outlive the rank's abrupt exit.
    bar = tqdm(desc="Checking", bar_format="{desc}: {elapsed}{postfix}", leave=False, disable=world.rank > 0 or None)

    def progress(now: str) -> None:
        nonlocal stage
        stage = now
        bar.set_postfix_str(stage, refresh=False)
        bar.update()
        faulthandler.dump_traceback_later(config.startup_timeout_s, exit=True)  # A hang ends, and shows where.

    try:
        progress("choosing kernels and routes")
        plan = select_backends(config, plan_first_layers(config, outline, world), progress)
        plain = config.model_copy(update={"communication_backend": "auto"})
        cpu = torch.device("cpu")
        findings = exercise(config, plan, connect(plain, world.store or HashStore(), world.rank, cpu), progress)
        received = world.poll((choices, findings))
    except RuntimeError as error:
        raise ConfigError(f"rank {world.rank} failed in '{stage}': {error}") from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    bar.close()
    worst = dict[str, Finding]()
    for name, finding in (item for _, own in received for item in own.items()):
        worst[name] = max(worst.get(name, finding), finding, key=lambda each: each.error / each.limit)
    return [f"Ops: {plan.ops.reason}", *(line for lines, _ in received for line in lines)], worst


def exercise(config: Config, plan: ModelPlan, host: World, progress: Callable[[str], None]) -> dict[str, Finding]:
    """`host` has the same groups as the plan's world, over gloo."""
    torch.manual_seed(0)
    world = plan.world
    sizes = plan.sizes
    comparisons = Comparisons(progress, enabled=False)
    buckets = Buckets(sizes, plan.prefill)
    mixed = _diagonal(buckets.mixed) if sizes.max_num_seqs > 1 else []
    warming = [buckets.prefill[-1]] * (2 * min(LONG, sizes.max_model_len) // sizes.max_num_batched_tokens)
    prefills, lengths = _prompts(warming + buckets.prefill, sizes.max_num_seqs, sizes.vocab_size)
    decode_steps = 2 * len(buckets.decode) + len(mixed)
    lengths[1] += sum(key.prefill_rows for key in mixed)
    pages = [(length + (decode_steps + 2) * (sizes.drafts + 1)) // sizes.block_tokens + 1 for length in lengths]
    plan = replace(plan, sizes=structs.replace(sizes, blocks=max(sizes.blocks, *pages)))
    if plan.ops.kernels:
        with compiling(plan.ops):
            warm_up(plan.build(META, lambda _: None), buckets, progress)
            progress("compiling kernels")

    tp = ComparedGroup("TP", world.tp, host.tp, comparisons)
    dcp = ComparedGroup("DCP", world.dcp, host.dcp, comparisons)
    plan = replace(plan, ops=compared_ops(plan.ops, comparisons), world=replace(world, tp=tp, dcp=dcp))
    step = plan.build(world.device, lambda _: progress("making weights"))
    plan.allocate(step.model, sum(pages))
    compare_sampler(step.sampler, comparisons)
    for workspace in step.model.workspaces:
        compare_workspace(workspace, comparisons)
    _admit(step, pages)
    for number, (key, chunks) in enumerate(prefills):
        comparisons.enabled = number >= len(warming)
        step.prefill_buffer.copy_(lay_out(chunks, sizes.max_num_batched_tokens))
        progress(f"running {key}")
        step.run(key)
    for key in mixed:  # Slot 1's prompt goes on, and the others decode.
        tokens = random.Random(0).choices(range(sizes.vocab_size), k=key.prefill_rows - 1)
        chunk = Chunk(1, int(step.state[1, 0]), tokens, None)
        step.prefill_buffer.copy_(lay_out([chunk], sizes.max_num_batched_tokens))
        step.decode_slots.copy_(torch.arange(2, sizes.max_num_seqs + 2))
        step.decode_slots[key.requests - 1 :] = 0
        progress(f"running {key}")
        step.run(key)
    for key in buckets.decode:
        step.decode_slots.copy_(torch.arange(1, sizes.max_num_seqs + 1))
        step.decode_slots[max(2, key.requests - 1) :] = 0  # The last of three or more is padding.
        for greedy in step.greedy_forms(key):
            progress(f"running {key}")
            step.run(key, greedy)
    step.score(0, 1)
    for layout in row_layouts(config, step.model, sizes, on_gpu=world.device.type == "cuda").values():
        compare_move_rows(plan.ops, layout.tensors, comparisons)
    if world.tp.size > 1:
        comparisons.compare(
            "tokens, against rank 0's", step.state[1:].cpu(), host.tp.all_gather(step.state[1:].cpu())[0]
        )
    return comparisons.findings


def _diagonal(mixed: list[GraphKey]) -> list[GraphKey]:
    """Few of the mixed shapes, but each count of prompt rows, and each count of requests while those last."""
    by_rows = [list(keys) for _, keys in itertools.groupby(mixed, lambda key: key.prefill_rows)]
    return [keys[number % len(keys)] for number, keys in enumerate(by_rows)]


def _prompts(keys: list[GraphKey], seqs: int, vocab: int) -> tuple[list[tuple[GraphKey, list[Chunk]]], list[int]]:
    """Each step's chunks, and each slot's final length. Slot 1 gets half of every step, and the rest take turns."""
    rng = random.Random(0)
    lengths = [0] * (seqs + 1)
    others = itertools.cycle(range(2, seqs + 1))
    steps = []
    for key in keys:
        groups = key.prefill_rows // PREFILL_GROUP
        chunks = []
        count = min(seqs - 1, groups // 2, 7)
        shares = {next(others): groups // 2 // count for _ in range(count)}
        for slot, share in ({1: groups - sum(shares.values())} | shares).items():
            tokens = rng.choices(range(vocab), k=share * PREFILL_GROUP - rng.randrange(PREFILL_GROUP))
            chunks.append(Chunk(slot, lengths[slot], tokens, None))
            lengths[slot] += len(tokens)
        steps.append((key, chunks))
    return steps, lengths


def _admit(step: StepProgram, pages: list[int]) -> None:
    blocks = iter(random.Random(0).sample(range(sum(pages)), sum(pages)))
    for slot, count in enumerate(pages):
        step.paging.page_table[slot, :count] = torch.tensor(list(itertools.islice(blocks, count)))
        if slot:
            sampling = structs.replace(SAMPLINGS[(slot - 1) % len(SAMPLINGS)], seed=slot)
            step.sampler.admit(slot, Request(str(slot), packed([0]), 1, sampling, logprobs=1))
