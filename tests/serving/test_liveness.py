import signal
import subprocess
import sys

import pytest

from braid.deployments import liveness

SCRIPT = """
import asyncio, os, runpy, signal, sys, time
async def main():
    runpy.run_path(sys.argv[1])["end_if_frozen"]("the test", 2)
    {}
asyncio.run(main())
"""
ACTS = ["await asyncio.sleep(3)", "time.sleep(60)", "os.kill(os.getpid(), signal.SIGSTOP)"]


@pytest.mark.timeout(50)
def test_a_process_is_ended_if_its_loop_is_blocked_or_it_is_stopped():
    commands = [[sys.executable, "-I", "-S", "-c", SCRIPT.format(act), liveness.__file__] for act in ACTS]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        logs = [process.communicate()[1] for process in processes]  # The pipe closes once the watcher has ended too.
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, -signal.SIGKILL, -signal.SIGKILL]
    assert ["the test has been frozen" in log for log in logs] == [False, True, True]
