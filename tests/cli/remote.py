"""Braid's HTTP layer over a scripted backend, on a loopback port, and a way to run a command against it."""

import json
import socket
import threading
from contextlib import contextmanager

import uvicorn
from typer.testing import CliRunner

from braid.cli import app
from tests.api.scripted import Api


@contextmanager
def listening(application):
    """Its URL. The socket listens at once, so a request waits for the server to start."""
    with socket.create_server(("127.0.0.1", 0)) as port:
        server = uvicorn.Server(uvicorn.Config(application, log_config=None, lifespan="off", loop="asyncio"))
        thread = threading.Thread(target=server.run, args=([port],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{port.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def scripted(folder, **settings):
    api = Api(folder, **settings)
    api.say("x" * 4096, runs=(8,))
    with listening(api.app) as api.url:
        yield api


def braid(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "300"})
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    return json.loads(braid(*arguments, "--json", status=status).stdout)
