import json
import socket
from pathlib import Path

import pytest
from fastapi import FastAPI, Response

from braid.api.backend import Unavailable
from braid.cli.agents import run
from braid.cli.agents.run import figures
from braid.cli.agents.sessions import Reply
from braid.cli.agents.workload import Turn, generated, replayed, waiting_s
from braid.recording import Record, Recorder
from tests.cli.remote import braid, listening, report, scripted
from tests.recordings import written

SAMPLES = Path(__file__).parent / "samples"
SIZES = ["--agents=2", "--turns=3", "--context=1k", "--shared=300", "--new=200", "--output=40", "--pause=0"]
TURNS = generated(2, 3, 1024, 300, 200, 40, 0, seed=0)
PROBES = 3


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(run, "SETTLE_S", 0)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("api"), max_model_len=4096) as api:
        yield api


def in_common(one, other):
    return next((at for at, (x, y) in enumerate(zip(one, other, strict=False)) if x != y), min(len(one), len(other)))


def sent(api, *options):
    """The report, and for each prompt by length: its length, and the most that it shares with a shorter one."""
    api.backend.requests.clear()
    result = report("bench", "agents", api.url, *options)
    prompts = sorted((request.prompt for request in api.backend.requests[PROBES:]), key=len)
    common = [[in_common(one, other) for other in prompts[:i]] for i, one in enumerate(prompts)]
    return result, prompts, [max(lengths, default=0) for lengths in common]


def test_prompts_have_the_planned_lengths_and_prefixes_and_a_second_run_shares_none(api):
    result, prompts, shared = sent(api, *SIZES)
    planned = sorted(TURNS, key=lambda turn: turn.prompt_tokens)
    assert list(map(len, prompts)) == pytest.approx([turn.prompt_tokens for turn in planned], abs=2)
    assert shared == pytest.approx([turn.shared_tokens for turn in planned], abs=8)
    assert api.prompt.count("<|assistant|>") == 4
    assert (result["turns"], result["output_tokens"]) == (6, sum(turn.output_tokens for turn in TURNS[3:]))
    assert in_common(prompts[0], sent(api, *SIZES)[1][0]) < 64

    saved = json.loads((SAMPLES / "agents-1.json").read_text())
    assert saved["version"] == result["version"] and saved.keys() <= result.keys()
    assert all(saved[part].keys() <= result[part].keys() for part in ("server", "figures"))


def test_a_replay_repeats_what_two_ingresses_recorded(api, tmp_path, monkeypatch):
    generate, recorders = api.backend.generate, [Recorder(str(tmp_path), b"key") for _ in range(2)]

    def recorded(request):
        count = len(api.backend.requests)
        return generate(request) if count < PROBES else recorders[count % 2].watch(request, generate(request))

    with monkeypatch.context() as patch:
        patch.setattr(api.backend, "generate", recorded)
        first, prompts, shared = sent(api, *SIZES)
    written(tmp_path, len(TURNS))
    again, replayed_prompts, replayed_shared = sent(api, "--replay", tmp_path)
    assert list(map(len, replayed_prompts)) == pytest.approx(list(map(len, prompts)), abs=2)
    assert replayed_shared == pytest.approx(shared, abs=40)
    assert again["output_tokens"] == first["output_tokens"] + 3


def test_a_replayed_turn_waits_for_its_parent_only_if_it_did_then():
    records = [
        Record(1, 100, 2, 130, 9, after="cut off", blocks=["a"]),
        Record(1, 101, 1, 200, 0, after="a", blocks=["b"]),
        Record(1, 105, 1, 300, 9, after="b", blocks=["c"]),
        Record(1, 107, 1, 70, 9, blocks=["d"]),
    ]
    assert replayed(records) == [
        Turn(130, 9),
        Turn(200, 1, parent=0, shared_tokens=160, delay_s=1, overlaps=True),
        Turn(300, 9, parent=1, shared_tokens=224, delay_s=3),
        Turn(70, 9, delay_s=7),
    ]
    assert (waiting_s(replayed(records[:3])), waiting_s(replayed(records))) == (4, 7)


def test_figures():
    replies = [Reply(0, 1, 11, 100, 1001, 80), Reply(-2, 1, 11, 100, 501, None)]
    counted = dict(spec_decode_num_drafts=10, spec_decode_num_accepted_tokens=15, num_preemptions=0)
    counted |= dict(prefix_cache_hits=1, prefix_cache_queries=4)
    times = dict(ttft_p50_ms=2000, ttft_p95_ms=2900, tpot_p50_ms=15, tpot_p95_ms=19.5, output_tok_s=150)
    others = dict(cache_hit_percent=40, accepted_length=2.5, preemptions=0)
    assert figures(replies, counted) == pytest.approx(times | others, rel=0.002)
    assert figures(replies[1:], counted)["cache_hit_percent"] == 25


def test_counters_are_summed_over_replicas_and_count_only_the_turns(api, monkeypatch):
    async def metrics(key_name):
        rates = {"spec_decode_num_drafts": 2, "spec_decode_num_accepted_tokens": 3, "num_preemptions": 1}
        count = len(api.backend.requests)
        series = (f'vllm:{name}_total{{engine="{e}"}} {rate * count}.0\n' for name, rate in rates.items() for e in "ab")
        return "".join(series).encode()

    monkeypatch.setattr(api.backend, "metrics", metrics)
    found = report("bench", "agents", api.url + "/v1/", *SIZES)["figures"]
    assert (found["accepted_length"], found["preemptions"]) == (2.5, 12)


def test_what_a_plain_server_does_not_offer_is_absent():
    plain = FastAPI()

    @plain.post("/v1/chat/completions")
    def chat(body: dict):
        words = sum(len(message["content"].split()) for message in body["messages"])
        usage = {"prompt_tokens": words, "completion_tokens": 2}
        chunks = (
            {"choices": [{"delta": {"content": "Hi all"}}]},
            {"choices": [{"finish_reason": "stop"}], "usage": usage},
        )
        events = "".join(f"data:{json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
        return Response(events, 422 if "ignore_eos" in body else 200)

    with listening(plain) as url:
        result = report("bench", "agents", url, "--model=m", *SIZES)
        table = braid("bench", "agents", url, "--model=[/m]", *SIZES).output
    absent = {name for name, value in result["figures"].items() if value is None}
    assert absent == {"tpot_p50_ms", "tpot_p95_ms", "cache_hit_percent", "accepted_length", "preemptions"}
    assert result["prompt_tokens"] == result["planned_prompt_tokens"]
    assert table.count("absent") == 5 and "[/m]" in table and "refuses ignore_eos" in table
    assert f"12 of {result['planned_output_tokens']} planned" in table


def test_a_passing_fault_is_not_taken_for_a_refusal_of_ignore_eos():
    busy, bodies = FastAPI(), []

    @busy.post("/v1/chat/completions")
    def chat(body: dict):
        bodies.append(body)
        return Response("Busy", 503)

    with listening(busy) as url:
        result = braid("bench", "agents", url, "--model=m", *SIZES, status=1)
    assert "answered 503" in result.stderr and all("ignore_eos" in body for body in bodies)


def test_a_failed_turn_is_counted_and_fails_the_command(api, monkeypatch):
    generate, longest = api.backend.generate, max(turn.prompt_tokens for turn in TURNS)

    async def failing(request):
        async for output in generate(request):
            yield output
            if len(request.prompt) >= longest - 2:
                raise Unavailable("The engine was lost")

    monkeypatch.setattr(api.backend, "generate", failing)
    result = report("bench", "agents", api.url, *SIZES, status=1)
    assert (result["turns"], result["failed"]) == (5, 1) and "The engine was lost" in result["first_error"]


def test_a_server_that_fails_every_opening_request_gets_no_turns(api, monkeypatch):
    generate = api.backend.generate

    async def failing(request):
        async for output in generate(request):
            if len(api.backend.requests) > PROBES:
                raise Unavailable("The engine was lost")
            yield output

    monkeypatch.setattr(api.backend, "generate", failing)
    api.backend.requests.clear()
    assert "every opening request failed" in braid("bench", "agents", api.url, *SIZES, status=1).stderr
    assert len(api.backend.requests) == PROBES + sum(turn.opening for turn in TURNS)


def test_a_pinned_accepted_length_is_in_every_report_and_a_key_is_sent(tmp_path):
    (keys := tmp_path / "keys").write_text("k")
    with scripted(tmp_path, num_speculative_tokens=3, benchmark_accepted_length=3, api_key_file=str(keys)) as api:
        assert "answered 401" in braid("bench", "agents", api.url, *SIZES, status=1).stderr
        command = ["bench", "agents", api.url, "--api-key=k", *SIZES]
        assert report(*command)["server"]["benchmark_accepted_length"] == 3
        result = braid(*command)
    assert "PINNED AT 3" in result.stdout and "outputs are wrong" in result.stderr


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--context=8k"], 1, "takes 4096"),
        (["--context=1k", "--shared=2k"], 2, "cannot exceed"),
        (["--context=-1"], 2, "not a number of tokens"),
        (["--pause=nan"], 2, "a number from 0 up"),
        (["--body=[]"], 2, "a JSON object"),
        (['--body={"max_tokens": 2}'], 2, "cannot set max_tokens"),
        (["--api-key=a\nb"], 2, "a line break"),
        (["--model=other", *SIZES], 1, "does not exist"),
        (["--replay=missing.jsonl"], 1, "cannot read the recording missing.jsonl"),
        (["--seconds=5"], 2, "needs --replay with a file of sessions"),
        (["--replay=missing.jsonl", "--agents=2"], 2, "cannot change a recording"),
    ],
)
def test_bad_options_are_named(api, options, status, cause):
    assert cause in braid("bench", "agents", api.url, *options, status=status).stderr


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no answer from http://{address}/v1/models" in braid("bench", "agents", address, status=1).stderr
