"""A schema as a list of alternatives, each a set of plain schemas that must all hold."""

from dataclasses import dataclass
from typing import Any

from braid.api.dialects.schema import Json
from braid.api.json_schema.bundle import Bundle, Schema, Unenforceable

# Here the types do not overlap: "number" stands for the numbers that are not integers.
TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
NUMBERS = frozenset({"integer", "number"})
MAX_DEPTH = 128
_TYPES_OF_VALUE = {
    type(None): {"null"},
    bool: {"boolean"},
    int: NUMBERS,
    float: NUMBERS,
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


@dataclass(frozen=True)
class Branch:
    types: frozenset[str] = TYPES
    parts: tuple[Json, ...] = ()  # Their references and combinations are already accounted for.

    def given(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def strings(self) -> list[str] | None:
        """The only strings that it allows, if it lists its values."""
        lists = [[value for value in values if isinstance(value, str)] for values in self.given("enum")]
        if not lists:
            return None
        common = set(lists[0]).intersection(*lists[1:])
        return [value for value in lists[0] if value in common]

    @property
    def required(self) -> list[str]:
        return [key for keys in self.given("required") for key in keys]

    @property
    def keys(self) -> list[str]:
        """The properties that it names, in their order."""
        described = [key for properties in self.given("properties") for key in properties]
        return list(dict.fromkeys(described + self.required))

    def schema_of(self, key: str | None) -> Schema:
        """What a property must fit, apart from `patternProperties`. None stands for any that is not named."""
        schemas = []
        for part in self.parts:
            if key in part.get("properties", ()):
                schemas.append(part["properties"][key])
            elif "additionalProperties" in part and "patternProperties" not in part:
                schemas.append(part["additionalProperties"])
        return all_of(schemas)


def all_of(schemas: list[Schema]) -> Schema:
    schemas = [schema for schema in schemas if schema not in (True, {})]
    if False in schemas:
        return False
    return {"allOf": schemas} if len(schemas) > 1 else schemas[0] if schemas else True


def named_types(schema: Json) -> frozenset[str]:
    types = frozenset(schema.get("type", TYPES))
    return types | NUMBERS if "number" in types else types


def branches(schema: Schema, bundle: Bundle, depth: int = 0) -> list[Branch]:
    """Every valid value fits one of them. `oneOf` is read as `anyOf`, and `not` and `if` are not looked into."""
    bundle.spend()
    if depth > MAX_DEPTH:
        raise Unenforceable("it refers to itself without end")
    if isinstance(schema, bool):
        return [Branch()] if schema else []
    types = named_types(schema)
    if "enum" in schema:
        bundle.spend(len(schema["enum"]) // 16)
        types &= {name for kind in set(map(type, schema["enum"])) for name in _TYPES_OF_VALUE[kind]}

    # One schema of each group must hold.
    groups = [[bundle.target(schema["$ref"])]] if "$ref" in schema else []
    groups += [[part] for part in schema.get("allOf", ())]
    groups += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
    found = [Branch(types, (schema,))] if types else []
    for group in groups:
        options = [branch for option in group for branch in branches(option, bundle, depth + 1)]
        bundle.spend(len(found) * len(options))
        found = [
            Branch(common, one.parts + other.parts)
            for one in found
            for other in options
            if (common := one.types & other.types)
        ]
    return found


def objects(bundle: Bundle) -> list[Branch]:
    """The alternatives for a tool's arguments as a whole."""
    found = [branch for branch in branches(bundle.root, bundle) if "object" in branch.types]
    for branch in found:
        bundle.spend(len(branch.keys))
    return found
