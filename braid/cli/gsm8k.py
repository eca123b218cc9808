"""`braid eval gsm8k`."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from braid.cli.measuring import WORSE, ApiKey, Body, Model, Report, Url, headings, read_input
from braid.cli.output import AsJson, print_json, print_table, refusing
from braid.config import ConfigError

DATA_SET = "openai/gsm8k"  # As lm-eval's task names it.
FILTERS = ("flexible-extract", "strict-match")  # The answer's last number, and the one after "####".


class Problem(msgspec.Struct):
    question: str
    answer: str


def command(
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

    async def probe_servers() -> list[Report]:
        async with connect([a, b] if b else [a], model, api_key) as servers:
            for server in servers:  # lm-eval would take long to say the same, and less clearly.
                hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
                async with server.call("/v1/chat/completions", body | hello):
                    pass
            return [server.about for server in servers]

    with refusing():
        problems = read_problems(data, shots) if data else []
        report: Report = dict(zip("ab", asyncio.run(probe_servers()), strict=False))
        settings = {"num_fewshot": shots, "limit": limit, "gen_kwargs": {"max_gen_toks": max_tokens} | body}
        graded = [_lm_eval(about, settings, concurrency, problems, api_key) for about in report.values()]
    total = len(graded[0][FILTERS[0]])
    rows = []
    scores = dict[str, Report]()
    for name in FILTERS:
        right = [{item for item, correct in each[name].items() if correct} for each in graded]
        found = {side: (len(items), share(len(items), total)) for side, items in zip("ab", right, strict=False)}
        if b:
            gained = len(right[1] - right[0])
            lost = len(right[0] - right[1])
            found["change"] = gained - lost, share_change(gained, lost, total)
        scores[name] = {key: {"value": count / total, "interval": ends} for key, (count, ends) in found.items()}
        rows.append([name, *(f"{n / total:.1%} ({low:.1%} to {high:.1%})" for n, (low, high) in found.values())])
    if as_json:
        print_json(report | {"problems": total, "shots": shots, "scores": scores})
    else:
        typer.echo(headings(report))
        columns = ("Match", "A", "B", "Change")[: len(rows[0])]
        print_table(f"GSM8K: {total} problems, {shots} shots, 95% intervals", columns, rows)
    raise typer.Exit(WORSE if b and scores[FILTERS[0]]["change"]["interval"][1] < 0 else 0)


def read_problems(path: Path, shots: int) -> list[Problem]:
    problems = []
    for number, line in enumerate(read_input(path).split("\n"), 1):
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
    url = about["url"] + "/v1/chat/completions"
    environment = os.environ | {"OPENAI_API_KEY": (api_key or "").strip()}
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
            shots = settings["num_fewshot"]
            encoder = msgspec.json.Encoder()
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
