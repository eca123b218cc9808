"""What is noted about one HTTP request while it runs. None of it is the text of a prompt or an answer."""

import time
from dataclasses import dataclass, field

from braid.api.dialects.events import Usage
from braid.protocol import Output

HUNG_UP = 499  # The status that proxies log for a client that left before the headers were sent.
NAME_CHARS = 256  # Clients choose the path and the session, so both are cut to this length.


@dataclass(frozen=True)
class Resumption:
    """The pause between a lost replica's last output and the first from its successor."""

    lost_replica: str
    replica: str
    start: float
    end: float


@dataclass(slots=True)
class SequenceTimes:
    """One sequence, as the ingress saw it. Times are by the monotonic clock."""

    submitted: float = field(default_factory=time.monotonic)
    queued_s: float = 0.0
    first_output: float | None = None
    last_output: float = 0.0
    replica: str = ""
    resumptions: list[Resumption] = field(default_factory=list)
    finish: str = "abort"  # Until it ends in any other way.

    def note(self, output: Output) -> None:
        if not output.tokens:
            return
        now = time.monotonic()
        if self.first_output is None:
            self.first_output = now
            self.queued_s = output.queued_s
        elif output.replica != self.replica:
            self.resumptions.append(Resumption(self.replica, output.replica, self.last_output, now))
        self.replica = output.replica
        self.last_output = now


@dataclass(slots=True)
class LogEntry:
    id: str
    method: str
    path: str
    route: str = "other"  # Metrics count by this. Clients choose paths, and each would add a series.
    traceparent: str | None = None
    tracestate: str | None = None
    arrived: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    status: int = HUNG_UP
    key_name: str | None = None
    session: str | None = None
    usage: Usage | None = None
    sequences: list[SequenceTimes] = field(default_factory=list)

    @property
    def first_answered(self) -> SequenceTimes | None:
        answered = [sequence for sequence in self.sequences if sequence.first_output is not None]
        return min(answered, key=lambda sequence: sequence.first_output or 0.0, default=None)

    def fields(self) -> dict[str, str | int | float]:
        """Those that apply to this request. Where its sequences differ, their values are joined by commas."""
        found: dict[str, str | int | float | None] = {
            "request_id": self.id,
            "method": self.method,
            "path": self.path[:NAME_CHARS],
            "status": self.status,
            "key_name": self.key_name,
            "session": self.session and self.session[:NAME_CHARS],
            "replica": _distinct([sequence.replica for sequence in self.sequences]),
        }
        first = self.first_answered
        if first and first.first_output and self.usage:
            found["prompt_tokens"] = self.usage.prompt
            found["cached_tokens"] = self.usage.cached
            found["completion_tokens"] = self.usage.completion
            found["queue_ms"] = _milliseconds(first.queued_s)
            found["first_token_ms"] = _milliseconds(first.first_output - self.arrived)
        found["duration_ms"] = _milliseconds(self.ended - self.arrived)
        found["resumptions"] = sum(len(sequence.resumptions) for sequence in self.sequences) or None
        found["finish_reason"] = _distinct([sequence.finish for sequence in self.sequences])
        return {name: value for name, value in found.items() if value is not None}


def _distinct(names: list[str]) -> str | None:
    return ",".join(sorted(set(names) - {""})) or None


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
