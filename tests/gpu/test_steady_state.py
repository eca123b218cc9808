"""Once a replica is ready it compiles nothing, allocates next to nothing, and never stalls its device."""

import random
import re
from unittest.mock import patch

import pytest
import torch
import triton
from torch.profiler import ProfilerActivity, profile, record_function

from braid.protocol import Output, Request, Sampling
from tests.ranks import Rank

pytestmark = pytest.mark.gpu

SIZES = dict(max_num_seqs=24, max_num_batched_tokens=1792, max_model_len=8000, kv_cache_tokens=65536)
SAMPLINGS = [Sampling(temperature=0), Sampling(top_p=0.95), Sampling(top_k=20, frequency_penalty=1.0)]


@pytest.fixture(scope="module")
def rank(real_shapes):
    rank = Rank(0, 1, None)
    return rank.drive(rank.runner(real_shapes, device="cuda", kv_cache_dtype="fp8", **SIZES), lambda rank: rank)


def test_unseen_lengths_and_batch_sizes_neither_compile_nor_synchronise(rank):
    rng, compiled, reserved = random.Random(0), [], torch.cuda.memory_reserved()
    requests = [
        Request(str(n), rng.choices(range(38000), k=length), 5 + n, SAMPLINGS[n % 3], logprobs=n % 2 or None)
        for n, length in enumerate([1, 17, 333, 2049, 7001, *(rng.randint(1, 900) for _ in range(25))])
    ]
    requests.append(Request("scored", list(range(301)), 1, prompt_logprobs=2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with patch.object(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])):
            outputs = rank.generate(requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(output.tokens) for output in outputs] == [request.max_tokens for request in requests]
    assert compiled == []
    assert torch.cuda.memory_reserved() - reserved < 256 << 20  # Scoring alone runs outside the graphs.


def test_a_decode_step_is_one_graph_launch_and_waits_only_for_the_step_before(rank):
    rank.outputs = {name: Output(name) for name in "abc"}
    rank.leader.tick([Request(name, [1, 2, 3], 500, Sampling(top_p=0.95)) for name in "abc"])
    runner = rank.leader.runner
    with (
        patch.object(runner.step.ops, "move_rows", wraps=runner.step.ops.move_rows) as saves,
        profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace,
        record_function("steps"),
    ):
        for _ in range(80):  # Long enough to need new pages.
            rank.leader.tick([])
    events = [event for event in trace.events() if event.device_type.name == "CPU"]
    span = next(event.time_range for event in events if event.name == "steps")
    calls = [event.name for event in events if span.start <= event.time_range.start <= span.end]
    assert calls.count("cudaGraphLaunch") == calls.count("cudaEventSynchronize") == 80
    assert sum("LaunchKernel" in name for name in calls) == saves.call_count  # Full blocks go to the host cache.
    assert not [name for name in calls if re.search("(Stream|Device)Synchronize", name)]
    assert runner.launched == runner.collected + 1
