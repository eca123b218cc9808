"""Ends a process whose event loop has stopped, whether it is blocked, deadlocked or suspended.

Serve needs three failed health checks to notice, and then waits out the whole drain for an answer that never comes.
A frozen process cannot end itself, so this file also runs as a small child that listens for its parent's beats.
"""

import os
import select
import signal
import sys

BEAT_S = 1.0
FROZEN_S = 20.0


def end_if_frozen(name: str, limit_s: float = FROZEN_S) -> None:
    """Watch the running event loop from now on. `name` is the process's, for the log."""
    import asyncio  # Here, so that the child stays small.
    import subprocess

    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), name, str(limit_s)]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    loop = asyncio.get_running_loop()

    def beat() -> None:
        assert watcher.stdin is not None
        os.set_blocking(watcher.stdin.fileno(), False)
        watcher.stdin.write(b".")
        loop.call_later(BEAT_S, beat)

    beat()


def _watch(parent: int, name: str, limit_s: float) -> None:
    """Counting waits, not seconds, means that a pause of the whole machine blames nobody."""
    silent_s = 0.0
    while silent_s < limit_s:
        if not select.select([sys.stdin], [], [], BEAT_S)[0]:
            silent_s += BEAT_S
        elif os.read(sys.stdin.fileno(), 4096):
            silent_s = 0.0
        else:
            return  # The parent has ended.
    if os.getppid() == parent:
        try:
            print(f"{name} has been frozen for {limit_s:g} s; ending it", file=sys.stderr, flush=True)
        finally:
            os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
