"""The tiny GLM-5.2 at TP2 x DCP2 with drafts, on one `serve run`."""

import http.client
import json
import os
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest

from tests.make_checkpoint import write_checkpoint
from tests.serving.clients import (
    TINY,
    assert_logprobs_match_transformers,
    assert_streams_survive,
    await_idle,
    complete,
    connect,
    random_ids,
)
from tests.serving.server import process_status, serve_run, wait_until
from tests.serving.strays import listeners, visit_every_port

SEQS, QUEUE = 4, 8
SERIES = """
num_requests_running num_requests_waiting num_requests_waiting_by_reason kv_cache_usage_perc cache_config_info
prompt_tokens_total prompt_tokens_cached_total generation_tokens_total request_success_total num_preemptions_total
prefix_cache_queries_total prefix_cache_hits_total spec_decode_num_drafts_total spec_decode_num_draft_tokens_total
spec_decode_num_accepted_tokens_total spec_decode_num_accepted_tokens_per_pos_total time_to_first_token_seconds_count
inter_token_latency_seconds_count request_time_per_output_token_seconds_count e2e_request_latency_seconds_count
request_queue_time_seconds_count request_prefill_time_seconds_count request_decode_time_seconds_count
request_inference_time_seconds_count request_prompt_tokens_count request_generation_tokens_count
request_prefill_kv_computed_tokens_count iteration_tokens_total_count
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four layers hold every kind: dense and routed, with an indexer and without."""
    return write_checkpoint("tiny", tmp_path_factory.mktemp("glm"), layers=4, draftable=True)


@pytest.fixture(scope="module")
def server(folder):
    shape = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "num_speculative_tokens": 3}
    limits = {"max_num_seqs": SEQS, "max_queued_requests": QUEUE, "max_num_batched_tokens": 256, "step_timeout_s": 10}
    with serve_run(model=str(folder), enable_control_routes=True, **TINY, **shape, **limits) as server:
        yield server


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


@pytest.mark.parametrize("given", [b"mine-1", b"two words", b"\xff\xfe", b"x" * 257], ids=range(4))
def test_the_id_in_a_response_finds_its_line_whatever_id_was_sent(server, given):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("GET", "/v1/models", headers={"x-request-id": given})
        response = connection.getresponse()
    answered = response.headers["x-request-id"]
    assert response.status == 200 and (answered.encode() == given) == (given == b"mine-1")
    wait_until(lambda: f'"request_id": "{answered}"' in server.log(), 30, "the request's line")


def send_without_reading(server, **fields):
    body = json.dumps({"model": "m", "max_tokens": 1500, "ignore_eos": True} | fields)
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_every_series_exists_and_counts_a_request(server, client):
    before = {name: server.metric(name) for name in SERIES.split()}
    complete(client, random_ids(200), 20)
    complete(client, random_ids(200), 10)

    def added(name):
        return server.metric(name) - before[name]

    wait_until(lambda: added("request_success_total") == 2, 10, "both requests to be counted")
    assert (added("prompt_tokens_total"), added("prompt_tokens_cached_total")) == (400, 128)
    assert (added("generation_tokens_total"), added("time_to_first_token_seconds_count")) == (30, 2)
    drafts, accepted = added("spec_decode_num_drafts_total"), added("spec_decode_num_accepted_tokens_total")
    assert accepted > 0 and drafts + accepted >= 28 and added("spec_decode_num_draft_tokens_total") == 3 * drafts
    assert all(sample.labels["model_name"] == "m" for sample in server.samples())


def test_each_rank_is_named_in_its_process_title(server):
    [(name, pids)] = server.ranks().items()
    for rank, pid in enumerate(pids):
        assert f"rank {rank} of replica {name}" in Path(f"/proc/{pid}/cmdline").read_text()


def test_a_scrape_of_every_port_harms_nothing(server, client):
    [(name, ranks)] = server.ranks().items()
    pids = [server.ingress_pid(), server.replica_pid(name), *ranks]
    assert_streams_survive(client, lambda: visit_every_port(pids), tokens=12)
    assert server.engines() == {name} and "lost its replica" not in server.log()
    assert all(host.is_loopback for pid in ranks for host, _ in listeners(pid))


def test_logprobs_match_transformers(client, folder):
    assert_logprobs_match_transformers(client, folder, [random_ids(length) for length in (1, 2, 65, 300, 700)])


def test_the_prefix_cache_can_be_reset(server, client):
    def cached():
        return complete(client, random_ids(150), 1).usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached()] == [0, 128]
    client.post(server.url + "/reset_prefix_cache", cast_to=object)
    assert cached() == 0


def test_a_stop_string_ends_the_work_and_counts_as_a_stop(server, client):
    before = server.metric("request_success_total", finished_reason="stop")
    text = complete(client, [1], 40, temperature=0).choices[0].text
    reply = complete(client, [1], 2000, temperature=0, stop=next(filter(str.isalnum, text)))
    assert reply.choices[0].finish_reason == "stop"
    wait_until(lambda: server.metric("request_success_total", finished_reason="stop") == before + 1, 10, "the count")
    await_idle(server)


def test_one_request_may_hold_many_sequences(client):
    reply = complete(client.with_options(timeout=60), [[1], [2], [3], [4]], 2, n=3)
    assert [len(choice.token_ids) for choice in reply.choices] == [2] * 12


def test_requests_that_share_an_id_do_not_mix(client):
    def run(length):
        return complete(client, [1], length, extra_headers={"X-Request-Id": "same"}).usage.completion_tokens

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, (5, 6, 7))) == [5, 6, 7]


def test_a_full_queue_is_a_503_and_hang_ups_return_the_gauges_to_zero(server, client):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with ExitStack() as connections:
        for n in range(SEQS + QUEUE):
            connections.enter_context(send_without_reading(server, prompt=random_ids(30, n), stream=n % 2 == 0))
        wait_until(lambda: server.metric("num_requests_waiting") == QUEUE, 60, "the queue to fill")
        assert server.metric("kv_cache_usage_perc") > 0 and server.get("/health")[0] == 200
        with pytest.raises(openai.InternalServerError, match="max_queued_requests") as caught:
            complete(client, [1], 1, stream=True)
        assert caught.value.status_code == 503 and "retry-after" in caught.value.response.headers
    await_idle(server)
    assert server.metric("request_success_total", finished_reason="abort") == aborted + SEQS + QUEUE
    for n in range(100):  # At every stage from parsing to prefill.
        with send_without_reading(server, prompt=random_ids(500, n), stream=n % 2 == 0) as connection:
            select.select([connection], [], [], n % 10 * 0.002)
    await_idle(server)
    assert complete(client, [1], 3).usage.completion_tokens == 3
    await_idle(server)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (signal.SIGKILL, "rank 1 died"),
        pytest.param(signal.SIGSTOP, "rank 1 sends no heartbeat", marks=pytest.mark.long),
    ],
)
def test_streams_outlive_a_lost_rank(server, client, fault, message):
    [name] = server.engines()
    pids = server.ranks()[name]

    def strike():
        os.kill(pids[1], fault)
        wait_until(lambda: server.get("/health")[0] == 503, 30, "/health to fail")

    assert_streams_survive(client, strike, tokens=80)
    assert message in server.log() and "lost its replica" in server.log()
    assert server.get("/health")[0] == 200 and name not in server.engines()
    wait_until(lambda: not any(map(process_status, pids)), 30, "the old ranks to end")
    await_idle(server)
