"""The `--set KEY=VALUE` option, which gives a command any of the server's settings."""

from typing import Annotated, Any

import typer
import yaml

Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")]


def read_overrides(overrides: list[str] | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for override in overrides or []:
        name, _, value = override.partition("=")
        if not value.strip():
            raise typer.BadParameter(f"--set {name} has no value; write KEY=VALUE")
        try:
            settings[name.strip()] = yaml.safe_load(value)
        except yaml.YAMLError:
            settings[name.strip()] = value  # A pattern such as *experts*.
    return settings
