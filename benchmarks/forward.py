"""Time the engine's steps on one GPU, without HTTP, and show where the time goes.

    python benchmarks/forward.py CHECKPOINT 1x32768 16x32768 8192@32768

REQUESTSxCONTEXT is a decode step, and ROWS@START a prefill chunk. The cache holds random values, so no
context has to be computed first. Kernels overlap, so each is charged from its predecessor's end to its own.
"""

import argparse
import logging
import random
import time
from collections import defaultdict

import torch
from torch.profiler import ProfilerActivity, profile

from braid.comm.world import World
from braid.config import Config
from braid.engine.plan import Admission, Chunk, Growth, Plan
from braid.protocol import Request, Sampling
from braid.workers.worker import Worker

STEPS = 30


def start(model: str, drafts: int = 3) -> Worker:
    logging.basicConfig(level=logging.INFO)
    sizes = dict(max_model_len=135168, max_num_seqs=64, kv_cache_tokens=640_000)
    config = Config(model=model, kv_cache_dtype="fp8", num_speculative_tokens=drafts, **sizes)
    worker = Worker(config, World(torch.device("cuda")))
    transformer = worker.step.model
    for attention in transformer.attentions:
        indexer = getattr(attention, "indexer", None)
        for values, scales in (*attention.cache, *([indexer.cache] if indexer else [])):
            values.copy_(torch.randn(values.shape, device="cuda", dtype=torch.bfloat16))
            if scales is not None:
                scales.fill_(1)
    return worker


def opening(worker: Worker, requests: int, start: int, rows: int) -> Plan:
    """Admit requests whose first `start` positions count as cached, and compute `rows` more of each."""
    plan, blocks = Plan(), (start + rows + 1024) // worker.info.block_tokens
    for slot in range(1, requests + 1):
        ids = random.choices(range(worker.info.vocab_size), k=rows)
        plan.admissions.append(Admission(slot, Request("", ids, 1, Sampling(top_p=0.95, seed=slot))))
        plan.growth.append(Growth(slot, 0, list(range((slot - 1) * blocks, slot * blocks))))
        plan.chunks.append(Chunk(slot, start, ids, None))
    return plan


def repeat(worker: Worker, plan: Plan, steps: int) -> tuple[float, float]:
    """Milliseconds a step with the host one step ahead, and tokens a step for each request."""
    began, results = time.perf_counter(), []
    worker.launch(plan)
    for _ in range(steps - 1):
        worker.launch(plan)
        results += worker.land()
    results += worker.land()
    return (time.perf_counter() - began) * 1e3 / steps, sum(len(result.tokens) for result in results) / len(results)


def measure(worker: Worker, case: str) -> None:
    if "x" in case:
        requests, context = map(int, case.split("x"))
        repeat(worker, opening(worker, requests, context, 1), 1)
        plan, steps = Plan(decoding=list(range(1, requests + 1))), STEPS
    else:
        rows, start = map(int, case.split("@"))
        plan, steps = opening(worker, 1, start, rows), 2
    repeat(worker, plan, 2)
    print("\n{}: {:.3f} ms a step, {:.2f} tokens a step".format(case, *repeat(worker, plan, steps)))
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        repeat(worker, plan, 2)
    kernels = sorted((e.time_range.end, e.name) for e in trace.events() if e.device_type.name == "CUDA")
    spent = defaultdict(list)
    for (before, _), (end, name) in zip(kernels, kernels[1:], strict=False):  # noqa: RUF007
        spent[name].append(end - before)
    for name, times in sorted(spent.items(), key=lambda item: -sum(item[1]))[:28]:
        print(f"  {sum(times) / 2:9.1f} us  {len(times) / 2:5.0f} x {sum(times) / len(times):8.2f}  {name[:70]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="+")
    args = parser.parse_args()
    engine = start(args.model)
    for one in args.cases:
        measure(engine, one)
