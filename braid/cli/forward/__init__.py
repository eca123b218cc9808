"""`braid bench forward`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.config import MAX_DRAFTS, PREFILL_GROUP, Config, ConfigError, count_tokens

ROOM = 4096  # Positions that a request may gain while it is timed.
COLUMNS = "Op", "Kernel", "Launches", "us", "MB read", "Of floor"


class Case(NamedTuple):
    name: str
    requests: int
    context: int
    rows: int  # Of a prefill chunk, or 0 for a decode step.

    @classmethod
    def parse(cls, name: str) -> "Case":
        if not (found := re.fullmatch(r"([1-9]\d*k?)([x@])(\d+[km]?)", name.lower())):
            raise ConfigError(f"'{name}' is neither REQUESTSxCONTEXT, such as 16x32k, nor ROWS@CONTEXT, such as 8k@32k")
        count, context = (int(str(count_tokens(found[part]))) for part in (1, 3))
        return cls(name, count, context, 0) if found[2] == "x" else cls(name, 1, context, count)


def show(report: dict[str, Any]) -> None:
    rows = []
    for op in report["ops"]:
        read = (f"{op['bytes'] / 1e6:.1f}", f"{op['floor_us'] / op['us']:.0%}") if op["bytes"] else ("", "")
        rows.append((op["op"], "", sum(kernel["launches"] for kernel in op["kernels"]), f"{op['us']:.0f}", *read))
        if len(op["kernels"]) > 1:
            rows += [("", k["name"][:48], k["launches"], f"{k['us']:.0f}", "", "") for k in op["kernels"]]
    title = "{case}: {step_ms:.2f} ms a step, floor {floor_ms:.2f}, idle {idle:.1%}, {tokens_per_step:.2f} tokens"
    print_table(title.format(**report), COLUMNS, rows)


def command(
    model: str,
    cases: Annotated[list[str], typer.Argument(help="Decode steps such as 16x32k, and prefill chunks such as 8k@32k.")],
    tensor_parallel_size: Annotated[int, typer.Option(min=1)] = 1,
    decode_context_parallel_size: Annotated[int, typer.Option(min=1)] = 1,
    num_speculative_tokens: Annotated[int, typer.Option(min=0, max=MAX_DRAFTS)] = 3,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto or fp8.")] = "auto",
    traces: Annotated[Path | None, typer.Option(file_okay=False, help="A folder for a trace of each case.")] = None,
    ranks_per_gpu: Annotated[int, typer.Option(min=1, hidden=True)] = 1,
    as_json: AsJson = False,
) -> None:
    """Time the engine's steps on this machine, without HTTP, and show where the time and the bytes go."""
    with refusing():
        parsed = [Case.parse(name) for name in cases]
        config = Config.checked(
            model=model,
            device="cuda",
            tensor_parallel_size=tensor_parallel_size,
            decode_context_parallel_size=decode_context_parallel_size,
            num_speculative_tokens=num_speculative_tokens,
            kv_cache_dtype=kv_cache_dtype,
            ranks_per_gpu=ranks_per_gpu,
            max_num_seqs=max(case.requests for case in parsed),
            max_model_len=max(case.context + case.rows for case in parsed) + ROOM,
            max_num_batched_tokens=max(PREFILL_GROUP, *(case.rows + -case.rows % PREFILL_GROUP for case in parsed)),
            kv_cache_tokens=max(case.requests * (case.context + case.rows + 2 * ROOM) for case in parsed),
        )
        from braid.cli.forward.steps import measure  # They import torch, which --help should not wait for.
        from braid.cli.kernels.race import hopper
        from braid.cli.ranks import on_ranks

        card = hopper()
        reports = on_ranks(config, partial(measure, config, parsed, traces))
    if as_json:
        print_json({"device": card, "results": reports})
    else:
        for report in reports:
            show(report)
