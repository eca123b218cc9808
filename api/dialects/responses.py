"""A request in OpenAI's Responses dialect, as Codex speaks it. Nothing is stored."""

from typing import Any, Literal

from msgspec import Struct

from braid.api.dialects.body import convert
from braid.api.dialects.conversation import Call, Chat, Message, as_chat
from braid.api.dialects.parts import (
    Content,
    Media,
    Note,
    Part,
    Reasoning,
    block_parts,
    describe_block,
    parts_of,
    type_of,
)
from braid.api.dialects.responses_tools import CALL_ITEMS, names_of, read_declaration
from braid.api.dialects.schema import (
    ConversationOptions,
    Count,
    Effort,
    Json,
    Positive,
    ReasoningOptions,
    TopCount,
    Verbosity,
)
from braid.api.dialects.tools import Tool, Toolbox, ToolChoice, flat_name, hosted_tool_error
from braid.api.errors import ApiError

_RESULTS = {f"{call}_output" for call in ("function_call", "custom_tool_call", *CALL_ITEMS)}
# The work of tools that another server ran, besides the types that end in `_call` or `_output`.
_HOSTED_WORK = ("program", "mcp_list_tools", "mcp_approval_request")


class _Text(Struct):
    format: Json | None = None
    verbosity: Verbosity | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = None


class _Reasoning(Struct):
    content: Content = None
    summary: Content = None


class _Call(Struct):
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None


class _Result(Struct):
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    status: str | None = None
    output: str | list[Json | str] | Json | None = None
    tools: list[Json] | None = None


class _ShellOutput(Struct):
    stdout: str | None = None
    stderr: str | None = None
    outcome: Json | None = None


class _AgentMessage(Struct):
    author: str | None = None
    recipient: str | None = None
    content: Content = None


class _ToolEntry(Struct):
    definition: Json | None = None
    reference: Json | None = None


class _ToolUpdate(Struct):
    add: list[_ToolEntry] | None = None
    remove: list[Json] | None = None
    replace: list[_ToolEntry] | None = None


class _Update(Struct):
    reasoning: ReasoningOptions | None = None
    text: _Text | None = None
    tools: _ToolUpdate | None = None


class _Allowed(Struct):
    tools: list[Json]
    mode: Literal["auto", "none", "required"] = "auto"


class _CacheOptions(Struct):
    prewarm: bool | None = None


class _MultiAgent(Struct):
    enabled: bool | None = None


class ResponsesRequest(ConversationOptions, kw_only=True):
    input: str | list[Json] = []
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    max_output_tokens: Positive | None = None
    text: _Text | None = None
    include: list[str] = []
    prompt_cache_options: _CacheOptions | None = None

    # Only repeated in the response.
    metadata: Json = {}
    max_tool_calls: Count | None = None  # It counts hosted tools' calls alone.
    safety_identifier: str | None = None

    # Named so that they are refused rather than ignored.
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None
    multi_agent: _MultiAgent | None = None


def responses_as_chat(body: ResponsesRequest) -> tuple[Chat, list[Json]]:
    """Also returns the entries of `tools` that are served, for the response to repeat."""
    _refuse_unserved(body)
    entries = [read_declaration(tool, f"tools[{number}]") for number, tool in enumerate(body.tools)]
    tools = [tool for entry in entries for tool in entry.tools]
    text = body.text or _Text()
    history = _History(Toolbox(tools, deferring=_can_search(tools)), text.format)
    if body.instructions:
        history.messages.append(Message("system", "instructions", [body.instructions]))
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for number, item in enumerate(items):
        history.read(item, f"input[{number}]")
    if items and items[-1].get("type") == "compaction_trigger":
        raise ApiError("compaction_trigger is not supported: ask the model for a summary instead", "input")

    form = history.format
    prewarm = body.prompt_cache_options and body.prompt_cache_options.prewarm
    chat = as_chat(
        body,
        history.messages,
        tools=history.tools,
        tool_choice=_choice(body.tool_choice, history.tools),
        max_tokens=0 if prewarm else body.max_output_tokens,
        reasoning_effort=history.effort or (body.reasoning.effort if body.reasoning else None),
        verbosity=text.verbosity,
        response_format={"type": form.get("type"), "json_schema": form} if form else None,
    )
    return chat, [entry.echo for entry in entries if entry.echo]


def _refuse_unserved(body: ResponsesRequest) -> None:
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(body, name):
            raise ApiError.needs_state(name)
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        param = "top_logprobs" if body.top_logprobs else "include"
        raise ApiError("Logprobs are served only on /v1/chat/completions and /v1/completions", param)
    if body.truncation == "auto":
        raise ApiError(
            "truncation: auto is not supported. Shorten the input, or set truncate_prompt_tokens", "truncation"
        )
    if body.context_management:
        raise ApiError.unsupported("context_management")
    if body.multi_agent and body.multi_agent.enabled:
        raise ApiError.unsupported("multi_agent")


def _can_search(tools: list[Tool]) -> bool:
    return any(tool.kind == "tool_search_call" for tool in tools)


def _choice(choice: Literal["auto", "none", "required"] | Json, tools: Toolbox) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice)
    kind = type_of(choice, "function", "tool_choice")
    if kind == "allowed_tools":
        allowed = convert(choice, _Allowed, "tool_choice")
        names = [name for tool in allowed.tools for name in names_of(tool, tools.names_in, "tool_choice.tools")]
        return ToolChoice(allowed.mode, frozenset(names))
    if not (names := names_of(choice, tools.names_in, "tool_choice")):
        raise hosted_tool_error(kind, "tool_choice")
    return ToolChoice.of_tool(*names)


class _History:
    """Reads the input items in order. Adjacent reasoning, text and calls are one assistant turn."""

    def __init__(self, tools: Toolbox, form: Json | None) -> None:
        self.tools = tools
        self.messages: list[Message] = []
        self.format = form
        self.effort: Effort | None = None

    def read(self, item: Json, path: str) -> None:
        kind = type_of(item, "item_reference" if item.keys() <= {"id", "type"} else "message", path)
        if kind == "message":
            message = convert(item, _Message, path)
            parts = parts_of(message.content, f"{path}.content")
            if message.role == "assistant":
                self._turn(path).parts += parts
            else:
                self.messages.append(Message(message.role, path, parts))
        elif kind == "reasoning":
            reasoning = convert(item, _Reasoning, path)
            parts = parts_of(reasoning.content or reasoning.summary, path)
            self._turn(path).parts += [Reasoning(part) if isinstance(part, str) else part for part in parts if part]
        elif kind in ("function_call", "custom_tool_call") or kind in CALL_ITEMS:
            self._turn(path).calls.append(_call(kind, item, path))
        elif kind in _RESULTS or kind == "tool_search_output":
            self.messages.append(self._result(kind, convert(item, _Result, path), path))
        elif kind == "additional_tools":
            self._say(self._added(convert(item, _Result, path).tools or [], f"{path}.tools"), path)
        elif kind == "configuration_update":
            self._update(convert(item, _Update, path), path)
        elif kind == "agent_message":
            sent = convert(item, _AgentMessage, path)
            heading = Note(f"[A message from the agent {sent.author} to {sent.recipient}]")
            self.messages.append(Message("user", path, [heading, *parts_of(sent.content, f"{path}.content")]))
        elif kind == "compaction":
            heading = Note("[A summary of the conversation so far]")
            summary = block_parts(item | {"type": "encrypted_content"}, path)
            self.messages.append(Message("user", path, [heading, *summary]))
        elif kind == "item_reference":
            raise ApiError.needs_state("item_reference", path)
        elif kind.endswith(("_call", "_output")) or kind in _HOSTED_WORK:
            picture = {"result": None} if kind == "image_generation_call" else {}
            self._turn(path).parts.append(describe_block(item | picture))
        elif kind != "compaction_trigger":
            self._say([describe_block(item)], path)

    def _turn(self, path: str) -> Message:
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message("assistant", path))
        return self.messages[-1]

    def _say(self, parts: list[Part], path: str) -> None:
        if parts:
            self.messages.append(Message("developer", path, parts))

    def _result(self, kind: str, result: _Result, path: str) -> Message:
        output = result.output
        where = f"{path}.output"
        parts: list[Part]
        if kind == "tool_search_output":
            parts = self._added(result.tools or [], f"{path}.tools") or ["No more tools were found."]
        elif kind == "shell_call_output" and isinstance(output, list):
            parts = [_shell_text(one) for one in convert(output, list[_ShellOutput], where)]
        elif kind == "video_read_call_output" and isinstance(output, dict):
            parts = [Media("video")]
        elif isinstance(output, dict):
            parts = block_parts(output, where)
        else:
            parts = parts_of(output, where)
        if kind == "apply_patch_call_output":
            parts = ["Error:", *parts] if result.status == "failed" else parts or ["Done."]
        call_id = result.call_id or (result.id if kind == "local_shell_call_output" else None)
        if result.name and not call_id:
            parts = [Note(f"[A result of the tool {result.name}]"), *parts]
        return Message("tool", path, parts, call_id=call_id)

    def _added(self, given: list[Json], path: str) -> list[Part]:
        tools: list[Tool] = []
        notes: list[Part] = []
        for number, tool in enumerate(given):
            try:
                tools += read_declaration(tool, f"{path}[{number}]").tools
            except ApiError as error:
                notes.append(Note(f"[A tool was added that cannot be used here: {error}]"))
        return [*self.tools.add(tools), *notes]

    def _update(self, update: _Update, path: str) -> None:
        if update.reasoning:
            self.effort = update.reasoning.effort or self.effort
        if update.text:
            self.format = update.text.format
        if not (change := update.tools):
            return

        def names(references: list[Json]) -> list[str]:
            return [name for one in references for name in names_of(one, self.tools.names_in, f"{path}.tools")]

        entries = (change.add or []) + (change.replace or [])
        restored = names([entry.reference for entry in entries if entry.reference])
        replaced = self.tools.available if change.replace is not None else []
        dropped = {function.name for function in replaced}.difference(restored)
        parts = self.tools.remove([*sorted(dropped), *names(change.remove or [])])
        parts += self.tools.load(restored)
        parts += self._added([entry.definition for entry in entries if entry.definition], f"{path}.tools")
        self._say(parts, path)


def _call(kind: str, item: Json, path: str) -> Call:
    call = convert(item, _Call, path)
    name = flat_name(call.name or "", call.namespace)
    arguments = call.arguments
    if kind == "custom_tool_call":
        arguments = {"input": call.input or ""}
    elif kind in CALL_ITEMS:
        name = CALL_ITEMS[kind].tool
        arguments = CALL_ITEMS[kind].arguments(item)
    return Call(name, arguments if isinstance(arguments, str | dict | None) else {"input": arguments}, call.call_id)


def _shell_text(output: _ShellOutput) -> str:
    outcome = output.outcome or {}
    end = "It timed out." if outcome.get("type") == "timeout" else f"Exit code: {outcome.get('exit_code')}"
    return "\n".join(filter(None, [output.stdout, output.stderr, end]))
