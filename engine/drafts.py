"""How many drafts a decode step takes: for each batch size, the count that has been giving most tokens a second."""

from collections import Counter, defaultdict, deque
from itertools import accumulate
from operator import mul
from statistics import median

PROBE_STEPS = 3  # A batch size tries each count for this many steps,
PERIOD = 512  # at first and then once in this many, since contexts and texts change.
MEMORY = 0.998  # Acceptance fades by this factor with each verification.


class DraftTuner:
    def __init__(self, counts: tuple[int, ...]) -> None:
        self._counts = counts
        self._steps = Counter[int]()
        self._seconds = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=PROBE_STEPS))
        self._reached = [0.0] * max(counts)  # By a draft's position.
        self._accepted = [0.0] * max(counts)
        self._made = 0  # By the last step. A slot's further drafts are stale: harmless, but no evidence.

    def choose(self, requests: int) -> int:
        probe = self._steps[requests] % PERIOD // PROBE_STEPS
        self._steps[requests] += 1
        if probe < len(self._counts):
            return self._counts[probe]
        return min(self._counts, key=lambda count: median(self._seconds[requests, count] or [0]) / self._tokens(count))

    def observe(self, drafts: int, gained: list[int], seconds: float | None) -> None:
        """A step verified `drafts` for each request, and each gained so many tokens. A mixed step has no `seconds`."""
        if seconds is not None:
            self._seconds[len(gained), drafts].append(seconds)
        for position in range(min(drafts, self._made)):
            reached = sum(count > position for count in gained)
            fade = MEMORY**reached
            self._reached[position] = self._reached[position] * fade + reached
            self._accepted[position] = self._accepted[position] * fade + sum(count > position + 1 for count in gained)
        self._made = drafts

    def _tokens(self, drafts: int) -> float:
        """Expected for one request. Where a position has little evidence, it leans on the one before."""
        rates = [0.5]
        for accepted, reached in zip(self._accepted[:drafts], self._reached, strict=False):
            rates.append((accepted + 4 * rates[-1]) / (reached + 4))
        return 1 + sum(accumulate(rates[1:], mul))
