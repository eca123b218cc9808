"""Timing steps on one rank. The cache holds random values, so no context has to be computed first."""

import gc
import random
import statistics
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import profile

from braid.cli.cards import bandwidth_of
from braid.cli.forward.cases import Case
from braid.comm.world import World
from braid.config import Config, ConfigError
from braid.engine.plan import Admission, Chunk, NewBlocks, StepPlan
from braid.model.ffn import MoE, PackedMoE
from braid.ops.cost import MeasuredLoad
from braid.ops.link import Link
from braid.protocol import Request, Sampling, packed
from braid.workers.graphs import Eager
from braid.workers.model_runner import ModelRunner
from braid.workers.op_profile import WAITING, OpProfile, profile_ops, record_replay

DECODE_STEPS, PREFILL_STEPS, TRACED_STEPS = 20, 3, 4
FILLED_ROWS = 1 << 19  # At a time, since one layer's cache in BF16 can be more than a full card has free.
Report = dict[str, Any]


class Timing(NamedTuple):
    step_ms: float
    tokens: float  # That each request gained in a step.


def measure(
    config: Config,
    cases: list[Case],
    routing_skew: float,
    traces: Path | None,
    deliver: Callable[[Report], None],
    world: World,
) -> list[Report]:
    if isinstance(drafts := config.num_speculative_tokens, str):
        raise ConfigError("a step has one count of drafts, so num_speculative_tokens cannot be 'auto'")
    first_token = StepPlan(chunks=[Chunk(1, 0, [0], None)])
    runner = ModelRunner(config, world, plans=[first_token, *(step_of(case, drafts, 1) for case in cases)])
    fill_cache(runner)
    skew_routing(runner, routing_skew)
    gc.freeze()  # As a server does. A full collection of what start-up made would stall several steps.
    reports = []
    for case in cases:
        reports.append(time_case(runner, case, None if world.rank else traces) | dict(routing_skew=routing_skew))
        if world.rank == 0:
            deliver(reports[-1])
    return reports


def fill_cache(runner: ModelRunner) -> None:
    for values, scales in runner.step.model.stores:
        for piece in values.split(FILLED_ROWS):
            piece.copy_(torch.randn_like(piece, dtype=torch.bfloat16))
        if scales is not None:
            scales.fill_(1)


def skew_routing(runner: ModelRunner, deviation: float) -> None:
    """Make some experts more popular than others. Every rank draws the same noise."""
    generator = torch.Generator().manual_seed(0)
    for moe in _expert_layers(runner):
        if deviation and moe.router.softmax:
            raise ConfigError("--routing-skew moves each expert's bias, and this model's router has none")
        bias = moe.router.bias
        bias += deviation * torch.randn(len(bias), generator=generator).to(bias.device)


def layout_name(runner: ModelRunner) -> str:
    """Such as `tp8`, `tp8-dcp8` or `tp8-ep2`."""
    groups = max((moe.shard.size for moe in _expert_layers(runner) if isinstance(moe, MoE)), default=1)
    splits = {"dcp": runner.world.dcp.size, "ep": groups}
    return f"tp{runner.world.tp.size}" + "".join(f"-{name}{size}" for name, size in splits.items() if size > 1)


def _expert_layers(runner: ModelRunner) -> list[MoE | PackedMoE]:
    model = runner.step.model
    layers = model.stack.layers + (model.drafter.stack.layers if model.drafter else [])
    return [layer.ffn for layer in layers if isinstance(layer.ffn, MoE | PackedMoE)]


def step_of(case: Case, drafts: int, vocab_size: int) -> StepPlan:
    ids = random.Random(0).choices(range(vocab_size), k=case.rows)
    chunks = [Chunk(case.requests + 1, case.depth, ids, None)] if ids else []
    return StepPlan(chunks=chunks, decoding=list(range(1, case.requests + 1)), drafts=drafts * bool(case.requests))


def admit(runner: ModelRunner, case: Case) -> StepPlan:
    """Give the case's sequences their slots and blocks. Returns the step, which can be repeated."""
    info, rng = runner.info, random.Random(1)
    needed = [-(-length // info.block_tokens) for length in case.lengths]
    if (
        sum(needed) > info.blocks
        or len(needed) > info.max_num_seqs
        or max(case.lengths) > info.max_model_len
        or case.rows > info.max_num_batched_tokens
    ):
        raise ConfigError(f"{case.name} does not fit the sizes given with --set: {info}")
    for slot, count in enumerate(needed, 1):
        first_block, ids = sum(needed[: slot - 1]), [rng.randrange(info.vocab_size)]
        admission = Admission(slot, Request("", packed(ids), 1, Sampling(top_p=0.95, seed=slot)))
        blocks = NewBlocks(slot, 0, list(range(first_block, first_block + count)))
        chunk = Chunk(slot, case.context if slot <= case.requests else 0, ids, None)
        _run_once(runner, StepPlan([admission], [blocks], [chunk]))
    return step_of(case, info.drafts, info.vocab_size)


def time_case(runner: ModelRunner, case: Case, traces: Path | None) -> Report:
    world, plan = runner.world, admit(runner, case)
    steps = PREFILL_STEPS if case.rows else DECODE_STEPS
    timing = _repeat(runner, plan, steps)
    report: Report = dict(
        layout=layout_name(runner),
        case=case.name,
        simulated=world.link is not None,
        step_ms=timing.step_ms,
    )
    if world.link:
        report |= _time_links(runner, plan, steps, world.link, timing.step_ms)
    if traces:
        with profile() as trace:
            _repeat(runner, plan, TRACED_STEPS)
        trace.export_chrome_trace(str(traces / f"{case.name}.json"))

    load, gpu = MeasuredLoad(), torch.cuda.get_device_name()
    replayed = record_replay(lambda: _run_once(runner, plan))
    profiles = profile_ops(replayed, lambda: _run_eagerly(runner, plan), runner.step.ops, load)
    ops = sorted((_describe(name, found, gpu) for name, found in profiles.items()), key=lambda op: -op["us"])
    waiting_us = profiles[WAITING].us if WAITING in profiles else 0
    return report | dict(
        floor_ms=sum(op["floor_us"] for op in ops) / 1e3,
        idle=waiting_us / 1e3 / timing.step_ms,
        tokens_per_step=timing.tokens,
        kv_tokens=runner.info.blocks * runner.info.block_tokens,
        gpu=gpu,
        routing=_balance(load.visits),
        ops=ops,
    )


def _repeat(runner: ModelRunner, plan: StepPlan, steps: int) -> Timing:
    """The median step. It runs one more than it times, so that the host is a step ahead throughout."""
    ends, results = [], []
    for number in range(steps + 1):
        runner.launch(plan)
        ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        if number:
            results += runner.collect()
    runner.collect()
    ends[-1].synchronize()
    step_ms = statistics.median(before.elapsed_time(after) for before, after in pairwise(ends))
    return Timing(step_ms, sum(len(result.tokens) for result in results) / max(1, len(results)))


def _time_links(runner: ModelRunner, plan: StepPlan, steps: int, link: Link, step_ms: float) -> Report:
    """The card's time is the step's with instant links. The rest is what the links cost after any overlap."""
    link.set_instant(True)
    card_ms = _repeat(runner, plan, steps).step_ms
    link.set_instant(False)
    link.take_traffic()
    _run_once(runner, plan)
    traffic = link.take_traffic()
    return dict(
        card_ms=card_ms,
        link_ms=step_ms - card_ms,
        rule_ms=traffic.us / 1e3,
        hops=traffic.hops,
        calls=traffic.calls,
        exchanged_gb=traffic.bytes / 1e9,
    )


def _run_once(runner: ModelRunner, plan: StepPlan) -> None:
    runner.launch(plan)
    runner.collect()


def _run_eagerly(runner: ModelRunner, plan: StepPlan) -> None:
    program, runner.program = runner.program, Eager(runner.step)
    try:
        _run_once(runner, plan)
    finally:
        runner.program = program


def _describe(name: str, found: OpProfile, gpu: str) -> Report:
    kernels = [dict(name=kernel, launches=len(times), us=sum(times)) for kernel, times in found.kernels.items()]
    floor_us = found.bytes / bandwidth_of(gpu) * 1e6
    return dict(op=name, us=found.us, bytes=int(found.bytes), flops=found.flops, floor_us=floor_us, kernels=kernels)


def _balance(visits: list[Tensor]) -> Report | None:
    """Medians over the layers: the share of experts that rows visit, and the busiest one's rows over the mean."""
    layers = [counts.float() for counts in visits if counts.any()]
    if not layers:
        return None
    touched = torch.stack([(counts > 0).float().mean() for counts in layers])
    busiest = torch.stack([counts.max() / counts.mean() for counts in layers])
    return dict(touched=float(touched.median()), busiest=float(busiest.median()))
