"""Whether a replica is on its way, for requests that have none to run on. No Ray and no clock."""

MAX_FAILED_STARTS = 3


class Replacements:
    """A replica ends its own start-up once that stalls, so one whose ranks still exist is making progress."""

    def __init__(self) -> None:
        self._present: set[str] | None = None
        self._starting: set[str] = set()  # Those that appeared while no replica was ready.
        self._failed_starts = 0

    def observe(self, replicas: set[str]) -> bool:
        """Takes the names of the replicas that have ranks, none of them ready. Returns whether to keep waiting."""
        self._failed_starts += len(self._starting - replicas)
        self._starting &= replicas
        if self._present is not None:  # Those that are there at first may be the ones that were just lost.
            self._starting |= replicas - self._present
        self._present = replicas
        return bool(replicas) and self._failed_starts < MAX_FAILED_STARTS
