import json
import math
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from braid.deployments import build_app
from tests.serving.clients import TINY, complete, connect, random_ids
from tests.serving.server import HTTP, ROOT, free_ports, serve_run, wait_until

MONITORING = ROOT / "examples/monitoring"


@pytest.mark.parametrize(
    "file", [ROOT / "serve_config.yaml", *sorted(ROOT.glob("examples/*.yaml"))], ids=lambda f: f.name
)
def test_a_shipped_config_builds(file):
    config = yaml.safe_load(file.read_text())
    if "spec" in config:
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    [application] = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == "braid.deployments:build_app"
    assert {each.name for each in application.deployments} <= {"Ingress", "Replica"}
    build_app(application.args)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on PATH")
def test_every_panel_gets_data_from_prometheus(draftable, tmp_path):
    [port] = free_ports(1)

    def ask(route, **query):
        try:
            return json.load(HTTP.open(f"http://127.0.0.1:{port}/api/v1/{route}?{urlencode(query)}"))["data"]
        except OSError:
            return {}

    def has_data(query):
        rows = ask("query", query=query.replace("$__rate_interval", "1m")).get("result")
        return rows and all(math.isfinite(float(row["value"][1])) for row in rows)

    with serve_run(model=str(draftable), **TINY) as server:
        job = {"job_name": "braid", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        settings = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(yaml.dump(settings | {"rule_files": [f"{MONITORING}/alerts.yaml"]}))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=tmp_path) as prometheus:
            try:
                wait_until(lambda: has_data("vllm:cache_config_info"), 60, "a first scrape")
                complete(connect(server), random_ids(100), 30)
                for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
                    for target in panel["targets"]:
                        wait_until(lambda target=target: has_data(target["expr"]), 20, panel["title"])
                [group] = ask("rules")["groups"]
                assert {(rule["health"], rule["state"]) for rule in group["rules"]} == {("ok", "inactive")}
            finally:
                prometheus.kill()
