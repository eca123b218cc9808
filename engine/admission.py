"""The waiting requests, and which of them may start.

Three rules keep a fleet of agents moving. Short turns pass whatever does not fit yet. Long prompts leave room for the
agents that are between turns. And whatever is passed over starts in the end: it first reserves the blocks that come
free, which leaves the others only a little room to backfill, and once it counts as starved it goes before them all.
"""

from dataclasses import dataclass
from operator import attrgetter

from braid.engine.blocks import Reuse
from braid.engine.kv_cache import Allocation, KVCacheManager, Match
from braid.engine.policy import Policy
from braid.engine.sequence import Sequence

REMATCH_S = 1.0  # A waiting request is matched against the cache again after this long,
REMATCHES_A_STEP = 4  # but only a few in one step.


@dataclass
class _Round:
    """What one step's admissions know of each other."""

    now: float
    owed_blocks: int  # The running requests' headroom.
    backfilled_blocks: int  # Held by running requests that started ahead of a reservation.
    agents_priority: int | None  # The most urgent among the conversations that are running.
    reserved_for: Sequence | None = None  # The most urgent request that reserves the blocks that come free.
    short_only: bool = False


class WaitingQueue:
    def __init__(self, cache: KVCacheManager, policy: Policy, lookahead: int) -> None:
        self.sequences: list[Sequence] = []  # In the order of arrival.
        self._cache, self._policy, self._lookahead = cache, policy, lookahead
        self._oldest: Sequence | None = None
        self._oldest_since = 0.0
        self._round = _Round(now=0.0, owed_blocks=0, backfilled_blocks=0, agents_priority=None)

    @property
    def crowded(self) -> bool:
        """Whether the agents that are between turns have little room left to come back to."""
        return self._cache.free_blocks < self._policy.crowded * self._cache.total_blocks

    @property
    def starved(self) -> list[Sequence]:
        """The requests that go before all others. The one that has been the oldest leads, so it always starts."""
        starved = [sequence for sequence in self.sequences if sequence.starved]
        return sorted(starved, key=lambda sequence: sequence is not self._oldest)

    def add(self, sequence: Sequence, now: float, delay_s: float = 0.0) -> None:
        """It takes its place in the order as if it came `delay_s` from now."""
        sequence.queued_at = now + delay_s
        self._match(sequence, now)
        self.sequences.append(sequence)
        self.sequences.sort(key=attrgetter("arrival_order"))

    def remove(self, request_id: str) -> None:
        self.sequences = [sequence for sequence in self.sequences if sequence.request.id != request_id]

    def begin_round(self, now: float) -> None:
        """Call once a step, before any `admit`."""
        stale = [sequence for sequence in self.sequences if now - sequence.matched_at >= REMATCH_S]
        for sequence in sorted(stale, key=attrgetter("matched_at"))[:REMATCHES_A_STEP]:
            self._cache.retain(sequence, self._match(sequence, now))

        if self._oldest not in self.sequences:  # An older one that is preempted meanwhile does not take its place.
            self._oldest = next(iter(self.sequences), None)
            self._oldest_since = now
        elif self._oldest and now - self._oldest_since >= self._policy.starved_s:
            self._oldest.starved = True
        for sequence in self.sequences:
            if sequence.answering and now - sequence.queued_at >= self._policy.starved_s:
                sequence.starved = True

        running = self._cache.allocations
        agents = [each.sequence.request.priority for each in running if each.reuse == Reuse.CONVERSATION]
        self._round = _Round(
            now,
            owed_blocks=sum(self._headroom(each) for each in running),
            backfilled_blocks=sum(len(each.blocks) for each in running if each.sequence.backfilled),
            agents_priority=min(agents, default=None),
        )

    def admit(self, sequence: Sequence) -> Allocation | None:
        """Give it a place if it may start now. Call in the order of urgency."""
        this_round = self._round
        if not self._cache.free_slots or (sequence.long and this_round.short_only):
            return None
        # The last match spares a new one for most of the requests that do not fit.
        match = self._match(sequence, this_round.now) if self._fits(sequence) else None
        if match and match.pending:  # It waits, so that their common prefix is computed once.
            return None
        sequence.blocked = not (match and self._fits(sequence))
        waited_s = this_round.now - sequence.queued_at
        sequence.reserving = sequence.blocked and (sequence.starved or waited_s >= self._policy.reserve_s)
        if match is None or sequence.blocked:
            this_round.short_only = True
            if sequence.reserving:
                this_round.reserved_for = this_round.reserved_for or sequence
            return None

        self.sequences.remove(sequence)
        allocation = self._cache.allocate(sequence, match, len(sequence.tokens) + self._lookahead)
        this_round.owed_blocks += self._headroom(allocation)
        sequence.backfilled = this_round.reserved_for is not None
        if sequence.backfilled:
            this_round.backfilled_blocks += len(allocation.blocks)
        return allocation

    def first_without_room(self, now: float) -> Sequence | None:
        """Of the agents that have come back for a short turn, the most urgent that the pool cannot take."""
        returning = [each for each in self.sequences if each.returning and not each.long and each.queued_at <= now]
        if not returning or not self._cache.free_slots:
            return None
        room = self._cache.free_blocks - sum(map(self._headroom, self._cache.allocations))
        for sequence in sorted(returning, key=attrgetter("request.priority")):
            room -= sequence.needed_blocks
            if room < 0:
                return sequence
        return None

    def hold_long_prompts(self) -> None:
        """For the rest of this round."""
        self._round.short_only = True

    def yields_to_agents(self, sequence: Sequence) -> bool:
        """While no conversation runs, keeping room for one would only leave the device idle."""
        agents_priority = self._round.agents_priority
        if agents_priority is None or not sequence.long:
            return False
        return sequence.request.priority >= agents_priority

    def _match(self, sequence: Sequence, now: float) -> Match:
        match = self._cache.match(sequence)
        sequence.matched_at = now
        sequence.uncomputed = len(sequence.tokens) - match.tokens
        sequence.long = sequence.uncomputed > self._policy.long_tokens
        sequence.needed_blocks = self._blocks_with_headroom(sequence) - match.shared_blocks
        own_cached_blocks = len(match.blocks) - match.shared_blocks
        sequence.returning = 2 * own_cached_blocks >= sequence.needed_blocks
        return match

    def _fits(self, sequence: Sequence) -> bool:
        """Whether all of its prompt fits, and nobody is likely to be preempted, evicted or starved for it."""
        cache, policy, this_round = self._cache, self._policy, self._round
        room = cache.free_blocks - this_round.owed_blocks
        if this_round.reserved_for:
            unreserved = cache.total_blocks - self._blocks_with_headroom(this_round.reserved_for)
            allowed = min(policy.backfill_share * cache.total_blocks, unreserved) - this_round.backfilled_blocks
            if self._blocks_with_headroom(sequence) > allowed:
                return False
        if self.yields_to_agents(sequence) and not sequence.starved:
            room -= min(cache.awaited_blocks, int(policy.agents_share * cache.total_blocks))
            if cache.blocks_for(sequence.uncomputed) > cache.spare_blocks:
                return False
        return sequence.needed_blocks <= room

    def _headroom(self, allocation: Allocation) -> int:
        return self._blocks_with_headroom(allocation.sequence) - len(allocation.blocks)

    def _blocks_with_headroom(self, sequence: Sequence) -> int:
        tokens = min(len(sequence.tokens) + self._policy.headroom, sequence.max_len)
        return self._cache.blocks_for(tokens + self._lookahead)
