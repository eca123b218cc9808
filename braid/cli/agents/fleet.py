"""A fleet of agents that replays sessions against a live server for a fixed time."""

import asyncio
import random
from time import perf_counter
from typing import Any

from braid.cli.agents.chat import ChatClient
from braid.cli.agents.sessions import Reply, Session, fleet_report, in_turn, start_times, still_needed
from braid.cli.agents.workload import Turn, conversation
from braid.config import ConfigError


class LiveFleet:
    def __init__(self, chat: ChatClient, sessions: list[Session], skip: int, seed: int) -> None:
        self._chat = chat
        self._sessions = in_turn(sessions, skip)
        self._rng = random.Random(seed)
        self._served: list[tuple[Turn, Reply]] = []
        self._began = 0.0

    async def run(self, agents: int, warm_up_s: float, seconds: float) -> dict[str, Any]:
        """The first failure ends the run, since the sessions that follow it would no longer be the file's."""
        self._began = perf_counter()
        tasks = [asyncio.create_task(self._agent(start)) for start in start_times(agents, warm_up_s)]
        failed, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for task in failed:
            task.result()
        report = fleet_report(self._served, warm_up_s, seconds)
        if not report["turns"]:
            raise ConfigError(f"no turn ended between {warm_up_s:g} and {seconds:g} s: raise --seconds")
        return {"agents": agents, "seconds": seconds, "warm_up_s": warm_up_s} | report

    async def _agent(self, start_s: float) -> None:
        await asyncio.sleep(start_s)
        for session in self._sessions:
            texts: dict[int | None, list[str]] = {}
            for index, turn in enumerate(session):
                await asyncio.sleep(turn.delay_s)
                parent = None if turn.parent is None else session[turn.parent]
                texts[index] = conversation(turn, parent, texts.get(turn.parent, []), self._chat.costs, self._rng)
                reply = await self._chat.ask(texts[index], turn.output_tokens)
                self._served.append((turn, self._from_the_start(reply)))
                texts = {kept: texts[kept] for kept in texts.keys() & still_needed(session, index)}

    def _from_the_start(self, reply: Reply) -> Reply:
        began = self._began
        return reply._replace(sent=reply.sent - began, first=reply.first - began, last=reply.last - began)
