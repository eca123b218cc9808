"""A caller's schema in one regular form, which the rest of the server can trust.

A bundle has only keywords that constrain a value, each well formed and spelled as in draft 2020-12.
Every `$ref` in it is `#/$defs/N`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from referencing import Anchor, Registry, Specification

from braid.api.dialects.schema import Json

if TYPE_CHECKING:
    from referencing._core import Resolver

Schema = Json | bool
MAX_STEPS = 500_000

_TypeName = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
_TYPE_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPE_ALIASES |= {"list": "array", "dict": "object"}
_COUNTS = ("Length", "Items", "Properties", "Contains")
_ONE_SCHEMA = (
    "items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties",
    "not", "if", "then", "else",
)  # fmt: skip
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
_DEFINITIONS = ("$defs", "definitions")
_KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(_ONE_SCHEMA, Schema),
    **dict.fromkeys(_SCHEMA_LISTS, list[Schema]),
    **dict.fromkeys(_SCHEMA_MAPS, dict[str, Schema]),
    **{end + count: Annotated[int, msgspec.Meta(ge=0)] for end in ("min", "max") for count in _COUNTS},
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float),
    **dict.fromkeys(("pattern", "format", "$ref", "$dynamicRef", "$recursiveRef"), str),
    "type": list[_TypeName],
    "enum": list[Any],
    "required": list[str],
    "dependentRequired": dict[str, list[str]],
    "uniqueItems": bool,
}


class Unenforceable(Exception):
    """A schema cannot be turned into a grammar. The message says why."""


class Bundle:
    def __init__(self, schema: Schema, *, strict: bool) -> None:
        """`strict`: a keyword that is malformed or refers to nothing is `Unenforceable`, rather than skipped."""
        self.strict = strict
        self.definitions: dict[str, Schema] = {}
        self._names: dict[int, str] = {}  # By the identity of the caller's schema.
        self._pending: list[tuple[str, Schema, Resolver[Any]]] = []
        self._nodes = 0
        self._steps = 0
        self.root = self._copied(schema, _resolver(schema), ())
        while self._pending:
            name, target, resolver = self._pending.pop()
            self.definitions[name] = self._copied(target, resolver, ())

    def target(self, reference: str) -> Schema:
        return self.definitions[reference.removeprefix("#/$defs/")]

    def transform(self, change: Callable[[Schema], Schema]) -> None:
        root = change(self.root)
        self.definitions = {name: change(schema) for name, schema in self.definitions.items()}
        self.root = root

    def refuse_loops(self) -> None:
        """A definition that comes back to itself for the same value would compile, and then match nothing."""
        graph = {f"#/$defs/{name}": _references_in_place(schema) for name, schema in self.definitions.items()}
        try:
            TopologicalSorter(graph).prepare()
        except CycleError:
            raise Unenforceable("it refers to itself without end") from None

    def spend(self, steps: int = 1) -> None:
        """Bounds the work on one schema by its size, since alternatives multiply and references may loop."""
        self._steps += steps
        if self._steps > min(4096 + 100 * self._nodes, MAX_STEPS):
            raise Unenforceable("it has too many alternatives, or refers to itself without end")

    def _copied(self, schema: Schema, resolver: "Resolver[Any]", holders: tuple[Json, ...]) -> Schema:
        """`holders`: the schemas around this one that have definitions, innermost first."""
        self._nodes += 1
        if isinstance(schema, bool):
            return schema
        if any(key in schema for key in _DEFINITIONS):
            holders = (schema, *holders)

        def child(inner: Schema) -> Schema:
            with suppress(ValueError):  # Its `$id` is no URI.
                if _id_of(inner):
                    scoped = resolver.in_subresource(_ANY_DRAFT.create_resource(inner))
                    return self._copied(inner, scoped, holders)
            return self._copied(inner, resolver, holders)

        copy = map_children(self._keywords(schema), child)
        self._nodes += len(copy.get("enum", ()))
        if "$ref" in copy and (name := self._name_of(copy.pop("$ref"), resolver, holders)):
            copy["$ref"] = f"#/$defs/{name}"
        return copy

    def _keywords(self, schema: Json) -> Json:
        kept = {}
        for key, value in _modernised(schema, lenient=not self.strict).items():
            if key in _KEYWORD_TYPES and value is not None:
                try:
                    kept[key] = msgspec.convert(value, _KEYWORD_TYPES[key])
                except msgspec.ValidationError:
                    if self.strict:
                        raise Unenforceable(f"its {key} is malformed") from None
        return kept

    def _name_of(self, reference: str, resolver: "Resolver[Any]", holders: tuple[Json, ...]) -> str | None:
        # Clients often paste a schema into another, and leave its references relative to the pasted part.
        guesses = () if self.strict else holders
        for holder in (None, *guesses):
            if holder is not None:
                resolver = Registry().resolver_with_root(_ANY_DRAFT.create_resource(holder))
                if not reference.startswith("#/"):
                    break
            try:
                found = resolver.lookup(reference)
            except Exception:  # A pointer through the wrong kind of value raises many kinds.
                continue
            if isinstance(found.contents, dict | bool):
                if id(found.contents) not in self._names:
                    self._names[id(found.contents)] = name = str(len(self._names))
                    self._pending.append((name, found.contents, found.resolver))
                return self._names[id(found.contents)]
        if self.strict:
            raise Unenforceable(f"$ref {reference[:100]!r} points to nothing within it")
        return None


def map_children(schema: Json, change: Callable[[Schema], Schema]) -> Json:
    """A schema of a bundle, with each schema directly inside it changed."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            copy[key] = change(value)
        elif key in _SCHEMA_LISTS:
            copy[key] = [change(inner) for inner in value]
        elif key in _SCHEMA_MAPS:
            copy[key] = {name: change(inner) for name, inner in value.items()}
    return copy


def _references_in_place(schema: Schema) -> list[str]:
    if isinstance(schema, bool):
        return []
    parts = [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
    own = [schema["$ref"]] if "$ref" in schema else []
    return own + [reference for part in parts for reference in _references_in_place(part)]


def _modernised(schema: Json, *, lenient: bool) -> Json:
    """With one spelling for each keyword. `lenient`: also read Python's names for types."""
    schema = {key: int(value) if _is_whole_count(key, value) else value for key, value in schema.items()}
    if isinstance(name := schema.get("type"), str):
        schema["type"] = [_TYPE_ALIASES.get(name.lower(), name.lower()) if lenient else name]
    if "const" in schema:
        only = {"enum": [schema.pop("const")]}
        schema = {"allOf": [schema, only]} if "enum" in schema else schema | only
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems")}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool):
            schema[exclusive] = schema.pop(bound, None) if schema[exclusive] else None
    if isinstance(needs := schema.pop("dependencies", None), dict):
        schemas = {key: {"required": need} if isinstance(need, list) else need for key, need in needs.items()}
        older = {"dependentSchemas": schemas}
        schema = {"allOf": [schema, older]} if "dependentSchemas" in schema else schema | older
    return schema


def _is_whole_count(key: str, value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and key.endswith(_COUNTS)


def _resolver(schema: Schema) -> "Resolver[Any]":
    """It knows this schema alone, so nothing is ever fetched."""
    uri = (_id_of(schema) or "").rstrip("#")
    try:
        return Registry().with_resource(uri, _ANY_DRAFT.create_resource(schema)).crawl().resolver(uri)
    except Exception:  # An `$id` or `$schema` in it is malformed.
        return Registry().resolver()


def _id_of(schema: Any) -> str | None:
    name = schema.get("$id") if isinstance(schema, dict) else None
    return name if isinstance(name, str) and not name.startswith("#") else None


def children(schema: Any) -> Iterator[Json]:
    """The schemas directly inside one, other than true and false."""
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _SCHEMA_MAPS + _DEFINITIONS and isinstance(value, dict):
            value = list(value.values())
        elif key not in _ONE_SCHEMA + _SCHEMA_LISTS:
            continue
        yield from (inner for inner in (value if isinstance(value, list) else [value]) if isinstance(inner, dict))


def _anchors(specification: Specification[Any], schema: Any) -> Iterator[Anchor[Any]]:
    for key in ("$anchor", "$dynamicAnchor", "$id") if isinstance(schema, dict) else ():
        name = schema.get(key)
        if isinstance(name, str) and (key != "$id" or name.startswith("#")):
            yield Anchor(name.removeprefix("#"), specification.create_resource(schema))  # type: ignore[call-arg]


# Tools' schemas seldom name a draft, and mix the keywords of several.
_ANY_DRAFT = Specification[Any](  # type: ignore[call-arg]  # mypy cannot see the library's fields.
    name="any draft",
    id_of=_id_of,
    subresources_of=children,
    anchors_in=_anchors,
    maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(subresource),
)
