"""A rank in a plain subprocess. It starts from this module, so the caller's script is never imported again."""

import asyncio
import os
import signal
import sys
import threading
from contextlib import suppress

from msgspec import json

from braid.config import Config
from braid.placement.ranks import RankPlacement
from braid.workers.channel import ChannelAddress
from braid.workers.rank import run_rank


async def run_in_process(config: Config, placement: RankPlacement, supervisor: ChannelAddress) -> str:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C is for the caller to handle.
    )
    assert process.stdin is not None
    try:
        process.stdin.write(json.encode((config.model_dump(), placement, supervisor)) + b"\n")
        code = await process.wait()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        process.stdin.close()
    if code < 0:
        return signal.strsignal(-code) or f"signal {-code}"
    return f"exit status {code}"


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the pipe closes, however the parent ended.
    os._exit(1)


def main() -> None:
    line = sys.stdin.buffer.readline()
    settings, placement, supervisor = json.decode(line, type=tuple[dict[str, object], RankPlacement, ChannelAddress])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    run_rank(Config.model_validate(settings), placement, supervisor)
    sys.stdout.flush()
    os._exit(0)  # Tearing down process groups can hang once a peer is gone.


if __name__ == "__main__":
    main()
