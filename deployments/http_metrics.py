"""Requests by route and status, and tokens by key name. Each ingress counts its own, and a scrape asks them all."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import Context
from copy import deepcopy
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily
from ray import serve

from braid.api.observability.request_log import RequestCounts

PEERS_S = 1.0  # A scrape waits this long for the other ingresses.
SCRAPER = "metrics"  # The name of a key that sees every key's tokens. Any other sees only its own.
BY_KEY = {
    "prompt_tokens": "Prompt tokens, cached or not, by the name of the caller's key.",
    "cached_tokens": "Prompt tokens that were cached, by the name of the caller's key.",
    "completion_tokens": "Tokens generated, by the name of the caller's key.",
}


class IngressCounts:
    """Scrapes reach any ingress, so without the others' counts each series would come and go."""

    def __init__(self, own: RequestCounts) -> None:
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._own = own
        self._peers = serve.get_deployment_handle(context.deployment)

    def own_counts(self) -> tuple[str, RequestCounts]:
        """A copy, since another thread may read it."""
        return self._name, deepcopy(self._own)

    async def counts(self) -> dict[str, RequestCounts]:
        """By the name of each ingress that answers in time."""
        answers = []
        with suppress(Exception):
            # In a context of its own, or Serve would give every call the id of the HTTP request.
            answers = await asyncio.wait_for(asyncio.create_task(self._ask(), context=Context()), 2 * PEERS_S)
        return dict([*answers, self.own_counts()])

    async def _ask(self) -> list[tuple[str, RequestCounts]]:
        calls = self._peers.broadcast("request_counts")
        answers = await calls.results_async(timeout_s=PEERS_S, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]


@dataclass
class RequestMetrics:
    """A Prometheus collector."""

    model: str
    counts: Mapping[str, RequestCounts]  # By ingress.
    reader: str | None  # The name of the caller's key, on a server that has keys.

    def collect(self) -> Iterator[CounterMetricFamily]:
        labels = ["model_name", "ingress"]
        requests = CounterMetricFamily(
            "braid:http_requests", "HTTP requests that have ended.", labels=[*labels, "route", "status"]
        )
        for ingress, counts in self.counts.items():
            for (route, status), count in counts.requests.items():
                requests.add_metric([self.model, ingress, route, str(status)], count)
        yield requests
        for name, description in BY_KEY.items():
            tokens = CounterMetricFamily(f"braid:key_{name}", description, labels=[*labels, "key_name"])
            for ingress, counts in self.counts.items():
                for key_name, count in getattr(counts, name).items():
                    if self.reader in (None, SCRAPER, key_name):
                        tokens.add_metric([self.model, ingress, key_name], count)
            yield tokens
