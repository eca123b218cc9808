"""`braid serve`."""

import typer

# The flags follow from the settings and take vLLM's forms, such as several values, so argparse reads them.
PASS_FLAGS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def command(context: typer.Context) -> None:
    """Serve a model, on this machine or on a running Ray cluster."""
    from braid.cli.serve.main import serve

    raise typer.Exit(serve(context.args))
