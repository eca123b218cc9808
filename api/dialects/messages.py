"""A request in Anthropic's Messages dialect, as Claude Code speaks it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from braid.api.dialects.body import convert
from braid.api.dialects.builtin_tools import OFF_BY_DEFAULT, TOOLSETS, anthropic_tool
from braid.api.dialects.conversation import Call, Chat, Message, as_chat
from braid.api.dialects.parts import Content, Note, Part, block_parts, describe_block, type_of
from braid.api.dialects.schema import ConversationOptions, Effort, Function, Json, Stops
from braid.api.dialects.tools import Tool, Toolbox, ToolChoice, flat_name, hosted_tool_error, with_note
from braid.api.errors import ApiError

BILLING_HEADER = "x-anthropic-billing-header"  # Differs in every request, so it would defeat the prefix cache.
_SERVER_SEARCH = "tool_search_tool_"  # Such a tool is not needed where every deferred tool is listed.


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: Json | None = None
    task_budget: Json | None = None  # Named so that it is refused rather than ignored.


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _OutputConfig | None = None


class _ToolUse(Struct):
    id: str | None = None
    name: str | None = None
    input: Any = None
    toolset_name: str | None = None


class _ToolResult(Struct):
    tool_use_id: str | None = None
    content: Content = None
    is_error: bool | None = None
    status: str | None = None


class _ToolReference(Struct):
    """What a `tool_reference`, `tool_addition` or `tool_removal` block points to."""

    name: str | None = None
    tool_name: str | None = None
    definition: Json | None = None
    server_name: str | None = None  # Of an MCP server, whose tools another server ran.


class _Compaction(Struct):
    content: str | None = None
    tool_changes: list[Json] | None = None


class _MemberConfig(Struct):
    enabled: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ContextManagement(Struct):
    edits: list[Json] | None = None


class MessagesRequest(ConversationOptions, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: Content = None
    tools: list[Json] = []
    tool_choice: _ToolChoice | None = None
    stop_sequences: Stops | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None  # The earlier name of `output_config.format`.
    context_management: _ContextManagement | None = None
    thread: Json | None = None  # Named so that it is refused rather than ignored.


def messages_as_chat(body: MessagesRequest) -> Chat:
    _refuse_unserved(body)
    declared = [tool for number, given in enumerate(body.tools) for tool in _tools(given, f"tools[{number}]")]
    searches = any(str(given.get("type")).startswith(_SERVER_SEARCH) for given in body.tools)
    history = _History(Toolbox(declared, deferring=not searches))
    history.read(_Message("system", body.system), "system")
    history.keep_through_compaction()
    last_user = max((number for number, one in enumerate(body.messages) if one.role == "user"), default=-1)
    output = body.output_config or _OutputConfig()
    effort = output.effort
    for number, message in enumerate(body.messages):
        if message.clear_at != "next_user_message" or number > last_user:
            history.read(message, f"messages[{number}]")
        if message.output_config:
            effort = message.output_config.effort or effort

    choice = body.tool_choice or _ToolChoice("auto")
    form = output.format or body.output_format
    last = history.messages[-1] if history.messages else None
    return as_chat(
        body,
        history.messages,
        tools=history.tools,
        tool_choice=_choice(choice),
        parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
        stop=body.stop_sequences,
        reasoning_effort=effort,
        clear_thinking=False if _keeps_all_thinking(body) else None,
        response_format=form and {"type": form.get("type"), "json_schema": form | {"strict": True}},
        continue_final_message=bool(last and last.role == "assistant" and not last.calls),  # A prefill.
    )


def _refuse_unserved(body: MessagesRequest) -> None:
    if body.thread:
        raise ApiError.needs_state("thread")
    if body.output_config and body.output_config.task_budget:
        raise ApiError.unsupported("output_config.task_budget")
    if _edits(body, "compact"):
        raise ApiError("context_management: compaction is not supported. Ask the model for a summary instead")


def _edits(body: MessagesRequest, family: str) -> list[Json]:
    """Those in `context_management` of one type, whatever its date."""
    edits = body.context_management.edits if body.context_management else None
    return [edit for edit in edits or () if str(edit.get("type")).startswith(family)]


def _choice(choice: _ToolChoice) -> ToolChoice:
    if choice.type == "tool":
        return ToolChoice.of_tool(choice.name or "")
    return ToolChoice("required" if choice.type == "any" else choice.type)


def _keeps_all_thinking(body: MessagesRequest) -> bool:
    return any(edit.get("keep") in ("all", {"type": "all"}) for edit in _edits(body, "clear_thinking"))


def _tools(given: Json, path: str) -> list[Tool]:
    """One entry of `tools`."""
    kind = type_of(given, "custom", path)
    if kind.startswith(_SERVER_SEARCH):
        return []
    family, _, version = kind.rpartition("_")
    if family.endswith("_toolset") and (toolset := family.removesuffix("_toolset")) in TOOLSETS:
        return _members(toolset, given, path)
    description = given.get("description")
    schema = given.get("input_schema")
    if kind != "custom":
        if not (builtin := anthropic_tool(family, version, given)):
            raise hosted_tool_error(kind, path)
        description, schema = builtin
    schema = convert(schema, Json, f"{path}.input_schema") if schema is not None else None
    function = convert(given | {"description": description, "parameters": schema}, Function, path)
    return [Tool(with_note(function, "Examples of its input", given.get("input_examples")))]


def _members(toolset: str, given: Json, path: str) -> list[Tool]:
    configs = convert(given.get("configs") or {}, dict[str, _MemberConfig | None], f"{path}.configs")
    tools = []
    for name, schema in TOOLSETS[toolset].items():
        config = configs.get(name) or _MemberConfig()
        enabled = name not in OFF_BY_DEFAULT if config.enabled is None else config.enabled
        if enabled:
            description = f"In the {toolset}: {name.replace('_', ' ')}."
            function = Function(flat_name(name, toolset), description, schema, defer_loading=config.defer_loading)
            tools.append(Tool(function, group=toolset))
    return tools


class _History:
    def __init__(self, tools: Toolbox) -> None:
        self.tools = tools
        self.messages: list[Message] = []
        self._kept = 0

    def keep_through_compaction(self) -> None:
        """The messages so far are not among those that a summary replaces."""
        self._kept = len(self.messages)

    def read(self, given: _Message, path: str) -> None:
        """Tool results come first, each as a message of its own."""
        message = Message(given.role, path)
        only_split_off = False
        for number, block in enumerate(_blocks(given.content)):
            where = f"{path}[{number}]" if path == "system" else f"{path}.content[{number}]"
            kind = type_of(block, "text", where)
            if kind == "tool_result":
                self.messages.append(self._result(convert(block, _ToolResult, where), path, where))
                only_split_off = True
            elif kind == "tool_use":
                use = convert(block, _ToolUse, where)
                arguments = use.input if isinstance(use.input, dict | str | None) else {"input": use.input}
                message.calls.append(Call(flat_name(use.name or "", use.toolset_name), arguments, use.id))
            elif kind == "compaction":
                if self._compact(convert(block, _Compaction, where), path, where):
                    message = Message(given.role, path)
                    only_split_off = True
            else:
                message.parts += self._parts(block, where)
        if given.role == "system":
            message.parts = [part for part in map(_without_billing, message.parts) if part]
        if message.parts or message.calls or not (only_split_off or given.role == "system"):
            self.messages.append(message)

    def _result(self, result: _ToolResult, path: str, where: str) -> Message:
        parts: list[Part] = []
        if result.is_error or result.status == "failed":
            parts.append("Error:")
        elif result.status == "running":
            parts.append("Still running:")
        for number, block in enumerate(_blocks(result.content)):
            parts += self._parts(block, f"{where}.content[{number}]")
        return Message("tool", path, parts, call_id=result.tool_use_id)

    def _compact(self, compaction: _Compaction, path: str, where: str) -> bool:
        """A summary replaces all that came before it. Returns whether there was one."""
        if not compaction.content:
            return False
        parts: list[Part] = [Note("[A summary of the conversation so far]"), compaction.content]
        for number, change in enumerate(compaction.tool_changes or ()):
            parts += self._parts(change, f"{where}.tool_changes[{number}]")
        self.messages[self._kept :] = [Message("user", path, parts)]
        return True

    def _parts(self, block: Json, path: str) -> list[Part]:
        kind = type_of(block, "text", path)
        if kind == "fallback":  # It records only which of Anthropic's models answered.
            return []
        if kind == "tool_search_tool_result" and isinstance(found := block.get("content"), dict):
            references = convert(found.get("tool_references") or [], list[_ToolReference], f"{path}.content")
            return self.tools.load(reference.tool_name or "" for reference in references) or [describe_block(block)]
        if kind not in ("tool_reference", "tool_addition", "tool_removal"):
            return block_parts(block, path)
        reference = convert(block.get("tool") or block, _ToolReference, path)
        if reference.definition is not None:
            try:
                tools = _tools(reference.definition, f"{path}.tool.definition")
            except ApiError as error:
                return [Note(f"[A tool was added that cannot be used here: {error}]")]
            return self.tools.add(tools)
        if reference.server_name:
            return [describe_block(block)]
        name = reference.tool_name or reference.name or ""
        names = self.tools.names_in(name) or [name]
        return self.tools.remove(names) if kind == "tool_removal" else self.tools.load(names)


def _blocks(content: Content) -> list[Json]:
    blocks = content if isinstance(content, list) else [content] if content else []
    return [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]


def _without_billing(part: Part) -> Part:
    return part.partition("\n")[2] if isinstance(part, str) and part.startswith(BILLING_HEADER) else part
