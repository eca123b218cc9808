"""JSON whose numbers keep their digits, so that a replayed `1.10` has the tokens that the model generated."""

import json
import re
from typing import Any

_MARK = "\ud801"  # No request can hold a lone surrogate.
_MARKED = re.compile(f'"{_MARK}([^"]*)"')


class WrittenNumber:
    """One that Python would spell otherwise."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def loads(text: str) -> Any:
    return json.loads(text, parse_float=lambda one: float(one) if repr(float(one)) == one else WrittenNumber(one))


def dumps(value: Any, **options: Any) -> str:
    """Takes the options of `json.dumps`, and leaves text that is not ASCII as it is."""
    encoder = json.JSONEncoder(ensure_ascii=False, default=_marked, **options) if options else _ENCODER
    text = encoder.encode(value)
    return _MARKED.sub(r"\1", text) if _MARK in text else text


def _marked(value: object) -> str:
    if not isinstance(value, WrittenNumber):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return _MARK + value.text


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_marked)
