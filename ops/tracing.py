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
    chosen = {name: getattr(ops, name) for name in ops.names()}

    def hooked(name: str, /, *args: Any, **options: Any) -> Any:
        return hook(name, args, partial(chosen[name], *args, **options))

    ops.fill({name: partial(hooked, name) for name in chosen})
    try:
        yield
    finally:
        ops.fill(chosen)
