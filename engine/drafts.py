"""How many drafts a decode step takes: for each batch size, the count that has been giving most tokens a second."""

from collections import Counter, defaultdict, deque
from statistics import median

PROBE_STEPS = 3  # A batch size tries each count for this many steps,
PERIOD = 512  # at first and then once in this many, since contexts and texts change.
DECAY = 0.998  # The counts of acceptance fade by this factor with each verification.
FIRST_RATE = 0.5  # The prior for the first draft's acceptance. A later draft's is the rate of the one before.
PRIOR_WEIGHT = 4  # A prior counts as so many verifications.


class DraftTuner:
    def __init__(self, counts: tuple[int, ...]) -> None:
        self._counts = counts
        self._steps = Counter[int]()  # By batch size.
        # The latest steps' times, by batch size and count of drafts.
        self._seconds = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=PROBE_STEPS))
        self._reached = [0.0] * max(counts)  # By a draft's position.
        self._accepted = [0.0] * max(counts)
        self._made = 0  # By the last step. A slot's further drafts are stale: harmless, but no evidence.

    def choose(self, requests: int) -> int:
        probe = self._steps[requests] % PERIOD // PROBE_STEPS
        self._steps[requests] += 1
        if probe < len(self._counts):
            return self._counts[probe]

        def seconds_per_token(drafts: int) -> float:
            return median(self._seconds[requests, drafts] or [0]) / self._expected_tokens(drafts)

        return min(self._counts, key=seconds_per_token)

    def observe(self, drafts: int, gained: list[int], seconds: float | None) -> None:
        """A step verified `drafts` for each request, and each gained so many tokens. A mixed step has no `seconds`."""
        if seconds is not None:
            self._seconds[len(gained), drafts].append(seconds)
        for position in range(min(drafts, self._made)):
            reached = sum(count > position for count in gained)
            accepted = sum(count > position + 1 for count in gained)
            fade = DECAY**reached
            self._reached[position] = self._reached[position] * fade + reached
            self._accepted[position] = self._accepted[position] * fade + accepted
        self._made = drafts

    def _expected_tokens(self, drafts: int) -> float:
        """For one request in one step."""
        tokens = 1.0
        rate = FIRST_RATE
        all_accepted = 1.0  # The chance that every draft so far stands.
        for position in range(drafts):
            rate = (self._accepted[position] + PRIOR_WEIGHT * rate) / (self._reached[position] + PRIOR_WEIGHT)
            all_accepted *= rate
            tokens += all_accepted
        return tokens
