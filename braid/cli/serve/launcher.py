"""Runs the driver and all of Ray in a session of their own, sorts their output, and leaves no process behind."""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

import yaml

from braid.cli.serve import loopback
from braid.cli.serve.flags import KEY_VARIABLE, Options
from braid.cli.serve.serve_config import ServeFile, http_address_of
from braid.cli.serve.session import kill_session
from braid.config import ConfigError
from braid.logs import LINE

log = logging.getLogger("braid")

READY = "Serving on "  # The driver says so.
CANNOT_START = "cannot start: "  # A replica says so. Serve would try twice more, and load the weights each time.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
STOP_S = 15.0  # For the driver to end the streams. Then, or at a second signal, everything is killed.
POLL_S = 0.1
LOG_FILE_BYTES = 64 << 20
SHORT_FOLDER = "/tmp"  # The path of a Unix socket has about 100 characters at most, which TMPDIR could use up.


class LogRelay:
    """All output goes to a file, and Braid's own lines to the terminal too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ready = False
        self.failed = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = RotatingFileHandler(path, maxBytes=LOG_FILE_BYTES, backupCount=1, encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"the log file {path} cannot be written: {error.strerror}") from None

    def relay(self, output: IO[str]) -> None:
        for line in output:
            self._file.emit(logging.makeLogRecord({"msg": line.rstrip("\n")}))
            if own := LINE.match(line):
                self._show(own)

    def _show(self, own: re.Match[str]) -> None:
        if self.failed:  # What follows from the first fault would hide it.
            return
        source, message = own["source"], own["message"]
        if source == "braid" and message.startswith(READY):
            self.ready = True
        if source == "replica" and message.startswith(CANNOT_START) and not self.ready:
            self.failed = True
        with suppress(OSError):  # The terminal may be gone. The pipe must still be drained, or Ray would block.
            print(own["line"], file=sys.stderr, flush=True)


def run_server(serve_file: ServeFile, options: Options) -> int:
    """Until a signal asks for the end, which gives 0, or the server fails, which gives 1."""
    default_log = loopback.cache_home() / f"braid/logs/serve-{http_address_of(serve_file).port}.log"
    log_relay = LogRelay(options.log_file or default_log)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As nohup leaves it.
            signal.signal(number, lambda received, _: signals.append(received))

    log.info("%s Ray, whose own output goes to %s", "Joining" if options.address else "Starting", log_relay.path)
    with tempfile.TemporaryDirectory(prefix="braid-", dir=SHORT_FOLDER) as folder:
        driver = _start_driver(serve_file, options, Path(folder))
        assert driver.stdin and driver.stdout
        reader = threading.Thread(target=log_relay.relay, args=(driver.stdout,), daemon=True)
        reader.start()
        try:
            while not (signals or log_relay.failed or _has_ended(driver)):
                time.sleep(POLL_S)
            asked_to_stop = bool(signals)
            if asked_to_stop:
                log.info("Stopping")
            if log_relay.ready or options.address:  # Otherwise there is no stream to end and nothing to undo.
                driver.stdin.close()
                deadline = time.monotonic() + STOP_S
                while not _has_ended(driver) and len(signals) < 2 and time.monotonic() < deadline:
                    time.sleep(POLL_S)
        finally:
            kill_session(driver.pid)
            driver.wait()
            reader.join(timeout=1)
    if not asked_to_stop:
        what = "stopped by itself" if log_relay.ready else "could not start"
        print(f"Error: the server {what}. The whole log is in {log_relay.path}", file=sys.stderr)
    return 0 if asked_to_stop else 1


def _start_driver(serve_file: ServeFile, options: Options, folder: Path) -> "subprocess.Popen[str]":
    """The end of its standard input tells it to stop, so it does so even if this process is killed."""
    file = folder / "serve.yaml"
    file.write_text(yaml.safe_dump(serve_file), "utf-8")
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    environment |= {"PYTHONUNBUFFERED": "1", "RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
    if not options.address:
        environment |= loopback.loopback_variables() | loopback.private_serve_variables(folder)
    arguments = [str(file), options.address or "local", "dashboard" if options.ray_dashboard else "no-dashboard"]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "braid.cli.serve.driver", *arguments],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )


def _has_ended(driver: "subprocess.Popen[str]") -> bool:
    """It is not reaped yet, so that no other process can take its id, which is also the session's."""
    return os.waitid(os.P_PID, driver.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
