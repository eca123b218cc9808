"""Which graphs are captured and replayed, on a CPU. A stand-in for a CUDA graph records calls and makes them later."""

import gc
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch

from braid.engine.plan import Chunk, StepPlan
from braid.model.prefill import PrefillLayout
from braid.protocol import EngineInfo, Request, Sampling
from braid.workers.graphs import Buckets, GraphMemory, Graphs
from braid.workers.startup import Scratch
from tests.ranks import on_ranks

SIZES = dict(max_num_seqs=2, max_num_batched_tokens=16, kv_cache_tokens=1024, enable_prefix_caching=False)


def fake_graphs(runner, launches):
    """`launches` gains the names of the calls in each graph that is replayed."""
    step, capturing = runner.step, []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert not gc.isenabled(), "a finaliser could run inside the capture"
            self.calls = {}
            capturing.append(self)

        def capture_end(self):
            capturing.pop()

        def replay(self):
            launches.append(tuple(self.calls))
            for call in self.calls.values():
                call()

    def forward(key):
        result = []
        capturing[-1].calls["forward"] = lambda: result.append(step.forward(key))
        return result

    def sample(result):
        capturing[-1].calls["sample"] = lambda: step.sample(result.pop())

    def run(key, greedy):
        capturing[-1].calls["greedy" if greedy else "whole"] = lambda: step.run(key, greedy)

    recorder = SimpleNamespace(forward=forward, sample=sample, run=run, greedy_forms=step.greedy_forms)
    idle = dict.fromkeys(("graph_pool_handle", "Stream", "synchronize"), lambda: None)
    memory = dict(mem_get_info=lambda: (0, 0), memory_reserved=lambda: 0)
    with patch.multiple(torch.cuda, CUDAGraph=Graph, stream=nullcontext, **idle, **memory):
        graphs = Graphs(recorder, list(runner.buckets), runner.info.mixed_drafts)
        graphs.measure(str)
        graphs.capture(str)
    assert gc.isenabled()
    return graphs


def eager_and_captured(rank, model):
    runner, launches = rank.runner(model, **SIZES), []
    eager, graphs = runner.program, fake_graphs(runner, launches)
    samplings = [Sampling(temperature=0), Sampling(seed=1), Sampling(seed=2, grammar="start: /( w[0-9]+){12}/")]
    results = []
    for sampling in samplings:
        requests = [Request("short", [1, 2], 6, sampling), Request("long", list(range(20)), 6, sampling)]
        tokens = []
        launches.clear()
        for runner.program in eager, graphs:
            outputs = rank.drive(runner, lambda rank, requests=requests: rank.generate(requests))
            tokens.append([output.tokens for output in outputs or ()])
        results.append((*tokens, set(launches)))
    return results


def test_a_decode_step_is_one_graph_unless_it_waits_for_masks(tiny):
    phases = {("forward",), ("sample",)}
    wanted = [phases | {("greedy",)}, phases | {("whole",)}, phases]
    for (eager, captured, launched), graphs in zip(on_ranks(2, eager_and_captured, tiny), wanted, strict=True):
        assert captured == eager and all(len(tokens) == 6 for tokens in eager)
        assert launched == graphs


def test_every_mixed_step_has_a_graph_and_every_graph_a_step():
    limits = dict(max_model_len=1 << 22, max_num_seqs=100, max_num_batched_tokens=8192)
    sizes = EngineInfo(vocab_size=256, block_tokens=512, blocks=1 << 13, drafts=3, **limits)
    buckets = Buckets(sizes, PrefillLayout(8, 512, keys_per_row=435, piece_keys=1 << 19, max_pieces=4))
    taken = set()
    for rows, requests, depth in product(range(256, 8193, 256), (1, 17, 33, 49, 100), (0, 3 << 20)):
        key = buckets.fit(StepPlan(chunks=[Chunk(1, depth, [0] * rows, None)], decoding=[2] * requests, drafts=3))
        assert key.prefill_rows >= rows and key.requests >= requests
        taken.add(key)
    assert taken == set(buckets.mixed)


def test_scoring_keeps_its_room_however_large_the_graphs_pool_is():
    scratch = Scratch(steps=1000, scoring=30)
    assert scratch.with_graphs(GraphMemory(pool=900, driver=4)) == 1034
    assert scratch.with_graphs(GraphMemory(pool=2000, driver=4)) == 2034
