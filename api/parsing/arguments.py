"""The types of a tool's arguments. Formats that write strings bare need them to tell 2 from "2"."""

import json
import re
from contextlib import suppress
from functools import cached_property

import msgspec

from braid.api.dialects.schema import Json
from braid.api.json_schema.branches import TYPES, Branch, branches, objects
from braid.api.json_schema.bundle import Bundle, Unenforceable

SPACE = " \t\r\n"
# The bare text that is read as each type other than string. Python and llguidance both take these patterns.
SPELLINGS = {
    "null": "null|None",
    "boolean": "true|True|false|False",
    "integer": r"-?(?:0|[1-9][0-9]*)(?:\.0+)?(?:[eE]\+?[0-9]+)?",
    "number": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)\]",
    "object": r"\{(?s:.*)\}",
}
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_LOOSE_TOKEN = re.compile(r"""\"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|None|True|False""", re.S)
_REQUOTED = {"\\'": "'", '"': '\\"'}
_FIRST_CHARS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}


class ArgumentTypes:
    """Reads the schema only once the tool is called."""

    def __init__(self, parameters: Json | None) -> None:
        self._parameters = parameters or {}
        self._types: dict[str | None, frozenset[str]] = {}

    @cached_property
    def keys(self) -> frozenset[str]:
        """The arguments that the schema names."""
        return frozenset(key for _, keys in self._objects for key in keys)

    def of(self, key: str | None) -> frozenset[str]:
        """Every type that an argument may have. None stands for any argument that the schema does not name."""
        key = key if key in self.keys else None
        if key not in self._types:
            schemas = [branch.schema_of(key) for branch, keys in self._objects if key is None or key in keys]
            try:
                found = branches({"anyOf": schemas}, self._bundle)
            except Unenforceable:
                found = []
            types = frozenset(name for branch in found for name in branch.types) or TYPES
            # Models write null for an argument that they mean to leave unset. As a string it could not fit.
            self._types[key] = types if "string" in types else types | {"null"}
        return self._types[key]

    @cached_property
    def _bundle(self) -> Bundle:
        return Bundle(self._parameters, strict=False)

    @cached_property
    def _objects(self) -> list[tuple[Branch, frozenset[str]]]:
        """The alternatives for the arguments as a whole, each with the keys that it names."""
        try:
            return [(branch, frozenset(branch.keys)) for branch in objects(self._bundle)]
        except Unenforceable:
            return []


def may_be_typed(start: str, types: frozenset[str]) -> bool:
    """False once a value that begins with `start` can only be a string, and so can be streamed."""
    start = start.strip(SPACE)
    if not start:
        return bool(types - {"string"})
    words = [word for name in types & {"null", "boolean"} for word in SPELLINGS[name].split("|")]
    return any(start[0] in _FIRST_CHARS.get(name, "") for name in types) or any(w.startswith(start) for w in words)


def bare_value_as_json(text: str, types: frozenset[str], *, python_words: bool) -> str:
    """A bare value as JSON, with its numbers as they were written. One that fits none of `types` is a string.

    `python_words`: whether the format itself writes None, True and False. Any other spelling that is not JSON is
    repaired only where the value cannot be a string.
    """
    value = text.strip(SPACE)
    if any(re.fullmatch(SPELLINGS[name], value) for name in types - {"string"}):
        with suppress(ValueError, RecursionError):
            if "string" not in types or (python_words and value in _PYTHON_WORDS):
                value = _LOOSE_TOKEN.sub(_as_json, value)
            msgspec.json.decode(value, type=msgspec.Raw)
            return value
    return json.dumps(text, ensure_ascii=False)


def _as_json(found: re.Match[str]) -> str:
    """One of Python's words, or a string that may have single quotes or bare control characters."""
    token = found[0]
    if token in _PYTHON_WORDS:
        return _PYTHON_WORDS[token]
    if token.startswith("'") and token.endswith("'"):
        inside = re.sub(r'\\.|"', lambda part: _REQUOTED.get(part[0], part[0]), token[1:-1])
        token = f'"{inside}"'
    return with_controls_escaped(token)


def with_controls_escaped(text: str) -> str:
    """Part of a JSON string. Models often write a newline or a tab there as it is, which JSON forbids."""
    return re.sub(r"[\x00-\x1f]", lambda found: json.dumps(found[0])[1:-1], text)
