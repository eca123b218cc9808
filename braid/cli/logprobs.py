"""`braid eval logprobs`."""

import asyncio
import json
import math
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from braid.cli.measuring import WORSE, ApiKey, Model, Report, Url, finite, headings, progress, read_input, shown
from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.config import ConfigError

STRETCHES = 20  # Neighbouring tokens err together, so an interval is over this many stretches of the text.


class Scored(NamedTuple):
    token: str
    logprob: float
    likeliest: str  # The token that the server would rather have in its place.


def command(
    a: Url,
    b: Url,
    text: Annotated[Path, typer.Option(help="A text file for both to score.")],
    passage: Annotated[int, typer.Option(min=16, help="Characters scored in one request.")] = 32000,
    tolerance: Annotated[float | None, typer.Option(callback=finite, help="Of the mean distance, in nats.")] = None,
    model: Model = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Compare two servers' logprobs on the same text. Exits with 3 if they are further apart than --tolerance."""
    from braid.cli.client import Refused, Server, connect

    async def score(server: Server, prompt: str) -> list[Scored]:
        """Each token but the first."""
        asked = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        async with server.call("/v1/completions", asked) as reply:
            answer = json.loads(await reply.read())
            scores = answer["choices"][0].get("logprobs")
            count = answer["usage"]["prompt_tokens"]
            if not scores or len(scores["tokens"]) < count:
                raise ConfigError(f"{server.url} does not give the logprobs of a prompt")
            columns = (scores[key][1:count] for key in ("tokens", "token_logprobs", "top_logprobs"))
            return [
                Scored(token, float(value), max(top, key=top.get)) for token, value, top in zip(*columns, strict=True)
            ]

    async def measure(whole: str) -> Report:
        starts = range(0, len(whole), passage)
        scored = list[Any]()
        async with connect([a, b], model, api_key) as servers:
            with progress("Passages", len(starts)) as advance:
                for start in starts:
                    try:
                        on_a, on_b = [await score(server, whole[start : start + passage]) for server in servers]
                    except Refused as error:
                        if "context length" not in str(error):
                            raise
                        raise ConfigError(f"{error}. Give a --passage below {min(passage, len(whole))}") from None
                    if [each.token for each in on_a] != [each.token for each in on_b]:
                        raise ConfigError("the servers cut the text into different tokens, so they cannot be compared")
                    scored += zip(on_a, on_b, strict=True)
                    advance()
        if len(scored) < STRETCHES:
            raise ConfigError(f"{text} gives {len(scored)} tokens to compare, and at least {STRETCHES} are needed")
        return {"a": servers[0].about, "b": servers[1].about} | distances(scored)

    with refusing():
        report = asyncio.run(measure(read_input(text)))
    if as_json:
        print_json(report)
    else:
        typer.echo(headings(report))
        rows = [(f"Perplexity of {side.upper()}", shown(report[f"perplexity_{side}"], ".6g")) for side in "ab"]
        rows += [("Mean of B - A, nats", "{:+.2g} ({:+.2g} to {:+.2g})".format(report["change"], *report["interval"]))]
        rows += [(f"Distance, {name}, nats", f"{report[f'{name}_distance']:.2g}") for name in ("mean", "p99", "max")]
        rows += [("Same likeliest token", f"{report['same_top_token']:.2%}")]
        print_table(f"{report['tokens']:,} tokens, with a 95% interval", ("Figure", "Value"), rows)
    raise typer.Exit(WORSE if tolerance is not None and not report["mean_distance"] <= tolerance else 0)


def distances(scored: list[tuple[Scored, Scored]]) -> Report:
    import numpy as np

    from braid.cli.intervals import margins

    a, b = np.array([[on_a.logprob, on_b.logprob] for on_a, on_b in scored]).T
    if not np.isfinite(b - a).all():
        raise ConfigError("a server gave a logprob that is not a finite number")
    change = float((b - a).mean())
    apart = np.abs(b - a)
    [margin] = margins(np.array([[part.mean()] for part in np.array_split(b - a, STRETCHES)])).tolist()
    return {
        "tokens": len(scored),
        **{f"perplexity_{side}": math.exp(min(-x.mean(), 700)) for side, x in (("a", a), ("b", b))},
        "change": change,
        "interval": [change - margin, change + margin],
        "mean_distance": float(apart.mean()),
        "p99_distance": float(np.quantile(apart, 0.99)),
        "max_distance": float(apart.max()),
        "same_top_token": sum(on_a.likeliest == on_b.likeliest for on_a, on_b in scored) / len(scored),
    }
