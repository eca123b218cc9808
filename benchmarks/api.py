"""What the HTTP layer costs in CPU. Run from the repository root: python -m benchmarks.api [PART ...]

prompts  The HTTP layer alone, from a request's first byte to the backend: cached turns, and cold prompts.
served   Through `serve run`, over a paced rank (see paced.py): a cached turn's way to the rank, and 64 streams.

The figures go to standard output, and Ray's log to standard error. Figures on the clock need an idle machine.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import statistics
import sys
import sysconfig
import time
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path

import aiohttp

from benchmarks import paced
from braid.api.app import create_app
from braid.config import Config
from braid.protocol import Output

STREAMS, STEPS = 64, 600
FIELDS = {name: {"type": "string", "description": "What the field is for. " * 4} for name in ("path", "old", "new")}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{i}", "description": "Use it. " * 60, "parameters": {"properties": FIELDS}},
    }
    for i in range(30)
]


class TimingBackend:
    """Notes when a request reaches it."""

    def admission(self, sequences):
        return nullcontext(lambda: None)

    async def generate(self, request):
        self.reached = (time.process_time(), len(request.prompt))
        yield Output(request.id, [0], finish="length")

    async def info(self):
        return paced.INFO


def source_text(chars: int, seed: int) -> str:
    """Python's own library, as a stand-in for what coding agents read."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    random.Random(seed).shuffle(files)
    return "".join(file.read_text(errors="replace") for file in files)[:chars]


def history(text: str, turn_chars: int = 3000) -> list[dict]:
    messages = [{"role": "system", "content": "You edit code."}, {"role": "user", "content": "Fix the bug."}]
    for at in range(0, len(text), turn_chars):
        function = {"name": "tool_1", "arguments": json.dumps({"path": f"src/file_{at}.py"})}
        call = {"id": f"call_{at}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "reasoning": "Read on.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text[at : at + turn_chars]})
    return messages


def turns(count: int) -> list[dict]:
    """An agent's requests, of about 100k tokens at the median. Each adds a call and 3 KB of result."""
    text = source_text(400_000, 0)
    shared = {"tools": TOOLS, "session_id": "agent", "max_tokens": 1, "seed": 1}
    return [shared | {"messages": history(text[: 300_000 + 3000 * turn])} for turn in range(count)]


def peak_mb() -> tuple[int, int]:
    """(resident now, most since the last call)."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return int(fields["VmRSS"].split()[0]) >> 10, int(fields["VmHWM"].split()[0]) >> 10


async def prompts(settings: dict) -> None:
    backend = TimingBackend()
    app = create_app(Config(**settings), backend)

    async def reach(path: str, body: dict) -> tuple[float, int]:
        """(CPU ms, prompt tokens) up to the backend."""
        incoming: asyncio.Queue = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message: dict) -> None:
            assert message.get("status", 200) == 200

        start = time.process_time()
        await app({"type": "http", "method": "POST", "path": path, "headers": []}, incoming.get, send)
        return (backend.reached[0] - start) * 1e3, backend.reached[1]

    def report(name: str, runs: list[tuple[float, int]], more: str = "") -> None:
        cpu, tokens = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {tokens:,.0f} tokens, {cpu:.1f} ms of CPU{more}", flush=True)

    ids = random.Random(0).choices(range(19000), k=32768)
    report("token ids", [await reach("/v1/completions", {"prompt": ids}) for _ in range(21)])
    report("next turn of a cached history", [await reach("/v1/chat/completions", turn) for turn in turns(22)][1:])
    for seed, chars in enumerate((450_000, 900_000, 1_800_000, 3_600_000), 1):
        body = {"messages": history(source_text(chars, seed)), "cache_salt": str(seed)}
        before, _ = peak_mb()
        run = await reach("/v1/chat/completions", body)
        report("cold history", [run], f", {peak_mb()[1] - before} MB more at the peak")


def cpu_ns(pids: list[int]) -> dict[Path, int]:
    """For each thread, since one that ends takes its count with it."""
    used = {}
    for pid in pids:
        with suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    used[thread] = int((thread / "schedstat").read_text().split()[0])
    return used


async def cached_turns(http: aiohttp.ClientSession) -> None:
    delays = []
    sizes = []
    for body in [json.dumps(turn | {"return_token_ids": True}).encode() for turn in turns(22)]:
        await asyncio.sleep(0.1)
        start = time.monotonic()
        async with http.post("/v1/chat/completions", data=body) as reply:
            answer = await reply.json()
            now = time.monotonic()
        delays.append((now - paced.age_s(answer["choices"][0]["token_ids"][0], now) - start) * 1e3)
        sizes.append(answer["usage"]["prompt_tokens"])
    tokens = statistics.median(sizes[1:])
    delay = statistics.median(delays[1:])
    print(f"next turn of a cached history: {tokens:,} tokens, {delay:.1f} ms from client to rank", flush=True)


async def streams(http: aiohttp.ClientSession, pids: list[int], run: int, steps: int) -> None:
    body = {"messages": [{"role": "user", "content": "Go"}], "tools": TOOLS[:1], "stop": ["Question:"], "seed": run}
    body |= {"max_tokens": steps * run, "stream": True, "return_token_ids": True}
    arrivals = []

    async def read(number: int) -> None:
        await asyncio.sleep(number * paced.STEP_S)
        async with http.post("/v1/chat/completions", json=body) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                arrivals.append((time.monotonic(), line))

    before = cpu_ns(pids)
    await asyncio.gather(*map(read, range(STREAMS)))
    cost = sum(ns - before.get(thread, 0) for thread, ns in cpu_ns(pids).items()) / (STREAMS * steps * run) / 1e3
    choices = ((at, json.loads(line[6:])["choices"][0]) for at, line in arrivals if line.startswith(b"data: {"))
    chunks = [(at, choice["token_ids"]) for at, choice in choices if choice.get("token_ids")]
    assert sum(len(ids) for _, ids in chunks) == STREAMS * steps * run
    held = sorted(paced.age_s(token, at) * 1e3 for at, ids in chunks for token in ids)
    holds = f"median {held[len(held) // 2]:.0f} ms, 99.9% {held[len(held) * 999 // 1000]:.0f}, longest {held[-1]:.0f}"
    print(f"{STREAMS} streams, {run} a step: {cost:.0f} us of CPU a token; from rank to client: {holds}", flush=True)


async def served(settings: dict) -> None:
    """The CPU time is that of all of Ray's and Serve's processes, with what they use when idle."""
    from tests.serving.server import cluster, process_status

    with redirect_stdout(sys.stderr), cluster() as server, redirect_stdout(sys.__stdout__):  # It prints its log last.
        server.add_node()
        server.deploy(settings | {"device": "cpu"}, import_path="benchmarks.paced:build_app")
        server.await_health()
        sessions = {str(process.pid) for process in (*server.nodes, server.process)}
        ranks = {pid for pids in server.ranks().values() for pid in pids}
        everyone = [int(pid) for pid in os.listdir("/proc") if pid.isdigit()]
        pids = [pid for pid in everyone if set(process_status(pid)[3:4]) & sessions and pid not in ranks]
        gc.disable()  # This client's pauses would count as the server's.
        async with aiohttp.ClientSession(server.url) as http:
            await cached_turns(http)
            for run in (1, 3):
                await streams(http, pids, run, STEPS)


def main() -> None:
    parts = {part.__name__: part for part in (prompts, served)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer and template")
    parser.add_argument("--chat-template", type=os.path.abspath, help="a file to use instead of the model's")
    args = parser.parse_args()
    for name in args.parts:
        asyncio.run(parts[name]({"model": args.model, "chat_template": args.chat_template}))


if __name__ == "__main__":
    main()
