"""Rewrites the keywords that llguidance lacks or approximates into ones that it enforces, with the same meaning.

Where no such rewriting exists, the schema is `Unenforceable`.
"""

from itertools import combinations, pairwise
from typing import Any

from braid.api.dialects.schema import Json
from braid.api.json_schema.branches import TYPES, all_of, branches, named_types
from braid.api.json_schema.bundle import Bundle, Schema, Unenforceable, map_children

_REFUSED = ("contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef")
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}
_EVALUATORS = {
    "unevaluatedItems": ("prefixItems", "items", "contains"),
    "unevaluatedProperties": ("properties", "patternProperties", "additionalProperties"),
}


def make_exact(bundle: Bundle) -> None:
    try:
        bundle.transform(_Rewriter(bundle).rewritten)
    except RecursionError:
        raise Unenforceable("it refers to itself without end") from None


class _Rewriter:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def rewritten(self, schema: Schema) -> Schema:
        return schema if isinstance(schema, bool) else map_children(self._lowered(schema), self.rewritten)

    def _lowered(self, schema: Json) -> Json:
        """The schema's own keywords rewritten, but not those of the schemas inside it."""
        self._bundle.spend()
        kept = _without_idle_keywords(schema)
        extra: list[Schema] = []
        if "not" in kept:
            extra.append(self._negated(kept.pop("not"), "not"))
        if "if" in kept:
            condition = kept.pop("if")
            met = all_of([condition, kept.pop("then", True)])
            unmet = all_of([self._negated(condition, "if"), kept.pop("else", True)])
            extra.append({"anyOf": [met, unmet]})
        if "oneOf" in kept:
            context: Json = {key: kept[key] for key in ("type", "required") if key in kept}
            extra.append({"anyOf": self._exclusive(kept.pop("oneOf"), context)})
        needs = [(key, {"required": keys}) for key, keys in kept.pop("dependentRequired", {}).items()]
        for key, need in [*needs, *kept.pop("dependentSchemas", {}).items()]:
            present = {"type": ["object"], "required": [key]}
            extra.append({"anyOf": [{"properties": {key: False}}, all_of([present, need])]})
        if "propertyNames" in kept and (limit := _limit_on_names(kept["propertyNames"])):
            del kept["propertyNames"]
            extra.append(limit)
        for keyword in _EVALUATORS:
            if keyword in kept:
                extra.append(self._unevaluated(schema, keyword, kept.pop(keyword)))
        if refused := [keyword for keyword in _REFUSED if keyword in kept]:
            raise Unenforceable(f"{refused[0]} cannot be enforced")
        return kept | {"allOf": [*kept.get("allOf", ()), *extra]} if extra else kept

    def _exclusive(self, options: list[Schema], context: Json) -> list[Schema]:
        """Each option, less the others that it may overlap."""
        conditions = [[option] for option in options]
        for one, other in combinations(range(len(options)), 2):
            if not self._impossible({"allOf": [context, options[one], options[other]]}):
                conditions[one].append(self._negated(options[other], "oneOf"))
                conditions[other].append(self._negated(options[one], "oneOf"))
        return [all_of(condition) for condition in conditions]

    def _impossible(self, schema: Schema, depth: int = 2) -> bool:
        """Whether types, listed values or a required property prove that nothing fits."""
        for branch in branches(schema, self._bundle):
            lists = branch.given("enum")
            self._bundle.spend(len(lists[0]) * sum(map(len, lists[1:])) // 64 if lists else 0)
            if lists and not any(all(value in values for values in lists[1:]) for value in lists[0]):
                continue
            required = branch.required if depth and branch.types == {"object"} else []
            if not any(self._impossible(branch.schema_of(key), depth - 1) for key in required):
                return False
        return True

    def _negated(self, schema: Schema, purpose: str) -> Schema:
        """What fits wherever `schema` does not. `purpose` is the keyword to blame."""
        if isinstance(schema, bool):
            return not schema
        ways = [way for key, value in self._lowered(schema).items() for way in self._breaches(key, value, purpose)]
        ways = [way for way in ways if way is not False]
        return {"anyOf": ways} if ways else False

    def _breaches(self, keyword: str, value: Any, purpose: str) -> list[Schema]:
        """The ways to break one keyword."""
        if keyword == "$ref":
            return [self._negated(self._bundle.target(value), purpose)]
        if keyword == "allOf":
            return [self._negated(part, purpose) for part in value]
        if keyword == "anyOf":
            return [all_of([self._negated(option, purpose) for option in value])]
        if keyword == "required":
            return [{"type": ["object"], "properties": {key: False}} for key in value]
        if keyword == "properties":
            broken = {key: self._negated(inner, purpose) for key, inner in value.items()}
            return [
                {"type": ["object"], "required": [key], "properties": {key: inner}}
                for key, inner in broken.items()
                if inner is not False
            ]
        if keyword in _OPPOSITE_BOUNDS:
            return [{"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}]
        if counted := _COUNTED_TYPES.get(keyword[3:]):
            if keyword.startswith("max"):
                return [{"type": [counted], f"min{keyword[3:]}": value + 1}]
            return [{"type": [counted], f"max{keyword[3:]}": value - 1}] if value else []
        if keyword == "type":
            others = TYPES - named_types({"type": value})
            if "integer" in others or "number" not in others:  # No schema means "a number, but no integer".
                return [{"type": sorted(others)}] if others else []
        if keyword == "enum" and not any(isinstance(one, str | list | dict) for one in value):
            return _other_values(value)
        raise Unenforceable(f"{purpose} cannot be enforced, since it must exclude a schema with {keyword}")

    def _unevaluated(self, schema: Json, keyword: str, rest: Schema) -> Schema:
        """`rest` applied to the items or properties that `schema` does not otherwise describe."""
        evaluators = self._evaluators({key: value for key, value in schema.items() if key != keyword}, keyword)
        if any(part.keys() & {"items", "additionalProperties", keyword} for part in evaluators):
            return True
        if any("contains" in part for part in evaluators):
            raise Unenforceable(f"{keyword} cannot be enforced beside contains")
        if keyword == "unevaluatedItems":
            described = max((len(part["prefixItems"]) for part in evaluators), default=0)
            return {"prefixItems": [True] * described, "items": rest}
        closed: Json = {"additionalProperties": rest}
        for part in evaluators:
            for key, names in part.items():
                closed.setdefault(key, {}).update(dict.fromkeys(names, True))
        return closed

    def _evaluators(self, schema: Schema, keyword: str) -> list[Json]:
        """The keywords that `keyword` looks past, from each schema that applies to the same value."""
        self._bundle.spend()
        if isinstance(schema, bool):
            return []
        conditional = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("dependentSchemas", {}).values()]
        conditional += [schema[key] for key in ("if", "then", "else") if key in schema]
        if any(self._evaluators(part, keyword) for part in conditional):
            raise Unenforceable(f"{keyword} cannot be enforced beside alternatives")
        certain = [*schema.get("allOf", ()), *([self._bundle.target(schema["$ref"])] if "$ref" in schema else [])]
        own = {key: schema[key] for key in (*_EVALUATORS[keyword], keyword) if key in schema}
        return ([own] if own else []) + [found for part in certain for found in self._evaluators(part, keyword)]


def _without_idle_keywords(schema: Json) -> Json:
    """Less those that allow every value."""
    idle = {key for key in _EVALUATORS if schema.get(key) in (True, {})}
    if schema.get("propertyNames") in (True, {}, {"type": ["string"]}):
        idle.add("propertyNames")
    if not schema.get("uniqueItems"):
        idle.add("uniqueItems")
    if "if" not in schema or not schema.keys() & {"then", "else"}:
        idle |= {"if", "then", "else"}
    if "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema):
        idle |= {"contains", "minContains", "maxContains"}
    return {key: value for key, value in schema.items() if key not in idle}


def _limit_on_names(names: Schema) -> Json | None:
    """`propertyNames` in other keywords, where it is a list or a pattern."""
    if isinstance(names, bool):
        return {"additionalProperties": names}
    keywords = {key for key in names if key != "type" or "string" not in names["type"]}
    if keywords == {"pattern"}:
        return {"patternProperties": {names["pattern"]: True}, "additionalProperties": False}
    if keywords == {"enum"}:
        listed = [name for name in names["enum"] if isinstance(name, str)]
        return {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
    return None


def _other_values(values: list[Any]) -> list[Schema]:
    """All values but these, which are numbers, booleans or null."""
    ways: list[Schema] = [{"type": ["string", "array", "object"]}]
    ways += [{"enum": [word]} for word in (None, False, True) if not any(value is word for value in values)]
    numbers = sorted({value for value in values if type(value) in (int, float)})
    for low, high in pairwise([None, *numbers, None]):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        ways.append({"type": ["number"]} | {key: bound for key, bound in bounds.items() if bound is not None})
    return ways
