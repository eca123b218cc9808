import json
import re
import shlex

import pytest
import torch
import yaml
from typer.testing import CliRunner

from braid.cli import app
from braid.cli.cards import GPUS
from braid.cli.check.serve_file import read_serve_file
from braid.cli.footprint import Footprint
from braid.cli.outline import read_outline
from braid.cli.plan.layouts import Layout, best_layout
from braid.config import PAGE_TOKENS, Config
from braid.ops.sampling import MESSAGE
from braid.workers.allocator import MIB, Allocator
from braid.workers.memory import GIB
from tests.checkpoints import FAMILIES, SIZES
from tests.make_checkpoint import glm_config
from tests.model.published import PUBLISHED, listed_layout
from tests.serving.clients import complete, connect, random_ids
from tests.serving.server import ROOT, cluster

DENSE = dict(  # 38 GiB in BF16, and 32 KiB of KV a token.
    model_type="llama", num_hidden_layers=4, hidden_size=16384, intermediate_size=81920, vocab_size=65536,
    num_attention_heads=128, num_key_value_heads=16, rms_norm_eps=1e-5, rope_theta=1e6, max_position_embeddings=1 << 20,
)  # fmt: skip
published = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the publishers' configs")


def described(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


def plan(model, options, status=0):
    result = CliRunner().invoke(app, ["plan", str(model), *shlex.split(options)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in options else result.output


@pytest.mark.long
def test_it_agrees_with_what_a_server_reported_on_an_h200(tmp_path):
    """The figures and the floors are those of docs/performance.md's model."""
    sizes = dict(max_model_len=135168, max_num_seqs=64, num_speculative_tokens=3)
    config = Config(model=described(tmp_path, glm_config("rank")), kv_cache_dtype="fp8", **sizes)
    footprint = Footprint(config, read_outline(config))
    memory = footprint.memory(config, GPUS["H200"].nbytes)
    assert round(memory.weights / GIB, 2) == 28.84
    assert memory.fit(config, footprint.sizes).blocks * PAGE_TOKENS == pytest.approx(5_335_872, rel=0.01)
    floors = [footprint.decode(*case, GPUS["H200"]).floor_ms for case in ((1, 32768), (4, 131072), (64, 8192))]
    assert floors == pytest.approx([1.5, 3.6, 10.1], rel=0.04)


@pytest.mark.long
def test_its_scratch_agrees_with_what_a_simulated_node_measured(tmp_path):
    """TP8 x DCP8 has the most graphs, and its largest step moves queries."""
    layout = dict(tensor_parallel_size=8, decode_context_parallel_size=8, kv_cache_dtype="fp8", kv_offload_gb=0)
    model = described(tmp_path, glm_config("rank", layers=78, ranks=8))
    config = Config(model=model, num_speculative_tokens=3, **layout)
    memory = Footprint(config, read_outline(config)).memory(config, GPUS["H200"].nbytes)
    assert memory.scratch / GIB == pytest.approx(4.25, rel=0.02)


@pytest.mark.parametrize("family", ["glm", "qwen3_5_moe"])
def test_the_kernels_run_dry_and_a_longer_context_raises_the_floor(tmp_path, family):
    fields = glm_config("rank", layers=4) | dict(n_routed_experts=16)
    if family != "glm":
        fields = dict(model_type=family, rms_norm_eps=1e-5, rope_theta=1e4) | SIZES | FAMILIES[family]
    config = Config(model=described(tmp_path, fields), max_model_len=256, num_speculative_tokens=0)
    footprint = Footprint(config, read_outline(config))
    assert 0 < footprint.memory(config, GPUS["H100"].nbytes).room < 0.9 * GPUS["H100"].nbytes - footprint.weights
    short, long, many = (footprint.decode(*case, GPUS["H100"]) for case in ((1, 64), (1, 256), (8, 256)))
    assert 0 < short.floor_ms < long.floor_ms < many.floor_ms < many.total_ms and many.link_ms == 0


def test_the_links_are_counted_by_the_rule(tmp_path):
    pins = "--set tensor_parallel_size=8 --set kv_cache_dtype=auto --set decode_context_parallel_size=1"
    fields = DENSE | dict(hidden_size=4096, num_hidden_layers=10)
    best = plan(described(tmp_path, fields), f"--gpus 8xH200 --agents 128 --context 1k {pins} --json")["recommended"]
    sums_us = 21 * (2 * 3 + 2 * 7 / 8 * 128 * 4096 * 2 / 350e3)  # The embedding's and two a layer, in two shots.
    sampling_us = 4 * (3 + 7 * 128 * MESSAGE * 4 / 350e3)
    assert best["link_ms"] == pytest.approx((sums_us + sampling_us) / 1e3, abs=0.006)
    assert best["floor_ms"] + best["link_ms"] < best["step_ms"] and best["prefill_tokens_per_s"] > 0


def test_the_fastest_layout_that_fits_is_best_but_fp8_kv_is_taken_only_for_room():
    def layout(tp, kv, ms_per_token, fits=True):
        return Layout(tp, 1, kv, 8 // tp, ms_per_token=ms_per_token, fits=fits)

    four, eight = [layout(4, "auto", 9), layout(4, "fp8", 5)], [layout(8, "auto", 1, fits=False), layout(8, "fp8", 7)]
    assert best_layout(four) is four[0] and best_layout(four + eight) is eight[1] and not best_layout(eight[:1])


def test_the_allocator_splits_merges_and_keeps_its_segments():
    def take(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="meta")

    with Allocator() as allocator:
        take(100)
        first, second = take(40), take(40)
        view = first[1:].view(-1)
        del first
        assert (allocator.reserved, allocator.used) == (100 * MIB, 80 * MIB)
        del view
        take(50)  # 60 are free, but not in one piece.
        del second
        take(100), take(1)
    assert (allocator.reserved, allocator.used) == (152 * MIB, 0)


def test_the_config_alone_gives_the_tensors_that_the_headers_list(tiny, tmp_path):
    folders = tiny, described(tmp_path, json.loads((tiny / "config.json").read_text()))
    real, assumed = (read_outline(Config(model=str(folder))) for folder in folders)
    assert (real.source, assumed.source) == ("tensor headers", "the config alone")
    assert {n: x.shape for n, x in real.checkpoint.items()} == {n: x.shape for n, x in assumed.checkpoint.items()}


def test_each_piece_of_advice_fits_and_one_more_agent_does_not(tmp_path):
    model, asked = described(tmp_path, DENSE), "--gpus h100 --agents 20 --context 128K --json"
    report = plan(model, asked, status=1)
    assert report["recommended"] is None and report["serve_config"] is None
    assert report["layouts"][0]["floor_ms"] > report["layouts"][1]["floor_ms"] > 0  # Without FP8 KV, and with it.
    agents, context, *gpus = report["would_fit"]
    assert gpus == ["--gpus 2xH100", "--gpus 1xH200"] and context.startswith("--context")
    for advice in report["would_fit"]:
        assert plan(model, f"{asked} {advice}")["recommended"]["agents"] >= int(agents.split()[1])
    assert "It would with --agents" in plan(model, f"--gpus H100 --context 128k --agents {int(agents[9:]) + 1}", 1)


def test_its_config_runs_every_agent_at_once(tmp_path):
    file = tmp_path / "serve.yaml"
    asked = "--gpus 2xH200 --agents 299 --context 1k --set tensor_parallel_size=1"
    report = plan(described(tmp_path, DENSE), f"{asked} --output {file} --json")
    assert read_serve_file(file)["braid"].max_num_seqs == 150 and report["recommended"]["agents"] == 300


def test_recurrent_states_bound_the_agents(tmp_path):
    wide = dict(
        linear_num_key_heads=512, linear_num_value_heads=1024, linear_key_head_dim=128, linear_value_head_dim=128
    )
    fields = dict(model_type="qwen3_5_moe", rms_norm_eps=1e-5, rope_theta=1e4) | SIZES | FAMILIES["qwen3_5_moe"] | wide
    model, asked = described(tmp_path, fields), "--gpus H100 --context 256 --set kv_cache_dtype=auto --json"
    asked += " --set max_num_batched_tokens=64 --set num_speculative_tokens=0 --set tensor_parallel_size=1"
    advice = plan(model, f"{asked} --agents 400", status=1)["would_fit"][0]
    best = plan(model, f"{asked} {advice}")["recommended"]
    assert advice == f"--agents {best['max_num_seqs']}" and best["agents"] == best["max_num_seqs"] < 400


def test_other_cards_are_planned_by_name_or_by_their_memory(tmp_path):
    model, asked = described(tmp_path, DENSE), "--context 1k --set kv_cache_dtype=auto --json"
    named, sized = (plan(model, f"--gpus {gpus} {asked}") for gpus in ("b200", "178gib"))
    assert sized["gpus"] == "1x178GiB"
    assert named["recommended"]["kv_tokens"] == sized["recommended"]["kv_tokens"] > 0
    assert named["recommended"]["floor_ms"] < sized["recommended"]["floor_ms"]


def test_a_pinned_expert_parallel_size_keeps_the_layouts_that_it_divides(tmp_path):
    model = described(tmp_path, glm_config("rank", layers=4, ranks=2) | dict(n_routed_experts=16))
    pins = "--set kv_cache_dtype=auto --set decode_context_parallel_size=1 --set max_num_batched_tokens=64"
    report = plan(model, f"--gpus 2xH200 --context 1k {pins} --set expert_parallel_size=2 --json")
    assert [(layout["tensor_parallel_size"], layout["fits"]) for layout in report["layouts"]] == [(2, True)]
    assert "do not fit 2xH200" in plan(model, "--gpus 2xH200 --set expert_parallel_size=3", status=1)


def test_gpus_that_no_split_divides_are_left_idle(tmp_path):
    table = plan(described(tmp_path, DENSE | dict(num_hidden_layers=10)), "--gpus 3xH100")
    assert "tensor_parallel_size: 2" in table and "leaves 1 of the GPUs idle" in table


@pytest.mark.parametrize(
    ("pin", "bounds"),
    [("{target_kv_usage: 0.5}", (4, 4)), ("{min_replicas: 0}", (0, 4)), ("{max_replicas: 3}", (3, 3))],
)
def test_what_it_prints_is_a_config_with_the_replicas_that_it_counted(tmp_path, pin, bounds):
    file = tmp_path / "serve.yaml"
    options = f"--gpus 4xH200 --set tensor_parallel_size=1 --set kv_cache_dtype=auto --set 'autoscaling={pin}'"
    file.write_text(plan(described(tmp_path, DENSE), options))
    scaling = read_serve_file(file)["braid"].autoscaling
    assert (scaling.min_replicas, scaling.max_replicas) == bounds
    assert re.search(rf"^# +best +{bounds[1]} ", file.read_text(), re.MULTILINE)
    assert scaling.target_kv_usage == (0.5 if "target" in pin else 0.7)


def test_spellings_give_the_same_config_and_it_is_like_the_examples(tmp_path):
    model, file = described(tmp_path, DENSE), tmp_path / "serve.yaml"
    report = plan(model, "--gpus 2xH200 --context 128k --set max_num_batched_tokens=2k --json")
    table = plan(model, f"--gpus '2 X h200' --context 131072 --set max_num_batched_tokens=2048 --output {file}")
    assert file.read_text() == report["serve_config"] and f"{report['recommended']['kv_tokens']:,}" in table
    [config] = read_serve_file(file).values()
    assert (config.max_model_len, config.max_num_batched_tokens, config.tensor_parallel_size) == (131072, 2048, 2)
    assert config.device == "cuda" and config.max_num_seqs is None
    ours, example = (yaml.safe_load(path.read_text()) for path in (file, ROOT / "examples/glm-5.2-tp8.yaml"))
    assert ours["controller_options"] == example["controller_options"]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--gpus 8xV100", 2, "H100, H200"),
        ("--gpus 0xH200", 2, "--gpus is '0xH200'"),
        ("--gpus H200 --context lots", 2, "--context is 'lots'"),
        ("--gpus H200 --set max_model_len", 2, "--set max_model_len has no value"),
        ("--gpus H200 --context 2m", 1, "--context (2097152) exceeds the model's 1048576 positions"),
        ("--gpus H200 --set max_model_len=1k", 1, "--context (32768) exceeds max_model_len (1024)"),
        ("--gpus H200 --set max_seqs=1", 1, "max_seqs"),
        ("--gpus H200 --set device=cpu", 1, "only GPUs can be planned for"),
        ("--gpus H200 --agents 4 --set max_num_seqs=2", 1, "It would with --agents 2, or with --gpus 2xH100"),
        ("--gpus H200 --set tensor_parallel_size=2", 1, "do not fit 1xH200"),
        ("--gpus 3xH200 --set tensor_parallel_size=3", 1, "must divide the model's KV heads (16)"),
        ("--gpus H200 --output /no/such/folder.yaml", 1, "cannot be written"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, options, status, cause):
    assert cause in plan(described(tmp_path, DENSE), options, status)


def test_glm_gets_the_template_setting_that_agents_need_and_auto_pins_nothing(tmp_path):
    model = described(tmp_path, glm_config("rank", layers=1) | dict(n_routed_experts=8))
    pins = (
        "--set kv_cache_dtype=fp8 --set decode_context_parallel_size=auto --set default_chat_template_kwargs={a:\\ 1}"
    )
    args = yaml.safe_load(plan(model, f"--gpus H200 {pins} --json")["serve_config"])["applications"][0]["args"]
    assert args["default_chat_template_kwargs"] == {"clear_thinking": False, "a": 1}
    assert args["decode_context_parallel_size"] == 1


def test_a_file_given_for_the_model_is_refused(tmp_path):
    assert "give the folder" in plan(described(tmp_path, DENSE) + "/config.json", "--gpus H200", status=1)


@pytest.mark.long
def test_its_config_serves(draftable, tmp_path):
    file = tmp_path / "serve.yaml"
    pins = "--set tensor_parallel_size=2 --set served_model_name=m --set device=auto --set ranks_per_gpu=2"
    plan(draftable, f"--gpus 2xH200 --context 1k {pins} --output {file}")
    with cluster() as server:
        server.add_node()
        server.run_config(yaml.safe_load(file.read_text()))
        server.await_health()
        assert complete(connect(server), random_ids(100), 8).usage.completion_tokens == 8


@published
@pytest.mark.long
@pytest.mark.parametrize("name", ["GLM-5.2-FP8", "GLM-5.2-NVFP4"])
def test_published_configs_give_their_checkpoints_shapes_and_formats(name):
    def layout(checkpoint):
        kept = ((n, x) for n, x in checkpoint.items() if not n.endswith("input_scale"))
        return {n: (x.shape, x.dtype if x.dtype in ("U8", "F8_E4M3") else "plain") for n, x in kept}

    assert layout(read_outline(Config(model=str(PUBLISHED / name))).checkpoint) == layout(
        listed_layout(PUBLISHED / name)
    )


@pytest.mark.long
def test_glm_5_2_fp8_fits_eight_h200_and_not_eight_h100(tmp_path):
    model, asked = described(tmp_path, glm_config("rank", layers=78, ranks=8)), "--agents 15 --context 128k --json"
    best = plan(model, f"--gpus 8xH200 {asked}")["recommended"]
    assert list(best.values())[:4] == [8, 4, "fp8", 1]
    assert plan(model, f"--gpus 8xH100 {asked}", status=1)["would_fit"] == ["--gpus 16xH100", "--gpus 8xH200"]
