"""Replay agents' sessions through the real scheduler and cache, on a CPU. This is a SIMULATION.

    python benchmarks/traffic.py SESSIONS --agents 32 --json

No model runs. A step takes the time that `step_costs.py` fits to recorded steps, and gives each decoding request 3
tokens. The defaults describe GLM-5.2-FP8 with FP8 KV on 8 x H200. `docs/benchmarking.md` has the rules of a replay.
"""

import argparse
import heapq
import itertools
import json
import random
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from step_costs import StepCosts

from braid.cli.agents import sessions
from braid.cli.agents.sessions import Reply, Session
from braid.cli.agents.workload import Turn
from braid.config import PAGE_TOKENS, TARGET_STEP_MS, ConfigError
from braid.engine.buckets import mixed_rows, padded, prefill_rows, round_up
from braid.engine.plan import StepPlan, StepResult
from braid.engine.policy import Policy
from braid.engine.scheduler import Scheduler
from braid.protocol import EngineInfo, Output, Request
from braid.workers.host_memory import AUTO_SHARE, GIB

RESULTS = Path(__file__).parent / "results/node.jsonl"
RANKS = 8
TOKEN_BYTES = 79 * (512 + 4 + 128) + 22 * (128 + 4)  # Every layer's latent, scale and rotary key; indexers' keys.
POOL_TOKENS = 4_256_256  # By `braid plan`, at TP8 x DCP8 and the default `max_model_len`.
DRAFTS = 3
THREE_TOKENS = StepResult([0, 0, 0])
ONE_TOKEN = StepResult([0])
NO_TOKEN = StepResult([])


@dataclass
class Agent:
    session: Session = field(default_factory=list)
    index: int = -1  # Of its present turn.
    prompts: dict[int, array] = field(default_factory=dict)  # Of the turns that later ones begin with.
    sent: float = 0.0
    first: float | None = None


class Clients:
    """The clients. Their prompts are random ids, with the prefixes that the sessions say they share."""

    def __init__(self, supply: Iterator[Session], start_times: list[float]) -> None:
        self.agents = [Agent() for _ in start_times]
        self.served: list[tuple[Turn, Reply]] = []
        self.due: list[tuple[float, int]] = []  # A heap of the agents that pause, by when they send.
        self._supply = supply
        self._rng = random.Random(0)
        for number, start in enumerate(start_times):
            heapq.heappush(self.due, (start, number))

    def requests(self, now: float) -> Iterator[Request]:
        while self.due and self.due[0][0] <= now:
            sent, number = heapq.heappop(self.due)
            agent = self.agents[number]
            agent.index += 1
            if agent.index == len(agent.session):
                agent.session = next(self._supply)
                agent.index = 0
            agent.sent, agent.first = sent, None
            yield Request(str(number), self._prompt(agent), agent.session[agent.index].output_tokens)

    def receive(self, output: Output, now: float) -> None:
        agent = self.agents[int(output.id)]
        agent.first = agent.first or now
        if output.finish:
            turn = agent.session[agent.index]
            reply = Reply(agent.sent, agent.first, now, turn.prompt_tokens, turn.output_tokens, output.cached_tokens)
            self.served.append((turn, reply))
            pause = sum(turn.delay_s for turn in agent.session[agent.index + 1 :][:1])
            heapq.heappush(self.due, (now + pause, int(output.id)))

    def _prompt(self, agent: Agent) -> array:
        turn = agent.session[agent.index]
        prompt = array("I") if turn.parent is None else agent.prompts[turn.parent][: turn.shared_tokens]
        prompt.frombytes(self._rng.randbytes(prompt.itemsize * turn.new_tokens))
        agent.prompts[agent.index] = prompt
        needed = sessions.still_needed(agent.session, agent.index)
        agent.prompts = {index: kept for index, kept in agent.prompts.items() if index in needed}
        return prompt


@dataclass
class TimedStep:
    plan: StepPlan
    start: float
    end: float


class Node:
    """The device and its link to the host, as two queues of work."""

    def __init__(self, scheduler: Scheduler, costs: StepCosts, block_s: float) -> None:
        self.loads: deque[tuple[float, int]] = deque()  # When each ends, and its id.
        self._scheduler, self._costs, self._block_s = scheduler, costs, block_s
        self._mixed_rows = mixed_rows(scheduler.info)
        self._prefill_rows = prefill_rows(scheduler.info)
        self._device_free = self._link_free = 0.0

    def finished_loads(self, now: float) -> list[int]:
        finished = []
        while self.loads and self.loads[0][0] <= now:
            finished.append(self.loads.popleft()[1])
        return finished

    def start_transfers(self, now: float) -> None:
        """They follow the steps that are queued. Saves and loads are charged to one link."""
        for transfer in self._scheduler.cache.take_transfers():
            self._link_free = max(now, self._device_free, self._link_free) + len(transfer.rows) * self._block_s
            if transfer.direction == "load":
                self.loads.append((self._link_free, transfer.id))

    def launch(self, plan: StepPlan, now: float) -> TimedStep:
        """Prompt rows that only pad a bucket are charged in full."""
        running = self._scheduler.running.values()
        slots = set(plan.decoding)
        decode_keys = sum(len(run.sequence.tokens) for run in running if run.allocation.slot in slots)
        rows = sum(padded(len(chunk.tokens)) for chunk in plan.chunks)
        if rows:
            rows = round_up(rows, self._mixed_rows if plan.decoding else self._prefill_rows)
        prefill_keys = sum(len(chunk.tokens) * chunk.start for chunk in plan.chunks)
        start = max(now, self._device_free)
        self._device_free = start + self._costs.seconds(len(plan.decoding), decode_keys, rows, prefill_keys)
        return TimedStep(plan, start, self._device_free)


def results_of(plan: StepPlan) -> list[StepResult]:
    chunks = [ONE_TOKEN if chunk.next_token is None else NO_TOKEN for chunk in plan.chunks]
    return [THREE_TOKENS] * len(plan.decoding) + chunks


def replay(scheduler: Scheduler, node: Node, clients: Clients, seconds: float) -> None:
    """The loop of `workers/loop.py`, with a host that takes no time."""
    now, inflight = 0.0, None
    while now < seconds:
        for request in clients.requests(now):
            scheduler.submit(request, now)
        scheduler.cache.complete(node.finished_loads(now))
        plan = scheduler.plan(now)
        node.start_transfers(now)
        previous = inflight
        inflight = node.launch(plan, now) if plan else None
        if previous:
            now = max(now, previous.end)
            for output in scheduler.commit(results_of(previous.plan), previous.end - previous.start):
                clients.receive(output, now)
        if inflight:
            now = max(now, min(inflight.end, inflight.start + scheduler.planning_delay(inflight.plan)))
        elif not previous:
            now = min(at for at, _ in itertools.chain(clients.due[:1], node.loads))


def simulate(options: argparse.Namespace, policy: Policy) -> dict:
    costs = StepCosts(options.costs, f"tp{RANKS}" + (f"-dcp{options.dcp}" if options.dcp > 1 else ""))
    block_tokens = PAGE_TOKENS * options.dcp
    host_tokens = int(AUTO_SHARE * options.node_gb * GIB) // TOKEN_BYTES
    info = EngineInfo(
        vocab_size=1 << 32,
        max_model_len=sessions.MAX_CONTEXT,
        max_num_seqs=128,
        max_num_batched_tokens=8192,
        block_tokens=block_tokens,
        blocks=options.pool_tokens // block_tokens,
        drafts=DRAFTS,
        host_blocks=host_tokens // block_tokens if host_tokens > options.pool_tokens else 0,
    )
    scheduler = Scheduler(info, policy=policy)
    node = Node(scheduler, costs, block_s=block_tokens * TOKEN_BYTES / RANKS / (options.link_gb_s * 1e9))
    supply = sessions.in_turn(sessions.read_sessions(options.sessions), options.skip)
    clients = Clients(supply, sessions.start_times(options.agents, options.warm_up))
    replay(scheduler, node, clients, options.seconds)

    stats = scheduler.stats()
    pausing = {number for _, number in clients.due}
    unanswered = [agent for number, agent in enumerate(clients.agents) if number not in pausing and not agent.first]
    return {
        "simulated": True,
        "agents": options.agents,
        "seconds": options.seconds,
        "warm_up_s": options.warm_up,
        "skip": options.skip,
        "target_step_ms": options.target_step_ms,
        **sessions.fleet_report(clients.served, options.warm_up, options.seconds),
        "longest_open_wait_s": max((options.seconds - agent.sent for agent in unanswered), default=0.0),
        "preemptions": stats.preemptions,
        "restored_tokens": stats.restored_tokens,
        "pool_tokens": info.blocks * block_tokens,
        "host_tokens": info.host_blocks * block_tokens,
        "step_ms": costs.recorded,
    }


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sessions", type=Path)
    parser.add_argument("--agents", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=sessions.SECONDS)
    parser.add_argument("--warm-up", type=float, default=sessions.WARM_UP_S, help="seconds that are not counted")
    parser.add_argument("--skip", type=int, default=0, help="begin after so many of the file's sessions")
    parser.add_argument("--target-step-ms", type=float, default=TARGET_STEP_MS, help="the server's setting")
    parser.add_argument("--costs", type=Path, default=RESULTS, help="recorded steps; a case's last row counts")
    parser.add_argument("--dcp", type=int, default=8, choices=[1, 2, 4, 8])
    parser.add_argument("--pool-tokens", type=int, default=POOL_TOKENS, help="as `braid plan` gives it")
    parser.add_argument("--node-gb", type=float, default=1024, help="host memory, in GiB")
    parser.add_argument("--link-gb-s", type=float, default=25, help="between each rank and the host")
    parser.add_argument("--json", action="store_true")
    return parser


def main() -> None:
    parser = arguments()
    options = parser.parse_args()
    if not (options.agents > 0 and options.link_gb_s > 0 and options.target_step_ms > 0):
        parser.error("--agents, --link-gb-s and --target-step-ms must be above 0")
    if not 0 <= options.warm_up < options.seconds:
        parser.error("--warm-up must be from 0 to below --seconds")
    if options.pool_tokens < sessions.MAX_CONTEXT + 2 * PAGE_TOKENS * options.dcp:
        parser.error(f"--pool-tokens must hold a context of {sessions.MAX_CONTEXT:,} tokens and two more blocks")
    try:
        report = simulate(options, Policy(step_s=options.target_step_ms / 1000))
    except ConfigError as error:
        raise SystemExit(f"Error: {error}") from None
    if options.json:
        print(json.dumps(report))
        return
    print(f"A simulation of {options.agents} agents, with step times from {options.costs}")
    for name, label in sessions.FIGURES.items():
        print(f"{label:40}", "absent" if report[name] is None else f"{report[name]:,.2f}")


if __name__ == "__main__":
    main()
