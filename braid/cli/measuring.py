"""The options and the output that the commands which measure a server share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.progress import Progress

from braid.config import ConfigError
from braid.files import read_saved_text

WORSE = 3  # The exit status of a gate that fails. 1 is an error, and 2 a misused option.
Report = dict[str, Any]


def _fields(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise typer.BadParameter(f"it must be a JSON object: {error}") from None


def finite(value: float | None) -> float | None:
    if value is not None and not 0 <= value < float("inf"):
        raise typer.BadParameter("it must be a number from 0 up")
    return value


def _key(text: str | None) -> str | None:
    if text and not text.strip().isprintable():
        raise typer.BadParameter("it holds a line break or a control character")
    return text


Url = Annotated[str, typer.Argument(help="An OpenAI-compatible server, such as http://127.0.0.1:8000.")]
Model = Annotated[str | None, typer.Option(help="By default, the first that the server lists.")]
ApiKey = Annotated[str | None, typer.Option(envvar="BRAID_API_KEY", callback=_key)]
Body = Annotated[Any, typer.Option(parser=_fields, metavar="JSON", help="More fields for every request.")]


def read_input(path: Path) -> str:
    try:
        return read_saved_text(path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def shown(value: float | None, form: str = ",.2f") -> str:
    return "absent" if value is None else format(value, form)


def heading(about: Report) -> str:
    pinned = about["benchmark_accepted_length"]
    marks = f"  ** ACCEPTED LENGTH PINNED AT {pinned} **" if pinned else ""
    if about.get("benchmark_simulated_node"):
        marks += "  ** SIMULATED NODE **"
    return f"{about['model']} at {about['url']}{marks}"


def headings(report: Report) -> str:
    """Server A's, and B's if the report has one."""
    return "\n".join(f"{side.upper()}: {heading(report[side])}" for side in "ab" if side in report)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal's stderr, and a function that advances it."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
