"""Schemas, tool calls and free text as one llguidance grammar."""

import json
import re
from typing import Literal

import msgspec

from braid.api import limits
from braid.api.constraints.narrowing import has_open_object, narrowed
from braid.api.constraints.strings import ANY_TEXT, bare_string, mistakable
from braid.api.dialects.body import too_deep
from braid.api.dialects.schema import Json
from braid.api.errors import ApiError
from braid.api.json_schema.branches import TYPES, Branch, branches, objects
from braid.api.json_schema.bundle import Bundle, Schema, Unenforceable, map_children
from braid.api.json_schema.exact import make_exact
from braid.api.parsing.arguments import ArgumentTypes
from braid.api.parsing.formats import CallFormat, Tagged
from braid.api.prompt.tokenizer import Tokenizer

# How closely a schema is followed: all of it, what can be enforced, that without its fragile keywords, or not at all.
Strictness = Literal["strict", "lenient", "loose", "none"]
# Keywords of which the compiler refuses some values: a lookahead, a word boundary, the largest float.
_FRAGILE = {"pattern", "patternProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NOT_FOR_TAGS = ("patternProperties", "minProperties", "maxProperties", "enum")  # On the arguments as a whole.
WHITESPACE = r"[ \t\n\r]{1,40}"  # Room to indent, but not to pad until the token limit.
SHORT_ESCAPES = 'bfnrt"\\'  # All but those that give a character by its number.
ANY_KEY = r'/[^<>"\n]{1,128}/'


class Grammar:
    """Builds a grammar in llguidance's Lark syntax.

    Its methods return expressions to use in later rules, and raise `Unenforceable`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._special = tokenizer.opaque
        self._splitter = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._names: dict[str, str] = {}
        self._size = 0

    def finish(self, start: str) -> str:
        rules = [f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())]
        return "\n".join(rules)

    def json(self, schema: Schema, strictness: Strictness) -> str:
        bundle = _bundled(schema, strictness)
        return self._json(bundle.root, bundle)

    def calls(self, form: CallFormat, arguments: dict[str, str], *, parallel: bool) -> str:
        """One call or more, from after their opener. `arguments` has an expression for each tool's, by its name."""
        named = self.rule(
            " | ".join(f"{self.literal(name + form.after_name)} {one}" for name, one in arguments.items())
        )
        body = self.rule(f"{named} {self.literal(form.after_arguments)}")
        more = f"({self.literal(form.between + form.before_name)} {body})*" if parallel else ""
        head = (form.section_start + form.before_name).removeprefix(form.opener)
        return self.rule(f"{self.literal(head)} {body} {more} {self.literal(form.section_end)}")

    def arguments(self, tags: Tagged | None, schema: Json, strictness: Strictness) -> str:
        bundle = _bundled(schema, strictness)
        if tags is None:
            return self._json(_restricted(bundle.root, frozenset({"object"})), bundle)
        alternatives = objects(bundle)
        if bundle.strict:
            _check_writable(tags, alternatives)
        types = ArgumentTypes(None if strictness == "none" else schema)
        ways = [way for branch in alternatives if (way := self._tagged(tags, branch, bundle, types)) is not None]
        if not ways:
            raise Unenforceable("no arguments can satisfy it")
        return self.rule(" | ".join(way or '""' for way in ways))

    def opened(self, form: CallFormat, calls: str, *, after_text: bool) -> str:
        """`calls` behind their opener, which may follow free text or only the newlines that frame it."""
        before = ANY_TEXT if after_text else r"/\n{0,2}/"
        return f"{self.ended(before, form.opener, form.opener)} {calls}"

    def text_without(self, *markers: str) -> str:
        return self._terminal(_without(ANY_TEXT, *markers))

    def _json(self, schema: Schema, bundle: Bundle) -> str:
        lenient = not bundle.strict
        whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if bundle.definitions and '"$ref"' in json.dumps(whole):
            whole = whole | {"$defs": bundle.definitions}
        options = {"whitespace_pattern": WHITESPACE, "coerce_one_of": lenient, "lenient": lenient}
        if bundle.strict and has_open_object(whole):
            options["json_allowed_escapes"] = SHORT_ESCAPES
        return self.rule("%json " + json.dumps(whole | {"x-guidance": options}))

    def _tagged(self, tags: Tagged, branch: Branch, bundle: Bundle, types: ArgumentTypes) -> str | None:
        """One alternative for all the arguments. None if nothing can satisfy it."""
        if not branch.keys:
            value = self._value(tags, branch.schema_of(None), bundle, types.of(None))
            return f"({self.literal(tags.before_key)} {ANY_KEY} {value})*" if value else ""
        required = set(branch.required)
        written = []
        for key in branch.keys:
            if value := self._value(tags, branch.schema_of(key), bundle, types.of(key)):
                written.append(f"({self.literal(tags.before_key + key)} {value}){'' if key in required else '?'}")
            elif key in required:
                return None
        return " ".join(written)

    def _value(self, tags: Tagged, schema: Schema, bundle: Bundle, read_as: frozenset[str]) -> str | None:
        """From the end of a key to the end of its value. `read_as`: the types that the parser may take it for."""
        found = branches(schema, bundle)
        strings = [branch for branch in found if "string" in branch.types]
        # Any text will do if the schema allows every value, or is not strict and allows every string.
        free = not tags.marks_strings and any(
            not any(branch.parts) if bundle.strict else bare_string(branch, "", strict=False) == ANY_TEXT
            for branch in strings
        )
        barred = "" if free or tags.marks_strings else mistakable(read_as, tags.after_value)
        options = []
        for branch in strings:
            if text := bare_string(branch, barred, strict=bundle.strict):
                value = self.ended(text, tags.after_value, tags.value_ends[-1])
                options.append(f"{self.literal(tags.after_key.format(string='true'))} {value}")
        types = frozenset(name for branch in found for name in branch.types)
        if types - {"string"} and not free:
            others = _restricted(schema, TYPES - {"string"}) if "string" in types else schema
            value = f"{self._json(others, bundle)} {self.literal(tags.after_value)}"
            options.append(f"{self.literal(tags.after_key.format(string='false'))} {value}")
        return self.rule(" | ".join(dict.fromkeys(options))) if options else None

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
            raise Unenforceable(f"the grammar exceeds {limits.GRAMMAR_BYTES} bytes")
        return self._names.setdefault(body, f"{prefix}{len(self._names)}")


def _bundled(schema: Schema, strictness: Strictness) -> Bundle:
    bundle = Bundle({} if strictness == "none" else schema, strict=strictness == "strict")
    bundle.refuse_loops()
    if strictness == "strict":
        make_exact(bundle)
        bundle.transform(narrowed)
    elif strictness == "loose":
        bundle.transform(_loosened)
    return bundle


def _loosened(schema: Schema) -> Schema:
    if isinstance(schema, bool):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _FRAGILE}
    if "patternProperties" in schema:  # The keys that it allowed must stay allowed.
        kept.pop("additionalProperties", None)
    return map_children(kept, _loosened)


def _restricted(schema: Schema, types: frozenset[str]) -> Json:
    return {"allOf": [schema], "type": sorted(types)}


def _check_writable(tags: Tagged, alternatives: list[Branch]) -> None:
    """Refuses what cannot be enforced on arguments that are written one by one."""
    for branch in alternatives:
        refused = [keyword for keyword in _NOT_FOR_TAGS if branch.given(keyword)]
        # Such an argument might have a name to which another alternative gives other types.
        if len(alternatives) > 1 and not branch.keys and not isinstance(branch.schema_of(None), bool):
            refused.append("additionalProperties")
        if refused:
            raise Unenforceable(f"{refused[0]} cannot be enforced on the arguments as a whole")
        for key in branch.keys:
            found = re.match(tags.key_pattern, tags.before_key + key + tags.after_key.format(string="true"))
            if not found or found["key"] != key:
                raise Unenforceable("this model's call format cannot spell the name of one of its arguments")


def _without(text: str, *markers: str) -> str:
    barred = " | ".join(json.dumps(marker, ensure_ascii=False) for marker in markers if marker)
    return f"{text} & ~({ANY_TEXT} ({barred}) {ANY_TEXT})" if barred else text


def parse_schema(value: Json | str) -> Json:
    try:
        schema = msgspec.json.decode(value, type=Json) if isinstance(value, str) else value
        if schema is value or not too_deep(schema):
            return schema
    except (ValueError, RecursionError):
        pass
    raise ApiError(f"A schema must be a JSON object of at most {limits.JSON_DEPTH} levels", "structured_outputs")
