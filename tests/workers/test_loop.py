"""The step loop, on a clock that moves only with prefill rows: as they are launched, or as they land."""

from types import SimpleNamespace

import pytest

from braid.engine import pace
from braid.protocol import Output, Request
from braid.workers import loop
from tests.model.test_logprobs import prompt
from tests.ranks import Rank


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("rows_a_stall", "cap"), [(32.5, 32), (2, 16), (1000, 64)])
def test_a_prefill_beside_a_stream_is_cut_to_the_rows_that_fit_a_stall(tiny, monkeypatch, rows_a_stall, cap, eager):
    rank, landed = Rank(0, 1, None), []
    worker = rank.worker(tiny, max_num_seqs=2, max_num_batched_tokens=64, kv_cache_tokens=512, num_speculative_tokens=0)
    launch, land, launched = worker.launch, worker.land, []
    worker.launch = lambda plan: launched.append(sum(len(chunk.tokens) for chunk in plan.chunks)) or launch(plan)
    worker.land = lambda: landed.append(launched[len(landed)]) or land()
    done = launched if eager else landed
    worker.graphs = None if eager else SimpleNamespace(run=worker.step.run)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: sum(done) * pace.STALL_S / rows_a_stall))
    monkeypatch.setattr(pace, "LEAST_ROWS", 16)

    def script(rank):
        rank.outputs = {name: Output(name) for name in "ab"}
        rank.leader.tick([Request("a", prompt(64, 0), 100)])
        while not rank.outputs["a"].tokens:
            rank.leader.tick([])
        rank.leader.tick([Request("b", prompt(64, 1), 1)])
        while not rank.outputs["b"].finish:
            rank.leader.tick([])

    rank.drive(worker, script)
    assert [rows for rows in launched if rows] == [64] + [cap] * (64 // cap)
