"""Any OpenAI-compatible server, as the commands that measure one see it. Every failure is a `ConfigError`."""

import json
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import typer
from prometheus_client.parser import text_string_to_metric_families

from braid.config import ConfigError

SILENCE_S = 600


class Refused(ConfigError):
    """The server answered, and its status was not 200."""

    def __init__(self, where: str, status: int, text: str) -> None:
        super().__init__(f"{where} answered {status}: {text[:400]!r}")
        self.status = status


class Server:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str | None) -> None:
        self._http, self.model = http, model
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.max_model_len: int | None = None
        self.pinned_accepted_length: int | None = None
        self.simulated = False

    @property
    def about(self) -> dict[str, Any]:
        about = {"url": self.url, "model": self.model, "benchmark_accepted_length": self.pinned_accepted_length}
        return about | ({"benchmark_simulated_node": True} if self.simulated else {})

    @asynccontextmanager
    async def call(self, path: str, body: dict[str, Any] | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST, or without a body a GET. An answer that the caller's block cannot read is the server's fault."""
        where = self.url + path
        body = body and {"model": self.model, **body}
        try:
            async with self._http.request("POST" if body else "GET", where, json=body, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise Refused(where, reply.status, await reply.text(errors="replace"))
                yield reply
        except ConfigError:
            raise
        except aiohttp.InvalidURL:
            raise ConfigError(f"{self.url!r} is not a URL") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConfigError(f"no answer from {where}: {type(error).__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"the answer of {where} is not in OpenAI's form: {error!r}") from None

    async def counters(self) -> Counter[str]:
        """Each of vLLM's counters that the server offers, summed over its series."""
        sums: Counter[str] = Counter()
        with suppress(ConfigError):
            async with self.call("/metrics") as reply:
                for family in text_string_to_metric_families(await reply.text()):
                    for sample in family.samples:
                        if sample.name.startswith("vllm:") and sample.name.endswith("_total"):
                            sums[sample.name.removeprefix("vllm:").removesuffix("_total")] += int(sample.value)
        return sums

    async def read_model_card(self) -> None:
        try:
            async with self.call("/v1/models") as reply:
                cards = {card["id"]: card for card in json.loads(await reply.read())["data"]}
        except Refused:
            if not self.model:
                raise
            cards = {}
        if not (self.model or cards):
            raise ConfigError(f"{self.url} lists no model: name one with --model")
        self.model = self.model or next(iter(cards))
        card = cards.get(self.model, {})
        self.max_model_len = card.get("max_model_len")
        self.pinned_accepted_length = card.get("benchmark_accepted_length")
        self.simulated = bool(card.get("benchmark_simulated_node"))
        if self.simulated:
            typer.secho(f"WARNING: {self.url} is a simulated node, so its outputs are wrong.", fg="red", err=True)
        if self.pinned_accepted_length:
            typer.secho(f"WARNING: {self.url} pins its accepted length, so its outputs are wrong.", fg="red", err=True)


@asynccontextmanager
async def connect(urls: list[str], model: str | None, api_key: str | None) -> AsyncIterator[list[Server]]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_S),
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # Sooner than a server would close it.
        read_bufsize=1 << 22,
    ) as http:
        servers = [Server(http, url, model) for url in urls]
        for server in servers:
            await server.read_model_card()
        yield servers
