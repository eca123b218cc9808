"""Schemas, tool calls and free text as one llguidance grammar."""

import json
import re
from itertools import pairwise
from typing import Any

import msgspec
from llguidance import regex_to_lark

from braid.api import limits
from braid.api.dialects.body import too_deep
from braid.api.dialects.schema import Function, Json
from braid.api.errors import ApiError
from braid.api.parsing.arguments import UNEXPANDED, branches, properties
from braid.api.parsing.formats import CallFormat, Tagged
from braid.api.prompt.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
_UNENFORCED = {"not", "if", "minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired"}
# Keywords of which the compiler refuses some values: a lookahead, a word boundary, the largest float.
_FRAGILE = {"pattern", "patternProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
WHITESPACE = r"[ \t\n\r]{1,40}"  # Room to indent, but not to pad until the token limit.


class Grammar:
    """Builds a grammar in llguidance's Lark syntax. Its methods return expressions to use in later rules."""

    def __init__(self, tokenizer: Tokenizer, *, loose: bool) -> None:
        """`loose`: schemas that are not strict lose their fragile keywords."""
        self._loose = loose
        self._special = tokenizer.opaque
        self._splitter = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._names: dict[str, str] = {}
        self._size = 0

    def finish(self, start: str) -> str:
        rules = [f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())]
        return "\n".join(rules)

    def json(self, schema: Any, *, strict: bool = True) -> str:
        """`strict`: refuse keywords that cannot be enforced, rather than skip them."""
        options = {"whitespace_pattern": WHITESPACE, "coerce_one_of": True, "lenient": not strict}
        return self.rule("%json " + json.dumps(self._kept(loaded(schema), strict) | {"x-guidance": options}))

    def calls(self, form: CallFormat, functions: list[tuple[Function, bool]], *, parallel: bool) -> str:
        """One call or more. Each function comes with whether its arguments are held to its schema."""
        options = []
        for function, enforced in functions:
            strict = bool(function.strict)
            schema = self._kept(function.parameters or {"additionalProperties": False}, strict) if enforced else {}
            arguments = self.arguments(form.tagged, schema, strict=strict)
            options.append(f"{self.literal(function.name + form.after_name)} {arguments}")
        named = self.rule(" | ".join(options))
        body = self.rule(f"{named} {self.literal(form.after_arguments)}")
        more = f"({self.literal(form.between + form.before_name)} {body})*" if parallel else ""
        head = (form.section[0] + form.before_name).removeprefix(form.opener)
        return self.rule(f"{self.literal(head)} {body} {more} {self.literal(form.section[1])}")

    def arguments(self, tags: Tagged | None, schema: Json, *, strict: bool) -> str:
        if tags is None:
            return self.json({"type": "object"} | schema, strict=strict)
        ways = [self._tagged(tags, branch, schema, strict) for branch in _ways(schema, schema, strict)]
        return self.rule(" | ".join(way or '""' for way in ways) or '""')

    def opened(self, form: CallFormat, calls: str, *, after_text: bool) -> str:
        """`calls` behind their opener, which may follow free text or only the newlines that frame it."""
        before = ANY_TEXT if after_text else r"/\n{0,2}/"
        return f"{self.ended(before, form.opener, form.opener)} {calls}"

    def text_without(self, *markers: str) -> str:
        return self._terminal(_without(ANY_TEXT, *markers))

    def _kept(self, schema: Json, strict: bool) -> Json:
        return _loosened(schema) if self._loose and not strict else schema

    def _tagged(self, tags: Tagged, schema: Json, root: Json, strict: bool) -> str:
        if not properties(schema) and schema.get("additionalProperties") is not False:
            key = f"{self.literal(tags.before_key)} /[A-Za-z0-9_.-]{{1,128}}/"
            return f"({key} {self._value(tags, schema.get('additionalProperties'), root, strict)})*"
        required = set(map(str, schema["required"])) if isinstance(schema.get("required"), list) else set()
        return " ".join(
            f"({self.literal(tags.before_key + key)} {self._value(tags, value, root, strict)})"
            + ("" if key in required else "?")
            for key, value in properties(schema).items()
        )

    def _value(self, tags: Tagged, schema: Any, root: Json, strict: bool) -> str:
        """From the end of a key to the end of its value."""
        options = []
        for branch in _ways(schema, root, strict):
            if branch.get("type", "string") == "string":
                value = self.ended(_bare_string(branch), tags.after_value, tags.value_ends[-1])
                options.append(f"{self.literal(tags.after_key.format(string='true'))} {value}")
            if branch.get("type") != "string" and ("type" in branch or "{string}" in tags.after_key):
                value = f"{self.json(_rooted(branch, root), strict=strict)} {self.literal(tags.after_value)}"
                options.append(f"{self.literal(tags.after_key.format(string='false'))} {value}")
        if not options:
            raise ApiError("A tool has an argument that no value can satisfy", "tools")
        return self.rule(" | ".join(options))

    def ended(self, text: str, end: str, *barred: str) -> str:
        """Text free of `barred`, then `end`. The lexer is greedy, so both are one terminal up to a special token."""
        plain = re.split(self._splitter, end, maxsplit=1)[0]
        terminal = self._terminal(f"({_without(text, *barred)}) {self.literal(plain)}")
        return f"{terminal} {self.literal(end[len(plain) :])}"

    def literal(self, text: str) -> str:
        """Markers that are single tokens stay single tokens, as the model learnt them."""
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part, ensure_ascii=False)
            for part in re.split(f"({self._splitter})", text)
            if part
        )

    def _terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def rule(self, body: str, prefix: str = "r") -> str:
        self._size += len(body)
        if self._size > limits.GRAMMAR_BYTES:
            raise ApiError(f"The request's grammar exceeds {limits.GRAMMAR_BYTES} bytes", "tools")
        return self._names.setdefault(body, f"{prefix}{len(self._names)}")


def regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"


def _ways(schema: Any, root: Json, strict: bool) -> list[Json]:
    """The branches of a schema that is written as tags or bare text, where llguidance cannot check its keywords."""
    found = branches(schema, root)
    for branch in found if strict else ():
        as_json = schema is not root and branch.get("type", "string") != "string"
        if branch is UNEXPANDED or (not as_json and branch.keys() & _UNENFORCED):
            reason = ", ".join(sorted(branch.keys() & _UNENFORCED)) or "so many alternatives"
            raise ApiError(f"A strict tool's schema cannot be enforced with {reason}", "tools")
    return found


def _loosened(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_loosened, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _FRAGILE}
    if "patternProperties" in schema:  # The keys that it allowed must stay allowed.
        kept.pop("additionalProperties", None)
    for key, value in kept.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):  # Names, not keywords.
            kept[key] = {name: _loosened(part) for name, part in value.items()}
        elif key not in ("const", "enum"):
            kept[key] = _loosened(value)
    return kept


def _without(text: str, *markers: str) -> str:
    barred = " | ".join(json.dumps(marker, ensure_ascii=False) for marker in markers if marker)
    return f"{text} & ~({ANY_TEXT} ({barred}) {ANY_TEXT})" if barred else text


def _bare_string(schema: Json) -> str:
    """The unquoted strings that a schema allows."""
    rules = []
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        rules.append(f"({' | '.join(json.dumps(v, ensure_ascii=False) for v in values if isinstance(v, str))})")
    if isinstance(pattern := schema.get("pattern"), str):  # It may match anywhere, unless it is anchored.
        rules.append(f"({' | '.join(map(_searching, _alternatives(pattern)))})")
    low, high = (value if type(value := schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    if low or high != "":
        rules.append(f"/(?s:.{{{low or 0},{high}}})/")
    return " & ".join(rules) or ANY_TEXT


def _alternatives(pattern: str) -> list[str]:
    """A regex's top-level alternatives, each of which has its own anchors."""
    bars, depth = [-1], 0
    for part in re.finditer(r"\\.|\[(?:\\.|[^\]\\]){0,256}\]|[()|]", pattern, re.S):
        depth += {"(": 1, ")": -1}.get(part[0], 0)
        if part[0] == "|" and depth == 0:
            bars.append(part.start())
    return [pattern[start + 1 : end] for start, end in pairwise([*bars, len(pattern)])]


def _searching(pattern: str) -> str:
    closed = pattern.endswith("$") and not pattern.endswith("\\$")
    core = regex(pattern[pattern.startswith("^") : len(pattern) - closed])
    return f"{'' if pattern.startswith('^') else ANY_TEXT} {core} {'' if closed else ANY_TEXT}"


def _rooted(schema: Json, root: Json) -> Json:
    """A part of `root` that stands alone, with its references still pointing into `root`."""
    if '"$ref": "#' not in json.dumps(schema):
        return schema
    moved = json.loads(json.dumps([schema, root]).replace('"$ref": "#', '"$ref": "#/$defs/root'))
    moved[1].pop("$id", None)
    return moved[0] | {"$defs": {"root": moved[1]}}


def loaded(value: Json | str) -> Json:
    try:
        schema = msgspec.json.decode(value, type=Json) if isinstance(value, str) else value
        if schema is value or not too_deep(schema):
            return schema
    except (ValueError, RecursionError):
        pass
    raise ApiError(f"A schema must be a JSON object of at most {limits.JSON_DEPTH} levels", "structured_outputs")
