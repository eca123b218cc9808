import json
from unittest import mock

import pytest
import torch
import typer
from typer.testing import CliRunner

from braid.cli.kernels import command, timing
from braid.cli.kernels.timing import KernelCase


def bench(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments)


@pytest.fixture
def stopwatch(monkeypatch):
    """A card on which a call takes as many microseconds as it returns."""

    def absent():
        import a_library_that_is_not_installed  # noqa: F401

    def refusing():
        raise ValueError("no such\n[bold]shape")

    libraries = {"slow": lambda: [lambda: 9.0], "absent": absent, "fast": lambda: [lambda: 3.0], "picky": refusing}
    cases = [
        KernelCase("read", "4 rows", [lambda: 4.0], 4.3e6, 0, libraries),
        KernelCase("add", "8 rows", [lambda: 4.0], 1, 3e9),
    ]
    monkeypatch.setattr(timing, "card_name", lambda hopper: "NVIDIA H200")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H200")
    monkeypatch.setattr(timing, "compiled_cases", lambda ops: cases)
    monkeypatch.setattr(timing, "replay_us", lambda calls: calls[0]())


def test_the_table_names_the_best_library_and_those_that_did_not_run(stopwatch):
    read, add = (" ".join(line.split()) for line in bench().stdout.splitlines() if " rows" in line)
    others = "slow: 9.0; absent: missing; picky: failed with ValueError: no such [bold]shape"
    assert (read, add) == (f"read 4 rows 4.0 25% fast 3.0 {others}", "add 8 rows 4.0 50%")


def test_json_has_every_time(stopwatch):
    report = json.loads(bench("--json").stdout)
    read, add = report["results"]
    assert (report["version"], report["device"]) == (1, "NVIDIA H200")
    assert (read["libraries"]["fast"], read["libraries"]["absent"]) == (3.0, "missing")
    assert add == {"op": "add", "shape": "8 rows", "us": 4.0, "floor_us": pytest.approx(2.0), "libraries": {}}


def test_a_machine_without_hopper_is_told_so():
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        result = bench()
    assert result.exit_code == 1
    assert "needs a Hopper GPU" in result.stderr and "no CUDA device" in result.stderr


def test_an_unknown_op_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setattr(timing, "card_name", lambda hopper: "NVIDIA H200")
    result = bench("linear", "mole")
    assert result.exit_code == 1
    assert "no op named 'mole'" in result.stderr and "moe" in result.stderr


def test_a_filter_keeps_one_ops_cases():
    assert {case.op for case in timing.cases(["logits"], "meta")} == {"logits"}


@pytest.mark.gpu
def test_an_op_is_timed_beside_cublas():
    results = json.loads(bench("logits", "--json").stdout)["results"]
    assert results and all(r["us"] > 0 and r["libraries"]["cuBLAS"] > 0 for r in results)
