import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from braid.cli import app
from braid.cli.cards import GPUS, bandwidth_of
from braid.cli.forward.cases import Case
from braid.cli.forward.steps import admit, fill_cache, layout_name, skew_routing
from braid.config import ConfigError
from braid.ops.cost import MeasuredLoad, cost
from braid.ops.indexer import IndexQuery
from braid.ops.mla import LatentCache
from braid.ops.moe import Experts, Router
from braid.ops.paged import Store
from braid.ops.table import Ops
from braid.ops.tensors import FP8, Activation, Selection, Weight
from braid.ops.tracing import traced
from braid.workers import startup
from tests.make_checkpoint import glm_config, write_checkpoint
from tests.ops.harness import scattered_batch
from tests.ops.targets import TARGETS
from tests.ranks import Rank


def test_cases_are_read_however_sizes_are_written():
    assert Case.parse("16X32K")[1:] == Case.parse("16x32768")[1:] == (16, 32768, 0, 0)
    assert Case.parse("8k@0")[1:] == (0, 0, 8192, 0)
    assert Case.parse("2x1m+1k@96k")[1:] == (2, 1 << 20, 1024, 98304)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["0x1k"], "'0x1k' is neither"), (["1x1k", "--kv-cache-dtype", "int4"], "kv_cache_dtype")],
)
def test_bad_input_is_named(arguments, cause):
    result = CliRunner().invoke(app, ["bench", "forward", "model", *arguments])
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("device_name", "card"),
    [
        ("NVIDIA H200 NVL", "H200"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000"),
        ("NVIDIA RTX A1000", "H100"),
    ],
)
def test_floors_use_the_cards_own_bandwidth(device_name, card):
    assert bandwidth_of(device_name) == GPUS[card].bandwidth


def test_a_simulated_node_refuses_other_gpus_by_name(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(glm_config("tiny", layers=4)))
    monkeypatch.setattr(startup, "select_ops", lambda *_, portable: Ops().use_kernels(TARGETS["sm_80"]))
    with pytest.raises(ConfigError, match="a simulated node needs a Hopper GPU, and this is A100"):
        Rank(0, 2, None).runner(tmp_path, benchmark_simulated_node=True)


def test_only_the_experts_that_real_rows_touch_are_counted():
    router = Router(torch.eye(4), torch.zeros(4), top_k=1, scale=1)
    experts = Experts(Weight(torch.zeros(5, 6, 4)), Weight(torch.zeros(5, 4, 3)))
    x, positions = Activation(torch.eye(4)[[0, 0, 2, 3]]), torch.tensor([5, 6, 7, -1])
    counted = cost("moe", (x, router, experts, positions), MeasuredLoad())
    assert counted.bytes == 4 * (16 + 3 * 36)  # Two routed, and the shared one.
    assert counted.flops == 2 * (4 * 16 + 6 * 36)  # Three rows visit two each.


def test_a_key_counts_once_however_many_rows_read_it():
    cache = Store.allocate((256, 128), FP8, torch.device("cpu"))
    selection = Selection(torch.tensor([[1, 2, 9], [2, 3, 4]]), torch.tensor([2, 3]))
    assert (
        cost("sparse_mla", (torch.empty(2, 1, 256), LatentCache(cache, cache), selection), MeasuredLoad()).bytes
        == 4 * 2 * 132
    )
    batch, _ = scattered_batch([(10, 2), (70, 2)], 2, 4)
    assert (
        cost("index_select", (IndexQuery(torch.empty(4, 1, 128), None), cache, batch), MeasuredLoad()).bytes
        == (12 + 72) * 132
    )


def test_skewed_routing_leaves_experts_idle_that_even_routing_visits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(glm_config("tiny", layers=4)))
    sizes = dict(max_num_seqs=1, max_num_batched_tokens=64, max_model_len=1200, kv_cache_tokens=2048)
    layout = dict(benchmark_simulated_node=True, expert_parallel_size=4, num_speculative_tokens=0)
    runner, load = Rank(0, 4, None).runner(tmp_path, 2, **layout, **sizes), MeasuredLoad()
    fill_cache(runner)
    plan = admit(runner, Case.parse("64@0"))

    def watch(name, args, call):
        if name == "run_experts":
            load.visited(args[1], 13)
        return call()

    for deviation in (0, 0.5):
        skew_routing(runner, deviation)
        with traced(runner.step.ops, watch):
            runner.launch(plan)
    even, skewed = (visits.count_nonzero() for visits in load.visits)
    assert even == 12 and skewed < 9 and layout_name(runner) == "tp4-dcp2-ep4"


@pytest.mark.gpu
def test_a_steps_kernels_add_up_and_stay_above_their_floor(tmp_path):
    model = write_checkpoint("rank", tmp_path / "model", 4)
    options = ["2x4k", "48@1k", "--kv-cache-dtype", "fp8", "--json", "--traces", tmp_path / "traces"]
    printed = subprocess.check_output([sys.executable, "-m", "braid.cli", "bench", "forward", model, *options])
    for report in json.loads(printed)["results"]:
        ops = {op["op"]: op for op in report["ops"]}
        assert 0 < report["floor_ms"] < report["step_ms"] and 0 <= report["idle"] < 1
        assert ops["logits"]["bytes"] == 4 * 19360 * 6144 * 2 and ops["moe"]["bytes"] > 0
        assert json.loads((tmp_path / "traces" / f"{report['case']}.json").read_text())["traceEvents"]


@pytest.mark.gpu
def test_a_simulated_node_needs_only_a_config_and_counts_each_hop(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(glm_config("rank", layers=4, ranks=8)))
    options = ["1x4k", "--simulate", "--tensor-parallel-size=8", "--decode-context-parallel-size=8"]
    options += ["--num-speculative-tokens=0", "--results", tmp_path / "rows.jsonl"]
    subprocess.check_call([sys.executable, "-m", "braid.cli", "bench", "forward", tmp_path, *options])
    row = json.loads((tmp_path / "rows.jsonl").read_text())
    hops = 1 + 4 * 4 + 3 + 4  # The embedding; four a layer; the indexers; sampling.
    assert (row["layout"], row["simulated"], row["hops"], row["calls"]) == ("tp8-dcp8", True, hops, 0)
