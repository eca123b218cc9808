"""A real `braid serve`, on loopback and a free port, with its terminal in a file."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.serving.server import HTTP, ROOT, free_ports, wait_until


class Launched:
    def __init__(self, folder, arguments, config, environment):
        [self.port] = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.folder = folder
        self._terminal = folder / "terminal"
        own = {"RAY_TMPDIR": str(folder), "PYTHONPATH": str(ROOT)}
        flags = ["--port", str(self.port)]
        if config:
            config["http_options"]["port"] = self.port
            (folder / "config.yaml").write_text(yaml.safe_dump(config))
            flags = ["--config", "config.yaml"]
        flags += ["--log-file", str(folder / "ray.log")]
        with self._terminal.open("w") as terminal:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "braid.cli", "serve", *map(str, arguments), *flags],
                cwd=folder,
                env=(environment or os.environ) | own,
                stdout=terminal,
                stderr=terminal,
            )

    def terminal(self):
        return self._terminal.read_text()

    def await_url(self):
        wait_until(
            lambda: f"Serving on {self.url}" in self.terminal() or self.process.poll() is not None, 600, "the URL"
        )
        assert self.process.poll() is None, self.terminal()

    def post(self, path, body, **headers):
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        return HTTP.open(request, timeout=120)

    def line_of(self, request_id):
        def find():
            lines = map(json.loads, re.findall(r"INFO ingress: (\{.*\})$", self.terminal(), re.MULTILINE))
            return next((line for line in lines if line["request_id"] == request_id), None)

        return wait_until(find, 30, "the request's line")

    def driver_pid(self):
        [pid] = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return int(pid)


@contextmanager
def braid_serve(*arguments, config=None, environment=None):
    """`config` is a Serve config, which runs on a port of its own."""
    with tempfile.TemporaryDirectory(prefix="braid", dir="/tmp") as folder:  # Short, for Ray's sockets.
        server = Launched(Path(folder), arguments, config, environment)
        try:
            yield server
        finally:
            server.process.terminate()
            server.process.wait(120)
            print(server.terminal())  # pytest shows it if the test fails.
