"""`braid plan`."""

import math
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import yaml
from rich.console import Console

from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.cli.overrides import Overrides, read_overrides
from braid.config import Config, ConfigError, count_tokens

if TYPE_CHECKING:
    from braid.cli.plan.layouts import Layout

SERVE_FILE = """\
# From `braid plan`. Before opening the host to others, set api_key_file.
http_options: {{host: 127.0.0.1, port: 8000}}
controller_options:
  runtime_env:
    env_vars:
{variables}
applications:
- name: {name}
  import_path: {import_path}
  args:
"""
COLUMNS = "", "Replicas", "TP", "DCP", "KV dtype", "Weights", "Scratch", "Other", "KV", "Tokens", "Agents", "Floor, ms"
ESTIMATES = "Step, ms", "Links, ms", "Prefill, tokens/s", "ms a token"


def command(
    model: Annotated[str, typer.Argument(help="A folder or a Hugging Face id. No weights are read.")],
    gpus: Annotated[str, typer.Option(help="As in 8xH200 or 16xH100.")],
    agents: Annotated[int, typer.Option(min=1, help="Sequences to hold at once.")] = 1,
    context: Annotated[str, typer.Option(help="The tokens of each, output included: 128k or 131072.")] = "32k",
    overrides: Overrides = None,
    output: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the Serve config here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a model fits some GPUs, and how to lay it out. It needs no GPU."""
    with refusing(), Console(stderr=True).status("Reading the model") as status:
        length = _length(context)
        settings = _settings(model, length, overrides)
        from braid.cli.outline import read_outline
        from braid.cli.plan.layouts import Gpus, LayoutSearch, best_layout

        cards = Gpus.parse(gpus)
        config = Config.checked(**_any_split(settings) | settings)
        outline = read_outline(config)
        if length > outline.spec.max_positions:
            raise ConfigError(f"--context ({length}) exceeds the model's {outline.spec.max_positions} positions")
        settings = _for_agents(config, settings)
        search = LayoutSearch(settings, outline, agents, length, lambda split: status.update(f"Tracing {split}"))
        layouts = search.layouts(cards)
        if not layouts:
            raise ConfigError(f"the sizes given with --set do not fit {cards}")
        if all(layout.refusal for layout in layouts):
            raise ConfigError(layouts[0].refusal)
        best = best_layout(layouts)
        text = _serve_file(settings, best) if best else None
        advice = [] if best else search.advice(cards, layouts)
        if output and text:
            try:
                output.write_text(text, "utf-8")
            except OSError as error:
                raise ConfigError(f"{output} cannot be written: {error.strerror}") from None
    if as_json:
        asked = {"model": model, "source": outline.source, "gpus": str(cards), "agents": agents, "context": length}
        found = {"layouts": list(map(asdict, layouts)), "recommended": best and asdict(best), "would_fit": advice}
        print_json(asked | found | {"serve_config": text})
    else:
        title = f"{model}, from {outline.source}, on {cards} for {agents:,} x {length:,} tokens. GiB a rank"
        _print_layouts(title, layouts, best, "# " if text and not output else "")
        if best and (idle := cards.number - best.replicas * best.tensor_parallel_size):
            typer.echo(f"# The best layout leaves {idle} of the GPUs idle.")
        if text and output:
            typer.echo(f"Wrote {output}.")
        elif text:
            typer.echo(text, nl=False)
    if not best:
        hint = f" It would with {', or with '.join(advice)}." if advice else ""
        typer.echo(f"Error: {agents:,} x {length:,} tokens does not fit {cards}.{hint}", err=True)
        raise typer.Exit(1)


def _length(context: str) -> int:
    length = str(count_tokens(context)).strip()
    if not length.isdecimal() or int(length) < 2:
        raise typer.BadParameter(f"--context is '{context}'; give 2 or more tokens, as in 128k or 131072")
    return int(length)


def _settings(model: str, length: int, overrides: list[str] | None) -> dict[str, Any]:
    """Only what was given, as the server will read it."""
    folder = Path(model).expanduser()
    given: dict[str, Any] = {"model": str(folder.resolve()) if folder.is_dir() else model, "max_model_len": length}
    given["device"] = "cuda"  # So that a node whose GPUs are out of reach fails, and does not serve from its CPU.
    if folder.is_dir():
        given["served_model_name"] = folder.resolve().name
    given |= read_overrides(overrides)
    if given.get("decode_context_parallel_size") == "auto":  # The plan chooses one, for the agents that it was given.
        del given["decode_context_parallel_size"]
    config = Config.checked(**_any_split(given) | given)
    if config.device == "cpu":
        raise ConfigError("only GPUs can be planned for, but device is 'cpu'")
    if (config.max_model_len or length) < length:
        raise ConfigError(f"--context ({length}) exceeds max_model_len ({config.max_model_len})")
    parsed = config.model_dump(mode="json", exclude_unset=True)
    return {name: parsed[name] for name in given}


def _any_split(settings: dict[str, Any]) -> dict[str, Any]:
    """A TP size that suits the pinned DCP and EP sizes, until a layout has its own."""
    sizes = settings.get("decode_context_parallel_size"), settings.get("expert_parallel_size")
    return {"tensor_parallel_size": math.lcm(*(size for size in sizes if isinstance(size, int) and size > 0))}


def _for_agents(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    """GLM's templates drop earlier reasoning at each user turn unless told not to, and that misses the prefix cache."""
    from braid.files import checkpoint_folder
    from braid.model.fields import read_fields

    fields = read_fields(checkpoint_folder(config, weights=False))
    if not str(fields.get("model_type")).startswith("glm"):
        return settings
    name = "default_chat_template_kwargs"
    return settings | {name: {"clear_thinking": False} | settings.get(name, {})}


def _serve_file(settings: dict[str, Any], layout: "Layout") -> str:
    from braid.cli.serve.serve_config import APPLICATION, IMPORT_PATH, SERVE_VARIABLES

    args = settings | layout.settings | settings  # The user's keys come first, and their values win.
    scaling = settings.get("autoscaling", {})
    if layout.replicas > 1:
        args["autoscaling"] = dict.fromkeys(("min_replicas", "max_replicas"), layout.replicas) | scaling
    variables = "\n".join(f'      {name}: "{value}"' for name, value in SERVE_VARIABLES.items())
    head = SERVE_FILE.format(variables=variables, name=APPLICATION, import_path=IMPORT_PATH)
    return head + textwrap.indent(yaml.safe_dump(args, sort_keys=False), "    ")


def _print_layouts(title: str, layouts: list["Layout"], best: "Layout | None", margin: str) -> None:
    """With a margin of `# `, the table is a comment in the config that follows it."""
    rows = []
    refusals = dict[str, str]()
    for layout in sorted(layouts, key=lambda layout: layout.tensor_parallel_size):
        if layout.refusal:
            refusals.setdefault(
                layout.refusal, f"Not TP {layout.tensor_parallel_size} x DCP {layout.decode_context_parallel_size}"
            )
            continue
        sizes = layout.weights_bytes, layout.scratch_bytes, layout.other_bytes, layout.kv_bytes
        cells = *(f"{n / 2**30:.2f}" if n else "-" for n in sizes), f"{layout.kv_tokens:,}", f"{layout.agents:,}"
        mark = "best" if layout is best else "fits" if layout.fits else ""
        split = layout.tensor_parallel_size, layout.decode_context_parallel_size
        speeds = layout.floor_ms, layout.step_ms, layout.link_ms, layout.prefill_tokens_per_s, layout.ms_per_token
        shown = ("-" if speed is None else f"{round(speed, 1):,}" for speed in speeds)
        rows.append([mark, layout.replicas, *split, layout.kv_cache_dtype, *cells, *shown])
    print_table(title, (*COLUMNS, *ESTIMATES), rows, margin)
    for refusal, refused in refusals.items():
        typer.echo(f"# {refused}: {refusal}")
