"""The real Ingress and Replica over a rank that runs no model, so that serving can be timed alone.

The rank steps at an H200's pace. A request gets `seed` tokens a step, and each token's id tells when it was made.
"""

import asyncio
import os
import sys
import time

import zmq
from msgspec import json
from msgspec.structs import replace

from braid.config import Config
from braid.placement.ranks import RankPlacement, local_locations
from braid.protocol import Abort, EngineInfo, Output, Request, Stats, Update
from braid.workers.channel import ChannelAddress
from braid.workers.heartbeat import HeartbeatThread
from braid.workers.transport import Ready, ZmqTransport

INFO = EngineInfo(
    vocab_size=1 << 20,
    max_model_len=1 << 22,
    max_num_seqs=64,
    max_num_batched_tokens=8192,
    block_tokens=64,
    blocks=1 << 16,
    drafts=0,
)
STEP_S = 0.0134  # GLM-5.2's at 64 requests.
TICK_S, TICKS, FIRST_ID = 0.00025, 40000, 1000


def age_s(token: int, now: float) -> float:
    """How long before `now` a token was made."""
    return (now / TICK_S - (token - FIRST_ID)) % TICKS * TICK_S


def build_app(args):
    from braid.deployments import app, replica

    async def run(config, placement, supervisor):
        command = sys.executable, "-m", "benchmarks.paced"
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE)
        process.stdin.write(json.encode((placement, supervisor, config.max_model_len or INFO.max_model_len)) + b"\n")
        return f"exit status {await process.wait()}"

    async def spawn(config, *_):
        return local_locations(config), [run]

    class Replica(replica.Replica):
        async def __init__(self, config):
            replica.spawn = spawn
            await super().__init__(config)

    app.Replica = Replica
    return app.build_app(args)


def main() -> None:
    placement, supervisor, max_model_len = json.decode(
        sys.stdin.readline(), type=tuple[RankPlacement, ChannelAddress, int]
    )
    context = zmq.Context()
    parent = os.getppid()
    transport = ZmqTransport(context, placement, supervisor)
    left = {}
    stats = Stats()
    heartbeat = HeartbeatThread(context, Config(model="."), placement, supervisor, transport)
    time.sleep(1)  # For a first heartbeat, which gives this process's id.
    transport.send(Ready(0, replace(INFO, max_model_len=max_model_len)))
    while os.getppid() == parent and (commands := transport.receive(wait=not left)) is not None:
        for command in commands:
            if isinstance(command, Request):
                left[command.id] = (command.max_tokens, command.sampling.seed)
            elif isinstance(command, Abort):
                left.pop(command.id, None)
        if left:
            token = FIRST_ID + int(time.monotonic() / TICK_S) % TICKS
            outputs = []
            for name, (count, run) in left.items():
                outputs.append(Output(name, [token] * min(run, count), finish="length" if count <= run else None))
            left = {name: (count - run, run) for name, (count, run) in left.items() if count > run}
            stats.steps += 1
            transport.send(Update(outputs, stats))
            time.sleep(STEP_S - time.monotonic() % STEP_S)
    heartbeat.stop()


if __name__ == "__main__":
    main()
