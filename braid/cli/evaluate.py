"""`braid eval`."""

import asyncio
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from braid.cli.measuring import WORSE, ApiKey, Body, Model, Url, finite, heading, progress, shown
from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.config import ConfigError
from braid.files import read_saved_text

app = typer.Typer(help="Did quality move?", no_args_is_help=True)

DATA_SET = "openai/gsm8k"  # As lm-eval's task names it.
FILTERS = ("flexible-extract", "strict-match")  # The answer's last number, and the one after "####".
STRETCHES = 20  # Neighbouring tokens err together, so an interval is over this many stretches of the text.
Report = dict[str, Any]


class Problem(msgspec.Struct):
    question: str
    answer: str


@app.command()
def gsm8k(
    a: Url,
    b: Annotated[str | None, typer.Argument(help="A second server, to compare with the first.")] = None,
    data: Annotated[Path | None, typer.Option(help="JSONL of question and answer, in place of the hub's.")] = None,
    shots: Annotated[int, typer.Option(min=0, help="Worked examples. With --data, its first problems.")] = 5,
    limit: Annotated[int | None, typer.Option(min=1, help="Ask only this many problems.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of an answer, with its reasoning.")] = 4096,
    concurrency: Annotated[int, typer.Option(min=1)] = 32,
    model: Model = None,
    api_key: ApiKey = None,
    body: Body = "{}",
    as_json: AsJson = False,
) -> None:
    """Score GSM8K through lm-eval. With two servers, exits with 3 if B is shown to score lower."""
    from braid.cli.client import connect
    from braid.cli.intervals import share, share_change

    async def introduce() -> list[Report]:
        async with connect([a, b] if b else [a], model, api_key) as servers:
            for server in servers:  # lm-eval would take long to say the same, and less clearly.
                hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
                async with server.call("/v1/chat/completions", body | hello):
                    pass
            return [server.about for server in servers]

    with refusing():
        problems = read_problems(data, shots) if data else []
        report: Report = dict(zip("ab", asyncio.run(introduce()), strict=False))
        settings = {"num_fewshot": shots, "limit": limit, "gen_kwargs": {"max_gen_toks": max_tokens} | body}
        marks = [_lm_eval(about, settings, concurrency, problems, api_key) for about in report.values()]
    total, rows, scores = len(marks[0][FILTERS[0]]), [], dict[str, Report]()
    for name in FILTERS:
        right = [{item for item, mark in each[name].items() if mark} for each in marks]
        found = {side: (len(items), share(len(items), total)) for side, items in zip("ab", right, strict=False)}
        if b:
            gained, lost = len(right[1] - right[0]), len(right[0] - right[1])
            found["change"] = gained - lost, share_change(gained, lost, total)
        scores[name] = {key: {"value": count / total, "interval": ends} for key, (count, ends) in found.items()}
        rows.append([name, *(f"{n / total:.1%} ({low:.1%} to {high:.1%})" for n, (low, high) in found.values())])
    if as_json:
        print_json(report | {"problems": total, "shots": shots, "scores": scores})
    else:
        typer.echo("\n".join(f"{side.upper()}: {heading(about)}" for side, about in report.items()))
        columns = ("Match", "A", "B", "Change")[: len(rows[0])]
        print_table(f"GSM8K: {total} problems, {shots} shots, 95% intervals", columns, rows)
    raise typer.Exit(WORSE if b and scores[FILTERS[0]]["change"]["interval"][1] < 0 else 0)


def read_problems(path: Path, shots: int) -> list[Problem]:
    problems = []
    for number, line in enumerate(_read(path).split("\n"), 1):
        if line.strip():
            try:
                problems.append(msgspec.json.decode(line, type=Problem))
            except msgspec.DecodeError as error:
                raise ConfigError(f"{path}, line {number}: not a question and an answer: {error}") from None
            if not re.search(r"#### -?[0-9.,]+\Z", problems[-1].answer):
                raise ConfigError(f"{path}, line {number}: the answer must end in '#### ' and a number")
    if len(problems) <= shots:
        raise ConfigError(f"{path} has {len(problems)} problems, and --shots takes {shots} of them")
    return problems


def _lm_eval(
    about: Report, settings: Report, concurrency: int, problems: list[Problem], api_key: str | None
) -> dict[str, dict[int, bool]]:
    """For each of `FILTERS`, which problems the server got right."""
    if not (program := shutil.which("lm_eval") or shutil.which("lm_eval", path=Path(sys.executable).parent)):
        raise ConfigError("this needs lm_eval on PATH, from any environment: pip install 'lm-eval[api]'")
    url, environment = about["url"] + "/v1/chat/completions", os.environ | {"OPENAI_API_KEY": (api_key or "").strip()}
    config = settings | {
        "model": "local-chat-completions",
        "model_args": {"model": about["model"], "base_url": url, "num_concurrent": concurrency, "timeout": 86400},
        "tasks": ["gsm8k"],
        "apply_chat_template": True,
        "log_samples": True,
        "output_path": "results",
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.yaml").write_text(json.dumps(config))
        if problems:  # A folder with a data set's name stands in for it, so that lm-eval's own task reads these.
            (folder := Path(scratch, DATA_SET)).mkdir(parents=True)
            shots, encoder = settings["num_fewshot"], msgspec.json.Encoder()
            (folder / "train.jsonl").write_bytes(encoder.encode_lines(problems[: max(shots, 1)]))
            (folder / "test.jsonl").write_bytes(encoder.encode_lines(problems[shots:]))
            (folder / "README.md").write_text("---\nconfigs:\n- config_name: main\n---\n")
            environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": scratch}
        command = [os.path.abspath(program), "--config", "config.yaml"]
        if status := subprocess.run(command, cwd=scratch, env=environment, stdout=subprocess.DEVNULL).returncode:
            hint = "" if problems else f". If it could not fetch {DATA_SET} from Hugging Face, give a copy with --data"
            raise ConfigError(f"lm_eval ended with status {status}. Its own message is above{hint}")
        files = Path(scratch, "results").rglob("samples_*.jsonl")
        samples = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    return {name: {s["doc_id"]: bool(s["exact_match"]) for s in samples if s["filter"] == name} for name in FILTERS}


@app.command()
def logprobs(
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

    async def score(server: Server, prompt: str) -> list[tuple[str, float, str]]:
        """For each token but the first: its spelling, its logprob, and the likeliest token in its place."""
        asked = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        async with server.call("/v1/completions", asked) as reply:
            answer = json.loads(await reply.read())
            scores, count = answer["choices"][0].get("logprobs"), answer["usage"]["prompt_tokens"]
            if not scores or len(scores["tokens"]) < count:
                raise ConfigError(f"{server.url} does not give the logprobs of a prompt")
            columns = (scores[key][1:count] for key in ("tokens", "token_logprobs", "top_logprobs"))
            return [(token, float(value), max(top, key=top.get)) for token, value, top in zip(*columns, strict=True)]

    async def measure(whole: str) -> Report:
        starts, scored = range(0, len(whole), passage), list[Any]()
        async with connect([a, b], model, api_key) as servers:
            with progress("Passages", len(starts)) as advance:
                for start in starts:
                    try:
                        both = [await score(server, whole[start : start + passage]) for server in servers]
                    except Refused as error:
                        if "context length" not in str(error):
                            raise
                        raise ConfigError(f"{error}. Give a --passage below {min(passage, len(whole))}") from None
                    if [token for token, *_ in both[0]] != [token for token, *_ in both[1]]:
                        raise ConfigError("the servers cut the text into different tokens, so they cannot be compared")
                    scored += zip(*both, strict=True)
                    advance()
        if len(scored) < STRETCHES:
            raise ConfigError(f"{text} gives {len(scored)} tokens to compare, and at least {STRETCHES} are needed")
        return {"a": servers[0].about, "b": servers[1].about} | distances(scored)

    with refusing():
        report = asyncio.run(measure(_read(text)))
    if as_json:
        print_json(report)
    else:
        typer.echo(f"A: {heading(report['a'])}\nB: {heading(report['b'])}")
        rows = [(f"Perplexity of {side.upper()}", shown(report[f"perplexity_{side}"], ".6g")) for side in "ab"]
        rows += [("Mean of B - A, nats", "{:+.2g} ({:+.2g} to {:+.2g})".format(report["change"], *report["interval"]))]
        rows += [(f"Distance, {name}, nats", f"{report[f'{name}_distance']:.2g}") for name in ("mean", "p99", "max")]
        rows += [("Same likeliest token", f"{report['same_top_token']:.2%}")]
        print_table(f"{report['tokens']:,} tokens, with a 95% interval", ("Figure", "Value"), rows)
    raise typer.Exit(WORSE if tolerance is not None and not report["mean_distance"] <= tolerance else 0)


def distances(scored: list[tuple[tuple[str, float, str], ...]]) -> Report:
    import numpy as np

    from braid.cli.intervals import margins

    a, b = np.array([[value for _, value, _ in both] for both in scored]).T
    if not np.isfinite(b - a).all():
        raise ConfigError("a server gave a logprob that is not a finite number")
    change, apart = float((b - a).mean()), np.abs(b - a)
    [margin] = margins(np.array([[part.mean()] for part in np.array_split(b - a, STRETCHES)])).tolist()
    return {
        "tokens": len(scored),
        **{f"perplexity_{side}": math.exp(min(-x.mean(), 700)) for side, x in (("a", a), ("b", b))},
        "change": change,
        "interval": [change - margin, change + margin],
        "mean_distance": float(apart.mean()),
        "p99_distance": float(np.quantile(apart, 0.99)),
        "max_distance": float(apart.max()),
        "same_top_token": sum(one[2] == other[2] for one, other in scored) / len(scored),
    }


def _read(path: Path) -> str:
    try:
        return read_saved_text(path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
