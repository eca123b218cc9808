"""One run of a workload against one server, and its figures."""

import asyncio
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from braid.cli.agents.chat import ChatClient
from braid.cli.agents.sessions import Reply
from braid.cli.agents.workload import Turn, conversations
from braid.cli.client import Server
from braid.config import ConfigError

SETTLE_S = 0.5  # A server's counters trail its answers.


class Bench:
    def __init__(self, server: Server, turns: list[Turn], body: dict[str, Any], seed: int) -> None:
        self._server, self._turns, self._seed = server, turns, seed
        self._chat = ChatClient(server, body)

    async def prepare(self) -> None:
        longest = max(turn.prompt_tokens + turn.output_tokens for turn in self._turns)
        if longest > (limit := self._server.max_model_len or longest):
            raise ConfigError(f"the longest turn has {longest} tokens, but {self._server.url} takes {limit}")
        await self._chat.calibrate()

    async def run(self, advance: Callable[[], None]) -> dict[str, Any]:
        turns = self._turns
        texts = conversations(self._turns, self._chat.costs, self._seed)
        sent = [asyncio.Event() for _ in turns]
        ended = [asyncio.Event() for _ in turns]
        errors: list[str] = []

        async def send_turn(index: int) -> Reply | None:
            turn = turns[index]
            if turn.parent is not None:
                await (sent if turn.overlaps else ended)[turn.parent].wait()
            await asyncio.sleep(turn.delay_s)
            sent[index].set()
            try:
                return await self._chat.ask(texts[index], turn.output_tokens)
            except ConfigError as error:
                errors.append(str(error))
                return None
            finally:
                ended[index].set()
                advance()

        async def phase(opening: bool) -> tuple[list[Reply], float, Counter[str]]:
            start = perf_counter()
            replies = await asyncio.gather(*(send_turn(i) for i, turn in enumerate(turns) if turn.opening == opening))
            seconds = perf_counter() - start
            await asyncio.sleep(SETTLE_S)
            return list(filter(None, replies)), seconds, await self._server.counters()

        opened, opening_s, before = await phase(opening=True)
        if errors and not opened:
            raise ConfigError(f"every opening request failed: {errors[0]}")
        cold = 0 if errors else sum(turn.new_tokens for turn in turns if turn.opening)
        replies, seconds, after = await phase(opening=False)
        if not replies:
            raise ConfigError(f"every turn failed: {errors[0]}")
        counted = {name: after[name] - before[name] for name in after.keys() & before if after[name] >= before[name]}
        measured = [turn for turn in turns if not turn.opening]
        return {
            "figures": figures(replies, counted) | {"cold_prefill_tok_s": cold / opening_s or None},
            "seconds": seconds,
            "turns": len(replies),
            "failed": len(errors),
            "first_error": errors[0] if errors else None,
            "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
            "planned_prompt_tokens": sum(turn.prompt_tokens for turn in measured),
            "output_tokens": sum(reply.output_tokens for reply in replies),
            "planned_output_tokens": sum(turn.output_tokens for turn in measured),
        }


def figures(replies: list[Reply], counted: dict[str, int]) -> dict[str, float | None]:
    """`counted` is how far each of the server's counters rose. A figure that cannot be known is None."""
    waits = [reply.first - reply.sent for reply in replies]
    paces = [(r.last - r.first) / (r.output_tokens - 1) for r in replies if r.output_tokens > 1 and r.last > r.first]
    found = {
        f"{name}_p{rank}_ms": 1e3 * float(np.percentile(values, rank)) if values else None
        for name, values in (("ttft", waits), ("tpot", paces))
        for rank in (50, 95)
    }
    arrivals = np.concatenate([np.linspace(reply.first, reply.last, reply.output_tokens) for reply in replies])
    span_s = float(np.ptp(np.quantile(arrivals, (0.1, 0.9)))) if len(arrivals) else 0
    hits = counted.get("prefix_cache_hits")
    asked = counted.get("prefix_cache_queries")
    if any(reply.cached_tokens is not None for reply in replies):  # Some servers leave out a zero.
        hits = sum(r.cached_tokens or 0 for r in replies)
        asked = sum(r.prompt_tokens for r in replies)
    accepted = counted.get("spec_decode_num_accepted_tokens")
    drafts = counted.get("spec_decode_num_drafts")
    return found | {
        "output_tok_s": 0.8 * (len(arrivals) - 1) / span_s if span_s else None,
        "cache_hit_percent": 100 * hits / asked if asked and hits is not None else None,
        "accepted_length": 1 + accepted / drafts if drafts and accepted is not None else None,
        "preemptions": counted.get("num_preemptions"),
    }
