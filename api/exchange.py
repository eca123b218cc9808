"""What every route shares: the request id, the key, the body's limit, hang-ups and the shape of errors."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from braid.api import limits
from braid.api.dialects.reply import as_api_error, json_response
from braid.api.errors import ApiError
from braid.api.keys import Keys
from braid.api.observability.entry import LogEntry
from braid.api.observability.request_log import ENTRY


@dataclass(frozen=True)
class Exchange:
    id: str
    headers: Headers
    body: bytes
    send: Send
    entry: LogEntry
    path_params: dict[str, str]


Handler = Callable[[Exchange], Awaitable[Response | None]]  # None: it has sent a stream itself.


def error_response(error: ApiError, path: str) -> Response:
    return json_response(error.anthropic() if "/v1/messages" in path else error.openai(), error.status)


class RequestIds:
    """ASGI middleware. It gives each request one id that is safe to log, and names it in the response."""

    def __init__(self, app: ASGIApp, *, echo: bool) -> None:
        """`echo`: whether to send `x-request-id`. Anthropic's clients read `request-id`, which is always sent."""
        self._app = app
        self._names = ("x-request-id", "request-id") if echo else ("request-id",)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if re.fullmatch(r"[!-~]{1,256}", given) else secrets.token_hex(16)
        headers["x-request-id"] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(dict.fromkeys(self._names, request_id))
            await send(message)

        await self._app(scope, receive, send_with_id)


class Endpoint:
    """An ASGI application around one handler, which is cancelled if the client hangs up."""

    def __init__(self, route: str, handler: Handler, keys: Keys | None) -> None:
        self._route, self._handler, self._keys = route, handler, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request_id = request.headers["x-request-id"]
        entry: LogEntry = scope[ENTRY]
        entry.id, entry.route = request_id, self._route
        answered = False

        async def send_and_note_end(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.body":
                answered = not message.get("more_body")
            await send(message)

        async def cancel_on_hang_up(work: asyncio.Future[Response | None]) -> None:
            try:
                while (await receive())["type"] != "http.disconnect":
                    pass
            finally:
                if not answered:
                    work.cancel()

        try:
            entry.key_name = await self._keys.check(request.headers) if self._keys else None
            exchange = Exchange(
                request_id, request.headers, await _read(request), send_and_note_end, entry, request.path_params
            )
            work = asyncio.ensure_future(self._handler(exchange))
            watcher = asyncio.create_task(cancel_on_hang_up(work))
            try:
                await asyncio.wait([work])
            finally:
                watcher.cancel()
                work.cancel()
            response = None if work.cancelled() else work.result()
        except ClientDisconnect:
            return
        except Exception as error:
            response = error_response(as_api_error(error, request_id), scope["path"])
        if response:
            await response(scope, receive, send_and_note_end)


async def _read(request: Request) -> bytes:
    too_large = ApiError(f"The body exceeds {limits.BODY_BYTES} bytes", status=413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > limits.BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size := size + len(chunk)) > limits.BODY_BYTES:
            raise too_large
    return b"".join(chunks)
