"""The replicas as one ingress sees them, and which of them should take a request. No Ray and no sockets."""

from dataclasses import dataclass

from braid.deployments.prefixes import PrefixIndex, prompt_hashes, session_hashes
from braid.deployments.wire import STATUS_S, Status
from braid.engine.policy import LONG_PROMPT_TOKENS
from braid.protocol import Request

STALE_S = 10.0  # A replica that is silent for this long gets no more requests.
POPULAR_FORKS = 3  # A prefix that more prompts than this have continued is worth a copy on every replica.
MAX_FORK_POINTS = 1 << 16


@dataclass
class ReplicaState:
    status: Status
    prefixes: PrefixIndex
    silent_s: float = 0.0
    sent: int = 0  # Requests sent from here since that status.

    @property
    def load(self) -> int:
        return self.status.stats.running + self.status.stats.waiting + self.sent

    def full(self, long: bool) -> bool:
        """An engine that holds long prompts back may still have room for short turns, and keeps it for them."""
        stats = self.status.stats
        blocked = stats.blocked if long else stats.blocked_short
        return self.load >= self.status.info.max_num_seqs or blocked > 0


@dataclass
class ForkPoint:
    """A block at which prompts have parted from what was cached."""

    longest_prompt: int
    forks: int = 0


class Fleet:
    def __init__(self) -> None:
        self.members: dict[str, ReplicaState] = {}
        self.idle_s = float("inf")  # Since a status last showed a new step.
        self._forks: dict[int, ForkPoint] = {}  # By prefix hash.

    @property
    def live(self) -> dict[str, ReplicaState]:
        return {name: member for name, member in self.members.items() if member.silent_s < STALE_S}

    def update(self, status: Status) -> None:
        known = self.members.get(status.replica)
        if known and status.stats.steps > known.status.stats.steps:
            self.idle_s = 0.0
        prefixes = known.prefixes if known else PrefixIndex(status.info)
        prefixes.add(status.prefix_hashes)
        self.members[status.replica] = ReplicaState(status, prefixes)

    def suspend(self, name: str) -> None:
        """Send it nothing until its next status. What it has cached is remembered, in case it lives after all."""
        if member := self.members.get(name):
            member.silent_s = max(member.silent_s, STALE_S)

    def tick(self, limit_s: float) -> list[str]:
        """Call every STATUS_S. Forgets the replicas that have been silent for too long, and returns their names."""
        self.idle_s += STATUS_S
        for member in self.members.values():
            member.silent_s += STATUS_S
        gone = [name for name, member in self.members.items() if member.silent_s > max(limit_s, STALE_S)]
        for name in gone:
            del self.members[name]
        return gone

    def overloaded(self, streams: int, max_queued: int) -> bool:
        """`streams` are this ingress's own, which bound a burst before any status can show it."""
        statuses = [member.status for member in self.live.values()]
        if streams >= max_queued + sum(status.info.max_num_seqs for status in statuses):
            return True
        return sum(status.stats.waiting for status in statuses) >= max_queued

    def preferred(self, request: Request) -> list[str]:
        """The live replicas, best first: not full, then by cached prefix, session and load.

        A conversation's match ends at a new place on every turn, whereas the matches of all newcomers end where the
        shared system prompt does. Such a prefix does not attract, or the first replica to hold it would get them all.
        """
        members = self.live
        if len(members) < 2:
            return list(members)
        # Replicas on different cards may have chosen different DCP sizes, and so have blocks of different sizes.
        block_tokens = {name: member.status.info.block_tokens for name, member in members.items()}
        hashes = {size: prompt_hashes(request, size) for size in set(block_tokens.values())}
        session = session_hashes(request)
        blocks = {name: member.prefixes.matched_blocks(hashes[block_tokens[name]]) for name, member in members.items()}
        depths = {name: blocks[name] * block_tokens[name] for name in members}
        deepest = max(depths, key=depths.__getitem__)
        matched = hashes[block_tokens[deepest]][: blocks[deepest]]
        popular = bool(matched) and self._count_forks(matched[-1], len(request.prompt)) > POPULAR_FORKS

        def cost(name: str) -> tuple[int, ...]:
            member = members[name]
            depth = depths[name]
            uncached = len(request.prompt) - depth
            if member.full(long=uncached > LONG_PROMPT_TOKENS):
                far_busier = member.load > 2 * min(each.load for each in members.values())
                return 1, far_busier, -depth, member.load
            attraction = 0 if popular else depth
            served_session = member.prefixes.matched_blocks(session)
            cached_blocks = len(member.prefixes.prefix_hashes)
            return 0, -attraction, -served_session, member.load, cached_blocks

        ranked = sorted(members, key=cost)
        members[ranked[0]].sent += 1
        members[ranked[0]].prefixes.add(reversed(session + hashes[block_tokens[ranked[0]]]))
        return ranked

    def _count_forks(self, prefix_hash: int, length: int) -> int:
        """Short turns of one conversation also end their matches at one block, but each is longer than the last."""
        if len(self._forks) > MAX_FORK_POINTS:
            self._forks.clear()
        point = self._forks.setdefault(prefix_hash, ForkPoint(longest_prompt=length))
        if length <= point.longest_prompt:
            point.forks += 1
        point.longest_prompt = max(point.longest_prompt, length)
        return point.forks
