"""Sends a generation to the client, streamed or whole, in the words of one dialect's writer."""

import asyncio
import io
import logging
import time
import traceback
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Send

from braid.api import limits
from braid.api.backend import Unavailable
from braid.api.dialects.events import Delta, merged
from braid.api.dialects.schema import Json
from braid.api.errors import ApiError
from braid.api.generation import Generation

log = logging.getLogger("braid.api")
LIST_BATCH = 1 << 16
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Writer(Protocol):
    """All but `whole` return server-sent events, and any of them may be the first to be called."""

    def delta(self, delta: Delta) -> bytes: ...
    def ping(self) -> bytes: ...
    def end(self) -> bytes: ...
    def failure(self, error: ApiError) -> bytes: ...
    def whole(self, choices: list[Delta]) -> Json: ...


def event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_event(data: Json) -> bytes:
    return b"event: " + data["type"].encode() + b"\n" + event(data)


def json_response(data: Any, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 503 else None
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def json_list(items: Iterable[int | str]) -> msgspec.Raw:
    """In batches, since millions of items would take ten times the memory as objects, and hold the GIL for long."""
    text = io.BytesIO()
    rest = iter(items)
    text.write(b"[")
    while batch := list(islice(rest, LIST_BATCH)):
        text.write((b"," if text.tell() > 1 else b"") + msgspec.json.encode(batch)[1:-1])
    text.write(b"]")
    return msgspec.Raw(text.getvalue())


def as_api_error(error: Exception, request_id: str) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Unavailable):
        log.warning("request %s: unavailable: %s", request_id, error)
        return ApiError(str(error) or "The server cannot take the request now", status=503)
    frames = "".join(traceback.format_tb(error.__traceback__))  # Not the message, which may quote a prompt.
    log.error("request %s: %s\n%s", request_id, type(error).__name__, frames)
    return ApiError("The server failed. Its log has the details under this request's id", status=500)


async def whole(deltas: AsyncIterator[Delta | None], writer: Writer) -> Response:
    choices: dict[int, list[Delta]] = {}
    async for delta in deltas:
        if delta:
            choices.setdefault(delta.index, []).append(delta)
    return await asyncio.to_thread(
        lambda: json_response(writer.whole([merged(choices[index]) for index in sorted(choices)]))
    )


async def stream(deltas: AsyncIterator[Delta | None], writer: Writer, send: Send, generation: Generation) -> None:
    """Headers wait for the first delta or keep-alive, so that a refusal before then has a real status."""
    sent: float | None = None
    job = generation.job
    # A choice's first chunk may repeat the whole prompt, and is then written off the event loop.
    bulky = set(range(len(job.requests)) if job.options.repeats_prompt else ())
    try:
        async for delta in deltas:
            if sent is None:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                sent = 0.0
            if delta is None:
                data = writer.ping() if time.monotonic() - sent > limits.KEEP_ALIVE_S / 4 else b""
            elif delta.index in bulky:
                bulky.remove(delta.index)
                data = await asyncio.to_thread(writer.delta, delta)
            else:
                data = writer.delta(delta)
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                sent = time.monotonic()
        last = writer.end()
    except Exception as error:
        if sent is None:
            raise
        last = writer.failure(as_api_error(error, generation.id))
    await send({"type": "http.response.body", "body": last})
