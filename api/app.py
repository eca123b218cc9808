"""The routes."""

import asyncio
import gc
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import TypeVar

from fastapi import FastAPI
from msgspec import Struct, json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from braid.api.backend import Backend, Unavailable
from braid.api.cache_misses import CacheMisses
from braid.api.constraints.compiler import GrammarCompiler
from braid.api.dialects import reply
from braid.api.dialects.body import convert, parse
from braid.api.dialects.chat import ChatCompletionRequest, chat_completion_as_chat
from braid.api.dialects.completions_writer import ChatWriter, CompletionWriter
from braid.api.dialects.conversation import Chat
from braid.api.dialects.messages import MessagesRequest, messages_as_chat
from braid.api.dialects.messages_writer import MessagesWriter
from braid.api.dialects.reply import Writer, json_list, json_response
from braid.api.dialects.responses import ResponsesRequest, responses_as_chat
from braid.api.dialects.responses_writer import ResponsesWriter
from braid.api.dialects.schema import CompletionRequest, Count, Json, RequestOptions, refuse_unserved
from braid.api.endpoint import Endpoint, Handler, HttpContext, RequestIds, error_response
from braid.api.errors import ApiError, ContextOverflow
from braid.api.generation import Generation
from braid.api.keys import Keys
from braid.api.memory_budget import MemoryBudget
from braid.api.observability.request_log import LoggedRequests, RequestLog
from braid.api.prompt.processor import InputProcessor, Job, check_ids
from braid.api.threads import WorkerThreads
from braid.config import Config
from braid.protocol import Profile, Request, ResetPrefixCache, packed

log = logging.getLogger("braid.api")
Body = TypeVar("Body", bound=RequestOptions)
YOUNG_OBJECTS = 5000  # At Python's 700, one long history starts several collections, which walk whole prompts.
PROBE_TIMEOUT_S = 20.0
PROOF_S = 2.0  # A step this recent shows that the ranks run the model, so a loaded server needs no probe.
CONTROLS: dict[str, ResetPrefixCache | Profile] = {
    "/reset_prefix_cache": ResetPrefixCache(),
    "/start_profile": Profile(on=True),
    "/stop_profile": Profile(on=False),
}


class _DetokenizeRequest(Struct):
    tokens: list[Count]
    model: str | None = None


class _TokenizeOptions(Struct):
    """What /tokenize reads beyond a chat or a completion."""

    return_token_strs: bool = False


def create_app(
    config: Config, backend: Backend, request_log: RequestLog | None = None, *, behind_serve: bool = False
) -> FastAPI:
    """Raises `ConfigError` if the tokenizer, the template, the defaults or the key file cannot be used.

    `behind_serve`: Ray Serve will add `x-request-id` to every response.
    """
    gc.set_threshold(YOUNG_OBJECTS)
    keys = Keys(config)
    routes = _Routes(config, backend)
    budget = MemoryBudget()
    app = FastAPI(openapi_url=None)
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    app.add_middleware(LoggedRequests, request_log or RequestLog(config))
    app.add_middleware(RequestIds, echo=not behind_serve)
    table: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/v1/completions", routes.completions),
        ("POST", "/v1/messages", routes.messages),
        ("POST", "/v1/messages/count_tokens", routes.count_tokens),
        ("POST", "/v1/responses", routes.responses),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
        ("GET", "/health", routes.health),
        ("GET", "/health_generate", routes.health_generate),
        ("GET", "/metrics", routes.metrics),
        ("GET", "/version", routes.version),
    ]
    if config.enable_control_routes:
        table += [("POST", path, partial(routes.control, command)) for path, command in CONTROLS.items()]
    for method, path, handler in table:
        endpoint = Endpoint(path, handler, None if path.startswith("/health") else keys, budget)
        app.router.routes.append(Route(path, endpoint, methods=[method]))

    @app.exception_handler(HTTPException)
    async def no_route(request: HttpRequest, error: HTTPException) -> Response:
        return error_response(ApiError(error.detail, status=error.status_code), request.scope["path"])

    return app


class _Routes:
    def __init__(self, config: Config, backend: Backend) -> None:
        self._config = config
        self._backend = backend
        self._processor = InputProcessor(config)
        self._in_thread = WorkerThreads().run
        self._compiler = GrammarCompiler(self._processor.tokenizer, self._in_thread)
        self._cache_misses = CacheMisses(config, backend, self._processor, self._in_thread)
        self._started = int(time.time())
        self._probed = -PROOF_S
        self._probing = asyncio.Lock()

    async def chat(self, http: HttpContext) -> Response | None:
        chat = await self._in_thread(lambda: chat_completion_as_chat(self._read(http, ChatCompletionRequest)))
        job = await self._in_thread(self._processor.chat, chat, await self._backend.info())
        return await self._answer(
            http, job, lambda generation: ChatWriter(generation, chat, self._config.reasoning_field)
        )

    async def completions(self, http: HttpContext) -> Response | None:
        body = await self._in_thread(self._read, http, CompletionRequest)
        job = await self._in_thread(self._processor.completion, body, await self._backend.info())
        return await self._answer(http, job, lambda generation: CompletionWriter(generation, body))

    async def messages(self, http: HttpContext) -> Response | None:
        body = await self._in_thread(self._read, http, MessagesRequest)
        chat = await self._in_thread(messages_as_chat, body)
        job = await self._in_thread(self._processor.chat, chat, await self._backend.info())
        return await self._answer(http, job, partial(MessagesWriter, body, chat))

    async def count_tokens(self, http: HttpContext) -> Response:
        chat = await self._in_thread(lambda: messages_as_chat(self._read(http, MessagesRequest)))
        _, tokens = await self._in_thread(self._processor.prompt, chat)
        return json_response({"input_tokens": len(tokens)})

    async def responses(self, http: HttpContext) -> Response | None:
        body = await self._in_thread(self._read, http, ResponsesRequest)
        chat, tools = await self._in_thread(responses_as_chat, body)
        writer = partial(ResponsesWriter, body, chat, tools, http.id, self._model(chat))
        try:
            job = await self._in_thread(self._processor.chat, chat, await self._backend.info())
        except ContextOverflow as error:
            if not body.stream:
                raise
            return Response(writer(None).failure(error), media_type="text/event-stream")  # As Codex expects it.
        return await self._answer(http, job, writer)

    async def models(self, _: HttpContext) -> Response:
        return json_response({"object": "list", "data": await self._model_cards()})

    async def model(self, http: HttpContext) -> Response:
        name = http.path_params["name"]
        self._check_model(name)
        if not name:
            return await self.models(http)
        return json_response(next(card for card in await self._model_cards() if card["id"] == name))

    async def _model_cards(self) -> list[Json]:
        info = await self._backend.info()
        shared = {"object": "model", "created": self._started, "owned_by": "braid", "root": self._config.model}
        if pinned := self._config.benchmark_accepted_length:  # It makes the outputs wrong, so clients can check.
            shared["benchmark_accepted_length"] = pinned
        if self._config.benchmark_simulated_node:
            shared["benchmark_simulated_node"] = True
        return [{"id": name, **shared, "max_model_len": info.max_model_len} for name in self._config.model_names]

    async def tokenize(self, http: HttpContext) -> Response:
        info = await self._backend.info()

        def answer() -> Response:
            fields = parse(http.body, ChatCompletionRequest, CompletionRequest, _TokenizeOptions)
            body: Chat | CompletionRequest
            if "messages" in fields:
                body = chat_completion_as_chat(self._typed(http, fields, ChatCompletionRequest))
                _, tokens = self._processor.prompt(body)
            elif isinstance((body := self._typed(http, fields, CompletionRequest)).prompt, str):
                tokens = self._processor.encode(body.prompt, body)
            else:
                raise ApiError("prompt must be a string", "prompt")
            tokens = self._processor.truncated(tokens, body, info)
            names = (
                json_list(map(self._processor.tokenizer.name_of, tokens)) if fields.get("return_token_strs") else None
            )
            sizes = {"count": len(tokens), "max_model_len": info.max_model_len}
            return json_response(sizes | {"tokens": json_list(tokens), "token_strs": names})

        return await self._in_thread(answer)

    async def detokenize(self, http: HttpContext) -> Response:
        info = await self._backend.info()

        def answer() -> Response:
            body = convert(parse(http.body, _DetokenizeRequest), _DetokenizeRequest)
            self._check_model(body.model)
            return json_response({"prompt": self._processor.tokenizer.decode(check_ids(body.tokens, info, "tokens"))})

        return await self._in_thread(answer)

    async def health(self, _: HttpContext) -> Response:
        if not await self._backend.healthy():
            raise ApiError("No replica is ready", status=503)
        return Response()

    async def health_generate(self, http: HttpContext) -> Response:
        await self.health(http)
        with suppress(TimeoutError):
            async with asyncio.timeout(PROBE_TIMEOUT_S), self._probing:
                if min(time.monotonic() - self._probed, self._backend.idle_s()) > PROOF_S:
                    name = f"health-{secrets.token_hex(8)}"  # As a salt, it keeps a probe from passing for a retry.
                    probe = Request(name, packed([0]), max_tokens=1, priority=-(2**31), cache_salt=name)
                    async with aclosing(self._backend.generate(probe)) as outputs:
                        if not (output := await anext(outputs, None)) or not output.tokens:
                            raise Unavailable("The model generated nothing")
                    self._probed = time.monotonic()
                return Response()
        raise Unavailable(f"The model generated nothing in {PROBE_TIMEOUT_S:g} s")

    async def metrics(self, http: HttpContext) -> Response:
        text = await self._backend.metrics(http.entry.key_name)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def version(self, _: HttpContext) -> Response:
        try:
            return json_response({"version": version("braid-serve")})
        except PackageNotFoundError:  # Run from a checkout that was never installed.
            return json_response({"version": "unknown"})

    async def control(self, command: ResetPrefixCache | Profile, _: HttpContext) -> Response:
        await self._backend.control(command)
        return Response()

    async def _answer(self, http: HttpContext, job: Job, make: Callable[[Generation], Writer]) -> Response | None:
        grammar = await self._compiler.grammar(job.requirements) if job.requirements else None
        job = job.with_id_and_grammar(http.id, grammar)
        generation = Generation(job, self._processor.tokenizer, http.entry, self._model(job.options), http.account)
        with self._backend.admission(len(job.requests)) as free:
            generate = self._cache_misses.watching(generation, http.headers)
            async with aclosing(generation.deltas(generate, free)) as deltas:
                if not job.options.stream:
                    return await reply.whole(deltas, make(generation))
                await reply.stream(deltas, make(generation), http.send, generation)
        return None

    def _read(self, http: HttpContext, kind: type[Body]) -> Body:
        return self._typed(http, parse(http.body, kind), kind)

    def _typed(self, http: HttpContext, fields: Json, kind: type[Body]) -> Body:
        """The body, over the fields that may also come as headers."""
        headers = http.headers
        hints = Json()
        agent = [headers.get(f"x-claude-code-{name}-id") for name in ("session", "agent")]
        if session := headers.get("x-session-id") or "/".join(filter(None, agent)):
            hints["session_id"] = session[:1024]
        if priority := headers.get("x-vllm-priority"):
            try:
                hints["priority"] = int(priority)
            except ValueError:
                raise ApiError("X-Vllm-Priority must be an integer", "priority") from None
        body = convert(hints | fields, kind)
        http.entry.session = body.session_id
        if key_name := http.entry.key_name:  # A cache hit would tell one caller what another has sent.
            body.cache_salt = json.encode([key_name, body.cache_salt]).decode()
        refuse_unserved(body)
        self._check_model(body.model)
        return body

    def _model(self, options: RequestOptions) -> str:
        return options.model or self._config.model_names[0]

    def _check_model(self, name: str | None) -> None:
        if name and name not in self._config.model_names:
            message = f"The model {name[:100]!r} does not exist. /v1/models lists those served"
            raise ApiError(message, "model", 404, "model_not_found")
