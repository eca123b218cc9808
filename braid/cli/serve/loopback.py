"""The environment that keeps Ray on this machine. `scripts/ray-loopback` sets the same for other commands.

By default Ray takes the host's outside address, which it finds by aiming a socket at a public resolver, and asks
cloud metadata services where it is running.
"""

import os
import socket
from contextlib import ExitStack
from pathlib import Path

ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this makes loopback the node's address.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # The default fails the start on busy cores.
    "RAY_worker_niceness": "0",  # At the default of 15, any other work on the machine starves the ranks.
    "RAY_process_group_cleanup_enabled": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Serve gives each of these one fixed value, which two servers on a machine would share.
PRIVATE_PORTS = "HAPROXY_METRICS_PORT", "HAPROXY_STATS_PORT", "FALLBACK_PROXY_HTTP_PORT"
PRIVATE_FILES = {
    "CONFIG_FILE_LOC": "haproxy.cfg",
    "SERVER_STATE_BASE": ".",
    "SERVER_STATE_FILE": "state",
    "SOCKET_PATH": "admin",
    "EXPORTER_SOCKET_PATH": "exporter",
    "METRICS_SOCKET_PATH": "metrics",
}


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def loopback_variables() -> dict[str, str]:
    """Ray skips the metadata services if HOME holds a cluster file, so it gets a HOME of its own."""
    home, cache = Path.home(), cache_home()
    ray_home = cache / "braid/ray-home"
    ray_home.mkdir(parents=True, exist_ok=True)
    (ray_home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    under_the_real_home = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": cache / "huggingface",
        "TRITON_HOME": home,
        "PYENV_ROOT": home / ".pyenv",
        "PYTHONUSERBASE": home / ".local",
    }
    kept = {name: os.environ.get(name) or str(path) for name, path in under_the_real_home.items()}
    return ON_LOOPBACK | kept | {"HOME": str(ray_home)}


def private_serve_variables(folder: Path) -> dict[str, str]:
    """Free ports, and files in `folder`, for whatever the user has not chosen."""
    chosen = {f"RAY_SERVE_HAPROXY_{name}": str(folder / file) for name, file in PRIVATE_FILES.items()}
    chosen |= {f"RAY_SERVE_{name}": str(port) for name, port in zip(PRIVATE_PORTS, _free_ports(), strict=True)}
    return {name: os.environ.get(name, value) for name, value in chosen.items()}


def _free_ports() -> list[int]:
    """From below the range that the kernel hands out, where one of Ray's own sockets could take a port first."""
    ports: list[int] = []
    with ExitStack() as held:
        while len(ports) < len(PRIVATE_PORTS):
            port = 20000 + int.from_bytes(os.urandom(2)) % 10000
            try:
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            except OSError:
                continue
            ports.append(port)
    return ports
