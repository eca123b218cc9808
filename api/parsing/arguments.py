"""What a tool's schema says about its arguments. Formats that write strings bare need it to tell 2 from "2"."""

import json
from typing import Any

import msgspec

from braid.api.dialects.schema import Json

NON_STRINGS = frozenset({"null", "boolean", "integer", "number", "array", "object"})
MAX_BRANCHES, MAX_STEPS = 512, 16  # A schema may refer to itself.
UNEXPANDED: Json = {}  # The branch that stands for all beyond those limits. It allows anything.
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_WORDS = {"null": None, "None": None, "true": True, "True": True, "false": False, "False": False}
_STARTS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}


def branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives of `schema`, each with one `type` or none. Takes anything: schemas come unchecked."""
    found, level = list[Json](), [schema]
    for _ in range(MAX_STEPS):
        deeper: list[Any] = []
        for node in level:
            node = dict(node) if isinstance(node, dict) else {}
            if (options := _expanded(node, root)) is None:
                found.append(node)
            else:
                deeper += options
            if len(found) + len(deeper) > MAX_BRANCHES:
                return [UNEXPANDED]
        if not (level := deeper):
            return found
    return [*found, UNEXPANDED]


def _expanded(node: Json, root: Json) -> list[Json] | None:
    """One step: `node` as simpler schemas, or None if it is simple. Takes `node` apart."""
    if (target := _resolve(node.get("$ref"), root)) is not None:
        del node["$ref"]
        return [_merged(target, node)]
    if isinstance(node.get("allOf"), list) and node["allOf"]:
        first, *others = node.pop("allOf")
        return [_merged(first, node | ({"allOf": others} if others else {}))]
    if key := next((key for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)), None):
        return [_merged(option, node) for option in node.pop(key)[: MAX_BRANCHES + 1]]
    if isinstance(node.get("type"), str):
        return None
    kinds, values = node.pop("type", None), [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(kinds, list) and isinstance(values, list):
        kinds = list(dict.fromkeys(map(_type_of, values)))
    if isinstance(kinds, list):
        return [node | {"type": kind} for kind in kinds[: MAX_BRANCHES + 1]]
    return [node | {"type": "object"}] if "properties" in node else None


def properties(branch: Json) -> Json:
    return branch["properties"] if isinstance(branch.get("properties"), dict) else {}


def types_of(parameters: Json, key: str) -> frozenset[str]:
    """The types that argument `key` may have, other than string."""
    objects = branches(parameters, parameters)
    schemas = [properties(branch)[key] for branch in objects if key in properties(branch)]
    schemas = schemas or [branch.get("additionalProperties") for branch in objects]
    kinds = {branch.get("type") for branch in branches({"anyOf": schemas}, parameters)}
    return NON_STRINGS if None in kinds else NON_STRINGS & kinds


def may_fit(start: str, types: frozenset[str]) -> bool:
    """False once a value that begins with `start` can only be a string, and so can be streamed."""
    start = start.strip()
    if not start:
        return bool(types)
    words = (word for word, value in _WORDS.items() if _type_of(value) in types)
    return any(start[0] in _STARTS.get(kind, "") for kind in types) or any(word.startswith(start) for word in words)


def typed(text: str, types: frozenset[str]) -> str:
    """A bare value as JSON. One that fits none of `types` stays a string."""
    try:
        value: Any = _WORDS[text.strip()] if text.strip() in _WORDS else msgspec.json.decode(text)
        kind = _type_of(value)
        whole = kind == "integer" or (kind == "number" and value.is_integer())
        if kind in types or (whole and types & {"integer", "number"}):
            return json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def _merged(base: Any, over: Json) -> Json:
    """Both schemas at once: properties and requirements add up, and `over` wins on any other keyword."""
    base = base if isinstance(base, dict) else {}
    both = base | over
    if properties(base) and properties(over):
        both["properties"] = properties(base) | properties(over)
    for key in ("required", "allOf"):
        if isinstance(base.get(key), list) and isinstance(over.get(key), list):
            both[key] = base[key] + over[key]
    return both


def _resolve(pointer: Any, root: Json) -> Json | None:
    if not isinstance(pointer, str) or pointer.split("/")[0] != "#":
        return None
    node: Any = root
    for step in pointer.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None
