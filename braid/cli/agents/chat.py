"""Streamed chat requests of a chosen size to one server, timed."""

import json
import random
from time import perf_counter
from typing import Any

import typer

from braid.cli.agents.sessions import Reply
from braid.cli.agents.workload import TokenCosts, words
from braid.cli.client import Refused, Server
from braid.config import ConfigError

FEW_WORDS, MANY_WORDS = 8, 64
OUTPUTS = ("content", "reasoning", "reasoning_content", "tool_calls")


class ChatClient:
    costs: TokenCosts  # Set by `calibrate`.

    def __init__(self, server: Server, body: dict[str, Any]) -> None:
        self._server = server
        self._body = {"ignore_eos": True} | body

    async def calibrate(self) -> None:
        """Learn from the usage of three small prompts what words and messages cost."""
        rng = random.Random(0)
        try:
            short = await self.ask([words(rng, FEW_WORDS)], 1)
        except Refused as refusal:
            if refusal.status not in (400, 422):
                raise
            del self._body["ignore_eos"]  # It is not one of OpenAI's fields.
            short = await self.ask([words(rng, FEW_WORDS)], 1)
            typer.echo(f"Warning: {self._server.url} refuses ignore_eos, so its answers may end early.", err=True)
        long = await self.ask([words(rng, MANY_WORDS)], 1)
        three = await self.ask([words(rng, FEW_WORDS)] * 3, 8)
        word = (long.prompt_tokens - short.prompt_tokens) / (MANY_WORDS - FEW_WORDS)
        if word <= 0:
            raise ConfigError(f"{self._server.url} counts no more prompt_tokens in a longer prompt")
        message = (three.prompt_tokens - short.prompt_tokens) / 2 - FEW_WORDS * word
        self.costs = TokenCosts(word, message, prompt=short.prompt_tokens - FEW_WORDS * word - message)

    async def ask(self, texts: list[str], max_tokens: int) -> Reply:
        """`texts` are the user's and the assistant's in turn."""
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        fixed = {"messages": messages, "max_tokens": max_tokens, "stream": True}
        body = self._body | fixed | {"stream_options": {"include_usage": True}}
        times: list[float] = []
        usage = None
        sent = perf_counter()
        async with self._server.call("/v1/chat/completions", body) as reply:
            async for line in reply.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                now = perf_counter()
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise ConfigError(f"{self._server.url} failed in mid-answer: {chunk['error']!r}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    ends = choice.get("finish_reason") and len(times) != 1  # A lone piece of output has no pace.
                    if ends or any(map((choice.get("delta") or {}).get, OUTPUTS)):
                        times.append(now)
            if not (usage and times):
                raise ConfigError(f"a stream from {self._server.url} ended without {'usage' if times else 'output'}")
            return Reply(
                sent,
                first=times[0],
                last=times[-1],
                prompt_tokens=int(usage["prompt_tokens"]),
                output_tokens=int(usage["completion_tokens"]),
                cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            )
