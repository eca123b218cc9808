"""`braid examples`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from braid.cli.output import refusing
from braid.config import ConfigError

SHIPPED = Path(__file__).parents[1] / "examples"


def command(folder: Annotated[Path, typer.Argument(help="It must not exist yet.")] = Path("braid-examples")) -> None:
    """Write out the example configs, the Dockerfile, the Grafana dashboard and the alerts."""
    with refusing():
        try:
            shutil.copytree(
                SHIPPED, folder, ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile
            )
        except OSError as error:
            raise ConfigError(f"{folder} cannot be made: {error.strerror}") from None
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        typer.echo(file)
