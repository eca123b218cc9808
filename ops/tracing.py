"""Watching the ops that a model calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from braid.ops.table import Ops

Hook = Callable[[str, tuple[Any, ...], Callable[[], Any]], Any]
"""Takes an op's name, its positional arguments and the call itself, which it must make. Returns the call's result."""


@contextmanager
def traced(ops: Ops, hook: Hook) -> Iterator[None]:
    """In the body, every call of one of `ops` goes through `hook`."""
    chosen = {name: getattr(ops, name) for name, member in vars(Ops).items() if isinstance(member, staticmethod)}

    def hooked(name: str, /, *args: Any, **options: Any) -> Any:
        return hook(name, args, partial(chosen[name], *args, **options))

    for name in chosen:
        setattr(ops, name, partial(hooked, name))
    try:
        yield
    finally:
        for name, op in chosen.items():
            setattr(ops, name, op)
