"""The `braid` command. Each module is one command, and imports torch and Ray only once it runs."""

import typer

from braid.cli import comm, forward, kernels

app = typer.Typer(help="Tools for a Braid deployment.", no_args_is_help=True, add_completion=False)
bench = typer.Typer(help="Measure this machine, or a server.", no_args_is_help=True)
app.add_typer(bench, name="bench")
bench.command("comm")(comm.command)
bench.command("forward")(forward.command)
bench.command("kernels")(kernels.command)
