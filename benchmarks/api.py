"""What the HTTP layer costs in CPU. Run from the repository root: python -m benchmarks.api [PART ...]

prompts  From a request's first byte to the backend, for a cached agent history, token ids, and cold prompts.
stream   64 chat streams through uvicorn, from a paced stand-in for the engines: CPU per token, and the longest hold.
served   The same streams through `serve run` and a tiny model: CPU per token of every process but the model's.

Figures are CPU time unless they say otherwise. Wall-clock ones need an idle machine.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import resource
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

import aiohttp
import uvicorn

from braid.api.app import create_app
from braid.config import Config
from braid.protocol import EngineInfo, Output

STREAMS, STEP_S, CLOCK_MS = 64, 0.02, 20000
FIELDS = {name: {"type": "string", "description": "What the field is for. " * 4} for name in ("path", "old", "new")}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{i}", "description": "Use it. " * 60, "parameters": {"properties": FIELDS}},
    }
    for i in range(30)
]


class Paced:
    """Gives every stream `run` tokens a step. A token's id is the millisecond in which its step was due."""

    def __init__(self, run: int = 1) -> None:
        self.run, self.reached = run, (0.0, 0.0, 0)

    async def generate(self, request):
        self.reached = (time.process_time(), time.perf_counter(), len(request.prompt))
        for count in range(self.run, request.max_tokens + self.run, self.run):
            due = (time.monotonic() // STEP_S + 1) * STEP_S
            await asyncio.sleep(due - time.monotonic() + 0.001)
            tokens = [1000 + int(due * 1000) % CLOCK_MS] * self.run
            yield Output(request.id, tokens, finish="length" if count >= request.max_tokens else None)

    async def info(self):
        return EngineInfo(1 << 20, 1 << 22, STREAMS, 8192, 64, 1, 0)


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


async def prompts(config: Config) -> None:
    backend = Paced()
    app = create_app(config, backend)

    async def reach(path: str, body: dict) -> tuple[float, float, int]:
        """(CPU ms, wall ms, prompt tokens) up to the backend."""
        incoming: asyncio.Queue = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body | {"max_tokens": 1}).encode()})

        async def send(message: dict) -> None:
            assert message.get("status", 200) == 200

        cpu, wall = time.process_time(), time.perf_counter()
        await app({"type": "http", "method": "POST", "path": path, "headers": []}, incoming.get, send)
        return (backend.reached[0] - cpu) * 1e3, (backend.reached[1] - wall) * 1e3, backend.reached[2]

    def report(name: str, runs: list[tuple[float, float, int]]) -> None:
        cpu, wall, tokens = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {tokens:,.0f} tokens, {cpu:.1f} ms of CPU, {wall:.1f} ms on the clock", flush=True)

    ids = random.Random(0).choices(range(19000), k=32768)
    report("token ids", [await reach("/v1/completions", {"prompt": ids}) for _ in range(21)])
    text = source_text(400_000, 0)
    turns = [{"messages": history(text[: 297_000 + 3000 * turn]), "tools": TOOLS} for turn in range(22)]
    report("next turn of a cached history", [await reach("/v1/chat/completions", turn) for turn in turns][1:])
    questions = [{"messages": [{"role": "user", "content": f"{text} Question {i}?"}]} for i in range(22)]
    report("next question on one cached message", [await reach("/v1/chat/completions", q) for q in questions][1:])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for seed, chars in enumerate((450_000, 900_000, 1_800_000, 3_600_000), 1):
        body = {"messages": history(source_text(chars, seed)), "cache_salt": str(seed)}
        report("cold history", [await reach("/v1/chat/completions", body)])
        print(f"  peak memory grew by {(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10} MB in all")


def cpu_s(pids: list[int]) -> float:
    """Over all their threads, to the nanosecond."""
    return (
        sum(int(file.read_text().split()[0]) for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        / 1e9
    )


async def read_streams(url: str, tokens: int, **fields: object) -> list[tuple[float, list[int]]]:
    """Every chunk's arrival time and token ids."""
    chunks = []
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": tokens, "stream": True, "ignore_eos": True}

    async def read(http: aiohttp.ClientSession) -> None:
        async with http.post(f"{url}/v1/chat/completions", json=body | fields | {"return_token_ids": True}) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data: {") and (ids := json.loads(line[6:])["choices"][0].get("token_ids")):
                    chunks.append((time.monotonic(), ids))

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=900)) as http:
        await asyncio.gather(*(read(http) for _ in range(STREAMS)))
    assert sum(len(ids) for _, ids in chunks) == STREAMS * tokens
    return chunks


def serve_paced(config: Config, run: int, port: int) -> None:
    uvicorn.run(create_app(config, Paced(run)), host="127.0.0.1", port=port, log_level="warning")


async def stream(config: Config) -> None:
    from tests.serving.server import free_ports

    for run in (1, 3):
        [port] = free_ports(1)
        url, fields = f"http://127.0.0.1:{port}", {"tools": TOOLS[:1], "stop": ["Question:"]}
        server = multiprocessing.get_context("spawn").Process(target=serve_paced, args=(config, run, port), daemon=True)
        server.start()
        while True:
            try:
                await read_streams(url, 3, **fields)
                break
            except aiohttp.ClientConnectorError:
                assert server.is_alive()
                await asyncio.sleep(0.5)
        before = cpu_s([server.pid])
        chunks = await read_streams(url, 300 * run, **fields)
        cost = (cpu_s([server.pid]) - before) / (STREAMS * 300 * run) * 1e6
        held = sorted((at * 1000 - (ids[0] - 1000)) % CLOCK_MS for at, ids in chunks)
        holds = f"median {held[len(held) // 2]:.0f} ms, longest {held[-1]:.0f} ms on the clock"
        print(f"{STREAMS} streams, {run} a step: {cost:.0f} us a token; from step to client: {holds}", flush=True)
        server.terminate()


async def served(_: Config) -> None:
    from tests.make_checkpoint import write_checkpoint
    from tests.serving.server import process_status, serve_run

    settings = {"device": "cpu", "max_model_len": 1024, "max_num_seqs": STREAMS}
    for drafts, tokens in ((3, 300), (0, 150)):
        with tempfile.TemporaryDirectory() as folder:
            model = str(write_checkpoint("tiny", Path(folder), layers=3, draftable=True))
            with serve_run(model=model, num_speculative_tokens=drafts, **settings) as server:
                sessions = {str(process.pid) for process in (*server.nodes, server.process)}
                ranks = {pid for pids in server.ranks().values() for pid in pids}
                everyone = [int(pid) for pid in os.listdir("/proc") if pid.isdigit()]
                pids = [pid for pid in everyone if set(process_status(pid)[3:4]) & sessions and pid not in ranks]
                await read_streams(server.url, 8)
                marks = [(cpu_s(pids), time.monotonic())]
                chunks = await read_streams(server.url, tokens)
                marks.append((cpu_s(pids), time.monotonic()))
                await asyncio.sleep(10)
                marks.append((cpu_s(pids), time.monotonic()))
        (busy, busy_s), (idle, idle_s) = ((b[0] - a[0], b[1] - a[1]) for a, b in (marks[:2], marks[1:]))
        cost, run = (busy - idle * busy_s / idle_s) / (STREAMS * tokens) * 1e6, STREAMS * tokens / len(chunks)
        print(f"serve run, {STREAMS} streams, {run:.1f} tokens a chunk: {cost:.0f} us a token over idle", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (prompts, stream, served)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer and template")
    parser.add_argument("--chat-template", help="a file to use instead of the model's")
    args = parser.parse_args()
    for name in args.parts:
        asyncio.run(parts[name](Config(model=args.model, chat_template=args.chat_template)))


if __name__ == "__main__":
    main()
