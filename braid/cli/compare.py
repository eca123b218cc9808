"""`braid bench compare`."""

import asyncio
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from braid.cli import agents as load
from braid.cli.agents import FIGURES
from braid.cli.agents.workload import Turn
from braid.cli.measuring import WORSE, ApiKey, Body, Model, Report, Url, finite, headings, progress, shown
from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.config import ConfigError

Figures = dict[str, float | None]


def judge(runs: list[Figures], tolerance: float) -> dict[str, Report]:
    """`runs` went A B B A, over and over. Changes and intervals are in each figure's own unit.

    A pair is two neighbouring runs, so slow drift cancels. The control treats the runs of one server as two servers.
    """
    import numpy as np

    from braid.cli.intervals import margins

    table = np.array([[run[name] for name in FIGURES] for run in runs], dtype=float).reshape(-1, 4, len(FIGURES))
    a = table[:, (0, 3)].reshape(-1, len(FIGURES))
    b = table[:, (1, 2)].reshape(-1, len(FIGURES))
    known = ~np.isnan(table).any(axis=(0, 1))

    def intervals(differences: Any) -> list[list[float]]:
        differences = np.where(known, differences, 0)
        means = differences.mean(0)
        half_widths = margins(differences)
        return np.stack([means - half_widths, means + half_widths], 1).tolist()

    def mean(values: Any) -> float | None:
        return None if np.isnan(values).any() else float(values.mean())

    changes = intervals(b - a)
    controls = intervals(np.vstack([a[1::2] - a[::2], b[1::2] - b[::2]]))
    rows = {}
    for index, (name, figure) in enumerate(FIGURES.items()):
        row: Report = {"a": mean(a[:, index]), "b": mean(b[:, index])}
        row |= dict.fromkeys(("change", "interval", "control", "verdict"))
        if known[index]:
            row["change"] = row["b"] - row["a"]
            row["interval"] = changes[index]
            row["control"] = controls[index]
            row["verdict"] = _verdict(changes[index], row["a"] * tolerance / 100, figure.faster)
        rows[name] = row
    return rows


def _verdict(interval: list[float], slack: float, faster: int) -> str:
    """`faster` is the figure's direction, as in `Figure`."""
    low, high = interval
    if low <= slack and high >= -slack:
        return "unproven"
    rose = low > slack
    if not faster:
        return "higher" if rose else "lower"
    return "better" if rose == (faster > 0) else "worse"


def _cells(row: Report) -> list[str]:
    if row["verdict"] is None:
        return [shown(row["a"]), shown(row["b"]), "", "", "", ""]

    def relative(value: float) -> str:
        return f"{value / row['a']:+.1%}" if row["a"] else f"{value:+.2f}"

    interval = " to ".join(map(relative, row["interval"]))
    control = " to ".join(map(relative, row["control"]))
    return [shown(row["a"]), shown(row["b"]), relative(row["change"]), interval, control, row["verdict"]]


def _draw(report: Report, path: Path) -> None:
    import matplotlib.figure

    rows = {FIGURES[name].label: row for name, row in report["figures"].items() if row["verdict"] and row["a"]}
    figure = matplotlib.figure.Figure(figsize=(9, 1.8 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for key, label, colour, shift in (
        ("interval", "B against A", "C0", -0.12),
        ("control", "A/A control", "0.6", 0.12),
    ):
        middles = [50 * sum(row[key]) / row["a"] for row in rows.values()]
        halves = [50 * (row[key][1] - row[key][0]) / row["a"] for row in rows.values()]
        axes.errorbar(middles, [i + shift for i in range(len(rows))], xerr=halves, fmt="o", color=colour, label=label)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{label}: {row['verdict']}" for label, row in rows.items()])
    axes.invert_yaxis()
    axes.set_xlabel("Change, % of A, with joint 95% intervals")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(headings(report), fontsize=9, parse_math=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def command(
    given: typer.Context,
    a: Url,
    b: Url,
    rounds: Annotated[int, typer.Option(min=3, max=200, help="Each runs the workload on A, B, B and A.")] = 5,
    tolerance: Annotated[float, typer.Option(callback=finite, help="A change, in percent, too small to count.")] = 0,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="A .png, .svg or .pdf file to draw.")] = None,
    agents: load.Agents = load.AGENTS,
    turns: load.Turns = load.TURNS,
    context: load.Context = load.CONTEXT,
    shared: load.Shared = None,
    new: load.New = load.NEW,
    output: load.Output = load.OUTPUT,
    pause: load.Pause = load.PAUSE,
    seed: load.Seed = 0,
    replay: load.Replay = None,
    model: Model = None,
    api_key: ApiKey = None,
    body: Body = "{}",
    as_json: AsJson = False,
) -> None:
    """Is B faster than A, under the load of `bench agents`? Exits with 3 if B is shown to be slower in any figure."""
    from braid.cli.agents.run import Bench
    from braid.cli.client import connect

    async def measure(planned: list[Turn]) -> Report:
        warm_up = [0, 1]
        order = warm_up + [0, 1, 1, 0] * rounds
        runs = list[Report]()
        async with connect([a, b], model, api_key) as servers:
            benches = [Bench(server, planned, body, seed) for server in servers]
            for bench in benches:
                await bench.prepare()
            with progress("Rounds", len(order) * len(planned)) as advance:
                for side in order:
                    runs.append({"server": "ab"[side]} | await benches[side].run(advance))
                    if runs[-1]["failed"]:
                        raise ConfigError(f"a request failed: {runs[-1]['first_error']}")
        timed = runs[len(warm_up) :]
        figures = judge([run["figures"] for run in timed], tolerance)
        return {"a": servers[0].about, "b": servers[1].about, "figures": figures, "runs": timed}

    with refusing():
        if plot and not find_spec("matplotlib"):
            raise ConfigError("--plot needs matplotlib: pip install 'braid-serve[plot]'")
        if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(plot.parent, os.W_OK)):
            raise ConfigError(f"--plot needs a .png, .svg or .pdf file in a folder that can be written, not {plot}")
        report = asyncio.run(measure(load.workload(given)))
        rows = {FIGURES[name].label: row for name, row in report["figures"].items()}
        if as_json:
            print_json(report)
        else:
            typer.echo(headings(report))
            columns = ("Figure", "A", "B", "Change", "95% interval", "A/A control", "B is")
            print_table(f"{rounds} rounds", columns, [(label, *_cells(row)) for label, row in rows.items()])
        for doubt in _doubts(report):
            typer.echo(f"Warning: {doubt}", err=True)
        if plot:
            _draw(report, plot)
    raise typer.Exit(WORSE if any(row["verdict"] == "worse" for row in rows.values()) else 0)


def _doubts(report: Report) -> list[str]:
    doubts = [
        f"{name} differs between runs of one server, so the machine may be drifting."
        for name, row in report["figures"].items()
        if row["control"] and not row["control"][0] <= 0 <= row["control"][1]
    ]
    for name in ("prompt_tokens", "output_tokens"):
        a, b = (sum(run[name] for run in report["runs"] if run["server"] == side) for side in "ab")
        if abs(a - b) > 0.01 * a:
            doubts.append(f"the servers did different work: {a:,} {name} on A, and {b:,} on B.")
    return doubts
