"""Writes an answer in Anthropic's Messages dialect."""

import secrets

from braid.api.dialects.blocks import BlockWriter, ContentBlock
from braid.api.dialects.conversation import Chat
from braid.api.dialects.events import Delta
from braid.api.dialects.messages import MessagesRequest
from braid.api.dialects.reply import named_event
from braid.api.dialects.schema import Json
from braid.api.errors import ApiError
from braid.api.generation import Generation


class MessagesWriter(BlockWriter):
    def __init__(self, body: MessagesRequest, chat: Chat, generation: Generation) -> None:
        super().__init__()
        self._tools = chat.tools.known
        self._generation = generation
        self._content: list[Json] = []
        self._lost_input = False  # Whether a call's arguments were not JSON.
        # A client that asks the server to trim its history is told that nothing was.
        self._edits: Json = {"context_management": {"applied_edits": []}} if body.context_management else {}

    def ping(self) -> bytes:
        return self._begin_once() + named_event({"type": "ping"})

    def end(self) -> bytes:
        closing = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return named_event(closing | self._edits | self._generation.extras) + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.anthropic())

    def whole(self, choices: list[Delta]) -> Json:
        self.delta(choices[0])
        return self._message() | self._stop() | self._edits

    def _begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message()})

    def _open(self, block: ContentBlock) -> bytes:
        if block.kind == "call":
            content: Json = {
                "type": "tool_use",
                "id": f"toolu_{secrets.token_hex(12)}",
                "name": block.name,
                "input": {},
            }
            if (tool := self._tools.get(block.name)) and tool.group:
                content |= {"name": tool.name, "toolset_name": tool.group}
        elif block.kind == "reasoning":
            content = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            content = {"type": "text", "text": ""}
        self._content.append(content)
        return self._event("start", content_block=content)

    def _grow(self, block: ContentBlock, text: str) -> bytes:
        if block.kind == "call":
            return self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        name = self._content[-1]["type"]
        return self._event("delta", delta={"type": f"{name}_delta", name: text})

    def _close(self, block: ContentBlock, *, last: bool) -> bytes:
        content = self._content[-1]
        signed = b""
        if block.kind == "call":
            arguments = block.arguments
            self._lost_input |= arguments is None
            content["input"] = arguments or {}  # Half a command must never look whole.
        else:
            content[content["type"]] = block.text
        if block.kind == "reasoning":
            content["signature"] = "braid"  # Clients drop a thinking block that has none.
            signed = self._event("delta", delta={"type": "signature_delta", "signature": content["signature"]})
        return signed + self._event("stop")

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": f"content_block_{kind}", "index": len(self._content) - 1, **fields})

    def _message(self) -> Json:
        head: Json = {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.model,
        }
        head |= self._generation.extras
        return head | {"content": self._content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _stop(self) -> Json:
        if isinstance(self._last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_reason}
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(self._last.finish or "", "end_turn")
        if reason == "max_tokens" and self._generation.usage.completion == self._generation.job.context_left:
            reason = "model_context_window_exceeded"
        elif reason == "tool_use" and self._lost_input:
            reason = "max_tokens"  # The one reason that tells a client not to run the call.
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }
