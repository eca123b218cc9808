"""What every route shares: the request id, the key, the body's limit, hang-ups and the shape of errors."""

import asyncio
import io
import re
import secrets
import traceback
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
from braid.api.memory_budget import MemoryAccount, MemoryBudget
from braid.api.observability.entry import LogEntry
from braid.api.observability.request_log import ENTRY
from braid.api.threads import has_large_body

SLICE_BYTES = 256 << 10


@dataclass(frozen=True)
class HttpContext:
    """One HTTP request as its handler gets it, with the body read and the key checked."""

    id: str
    headers: Headers
    body: bytes
    send: Send
    entry: LogEntry
    account: MemoryAccount
    path_params: dict[str, str]


Handler = Callable[[HttpContext], Awaitable[Response | None]]  # None: it has sent a stream itself.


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
    """An ASGI application around one handler, which is cancelled if the client hangs up or stops reading."""

    def __init__(self, route: str, handler: Handler, keys: Keys | None, budget: MemoryBudget) -> None:
        self._route, self._handler, self._keys, self._budget = route, handler, keys, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request_id = request.headers["x-request-id"]
        entry: LogEntry = scope[ENTRY]
        entry.id, entry.route = request_id, self._route
        with self._budget.account() as account:
            sender = _Sender(send, account)
            try:
                entry.key_name = await self._keys.check(request.headers) if self._keys else None
                body = await _read(request, account)
            except ClientDisconnect:
                return
            except Exception as error:
                await error_response(as_api_error(error, request_id), scope["path"])(scope, receive, sender)
                return
            http = HttpContext(request_id, request.headers, body, sender, entry, account, request.path_params)
            await _while_connected(asyncio.create_task(self._answer(http, scope, receive)), receive, sender)

    async def _answer(self, http: HttpContext, scope: Scope, receive: Receive) -> None:
        has_large_body.set(http.account.large)
        try:
            response = await self._handler(http)
        except Exception as error:
            response = error_response(as_api_error(error, http.id), scope["path"])
            traceback.clear_frames(error.__traceback__)  # They hold the prompt, in a cycle that is collected late.
        if response:
            await response(scope, receive, http.send)


class _Sender:
    """ASGI's `send`, which keeps count of what the client has not taken."""

    def __init__(self, send: Send, account: MemoryAccount) -> None:
        self._send = send
        self.account = account
        self.answered = False

    async def __call__(self, message: Message) -> None:
        if len(message.get("body", b"")) > SLICE_BYTES:
            return await self._send_in_slices(message)
        self.answered = message["type"] == "http.response.body" and not message.get("more_body")
        self.account.begin_send()
        try:
            await self._send(message)
        finally:
            self.account.end_send()

    async def _send_in_slices(self, message: Message) -> None:
        """The server would buffer one large message whole, where nothing counts it or can take it back."""
        body = message["body"]
        self.account.add_unread(len(body))
        for start in range(0, len(body), SLICE_BYTES):
            more = bool(message.get("more_body")) or start + SLICE_BYTES < len(body)
            await self({**message, "body": body[start : start + SLICE_BYTES], "more_body": more})
        self.account.add_unread(-len(body))


async def _while_connected(work: asyncio.Task[None], receive: Receive, sender: _Sender) -> None:
    async def cancel_on_hang_up() -> None:
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            if not sender.answered:
                work.cancel()

    sender.account.disconnect = work.cancel
    watcher = asyncio.create_task(cancel_on_hang_up())
    try:
        while not work.done():
            await asyncio.wait([work], timeout=limits.UNREAD_S / 10)
            if sender.account.blocked_s > limits.UNREAD_S:
                work.cancel()
    finally:
        watcher.cancel()
        work.cancel()
    if not work.cancelled():
        work.result()


async def _read(request: Request, account: MemoryAccount) -> bytes:
    too_large = f"The body exceeds {limits.BODY_BYTES} bytes"
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > limits.BODY_BYTES:
        raise ApiError(too_large, status=413)
    body = io.BytesIO()
    began = asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout(limits.BODY_S) as timeout:
            async for chunk in request.stream():
                if body.tell() + len(chunk) > limits.BODY_BYTES:
                    raise ApiError(too_large, status=413)
                account.add_body(len(chunk))
                body.write(chunk)
                timeout.reschedule(began + limits.BODY_S + body.tell() / limits.BODY_BYTES_PER_S)
    except TimeoutError:
        raise ApiError("The body did not arrive in time", status=408) from None
    return body.getvalue()
