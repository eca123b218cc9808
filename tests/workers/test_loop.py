"""The step loop over a toy device, on a clock that moves only with the device's work and the loop's sleep."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from braid.config import Config
from braid.protocol import Request
from braid.workers import loop
from tests.engine.toy import Device, sizes

ROW_S = 1e-4
STEP_S = 0.005


class TimedRunner:
    """With graphs a step runs beside the host. Without them it runs as it is launched."""

    def __init__(self, graphs, **settings):
        self.config, self.graphs = Config(model="toy", **settings), graphs
        self.info = sizes(blocks=9000, rows=4096, length=30000)
        self.offloader = SimpleNamespace(finished=list, complete=list, start=list, loading=False)
        self.now = self.free_at = self.idle_s = 0.0
        self.plans, self.inflight = [], deque()
        self.device = Device(self.info, [], random.Random(0), None)

    def launch(self, plan):
        self.plans.append(plan)
        self.idle_s += max(0, self.now - self.free_at)
        self.free_at = max(self.free_at, self.now) + STEP_S + ROW_S * sum(len(chunk.tokens) for chunk in plan.chunks)
        self.inflight.append((self.free_at, self.device.run(plan)))
        if not self.graphs:
            self.now = self.free_at

    @property
    def busy(self):
        return self.now < self.inflight[0][0]

    def collect(self):
        ends, results = self.inflight.popleft()
        self.now = max(self.now, ends)
        return results

    def sleep(self, seconds):
        self.now += seconds


def run(monkeypatch, runner, arrivals):
    """When each request got its first token. `arrivals` are (seconds, request)."""
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: runner.now, sleep=runner.sleep))
    due, first_tokens = deque(arrivals), {}

    def receive(wait):
        if wait and not due:
            return None
        assert not wait or due[0][0] <= runner.now
        return [due.popleft()[1] for at, _ in list(due) if at <= runner.now]

    def send(update):
        for output in update.outputs:
            first_tokens.setdefault(output.id, runner.now)

    loop.lead(runner, SimpleNamespace(receive=receive, send=send))
    return first_tokens


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("target_step_ms", "rows"), [(1, 256), (70, 512), (130, 1024), (1000, 4096)])
def test_a_prefill_beside_a_stream_settles_on_the_rows_that_fit_the_target(monkeypatch, graphs, target_step_ms, rows):
    runner = TimedRunner(graphs, target_step_ms=target_step_ms)
    run(monkeypatch, runner, [(0, Request("stream", [1], 200)), (0.01, Request("long", [2] * 25000, 1))])
    chunks = [len(plan.chunks[0].tokens) for plan in runner.plans if plan.chunks and plan.decoding]
    assert chunks[-4:-1] == [rows] * 3


@pytest.mark.parametrize("arrival", [1.0, 1.05, 1.1, 1.15, 1.2])
def test_a_turn_behind_a_long_prompt_waits_for_one_step_and_the_device_stays_busy(monkeypatch, arrival):
    runner = TimedRunner(graphs=True)
    arrivals = [(0, Request("long", [2] * 25000, 1)), (arrival, Request("turn", [3] * 100, 1))]
    first_tokens = run(monkeypatch, runner, arrivals)
    assert first_tokens["turn"] - arrival < 0.3 and first_tokens["long"] > 2.5
    assert runner.idle_s < 3 * loop.POLL_S  # Until the first steps have been timed, one may end sooner than expected.


def test_an_unknown_command_is_not_taken_for_a_reset():
    leader = loop.Leader(TimedRunner(graphs=True), transport=None)
    with pytest.raises(AssertionError, match="novel"):
        leader.tick(["novel"])
