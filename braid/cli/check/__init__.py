"""`braid check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from braid.cli.output import AsJson, print_json, print_table, refusing


def command(
    config: Annotated[Path, typer.Argument(help="A Serve config, or a RayService that holds one.")],
    config_only: Annotated[bool, typer.Option("--config-only", help="Ask nothing of this machine.")] = False,
    as_json: AsJson = False,
) -> None:
    """Validate a config, then prove on this machine the kernels and the routes that it would use."""
    from braid.cli.check.serve_file import read_serve_file
    from braid.workers.preflight import check_driver

    with refusing():
        configs = read_serve_file(config)
        for settings in () if config_only else configs.values():
            check_driver(settings)
    from braid.cli.check import node

    libraries, cards = ({}, []) if config_only else (node.libraries(), node.cards())
    if not as_json:
        _print_rows("Software", [{"name": name, "version": version} for name, version in libraries.items()])
        _print_rows("GPUs", cards)
    reports = {name: node.check(settings, run=not config_only) for name, settings in configs.items()}
    failed = [
        f"{name}, {step['name']}: {step['detail']}"
        for name, report in reports.items()
        for step in report.steps
        if not step["ok"]
    ]
    if as_json:
        applications = {name: asdict(report) for name, report in reports.items()}
        print_json({"ok": not failed, "libraries": libraries, "gpus": cards, "applications": applications})
    else:
        for name, report in reports.items():
            _print_rows("What the server would choose", [{"": choice} for choice in report.choices])
            _print_rows("Against the references: the worst row's relative error", report.comparisons)
            _print_rows(f"Application '{name}' of {config}", report.steps)
    if failed:
        typer.echo("\n".join(f"Error: {fault}" for fault in failed), err=True)
        raise typer.Exit(1)


def _print_rows(title: str, rows: list[dict[str, Any]]) -> None:
    def cell(column: str, value: object) -> object:
        if column == "ok":
            return "ok" if value else "FAILED"
        return f"{value:.4g}" if isinstance(value, float) else "-" if value is None else value

    if rows:
        columns = [name.replace("_", " ") for name in rows[0]]
        print_table(title, columns, ([cell(column, value) for column, value in row.items()] for row in rows))
