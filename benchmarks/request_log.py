"""What the request log costs in CPU. Run from the repository root: python -m benchmarks.request_log

One `braid serve` runs two applications over paced ranks (see paced.py), which differ only in `log_level`. They take
turns at the same streams. The CPU time is that of the command and of all of Ray's processes, without the ranks.
The difference is given for the processes that a line passes through, and for the others, where it shows the noise.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path

import aiohttp

from benchmarks.api import STREAMS, cpu_ns
from braid.cli.serve import serve_config
from braid.cli.serve.flags import parse_flags
from braid.cli.serve.launcher import run_server
from braid.cli.serve.session import session_members
from braid.config import Config

LEVELS = "info", "warning"
TURNS = {1: 20, 100: 3}  # For each length of answer, the requests that a client sends in a round.
CARRIERS = b"Ingress", b"log_monitor.py", b"/gcs_server\0", b"serve.driver", b"request_log"
RELAY_S = 0.5  # Ray forwards lines after a delay.


def launch(model: str, port: int, folder: Path) -> None:
    serve_file = serve_config.build(Config(model=model, device="cpu"), "127.0.0.1", port)
    [application] = serve_file["applications"]
    serve_file["applications"] = [
        {"name": level, "route_prefix": f"/{level}", "import_path": "benchmarks.paced:build_app"}
        | {"args": application["args"] | {"log_level": level}}
        for level in LEVELS
    ]
    with (folder / "terminal").open("w") as terminal:
        os.dup2(terminal.fileno(), 2)
    run_server(serve_file, parse_flags([model, "--log-file", str(folder / "log"), "--no-ray-dashboard"]))


def serving_processes(launcher: int) -> tuple[list[int], list[int]]:
    """Those that a line passes through, and the others."""
    [driver] = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in (launcher, *session_members(int(driver)))}
    carriers = [pid for pid, command in commands.items() if any(name in command for name in CARRIERS)]
    others = [pid for pid, command in commands.items() if pid not in carriers and b"benchmarks.paced" not in command]
    return carriers, others


async def microseconds_a_request(
    http: aiohttp.ClientSession, groups: tuple[list[int], list[int]], level: str, tokens: int
) -> list[float]:
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": tokens, "seed": 1, "stream": True}

    async def client() -> None:
        for _ in range(TURNS[tokens]):
            async with http.post(f"/{level}/v1/chat/completions", json=body) as reply:
                await reply.read()

    before = cpu_ns(groups[0] + groups[1])
    await asyncio.gather(*(client() for _ in range(STREAMS)))
    await asyncio.sleep(RELAY_S)
    used = [sum(ns - before.get(thread, 0) for thread, ns in cpu_ns(pids).items()) for pids in groups]
    return [ns / (STREAMS * TURNS[tokens]) / 1e3 for ns in used]


async def measure(launcher: multiprocessing.Process, port: int, terminal: Path, rounds: int) -> None:
    while "Serving on" not in terminal.with_name("log").read_text():
        assert launcher.is_alive(), terminal.read_text()
        await asyncio.sleep(1)
    await asyncio.sleep(10)  # Ray's idle workers end, and the proxy learns the routes.
    groups = serving_processes(launcher.pid)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:
        for tokens in TURNS:
            costs = {level: [] for level in LEVELS}
            for number in range(1 + rounds):
                for level in LEVELS[:: (-1) ** number]:
                    costs[level].append(await microseconds_a_request(http, groups, level, tokens))
            on, off = ([*map(statistics.median, zip(*costs[level][1:], strict=True))] for level in LEVELS)
            print(
                f"{tokens} tokens: {sum(on):.0f} us a request. Without the log, the line's carriers use "
                f"{on[0] - off[0]:.0f} us less, and the other processes {on[1] - off[1]:.0f} us less",
                flush=True,
            )
    assert terminal.read_text().count('"request_id"') == (1 + rounds) * STREAMS * sum(TURNS.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer and template")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log").touch()
        launcher = multiprocessing.Process(target=launch, args=(args.model, args.port, Path(folder)))
        launcher.start()
        try:
            asyncio.run(measure(launcher, args.port, Path(folder, "terminal"), args.rounds))
        finally:
            launcher.terminate()
            launcher.join()


if __name__ == "__main__":
    main()
