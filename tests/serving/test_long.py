"""Scenarios that take minutes each: `make test-long`. With -s they print what they measure."""

import os
import random
import signal
import site
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import openai
import pytest

from tests.serving.clients import (
    TINY,
    assert_logprobs_match_transformers,
    assert_streams_survive,
    await_idle,
    complete,
    connect,
    random_ids,
    streamed_ids,
)
from tests.serving.server import ROOT, cluster, kill_session, process_status, serve_run, wait_until

pytestmark = pytest.mark.long

PROMPTS = [random_ids(length) for length in (1, 2, 3, 65, 300, 700)]
DEFAULT_ROUTER = "ray.serve._private.request_router:PowerOfTwoChoicesRequestRouter"


def replicas(count):
    return {"autoscaling": {"min_replicas": count, "max_replicas": count}}


def await_engines(server, count, timeout_s=240):
    wait_until(lambda: len(server.engines()) == count, timeout_s, f"{count} replicas")


def busiest(server):
    """The name of the replica that runs most requests, once one does."""

    def find():
        running = [(s.value, s.labels["engine"]) for s in server.samples() if s.name == "vllm:num_requests_running"]
        count, name = max(running, default=(0, ""))
        return count and name

    return wait_until(find, 120, "a running request")


@pytest.mark.parametrize(("tp", "dcp", "drafts"), [(1, 1, 5), (4, 2, 3), (4, 4, 1)])
def test_other_shapes_match_transformers(tiny, tp, dcp, drafts):
    shape = {"tensor_parallel_size": tp, "decode_context_parallel_size": dcp, "num_speculative_tokens": drafts}
    with serve_run(model=str(tiny), max_num_batched_tokens=256, **TINY, **shape) as server:
        assert_logprobs_match_transformers(connect(server), tiny, PROMPTS)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves(tiny, tmp_path, source):
    """The new environment borrows this one's dependencies. The git URL installs the last commit."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python, target = tmp_path / "venv/bin/python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        [target] = tmp_path.glob("*.whl")
    subprocess.run([python, "-m", "pip", "install", "--no-deps", "--ignore-installed", target], check=True)
    sources = {file.relative_to(ROOT) for file in ROOT.glob("ops/**/*") if file.suffix in (".py", ".cu")}
    assert source == "git" or all((packages / "braid" / file).is_file() for file in sources)
    with cluster(installed=python) as server:
        server.add_node()
        server.deploy({"model": str(tiny), **TINY})
        server.await_health()
        assert_logprobs_match_transformers(connect(server), tiny, PROMPTS[:4])


def test_a_bad_checkpoint_and_a_group_that_cannot_fit_say_so(tiny, tmp_path):
    with cluster() as server:
        server.add_node()
        server.deploy({"model": str(tiny), **TINY, "tensor_parallel_size": 3})
        wait_until(lambda: "cannot start: " in server.log(), 240, "the error")
        assert "tensor_parallel_size" in server.log().partition("cannot start: ")[2].splitlines()[0]
    with cluster() as server:
        server.add_node("--num-gpus=0")
        server.deploy({"model": str(tiny), **TINY, "device": "cuda", "resume_timeout_s": 1})
        wait_until(lambda: "a replica needs 1 GPU; the cluster has 0" in server.log(), 240, "the complaint")
        assert server.get("/health")[0] == 503
        with pytest.raises(openai.InternalServerError, match="No replica is ready"):
            complete(connect(server), [1], 1)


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
def test_agents_stay_on_their_cache(tiny, router):
    """32 agents of 10 turns on 3 replicas, through 2 ingresses. Serve's default router is the control."""
    overrides = [{"name": "Ingress", "num_replicas": 2}]
    if router == "default":
        overrides.append({"name": "Replica", "request_router_config": {"request_router_class": DEFAULT_ROUTER}})
    with cluster() as server:
        server.add_node()
        settings = {"num_speculative_tokens": 0, "kv_cache_tokens": 65536, "max_num_seqs": 32}
        server.deploy({"model": str(tiny), **TINY, **replicas(3), **settings}, overrides)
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
        most = max(server.metric("request_success_total", engine=name) for name in server.engines()) / (321 / 3)
    print(f"\n{router} router: {cached / possible:.1%} of an unbounded cache; busiest replica {most:.2f} x its share")
    assert (cached >= 0.95 * possible and most <= 1.5) == (router == "braid")


def test_load_scales_from_zero_to_three_and_back(tiny):
    scaling = {"min_replicas": 0, "max_replicas": 3, "upscale_delay_s": 2, "downscale_delay_s": 5}
    with serve_run(model=str(tiny), max_num_seqs=2, autoscaling=scaling, **TINY) as server:
        await_engines(server, 0)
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
        await_engines(server, 0)
        pids = [pid for ranks in server.ranks().values() for pid in ranks]
        wait_until(lambda: not any(map(process_status, pids)), 30, "the ranks to end")


def test_an_update_cuts_no_stream_and_new_bounds_restart_nothing(tiny):
    args = {"model": str(tiny), **TINY}
    with serve_run(**args) as server:
        client, first = connect(server), server.engines()
        bounds = {"name": "Replica", "autoscaling_config": {"min_replicas": 2, "max_replicas": 2}}
        server.deploy(args, [bounds], blocking=False)
        await_engines(server, 2)
        old = server.engines()
        assert first < old
        pids = [server.ranks()[name][0] for name in old]

        def update():
            for pid in pids:  # Held still, so that the streams surely last until the update has begun.
                os.kill(pid, signal.SIGSTOP)
            server.deploy(args | {"max_num_seqs": 7}, blocking=False)
            wait_until(lambda: len(server.ranks()) > 2, 55, "a replica of the new version")
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

        assert_streams_survive(client, update)
        assert "lost its replica" not in server.log()
        wait_until(lambda: server.engines() and not old & server.engines(), 120, "the old replicas to leave")


def test_a_replica_spans_two_nodes_and_streams_outlive_one_of_them_and_the_replica(tiny):
    placed = {"placement_group_bundles": [{"CPU": 0.1, "seat": 1}] * 4, "placement_group_strategy": "PACK"}
    seats = {"seat": 2}
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}  # A lost ingress loses its streams.
    ingress = {"name": "Ingress", "ray_actor_options": on_head}
    with cluster() as server:
        server.add_node(resources=seats)
        doomed = server.add_node(resources=seats)
        shape = {"tensor_parallel_size": 4, "decode_context_parallel_size": 2, "num_speculative_tokens": 0}
        server.deploy({"model": str(tiny), **TINY, **shape}, [{"name": "Replica", **placed}, ingress])
        server.await_health()
        [pids], client = server.ranks().values(), connect(server)
        nodes = [process_status(pid)[3] for pid in pids]
        assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
        assert_logprobs_match_transformers(client, tiny, PROMPTS[:4])
        server.add_node(resources=seats)

        def timed(fault):
            def strike():
                count, start = len(server.ranks()), time.monotonic()
                fault()
                wait_until(lambda: len(server.ranks()) > count, 120, "a replacement")
                print(f"\nreplaced in {time.monotonic() - start:.0f} s")

            return strike

        assert_streams_survive(client, timed(lambda: kill_session(doomed)), tokens=60)
        assert_streams_survive(client, timed(lambda: os.kill(server.replica_pid(busiest(server)), 9)), tokens=60)
        assert server.log().count("lost its replica") >= 4


def test_a_request_that_keeps_losing_replicas_fails_on_the_third(tiny):
    with serve_run(model=str(tiny), **TINY, **replicas(3)) as server, ThreadPoolExecutor() as pool:
        await_engines(server, 3)
        call = pool.submit(complete, connect(server), random_ids(2000), 10)
        for loss in range(3):
            name = busiest(server)
            os.kill(server.ranks()[name][0], signal.SIGKILL)
            wait_until(lambda loss=loss: f"(loss {loss + 1})" in server.log(), 30, "the loss")
        with pytest.raises(openai.InternalServerError, match="rank 0 died"):
            call.result()


def test_soak(draftable):
    """20 faults, under streams that each have a known answer or hang up early."""
    settings = {"num_speculative_tokens": 3, "step_timeout_s": 10, "resume_timeout_s": 240}
    with serve_run(model=str(draftable), **TINY, **replicas(2), **settings) as server:
        client, stop, tally = connect(server), threading.Event(), Counter()
        cases = [(random_ids(20 + 30 * n), {"seed": n, "temperature": n % 2}) for n in range(6)]
        answers = [complete(client, prompt, 60, **options).choices[0].token_ids for prompt, options in cases]

        def load(number):
            rng, (prompt, options) = random.Random(number), cases[number]
            while not stop.is_set():
                length = rng.choice([None, None, rng.randrange(60)])
                with complete(client, prompt, 60, stream=True, **options) as stream:
                    assert list(islice(streamed_ids(stream), length)) == answers[number][:length]
                tally["whole" if length is None else "hung up"] += 1

        def ingress_mib():
            pages = Path(f"/proc/{server.ingress_pid()}/statm").read_text().split()[1]
            return int(pages) * os.sysconf("SC_PAGE_SIZE") >> 20

        memory, start = [], time.monotonic()
        with ThreadPoolExecutor(len(cases)) as pool:
            loads = [pool.submit(load, number) for number in range(len(cases))]
            try:
                for fault in range(20):
                    await_engines(server, 2)
                    name = busiest(server)
                    victim = server.replica_pid(name) if fault % 3 == 2 else server.ranks()[name][0]
                    os.kill(victim, signal.SIGSTOP if fault % 3 == 1 else signal.SIGKILL)
                    wait_until(lambda name=name: name not in server.engines(), 60, "the replica to leave")
                    memory.append(ingress_mib())
                    assert not any(each.done() and each.result() for each in loads)
            finally:
                stop.set()
            for each in loads:
                each.result()
        await_engines(server, 2)
        await_idle(server)
        alive = {name for name, pids in server.ranks().items() if any(map(process_status, pids))}
        assert alive == server.engines() and memory[-1] < memory[4] + 30
        resumed = server.log().count("lost its replica")
    print(f"\n{time.monotonic() - start:.0f} s, {dict(tally)}, {resumed} resumed, ingress MiB {memory}")
