"""A request in OpenAI's chat completions dialect."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from braid.api.dialects.body import convert
from braid.api.dialects.conversation import Call, Chat, Message, as_chat
from braid.api.dialects.parts import Content, Media, Part, Reasoning, block_parts, parts_of, type_of
from braid.api.dialects.schema import ChatOptions, Function, Json
from braid.api.dialects.tools import Tool, Toolbox, ToolChoice, custom_function, hosted_tool_error
from braid.api.errors import ApiError

LEGACY_KIND = "function_call"  # Of the tools in `functions`, whose one call goes back in a field of that name.


class _Called(Struct):
    name: str
    arguments: str | Json | None = None
    input: str | None = None  # Of a custom tool.


class _Call(Struct):
    id: str | None = None
    function: _Called | None = None
    custom: _Called | None = None


class _Grammar(Struct):
    definition: str | None = None


class _CustomFormat(Struct):
    grammar: _Grammar | None = None


class _Custom(Struct):
    name: str
    description: str | None = None
    format: _CustomFormat | None = None


class _Tool(Struct):
    type: str | None = None
    function: Function | None = None
    custom: _Custom | None = None

    # Some clients put these beside the function, rather than in it.
    strict: bool | None = None
    defer_loading: bool | None = None


class _Thought(Struct):
    thinking: str | None = None
    text: str | None = None
    summary: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking_blocks: list[_Thought] | None = None  # LiteLLM's form of the reasoning.
    reasoning_details: list[_Thought] | None = None  # OpenRouter's and MiniMax's.
    refusal: str | None = None
    audio: Json | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Called | None = None
    tool_call_id: str | None = None
    name: str | None = None
    prefix: bool | None = None  # DeepSeek's way to ask that a final message be continued.
    partial: bool | None = None  # Qwen's and Kimi's.
    tools: list[_Tool] | None = None  # Those that become available here, as vLLM and SGLang take them.


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Call]


class _Choice(_Call):
    allowed_tools: _Allowed | None = None


class ChatCompletionRequest(ChatOptions, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    functions: list[Function] = []
    function_call: Literal["auto", "none"] | _Called = "auto"

    # Named so that they are refused rather than ignored.
    echo: bool = False
    modalities: list[str] = []
    web_search_options: Json | None = None


def chat_completion_as_chat(body: ChatCompletionRequest) -> Chat:
    if body.echo:
        raise ApiError("echo is served only on /v1/completions", "echo")
    if body.web_search_options is not None:
        raise ApiError.unsupported("web_search_options")
    if set(body.modalities) - {"text"}:
        raise ApiError("modalities other than text are not supported", "modalities")
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs: true", "top_logprobs")
    if body.max_tokens == 0:
        raise ApiError("max_tokens must be at least 1", "max_tokens")
    if body.functions and body.tools:
        raise ApiError("Give tools or functions, not both", "functions")
    declared = [_tool(tool, f"tools[{number}]") for number, tool in enumerate(body.tools)]
    tools = Toolbox(declared or [Tool(function, LEGACY_KIND) for function in body.functions])
    last = body.messages[-1]
    return as_chat(
        body,
        [_message(message, tools, f"messages[{number}]") for number, message in enumerate(body.messages)],
        tools=tools,
        tool_choice=_choice(body),
        parallel_tool_calls=False if body.functions else None,
        continue_final_message=True if last.role == "assistant" and (last.prefix or last.partial) else None,
    )


def _tool(tool: _Tool, path: str) -> Tool:
    if tool.type not in (None, "function", "custom"):
        raise hosted_tool_error(tool.type or "", path)
    if function := tool.function:
        function.strict = function.strict or tool.strict
        function.defer_loading = function.defer_loading or tool.defer_loading
        return Tool(function)
    if not (custom := tool.custom):
        raise ApiError(f"{path} needs a function or a custom tool", path)
    grammar = custom.format.grammar.definition if custom.format and custom.format.grammar else None
    return Tool(custom_function(custom.name, custom.description, grammar, f"{path}.custom"), "custom")


def _choice(body: ChatCompletionRequest) -> ToolChoice:
    choice = body.function_call if body.functions else body.tool_choice
    if isinstance(choice, str):
        return ToolChoice(choice)
    if isinstance(choice, _Called):
        return ToolChoice.of_tool(choice.name)
    if allowed := choice.allowed_tools:
        return ToolChoice(allowed.mode, frozenset(_call(tool, "tool_choice").name for tool in allowed.tools))
    return ToolChoice.of_tool(_call(choice, "tool_choice").name)


def _call(call: _Call, path: str) -> Call:
    if call.function:
        return Call(call.function.name, call.function.arguments, call.id)
    if call.custom:
        return Call(call.custom.name, {"input": call.custom.input or ""}, call.id)
    raise ApiError(f"{path} must name a function or a custom tool", path)


def _message(given: _Message, tools: Toolbox, path: str) -> Message:
    parts = _parts(given.content, tools, f"{path}.content")
    if given.tools:
        parts += tools.add([_tool(tool, f"{path}.tools[{number}]") for number, tool in enumerate(given.tools)])
    if thought := _thought(given):
        parts = [Reasoning(thought), *(part for part in parts if not isinstance(part, Reasoning))]
    if given.refusal:
        parts.append(given.refusal)
    if given.audio:
        parts.append(Media("audio"))
    calls = [_call(call, f"{path}.tool_calls") for call in given.tool_calls or ()]
    if given.function_call:
        calls.append(Call(given.function_call.name, given.function_call.arguments))
    role = "tool" if given.role == "function" else given.role
    return Message(role, path, parts, calls, given.tool_call_id, given.name)


def _thought(given: _Message) -> str:
    """A client may send the same reasoning in several fields."""
    blocks = given.thinking_blocks or given.reasoning_details or []
    in_blocks = "".join(block.thinking or block.text or block.summary or "" for block in blocks)
    return given.reasoning or given.reasoning_content or in_blocks


def _parts(content: Content, tools: Toolbox, path: str) -> list[Part]:
    if not isinstance(content, list):
        return parts_of(content, path)
    parts: list[Part] = []
    for number, block in enumerate(content):
        where = f"{path}[{number}]"
        if isinstance(block, dict) and type_of(block, "", where) == "tool_reference":
            parts += tools.load([convert(block.get("name"), str, f"{where}.name")])
        else:
            parts += block_parts(block, where)
    return parts
