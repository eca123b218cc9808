"""A request's bytes as JSON, and JSON as typed values."""

import re
from functools import cache
from typing import Any, TypedDict, TypeVar

import msgspec
from msgspec import Raw, Struct

from braid.api import limits
from braid.api.dialects.schema import Json
from braid.api.errors import ApiError

T = TypeVar("T")
_SURROGATES = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")


def parse(body: bytes, *kinds: type[Struct]) -> Json:
    """The fields of a request's JSON object that any of `kinds` has, without nulls, which mean "unset".

    The others are skipped, never built: as objects, a body's values can take thirty times its size.
    """
    try:
        try:
            fields = _known_fields(body, kinds)
        except msgspec.DecodeError:
            fields = _known_fields(mended(body), kinds)
    except msgspec.ValidationError as error:
        is_object = body.lstrip().startswith(b"{")
        raise ApiError(
            f"The body is not valid JSON: {error}" if is_object else "The body must be a JSON object"
        ) from None
    except ValueError as error:
        reason = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise ApiError(f"The body is not valid JSON: {reason}") from None
    except RecursionError:
        raise ApiError(f"The body nests deeper than {limits.JSON_DEPTH} levels") from None
    flat = "prompt" in fields and body.count(b"[") + body.count(b"{") <= limits.JSON_DEPTH  # Spares long lists of ids.
    if not flat and too_deep(fields):
        raise ApiError(f"The body nests deeper than {limits.JSON_DEPTH} levels")
    return {key: _whole(item) for key, item in fields.items() if item is not None}


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so a client may write a count as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _known_fields(body: bytes, kinds: tuple[type[Struct], ...]) -> Json:
    texts = _splitter(kinds).decode(body)
    if sum(map(len, texts.values())) > 2 * limits.JSON_OBJECTS:  # No value is shorter than two bytes.
        _check_counts(b",".join(texts.values()))
    return {name: msgspec.json.decode(text) for name, text in texts.items()}


@cache
def _splitter(kinds: tuple[type[Struct], ...]) -> msgspec.json.Decoder[dict[str, Raw]]:
    """It gives the text of each known field."""
    fields = {name: Raw for kind in kinds for name in kind.__struct_encode_fields__}
    return msgspec.json.Decoder(TypedDict("Known", fields, total=False))  # type: ignore[operator]


def _check_counts(text: bytes) -> None:
    """Refuses JSON that would be built of too many values."""

    def fits(structure: bytes, strings: int) -> bool:
        objects = strings + structure.count(b"[") + structure.count(b"{")
        return objects <= limits.JSON_OBJECTS and structure.count(b",") <= limits.JSON_VALUES

    if fits(text, text.count(b'"') // 2):  # Even counting the punctuation inside its strings.
        return
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = text.count(b'"') // 2
    if strings > limits.JSON_OBJECTS or not fits(b"".join(text.split(b'"')[::2]), strings):
        most = f"{limits.JSON_VALUES} values, of which {limits.JSON_OBJECTS} may be strings, lists or objects"
        raise ApiError(f"The body may hold at most {most}")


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
