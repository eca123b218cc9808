"""One line of JSON for each HTTP request, refusals included, and the counts behind `/metrics`."""

import json
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from braid.api.observability.entry import NAME_CHARS, LogEntry
from braid.config import Config

log = logging.getLogger("braid.requests")

ENTRY = "braid.log_entry"  # Its key in the ASGI scope.


@dataclass
class RequestCounts:
    """Since this ingress started."""

    requests: Counter[tuple[str, int]] = field(default_factory=Counter)  # By route and status.
    prompt_tokens: Counter[str] = field(default_factory=Counter)  # By key name, like the next two.
    cached_tokens: Counter[str] = field(default_factory=Counter)
    completion_tokens: Counter[str] = field(default_factory=Counter)

    def add(self, entry: LogEntry) -> None:
        self.requests[entry.route, entry.status] += 1
        if entry.usage and entry.first_answered:
            key_name = entry.key_name or ""
            self.prompt_tokens[key_name] += entry.usage.prompt
            self.cached_tokens[key_name] += entry.usage.cached
            self.completion_tokens[key_name] += entry.usage.completion


class RequestLog:
    def __init__(self, config: Config) -> None:
        self.counts = RequestCounts()
        self.open_requests = 0
        self._tracer = None
        if config.otlp_traces_endpoint:
            from braid.api.observability.tracing import RequestTracer  # The exporters take a while to import.

            self._tracer = RequestTracer(config.otlp_traces_endpoint, config.model_names[0])

    def write(self, entry: LogEntry) -> None:
        self.counts.add(entry)
        if _is_poll(entry):
            log.debug("%s", json.dumps(entry.fields()))
            return
        fields = entry.fields()
        if self._tracer:
            fields["trace_id"] = self._tracer.export(entry)
        log.info("%s", json.dumps(fields))  # In ASCII, so nothing that a client sends can break the line.

    def close(self) -> None:
        """Sends the spans that are still held."""
        if self._tracer:
            self._tracer.close()


def _is_poll(entry: LogEntry) -> bool:
    """Probes and scrapes come every few seconds, and would bury the rest."""
    return entry.route.startswith("/health") or (entry.route == "/metrics" and entry.status == 200)


class LoggedRequests:
    """ASGI middleware. It opens a `LogEntry`, which the routes fill in, and writes it however the request ends."""

    def __init__(self, app: ASGIApp, request_log: RequestLog) -> None:
        self._app, self._log = app, request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        entry = scope[ENTRY] = LogEntry(
            id=headers.get("x-request-id", "")[:NAME_CHARS],
            method=scope["method"],
            path=scope["path"],
            traceparent=headers.get("traceparent"),
            tracestate=headers.get("tracestate"),
        )

        async def send_and_note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
            await send(message)

        self._log.open_requests += 1
        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            self._log.open_requests -= 1
            entry.ended = time.monotonic()
            self._log.write(entry)
