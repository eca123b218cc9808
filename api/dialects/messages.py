"""Anthropic's Messages dialect, as Claude Code speaks it."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from braid.api.dialects.blocks import Block, BlockWriter
from braid.api.dialects.body import convert
from braid.api.dialects.events import Delta
from braid.api.dialects.reply import named_event
from braid.api.dialects.schema import (
    Call,
    Called,
    Chat,
    Conversing,
    Count,
    Effort,
    Function,
    Json,
    Message,
    Named,
    Part,
    Stops,
    Tool,
    ToolName,
    Translated,
    as_chat,
)
from braid.api.errors import ApiError
from braid.api.generation import Generation

BILLING_HEADER = "x-anthropic-billing-header"  # Differs in every request, so it would defeat the prefix cache.


class _Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: Json | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: ToolName
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: Json | None = None


class Messages(Conversing, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    stop_sequences: Stops | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None  # The earlier name of `output_config.format`.


def messages_as_chat(body: Messages) -> Chat:
    for tool in body.tools:
        if tool.type not in (None, "custom"):
            raise ApiError(f"The hosted tool {tool.name!r} of type {tool.type!r:.60} is not available here", "tools")
    tools = [Tool(Function(t.name, t.description, t.input_schema, t.strict, t.defer_loading)) for t in body.tools]
    messages: list[Message] = []
    for number, message in enumerate([_Message("system", body.system), *body.messages], -1):
        messages += _translated(message, f"messages[{number}]" if number >= 0 else "system")

    choice, output = body.tool_choice or _ToolChoice("auto"), body.output_config or _OutputConfig()
    chosen = {"any": "required", "tool": Named(Called(choice.name or ""))}.get(choice.type, choice.type)
    switch = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    form, last = output.format or body.output_format, messages[-1] if messages else None
    return as_chat(
        body,
        messages=messages,
        tools=tools,
        tool_choice=chosen,
        parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
        stop=body.stop_sequences,
        chat_template_kwargs=switch | body.chat_template_kwargs,
        thinking_token_budget=body.thinking and body.thinking.budget_tokens,
        reasoning_effort=output.effort,
        response_format=form and {"type": form.get("type"), "json_schema": {"schema": form.get("schema")}},
        continue_final_message=bool(last and last.role == "assistant" and not last.tool_calls),  # A prefill.
    )


def _translated(message: _Message, path: str) -> list[Message]:
    """Tool results come first, each as a message of its own."""
    blocks = [_Block("text", message.content)] if isinstance(message.content, str) else message.content
    results, calls, parts = list[Message](), list[Call](), list[Part | str]()
    for number, block in enumerate(blocks):
        if block.type == "tool_result":
            results.append(_result(block, path, number))
        elif block.type == "tool_use":
            calls.append(Call(Called(block.name or "", block.input if isinstance(block.input, dict) else {}), block.id))
        elif message.role != "system" or block.type != "text":
            parts.append(_part(block))
        elif text := block.text or "":
            parts += filter(None, [text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text])
    if parts or calls or (message.role != "system" and not results):
        results.append(Translated(message.role, parts, tool_calls=calls, path=path))
    return results


def _result(block: _Block, path: str, number: int) -> Message:
    content, where = block.content or "", f"{path}.content[{number}].content"
    parts = [Part("text", content)] if isinstance(content, str) else map(_part, convert(content, list[_Block], where))
    marked: list[Part | str] = ["Error:", *parts] if block.is_error else [*parts]
    return Translated("tool", marked, tool_call_id=block.tool_use_id, path=path)


def _part(block: _Block) -> Part:
    name = block.tool_name or block.name or str((block.tool or {}).get("name", ""))
    if block.type == "tool_removal":  # Said in place: editing the list of tools would empty the cache.
        return Part("text", f"The tool {name} is no longer available.")
    kind = "tool_reference" if block.type == "tool_addition" else block.type
    return Part(kind, block.text, thinking=block.thinking, name=name)


class MessagesWriter(BlockWriter):
    def __init__(self, run: Generation) -> None:
        super().__init__()
        self._run = run
        self._content: list[Json] = []

    def ping(self) -> bytes:
        return self._begin_once() + named_event({"type": "ping"})

    def end(self) -> bytes:
        closing = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return named_event(closing | self._run.extras) + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.anthropic())

    def whole(self, choices: list[Delta]) -> Json:
        self.delta(choices[0])
        return self._message() | self._stop()

    def _begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message()})

    def _open(self, block: Block) -> bytes:
        if block.kind == "call":
            content: Json = {
                "type": "tool_use",
                "id": f"toolu_{secrets.token_hex(12)}",
                "name": block.name,
                "input": {},
            }
        elif block.kind == "reasoning":
            content = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            content = {"type": "text", "text": ""}
        self._content.append(content)
        return self._event("start", content_block=content)

    def _grow(self, block: Block, text: str) -> bytes:
        if block.kind == "call":
            return self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        name = self._content[-1]["type"]
        return self._event("delta", delta={"type": f"{name}_delta", name: text})

    def _close(self, block: Block, *, last: bool) -> bytes:
        content, signed = self._content[-1], b""
        if block.kind == "call":
            content["input"] = block.arguments or {}  # Half a command must never look whole.
        else:
            content[content["type"]] = block.text
        if block.kind == "reasoning":
            content["signature"] = "braid"  # Clients drop a thinking block that has none.
            signed = self._event("delta", delta={"type": "signature_delta", "signature": content["signature"]})
        return signed + self._event("stop")

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": f"content_block_{kind}", "index": len(self._content) - 1, **fields})

    def _message(self) -> Json:
        head: Json = {"id": f"msg_{self._run.id}", "type": "message", "role": "assistant", "model": self._run.model}
        head |= self._run.extras
        return head | {"content": self._content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _stop(self) -> Json:
        if isinstance(self._last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_reason}
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(self._last.finish or "", "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._run.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }
