"""`braid bench agents`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from braid import recording
from braid.cli.agents import sessions
from braid.cli.agents.workload import Turn, generated, replayed, waiting_s
from braid.cli.measuring import ApiKey, Body, Model, Report, Url, finite, heading, progress, shown
from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.config import ConfigError, count_tokens

# The workload's defaults.
AGENTS = 16
TURNS = 8
CONTEXT = 32768
NEW = 1024
OUTPUT = 256
PAUSE = 0.5

SLACK_TOKENS = 16


class Figure(NamedTuple):
    label: str
    faster: int  # 1 if a higher value is faster, -1 if a lower one is, and 0 if it only explains the others.


FIGURES = {
    "ttft_p50_ms": Figure("First token, median, ms", faster=-1),
    "ttft_p95_ms": Figure("First token, p95, ms", faster=-1),
    "tpot_p50_ms": Figure("Time per token, median, ms", faster=-1),
    "tpot_p95_ms": Figure("Time per token, p95, ms", faster=-1),
    "output_tok_s": Figure("Steady output, tokens/s", faster=1),
    "cold_prefill_tok_s": Figure("Cold prefill, tokens/s", faster=1),
    "cache_hit_percent": Figure("Cache hit rate, %", faster=0),
    "accepted_length": Figure("Accepted length", faster=0),
    "preemptions": Figure("Preemptions", faster=0),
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
ReplayAny = Annotated[Path | None, typer.Option(help="A recording, a folder of them, or a file of sessions.")]
Seconds = Annotated[float, typer.Option(callback=finite, help="How long a file of sessions is replayed.")]
WarmUp = Annotated[float, typer.Option(callback=finite, help="Its turns that end in these seconds are not counted.")]
Skip = Annotated[int, typer.Option(min=0, help="Begin after so many of its sessions.")]
GENERATED = "turns", "context", "shared", "new", "output", "pause"  # The options that only generated sessions take,
TIMED = "seconds", "warm_up", "skip"  # and those that only a file of sessions does.


def _refuse_options(given: typer.Context, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        source = given.get_parameter_source(name)
        if source and source.name != "DEFAULT":
            raise typer.BadParameter(f"--{name.replace('_', '-')} {reason}")


def _check_body(body: dict[str, Any]) -> None:
    if fixed := sorted(body.keys() & {"messages", "max_tokens", "stream", "stream_options"}):
        raise typer.BadParameter(f"--body cannot set {', '.join(fixed)}: the workload does")


def workload(given: typer.Context) -> list[Turn]:
    """The turns that a command's options describe."""
    options = dict(given.params)
    _check_body(options["body"])
    _refuse_options(given, TIMED, "needs --replay with a file of sessions")
    if options["replay"] is None:
        if options["shared"] is None:
            options["shared"] = options["context"] // 4
        if options["shared"] > options["context"]:
            raise typer.BadParameter("--shared is part of --context, and cannot exceed it")
        return generated(**{name: options[name] for name in ("agents", *GENERATED, "seed")})
    if sessions.holds_sessions(Path(options["replay"])):
        raise ConfigError(f"{options['replay']} holds sessions, which only `braid bench agents` replays")
    _refuse_options(given, ("agents", *GENERATED), "shapes generated sessions, and cannot change a recording")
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
    replay: ReplayAny = None,
    seconds: Seconds = sessions.SECONDS,
    warm_up: WarmUp = sessions.WARM_UP_S,
    skip: Skip = 0,
    model: Model = None,
    api_key: ApiKey = None,
    body: Body = "{}",
    as_json: AsJson = False,
) -> None:
    """Time a server under agents: long shared prompts that grow, with pauses for tools."""
    from braid.cli.agents.chat import ChatClient
    from braid.cli.agents.fleet import LiveFleet
    from braid.cli.agents.run import Bench
    from braid.cli.client import connect

    async def measure(planned: list[Turn]) -> Report:
        async with connect([url], model, api_key) as [server]:
            bench = Bench(server, planned, body, seed)
            await bench.prepare()
            with progress("Turns", len(planned)) as advance:
                return {"server": server.about} | await bench.run(advance)

    async def replay_sessions(path: Path) -> Report:
        _check_body(body)
        _refuse_options(given, GENERATED, "shapes generated sessions, and cannot change those of a file")
        if warm_up >= seconds:
            raise typer.BadParameter(f"--seconds ({seconds:g}) must exceed --warm-up ({warm_up:g})")
        async with connect([url], model, api_key) as [server]:
            # Prompts are made of words, so they can come out a little longer than planned.
            room = server.max_model_len - SLACK_TOKENS if server.max_model_len else sessions.MAX_CONTEXT
            max_context = min(sessions.MAX_CONTEXT, room)
            chat = ChatClient(server, body)
            fleet = LiveFleet(chat, sessions.read_sessions(path, max_context), skip, seed)
            await chat.calibrate()
            typer.echo(f"Replaying sessions of up to {max_context:,} tokens for {seconds:g} s.", err=True)
            return {"server": server.about, "max_context": max_context} | await fleet.run(agents, warm_up, seconds)

    with refusing():
        if replay and sessions.holds_sessions(replay):
            report = asyncio.run(replay_sessions(replay))
            show = _show_sessions
        else:
            report = asyncio.run(measure(workload(given)))
            show = _show_turns
    if as_json:
        print_json(report)
    else:
        typer.echo(heading(report["server"]))
        show(report)
    if report.get("failed"):
        typer.echo(f"Error: {report['failed']} requests failed. The first: {report['first_error']}", err=True)
        raise typer.Exit(1)


def _show_turns(report: Report) -> None:
    rows = [(figure.label, shown(report["figures"][name])) for name, figure in FIGURES.items()]
    for kind in ("prompt", "output"):
        got = report[f"{kind}_tokens"]
        planned = report[f"planned_{kind}_tokens"]
        rows.append((f"{kind.title()} tokens", f"{got:,} of {planned:,} planned"))
    print_table(f"{report['turns']} turns in {report['seconds']:.1f} s", ("Figure", "Value"), rows)


def _show_sessions(report: Report) -> None:
    title = f"{report['turns']} turns, of which {report['short_turns']} were short and {report['long_turns']} long"
    print_table(title, ("Figure", "Value"), [(label, shown(report[name])) for name, label in sessions.FIGURES.items()])
