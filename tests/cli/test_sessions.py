"""A file of sessions: how it is read, and its replays against a server and on the scheduler alone."""

import json
import random
import sys
from pathlib import Path

import pytest

from braid.cli.agents.sessions import Reply, fleet_report, read_sessions
from braid.cli.agents.workload import Turn
from braid.config import ConfigError
from braid.engine.policy import Policy
from tests.cli.remote import braid, report, scripted

SAMPLE = Path(__file__).parent / "samples/sessions.jsonl"
PROBES = 3
STEP_MS = {"1x32k": 9, "16x64k": 26, "16x128k": 30, "512@96k": 62, "8k@96k": 302, "16x128k+512@96k": 77}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")])
def test_a_session_is_cut_where_it_outgrows_the_context_and_a_pause_at_ten_seconds(tmp_path, encoding, newline):
    lines = ["[[null,0,50,0,3],[0,40.0,90.0,10,600],[1,90,99,2,1],[0,0,5,1,1]]", "[[null,0,200,1,0]]"]
    (tmp_path / "sessions").write_bytes(newline.join(lines).encode(encoding))
    assert read_sessions(tmp_path / "sessions", 100) == [[Turn(50, 1), Turn(90, 10, 0, 40, 10)]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[[null,0,5,1]]", "line 2: not a list of"),
        ("[[null,0,5,1,-1]]", "line 2: not a list of"),
        ("[[null,0,5,1,0", "line 2: not a list of"),
        ("[[0,0,5,1,0]]", "line 2: the parent of turn 0"),
        ("[[null,0,5,1,0],[0,6,9,1,0]]", "line 2: turn 1 shares more"),
        ("[[null,0,300000,1,0]]", "no session whose first turn fits"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, line, cause):
    (tmp_path / "sessions").write_text(f"\n{line}\n")
    with pytest.raises(ConfigError, match=cause):
        read_sessions(tmp_path / "sessions")


def test_short_and_long_turns_are_reported_apart_and_only_after_the_warm_up():
    served = [
        (Turn(9000, 100), Reply(0, 1, 9, 9000, 100, 0)),
        (Turn(90_000, 100, 0, 85_904), Reply(9, 10, 12, 90_000, 100, 80_000)),
        (Turn(9000, 30), Reply(10, 14, 15, 9000, 30, 0)),
        (Turn(101_000, 50), Reply(10, 30, 31, 101_000, 50, 0)),
    ]
    found = fleet_report(served, warm_up_s=10, seconds=40)
    assert (found["turns_per_min"], found["short_ttft_p95_s"], found["long_ttft_p95_s"]) == (6, 1, 20)
    assert (found["user_tok_s_p10"], found["cache_hit_percent"]) == (50, 40)


def test_a_live_fleet_sends_each_sessions_turns_with_their_prefixes(tmp_path):
    with scripted(tmp_path, max_model_len=4096) as api:
        command = ["bench", "agents", api.url, "--replay", SAMPLE]
        assert "must exceed --warm-up" in braid(*command, "--seconds=9", status=2).stderr
        assert "cannot change those of a file" in braid(*command, "--turns=2", status=2).stderr
        assert "only `braid bench agents`" in braid("bench", "compare", api.url, *command[2:], status=1).stderr
        result = report(*command, "--agents=1", "--seconds=2", "--warm-up=0", "--skip=1")
        prompts = [request.prompt for request in api.backend.requests[PROBES:]]
    planned = [turn.prompt_tokens for session in read_sessions(SAMPLE)[::-1] for turn in session]
    assert list(map(len, prompts[:7])) == pytest.approx(planned[: len(prompts)], abs=2)
    assert prompts[1][:560] == prompts[0][:560]
    assert result["short_turns"] == result["turns"] > 0 and result["long_ttft_p95_s"] is None


@pytest.fixture
def traffic(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    rows = [dict(layout="tp8-dcp8", case="1x32k", step_ms=99), dict(layout="tp8", case="2x1k", step_ms=99)]
    rows += [dict(layout="tp8-dcp8", case=case, step_ms=ms) for case, ms in STEP_MS.items()]
    (tmp_path / "node.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    import traffic

    return traffic


def test_the_cost_model_gives_back_the_latest_recorded_steps_and_lies_between_them(traffic, tmp_path):
    costs, k = traffic.StepCosts(tmp_path / "node.jsonl", "tp8-dcp8"), 1024
    assert costs.seconds(1, 32 * k, 0, 0) == pytest.approx(0.009)
    assert costs.seconds(16, 16 * 96 * k, 0, 0) == pytest.approx(0.028)
    assert costs.seconds(0, 0, 2048, 2048 * 96 * k) == pytest.approx(0.110)
    assert costs.seconds(16, 16 * 128 * k, 512, 512 * 96 * k) == pytest.approx(0.077)


@pytest.mark.parametrize("node_gb", [0, 64], ids=["pool alone", "host cache"])
def test_four_times_the_agents_that_fit_lose_little_throughput(traffic, tmp_path, monkeypatch, capsys, node_gb):
    """The sessions are long, and sixteen of them just fill the pool."""
    rng, lines = random.Random(0), []
    for _ in range(64):
        turns = [[None, 0, 17_000, 30, 0]]
        for index in range(12):
            turns.append([index, turns[-1][2], turns[-1][2] + rng.randint(100, 700), rng.randint(20, 80), 1])
        lines.append(json.dumps(turns))
    (tmp_path / "sessions").write_text("\n".join(lines))

    def replay(agents):
        options = [f"--agents={agents}", "--seconds=100", "--warm-up=30", "--pool-tokens=330000", "--json"]
        paths = [str(tmp_path / "sessions"), f"--costs={tmp_path / 'node.jsonl'}"]
        monkeypatch.setattr(sys, "argv", ["traffic.py", *paths, *options, f"--node-gb={node_gb}"])
        traffic.main()
        return json.loads(capsys.readouterr().out)

    fitting, overloaded = replay(14), replay(64)
    assert overloaded["turns_per_min"] > 0.9 * fitting["turns_per_min"]
    assert overloaded["cache_hit_percent"] > 0.95 * fitting["cache_hit_percent"]
    assert overloaded["short_ttft_p95_s"] < Policy().reserve_s  # They seldom have to reserve their room.
