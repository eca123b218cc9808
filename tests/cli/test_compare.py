import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from braid.cli import intervals
from braid.cli.agents import FIGURES
from braid.cli.agents.run import Bench
from braid.cli.compare import judge
from tests.cli.remote import braid, report, scripted


def simulated(rng, rounds, slower=0.0, drift=0.0, tails=None):
    """Runs in ABBA order whose figures each vary by 1%, half of that variance in common. B's tokens are `slower`."""
    runs = 4 * rounds
    noise = rng.standard_t(tails, (runs, len(FIGURES) + 1)) if tails else rng.normal(size=(runs, len(FIGURES) + 1))
    table = 100 * np.exp(0.01 * (noise[:, :1] + noise[:, 1:]) / 2**0.5 + drift * np.arange(runs)[:, None])
    table[np.tile([False, True, True, False], rounds), list(FIGURES).index("tpot_p50_ms")] *= 1 + slower
    return [dict(zip(FIGURES, row, strict=True)) for row in table.tolist()]


def trials(number, rounds, **how):
    rng = np.random.default_rng(rounds)
    return [judge(simulated(rng, rounds, **how), tolerance=0) for _ in range(number)]


def different(results):
    return np.mean([any(row["verdict"] != "unproven" for row in rows.values()) for rows in results])


def unsteady(results):
    return np.mean([any(np.prod(row["control"]) > 0 for row in rows.values()) for rows in results])


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 400)


@pytest.mark.parametrize(
    ("rounds", "tails"), [(5, None), *(pytest.param(*case, marks=pytest.mark.long) for case in [(3, None), (5, 3)])]
)
def test_a_server_differs_from_itself_in_any_of_nine_figures_in_one_trial_of_twenty(rounds, tails):
    results = trials(600, rounds, tails=tails)
    assert 0.025 <= different(results) <= 0.075  # Three standard errors.
    assert 0.025 <= unsteady(results) <= 0.075


def test_five_rounds_find_three_percent():
    rows = [rows["tpot_p50_ms"] for rows in trials(200, 5, slower=0.03)]
    assert np.mean([row["verdict"] == "worse" for row in rows]) >= 0.95
    assert np.mean([row["interval"][0] <= 3 <= row["interval"][1] for row in rows]) >= 0.95


def test_drift_shows_in_the_control_and_not_in_the_verdicts():
    results = trials(100, 5, drift=0.02)
    assert different(results) <= 0.05 and unsteady(results) >= 0.5


def test_verdicts_mind_direction_tolerance_and_what_is_absent_or_constant():
    a = dict.fromkeys(FIGURES, 100) | dict(preemptions=0)
    b = a | dict(ttft_p50_ms=90, ttft_p95_ms=101, output_tok_s=90, accepted_length=None, preemptions=2)
    rows = judge([a, b, b, a] * 3, tolerance=2)
    verdicts = dict(ttft_p50_ms="better", output_tok_s="worse", accepted_length=None, preemptions="higher")
    assert {name: row["verdict"] for name, row in rows.items() if row["verdict"] != "unproven"} == verdicts
    assert (rows["accepted_length"]["a"], rows["accepted_length"]["b"]) == (100, None)


def test_the_command_interleaves_draws_and_gates(tmp_path, monkeypatch):
    def timed(slower):
        runs, calls = simulated(np.random.default_rng(0), 5, slower), count(-2)

        async def run(self, advance):
            sizes = dict(prompt_tokens=100, output_tokens=10 + (self._server.pinned_accepted_length or 0))
            return dict(figures=runs[next(calls)] | dict(preemptions=None), failed=0, **sizes)

        monkeypatch.setattr(Bench, "run", run)

    pinned = dict(num_speculative_tokens=3, benchmark_accepted_length=2)
    with scripted(tmp_path / "a") as a, scripted(tmp_path / "b", **pinned) as b:
        command = ["bench", "compare", a.url, b.url, "--context=1k"]
        timed(0.1)
        text = braid(*command, "--plot", tmp_path / "plot.svg", status=3)
        timed(0.1)
        result = report(*command, "--tolerance=15")
        assert "--plot needs" in braid(*command, "--plot", tmp_path / "missing/plot.png", status=1).stderr
    assert text.stdout.count("worse") == 1 and "PINNED AT 2" in text.stdout and "different work" in text.stderr
    assert "Time per token, median, ms: worse" in (tmp_path / "plot.svg").read_text()
    assert [run["output_tokens"] for run in result["runs"]] == [10, 12, 12, 10] * 5

    saved = json.loads((Path(__file__).parent / "samples/compare-1.json").read_text())
    assert saved["version"] == result["version"] and saved.keys() <= result.keys()
    assert all(row.keys() <= result["figures"][name].keys() for name, row in saved["figures"].items())
