"""A conversation's tools. The model sees every kind as a function, and each call goes back in its tool's own kind."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from braid.api import limits
from braid.api.dialects.body import convert
from braid.api.dialects.parts import Loaded, Note, Part
from braid.api.dialects.schema import Function
from braid.api.errors import ApiError

# A custom tool takes free text. The model sees a function of one string.
CUSTOM_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    function: Function  # As the model sees it.
    kind: str = "function"  # Or "custom", or the type of the item in which a built-in tool's call goes back.
    group: str | None = None  # Its namespace or toolset.

    @property
    def name(self) -> str:
        """As the caller knows it."""
        return self.function.name.removeprefix(flat_name("", self.group))


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: frozenset[str] | None = None  # The only tools that may be called. None: all that are available.
    named: bool = False  # Whether it asks for one call of one tool.

    @classmethod
    def of_tool(cls, *names: str) -> "ToolChoice":
        return cls("required", frozenset(names), named=True)


def flat_name(name: str, group: str | None) -> str:
    return f"{group.rstrip('_')}__{name}" if group else name


def custom_function(name: str, description: str | None, grammar: str | None, path: str) -> Function:
    if grammar:
        description = f"{description or ''}\nThe input follows this grammar:\n{grammar}"
    return convert({"name": name, "description": description, "parameters": CUSTOM_SCHEMA}, Function, path)


def with_note(function: Function, heading: str, note: Any) -> Function:
    """With more in its description, for a field that templates do not show."""
    if not note:
        return function
    text = note if isinstance(note, str) else msgspec.json.encode(note).decode()
    return msgspec.structs.replace(function, description=f"{function.description or ''}\n{heading}: {text}".lstrip())


def hosted_tool_error(kind: str, path: str) -> ApiError:
    return ApiError(f"A tool of type {kind[:60]!r} is not supported: this server runs no tools itself", path)


def checked_size(schema: Any, what: str, param: str) -> int:
    if (size := len(msgspec.json.encode(schema))) > limits.SCHEMA_BYTES:
        raise ApiError(f"{what} exceeds {limits.SCHEMA_BYTES} bytes", param)
    return size


class Toolbox:
    """A change of tools within a conversation is said in its place. Editing the list would empty the prefix cache."""

    def __init__(self, tools: Iterable[Tool] = (), *, deferring: bool = True) -> None:
        """`deferring`: whether the conversation has a way to load a deferred tool later."""
        self.known: dict[str, Tool] = {}  # The latest definition under each name that the model sees.
        self._available: dict[str, None] = {}  # An ordered set.
        self._groups: dict[str | None, dict[str, None]] = {}
        self._sizes: dict[str, int] = {}
        self._loads = 0
        self._loaded_bytes = 0
        for tool in tools:
            if self.known.get(tool.function.name, tool) != tool:
                raise ApiError(f"Two different tools have the name {tool.function.name!r}", "tools")
            self._define(tool)
        functions = [tool.function for tool in self.known.values()]
        # What the prompt lists before the messages. Templates explain how to call only beside such a list.
        self.listed = [function for function in functions if not (deferring and function.defer_loading)] or functions

    @property
    def available(self) -> list[Function]:
        """Those that may be called at the end of the conversation."""
        return [self.known[name].function for name in self._available]

    def add(self, tools: list[Tool]) -> list[Part]:
        """Tools defined within the conversation. Returns what to say there."""
        for tool in tools:
            self._define(tool)
        if not self.listed:
            self.listed = list({tool.function.name: tool.function for tool in tools}.values())
            return []
        return self.load(tool.function.name for tool in tools)

    def load(self, names: Iterable[str]) -> list[Part]:
        """Shows known tools in full."""
        parts: list[Part] = []
        for name in names:
            self._loads += 1
            self._loaded_bytes += self._sizes.get(name, 0)
            if self._loads > limits.TOOL_LOADS or self._loaded_bytes > limits.BODY_BYTES:
                raise ApiError("The messages load deferred tools too many times", "messages")
            if tool := self.known.get(name):
                self._available[name] = None
            parts.append(Loaded(tool.function) if tool else Note(f"The tool {name} is not available."))
        return parts

    def remove(self, names: Iterable[str]) -> list[Part]:
        gone = [name for name in dict.fromkeys(names) if name in self._available]
        for name in gone:
            del self._available[name]
        return [Note(f"The tool {name} is no longer available.") for name in gone]

    def names_in(self, group: str) -> list[str]:
        return list(self._groups.get(group, ()))

    def _define(self, tool: Tool) -> None:
        name = tool.function.name
        self._sizes[name] = checked_size(tool.function, f"The tool {name!r}", "tools")
        self.known[name] = tool
        self._available[name] = None
        self._groups.setdefault(tool.group, {})[name] = None
        if len(self.known) > limits.TOOLS:
            raise ApiError(f"A request may have at most {limits.TOOLS} tools", "tools")
