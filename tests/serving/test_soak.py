"""Half an hour of faults, hang-ups and nuisances. SOAK_MINUTES sets another length; a fault comes every 90 s."""

import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import openai
import pytest

from tests.serving.clients import TINY, await_engines, await_idle, complete, connect, random_ids, replicas, streamed_ids
from tests.serving.server import INGRESS_ON_HEAD, cluster, kill_session, process_status, wait_until
from tests.serving.strays import visit_every_port

FAULT_EVERY_S, TOKENS = 90, 96
FAULTS = ("rank killed", "node killed", "rank stopped", "replica killed", "replica stopped")
CASES = [(random_ids(20 + 30 * n), {"seed": n, "temperature": n % 2}) for n in range(4)]


def footprint(pid):
    """MiB resident, and open files and sockets."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") >> 20, len(os.listdir(f"/proc/{pid}/fd"))


@pytest.mark.long
def test_soak(shallow):
    """The replica on the head is spared, so that its memory can be watched. The other is struck in mid-stream."""
    faults = round(float(os.environ.get("SOAK_MINUTES", 30)) * 60 / FAULT_EVERY_S)
    settings = {"model": str(shallow), "num_speculative_tokens": 3, "step_timeout_s": 20, **TINY, **replicas(2)}
    with cluster() as server, ThreadPoolExecutor(2) as pool:
        head, node = server.add_node(resources={"seat": 1}), server.add_node(resources={"seat": 1})
        seated = {"name": "Replica", "placement_group_bundles": [{"CPU": 0.1, "seat": 1}]}
        server.deploy(settings, [seated, INGRESS_ON_HEAD])
        server.await_health()
        await_engines(server, 2)
        [spared] = [name for name, [pid] in server.ranks().items() if process_status(pid)[3] == str(head.pid)]
        watched = {"ingress": server.ingress_pid(), "replica": server.replica_pid(spared)}
        watched["rank"] = server.ranks()[spared][0]
        client, stop, tally = connect(server), threading.Event(), Counter()
        answers = [complete(client, prompt, TOKENS, **options).choices[0].token_ids for prompt, options in CASES]

        def begin(case, salt="warm"):
            prompt, options = CASES[case]
            return complete(client, prompt, TOKENS, stream=True, extra_body={"cache_salt": salt}, **options)

        def finish(case, stream, length=None):
            with stream:
                assert list(islice(streamed_ids(stream), length)) == answers[case][:length]
            tally["whole" if length is None else "hung up"] += 1

        def load(rng):
            while not stop.wait(rng.expovariate(1 / 6)):
                case = rng.randrange(len(CASES))
                finish(case, begin(case), rng.choice([None, rng.randrange(TOKENS), rng.randrange(8)]))

        def strike(fault, name):
            if fault == "node killed":
                return kill_session(node)
            pid = server.replica_pid(name) if fault.startswith("replica") else server.ranks()[name][0]
            os.kill(pid, signal.SIGSTOP if fault.endswith("stopped") else signal.SIGKILL)

        def stray_clients():
            assert visit_every_port(watched.values()) >= 3

        def heavy_bodies():
            ignored = {"unknown": [[]] * 2_000_000}
            assert complete(client, [1], 1, extra_body=ignored).usage.completion_tokens == 1
            for prompt in ("中文" * 500_000, "two words " * 1_000_000):
                with pytest.raises(openai.BadRequestError, match="maximum context length"):
                    complete(client, prompt, 1)

        def bad_update():
            """Serve's record of the application stays failed, and must still replace replicas."""
            server.deploy(settings | {"max_model_len": 10**9}, [seated, INGRESS_ON_HEAD], blocking=False)
            server.await_refusal("max_model_len")

        nuisances = cycle([heavy_bodies, stray_clients, bad_update])
        loads = [pool.submit(load, random.Random(seed)) for seed in range(2)]
        start, hits, replaced_s, sizes = time.monotonic(), 0, defaultdict(list), defaultdict(list)
        try:
            while hits < faults:
                fault, [name] = FAULTS[hits % len(FAULTS)], server.engines() - {spared}
                next(nuisances)()
                assert server.engines() == {spared, name}
                spare = server.add_node(resources={"seat": 1}) if fault == "node killed" else node
                resumed = server.log().count("lost its replica")
                with ThreadPoolExecutor() as burst:  # With a new salt nothing is cached, so they go to both replicas.
                    streams = list(burst.map(begin, range(len(CASES)), [str(time.monotonic())] * len(CASES)))
                strike(fault, name)
                node, struck = spare, time.monotonic()
                wait_until(lambda name=name: server.engines() - {spared, name}, 400, "a replacement", every_s=1)
                replaced_s[fault].append(round(time.monotonic() - struck))
                for case, stream in enumerate(streams):
                    finish(case, stream)
                hits += server.log().count("lost its replica") > resumed  # A fault that met no stream does not count.
                for role, pid in watched.items():
                    sizes[role].append(footprint(pid))
                print(fault, replaced_s[fault][-1], "s", dict(tally), {k: v[-1] for k, v in sizes.items()}, flush=True)
                assert not any(each.done() and each.result() for each in loads)
                time.sleep(max(0, start + hits * FAULT_EVERY_S - time.monotonic()))
        finally:
            stop.set()
        for each in loads:
            each.result()
        resumed = server.log().count("lost its replica")
        print(f"{time.monotonic() - start:.0f} s, {hits} faults, {dict(tally)}, {resumed} resumed, {dict(replaced_s)}")
        await_idle(server)
        server.assert_nothing_leaked()
        assert max(map(max, replaced_s.values())) <= 120
        for role, history in sizes.items():
            (mib, files), (last_mib, last_files) = history[len(history) // 5], history[-1]
            assert last_mib <= mib + 30 and last_files <= files + 10, (role, history)
