"""Decides from heartbeats whether a replica is stuck, and which rank is at fault. No sockets and no clock."""

from dataclasses import dataclass

from braid.config import Config
from braid.workers.nvml import Reading
from braid.workers.transport import Heartbeat

BEAT_S = 0.25
MISSED_BEATS = 4  # A rank that has missed this many is the suspect when the replica stalls.


@dataclass
class _Rank:
    beat: Heartbeat | None = None
    silent_s: float = 0.0


class Watchdog:
    def __init__(self, config: Config) -> None:
        self._config, self._serving = config, False
        self._ranks = [_Rank() for _ in range(config.rank_processes)]
        self._position: object = None
        self._stalled_s = 0.0

    @property
    def pids(self) -> list[int | None]:
        return [rank.beat.pid if rank.beat else None for rank in self._ranks]

    @property
    def gpus(self) -> dict[int, Reading]:
        return {rank.beat.rank: rank.beat.gpu for rank in self._ranks if rank.beat and rank.beat.gpu}

    def hear(self, beat: Heartbeat) -> None:
        self._ranks[beat.rank] = _Rank(beat)

    def start_serving(self) -> None:
        self._serving, self._stalled_s = True, 0.0
        for rank in self._ranks:
            rank.silent_s = 0.0

    def tick(self) -> str | None:
        """Call every BEAT_S. Counting calls, not seconds, means that a pause of the caller blames no rank."""
        position = self._current_position()
        self._stalled_s = self._stalled_s + BEAT_S if position == self._position else 0.0
        self._position = position
        for rank in self._ranks:
            rank.silent_s += BEAT_S
        setting = "step_timeout_s" if self._serving else "startup_timeout_s"
        limit = getattr(self._config, setting)
        if max(self._stalled_s, *(rank.silent_s - BEAT_S for rank in self._ranks)) <= limit:
            return None
        return f"no progress for {limit:g} s ({setting}): {self._suspect()}"

    def _current_position(self) -> object:
        """A value that changes as long as the replica advances."""
        if not self._serving:  # Ranks wait for each other, so the progress of any counts.
            return [rank.beat and rank.beat.progress for rank in self._ranks]
        leader = self._ranks[0].beat
        if leader is None:
            return None
        idle = leader.launched <= leader.collected  # Only then is looking for commands a sign of health.
        return leader.collected, leader.polls if idle else None

    def _suspect(self) -> str:
        number, quietest = max(enumerate(self._ranks), key=lambda pair: pair[1].silent_s)
        beats = [rank.beat for rank in self._ranks if rank.beat]
        if quietest.silent_s > MISSED_BEATS * BEAT_S or len(beats) < len(self._ranks):
            return f"rank {number} sends no heartbeat"
        if not self._serving:
            return ", ".join(f"rank {beat.rank} is at '{beat.stage}'" for beat in beats)
        last = min(beats, key=lambda beat: beat.launched)  # The others wait for it in a collective.
        if last.launched < max(beat.launched for beat in beats):
            return f"rank {last.rank} has not launched step {last.launched + 1}"
        if beats[0].collected < beats[0].launched:
            return f"every rank launched step {beats[0].collected + 1}, and it has not finished on rank 0"
        return "rank 0 is stuck between steps"
