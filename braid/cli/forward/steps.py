"""Timing steps on one rank. The cache holds random values, so no context has to be computed first."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from braid.cli.cards import bandwidth_of
from braid.cli.forward import ROOM, Case
from braid.cli.forward.traffic import bytes_read
from braid.comm.world import World
from braid.config import Config, ConfigError
from braid.engine.plan import Admission, Chunk, NewBlocks, StepPlan
from braid.ops.table import Ops
from braid.protocol import Request, Sampling, packed
from braid.workers.graphs import Buckets
from braid.workers.model_runner import ModelRunner
from braid.workers.step import GraphKey

DECODE_STEPS, PREFILL_STEPS, TRACED_STEPS = 40, 3, 4
MARK, OTHER = "spin_kernel", "other"  # The kernel of `torch.cuda._sleep`; whatever no op launched.


def measure(config: Config, cases: list[Case], traces: Path | None, world: World) -> list[dict[str, Any]]:
    try:
        if traces:
            traces.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--traces cannot be written: {error}") from None
    runner = ModelRunner(config, world)
    fill_cache(runner)
    return [time_case(runner, case, None if world.tp.rank else traces) for case in cases]


def fill_cache(runner: ModelRunner) -> None:
    for attention in runner.step.model.attentions:
        indexer = getattr(attention, "indexer", None)
        for values, scales in (*getattr(attention, "cache"), *([indexer.cache] if indexer else [])):  # noqa: B009
            values.copy_(torch.randn_like(values, dtype=torch.bfloat16))
            if scales is not None:
                scales.fill_(1)


def time_case(runner: ModelRunner, case: Case, traces: Path | None) -> dict[str, Any]:
    rng, blocks = random.Random(0), (case.context + case.rows + ROOM // 2) // runner.info.block_tokens
    slots = list(range(1, case.requests + 1))
    for slot in slots:
        ids = rng.choices(range(runner.info.vocab_size), k=case.rows or 1)
        admission = Admission(slot, Request("", packed(ids), 1, Sampling(top_p=0.95, seed=slot)))
        new_blocks = NewBlocks(slot, 0, list(range((slot - 1) * blocks, slot * blocks)))
        runner.launch(plan := StepPlan([admission], [new_blocks], [Chunk(slot, case.context, ids, None)]))
        runner.collect()
    if not case.rows:
        plan = StepPlan(decoding=slots, drafts=runner.info.drafts)
    _repeat(runner, plan, 2)
    step_ms, idle, tokens = _repeat(runner, plan, PREFILL_STEPS if case.rows else DECODE_STEPS)
    if traces:
        with profile() as trace:
            _repeat(runner, plan, TRACED_STEPS)
        trace.export_chrome_trace(str(traces / f"{case.name}.json"))
    ops = _by_op(runner, plan)
    report = dict(case=case.name, step_ms=step_ms, floor_ms=sum(op["floor_us"] for op in ops) / 1e3)
    return dict(report, idle=idle, tokens_per_step=tokens, ops=ops)


def _repeat(runner: ModelRunner, plan: StepPlan, steps: int) -> tuple[float, float, float]:
    """With the host one step ahead: milliseconds a step, the share outside its graph, and tokens for each request."""
    assert runner.graphs is not None
    replay, marks, results = runner.graphs.run, [], []

    def timed(shape: GraphKey) -> Iterator[None]:
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        yield from replay(shape)
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    with patch.object(runner.graphs, "run", timed):
        runner.launch(plan)
        for _ in range(steps):
            runner.launch(plan)
            results += runner.collect()
        runner.collect()
    spans = [before.elapsed_time(after) for before, after in pairwise(marks[1:])]  # A gap, then a graph, and so on.
    tokens = sum(len(result.tokens) for result in results) / max(1, len(results))
    return sum(spans) / steps, sum(spans[::2]) / sum(spans), tokens


def _kernels(trace: profile) -> list[tuple[str, float, float]]:
    """Names, starts and ends in microseconds, in the order of launching."""
    events = [e for e in trace.events() if e.device_type.name == "CUDA" and not e.name.lower().startswith("mem")]
    return sorted(((e.name, e.time_range.start, e.time_range.end) for e in events), key=lambda kernel: kernel[1])


def _by_op(runner: ModelRunner, plan: StepPlan) -> list[dict[str, Any]]:
    """One step's graph gives the times. The same step, run eagerly, says whose kernels they are and what they read.

    Kernels overlap, so each is charged from its predecessor's end to its own.
    """
    step, shape = runner.step, Buckets(runner.info, runner.world.tp.size).fit(plan, greedy=False)
    assert runner.graphs is not None
    state, owners, read = step.state.clone(), list[str | None]([OTHER]), Counter[str]()

    def mark(owner: str | None) -> None:
        owners.append(owner)
        torch.cuda._sleep(1)

    def marked(name: str, op: Callable[..., object], *args: Any, **options: Any) -> object:
        mark(None)
        read[name] += bytes_read(name, args)
        mark(name)
        result = op(*args, **options)
        mark(OTHER)
        return result

    with profile(activities=[ProfilerActivity.CUDA]) as replayed:
        list(runner.graphs.run(shape))
        torch.cuda.synchronize()
    step.state.copy_(state)
    names = [name for name, member in vars(Ops).items() if isinstance(member, staticmethod)]
    spies = {name: partial(marked, name, getattr(step.ops, name)) for name in names}
    with patch.dict(vars(step.ops), spies), profile(activities=[ProfilerActivity.CUDA]) as eager:
        list(step.run(shape))
        torch.cuda.synchronize()
    launched, marks = [], 0
    for name, _, _ in _kernels(eager):
        marks += MARK in name
        if MARK not in name and (owner := owners[marks]):
            launched.append(owner)

    kernels, spent = _kernels(replayed), defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    ends = [kernels[0][1], *(end for _, _, end in kernels)]
    for owner, (name, _, _), (before, end) in zip(launched, kernels, pairwise(ends), strict=True):
        spent[owner][name].append(end - before)
    ops: list[dict[str, Any]] = []
    rate = bandwidth_of(torch.cuda.get_device_name())
    for op, times in spent.items():
        own = [dict(name=name, launches=len(us), us=sum(us)) for name, us in times.items()]
        total = sum(map(sum, times.values()))
        ops.append(dict(op=op, us=total, bytes=read[op], floor_us=read[op] / rate * 1e6, kernels=own))
    return sorted(ops, key=lambda op: -op["us"])
