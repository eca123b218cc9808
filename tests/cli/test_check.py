import codecs
import json
import re
import shutil
from functools import partial
from unittest.mock import call, patch

import pytest
import torch
import yaml
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

from braid.cli import app
from braid.cli.check import comparisons, node
from braid.cli.check.exercise import check_rank
from braid.cli.check.serve_file import read_serve_file
from braid.cli.outline import read_outline
from braid.comm.world import World
from braid.config import Config, ConfigError
from braid.ops.table import Ops
from braid.workers import startup
from tests.checkpoints import FAMILIES, SIZES
from tests.make_checkpoint import glm_config
from tests.serving.server import ROOT

GPU = torch.cuda.is_available()
SMALL = dict(max_num_seqs=3, max_num_batched_tokens=32, max_model_len=32, num_speculative_tokens=2)
FILE = """\
http_options: {host: 127.0.0.1, port: 8000}
applications:
- name: braid
  import_path: braid.deployments:build_app
  args:
    model: some/model
    max_model_len: 131072
    tensor_parallel_size: 2
"""
SERVICE = "spec:\n  serveConfigV2: |\n    " + FILE.replace("\n", "\n    ")
MANIFEST = f"kind: Secret\n---\n{SERVICE}\n---\n"


def saved(folder, data):
    (folder / "serve.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / "serve.yaml"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "  \n\n").rstrip(),
        FILE.replace("131072", "128k"),
        FILE.replace("131072", "'128K'"),
        SERVICE,
        MANIFEST,
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, data):
    wanted = Config(model="some/model", max_model_len=131072, tensor_parallel_size=2)
    assert read_serve_file(saved(tmp_path, data)) == {"braid": wanted}


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (FILE.replace("131072", "131,072"), "line 7: max_model_len: Input should be a valid integer"),
        (FILE.replace("tensor_parallel_size", "tp"), "line 8: tp: unknown key"),
        (FILE.replace("port", "prot", 1), "line 1: prot: unknown key, which Serve would ignore"),
        (FILE.replace("8000", "high"), "line 1: port: Input should be a valid integer"),
        (FILE.replace("    model: some/model\n", ""), "line 5: args: model: Field required"),
        (FILE + "    decode_context_parallel_size: 4", "line 9: decode_context_parallel_size.*must divide"),
        (FILE + "\n    max_model_len: 8", "line 10: max_model_len: it was already given on line 7"),
        (FILE + "    api_key: hunter2", "line 9: api_key: api_key is refused.* set api_key_file$"),
        (FILE + "    api_key_file:", "line 9: api_key_file: it is blank"),
        (FILE + "  deployments: [{name: ingress}]", "line 9: name: use Ingress or Replica"),
        (FILE + "  deployments: [{name: Replica, num_replicas: 2}]", "line 9: num_replicas: .*min_replicas"),
        (FILE + "  deployments: [{name: Ingress, user_config: {}}]", "line 9: user_config: .*under args"),
        (FILE + "  deployments: [{name: Replica, max_replicas_per_node: 1}]", "line 9: max_replicas_per_node"),
        (FILE + "  deployments: [{name: Replica, placement_group_bundles: [{GPU: 2}]}]", "line 9: .* the 2 ranks"),
        (FILE.replace("    max", "\tmax"), "line 7: found character"),
        (FILE.replace("model: ", "model:\xa0"), "line 7: .*Line 6 has a no-break space"),
        (FILE.replace("some", "so\x00me"), r"line 6: YAML does not allow the character U\+0000"),
        (FILE.replace("braid.dep", "other.dep"), "line 2: applications: none has import_path"),
        (FILE.replace("some", "café").encode("latin-1"), "line 6: it is not UTF-8"),
        (FILE.encode("utf-16"), "line 1: it is not UTF-8"),
        (SERVICE.replace("model:", "modle:"), "line 8: modle"),
        (MANIFEST.replace("model:", "modle:"), "line 10: modle"),
        (FILE + "---\n" + FILE, "line 10: a second document"),
        ("x-a: &a {tp: 2}\n" + FILE + "    <<: *a", "line 6: args: tp: unknown key"),
        ("x-a: &a {dtype: half}\n" + FILE + "    <<: *a", "line 6: args: dtype: Input should be"),
        (FILE + "    num_speculative_tokens: on", "line 9: num_speculative_tokens: it is not a switch"),
        (
            FILE + "    override_generation_config: {temprature: 1}",
            "line 9: override_generation_config.*not temprature",
        ),
        ("", "line 1: a Serve config is a mapping"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, data, fault):
    with pytest.raises(ConfigError, match=f"serve.yaml, {fault}"):
        read_serve_file(saved(tmp_path, data))


def test_every_shipped_config_reads():
    assert all(read_serve_file(file) for file in [ROOT / "serve_config.yaml", *ROOT.glob("examples/*.yaml")])


def check(folder, *options, **args):
    fields = yaml.safe_load(FILE)
    fields["applications"][0]["args"] = args
    result = CliRunner().invoke(app, ["check", str(saved(folder, yaml.dump(fields))), *options], catch_exceptions=False)
    return result.exit_code, result


@pytest.mark.long
def test_two_ranks_pass_with_their_exchanges(tiny, tmp_path):
    split = dict(tensor_parallel_size=2, decode_context_parallel_size=2, ranks_per_gpu=2)
    status, result = check(tmp_path, "--json", model=str(tiny), **SMALL, **split)
    report = json.loads(result.stdout)
    assert status == 0 and report["ok"], result.output
    names = " ".join(each["name"] for each in report["applications"]["braid"]["comparisons"])
    assert all(name in names for name in ("TP sum by", "DCP exchange by", "index_merge", "argmax_tokens", "tokens"))
    assert ("NO KERNEL" in result.stdout) != GPU


def test_settings_that_the_model_or_the_machine_refuses_fail(tiny, tmp_path):
    status, result = check(tmp_path, "--config-only", model=str(tiny), tensor_parallel_size=3)
    assert status == 1 and "tensor_parallel_size (3) does not divide" in result.stderr
    args = dict(model=str(tiny), device="cuda", tensor_parallel_size=8, api_key_file=str(tmp_path / "keys"))
    assert check(tmp_path, "--config-only", **args)[0] == 0
    if torch.cuda.device_count() < 8:
        status, result = check(tmp_path, **args)
        assert status == 1 and "api_key_file" in result.stderr and "8 ranks need as many GPUs" in result.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"device": "cuda", "max_model_len": 1024, "kv_cache_tokens": 512}, "does not fit in a KV pool of 512"),
        ({"override_generation_config": {"temperature": 5}}, "override_generation_config"),
    ],
)
def test_what_no_machine_could_start_is_refused_on_any(tiny, tmp_path, args, cause):
    status, result = check(tmp_path, "--config-only", model=str(tiny), **args)
    assert status == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        *((name, f"files: {name} cannot be written") for name in ("kernel_cache_dir", "profile_dir", "recording_dir")),
        ("kv_offload_gb", r"host memory: kv_offload_gb \(1e\+06\) is too high"),
        ("model", "files: the shard model-00001.* is missing"),
    ],
)
def test_what_would_stop_the_server_or_its_recording_fails(monkeypatch, tiny, tmp_path, setting, cause):
    monkeypatch.setattr(node, "_compare", lambda *_: "left out")
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    sound = dict(model=str(tiny), device="cpu", kv_offload_gb=0.01, recording_dir=str(tmp_path / "new/er"), **SMALL)
    wrong = dict(model=str(bare), kv_offload_gb=1e6).get(setting, str(bare / "config.json/below"))
    assert check(tmp_path, **sound)[0] == 0 and not (tmp_path / "new").exists()
    status, result = check(tmp_path, **sound | {setting: wrong})
    assert status == 1 and re.search(cause, result.stderr), result.stderr
    assert ("NO TENSOR" in result.stdout) == (setting == "model")


def spoil(kernel, *args, **options):
    """One row of the first result, or else of what it wrote: a tenth too large, or one too many."""
    result = kernel(*args, **options)
    written = [arg for arg in args if isinstance(arg, comparisons.WRITTEN)] or [args[0][1:]] if result is None else None
    first = getattr(result, "write_at", None) if hasattr(result, "write_at") else tree_leaves(written or result)[0]
    if not first.is_meta:
        row = first[-1 if written else 0]
        row.copy_(row.float() * 1.1 if row.is_floating_point() else row ^ 1)
    return result


def failures(monkeypatch, config, wrong):
    """The names that fail and all names, once `wrong` has had the chosen ops."""
    select = startup.select_ops
    monkeypatch.setattr(startup, "select_ops", lambda *args, **named: wrong(ops := select(*args, **named)) or ops)
    monkeypatch.setattr(node, "on_ranks", lambda config, work: work(World(torch.device(config.device))))
    report = node.CheckReport()
    with patch("braid.cli.check.exercise.faulthandler") as timer:
        passed = report.attempt("ops", partial(node._compare, config, read_outline(config), report))
    assert timer.mock_calls[-1] == call.cancel_dump_traceback_later()  # Left running, it would end the process.
    failed = {each["name"] for each in report.comparisons if not each["ok"]}
    assert passed == (not failed) and all(name in report.steps[0]["detail"] for name in failed), report.steps
    return failed, {each["name"] for each in report.comparisons}


def model(folder, name, **settings):
    fields = glm_config("rank" if GPU else "tiny", layers=4)
    if name != "glm":
        fields = dict(model_type=name, rms_norm_eps=1e-5, rope_theta=1e4) | SIZES | FAMILIES[name]
    if name == "qwen3_5_moe":
        fields |= dict(hidden_size=128, moe_intermediate_size=64, shared_expert_intermediate_size=64)
        fields["quantization_config"] = dict(quant_method="modelopt", quant_algo="NVFP4")
    (folder / "config.json").write_text(json.dumps(fields))
    return Config(model=str(folder), device="cuda" if GPU else "cpu", **SMALL, **settings)


def test_one_kernel_that_drops_a_key_fails_alone(monkeypatch, tmp_path):
    def wrong(ops):
        kernel, pick_tokens = ops.sparse_mla, ops.pick_tokens

        def unwritten(candidates, received, rounds, state):
            """No fault: the kernel leaves in a padding row's record whatever the memory held."""
            tokens, records = pick_tokens(candidates, received, rounds, state)
            return tokens, records.masked_fill(rounds.slots[:, None] == 0, -1)  # NaN, as a float.

        ops.pick_tokens = unwritten
        ops.sparse_mla = lambda q, cache, keys, *rest: kernel(
            q, cache, keys._replace(counts=keys.counts - (keys.counts > 1).int()), *rest
        )

    failed, names = failures(monkeypatch, model(tmp_path, "glm"), wrong)
    assert failed == {"sparse_mla"} and len(names) > 15


@pytest.mark.parametrize(
    "family", ["glm", "qwen3_5_moe", "glm4_moe", "deepseek_v3", pytest.param("glm5_next", marks=pytest.mark.long)]
)
def test_every_op_fails_when_one_row_is_wrong(monkeypatch, tmp_path, family):
    def wrong(ops):
        for name, member in vars(Ops).items():
            if isinstance(member, staticmethod) and name not in (*comparisons.SAMPLING_OPS[:-2], "move_rows"):
                setattr(ops, name, partial(spoil, getattr(ops, name)))
        ops.move_rows = lambda *args, **options: None

    failed, names = failures(monkeypatch, model(tmp_path, family, kv_offload_gb=1), wrong)
    assert failed == names and len(names) > 10


def lose_a_message(config, outline, world):
    """The device's collectives, but not the host's, hear nothing from the last rank."""
    library = world.tp.collectives

    class Lossy:
        name = library.name

        def __getattr__(self, call):
            def lossy(*arguments):
                sent = arguments[-1] if isinstance(arguments[-1], torch.Tensor) else arguments[-1][0].x
                if world.tp.rank == 1 and sent.numel() > 4000:
                    sent.zero_()
                getattr(library, call)(*arguments)

            return lossy

    world.tp.collectives = Lossy()
    return check_rank(config, outline, world)


@pytest.mark.long
def test_a_communicator_that_loses_a_message_fails(monkeypatch, tiny):
    split = dict(tensor_parallel_size=2, decode_context_parallel_size=2)
    monkeypatch.setattr(node, "check_rank", lose_a_message)
    report = node.check(Config(model=str(tiny), device="cpu", **SMALL, **split), run=True)
    assert re.search("differ.*TP sum by gloo; DCP exchange by gloo", report.steps[-1]["detail"])
