"""Writes an answer in OpenAI's Responses dialect."""

import secrets
import time

from braid.api.dialects.blocks import BlockWriter, ContentBlock
from braid.api.dialects.conversation import Chat
from braid.api.dialects.custom_input import CustomInput
from braid.api.dialects.events import Delta, Usage
from braid.api.dialects.reply import named_event
from braid.api.dialects.responses import ResponsesRequest
from braid.api.dialects.responses_tools import CALL_ITEMS
from braid.api.dialects.schema import Function, Json
from braid.api.dialects.tools import Tool
from braid.api.errors import ApiError, ContextOverflow
from braid.api.generation import Generation
from braid.protocol import Sampling

_ID_PREFIXES = {"function_call": "fc", "custom_tool_call": "ctc", "reasoning": "rs", "message": "msg"}


class ResponsesWriter(BlockWriter):
    def __init__(
        self,
        body: ResponsesRequest,
        chat: Chat,
        tools: list[Json],
        request_id: str,
        model: str,
        generation: Generation | None,
    ) -> None:
        """`tools`: those of the body that are served. Without a generation it can only write a failure."""
        super().__init__()
        self._chat = chat
        self._generation = generation
        self._items: list[Json] = []
        self._sequence = 0
        self._custom = CustomInput()
        self._head = {"id": f"resp_{request_id}", "object": "response", "model": model, "created_at": int(time.time())}
        sampling = generation.job.requests[0].sampling if generation else Sampling()
        self._head |= _settings(body, chat, sampling) | {"tools": tools}

    def ping(self) -> bytes:
        return self._begin_once() or self._event("in_progress", response=self._response("in_progress"))

    def end(self) -> bytes:
        return self._event(self._status(), response=self._response(self._status()))

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        details = {
            "code": "context_length_exceeded" if isinstance(error, ContextOverflow) else code,
            "message": str(error),
        }
        return self._begin_once() + self._event("failed", response=self._response("failed") | {"error": details})

    def whole(self, choices: list[Delta]) -> Json:
        self.delta(choices[0])
        return self._response(self._status())

    def _begin(self) -> bytes:
        return b"".join(
            self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")
        )

    def _open(self, block: ContentBlock) -> bytes:
        if block.kind == "reasoning":
            added = self._add({"type": "reasoning", "summary": [], "content": []})
        elif block.kind == "content":
            added = self._add({"type": "message", "role": "assistant", "content": []})
        else:
            return self._open_call(self._tool(block))
        return added + self._in_item("content_part.added", content_index=0, part=_part(block, ""))

    def _open_call(self, tool: Tool) -> bytes:
        if tool.kind in CALL_ITEMS:
            return b""  # Its item has no valid form until the arguments are whole.
        call = {"call_id": _new_id("call"), "name": tool.name} | ({"namespace": tool.group} if tool.group else {})
        if tool.kind == "custom":
            self._custom = CustomInput()
            return self._add({"type": "custom_tool_call", "input": "", **call})
        return self._add({"type": "function_call", "arguments": "", **call})

    def _grow(self, block: ContentBlock, text: str) -> bytes:
        if block.kind == "content":
            return self._in_item("output_text.delta", content_index=0, delta=text, logprobs=[])
        if block.kind == "reasoning":
            return self._in_item("reasoning_text.delta", content_index=0, delta=text)
        kind = self._tool(block).kind
        if kind == "function":
            return self._in_item("function_call_arguments.delta", delta=text)
        return self._custom_delta(self._custom.feed(text)) if kind == "custom" else b""

    def _close(self, block: ContentBlock, *, last: bool) -> bytes:
        status = self._status() if last else "completed"
        kind = self._tool(block).kind if block.kind == "call" else block.kind
        if kind in CALL_ITEMS:
            if (arguments := block.arguments) is None:
                return b""
            events = self._add({"type": kind, "call_id": _new_id("call"), **CALL_ITEMS[kind].fields(arguments)})
            status = "completed"
        elif kind == "function":
            self._items[-1]["arguments"] = block.text
            events = self._in_item("function_call_arguments.done", name=self._items[-1]["name"], arguments=block.text)
        elif kind == "custom":
            events = self._custom_delta(self._custom.finish())
            self._items[-1]["input"] = text = "".join(self._custom.texts)
            if block.arguments is None:
                self._items[-1]["status"] = "incomplete"
                return events  # Codex runs whatever is done, and half of a free text looks like a whole one.
            events += self._in_item("custom_tool_call_input.done", input=text)
        else:
            part = _part(block, block.text)
            self._items[-1]["content"] = [part]
            events = self._in_item(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            events += self._in_item("content_part.done", content_index=0, part=part)
        self._items[-1]["status"] = status
        return events + self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _tool(self, call: ContentBlock) -> Tool:
        """A name that no tool has goes back as a function's, for the client to correct the model."""
        return self._chat.tools.known.get(call.name) or Tool(Function(call.name))

    def _add(self, item: Json) -> bytes:
        self._items.append({"id": _new_id(_ID_PREFIXES.get(item["type"], "tc")), **item, "status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _custom_delta(self, text: str) -> bytes:
        return self._in_item("custom_tool_call_input.delta", delta=text) if text else b""

    def _in_item(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return named_event({"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields})

    def _status(self) -> str:
        only_warmed = self._chat.max_tokens == 0
        return "incomplete" if self._last.finish == "length" and not only_warmed else "completed"

    def _response(self, status: str) -> Json:
        usage, extras = (self._generation.usage, self._generation.extras) if self._generation else (Usage(0), {})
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
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [] if status == "in_progress" else self._items,
            "usage": counts,
        }


def _settings(body: ResponsesRequest, chat: Chat, sampling: Sampling) -> Json:
    """What a response repeats of its request, as it was served."""
    repeated = ("instructions", "max_output_tokens", "max_tool_calls", "safety_identifier", "prompt_cache_key")
    sampled = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
    return {
        **{name: getattr(body, name) for name in repeated},
        **{name: _or(getattr(body, name), getattr(sampling, name)) for name in sampled},
        "metadata": {key: value for key, value in body.metadata.items() if isinstance(value, str)},
        "parallel_tool_calls": body.parallel_tool_calls,
        "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else _choice(body.tool_choice),
        "reasoning": {"effort": chat.reasoning_effort, "summary": None},
        "text": {"format": _format(chat.response_format or {"type": "text"})},
        "top_logprobs": 0,
        "truncation": "disabled",
        "previous_response_id": None,
        "background": False,
        "store": False,
        "service_tier": "default",
    }


def _or(asked: float | None, used: float) -> float:
    return used if asked is None else asked


def _choice(given: Json) -> Json:
    defaults = {"mode": "auto"} if given.get("type") == "allowed_tools" else {"type": "function"}
    return defaults | {key: value for key, value in given.items() if value is not None}


def _format(form: Json) -> Json:
    if form["type"] != "json_schema":
        return {"type": "json_object" if form["type"] == "json_object" else "text"}
    given = form["json_schema"]
    names = {"name": str(given.get("name") or "response"), "description": str(given.get("description") or "")}
    return {"type": "json_schema", **names, "schema": given["schema"], "strict": bool(given.get("strict"))}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _part(block: ContentBlock, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
