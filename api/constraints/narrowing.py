"""Narrows a strict schema wherever llguidance would let an invalid value through."""

from typing import Any

from braid.api.constraints.strings import FORMATS
from braid.api.json_schema.bundle import Schema, Unenforceable, children, map_children

EXACT_INTEGERS = 2**53  # llguidance reads every number as a float.
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_CALENDAR = ("date", "time", "date-time")  # llguidance gives every year a leap day, and every minute a leap second.


def narrowed(schema: Schema) -> Schema:
    """`schema` has no negation left, so whatever narrows a part of it narrows the whole."""
    if isinstance(schema, bool):
        return schema
    schema = map_children(schema, narrowed)
    if _has_inexact_integer([schema.get("enum"), schema.get("multipleOf")]):
        raise Unenforceable("an integer beyond 2**53 can be only a bound")
    if schema.get("minProperties", 0) > len(set(schema.get("required", ()))) + 1:  # A repeated key would count twice.
        raise Unenforceable("minProperties cannot be enforced beyond one more than the required properties")
    for bound, direction in _INWARDS.items():
        if _has_inexact_integer(schema.get(bound)):
            schema[bound] += direction * (abs(schema[bound]) >> 48)  # More than a float's rounding can undo.
    if schema.get("format") in _CALENDAR:
        exact = {"pattern": f"^(?:{FORMATS[schema.pop('format')]})$"}
        schema["allOf"] = [*schema.get("allOf", ()), exact]
    return schema


def has_open_object(schema: Schema) -> bool:
    """Whether an object describes some keys and allows others. An escape could then pass one off as another."""
    if isinstance(schema, bool):
        return False
    describes = schema.get("properties") or schema.get("patternProperties")
    is_open = bool(describes) and schema.get("additionalProperties") is not False
    return is_open or any(map(has_open_object, children(schema)))


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT_INTEGERS
