"""What every command prints: tables for people and JSON for programs on stdout; progress and errors on stderr."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from braid.config import ConfigError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def print_json(report: dict[str, object]) -> None:
    typer.echo(json.dumps({"version": 1, **report}, allow_nan=False))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], margin: str = "") -> None:
    """Cells are plain text, never markup. A `margin` begins every line."""
    table = Table(box=None)
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    console.width = console.width - len(margin) if console.is_terminal else 200
    with console.capture() as drawn:
        console.print(Text(title, "bold"), table, "")
    typer.echo(textwrap.indent(drawn.get(), margin), nl=False)


@contextmanager
def refusing() -> Iterator[None]:
    """Bad input ends a command with its cause and status 1, and no traceback."""
    try:
        yield
    except ConfigError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
