"""The `braid` command. Each module is one command, and imports torch and Ray only once it runs."""

from importlib.metadata import version
from typing import Annotated

import typer

from braid.cli import agents, check, comm, compare, examples, forward, gsm8k, kernels, logprobs, plan, serve

app = typer.Typer(
    help="An inference server for large sparse models, and its tools.", no_args_is_help=True, add_completion=False
)
bench = typer.Typer(help="Measure this machine, or a server.", no_args_is_help=True)
evaluate = typer.Typer(help="Did quality move?", no_args_is_help=True)
app.command("serve", context_settings=serve.PASS_FLAGS_THROUGH)(serve.command)
app.command("plan")(plan.command)
app.command("check")(check.command)
app.command("examples")(examples.command)
app.add_typer(bench, name="bench")
app.add_typer(evaluate, name="eval")
bench.command("agents")(agents.command)
bench.command("compare")(compare.command)
bench.command("comm")(comm.command)
bench.command("forward")(forward.command)
bench.command("kernels")(kernels.command)
evaluate.command("gsm8k")(gsm8k.command)
evaluate.command("logprobs")(logprobs.command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"braid {version('braid-serve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
