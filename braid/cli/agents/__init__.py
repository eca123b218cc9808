"""`braid bench agents`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from braid import recording
from braid.cli.agents.workload import Turn, generated, replayed, waiting_s
from braid.cli.measuring import ApiKey, Body, Model, Report, Url, finite, heading, progress, shown
from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.config import count_tokens

AGENTS, TURNS, CONTEXT, NEW, OUTPUT, PAUSE = 16, 8, 32768, 1024, 256, 0.5  # The workload's defaults.
FIGURES = {  # Each one's label, and which way is faster: up, down, or 0 for one that only explains the others.
    "ttft_p50_ms": ("First token, median, ms", -1),
    "ttft_p95_ms": ("First token, p95, ms", -1),
    "tpot_p50_ms": ("Time per token, median, ms", -1),
    "tpot_p95_ms": ("Time per token, p95, ms", -1),
    "output_tok_s": ("Steady output, tokens/s", 1),
    "cold_prefill_tok_s": ("Cold prefill, tokens/s", 1),
    "cache_hit_percent": ("Cache hit rate, %", 0),
    "accepted_length": ("Accepted length", 0),
    "preemptions": ("Preemptions", 0),
}


def _count(text: str) -> int:
    if not (digits := str(count_tokens(text))).isdecimal() or int(digits) > 1 << 24:
        raise typer.BadParameter(f"{text!r} is not a number of tokens up to 16m, such as 4096 or 4k")
    return int(digits)


def _tokens(text: str) -> Any:
    return typer.Option(parser=_count, metavar="TOKENS", help=text)


Agents = Annotated[int, typer.Option(min=1, max=4096, help="Sessions that run side by side.")]
Turns = Annotated[int, typer.Option(min=1, max=1024, help="Of each session.")]
Context = Annotated[int, _tokens("What each session has before its first turn.")]
Shared = Annotated[int | None, _tokens("The start of it that all have in common. By default, a quarter.")]
New = Annotated[int, _tokens("The mean size of a tool's result.")]
Output = Annotated[int, _tokens("The mean size of an answer.")]
Pause = Annotated[float, typer.Option(callback=finite, help="The mean seconds that a tool takes.")]
Seed = Annotated[int, typer.Option(help="Of the lengths, the pauses and the words.")]
Replay = Annotated[Path | None, typer.Option(help="A recording, or a folder of them, in place of generated sessions.")]


def workload(given: typer.Context) -> list[Turn]:
    """The turns that a command's options describe."""
    options, shape = dict(given.params), ("agents", "turns", "context", "shared", "new", "output", "pause")
    if fixed := sorted(options["body"].keys() & {"messages", "max_tokens", "stream", "stream_options"}):
        raise typer.BadParameter(f"--body cannot set {', '.join(fixed)}: the workload does")
    if options["replay"] is None:
        if options["shared"] is None:
            options["shared"] = options["context"] // 4
        if options["shared"] > options["context"]:
            raise typer.BadParameter("--shared is part of --context, and cannot exceed it")
        return generated(*(options[name] for name in (*shape, "seed")))
    for name in shape:
        if (source := given.get_parameter_source(name)) and source.name != "DEFAULT":
            raise typer.BadParameter(f"--{name} shapes generated sessions, and cannot change a recording")
    turns = replayed(recording.read(Path(options["replay"])))
    typer.echo(f"Replaying {len(turns):,} requests. Their pauses take {waiting_s(turns):,.0f} s a run.", err=True)
    return turns


def command(
    given: typer.Context,
    url: Url,
    agents: Agents = AGENTS,
    turns: Turns = TURNS,
    context: Context = CONTEXT,
    shared: Shared = None,
    new: New = NEW,
    output: Output = OUTPUT,
    pause: Pause = PAUSE,
    seed: Seed = 0,
    replay: Replay = None,
    model: Model = None,
    api_key: ApiKey = None,
    body: Body = "{}",
    as_json: AsJson = False,
) -> None:
    """Time a server under agents: long shared prompts that grow, with pauses for tools."""
    from braid.cli.agents.run import Bench
    from braid.cli.client import connect

    async def measure(planned: list[Turn]) -> Report:
        async with connect([url], model, api_key) as [server]:
            bench = Bench(server, planned, body, seed)
            await bench.prepare()
            with progress("Turns", len(planned)) as advance:
                return {"server": server.about} | await bench.run(advance)

    with refusing():
        report = asyncio.run(measure(workload(given)))
    if as_json:
        print_json(report)
    else:
        typer.echo(heading(report["server"]))
        rows = [(label, shown(report["figures"][name])) for name, (label, _) in FIGURES.items()]
        for kind in ("prompt", "output"):
            got, planned = report[f"{kind}_tokens"], report[f"planned_{kind}_tokens"]
            rows.append((f"{kind.title()} tokens", f"{got:,} of {planned:,} planned"))
        print_table(f"{report['turns']} turns in {report['seconds']:.1f} s", ("Figure", "Value"), rows)
    if report["failed"]:
        typer.echo(f"Error: {report['failed']} requests failed. The first: {report['first_error']}", err=True)
        raise typer.Exit(1)
