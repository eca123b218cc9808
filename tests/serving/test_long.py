"""Scenarios that take minutes each: `make test-long`. With -s they print what they measure."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
import yaml

from braid.config import PAGE_TOKENS
from tests.make_checkpoint import TEMPLATE
from tests.serving.clients import (
    TINY,
    assert_logprobs_match_transformers,
    assert_streams_survive,
    await_engines,
    await_idle,
    complete,
    connect,
    random_ids,
    replicas,
)
from tests.serving.server import (
    INGRESS_ON_HEAD,
    ROOT,
    cluster,
    kill_session,
    patched_replica,
    process_status,
    serve_run,
    session,
    wait_until,
)

pytestmark = pytest.mark.long

PROMPTS = [random_ids(length) for length in (1, 2, 3, 65, 300, 700)]
DEFAULT_ROUTER = "ray.serve._private.request_router:PowerOfTwoChoicesRequestRouter"
POISON = """
import os
from braid.workers.transport import ZmqTransport
receive = ZmqTransport.receive
def poisoned(self, wait):
    commands = receive(self, wait)
    if any(list(getattr(command, "prompt", ())) == [13] for command in commands or ()):
        os.abort()
    return commands
ZmqTransport.receive = poisoned
"""


@pytest.mark.parametrize(("tp", "dcp", "drafts"), [(1, 1, 5), (4, 2, 3), (4, 4, 1), (8, 4, 3), (8, 8, 3)])
def test_other_shapes_match_transformers(tiny, tp, dcp, drafts):
    shape = {"tensor_parallel_size": tp, "decode_context_parallel_size": dcp, "num_speculative_tokens": drafts}
    with serve_run(model=str(tiny), max_num_batched_tokens=256, **TINY, **shape) as server:
        assert_logprobs_match_transformers(connect(server), tiny, PROMPTS, block_tokens=PAGE_TOKENS * dcp)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves(tiny, tmp_path, source):
    """pip resolves the dependencies as it would for a user, with no constraints. The git URL is the last commit."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    python, target = tmp_path / "venv/bin/python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        [target] = tmp_path.glob("*.whl")
    install = [python, "-m", "pip", "install", "--no-compile", target]
    subprocess.run(install, check=True, env=os.environ | {"PYTHONPATH": ""})
    sources = {file.relative_to(ROOT) for file in ROOT.glob("ops/**/*") if file.suffix in (".py", ".cu")}
    assert source == "git" or all((packages / "braid" / file).is_file() for file in sources)
    with cluster(installed=python) as server:
        server.add_node()
        server.deploy({"model": str(tiny), **TINY})
        server.await_health()
        assert_logprobs_match_transformers(connect(server), tiny, PROMPTS[:4])
        chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
        reply = connect(server).chat.completions.create(**chat, extra_body={"structured_outputs": {"regex": "[a-f]"}})
        assert re.fullmatch("[a-f]", reply.choices[0].message.content)


def test_a_shape_that_the_checkpoint_cannot_take_says_so(tiny):
    with cluster() as server:
        server.add_node()
        server.deploy({"model": str(tiny), **TINY, "tensor_parallel_size": 3})
        wait_until(lambda: "cannot start: " in server.log(), 240, "the error")
        assert "tensor_parallel_size" in server.log().partition("cannot start: ")[2].splitlines()[0]


def test_a_group_that_cannot_fit_says_so(tiny):
    with cluster() as server:
        server.add_node("--num-gpus=0")
        server.deploy({"model": str(tiny), **TINY, "device": "cuda", "resume_timeout_s": 1})
        wait_until(lambda: "a replica needs 1 GPU; the cluster has 0" in server.log(), 240, "the complaint")
        assert server.get("/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="No replica is ready"):
            complete(connect(server), [1], 1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_signal_to_the_group_of_make_serve_leaves_nothing(shallow, stop):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.
    with cluster() as server:
        server.deploy({"model": str(shallow), **TINY})  # With no node, `serve run` starts its own.
        server.await_health()
        os.killpg(server.process.pid, stop)
        wait_until(lambda: server.get("/health")[0] == 0, 10, "the port to close")
        wait_until(lambda: not session(server.process), 60, "every process to end")


def test_a_start_up_that_stalls_ends_the_replica(tiny, tmp_path):
    for file in tiny.iterdir():
        (tmp_path / file.name).symlink_to(file)
    shard = sorted(tmp_path.glob("*.safetensors"))[0]
    shard.unlink()
    os.mkfifo(shard)  # Opening it blocks, like a dead network disk.
    with cluster() as server:
        server.add_node()
        server.deploy({"model": str(tmp_path), **TINY, "startup_timeout_s": 20})
        wait_until(lambda: "cannot start: " in server.log(), 240, "the deadline")
        assert "cannot start: no progress for 20 s (startup_timeout_s): rank 0" in server.log()


@pytest.mark.parametrize("router", ["braid", "default"])
def test_agents_stay_on_their_cache(shallow, router):
    """32 agents of 10 turns on 3 replicas, through 2 ingresses. Serve's default router is the control."""
    overrides = [{"name": "Ingress", "num_replicas": 2}]
    if router == "default":
        overrides.append({"name": "Replica", "request_router_config": {"request_router_class": DEFAULT_ROUTER}})
    with cluster() as server:
        server.add_node()
        settings = {"num_speculative_tokens": 0, "kv_cache_tokens": 65536, "max_num_seqs": 32}
        server.deploy({"model": str(shallow), **TINY, **replicas(3), **settings}, overrides)
        server.await_health()
        await_engines(server, 3)
        time.sleep(3)  # For the other ingress to have found them too.
        client, system = connect(server), random_ids(512)
        complete(client, system, 1)

        def agent(number):
            history, cached, possible = list(system), 0, 0
            for turn in range(10):
                possible += (len(history) - (turn > 0)) // 64 * 64  # The last token generated has no KV.
                history += random_ids(120, f"{number} {turn}")
                reply = complete(client, history, 2)
                cached += reply.usage.prompt_tokens_details.cached_tokens
                history += reply.choices[0].token_ids
            return cached, possible

        with ThreadPoolExecutor(32) as pool:
            cached, possible = map(sum, zip(*pool.map(agent, range(32)), strict=True))
        wait_until(lambda: server.metric("request_success_total") == 321, 10, "every request to be counted")
        totals = {server.metric("prompt_tokens_cached_total") for _ in range(8)}  # From either ingress.
        assert totals == {cached}
        most = max(server.metric("request_success_total", engine=name) for name in server.engines()) / (321 / 3)
    print(f"\n{router} router: {cached / possible:.1%} of an unbounded cache; busiest replica {most:.2f} x its share")
    assert (cached >= 0.95 * possible and most <= 1.5) == (router == "braid")


def test_a_turn_says_whether_another_replica_or_an_eviction_cost_it_the_cache(shallow, tmp_path):
    (keys := tmp_path / "keys").write_text("none  # team\nother  # team\n")  # Keys of one name share a cache.
    sizes = {"max_num_seqs": 1, "max_model_len": 1024, "kv_cache_tokens": 1152, "num_speculative_tokens": 0}
    with serve_run(model=str(shallow), api_key_file=str(keys), **TINY | sizes, **replicas(2)) as server:
        await_engines(server, 2)
        ours, theirs = connect(server), connect(server).with_options(api_key="other")
        messages = [{"role": "user", "content": text * 20} for text in ("PIN 1234. ", "Go ahead. ")]

        def turn(client):
            headers = {"X-Explain-Cache": "true", "X-Session-ID": "s"}
            reply = client.chat.completions.create(model="m", messages=messages, max_tokens=1, extra_headers=headers)
            found = reply.cache_explanation
            assert "PIN" not in reply.model_dump_json()
            cached = reply.usage.prompt_tokens_details.cached_tokens
            return found["reason"], found["matched_tokens"], found["diverged_in"], cached

        def await_counted(requests):
            """The ingress routes by the statuses that /metrics shows."""
            wait_until(lambda: server.metric("request_success_total") == requests, 20, "the requests to be counted")
            await_idle(server)

        assert turn(ours) == ("unknown", None, None, 0)
        await_counted(1)
        assert turn(ours) == ("hit", 384, None, 384)
        await_counted(2)
        assert turn(theirs) == ("unknown", None, None, 384)  # The cache is shared, but no session is.
        await_counted(3)
        messages[1]["content"] = "Stop that. " * 20
        assert turn(ours) == ("diverged", 192, "messages[1]", 192)
        await_counted(4)

        # The name leads these to the same replica, and each nearly fills its pool. One is a conversation too.
        first, second = random_ids(1000, 5), random_ids(1000, 6)
        for number, prompt in enumerate((first[:800], first, second), start=5):
            complete(theirs, prompt, 1, extra_body={"session_id": "s"})
            await_counted(number)
        assert turn(ours) == ("evicted", 384, None, 0)
        await_counted(8)

        [home] = [name for name in server.engines() if server.metric("request_success_total", engine=name)]
        [rank] = server.ranks()[home]
        lengthy = {"max_tokens": 500, "stream": True, "extra_body": {"ignore_eos": True}}
        with theirs.chat.completions.create(model="m", messages=messages, **lengthy):
            wait_until(lambda: server.metric("num_requests_running", engine=home), 20, "a full replica", every_s=0.02)
            os.kill(rank, signal.SIGSTOP)  # So that it stays full.
            assert turn(ours) == ("other_replica", 384, None, 0)
            os.kill(rank, signal.SIGCONT)
        assert "PIN" not in server.log() and "reason='evicted'" in server.log()


@pytest.mark.parametrize("least", [0, 1])
def test_load_scales_to_three_and_back(shallow, least):
    scaling = {"min_replicas": least, "max_replicas": 3, "upscale_delay_s": 2, "downscale_delay_s": 5}
    with serve_run(model=str(shallow), max_num_seqs=2, autoscaling=scaling, **TINY) as server:
        await_engines(server, least)
        assert server.get("/health")[0] == server.get("/v1/models")[0] == 200
        client, stop = connect(server), threading.Event()

        def load(number):
            while not stop.is_set():
                assert complete(client, random_ids(20, number), 20).usage.completion_tokens == 20

        with ThreadPoolExecutor(8) as pool:
            loads = [pool.submit(load, number) for number in range(8)]
            try:
                await_engines(server, 3)
                names = server.engines()
                served = [lambda name=name: server.metric("generation_tokens_total", engine=name) for name in names]
                wait_until(lambda: all(count() for count in served), 60, "work on each replica")
            finally:
                stop.set()
            for each in loads:
                each.result()
        await_engines(server, least)
        server.assert_nothing_leaked()


def test_a_new_ingress_becomes_healthy_before_an_empty_fleet(shallow):
    scaling = {"min_replicas": 0, "max_replicas": 1, "upscale_delay_s": 2, "downscale_delay_s": 5}
    with serve_run(model=str(shallow), autoscaling=scaling, **TINY) as server:
        await_engines(server, 0)
        os.kill(server.ingress_pid(), signal.SIGKILL)
        wait_until(lambda: len(server.ranks()) == 2 and server.get("/health")[0] == 200, 240, "a healthy ingress")
        await_engines(server, 0)
        assert server.get("/health")[0] == 200


def test_new_bounds_and_keys_restart_nothing_and_an_update_cuts_no_stream(shallow, tmp_path):
    (keys := tmp_path / "keys").write_text("none\nold")
    args = {"model": str(shallow), **TINY, "api_key_file": str(keys), "step_timeout_s": 600}
    example = yaml.safe_load((ROOT / "examples/glm-5.2-fleet.yaml").read_text())["applications"][0]["deployments"][1]

    def bounds(count):
        return [example | {"autoscaling_config": example["autoscaling_config"] | replicas(count)["autoscaling"]}]

    with cluster() as server:
        server.add_node()
        server.deploy(args, bounds(1))
        server.await_health()
        client, first = connect(server), server.engines()
        assert [server.get("/v1/models", key)[0] for key in ("old", "new")] == [200, 401]
        keys.write_text("none\nnew")
        assert [server.get("/v1/models", key)[0] for key in ("old", "new")] == [401, 200]
        server.deploy(args, bounds(2), blocking=False)
        await_engines(server, 2)
        old = server.engines()
        assert first < old and len(set(re.findall(r"Ingress pid=(\d+)", server.log()))) == 1
        pids = [server.ranks()[name][0] for name in old]

        def update():
            for pid in pids:  # Held still, so that the streams last until their replicas and ingress are draining.
                os.kill(pid, signal.SIGSTOP)
            server.deploy(args | {"max_num_seqs": 7}, bounds(1), blocking=False)
            wait_until(lambda: server.engines() and not old & server.engines(), 300, "only the new version", every_s=1)
            assert complete(client, [1], 3).usage.completion_tokens == 3
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

        assert_streams_survive(client, update)
        assert "lost its replica" not in server.log()
        server.assert_nothing_leaked()


def test_a_replica_spans_two_nodes_and_streams_outlive_one_of_them_and_the_replica(tiny):
    placed = {"placement_group_bundles": [{"CPU": 0.1, "seat": 1}] * 4, "placement_group_strategy": "PACK"}
    placements = {"seat": 2}
    with cluster() as server:
        server.add_node(resources=placements)
        doomed = server.add_node(resources=placements)
        shape = {"tensor_parallel_size": 4, "decode_context_parallel_size": 2, "num_speculative_tokens": 0}
        server.deploy({"model": str(tiny), **TINY, **shape}, [{"name": "Replica", **placed}, INGRESS_ON_HEAD])
        server.await_health()
        [pids], client = server.ranks().values(), connect(server)
        nodes = [process_status(pid)[3] for pid in pids]
        assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
        assert_logprobs_match_transformers(client, tiny, PROMPTS[:4])
        server.add_node(resources=placements)

        def timed(fault):
            def strike():
                count, start = len(server.ranks()), time.monotonic()
                fault()
                wait_until(lambda: len(server.ranks()) > count, 120, "a replacement")
                print(f"\nreplaced in {time.monotonic() - start:.0f} s")

            return strike

        assert_streams_survive(client, timed(lambda: kill_session(doomed)), tokens=60)
        assert_streams_survive(client, timed(lambda: os.kill(server.replica_pid(*server.engines()), 9)), tokens=60)
        assert server.log().count("lost its replica") >= 4
        server.assert_nothing_leaked()


def test_a_poisonous_request_fails_on_its_third_loss_and_the_others_carry_on(shallow, tmp_path):
    """On one replica, so that the others are lost with it: one in its reasoning, and one inside its grammar."""
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE.replace("</think>", ""))
    args = {"model": str(shallow), "chat_template": str(template), "resume_timeout_s": 240, **TINY}
    with cluster() as server:
        server.add_node()
        server.deploy(args, [patched_replica(tmp_path, POISON)])
        server.await_health()
        client = connect(server)

        def begin(budget):
            extra = {"thinking_token_budget": budget, "structured_outputs": {"regex": "[a-f]{40}-[0-9]{40}"}}
            options = {"seed": 1, "stream": True, "stream_options": {"include_usage": True}, "extra_body": extra}
            return client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}], **options)

        def read(stream):
            *chunks, last = stream
            deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
            texts = ["".join(delta.get(field) or "" for delta in deltas) for field in ("reasoning", "content")]
            return *texts, last.usage.model_dump()

        expected = [read(begin(budget)) for budget in (40, 0)]
        assert expected[0][0] and all(re.fullmatch("[a-f]{40}-[0-9]{40}", content) for _, content, _ in expected)
        streams = [begin(budget) for budget in (40, 0)]
        for _ in range(2):
            with pytest.raises(openai.BadRequestError, match="Engines kept failing on this request"):
                complete(client.with_options(timeout=600, max_retries=2), [13], 10)
        assert list(map(read, streams)) == expected
        assert server.log().count("(loss 1)") == 3 and len(server.ranks()) == 4
        await_idle(server)
        server.assert_nothing_leaked()
