"""What heavy bodies cost an ingress, beside a stream. Run from the repository root: python -m benchmarks.heavy

It runs through `serve run` over a paced rank (see paced.py), with a cap on the ingress's memory. The figures go to
standard output, and Ray's log to standard error. The gaps and waits need an idle machine.
"""

import argparse
import http.client
import json
import os
import random
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from itertools import pairwise
from pathlib import Path

from tests.serving.server import cluster, process_status

MIB = 1 << 20
MEMORY_CAP = 7 << 30
CHAT = "/v1/chat/completions"


def chat(text: str, **fields) -> bytes:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "seed": 1} | fields
    return json.dumps(body, ensure_ascii=False).encode()


def with_empty_lists(field: str, mib: int) -> bytes:
    return chat("Hi")[:-1] + b', "%b": {"x": [%b[]]}}' % (field.encode(), b"[]," * (mib * MIB // 3))


def prose(words: list[str], separator: str, mib: int, seed: int) -> bytes:
    """No two stretches of it are alike, so the tokenizer's cache does not help."""
    count = mib * MIB * len(words) // len(separator.join(words).encode())
    return chat(separator.join(random.Random(seed).choices(words, k=count)))


def cases():
    rng = random.Random(0)
    clauses = ["".join(chr(rng.randrange(0x4E00, 0x5A00)) for _ in range(12)) for _ in range(5000)]
    vocabulary = [word for word in Path(os.__file__).read_text().split() if word.isalpha()]
    phrases = [" ".join(rng.choices(vocabulary, k=8)) for _ in range(5000)]
    yield "30 MiB of empty lists in an unknown field", [with_empty_lists("unknown", 30)]
    yield "four of those", [with_empty_lists("unknown", 30)] * 4
    yield "the same in a field that is read", [with_empty_lists("chat_template_kwargs", 30)]
    yield "two prompts of 11 MiB of CJK, unbroken", [prose(clauses, "", 11, seed) for seed in (1, 2)]
    yield "two prompts of 11 MiB of CJK, in clauses", [prose(clauses, "，", 11, seed) for seed in (3, 4)]
    yield "a prompt of 30 MiB of English", [prose(phrases, " ", 30, 5)]
    yield "the same with an emoji", [prose(phrases, " ", 30, 14).replace(b'content": "', 'content": "😀'.encode(), 1)]
    yield "30 MiB of special tokens", [chat("<|im_start|>" * (30 * MIB // 12))]
    yield "30 MiB of backslashes, cut short", [chat("\\" * 15 * MIB)[:-100]]
    yield "hung up", [prose(phrases, " ", 8, seed) for seed in range(6, 14)]


def send(port: int, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", CHAT, body)
    return connection


def status_of(port: int, body: bytes) -> int:
    with closing(send(port, body)) as connection:
        return connection.getresponse().status


def cpu_s(pid: int) -> float:
    user, system = process_status(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def memory_mib(pid: int, field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) >> 10


@contextmanager
def stream(port: int):
    """Gives the times at which its chunks arrive."""
    arrivals, done = [], threading.Event()
    with closing(send(port, chat("Go", stream=True, max_tokens=100_000, return_token_ids=True))) as connection:
        reply = connection.getresponse()

        def read() -> None:
            while reply.readline():
                arrivals.append(time.monotonic())
                if done.is_set():
                    return

        reader = threading.Thread(target=read)
        reader.start()
        time.sleep(0.2)
        yield arrivals
        done.set()
        reader.join()


def measure(port: int, ingress: int, name: str, bodies: list[bytes]) -> str:
    with stream(port) as arrivals, ThreadPoolExecutor(len(bodies)) as pool:
        Path(f"/proc/{ingress}/clear_refs").write_text("5")  # It resets the peak.
        resident, cpu = memory_mib(ingress, "VmRSS"), cpu_s(ingress)
        if name == "hung up":
            connections = list(pool.map(lambda body: send(port, body), bodies))
            time.sleep(1)
            for connection in connections:
                connection.close()
            start = time.monotonic()
            assert status_of(port, chat("Hi")) == 200
            name, outcome = "eight of 8 MiB that hang up", f"a tiny request waits {time.monotonic() - start:.2f} s"
        else:
            outcome = f"status {set(pool.map(lambda body: status_of(port, body), bodies))}"
        cpu, peak = cpu_s(ingress) - cpu, memory_mib(ingress, "VmHWM") - resident
    gap_ms = 1e3 * max(later - earlier for earlier, later in pairwise(arrivals))
    times = peak * MIB / sum(map(len, bodies))
    return f"{name}: {outcome}, {cpu:.2f} s of CPU, {peak} MiB more ({times:.1f} x), longest gap {gap_ms:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer and template")
    parser.add_argument("--max-model-len", type=int, default=1 << 20)
    args = parser.parse_args()
    with redirect_stdout(sys.stderr), cluster() as server:  # It prints its log last.
        server.add_node()
        settings = {"model": args.model, "device": "cpu", "max_model_len": args.max_model_len}
        server.deploy(settings, import_path="benchmarks.paced:build_app")
        server.await_health()
        ingress = server.ingress_pid()
        resource.prlimit(ingress, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        for name, bodies in cases():
            print(measure(server.port, ingress, name, bodies), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    main()
