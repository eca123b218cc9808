import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from braid.api.app import create_app
from braid.api.backend import Unavailable
from braid.api.observability import tracing
from braid.api.observability.request_log import RequestLog
from braid.config import Config
from braid.deployments import metrics
from braid.protocol import Output
from tests.api.scripted import Reply

CHAT = {"messages": [{"role": "user", "content": "SECRET question"}], "max_tokens": 50}
TRACE_ID, CALLER_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "braid.requests")
    return lambda: [json.loads(record.getMessage()) for record in caplog.records if record.name == "braid.requests"]


@pytest.fixture
def keyed(make_api, tmp_path):
    (keys := tmp_path / "keys").write_text('sk-alice # Alice "A"\n')
    return make_api(api_key_file=str(keys))


def with_own_log(api, tmp_path, **settings):
    config = Config(model=str(tmp_path / "0"), served_model_name="m", **settings)
    request_log = RequestLog(config)
    api.app = create_app(config, api.backend, request_log)
    return request_log


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_s_id_finds_its_line_which_holds_no_text_and_no_key(keyed, lines, caplog, stream):
    keyed.say(Output("", [65], cached_tokens=7, queued_s=0.25, replica="a"), "SECRET answer")
    headers = {"authorization": "Bearer sk-alice", "x-session-id": "s1"}
    reply = keyed.send("/v1/chat/completions", CHAT | {"stream": stream}, headers)
    [line] = lines()
    assert 0 < line.pop("first_token_ms") <= line.pop("duration_ms")
    assert line == {
        "request_id": reply.headers["x-request-id"],
        "method": "POST",
        "path": "/v1/chat/completions",
        "status": 200,
        "key_name": 'Alice "A"',
        "session": "s1",
        "replica": "a",
        "prompt_tokens": len(keyed.request.prompt),
        "cached_tokens": 7,
        "completion_tokens": 1 + len("SECRET answer") + 1,
        "queue_ms": 250,
        "finish_reason": "stop",
    }
    assert "SECRET" not in caplog.text and "sk-alice" not in caplog.text


def test_refusals_get_a_line_and_polls_do_not(keyed, lines):
    key = {"authorization": "Bearer sk-alice"}
    keyed.send("/v1/chat/completions", CHAT)
    keyed.send("/v1/chat/completions", {"messages": 3}, key)
    keyed.send("/v1/chat/completions", None, key)
    keyed.send("/nowhere", None, key)
    keyed.send("/metrics")
    keyed.send("/metrics", None, key)
    keyed.send("/health")
    assert [line["status"] for line in lines()] == [401, 400, 405, 404, 401]


def test_a_client_s_strings_cannot_forge_a_line(api, lines, caplog):
    api.chat(session_id='x"}\n\x1b[2J\u2028{"status": 200')
    api.send("/a\nb" + "c" * 10_000)
    assert all(record.getMessage().isprintable() and len(record.getMessage()) < 600 for record in caplog.records)
    assert lines()[0]["session"] == 'x"}\n\x1b[2J\u2028{"status": 200'


def test_a_stream_that_fails_or_is_dropped_is_not_logged_as_finished(api, lines):
    api.say("Hi", Unavailable("gone"))
    api.chat(stream=True)

    async def hang_up_after_a_token(stream):
        api.say("Hi", asyncio.Event())
        reply, gone = Reply(), asyncio.Event()
        asyncio.get_running_loop().call_soon(watch, gone, len(api.backend.requests))
        await api.call("/v1/chat/completions", CHAT | {"stream": stream}, hang_up=gone, reply=reply)

    def watch(gone, earlier):
        loop = asyncio.get_running_loop()
        if len(api.backend.requests) > earlier:
            loop.call_later(0.05, gone.set)
        else:
            loop.call_later(0.005, watch, gone, earlier)

    asyncio.run(hang_up_after_a_token(stream=True))
    asyncio.run(hang_up_after_a_token(stream=False))
    ends = [(line["status"], line["finish_reason"], line["completion_tokens"]) for line in lines()]
    assert ends == [(200, "error", 2), (200, "abort", 2), (499, "abort", 2)]


def test_metrics_count_requests_by_route_and_tokens_by_key(keyed, tmp_path):
    request_log = with_own_log(keyed, tmp_path, api_key_file=str(tmp_path / "keys"))
    keyed.backend.cached = 3
    for key in "sk-alice", "sk-alice", "wrong":
        keyed.send("/v1/chat/completions", CHAT, {"authorization": f"Bearer {key}"})
    keyed.send("/one")
    keyed.send("/two")
    families = text_string_to_metric_families(metrics.render("m", [], {"i": request_log.counts}, "metrics").decode())
    found = {
        (
            sample.name,
            sample.labels.get("route") or sample.labels["key_name"],
            sample.labels.get("status"),
        ): sample.value
        for family in families
        for sample in family.samples
    }
    assert found == {
        ("braid:http_requests_total", "/v1/chat/completions", "200"): 2,
        ("braid:http_requests_total", "/v1/chat/completions", "401"): 1,
        ("braid:http_requests_total", "other", "404"): 2,
        ("braid:key_prompt_tokens_total", 'Alice "A"', None): 2 * len(keyed.request.prompt),
        ("braid:key_cached_tokens_total", 'Alice "A"', None): 6,
        ("braid:key_completion_tokens_total", 'Alice "A"', None): 6,
    }
    assert b"Alice" in metrics.render("m", [], {"i": request_log.counts}, 'Alice "A"')
    assert b"Alice" not in metrics.render("m", [], {"i": request_log.counts}, "Bob")


def test_spans_continue_the_caller_s_trace_and_show_a_resumption(api, lines, tmp_path, monkeypatch):
    exporter = InMemorySpanExporter()
    monkeypatch.setattr(tracing, "open_exporter", lambda endpoint: exporter)
    request_log = with_own_log(api, tmp_path, otlp_traces_endpoint="grpc://127.0.0.1:1")
    api.say(Output("", [65], replica="lost"), "SECRET")
    api.send("/v1/chat/completions", CHAT, {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN}-01"})
    api.send("/v1/chat/completions", CHAT, {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN}-00"})  # Not sampled.
    request_log.close()

    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans} | {int(CALLER_SPAN, 16): "caller"}
    assert [(span.name, names[span.parent.span_id]) for span in spans] == [
        ("queue", "POST /v1/chat/completions"),
        ("prefill", "POST /v1/chat/completions"),
        ("decode", "POST /v1/chat/completions"),
        ("resumption", "decode"),
        ("POST /v1/chat/completions", "caller"),
    ]
    assert {span.context.trace_id for span in spans} == {int(TRACE_ID, 16)}
    assert dict(spans[3].attributes) == {"braid.lost_replica": "lost", "braid.replica": "a"}
    assert spans[-1].attributes["braid.request_id"] == lines()[0]["request_id"]
    assert (lines()[0]["trace_id"], lines()[0]["resumptions"]) == (TRACE_ID, 1)
    assert not any("SECRET" in span.to_json() for span in spans)


def test_spans_that_a_collector_refuses_are_reported_in_braid_s_own_log(api, tmp_path, caplog):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as refuser, ThreadPoolExecutor() as threads:
        refuser.timeout = 10
        threads.submit(refuser.handle_request)
        endpoint = f"http://127.0.0.1:{refuser.server_port}/v1/traces"
        request_log = with_own_log(api, tmp_path, otlp_traces_endpoint=endpoint)
        api.send("/v1/chat/completions", CHAT)
        request_log.close()
    [warning] = [record.getMessage() for record in caplog.records if record.name == "braid.api"]
    assert warning.startswith("otlp_traces_endpoint: ") and "501" in warning
