"""The process that `braid serve` starts: it starts or joins Ray, calls `serve run`, and watches the result.

It stops when its standard input ends.
"""

import http.client
import logging
import os
import select
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray import serve
from ray._private import ray_constants
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview
from ray.serve.scripts import cli as serve_command

from braid.cli.serve import serve_config
from braid.cli.serve.session import kill_session
from braid.config import ConfigError
from braid.logs import log_to_stderr

log = logging.getLogger("braid")

NAMESPACE = "serve"  # As `serve run` has it. In any other, an ingress would find no HAProxy to configure.
STARTING_POLL_S = 0.25
SERVING_POLL_S = 2.0
SHUT_DOWN_S = 8.0
LAST_LINES_S = 0.5  # Ray forwards the ingress's lines after a delay.


class Driver:
    def __init__(self, file: Path, address: str) -> None:
        self._file = file
        self._address = address
        self._own_cluster = address == "local"
        serve_file = serve_config.load(file)
        self._http_address = serve_config.http_address_of(serve_file)
        self._applications = {each.get("name", "default"): each for each in serve_file["applications"]}
        self._deployed = False

    def deploy(self, dashboard: bool) -> None:
        if self._own_cluster:
            ray.init("local", namespace=NAMESPACE, include_dashboard=dashboard)
        else:
            ray.init(self._address, namespace=NAMESPACE)
            if running := ", ".join(serve.status().applications):
                raise ConfigError(
                    f"the cluster already serves {running}, which a new config would remove. "
                    "Add the application that --print-config shows to the cluster's own config"
                )
        self._deployed = True
        serve_command.main(["run", str(self._file), "--non-blocking"], standalone_mode=False)

    def serve(self) -> None:
        """Returns when asked to stop."""
        while not self._is_ready():
            if _asked_to_stop(STARTING_POLL_S):
                return
        log.info("Serving on %s", ", ".join(self._describe(name) for name in self._braid_applications()))
        while not _asked_to_stop(SERVING_POLL_S):
            ray.nodes()  # It fails if Ray has died. Serve itself replaces whatever else does.

    def stop(self) -> None:
        if not self._deployed:
            return
        for name in self._braid_applications():
            with suppress(Exception):  # It may never have started.
                serve.get_app_handle(name).broadcast("shut_down").results(timeout_s=SHUT_DOWN_S)
        time.sleep(LAST_LINES_S)
        if self._own_cluster:
            return
        if serve.status().applications.keys() <= self._applications.keys():
            serve.shutdown()
        else:
            for name in self._applications:
                serve.delete(name)

    def _braid_applications(self) -> list[str]:
        return [name for name, each in self._applications.items() if each["import_path"].startswith("braid.")]

    def _is_ready(self) -> bool:
        statuses = serve.status().applications
        for name in self._applications:
            if name not in statuses:
                raise ConfigError(f"Serve did not take the application '{name}'")
            if statuses[name].status == ApplicationStatus.DEPLOY_FAILED:
                raise ConfigError(_last_line(statuses[name]))
        if any(statuses[name].status != ApplicationStatus.RUNNING for name in self._applications):
            return False
        # A cluster's head may be out of this machine's reach.
        return not self._own_cluster or all(_is_healthy(self._url(name)) for name in self._braid_applications())

    def _url(self, name: str) -> str:
        head = ray.get_runtime_context().gcs_address.rpartition(":")[0].strip("[]")
        prefix = self._applications[name].get("route_prefix") or ""
        return self._http_address.url(head) + prefix.rstrip("/")

    def _describe(self, name: str) -> str:
        args = self._applications[name]["args"]
        served = args.get("served_model_name") or args["model"]
        model = served if isinstance(served, str) else served[0]
        return f"{self._url(name)} as '{model}'" + (", to callers with a key" if "api_key_file" in args else "")


def _asked_to_stop(within_s: float) -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], within_s)
    return bool(readable)


def _is_healthy(url: str) -> bool:
    """Through http.client, which no proxy variable can send elsewhere."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=5)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", f"{parts.path}/health")
        return connection.getresponse().status == 200
    return False


def _last_line(application: ApplicationStatusOverview) -> str:
    """Serve's message is a traceback."""
    messages = [deployment.message for deployment in application.deployments.values() if deployment.message]
    return max([application.message, *messages], key=len).strip().rpartition("\n")[2]


def relay_lines_whole() -> None:
    """Ray drops all of a line before this marker. A client could put it in a header that some library then quotes."""
    ray_constants.LOG_PREFIX_INFO_MESSAGE = "\n"  # No line holds one.


def main(file: str, address: str, dashboard: str) -> None:
    log_to_stderr("braid", "info")
    relay_lines_whole()
    driver = Driver(Path(file), address)
    try:
        driver.deploy(dashboard == "dashboard")
        driver.serve()
    except ConfigError as error:
        log.error("%s", error)
    except Exception as error:
        log.exception("%s: %s", type(error).__name__, error)
    finally:
        try:
            driver.stop()
        finally:
            kill_session(os.getpid())  # The launcher does this too, unless it has been killed itself.
            os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
