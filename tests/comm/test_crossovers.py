"""The table of crossovers: choosing it, keeping it in a file, and following it."""

import json
import math

import pytest
import torch
from typer.testing import CliRunner

from braid.cli import app
from braid.comm.crossovers import MIB, Crossovers, choose_limits, choose_sum_limits, look_up, read_table, write_row
from braid.comm.group import AllReduce, Group, Partial
from braid.config import ConfigError
from braid.ops.table import Ops
from braid.ops.tensors import Norm

ROW = dict(gpu="NVIDIA H200", ranks=8, flashinfer=0, one_shot=1, two_shot=2, swap=3)


def test_each_route_gets_the_band_in_which_it_wins_despite_a_stray_time():
    times = {"absent": [math.inf] * 5, "small": [5, 9, 9, 40, math.inf], "middle": [8, 8, 12, 20, 90]}
    limits = choose_limits([1, 2, 4, 8, 16], times | {"nccl": [20, 20, 20, 30, 60]})
    assert limits == {"absent": 0, "small": 4, "middle": 8}


@pytest.mark.parametrize(
    ("flashinfer", "limit"), [([4.9, 5.9, 11, 30], 2), ([1, 1, 1, 1], 8), ([6, 7, 11, 30], 0), ([math.inf] * 4, 0)]
)
def test_flashinfer_gets_the_sizes_that_it_wins_and_moves_no_other_limit(flashinfer, limit):
    times = {"flashinfer": flashinfer, "one_shot": [5, 6, 12, 40], "two_shot": [8, 8, 10, 25], "nccl": [20] * 4}
    assert choose_sum_limits([1, 2, 4, 8], times) == {"flashinfer": limit, "one_shot": 2, "two_shot": 4}


def test_a_measured_row_replaces_the_default_for_its_card_and_size_alone(tmp_path):
    file = tmp_path / "crossovers.json"
    for change in {"swap": 9}, {"ranks": 2}, {}:
        write_row(file, Crossovers(**ROW | change))
    measured = read_table(file)
    assert len(measured) == 2 and look_up(measured, "NVIDIA H200", 8) == Crossovers(**ROW)
    assert look_up(measured, "NVIDIA H200", 4).two_shot == 14 * MIB
    assert [look_up(measured, "NVIDIA H100", ranks).ranks for ranks in (2, 3, 8, 16)] == [2, 4, 8, 8]
    assert look_up(measured, "NVIDIA H100", 8).gpu == ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read"),
        ("{", "Invalid JSON"),
        (json.dumps({"version": 2, "crossovers": []}), "version"),
        (json.dumps({"version": 1, "crossovers": [ROW | {"swap": -1}]}), "crossovers.0.swap"),
        (json.dumps({"version": 1, "crossovers": [ROW | {"one_shot": 2**40}]}), "crossovers.0.one_shot"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, cause):
    if text:
        (tmp_path / "file").write_text(text)
    with pytest.raises(ConfigError, match=f"communication_crossovers .*{cause}"):
        read_table(tmp_path / "file")


@pytest.mark.parametrize(
    ("rows", "parts", "taken"),
    [
        (4, 1, ("closed", 1)),
        (128, 9, ("open", 9)),
        (129, 9, ("closed", 1)),
        (201, 9, ("open", 9)),
        (301, 9, ("plain", 1)),
    ],
)
def test_a_sum_takes_the_first_route_that_fits_but_few_open_rows_stay_open(rows, parts, taken):
    calls = []

    def route(name, rows):
        def add_norm(ops, terms, *_):
            calls.append((name, terms.shape[1]))

        return AllReduce(name, rows * 16, add_norm, update_streams=None, fused=name == "open")

    terms = torch.ones(rows, parts, 8, dtype=torch.bfloat16)
    group = Group(0, 2, routes=[route("closed", 200), route("open", 300)])
    group.all_reduce = lambda terms: calls.append(("plain", terms.shape[1]))
    group.add_norm(Ops(), Partial(terms), None, Norm(terms[0, 0], 1e-5), False)
    assert calls == [taken]


@pytest.mark.parametrize(
    ("output", "cause"), [("new", "need as many GPUs"), ("notes", "is not from"), ("no/file", "cannot be written")]
)
def test_the_benchmark_refuses_early_and_touches_no_file(tmp_path, monkeypatch, output, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    (tmp_path / "notes").write_text("mine")
    result = CliRunner().invoke(app, ["bench", "comm", "--tensor-parallel-size=2", f"--output={tmp_path / output}"])
    assert result.exit_code == 1 and cause in result.output
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine"}
