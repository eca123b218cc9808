"""`braid bench forward`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from braid.cli.forward.cases import Case
from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.cli.overrides import Overrides, read_overrides
from braid.config import MAX_DRAFTS, PAGE_TOKENS, PREFILL_GROUP, Config, ConfigError

COLUMNS = "Op", "Kernel", "Launches", "us", "MB read", "Of floor", "TFLOP/s"
DETAIL = "ops", "routing"  # What `--results` leaves out.


def command(
    model: str,
    cases: Annotated[
        list[str],
        typer.Argument(help="Decode steps such as 16x32k, prefill chunks such as 8k@32k, or both: 16x32k+1k@32k."),
    ],
    tensor_parallel_size: Annotated[int, typer.Option(min=1)] = 1,
    decode_context_parallel_size: Annotated[int, typer.Option(min=1)] = 1,
    num_speculative_tokens: Annotated[int, typer.Option(min=0, max=MAX_DRAFTS)] = 3,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto or fp8.")] = "auto",
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Run one rank with random weights on one GPU, and simulate its peers.")
    ] = False,
    routing_skew: Annotated[
        float, typer.Option(min=0, max=1, help="Add normal noise of this size to each expert's bias, such as 0.1.")
    ] = 0,
    overrides: Overrides = None,
    traces: Annotated[Path | None, typer.Option(file_okay=False, help="A folder for a trace of each case.")] = None,
    results: Annotated[Path | None, typer.Option(dir_okay=False, help="Append a JSON line for each case.")] = None,
    ranks_per_gpu: Annotated[int, typer.Option(min=1, hidden=True)] = 1,
    as_json: AsJson = False,
) -> None:
    """Time the engine's steps on this machine, without HTTP, and show where the time and the bytes go."""
    with refusing():
        parsed = [Case.parse(name) for name in cases]
        settings = dict(
            model=model,
            device="cuda",
            tensor_parallel_size=tensor_parallel_size,
            decode_context_parallel_size=decode_context_parallel_size,
            num_speculative_tokens=num_speculative_tokens,
            kv_cache_dtype=kv_cache_dtype,
            kv_offload_gb=0,
            benchmark_simulated_node=simulate,
            ranks_per_gpu=ranks_per_gpu,
        )
        config = Config.checked(**settings | _sizes(parsed, decode_context_parallel_size) | read_overrides(overrides))
        _check_writable(traces, results)
        from braid.cli.forward.steps import measure  # They import torch, which --help should not wait for.
        from braid.cli.kernels.timing import card_name
        from braid.cli.ranks import on_ranks

        card = card_name()
        deliver = partial(_deliver, results, as_json)
        reports = on_ranks(config, partial(measure, config, parsed, routing_skew, traces, deliver))
    if as_json:
        print_json({"device": card, "results": reports})


def _sizes(cases: list[Case], dcp: int) -> dict[str, int]:
    """The smallest engine that holds every case."""
    block = PAGE_TOKENS * dcp
    rows = max(PREFILL_GROUP, *(case.rows for case in cases))
    return dict(
        max_num_seqs=max(len(case.lengths) for case in cases),
        max_model_len=max(max(case.lengths) for case in cases),
        max_num_batched_tokens=rows + -rows % PREFILL_GROUP,
        kv_cache_tokens=max(sum(length + block for length in case.lengths) for case in cases) + block,
    )


def _check_writable(traces: Path | None, results: Path | None) -> None:
    try:
        if traces:
            traces.mkdir(parents=True, exist_ok=True)
        if results:
            results.touch()
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be written: {error.strerror}") from None


def _deliver(results: Path | None, as_json: bool, report: dict[str, Any]) -> None:
    """Each case as soon as it is timed."""
    if results:
        row = {key: round(value, 3) if isinstance(value, float) else value for key, value in report.items()}
        with results.open("a") as file:
            print(json.dumps({key: row[key] for key in row if key not in DETAIL}), file=file)
    if not as_json:
        show(report)


def show(report: dict[str, Any]) -> None:
    rows = []
    for op in report["ops"]:
        us, kernels = max(op["us"], 1e-3), op["kernels"]
        read = (f"{op['bytes'] / 1e6:.1f}", f"{op['floor_us'] / us:.0%}") if op["bytes"] else ("", "")
        rate = f"{op['flops'] / us / 1e6:.0f}" if op["flops"] else ""
        rows.append((op["op"], "", sum(kernel["launches"] for kernel in kernels), f"{us:.0f}", *read, rate))
        if len(kernels) > 1:
            shown = [kernel for kernel in kernels if kernel["us"] >= us / 200]
            rows += [
                ("", kernel["name"][:56], kernel["launches"], f"{kernel['us']:.0f}", "", "", "") for kernel in shown
            ]
    lines = ["{case}: {step_ms:.2f} ms a step, floor {floor_ms:.2f}, idle {idle:.1%}, {tokens_per_step:.2f} tokens"]
    if report["simulated"]:
        lines.append(
            "SIMULATED {layout}: {card_ms:.2f} ms on the card and {link_ms:.2f} waiting for links. {hops} hops, "
            "{calls} NCCL calls and {exchanged_gb:.3f} GB would take {rule_ms:.2f} ms with no overlap"
        )
    if report["routing"]:
        lines.append("Routing: {routing[touched]:.0%} of the experts, the busiest at {routing[busiest]:.2f} x the mean")
    print_table("\n".join(lines).format(**report), COLUMNS, rows)
