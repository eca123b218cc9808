"""A request's bytes as JSON, and JSON as typed values."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any, TypedDict, TypeVar

import msgspec
from msgspec import Raw, Struct

from braid.api import limits
from braid.api.dialects.schema import Json
from braid.api.errors import ApiError

T = TypeVar("T")
_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u[dD](?:%b(?!\\u[dD]%b)|(?<!\\u[dD]%b\\u[dD])%b)" % (_HIGH, _LOW, _HIGH, _LOW))


def parse(body: bytes, *kinds: type[Struct]) -> Json:
    """The fields of a request's JSON object that any of `kinds` has, without nulls, which mean "unset".

    The others are skipped, never built: as objects, a body's values can take thirty times its size.
    """
    try:
        try:
            fields = _known_fields(body, kinds)
        except msgspec.DecodeError:
            fields = _known_fields(replace_lone_surrogates(body), kinds)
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
    return {key: _as_int_if_whole(item) for key, item in fields.items() if item is not None}


def _as_int_if_whole(value: Any) -> Any:
    """JSON has one kind of number, so a client may write a count as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _known_fields(body: bytes, kinds: tuple[type[Struct], ...]) -> Json:
    texts = _splitter(kinds).decode(body)
    with_ids = "prompt" in texts or "tokens" in texts
    check_counts(texts.values(), "The body", limits.JSON_VALUES_WITH_IDS if with_ids else limits.JSON_VALUES)
    return {name: msgspec.json.decode(text) for name, text in texts.items()}


@cache
def _splitter(kinds: tuple[type[Struct], ...]) -> msgspec.json.Decoder[dict[str, Raw]]:
    """It gives the text of each known field."""
    fields = {name: Raw for kind in kinds for name in kind.__struct_encode_fields__}
    return msgspec.json.Decoder(TypedDict("Known", fields, total=False))  # type: ignore[operator]


def check_counts(texts: Collection[bytes | Raw], subject: str, most_values: int) -> None:
    """Refuses JSON texts that together would be built of too many values."""
    if sum(map(len, texts)) <= 2 * limits.JSON_OBJECTS:  # No value is shorter than two bytes.
        return
    for count in (_count_roughly, _count_exactly):
        objects, values = map(sum, zip(*(count(bytes(text)) for text in texts), strict=True))
        if objects <= limits.JSON_OBJECTS and values <= most_values:
            return
    most = f"{most_values} values, of which {limits.JSON_OBJECTS} may be strings, lists or objects"
    raise ApiError(f"{subject} may hold at most {most}")


def _count_roughly(text: bytes) -> tuple[int, int]:
    """Its strings, lists and objects, and all its values. Punctuation inside its strings makes both too high."""
    return text.count(b'"') // 2 + text.count(b"[") + text.count(b"{"), text.count(b",")


def _count_exactly(text: bytes) -> tuple[int, int]:
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = text.count(b'"') // 2
    if strings > limits.JSON_OBJECTS:
        return strings, 0
    containers, values = _count_roughly(b"".join(text.split(b'"')[::2]))
    return strings + containers, values


def replace_lone_surrogates(text: bytes) -> bytes:
    """JSON with U+FFFD for each lone surrogate. JavaScript clients write one when they cut a string inside an emoji."""
    if b"\0" in text or not (b"\\ud" in text or b"\\uD" in text):
        return text
    hidden = text.replace(b"\\\\", b"\0\0")  # Escaped backslashes, which start no escape.
    # Each match takes memory. A text with more than these stays invalid.
    return _LONE_SURROGATE.sub(rb"\\ufffd", hidden, count=limits.JSON_OBJECTS).replace(b"\0", b"\\")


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
        problem, place = str(error), ""
        if " - at `$" in problem:
            problem, _, place = problem.rstrip("`").rpartition(" - at `$")
        param = (path + place).lstrip(".") or None
        problem = re.sub(r"^(Invalid (?:enum )?value) .*", r"\1", problem, flags=re.S)  # It may be any text.
        raise ApiError(f"{param}: {problem}" if param else problem, param) from None
