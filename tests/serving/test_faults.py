"""Faults in what surrounds the engine, most of them one after another on a server with the shipped config."""

import os
import resource
import signal
import socket
import time
from contextlib import ExitStack

import openai
import pytest

from tests.make_checkpoint import write_checkpoint
from tests.serving.clients import TINY, assert_streams_survive, await_idle, complete, connect, streamed_ids
from tests.serving.server import cluster, process_status, wait_until

pytestmark = pytest.mark.long

MILLION = 1 << 20  # Tokens whose ids are just over 4 MiB, with the rest of their request.


@pytest.fixture(scope="module")
def args(shallow):
    sizes = {"max_model_len": MILLION + 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    positions = {"hf_overrides": {"max_position_embeddings": 2 * MILLION}, "num_speculative_tokens": 0}
    return {"model": str(shallow), **TINY, **sizes, **positions, "kv_cache_tokens": MILLION + 1024}


@pytest.fixture(scope="module")
def server(args):
    with cluster() as server:
        server.add_node()
        server.deploy(args)
        server.await_health()
        yield server


def seconds_until(condition, timeout_s, what):
    start = time.monotonic()
    wait_until(condition, timeout_s, what)
    print(f"\n{what}: {time.monotonic() - start:.0f} s")


def assert_a_million_tokens_reach_the_replica_and_a_hang_up_stops_them(server):
    body = b'{"max_tokens": 1, "prompt": [%b1]}' % (b"1," * MILLION)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        wait_until(lambda: server.metric("num_requests_running") == 1, 60, "its prefill")
    await_idle(server)
    assert "lost its replica" not in server.log()


def test_a_prompt_of_a_million_tokens_reaches_the_replica_and_a_hang_up_stops_it(server):
    assert_a_million_tokens_reach_the_replica_and_a_hang_up_stops_them(server)


def test_silent_connections_do_not_keep_the_port_shut(server):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as connections:
        for _ in range(4100):
            connections.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        seconds_until(lambda: server.get("/health")[0] == 200, 25, "an answer beside 4,100 silent connections")


def test_a_bad_update_stops_nothing(server, args):
    def update():
        server.deploy(args | {"max_model_len": 3 * MILLION}, blocking=False)
        server.await_refusal("max_model_len")

    engines = server.engines()
    assert_streams_survive(connect(server), update, tokens=20)
    assert server.engines() == engines
    server.deploy(args, [{"name": "Ingress", "user_config": {"strict_tools": True}}], blocking=False)
    wait_until(lambda: "user_config is ignored" in server.log(), 120, "the complaint")
    assert complete(connect(server), [1], 3).usage.completion_tokens == 3


def test_streams_outlive_a_frozen_replica(server):
    wait_until(server.engines, 120, "a replica")
    [name] = server.engines()
    pid = server.replica_pid(name)

    def freeze():
        os.kill(pid, signal.SIGSTOP)
        seconds_until(lambda: not process_status(pid), 30, "the end of a frozen replica")

    assert_streams_survive(connect(server), freeze, tokens=200)
    assert f"replica {name} has been frozen" in server.log() and name not in server.engines()


def test_a_frozen_ingress_is_replaced(server):
    pid = server.ingress_pid()
    os.kill(pid, signal.SIGSTOP)
    seconds_until(lambda: not process_status(pid), 30, "the end of a frozen ingress")
    seconds_until(lambda: server.get("/health")[0] == 200, 120, "a new ingress")


def test_the_port_comes_back_after_haproxys_manager_is_killed(server):
    os.kill(server.proxy_manager_pid(), signal.SIGKILL)
    wait_until(lambda: server.get("/health")[0] == 0, 10, "HAProxy to end with its manager")
    seconds_until(lambda: server.get("/health")[0] == 200, 120, "a new HAProxy")


def test_an_update_to_other_weights_mixes_none_and_fails_no_client_that_retries(server, args, tmp_path):
    other = write_checkpoint("tiny", tmp_path, layers=2)
    client = connect(server).with_options(max_retries=openai.DEFAULT_MAX_RETRIES, timeout=30)

    def answer():
        return list(streamed_ids(complete(client, [1, 2, 3], 20, temperature=0, stream=True)))

    before, [old], ingress = answer(), server.engines(), server.ingress_pid()
    [rank] = server.ranks()[old]
    server.deploy(args | {"model": str(other)}, [{"name": "Replica", "max_surge_percent": 100}], blocking=False)
    answers = []

    def updated():
        answers.append(answer())
        return not (process_status(rank) or process_status(ingress))

    wait_until(updated, 240, "the update", every_s=0.05)
    after = answer()
    assert before != after and all(each in (before, after) for each in answers)


def test_a_stream_that_outlasts_its_replicas_drain_resumes(server, args):
    def deploy(**changes):
        server.deploy(args | changes, [{"name": "Replica", "graceful_shutdown_timeout_s": 1}], blocking=False)

    def await_another_than(names):
        wait_until(lambda: server.engines() and not names & server.engines(), 240, "the update", every_s=1)

    earlier = server.engines()
    deploy(max_num_seqs=2)
    await_another_than(earlier)
    [name] = server.engines()

    def update():
        os.kill(server.ranks()[name][0], signal.SIGSTOP)  # So that the streams cannot end in time.
        deploy(max_num_seqs=3)
        await_another_than({name})

    assert_streams_survive(connect(server), update, tokens=200)
    assert "no heartbeat" not in server.log()


@pytest.mark.parametrize("variable", [None, "RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED"])
def test_a_million_tokens_and_a_hang_up_need_none_of_serves_variables(args, variable):
    with cluster() as server:
        server.add_node(**{variable: "1"} if variable else {})
        server.deploy(args, fast=False)
        server.await_health()
        assert_a_million_tokens_reach_the_replica_and_a_hang_up_stops_them(server)
