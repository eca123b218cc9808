"""A request's bytes as JSON, and JSON as typed values."""

import re
from typing import Any, TypeVar

import msgspec

from braid.api import limits
from braid.api.dialects.schema import Json
from braid.api.errors import ApiError

T = TypeVar("T")
_SURROGATES = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")


def parse(body: bytes) -> Json:
    """A request's JSON object, without its nulls, which mean "unset"."""
    try:
        try:
            value = msgspec.json.decode(body)
        except msgspec.DecodeError:
            value = msgspec.json.decode(mended(body))
    except ValueError as error:
        reason = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise ApiError(f"The body is not valid JSON: {reason}") from None
    except RecursionError:
        raise ApiError(f"The body nests deeper than {limits.JSON_DEPTH} levels") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object")
    flat = "prompt" in value and body.count(b"[") + body.count(b"{") <= limits.JSON_DEPTH  # Spares long lists of ids.
    if not flat and too_deep(value):
        raise ApiError(f"The body nests deeper than {limits.JSON_DEPTH} levels")
    return {key: item for key, item in value.items() if item is not None}


def mended(text: bytes) -> bytes:
    """JSON with U+FFFD for each lone surrogate. JavaScript clients write one when they cut a string inside an emoji."""
    return _SURROGATES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def convert(value: Any, kind: type[T], path: str = "") -> T:
    """`value` as a `kind`, or a 400 that names the field. `path` is where it sits in the body."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, at, place = str(error).rpartition(" - at `$")
        problem, place = (problem, place.rstrip("`")) if at else (place, "")
        param = (path + place).lstrip(".") or None
        problem = re.sub(r"^(Invalid (?:enum )?value) .*", r"\1", problem, flags=re.S)  # It may be any text.
        raise ApiError(f"{param}: {problem}" if param else problem, param) from None
