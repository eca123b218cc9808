"""Real agents' sessions without their text, and the figures of a fleet that replays them.

A file has a session on each line: a JSON list of turns, each `[parent, shared, prompt, output, pause]`.
`docs/benchmarking.md` has the rules of a replay. A live server and `benchmarks/traffic.py` both follow them.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from braid.cli.agents.workload import Turn
from braid.cli.measuring import read_input
from braid.config import ConfigError
from braid.files import read_saved_text

SECONDS = 1500.0
WARM_UP_S = 300.0  # Turns that end sooner are not counted.
RAMP_S = 120.0  # The agents start evenly over this time, or over the warm-up if that is shorter.
MAX_PAUSE_S = 10.0
MAX_CONTEXT = 262_144
SHORT_TOKENS = 4096  # A short turn has at most this many new tokens,
LONG_TOKENS = 16384  # and a long one more than this.
PACED_TOKENS = 30  # Only an answer with more tokens than this has a speed.

FIGURES = {
    "turns_per_min": "Turns a minute",
    "short_ttft_p50_s": "A short turn's first token, median, s",
    "short_ttft_p95_s": "A short turn's first token, p95, s",
    "long_ttft_p50_s": "A long turn's first token, median, s",
    "long_ttft_p95_s": "A long turn's first token, p95, s",
    "user_tok_s_p50": "A user's tokens/s, median",
    "user_tok_s_p10": "A user's tokens/s, p10",
    "output_tok_s": "Output, tokens/s",
    "cache_hit_percent": "Cache hit rate, %",
}

Session = list[Turn]  # A turn's `parent` is an index in its session, and its `delay_s` follows the turn before it.
Count = Annotated[int, msgspec.Meta(ge=0)]


class _SavedTurn(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    parent: Count | None
    shared: Count
    prompt: Annotated[int, msgspec.Meta(ge=1)]
    output: Count
    pause: Annotated[float, msgspec.Meta(ge=0)]


class Reply(NamedTuple):
    """One answer as its client saw it. Times are in seconds."""

    sent: float
    first: float
    last: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


def holds_sessions(path: Path) -> bool:
    """A recording's lines are objects, and these are lists."""
    try:
        return read_saved_text(path, maybe_cut=True).lstrip("\ufeff \t\n").startswith("[")
    except OSError:  # Reading it as a recording will say what is wrong.
        return False


def read_sessions(path: Path, max_context: int = MAX_CONTEXT) -> list[Session]:
    """Each ends before its first turn that would pass `max_context`."""
    sessions = []
    for number, line in enumerate(read_input(path).split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():
            turns = _parse(line, f"{path}, line {number}")
            sessions.append(
                list(itertools.takewhile(lambda x: x.prompt_tokens + x.output_tokens <= max_context, turns))
            )
    if not any(sessions):
        raise ConfigError(f"{path} has no session whose first turn fits in {max_context:,} tokens")
    return [session for session in sessions if session]


def in_turn(sessions: list[Session], skip: int) -> Iterator[Session]:
    """The sessions that agents take as they become free. After the last comes the first again."""
    return itertools.islice(itertools.cycle(sessions), skip % len(sessions), None)


def start_times(agents: int, warm_up_s: float) -> list[float]:
    return [min(RAMP_S, warm_up_s) * agent / agents for agent in range(agents)]


def still_needed(session: Session, index: int) -> set[int | None]:
    """The turns whose prompts those after this one begin with. A replay can forget the others."""
    return {turn.parent for turn in session[index + 1 :]}


def fleet_report(served: list[tuple[Turn, Reply]], warm_up_s: float, seconds: float) -> dict[str, float | None]:
    """Of the turns that ended after the warm-up. Times count from the start, and an unknown figure is None."""
    import numpy as np

    def percentile(values: list[float], rank: int) -> float | None:
        return float(np.percentile(values, rank)) if values else None

    counted = [(turn, reply) for turn, reply in served if warm_up_s < reply.last <= seconds]
    replies = [reply for _, reply in counted]
    short = [reply.first - reply.sent for turn, reply in counted if turn.new_tokens <= SHORT_TOKENS]
    long = [reply.first - reply.sent for turn, reply in counted if turn.new_tokens > LONG_TOKENS]
    paced = [reply for reply in replies if reply.output_tokens > PACED_TOKENS and reply.last > reply.first]
    speeds = [reply.output_tokens / (reply.last - reply.first) for reply in paced]
    hit_percent = None
    if any(reply.cached_tokens is not None for reply in replies):
        hits = sum(reply.cached_tokens or 0 for reply in replies)
        hit_percent = 100 * hits / sum(reply.prompt_tokens for reply in replies)
    return {
        "turns": len(replies),
        "short_turns": len(short),
        "long_turns": len(long),
        "turns_per_min": 60 * len(replies) / (seconds - warm_up_s),
        "short_ttft_p50_s": percentile(short, 50),
        "short_ttft_p95_s": percentile(short, 95),
        "long_ttft_p50_s": percentile(long, 50),
        "long_ttft_p95_s": percentile(long, 95),
        "user_tok_s_p50": percentile(speeds, 50),
        "user_tok_s_p10": percentile(speeds, 10),
        "output_tok_s": sum(reply.output_tokens for reply in replies) / (seconds - warm_up_s),
        "cache_hit_percent": hit_percent,
    }


def _parse(line: str, where: str) -> Session:
    try:
        saved = msgspec.json.decode(line, type=list[_SavedTurn], strict=False)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{where}: not a list of [parent, shared, prompt, output, pause]: {error}") from None
    session = []
    for index, turn in enumerate(saved):
        if turn.parent is not None and turn.parent >= index:
            raise ConfigError(f"{where}: the parent of turn {index} is not an earlier turn")
        if turn.shared > (0 if turn.parent is None else min(turn.prompt, saved[turn.parent].prompt)):
            raise ConfigError(f"{where}: turn {index} shares more tokens than its prompt or its parent's has")
        pause_s = min(turn.pause, MAX_PAUSE_S) if index else 0.0
        session.append(Turn(turn.prompt, max(turn.output, 1), turn.parent, turn.shared, pause_s))
    return session
