"""Says why a turn missed the prefix cache, by comparing it with the last turn of its session."""

import logging
from bisect import bisect_right
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Literal, NamedTuple

import jinja2
from cachetools import LRUCache
from jinja2 import nodes
from jinja2.visitor import NodeTransformer
from msgspec import Struct, json
from starlette.datastructures import Headers

from braid.api.backend import Backend
from braid.api.dialects.conversation import Chat
from braid.api.generation import Generation
from braid.api.keys import key_digests
from braid.api.prompt.processor import InputProcessor
from braid.api.prompt.template import Template
from braid.api.prompt.tokenizer import Tokenizer
from braid.config import Config
from braid.protocol import EngineInfo, Ids, Output, Request, packed

log = logging.getLogger("braid.api")
KEPT_TOKENS = 16 << 20  # In about 64 MB.
TURN_TOKENS = 256  # What a turn's bookkeeping is counted as.
_STRIDE = 4096

Generate = Callable[[Request], AsyncGenerator[Output, None]]
Reason = Literal["hit", "diverged", "evicted", "other_replica", "not_cached", "unknown"]
_DETAILS: dict[Reason, str] = {
    "hit": "The prompt agrees with the last turn of this session that this ingress served, and reused it",
    "diverged": "The prompt parts from the last turn of this session that this ingress served",
    "evicted": "The replica that ran the earlier turn no longer held all that matched",
    "other_replica": "The earlier turn ran on another replica",
    "not_cached": "Prefix caching is off, or prompt_logprobs bypassed it",
    "unknown": "This ingress knows no earlier turn of this session: there was none, another ingress served it, "
    "it was forgotten, or the request names no session",
}


class Explanation(Struct, frozen=True):
    reason: Reason
    detail: str
    matched_tokens: int | None = None
    diverged_in: str | None = None


UNKNOWN = Explanation("unknown", _DETAILS["unknown"])
NOT_CACHED = Explanation("not_cached", _DETAILS["not_cached"])


@dataclass(frozen=True, eq=False)
class _Turn:
    tokens: Ids  # The prompt, then the answer.
    prompt_tokens: int
    replica: str


class CacheMisses:
    """A turn is compared only with the one that it replaces.

    So whoever has a session's key, salt and id still gets only one guess at each of its turns.
    """

    def __init__(
        self,
        config: Config,
        backend: Backend,
        processor: InputProcessor,
        in_thread: Callable[..., Awaitable[Explanation]],
    ) -> None:
        """`in_thread` runs a function off the event loop."""
        self._caching = config.enable_prefix_caching
        self._backend = backend
        self._in_thread = in_thread
        self._locator = _Locator(processor.template, processor.tokenizer) if processor.template else None
        self._turns = LRUCache[bytes, _Turn](KEPT_TOKENS, lambda turn: len(turn.tokens) + TURN_TOKENS)

    def watching(self, generation: Generation, headers: Headers) -> Generate:
        """The backend's `generate`, through which a chat's first choice becomes its session's latest turn."""
        chat = generation.job.options
        if not isinstance(chat, Chat):
            return self._backend.generate
        asked = headers.get("x-explain-cache", "false").lower() not in ("false", "0")
        cacheable = self._caching and chat.prompt_logprobs is None
        if asked:
            generation.extras["cache_explanation"] = UNKNOWN if cacheable else NOT_CACHED
        if not (cacheable and chat.session_id):
            return self._backend.generate
        session = sha256(json.encode([key_digests(headers), chat.cache_salt, chat.session_id])).digest()
        first = generation.job.requests[0]

        async def compare(earlier: _Turn | None, output: Output) -> None:
            found = UNKNOWN
            if earlier:
                found = await self._in_thread(self._explain, earlier, chat, first, output, await self._backend.info())
            generation.extras["cache_explanation"] = found
            log.info("request %s: %d tokens cached: %r", generation.id, output.cached_tokens, found)

        def generate(request: Request) -> AsyncGenerator[Output, None]:
            if request is not first:
                return self._backend.generate(request)
            return self._recorded(session, request, compare if asked else None)

        return generate

    async def _recorded(
        self, session: bytes, request: Request, compare: Callable[[_Turn | None, Output], Awaitable[None]] | None
    ) -> AsyncGenerator[Output, None]:
        """The request's outputs. It becomes the session's turn at its first token, which waits for `compare`."""
        turn = None
        generated: list[int] = []
        replica = ""
        try:
            async with aclosing(self._backend.generate(request)) as outputs:
                async for output in outputs:
                    generated += output.tokens
                    replica = output.replica
                    if turn is None and output.tokens:
                        earlier = self._turns.get(session)
                        turn = self._turns[session] = _Turn(request.prompt, len(request.prompt), replica)
                        if compare:
                            await compare(earlier, output)
                    yield output
        finally:
            if turn and self._turns.get(session) is turn:
                computed = turn.tokens + packed(generated[:-1])  # No engine has computed the last token.
                self._turns[session] = _Turn(computed, turn.prompt_tokens, replica)

    def _explain(self, earlier: _Turn, chat: Chat, request: Request, first: Output, info: EngineInfo) -> Explanation:
        def blocks(tokens: int) -> int:
            """As the cache counts. A finer count would let a caller test another's text token by token."""
            return max(tokens - 1, 0) // info.block_tokens * info.block_tokens

        common = _common_length(earlier.tokens, request.prompt)
        repeated = common == len(request.prompt) == earlier.prompt_tokens
        # A prompt that stops short has diverged too, or one that ends in a guess would show whether the guess is right.
        diverged = common < len(earlier.tokens) and not repeated
        due = matched = blocks(common)
        if info.saved_states:  # A recurrent model resumes only from the state after the prompt's last whole block.
            saved = blocks(earlier.prompt_tokens)
            due = saved if saved <= matched else 0

        reason: Reason = "diverged" if diverged else "hit"
        if first.cached_tokens < due:
            reason = "evicted" if first.replica == earlier.replica else "other_replica"
        place = None
        if diverged and self._locator:
            position = min(common, len(request.prompt) - 1)
            place = self._locator.place(chat, len(request.prompt), position, earlier.tokens[position])
        return Explanation(reason, _DETAILS[reason], matched, place)


def _common_length(old: Ids, new: Ids) -> int:
    most = min(len(old), len(new))
    at = 0
    while at + _STRIDE <= most and old[at : at + _STRIDE] == new[at : at + _STRIDE]:
        at += _STRIDE
    return next((index for index in range(at, most) if old[index] != new[index]), most)


class _Span(NamedTuple):
    """A run of a prompt's text that one message, or none, accounts for."""

    start: int
    path: str | None  # Of the message, in the request's body.


class _Locator:
    """Finds the part of a request behind a token of its prompt."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer

    def place(self, chat: Chat, length: int, position: int, earlier_token: int) -> str:
        """`length`: of the prompt, after any truncation. `earlier_token`: what the earlier turn has at `position`."""

        def encode(text: str) -> Ids:
            return self._tokenizer.encode(text, add_special_tokens=chat.add_special_tokens, salt=chat.cache_salt or "")

        text = self._template.render(chat)
        tokens = encode(text)
        if chat.truncation_side == "left":
            position += len(tokens) - length
        markup = {self._tokenizer.added[spelling] for spelling in self._tokenizer.markup}
        if tokens[position] in markup and earlier_token not in markup:
            position -= 1  # It is the text before that ends too soon.
        spans = self._spans(chat, text)
        after = bisect_right(spans, position, key=lambda span: len(encode(text[: span.start])))
        outside = "generation_prompt" if after == len(spans) > 1 else "preamble"
        return spans[max(after - 1, 0)].path or outside

    def _spans(self, chat: Chat, text: str) -> list[_Span]:
        """Text belongs to the message that the template was looping over, or gave to a macro, when it wrote it."""
        variables, paths = self._template.variables(chat)
        owners: list[str | None] = [None]  # One for each open loop or call.

        def trace(event: str, item: object = None) -> None:
            if event == "open":
                owners.append(paths.get(id(item), owners[-1]))
            elif event == "close":
                owners.pop()
            elif owners[-2] is None:
                owners[-1] = paths.get(id(item))

        spans = [_Span(0, None)]
        written = 0
        for chunk in self._traced.generate(variables | {"braid_trace": trace}):
            if chunk and owners[-1] != spans[-1].path:
                spans.append(_Span(written, owners[-1]))
            written += len(chunk)

        # Some templates, such as Qwen's, write a first system message before their loop.
        first = variables["messages"][0]
        if first["role"] == "system" and len(spans) > 1 and spans[1].path != paths.get(id(first)):
            content = str(first["content"]).strip()
            start = text.find(content, 0, spans[1].start)
            if content and start >= 0:
                end = start + len(content) + 1
                if end < spans[1].start:
                    spans.insert(1, _Span(end, None))
                spans.insert(1, _Span(start, paths.get(id(first))))
        return spans

    @cached_property
    def _traced(self) -> jinja2.Template:
        sandbox = self._template.sandbox
        tree = _Tracer().visit(sandbox.parse(self._template.source))
        return sandbox.from_string(tree.set_environment(sandbox))


class _Tracer(NodeTransformer):
    """Makes a template report its loops, their items and the calls that it prints to the function `braid_trace`."""

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        if isinstance(loop.target, nodes.Name):
            loop.body.insert(0, _report(loop, "item", nodes.Name(loop.target.name, "load")))
        return [_report(loop, "open"), loop, _report(loop, "close")]

    def visit_Output(self, output: nodes.Output) -> list[nodes.Node]:
        """GLM-5.3 prints a whole run of tool results while its loop is at the first."""
        match output.nodes:
            case [nodes.Call(args=[nodes.Name() | nodes.Getitem() as subject])]:
                return [_report(output, "open", subject), output, _report(output, "close")]
        return [output]


def _report(at: nodes.Node, event: str, *item: nodes.Expr) -> nodes.Node:
    call = nodes.Call(nodes.Name("braid_trace", "load"), [nodes.Const(event), *item], [], None, None)
    return nodes.ExprStmt(call).set_lineno(at.lineno)
