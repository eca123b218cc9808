import json
import math
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from braid.config import Config
from braid.deployments.app import bind
from tests.serving.clients import TINY, complete, connect, random_ids
from tests.serving.server import HTTP, ROOT, cluster, free_ports, patched_replica, wait_until

MONITORING = ROOT / "examples/monitoring"
A_CARD = """
from types import SimpleNamespace
from braid.workers import nvml, rank
values = {"memory_used_bytes": 1e9, "memory_total_bytes": 8e10, "utilization": 0.5, "power_watts": 300.0}
reading = nvml.Reading("GPU-0", values, dict.fromkeys(nvml.THROTTLES, False))
rank.open_monitor = lambda device: SimpleNamespace(read=lambda: reading)
"""


@pytest.mark.parametrize(
    "file", [ROOT / "serve_config.yaml", *sorted(ROOT.glob("examples/*.yaml"))], ids=lambda f: f.name
)
def test_a_shipped_config_builds(file):
    config = yaml.safe_load(file.read_text())
    if "spec" in config:
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    applications = ServeDeploySchema.model_validate(config).applications
    assert applications
    for application in applications:
        assert application.import_path == "braid.deployments:build_app"
        assert {each.name for each in application.deployments} <= {"Ingress", "Replica"}
        for each in application.deployments:  # Serve replaces the whole of this setting.
            assert not isinstance(each.autoscaling_config, dict) or "policy" in each.autoscaling_config
        bind(Config.checked(**application.args))


def assert_an_evicted_prefix_returns(server):
    client = connect(server)
    prompts = (random_ids(400, n) for n in (0, 0, 1, 2, 3, 0))
    _, warm, *_, restored = (complete(client, prompt, 20, seed=1, logprobs=3) for prompt in prompts)
    assert (restored.choices, restored.usage) == (warm.choices, warm.usage)
    wait_until(lambda: server.metric("braid:kv_restored_tokens_total") == 384, 10, "the restore to be counted")
    assert server.metric("braid:kv_offloaded_tokens_total") == 4 * 384


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on PATH")
def test_every_panel_gets_data_from_prometheus_and_ray_has_the_same_series(shallow, tmp_path):
    """The card is a stand-in: tests/gpu/test_nvml.py reads a real one."""
    [port] = free_ports(1)

    def ask(route, **query):
        try:
            return json.load(HTTP.open(f"http://127.0.0.1:{port}/api/v1/{route}?{urlencode(query)}"))["data"]
        except OSError:
            return {}

    def has_data(query):
        rows = ask("query", query=query.replace("$__rate_interval", "1m")).get("result")
        return rows and all(math.isfinite(float(row["value"][1])) for row in rows)

    def series(pattern):
        """Over a span, since Ray shows each value to one scrape only."""
        names = ask("label/__name__/values", **{"match[]": f'{{__name__=~"{pattern}"}}'})
        rows = [(name, row) for name in names for row in ask("query", query=f"last_over_time({name}[1m])")["result"]]
        labels = ("engine", "le", "rank", "reason", "position", "finished_reason")
        return {
            (name.removeprefix("ray_").replace(":", "_"), *map(row["metric"].get, labels)): float(row["value"][1])
            for name, row in rows
        }

    with cluster() as server:
        server.add_node()
        shape = {"tensor_parallel_size": 2, "num_speculative_tokens": 2}
        sizes = {"max_model_len": 512, "kv_cache_tokens": 768, "kv_offload_gb": 0.1}
        server.deploy({"model": str(shallow), **TINY, **shape, **sizes}, [patched_replica(tmp_path, A_CARD)])
        server.await_health()
        jobs = [
            {"job_name": name, "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
            | {"authorization": {"credentials": server.token}}
            for name, target in (("braid", server.port), ("ray", server.metrics_port))
        ]
        settings = {"global": {"scrape_interval": "5s", "evaluation_interval": "5s"}, "scrape_configs": jobs}
        (tmp_path / "prometheus.yml").write_text(yaml.dump(settings | {"rule_files": [f"{MONITORING}/alerts.yaml"]}))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=tmp_path) as prometheus:
            try:
                wait_until(lambda: has_data("vllm:cache_config_info"), 60, "a first scrape")
                assert_an_evicted_prefix_returns(server)
                for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
                    for target in panel["targets"]:
                        wait_until(lambda target=target: has_data(target["expr"]), 40, panel["title"])
                [group] = ask("rules")["groups"]
                assert {(rule["health"], rule["state"]) for rule in group["rules"]} == {("ok", "inactive")}
                assert len(ask("query", query="braid:gpu_power_watts")["result"]) == 2

                def agreed():
                    ours = series("vllm:.*|braid:(kv|gpu)_.*")
                    return series("ray_(vllm|braid)_.*") == pytest.approx(ours) and len(ours)

                print(f"\n{wait_until(agreed, 90, 'the same series from Ray', every_s=3)} series agree")
            finally:
                prometheus.kill()
