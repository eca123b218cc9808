"""`braid bench comm`."""

from pathlib import Path
from typing import Annotated

import typer

from braid.cli.output import refusing
from braid.config import Config


def command(
    tensor_parallel_size: Annotated[int, typer.Option(min=2, max=8, help="Ranks in the group, one a GPU.")],
    output: Annotated[Path, typer.Option(dir_okay=False, help="Its other rows are kept.")] = Path("crossovers.json"),
    hidden_size: Annotated[int, typer.Option(min=8, max=8192, help="The model's.")] = 6144,
    max_rows: Annotated[int, typer.Option(min=1, max=8192, help="Of the largest message.")] = 4096,
    ranks_per_gpu: Annotated[int, typer.Option(min=1, hidden=True)] = 1,
) -> None:
    """Time each way to communicate, and write the file that `communication_crossovers` names."""
    from braid.cli.comm.routes import measure  # It imports torch, which --help should not wait for.

    config = Config(model="none", device="cuda", tensor_parallel_size=tensor_parallel_size, ranks_per_gpu=ranks_per_gpu)
    with refusing():
        measure(config, hidden_size, max_rows, output)
    typer.echo(f"Wrote {output}. Give its path, on every node, as communication_crossovers.")
