"""What is settled or refused before a rank loads anything: the revision, the disk, the driver and an update."""

import os
import shutil
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pynvml
import pytest
import torch
from typer.testing import CliRunner

import braid
from braid.cli import app
from braid.comm.world import World
from braid.config import Config, ConfigError
from braid.deployments import app as serve_app
from braid.deployments import update
from braid.deployments.wire import model_version_of
from braid.files import checkpoint_folder, pin_revision
from braid.placement.ranks import assign_ranks, local_locations
from braid.workers import preflight
from braid.workers.rank import bind_device
from braid.workers.startup import find_model
from tests.make_checkpoint import write_checkpoint
from tests.serving.hub import local_hub


def version(folder, text):
    folder.mkdir()
    (folder / "config.json").write_text(text)
    (folder / "model.safetensors").write_text(text * 100_000)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(version(tmp_path / "first", "1")) as hub:
        download = partial(huggingface_hub.snapshot_download, endpoint=hub.url, cache_dir=tmp_path / "cache")
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield hub


def test_a_push_after_deployment_reaches_no_process_of_it(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(serve_app, "check_update", lambda config: None)
    monkeypatch.setattr(serve_app, "bind", lambda config: config)
    deployed = serve_app.build_app({"model": "org/tiny"})
    pushed = hub.push(version(tmp_path / "second", "2"))
    assert (checkpoint_folder(deployed, weights=True) / "model.safetensors").read_text()[0] == "1"
    assert pin_revision(deployed) == deployed and pin_revision(Config(model="org/tiny")).revision == pushed


def test_weights_that_are_overwritten_after_deployment_reach_no_process_of_it(tmp_path):
    def find(config):
        return find_model(config, World(torch.device("cpu")))

    folder = write_checkpoint("tiny", tmp_path / "model", layers=1)
    deployed = pin_revision(Config(model=str(folder)))
    on_another_node = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    find(deployed.model_copy(update={"model": str(on_another_node)}))

    write_checkpoint("tiny", folder, layers=1, seed=1)
    with pytest.raises(ConfigError, match=r"not those that the model was deployed with.*another `revision`"):
        find(deployed)
    updated = pin_revision(Config(model=str(folder), revision="second"))
    find(updated)
    assert model_version_of("braid", updated) != model_version_of("braid", deployed)


def test_a_node_without_the_weights_can_deploy_a_folder(tmp_path):
    assert pin_revision(Config(model=str(tmp_path))) == Config(model=str(tmp_path))


def test_a_disk_that_never_answers_does_not_hang_a_deployment(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    config = Config(model=str(tmp_path), startup_timeout_s=0.05)
    assert pin_revision(config) == config


def test_settings_that_are_rolled_back_keep_their_commit_while_a_server_runs(hub, tmp_path, monkeypatch):
    store, actors, config = {}, [], Config(model="org/tiny")
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.util.list_named_actors", lambda all_namespaces: actors)
    monkeypatch.setattr(update, "_internal_kv_get", store.get)
    monkeypatch.setattr(update, "_internal_kv_put", lambda key, value, overwrite: store.update({key: value.encode()}))
    deployed = update.pin_for_cluster(config)
    actors.append({"name": "SERVE_REPLICA::braid#Ingress#1"})
    pushed = hub.push(version(tmp_path / "second", "2"))
    assert update.pin_for_cluster(config) == deployed
    assert update.pin_for_cluster(Config(model="org/tiny", max_num_seqs=2)).revision == pushed
    actors.clear()
    assert update.pin_for_cluster(config).revision == pushed


def test_only_the_weights_get_a_progress_bar(hub, capsys):
    checkpoint_folder(Config(model="org/tiny"), weights=False)
    assert not capsys.readouterr().err
    checkpoint_folder(Config(model="org/tiny"), weights=True)
    shown = capsys.readouterr().err
    assert "100%" in shown and "dry-run" not in shown


def test_a_download_that_the_disk_cannot_hold_is_refused_before_it_begins(hub, tmp_path, monkeypatch):
    disk, config = SimpleNamespace(free=90_000), Config(model="org/tiny")
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    folder = checkpoint_folder(config, weights=False)
    with pytest.raises(ConfigError, match=f"the disk of {tmp_path}/cache .* HF_HOME"):
        checkpoint_folder(config, weights=True)
    assert not (folder / "model.safetensors").exists()
    (folder.parents[1] / "blobs/begun.incomplete").write_bytes(os.urandom(20_000))  # As another rank would leave it.
    checkpoint_folder(config, weights=True)
    disk.free = 0
    assert (checkpoint_folder(config, weights=True) / "model.safetensors").exists()


@pytest.fixture
def old_driver(monkeypatch):
    """A stand-in for NVML, under a build of torch for CUDA 13."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "570.86")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12080)
    monkeypatch.setattr(preflight, "_cuda_of_torch", lambda: 13)


def test_an_old_driver_is_refused_by_name(old_driver, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"driver 570\.86 .* Install driver 580 or later"):
        braid.Engine(tmp_path)
    file = tmp_path / "config.yaml"
    file.write_text(f"applications: [{{import_path: 'braid.deployments:build_app', args: {{model: '{tmp_path}'}}}}]")
    result = CliRunner().invoke(app, ["check", str(file)])
    assert result.exit_code and "driver 570.86" in result.stderr
    preflight.check_driver(Config(model="m", device="cpu"))
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 13000)  # With a compatibility package.
    preflight.check_driver(Config(model="m"))


def test_the_release_of_cuda_is_read_without_importing_torch():
    assert preflight._cuda_of_torch() == int((torch.version.cuda or "0").partition(".")[0])


def test_a_gpu_that_cuda_cannot_open_is_not_replaced_by_the_cpu(monkeypatch):
    def refuse(_):
        raise RuntimeError("Error 802: system not yet initialized")

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    config = Config(model="m")
    with pytest.raises(ConfigError, match=r"CUDA cannot use GPU 0 .* Error 802"):
        bind_device(config, *assign_ranks(config, local_locations(config)))


def test_args_that_the_checkpoint_cannot_take_are_refused_while_the_application_is_built(shallow):
    with pytest.raises(ConfigError, match=r"^max_model_len"):
        serve_app.build_app({"model": str(shallow), "max_model_len": 10**9})
