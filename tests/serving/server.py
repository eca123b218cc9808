"""`serve run` on a Ray cluster of its own, on loopback and free ports, from the shipped serve_config.yaml.

with serve_run(model=str(folder), tensor_parallel_size=2) as server:
    openai.OpenAI(base_url=server.url + "/v1", api_key="none")
"""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
RAY = "from ray.scripts.scripts import main; main()"  # The commands, wherever their scripts were installed.
SERVE = "from ray.serve.scripts import cli; cli()"
# On loopback `ray start` makes only a head, so further nodes start as those of ray.cluster_utils do.
JOIN = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict.fromkeys(["node_manager_port", "min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
sizes = dict(num_cpus=2, object_store_memory=80_000_000, resources=json.loads(sys.argv[2]))
where = dict(gcs_address=sys.argv[1], node_ip_address="127.0.0.1")
node = Node(RayParams(include_log_monitor=False, **where, **ports, **sizes))
print("Ray runtime started", flush=True)
signal.pause()
"""
FAILED = re.compile(r"cannot start: .*|Deploying app '\w+' failed|Received unexpected error")
READY = re.compile(r"replica (\w+): ready: (.*)")
ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
INGRESS_ON_HEAD = {"name": "Ingress", "ray_actor_options": ON_HEAD}  # A lost ingress loses its streams.
GROUPS = """
import ray
ray.init()
print("placement groups:", sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()))
"""
REFUSAL = """
import time, ray
from ray import serve
ray.init()
while (status := serve.status().applications["braid"]).status != "DEPLOY_FAILED":
    time.sleep(0.5)
print("refused:", repr(status.message))
"""
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count):
    """Below the range that the kernel hands out, where one of Ray's own sockets could take a port first."""
    ports = set()
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(10000))) as probe:
            ports.add(probe.getsockname()[1])
    return list(ports)


def wait_until(condition, timeout_s, what, every_s=0.2):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(every_s)
    return value


def process_status(pid):
    """The fields of /proc/PID/stat after the name: state, parent, group, session. Empty once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []
    return [] if fields[0] == "Z" else fields


def session(leader):
    pids = [int(pid) for pid in os.listdir("/proc") if pid.isdigit()]
    return [pid for pid in pids if process_status(pid)[3:4] == [str(leader.pid)]]


def kill_session(leader):
    """Ray's processes may leave their parent's process group, but not its session."""

    def kill_members():
        members = session(leader)
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not members

    wait_until(kill_members, 30, "Ray's processes to end")
    leader.wait()


def patched_replica(folder, code):
    """An entry for `deployments` under which each replica and rank first runs this code."""
    (folder / "sitecustomize.py").write_text(code)
    env = {"env_vars": {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}}
    return {"name": "Replica", "ray_actor_options": {"num_cpus": 0, "runtime_env": env}}


class Server:
    def __init__(self, stack, installed):
        self._stack, self._python = stack, installed or sys.executable
        # Not under TMPDIR: Ray and HAProxy put Unix sockets deep in it, and a socket's path must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="braid", dir="/tmp"))
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.port, self.metrics_port, self._gcs_port, *others = free_ports(6)
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = self.folder / "serve.log"
        self._log.touch()
        self.token = secrets.token_hex(16)
        self._env = os.environ | {
            "PYTHONPATH": "" if installed else os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
            "PYTHONUNBUFFERED": "1",
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_DEDUP_LOGS": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_SERVE_HAPROXY_METRICS_PORT": str(others[0]),
            "RAY_SERVE_HAPROXY_STATS_PORT": str(others[1]),
            "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(others[2]),
        }
        for name in (
            "CONFIG_FILE_LOC",
            "SERVER_STATE_FILE",
            "SOCKET_PATH",
            "EXPORTER_SOCKET_PATH",
            "METRICS_SOCKET_PATH",
        ):
            self._env[f"RAY_SERVE_HAPROXY_{name}"] = str(self.folder / name.lower())
        self._env["RAY_SERVE_HAPROXY_SERVER_STATE_BASE"] = str(self.folder)
        self.nodes = []

    def add_node(self, *options, resources=None, **env):
        """Start a Ray node; `options` are for the first, the head. `kill_session` on the result is that node's loss."""
        address = f"127.0.0.1:{self._gcs_port}"
        head = ["--head", f"--port={self._gcs_port}", "--include-dashboard=false", "--no-monitor"]
        head += [f"--metrics-export-port={self.metrics_port}"]
        head += ["--block", "--object-store-memory=80000000", "--dashboard-agent-listen-port=0"]
        head += ["--min-worker-port=0", "--max-worker-port=0"]
        self._env |= env
        started = self.log().count("Ray runtime started")
        custom = json.dumps(resources or {})
        command = (JOIN, address, custom) if self.nodes else (RAY, "start", *head, f"--resources={custom}", *options)
        for _ in range(3):  # Ray gives a node a fixed 30 s to register, which busy cores can miss.
            node = self._start(*command)
            wait_until(lambda n=node: self.log().count("Ray runtime started") > started or n.poll(), 240, "a Ray node")
            if node.poll() is None:
                break
            kill_session(node)
        assert node.poll() is None, self.log()
        self.nodes.append(node)
        self._env["RAY_ADDRESS"] = address
        return node

    def deploy(self, args, deployments=(), fast=True, blocking=True, **application):
        """Run `serve run`. Without `fast` Serve keeps its default proxy and transport."""
        config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
        config["applications"][0] |= {"args": args, "deployments": list(deployments), **application}
        if not fast:
            del config["controller_options"]
        self.run_config(config, blocking)

    def run_config(self, config, blocking=True):
        """As it is, but for its port."""
        config["http_options"]["port"] = self.port
        (file := self.folder / "config.yaml").write_text(yaml.safe_dump(config))
        self.process = self._start(SERVE, "run", str(file), *([] if blocking else ["--non-blocking"]))

    def run_python(self, code):
        """As a driver on this cluster. What it prints goes to the log."""
        assert self._start(code).wait(240) == 0, self.log()

    def assert_nothing_leaked(self):
        """Only the replicas that serve have processes, and so ports and memory, or a placement group."""

        def alive():
            ranks = self.ranks().items()
            return {name for name, pids in ranks if any(map(process_status, [self.replica_pid(name), *pids]))}

        wait_until(lambda: alive() == self.engines(), 60, "the processes of former replicas to end")
        self.run_python(GROUPS)
        assert int(re.findall(r"placement groups: (\d+)", self.log())[-1]) == len(self.engines())

    def await_refusal(self, cause):
        """For Serve to say that the latest config has failed, and why."""
        assert self.process.wait(240) == 0, self.log()
        self.run_python(REFUSAL)
        assert cause in re.findall("refused: .*", self.log())[-1]

    def await_health(self, timeout_s=300):
        def healthy():
            assert not FAILED.search(self.log()) and not self.process.poll(), self.log()
            return self.get("/health")[0] == 200

        wait_until(healthy, timeout_s, "/health")

    def get(self, path, key="none"):
        """(status, text), with status 0 if nothing answers."""
        try:
            request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {key}"})
            with HTTP.open(request, timeout=30) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def samples(self):
        return [each for family in text_string_to_metric_families(self.get("/metrics")[1]) for each in family.samples]

    def metric(self, name, **labels):
        """The sum of the series that have these labels. A name with no prefix is vLLM's."""
        name = name if ":" in name else f"vllm:{name}"
        found = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"/metrics has no {name} with {labels}"
        return sum(found)

    def engines(self):
        """The names of the replicas that /metrics shows."""
        return {sample.labels["engine"] for sample in self.samples() if "engine" in sample.labels}

    def ranks(self):
        """For each replica that has ever been ready, oldest first, the process ids of its ranks."""
        return {name: list(map(int, re.findall(r"process (\d+)", text))) for name, text in READY.findall(self.log())}

    def replica_pid(self, name):
        return int(re.search(rf"pid=(\d+).* replica {name}: ready", self.log())[1])

    def ingress_pid(self):
        """Of the newest."""
        return int(list(dict.fromkeys(re.findall(r"Ingress pid=(\d+)", self.log())))[-1])

    def proxy_manager_pid(self):
        """Of the actor that runs HAProxy on the head."""
        titles = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in session(self.nodes[0])}
        [pid] = [pid for pid, title in titles.items() if title.startswith("ray::HAProxyManager")]
        return pid

    def log(self):
        return self._log.read_text(errors="replace")

    def _start(self, entry, *arguments):
        with self._log.open("a") as log:
            process = subprocess.Popen(
                [ROOT / "scripts/ray-loopback", self._python, "-c", entry, *arguments],
                cwd=self.folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.callback(kill_session, process)
        return process


@contextmanager
def cluster(installed=None):
    """A Server with nothing started yet. `installed` is a Python that has its own copy of Braid."""
    with ExitStack() as stack:
        server = Server(stack, installed)
        try:
            yield server
        finally:
            print(server.log())  # pytest shows it if the test fails.


@contextmanager
def serve_run(**args):
    """A healthy Server for these settings. Its Ray node has no dashboard, which is slow to start."""
    with cluster() as server:
        server.add_node()
        server.deploy(args)
        server.await_health()
        yield server
