"""The `braid` command. Each module is one command, and imports torch and Ray only once it runs."""

import typer

from braid.cli import agents, check, comm, compare, forward, gsm8k, kernels, logprobs, plan

app = typer.Typer(help="Tools for a Braid deployment.", no_args_is_help=True, add_completion=False)
bench = typer.Typer(help="Measure this machine, or a server.", no_args_is_help=True)
evaluate = typer.Typer(help="Did quality move?", no_args_is_help=True)
app.command("plan")(plan.command)
app.command("check")(check.command)
app.add_typer(bench, name="bench")
app.add_typer(evaluate, name="eval")
bench.command("agents")(agents.command)
bench.command("compare")(compare.command)
bench.command("comm")(comm.command)
bench.command("forward")(forward.command)
bench.command("kernels")(kernels.command)
evaluate.command("gsm8k")(gsm8k.command)
evaluate.command("logprobs")(logprobs.command)
