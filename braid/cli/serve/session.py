"""Ending all that a server started. Ray's processes may leave their process group, but not their session."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

KILL_S = 60.0  # A process that holds a GPU's memory can take many seconds to go.


def session_members(leader: int) -> list[int]:
    members = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # It has just ended.
            state, _parent, _group, session = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if int(session) == leader and state != b"Z":
                members.append(int(pid))
    return members


def kill_session(leader: int) -> None:
    """All of its members but the caller. Returns once they are gone."""
    deadline = time.monotonic() + KILL_S
    while (members := set(session_members(leader)) - {os.getpid()}) and time.monotonic() < deadline:
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
