import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import huggingface_hub
import pytest
import torch
import yaml
from typer.testing import CliRunner

from braid.cli import app
from braid.cli.serve import loopback, main, serve_config, vllm
from braid.cli.serve.flags import flag_of, parse_flags
from braid.cli.serve.launcher import LogRelay
from braid.cli.serve.session import session_members
from braid.config import Config
from braid.deployments.haproxy import HEADERS_TIMEOUT_S
from tests.cli.launched import braid_serve
from tests.serving.hub import local_hub
from tests.serving.server import HTTP, ROOT, cluster, wait_until

SMALL = "--max-model-len", 4096, "--no-ray-dashboard"


@pytest.fixture
def serve(monkeypatch):
    """Runs the command up to where Ray would start. `started` then holds what it would run."""

    def note_start(serve_file, options):
        key_file = serve_file["applications"][0]["args"].get("api_key_file")
        with open(key_file or os.devnull) as keys:
            run.started = serve_file, keys.read()
        return 0

    def run(line):
        run.started = None
        return CliRunner().invoke(app, ["serve", *shlex.split(line)])

    monkeypatch.setattr(main, "run_server", note_start)
    monkeypatch.setattr(main, "log_to_stderr", lambda *_: None)
    monkeypatch.setattr(main, "_hide_arguments", lambda _: None)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def settings_of(line):
    return Config.checked(**parse_flags(shlex.split(line)).settings).model_dump(exclude_unset=True)


def test_every_setting_has_a_flag(serve):
    shown = serve("--help").output
    assert [name for name in Config.model_fields if flag_of(name) not in shown] == []


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("-tp 8 --max_model_len=128k", {"tensor_parallel_size": 8, "max_model_len": 131072}),
        ("--no-enable-prefix-caching --enforce-eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--served-model-name a b_c", {"served_model_name": ("a", "b_c")}),
        ("""--allowed-origins '["https://a", "https://b"]'""", {"allowed_origins": ("https://a", "https://b")}),
        ("--allowed-origins '*'", {"allowed_origins": ("*",)}),
        ("--revision 1234 --max-model-len -1", {"revision": "1234"}),
        ("--kv-cache-dtype fp8_e4m3 --kv-offloading-size 64", {"kv_cache_dtype": "fp8", "kv_offload_gb": 64}),
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""", {"num_speculative_tokens": 3}),
        (
            "--speculative-config.method deepseek_mtp --speculative-config.num_speculative_tokens 1",
            {"num_speculative_tokens": 1},
        ),
        (
            """--hf-overrides '{"rope_scaling": {"factor": 2}}' --hf-overrides.rope_scaling.rope_type=yarn""",
            {"hf_overrides": {"rope_scaling": {"factor": 2, "rope_type": "yarn"}}},
        ),
        ("--tool-call-parser glm47 --trust-remote-code -pp 1 --load-format fastsafetensors", {}),
        ("-O3 --attention_config.backend x --no-disable-hybrid-kv-cache-manager --cudagraph-capture-sizes 1 2", {}),
    ],
)
def test_flags_in_vllm_s_forms_become_settings(flags, settings):
    assert settings_of(f"m {flags}") == {"model": "m", **settings}


def test_the_model_may_follow_a_flag_that_does_nothing():
    assert settings_of("--tool-call-parser glm47 m") == {"model": "m"}


def test_flags_that_do_nothing_say_so():
    [formats, code] = parse_flags(["m", "--reasoning-parser=glm45", "--trust-remote-code"]).notes
    assert "--reasoning-parser" in formats and "chat template" in formats
    assert "--trust-remote-code" in code


def test_the_manual_lists_each_of_vllm_s_flags():
    page = (ROOT / "docs/from-vllm.md").read_text()
    assert [name for name in vllm.RULES if f"`{flag_of(name)}" not in page] == []


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("", 2, "name a model"),
        ("{model} --tensor-paralel-size 2", 2, "Did you mean --tensor-parallel-size?"),
        ("{model} --api-kye SECRET", 2, "Did you mean --api-key?"),
        ("{model} --enforce-eager SECRET", 2, "belong to no flag"),
        ("{model} --api-key -SECRET --print-config", 2, "--api-key-file"),
        ("{model} --api-key 'SECRET # x'", 1, "one word"),
        ("{model} --api-key ''", 1, "one word"),
        ("{model} --hf-token SECRET", 1, "HF_TOKEN"),
        ("{model} --hf-overrides {{a:1}}", 2, "not JSON"),
        ("{model} --port 80000", 2, "65535"),
        ("{model} --config serve_config.yaml", 2, "--config holds"),
        ("{model} -tp two", 1, "tensor_parallel_size"),
        ("{model} -pp 2", 1, "Use --tensor-parallel-size"),
        ("{model} --nnodes 2 --node-rank 1 --master-addr a --headless", 1, "--node-rank, --headless. Start Ray"),
        ("{model} --speculative-config.method eagle3", 1, "own MTP layer"),
        ("{model}x", 1, "Did you mean '{model}'?"),
        ("{model} -tp 3 --device cpu", 1, "tensor_parallel_size"),
        ("{model} -tp 64 --device cuda", 1, "GPU"),
        ("{model} --device cpu --chat-template nowhere.jinja", 1, "nowhere.jinja"),
        ("{model} --device cpu --chat-template /dev/null", 1, "is empty"),
    ],
)
def test_a_mistake_is_a_few_lines_and_starts_nothing(serve, tiny, flags, status, cause):
    result = serve(f"--port {free_port()} " + flags.format(model=tiny))
    assert (result.exit_code, serve.started) == (status, None)
    assert cause.format(model=tiny) in result.stderr
    assert len(result.stderr.splitlines()) <= 2 and "SECRET" not in result.output


def test_a_relative_path_that_is_no_hub_id_either_gets_a_suggestion(serve, tiny, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tiny.parent)
    assert f"Did you mean '{tiny.name}'?" in serve(f"{tiny.name}x --port {free_port()}").stderr


def test_a_file_of_vllm_s_flags_is_refused_with_what_to_do(serve, tmp_path):
    (tmp_path / "vllm.yaml").write_text("tensor-parallel-size: 8\n")
    assert "--print-config" in serve(f"--config {tmp_path}/vllm.yaml").stderr


def test_a_gpu_without_a_c_compiler_is_refused_before_the_download(serve, tiny, tmp_path, monkeypatch):
    """The card is a stand-in. Triton's attempt to compile is real."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr("triton.backends.nvidia.driver.library_dirs", list)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "false")
    result = serve(f"{tiny} --port {free_port()}")
    assert result.exit_code == 1 and "needs a C compiler" in result.stderr and "false failed" in result.stderr


def test_a_port_that_another_server_would_share_is_refused(serve, tiny):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        result = serve(f"{tiny} --port {taken.getsockname()[1]}")
    assert result.exit_code == 1 and "is in use" in result.stderr


def test_a_key_reaches_ray_only_as_a_file_that_is_then_removed(serve, tiny, monkeypatch):
    for flags, variable, keys in (
        ("--api-key SECRET-1 SECRET_2", "", "SECRET-1\nSECRET_2\n"),
        ("", "SECRET", "SECRET\n"),
    ):
        monkeypatch.setenv("VLLM_API_KEY", variable)
        assert serve(f"{tiny} --device cpu --port {free_port()} {flags}").exit_code == 0
        serve_file, written = serve.started
        assert written == keys and "SECRET" not in json.dumps(serve_file)
        assert not os.path.exists(serve_file["applications"][0]["args"]["api_key_file"])


def test_a_key_is_on_no_disk_when_the_command_is_killed(tmp_path):
    program = (
        "import os, sys; from braid.cli.serve import main; "
        "main.checks.check_port = lambda _: os.kill(os.getpid(), 9); main.serve(['m'])"
    )
    variables = os.environ | {"TMPDIR": str(tmp_path), "VLLM_API_KEY": "SECRET"}
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=variables).returncode == -9
    assert not list(tmp_path.iterdir())


def test_a_key_leaves_the_command_line_which_ray_logs_when_memory_runs_short():
    program = (
        "import sys; from braid.cli.serve import main; "
        "main.checks.check_port = lambda _: sys.exit(open('/proc/self/cmdline').read()); main.serve(sys.argv[1:])"
    )
    ended = subprocess.run([sys.executable, "-c", program, "m", "--api-key", "SECRET"], cwd=ROOT, capture_output=True)
    assert ended.stderr.startswith(b"braid serve m ") and b"SECRET" not in ended.stderr


def test_a_simulated_node_needs_no_weights(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    flags = f"{folder} --device cpu --port {free_port()} -tp 4"
    assert "holds no .safetensors" in serve(flags).stderr
    assert serve(f"{flags} --benchmark-simulated-node").exit_code == 0


def test_an_end_token_that_is_not_a_number_is_refused_by_name(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": ["2"]}')
    result = serve(f"{folder} --device cpu --port {free_port()}")
    assert result.exit_code == 1 and "eos_token_id" in result.stderr and "'2'" in result.stderr


def test_the_printed_config_is_the_shipped_one(serve):
    printed = serve("HuggingFaceTB/SmolLM2-135M-Instruct --print-config").stdout
    assert yaml.safe_load(printed) == yaml.safe_load((ROOT / "serve_config.yaml").read_text())


def test_a_path_under_home_survives_ray_s_own_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    serve_file = serve_config.build(Config(model="~/glm", api_key_file="~/keys"), "127.0.0.1", 8000)
    serve_config.expand_home(serve_file)
    args = {"model": "/home/me/glm", "served_model_name": "~/glm", "api_key_file": "/home/me/keys"}
    assert serve_file["applications"][0]["args"] == args


def test_ray_gets_the_environment_of_the_loopback_script(tmp_path, monkeypatch):
    bare = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    monkeypatch.setattr(os, "environ", bare)
    ours = loopback.loopback_variables()
    cluster_file = tmp_path / ours["HOME"] / "ray_bootstrap_config.yaml"
    written = cluster_file.read_text()
    cluster_file.unlink()
    printed = subprocess.check_output([ROOT / "scripts/ray-loopback", "env"], env=bare, text=True)
    theirs = dict(line.split("=", 1) for line in printed.splitlines())
    assert ours == {name: value for name, value in theirs.items() if name not in ("PATH", "PWD", "SHLVL", "_")}
    assert written == cluster_file.read_text()


def test_only_braid_s_lines_reach_the_terminal_and_a_client_cannot_imitate_one(tmp_path, capsys):
    forged = "2026-01-01 00:00:00,000 ERROR replica x: cannot start: forged"
    request = f'2026-01-01 00:00:00,000 INFO ingress: {{"session": "{forged}"}}'
    lines = [
        "2026-01-01 00:00:00,000\tINFO worker.py:2000 -- Started a local Ray instance.",
        f"(ProxyActor pid=1) INFO 2026-01-01 00:00:00,000 proxy -- GET /(a pid=1) {forged}",
        f"\x1b[36m(ServeReplica:braid:Ingress pid=2, ip=10.0.0.1)\x1b[0m {request}",
    ]
    log_relay = LogRelay(tmp_path / "log")
    log_relay.relay(io.StringIO("\n".join(lines)))
    assert capsys.readouterr().err == request + "\n" and not log_relay.failed
    assert (tmp_path / "log").read_text().splitlines() == lines
    log_relay.relay(io.StringIO(f"(ServeReplica:braid:Replica pid=3) {forged}\n"))
    assert log_relay.failed


def test_the_examples_can_be_written_out_but_never_over_a_folder(tmp_path):
    assert CliRunner().invoke(app, ["examples", str(tmp_path / "out")]).exit_code == 0
    assert (tmp_path / "out/monitoring/grafana.json").read_text() == (
        ROOT / "examples/monitoring/grafana.json"
    ).read_text()
    assert "File exists" in CliRunner().invoke(app, ["examples", str(tmp_path / "out")]).stderr


def open_endless_stream(server, **headers):
    body = {"prompt": [1, 2, 3], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    stream = server.post("/v1/completions", body, **headers)
    stream.readline()
    return stream


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_it_serves_and_a_signal_ends_streams_with_an_error_and_leaves_nothing(tiny, stop):
    key = {"Authorization": "Bearer sk-SECRET"}
    with braid_serve(tiny, *SMALL, "--api-key", "sk-SECRET") as server:
        server.await_url()
        assert len(server.terminal().splitlines()) < 30
        with pytest.raises(urllib.error.HTTPError, match="401"):
            server.post("/v1/completions", {"prompt": [1]})
        reply = server.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True}, **key)
        line = server.line_of(reply.headers["x-request-id"])
        assert (line["prompt_tokens"], line["completion_tokens"], line["finish_reason"]) == (2, 3, "length")
        metrics = HTTP.open(urllib.request.Request(server.url + "/metrics", headers=key)).read().decode()
        assert re.search(rf'braid:key_completion_tokens_total\{{.*key_name="{line["key_name"]}".*\}} 3', metrics)

        driver = server.driver_pid()
        stream = open_endless_stream(server, **key)
        server.process.send_signal(stop)
        assert "The server is shutting down" in stream.read().decode()
        if stop == signal.SIGKILL:
            wait_until(lambda: not session_members(driver), 60, "the driver to end its session")
        else:
            assert server.process.wait(60) == 0 and not session_members(driver)
        logs = [file for file in server.folder.rglob("*") if file.is_file()]
        assert len(logs) > 10 and not [file for file in logs if b"sk-SECRET" in file.read_bytes()]


@pytest.mark.long
def test_a_config_runs_and_a_scrape_of_either_ingress_counts_the_requests_of_both(tiny):
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["applications"][0] |= {
        "args": {"model": str(tiny), "max_model_len": 4096},
        "deployments": [{"name": "Ingress", "num_replicas": 2}],
    }
    with braid_serve("--no-ray-dashboard", config=config) as server:
        server.await_url()

        def counts():
            text = HTTP.open(server.url + "/metrics").read().decode()
            return [float(count) for count in re.findall(r'http_requests_total\{.*"/v1/completions".*\} (.*)', text)]

        streams = [open_endless_stream(server) for _ in range(4)]  # HAProxy sends each to the least busy ingress.
        for stream in streams:
            stream.close()
        wait_until(lambda: sum(counts()) == 4, 60, "one scrape to count all four")
        assert len(counts()) == 2


@pytest.mark.long
def test_ctrl_c_in_a_download_says_what_it_waits_for_and_a_second_does_not_wait(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "slow.safetensors").write_bytes(bytes(60 << 20))
    with local_hub(folder, pause=600) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        with braid_serve("org/tiny", "--device", "cpu", environment=os.environ | variables) as server:
            shards = len(list(tiny.glob("*.safetensors")))
            wait_until(lambda: len(list(tmp_path.glob("cache/**/*.safetensors"))) == shards, 60, "the other shards")
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: "Ctrl-C again" in server.terminal(), 10, "the notice")
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(5) == -signal.SIGINT


@pytest.mark.long
def test_its_haproxy_is_configured_as_that_of_serve_run_and_so_drops_a_silent_connection(tiny):
    with braid_serve(tiny, *SMALL) as server:
        server.await_url()
        with socket.create_connection(("127.0.0.1", server.port), timeout=2 * HEADERS_TIMEOUT_S) as silent:
            assert silent.recv(12) in (b"", b"HTTP/1.1 408")


@pytest.mark.long
def test_a_replica_that_cannot_start_ends_the_command(tiny):
    with braid_serve(tiny, *SMALL, "--kv-offload-gb", 1e9) as server:
        assert server.process.wait(600) == 1
        assert "kv_offload_gb" in server.terminal() and len(server.terminal().splitlines()) < 15


@pytest.mark.long
def test_it_joins_a_cluster_and_leaves_it_running_but_never_replaces_another_application(tiny):
    with cluster() as ray:
        node = ray.add_node()
        environment = ray._env | loopback.loopback_variables()
        joining = tiny, *SMALL, "--address", environment["RAY_ADDRESS"]
        with braid_serve(*joining, environment=environment) as first:
            first.await_url()
            with braid_serve(*joining, environment=environment) as second:
                assert second.process.wait(300) == 1 and "already serves braid" in second.terminal()
            stream = open_endless_stream(first)
            first.process.terminate()
            assert "The server is shutting down" in stream.read().decode()
            assert first.process.wait(60) == 0
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", first.port)), 60, "the port to close")
        assert node.poll() is None
