"""One run of a workload against one server, and its figures."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import typer

from braid.cli.agents.workload import Costs, Turn, conversations, words
from braid.cli.client import Refused, Server
from braid.config import ConfigError

SETTLE_S = 0.5  # A server's counters trail its answers.
PROBE_WORDS = (8, 64)
OUTPUTS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass(frozen=True)
class Reply:
    sent: float
    first: float
    last: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


class Bench:
    def __init__(self, server: Server, turns: list[Turn], body: dict[str, Any], seed: int) -> None:
        self._server, self._turns, self._seed = server, turns, seed
        self._body = {"ignore_eos": True} | body

    async def prepare(self) -> None:
        """Learn from the usage of three small prompts what words and messages cost."""
        longest = max(turn.prompt_tokens + turn.output_tokens for turn in self._turns)
        if longest > (limit := self._server.max_model_len or longest):
            raise ConfigError(f"the longest turn has {longest} tokens, but {self._server.url} takes {limit}")
        rng, (few, many) = random.Random(0), PROBE_WORDS
        try:
            short = await self._chat([words(rng, few)], 1)
        except Refused as refusal:
            if refusal.status not in (400, 422):
                raise
            del self._body["ignore_eos"]  # It is not one of OpenAI's fields.
            short = await self._chat([words(rng, few)], 1)
            typer.echo(f"Warning: {self._server.url} refuses ignore_eos, so its answers may end early.", err=True)
        long = await self._chat([words(rng, many)], 1)
        three = await self._chat([words(rng, few)] * 3, 8)
        if (word := (long.prompt_tokens - short.prompt_tokens) / (many - few)) <= 0:
            raise ConfigError(f"{self._server.url} counts no more prompt_tokens in a longer prompt")
        message = (three.prompt_tokens - short.prompt_tokens) / 2 - few * word
        self._costs = Costs(word, message, short.prompt_tokens - few * word - message)

    async def run(self, advance: Callable[[], None]) -> dict[str, Any]:
        turns, texts = self._turns, conversations(self._turns, self._costs, self._seed)
        sent, ended = ([asyncio.Event() for _ in turns] for _ in range(2))
        errors: list[str] = []

        async def take(index: int) -> Reply | None:
            turn = turns[index]
            if turn.parent is not None:
                await (sent if turn.overlaps else ended)[turn.parent].wait()
            await asyncio.sleep(turn.delay_s)
            sent[index].set()
            try:
                return await self._chat(texts[index], turn.output_tokens)
            except ConfigError as error:
                errors.append(str(error))
                return None
            finally:
                ended[index].set()
                advance()

        async def phase(opening: bool) -> tuple[list[Reply], float, Counter[str]]:
            start = perf_counter()
            replies = await asyncio.gather(*(take(i) for i, turn in enumerate(turns) if turn.opening == opening))
            seconds = perf_counter() - start
            await asyncio.sleep(SETTLE_S)
            return list(filter(None, replies)), seconds, await self._server.counters()

        opened, opening_s, before = await phase(opening=True)
        if errors and not opened:
            raise ConfigError(f"every opening request failed: {errors[0]}")
        cold = 0 if errors else sum(turn.prompt_tokens - turn.shared_tokens for turn in turns if turn.opening)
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

    async def _chat(self, texts: list[str], max_tokens: int) -> Reply:
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        fixed = {"messages": messages, "max_tokens": max_tokens, "stream": True}
        body = self._body | fixed | {"stream_options": {"include_usage": True}}
        sent, times, usage = perf_counter(), list[float](), None
        async with self._server.call("/v1/chat/completions", body) as reply:
            async for line in reply.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                now, chunk = perf_counter(), json.loads(line[5:])
                if chunk.get("error"):
                    raise ConfigError(f"{self._server.url} failed in mid-answer: {chunk['error']!r}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    ends = choice.get("finish_reason") and len(times) != 1  # A lone piece of output has no pace.
                    if ends or any(map((choice.get("delta") or {}).get, OUTPUTS)):
                        times.append(now)
            if not (usage and times):
                raise ConfigError(f"a stream from {self._server.url} ended without {'usage' if times else 'output'}")
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            return Reply(
                sent, times[0], times[-1], int(usage["prompt_tokens"]), int(usage["completion_tokens"]), cached
            )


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
    hits, asked = counted.get("prefix_cache_hits"), counted.get("prefix_cache_queries")
    if any(reply.cached_tokens is not None for reply in replies):  # Some servers leave out a zero.
        hits, asked = sum(r.cached_tokens or 0 for r in replies), sum(r.prompt_tokens for r in replies)
    accepted, drafts = counted.get("spec_decode_num_accepted_tokens"), counted.get("spec_decode_num_drafts")
    return found | {
        "output_tok_s": 0.8 * (len(arrivals) - 1) / span_s if span_s else None,
        "cache_hit_percent": 100 * hits / asked if asked and hits is not None else None,
        "accepted_length": 1 + accepted / drafts if drafts and accepted is not None else None,
        "preemptions": counted.get("num_preemptions"),
    }
