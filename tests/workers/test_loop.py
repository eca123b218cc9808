"""The step loop, on a clock that moves only with prefill rows: as they are launched, or as they land."""

from types import SimpleNamespace

import pytest

from braid.engine import chunk_size
from braid.protocol import Output, Request
from braid.workers import loop
from tests.model.test_logprobs import prompt
from tests.ranks import Rank


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("rows_a_stall", "cap"), [(32.5, 32), (2, 16), (1000, 64)])
def test_a_prefill_beside_a_stream_is_cut_to_the_rows_that_fit_a_stall(tiny, monkeypatch, rows_a_stall, cap, eager):
    rank, collected = Rank(0, 1, None), []
    runner = rank.runner(tiny, max_num_seqs=2, max_num_batched_tokens=64, kv_cache_tokens=512, num_speculative_tokens=0)
    launch, collect, launched = runner.launch, runner.collect, []
    runner.launch = lambda plan: launched.append(sum(len(chunk.tokens) for chunk in plan.chunks)) or launch(plan)
    runner.collect = lambda: collected.append(launched[len(collected)]) or collect()
    done = launched if eager else collected
    runner.graphs = None if eager else SimpleNamespace(run=runner.step.run)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: sum(done) * chunk_size.STALL_S / rows_a_stall))
    monkeypatch.setattr(chunk_size, "LEAST_ROWS", 16)

    def script(rank):
        rank.outputs = {name: Output(name) for name in "ab"}
        rank.leader.tick([Request("a", prompt(64, 0), 100)])
        while not rank.outputs["a"].tokens:
            rank.leader.tick([])
        rank.leader.tick([Request("b", prompt(64, 1), 1)])
        while not rank.outputs["b"].finish:
            rank.leader.tick([])

    rank.drive(runner, script)
    assert [rows for rows in launched if rows] == [64] + [cap] * (64 // cap)
