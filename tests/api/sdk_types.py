"""Walks the request types of the `openai` and `anthropic` SDKs, and makes a sample of each member of a union."""

import itertools
import types
import typing
from collections.abc import Iterable, Sequence
from functools import cache
from typing import get_args, get_origin

import typing_extensions
from typing_extensions import is_typeddict

# The fields in which a sample carries text that the model must be shown.
TEXTS = {"text", "refusal", "stdout", "stderr", "output", "content", "logs", "code", "query", "title", "description"}
TEXTS |= {"diff", "path", "commands", "command", "snippet", "current_time", "error_message", "lines", "queries"}
_WRAPPERS = (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated)


@cache
def fields(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def options(hint):
    """The alternatives of a type, less None and the classes that the SDKs use for responses."""
    if get_origin(hint) in _WRAPPERS:
        return options(get_args(hint)[0])
    if get_origin(hint) in (typing.Union, types.UnionType):
        return [option for part in get_args(hint) for option in options(part)]
    return [] if hint is type(None) or hasattr(hint, "model_fields") else [hint]


def _item_type(hint):
    origin = get_origin(hint)
    is_list = origin in (list, Iterable, Sequence) or getattr(origin, "__name__", "") == "SequenceNotStr"
    return get_args(hint)[0] if is_list else None


def members(hint):
    """The objects that a field may hold, alone or in a list."""
    found = []
    for option in options(hint):
        found += [option] if is_typeddict(option) else members(item) if (item := _item_type(option)) else []
    return found


def type_names(kinds):
    return {name for kind in kinds if "type" in fields(kind) for name in get_args(options(fields(kind)["type"])[0])}


class Sampler:
    """`variant` picks among alternatives, so that successive samples of a type cover those of its fields."""

    def __init__(self, variant=0):
        self.texts = []
        self._variant = variant
        self._numbers = itertools.count()

    def sample(self, hint, key="", depth=0):
        choices = options(hint)
        hint = choices[self._variant % len(choices)]
        if is_typeddict(hint):
            wanted = {
                name: inner
                for name, inner in fields(hint).items()
                if get_origin(inner) is typing_extensions.Required or name == "type" or (name in TEXTS and depth < 4)
            }
            return {name: self.sample(inner, name, depth + 1) for name, inner in wanted.items()}
        if get_origin(hint) is typing.Literal:
            return get_args(hint)[self._variant % len(get_args(hint))]
        if (item := _item_type(hint)) is not None:
            return [] if key == "pending_safety_checks" else [self.sample(item, key, depth)]  # Those are for people.
        if hint in (int, float, bool):
            return hint(1)
        if hint is object or get_origin(hint) is dict:
            return {}
        text = f"word{next(self._numbers)}x"
        if key in TEXTS:
            self.texts.append(text)
        return text


def samples(kind, variants=6):
    """Distinct samples of a type, each with the texts in it."""
    found = []
    for variant in range(variants):
        sampler = Sampler(variant)
        if (pair := (sampler.sample(kind), sampler.texts)) not in found:
            found.append(pair)
    return found
