"""The tools of OpenAI's Responses dialect, and the items in which their calls travel."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from braid.api.dialects import builtin_tools
from braid.api.dialects.body import convert
from braid.api.dialects.parts import type_of
from braid.api.dialects.schema import Function, Json
from braid.api.dialects.tools import Tool, custom_function, flat_name, hosted_tool_error, with_note

# Hosted tools that clients such as Codex offer unasked. Refusing them would end every session, so they are left out.
_OFFERED_UNASKED = ("web_search", "image_generation", "programmatic_tool_calling")


class CallItem(NamedTuple):
    """How a built-in tool's arguments sit in the item of its call."""

    tool: str  # Its name for the model.
    fields: Callable[[Json], Json]  # From the arguments.
    arguments: Callable[[Json], Any]  # From the item.


def _without(fields: Any, *keys: str) -> Json:
    """Also less what the model did not write, so that a replayed call has the tokens that were generated."""
    items = fields.items() if isinstance(fields, dict) else ()
    return {key: value for key, value in items if key not in keys and value not in (None, {})}


def _operation(arguments: Json) -> Json:
    return _without(arguments, "diff") if arguments.get("type") == "delete_file" else arguments


def _in_schema_order(function: Function, fields: Any) -> Json:
    given = _without(fields)
    return {key: given[key] for key in (function.parameters or {})["properties"] if key in given}


CALL_ITEMS = {
    "shell_call": CallItem(
        "shell",
        lambda arguments: {"action": {"timeout_ms": None, "max_output_length": None} | arguments, "environment": None},
        lambda item: _in_schema_order(builtin_tools.SHELL, item.get("action")),
    ),
    "local_shell_call": CallItem(
        "local_shell",
        lambda arguments: {"action": {"type": "exec", "env": {}} | arguments},
        lambda item: _in_schema_order(builtin_tools.LOCAL_SHELL, item.get("action")),
    ),
    "apply_patch_call": CallItem(
        "apply_patch",
        lambda arguments: {"operation": _operation(arguments)},
        lambda item: _in_schema_order(builtin_tools.APPLY_PATCH, {"diff": ""} | _without(item.get("operation"))),
    ),
    "computer_call": CallItem(
        "computer",
        lambda arguments: arguments | {"pending_safety_checks": []},
        lambda item: _without({key: item.get(key) for key in ("action", "actions")}),
    ),
    "tool_search_call": CallItem(
        "tool_search",
        lambda arguments: {"execution": "client", "arguments": arguments},
        lambda item: item.get("arguments"),
    ),
    "video_metadata_call": CallItem(
        "video_metadata",
        lambda arguments: arguments | {"execution": "client"},
        lambda item: {"video_id": item.get("video_id") or item.get("file_id")},
    ),
    "video_read_call": CallItem(
        "video_read",
        lambda arguments: arguments | {"execution": "client"},
        lambda item: _in_schema_order(builtin_tools.VIDEO_READ, item),
    ),
}


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _Declaration(Struct):
    """The fields of every type of tool that a client runs."""

    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    output_schema: Json | None = None
    format: _Format | None = None
    tools: list[Json] | None = None
    execution: str | None = None
    environment: Any = None
    display_width: int | None = None
    display_height: int | None = None


class Declared(NamedTuple):
    """One entry of `tools`."""

    tools: list[Tool]
    echo: Json | None = None  # What the response says of it. None: it was left out.


def read_declaration(given: Json, path: str, namespace: str | None = None) -> Declared:
    kind = type_of(given, "function", path)
    if kind.startswith(_OFFERED_UNASKED):
        return Declared([])
    tool = convert(given, _Declaration, path)
    if kind not in ("function", "custom", "namespace"):
        tools = _builtin(kind, tool, path)
        return Declared(tools, given if tools else None)

    name = convert(tool.name, str, f"{path}.name")
    echo: Json = {"type": kind, "name": name, "description": tool.description or ""}
    if kind == "namespace":
        members = [
            read_declaration(one, f"{path}.tools[{number}]", name) for number, one in enumerate(tool.tools or ())
        ]
        tools = [one for member in members for one in member.tools]
        if tools and tool.description:  # The model sees no namespaces, so the first tool speaks for them all.
            first = with_note(tools[0].function, f"About the {flat_name('', name)} tools", tool.description)
            tools[0] = tools[0]._replace(function=first)
        echoes = [member.echo for member in members if member.echo]
        return Declared(tools, echo | {"tools": echoes} if echoes else None)
    if kind == "custom":
        grammar = tool.format.definition if tool.format else None
        function = custom_function(flat_name(name, namespace), tool.description, grammar, path)
        function.defer_loading = tool.defer_loading
        if tool.format and (tool.format.type == "text" or (grammar and tool.format.syntax)):
            echo["format"] = msgspec.to_builtins(tool.format) if tool.format.type == "grammar" else {"type": "text"}
    else:
        function = convert(given | {"name": flat_name(name, namespace)}, Function, path)
        function = with_note(function, "The schema of its result", tool.output_schema)
        echo |= {"description": tool.description, "parameters": tool.parameters, "strict": bool(tool.strict)}
    return Declared([Tool(function, kind, namespace)], echo)


def _builtin(kind: str, tool: _Declaration, path: str) -> list[Tool]:
    environment = tool.environment if isinstance(tool.environment, dict) else {}
    if kind == "shell" and environment.get("type", "local") == "local":
        return [Tool(with_note(builtin_tools.SHELL, "Skills on this machine", environment.get("skills")), "shell_call")]
    if kind == "local_shell":
        return [Tool(builtin_tools.LOCAL_SHELL, "local_shell_call")]
    if kind == "apply_patch":
        return [Tool(builtin_tools.APPLY_PATCH, "apply_patch_call")]
    if kind == "computer":
        return [Tool(builtin_tools.COMPUTER, "computer_call")]
    if kind == "computer_use_preview":
        screen = f"{tool.environment}, {tool.display_width} x {tool.display_height} pixels"
        return [Tool(with_note(builtin_tools.COMPUTER_PREVIEW, "The screen", screen), "computer_call")]
    if kind == "video_read" and tool.execution == "client":
        metadata = Tool(builtin_tools.VIDEO_METADATA, "video_metadata_call")
        return [metadata, Tool(builtin_tools.VIDEO_READ, "video_read_call")]
    if kind == "tool_search":
        if tool.execution != "client":
            return []  # It is not needed, since without a client's search every deferred tool is listed.
        default = builtin_tools.TOOL_SEARCH
        own = {"description": tool.description or default.description}
        return [Tool(replace(default, **own, parameters=tool.parameters or default.parameters), "tool_search_call")]
    raise hosted_tool_error(kind, path)


def names_of(reference: Json, names_in: Callable[[str], list[str]], path: str) -> list[str]:
    """The names under which the model sees the tools that `tool_choice` or a configuration update refers to."""
    kind = type_of(reference, "function", path)
    if kind in ("function", "custom", "namespace"):
        name = convert(reference.get("name"), str, f"{path}.name")
        namespace = convert(reference.get("namespace") or "", str, f"{path}.namespace")
        return names_in(name) if kind == "namespace" else [flat_name(name, namespace)]
    if kind == "video_read":
        return ["video_metadata", "video_read"]
    item = CALL_ITEMS.get("computer_call" if kind.startswith("computer") else f"{kind}_call")
    return [item.tool] if item else []
