"""Braid: an inference server for large sparse models, on Ray Serve.

`Engine` runs the same engine from Python, without Ray. Names load on first use, so importing `braid` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from braid.config import Config, ConfigError
    from braid.offline import Completion, Engine
    from braid.protocol import Logprob, Sampling
    from braid.workers.supervisor import EngineError

__all__ = ["Completion", "Config", "ConfigError", "Engine", "EngineError", "Logprob", "Sampling"]

_HOMES = {
    "Completion": "offline",
    "Config": "config",
    "ConfigError": "config",
    "Engine": "offline",
    "EngineError": "workers.supervisor",
    "Logprob": "protocol",
    "Sampling": "protocol",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'braid' has no attribute '{name}'")
    return getattr(import_module(f"braid.{_HOMES[name]}"), name)
