"""What is settled about an update while the replicas that it would stop are still serving."""

import json
import subprocess
import sys
import tempfile
from hashlib import sha256
from typing import Any

import ray
import yaml
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from braid.config import Config, ConfigError
from braid.files import pin_revision


def pin_for_cluster(config: Config) -> Config:
    """The same settings keep their commit for as long as a server runs.

    Serve builds them again when a refused update is rolled back, but restarts nothing. With a new commit, processes
    that it started later would hold other weights than the rest.
    """
    if not ray.is_initialized():
        return pin_revision(config)
    key = b"braid revision " + sha256(config.model_dump_json().encode()).digest()
    if _any_ingress_runs() and (commit := _internal_kv_get(key)):
        return config.model_copy(update={"revision": commit.decode()})
    pinned = pin_revision(config)
    _internal_kv_put(key, pinned.revision, overwrite=True)
    return pinned


def check_update(config: Config) -> None:
    """Runs `braid check --config-only`, in a process of its own since it imports torch.

    A first deployment has nothing to stop, and its replica refuses the same faults, so it does not wait for this.
    """
    if ray.is_initialized() and not _any_ingress_runs():
        return
    args = config.model_dump(mode="json", exclude_unset=True)
    application = {"name": "update", "import_path": "braid.deployments:build_app", "args": args}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({"applications": [application]}, file)
        file.flush()
        command = [sys.executable, "-m", "braid.cli", "check", "--config-only", "--json", file.name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.returncode:
        return
    if not done.stdout:
        raise ConfigError(f"`braid check --config-only` failed: {done.stderr.strip()[-2000:]}")
    steps = json.loads(done.stdout)["applications"]["update"]["steps"]
    raise ConfigError("; ".join(step["detail"] for step in steps if not step["ok"]))


def _any_ingress_runs() -> bool:
    """By its actor's name, since `serve.status` lists no deployments for an application that is being built."""
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return any("Ingress" in actor["name"] for actor in actors)
