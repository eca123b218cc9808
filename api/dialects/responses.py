"""OpenAI's Responses dialect, as Codex speaks it. Nothing is stored."""

import json
import re
import secrets
import time
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from braid.api.dialects.blocks import Block, BlockWriter
from braid.api.dialects.body import convert
from braid.api.dialects.events import Delta, Usage
from braid.api.dialects.reply import named_event
from braid.api.dialects.schema import (
    Call,
    Called,
    Chat,
    Conversing,
    Effort,
    Function,
    Json,
    Message,
    Named,
    Part,
    Positive,
    Tool,
    Translated,
    as_chat,
)
from braid.api.errors import ApiError, Overflow
from braid.api.generation import Generation

# A custom tool takes free text. The model sees a function of one string.
CUSTOM_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CUSTOM_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u.{4}|\\u(?![dD][89abAB]).{4})*+', re.S)


class _Item(Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part | str] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[Part | str] | None = None


class _Choice(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class _Text(Struct):
    format: Json | None = None


class Responses(Conversing, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    max_output_tokens: Positive | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    metadata: Json = {}
    include: list[str] = []

    # Named so that they are refused rather than ignored.
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    top_logprobs: int = 0
    truncation: Literal["disabled"] = "disabled"


class Declared(NamedTuple):
    """A tool as the caller knows it."""

    type: str
    name: str
    namespace: str | None


def responses_as_chat(body: Responses) -> tuple[Chat, dict[str, Declared]]:
    """Also returns each tool under the flat name that the model sees."""
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(body, name):
            raise ApiError(f"{name} needs stored state, and this server keeps none. Send the whole input", name)
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        param = "top_logprobs" if body.top_logprobs else "include"
        raise ApiError("Logprobs are served on /v1/chat/completions and /v1/completions", param)
    tools, declared = list[Tool](), dict[str, Declared]()
    for number, outer in enumerate(body.tools):
        path, grouped = f"tools[{number}]", outer.get("type") == "namespace"
        namespace = convert(outer.get("name"), str, f"{path}.name") if grouped else None
        for tool in convert(outer.get("tools"), list[Json], f"{path}.tools") if grouped else [outer]:
            tool = tool | {"type": tool.get("type") or "function"}
            if tool["type"] in ("function", "custom"):  # Hosted tools are left out.
                name = convert(tool.get("name"), str, f"{path}.name")
                tools.append(Tool(_function(tool | {"name": _flat(name, namespace)}, path)))
                declared[_flat(name, namespace)] = Declared(tool["type"], name, namespace)

    choice, form = body.tool_choice, body.text and body.text.format
    chat = as_chat(
        body,
        messages=_conversation(body),
        tools=tools,
        tool_choice=choice if isinstance(choice, str) else Named(Called(_flat(choice.name, choice.namespace))),
        max_completion_tokens=body.max_output_tokens,
        reasoning_effort=body.reasoning and body.reasoning.effort,
        response_format={"type": form.get("type"), "json_schema": form} if form else None,
    )
    return chat, declared


def _flat(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _function(tool: Json, path: str) -> Function:
    function = convert(tool, Function, path)
    function.defer_loading = None  # Nothing here could load it later.
    if tool["type"] == "custom":
        function.parameters = CUSTOM_SCHEMA
        if isinstance(form := tool.get("format"), dict) and (definition := form.get("definition")):
            function.description = f"{function.description or ''}\nThe input follows this grammar:\n{definition}"
    return function


def _conversation(body: Responses) -> list[Message]:
    messages: list[Message] = (
        [Translated("system", body.instructions, path="instructions")] if body.instructions else []
    )

    def turn() -> Message:
        """Adjacent reasoning, text and calls are one assistant turn."""
        if not messages or messages[-1].role != "assistant":
            messages.append(Translated("assistant", [], tool_calls=[], path=path))
        return messages[-1]

    def say(*parts: Part | str) -> None:
        said = turn().content
        assert isinstance(said, list)
        said += parts

    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for number, item in enumerate(items):
        item.type, path = item.type or "message", f"input[{number}]"
        parts: list[Part | str] = [item.content] if isinstance(item.content, str) else item.content or []
        if item.type == "message" and item.role == "assistant":
            say(*parts)
        elif item.type == "message" and item.role:
            messages.append(Translated(item.role, parts, path=path))
        elif item.type == "reasoning":
            texts = [part if isinstance(part, str) else part.text for part in parts or item.summary or []]
            say(*(Part("reasoning", text) for text in texts if text))
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = {"input": item.input or ""} if item.type == "custom_tool_call" else item.arguments
            called = Called(_flat(item.name or "", item.namespace), arguments)
            if not isinstance(arguments, str | dict | None):
                raise ApiError("A function_call's arguments must be a JSON string", "input")
            calls = turn().tool_calls
            assert calls is not None
            calls.append(Call(called, item.call_id))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(Translated("tool", item.output, tool_call_id=item.call_id, path=path))
        elif not item.type.endswith(("_call", "_output")):  # Hosted tools' items are left out, as the tools are.
            problem = "has no role" if item.type == "message" else "is not supported"
            raise ApiError(f"An input item of type {item.type[:40]!r} {problem}", "input")
    return messages


class ResponsesWriter(BlockWriter):
    def __init__(
        self, body: Responses, declared: dict[str, Declared], request_id: str, model: str, run: Generation | None
    ) -> None:
        """Without a run it can only write a failure."""
        super().__init__()
        self._declared, self._run = declared, run
        self._items: list[Json] = []
        self._sequence = 0
        self._custom = _CustomInput()
        echoed = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p")
        self._head = {"id": f"resp_{request_id}", "model": model, "created_at": int(time.time())}
        self._head |= {name: getattr(body, name) for name in (*echoed, "tools", "tool_choice", "truncation")}

    def ping(self) -> bytes:
        return self._begin_once() or self._event("in_progress", response=self._response("in_progress"))

    def end(self) -> bytes:
        return self._event(self._status(), response=self._response(self._status()))

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        details = {"code": "context_length_exceeded" if isinstance(error, Overflow) else code, "message": str(error)}
        return self._begin_once() + self._event("failed", response=self._response("failed") | {"error": details})

    def whole(self, choices: list[Delta]) -> Json:
        self.delta(choices[0])
        return self._response(self._status())

    def _begin(self) -> bytes:
        return b"".join(
            self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")
        )

    def _open(self, block: Block) -> bytes:
        item: Json
        if block.kind == "call":
            kind, name, namespace = self._declared.get(block.name, ("function", block.name, None))
            item = {"type": "function_call", "arguments": ""}
            if kind == "custom":
                item, self._custom = {"type": "custom_tool_call", "input": ""}, _CustomInput()
            item |= {"call_id": f"call_{secrets.token_hex(12)}", "name": name}
            item |= {"namespace": namespace} if namespace else {}
        elif block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
        prefix = {"function_call": "fc", "custom_tool_call": "ctc", "reasoning": "rs", "message": "msg"}[item["type"]]
        self._items.append({"id": f"{prefix}_{secrets.token_hex(12)}", **item, "status": "in_progress"})
        added = self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        if block.kind == "call":
            return added
        return added + self._in_item("content_part.added", content_index=0, part=_part(block, ""))

    def _grow(self, block: Block, text: str) -> bytes:
        if block.kind == "content":
            return self._in_item("output_text.delta", content_index=0, delta=text, logprobs=[])
        if block.kind == "reasoning":
            return self._in_item("reasoning_text.delta", content_index=0, delta=text)
        if "arguments" in self._items[-1]:
            return self._in_item("function_call_arguments.delta", delta=text)
        text = self._custom.feed(text)
        return self._in_item("custom_tool_call_input.delta", delta=text) if text else b""

    def _close(self, block: Block, *, last: bool) -> bytes:
        item, text = self._items[-1], block.text
        item["status"] = self._status() if last else "completed"
        if block.kind != "call":
            item["content"] = [part := _part(block, text)]
            done = self._in_item(f"{part['type']}.done", content_index=0, text=text, logprobs=[])
            done += self._in_item("content_part.done", content_index=0, part=part)
        elif "arguments" in item:
            item["arguments"] = text
            done = self._in_item("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            rest = self._custom.finish(block)
            done = self._in_item("custom_tool_call_input.delta", delta=rest) if rest else b""
            item["input"] = "".join(self._custom.texts)
            if block.arguments is None:
                item["status"] = "incomplete"
                return done  # Codex runs whatever is done, and half of a free text looks like a whole one.
            done += self._in_item("custom_tool_call_input.done", input=item["input"])
        return done + self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _in_item(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return named_event({"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields})

    def _status(self) -> str:
        return "incomplete" if self._last.finish == "length" else "completed"

    def _response(self, status: str) -> Json:
        usage, extras = (self._run.usage, self._run.extras) if self._run else (Usage(0), {})
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        return {
            **self._head,
            **extras,
            "object": "response",
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [] if status == "in_progress" else self._items,
            "usage": None if status == "in_progress" else counts,
        }


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class _CustomInput:
    """The text of `{"input": "..."}`, unescaped as its JSON arrives."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._unread, self._inside = "", False

    def feed(self, fragment: str) -> str:
        self._unread += fragment
        if not self._inside and (start := _CUSTOM_START.match(self._unread)):
            self._unread, self._inside = self._unread[start.end() :], True
        if not self._inside or not (whole := _WHOLE_CHARS.match(self._unread)):
            return ""
        self._unread = self._unread[whole.end() :]
        try:
            self.texts.append(json.loads(f'"{whole[0]}"', strict=False).encode(errors="replace").decode())
        except ValueError:  # An escape that JSON lacks stays as it was written.
            self.texts.append(whole[0])
        return self.texts[-1]

    def finish(self, call: Block) -> str:
        """The text still owed where the model named its one argument otherwise."""
        if self._inside or not (arguments := call.arguments):
            return ""
        first, *others = arguments.values()
        self.texts.append(first if isinstance(first, str) and not others else call.text)
        return self.texts[-1]
