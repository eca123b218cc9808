"""The Serve config that `braid serve` runs or prints."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from braid.api.keys import parse_keys
from braid.config import Config, ConfigError

ServeFile = dict[str, Any]

APPLICATION = "braid"
IMPORT_PATH = "braid.deployments:build_app"
SERVE_VARIABLES = {  # docs/deployment.md explains them.
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_LOG_TO_STDERR": "1",
}
STOP_AT_ONCE = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0"}  # Serve's default waits for a load balancer.


class HttpAddress(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def url(self, own_address: str = "127.0.0.1") -> str:
        """`own_address` stands in for a host that means every interface."""
        host = own_address if self.host in ("0.0.0.0", "::") else self.host
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


def build(config: Config, host: str, port: int) -> ServeFile:
    application = {
        "name": APPLICATION,
        "import_path": IMPORT_PATH,
        "args": config.model_dump(mode="json", exclude_unset=True),
    }
    return {
        "proxy_location": "HeadOnly",
        "http_options": {"host": host, "port": port},
        "controller_options": {"runtime_env": {"env_vars": SERVE_VARIABLES | STOP_AT_ONCE}},
        "applications": [application],
    }


def load(path: Path) -> ServeFile:
    """A file that has passed `braid check`."""
    first = next(yaml.safe_load_all(path.read_bytes()))
    if not isinstance(first, dict) or "applications" not in first:
        raise ConfigError(f"{path} is a RayService. Apply it with kubectl, or give the Serve config inside it")
    return first


def http_address_of(serve_file: ServeFile) -> HttpAddress:
    """With Serve's defaults."""
    options = serve_file.get("http_options") or {}
    return HttpAddress(options.get("host", "0.0.0.0"), int(options.get("port", 8000)))


def expand_home(serve_file: ServeFile) -> None:
    """Ray's processes get a HOME of their own, so `~` must be resolved before they see it."""
    for application in serve_file["applications"]:
        args = application.get("args") or {}
        if str(args.get("model")).startswith("~/"):
            args.setdefault("served_model_name", args["model"])
        for name, value in args.items():
            if name != "served_model_name" and isinstance(value, str) and value.startswith("~/"):
                args[name] = os.path.expanduser(value)


@contextmanager
def key_file(keys: list[str]) -> Iterator[str]:
    """Ray logs an application's settings, so keys go by way of a file, whose path this gives.

    It is in memory, so it goes with this process, however that ends. Only the same user's processes can open it.
    """
    text = "".join(f"{key}\n" for key in keys)
    parsed, _ = parse_keys(text)
    if [key.secret for key in parsed] != keys:
        raise ConfigError("--api-key must be one word of ASCII that the key file would not take for a comment")
    with open(os.memfd_create("braid-api-keys"), "wb", buffering=0) as file:
        file.write(text.encode())
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"
