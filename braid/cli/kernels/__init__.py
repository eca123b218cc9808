"""`braid bench kernels`."""

from typing import TYPE_CHECKING, Annotated

import typer

from braid.cli.output import AsJson, print_json, print_table, refusing

if TYPE_CHECKING:
    from braid.cli.kernels.timing import Result

COLUMNS = "Op", "Shape", "us", "Of floor", "Best library", "Its us", "Others"


def cells(result: "Result") -> list[str]:
    timed = sorted((us, name) for name, us in result.libraries.items() if isinstance(us, float))
    others = [f"{name}: {us:.1f}" for us, name in timed[1:]]
    others += [f"{name}: {why}" for name, why in result.libraries.items() if isinstance(why, str)]
    best = (timed[0][1], f"{timed[0][0]:.1f}") if timed else ("", "")
    return [result.op, result.shape, f"{result.us:.1f}", f"{result.floor_us / result.us:.0%}", *best, "; ".join(others)]


def command(
    ops: Annotated[list[str] | None, typer.Argument(help="The ops to time, such as moe. All by default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time each op at the shapes of one TP8 rank of GLM-5.2, beside the libraries that are installed."""
    from braid.cli.kernels import timing  # It imports torch, which --help should not wait for.

    results = []
    with refusing():
        card = timing.card_name(hopper=True)
        for case in timing.compiled_cases(ops or []):
            typer.echo(f"Timing {case.op}, {case.shape}", err=True)
            results.append(timing.measure(case))
    if as_json:
        print_json({"device": card, "results": [result._asdict() for result in results]})
    else:
        print_table(f"{card}. The floor is the time for an op's bytes or arithmetic.", COLUMNS, map(cells, results))
