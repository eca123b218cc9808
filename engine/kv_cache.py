"""The KV cache manager: slots, blocks, the prefix cache, saved states and the host tier, behind five verbs.

`match` finds what a sequence can reuse, `allocate` gives it a place, `commit` offers what it has computed to others,
`free` ends its use, and `reset` empties the prefix cache.

Layers store in two ways (`model/storage.py`). What is paged lives in blocks, each of which is one page on every rank
of a DCP group. What is kept for each slot, such as a recurrent state or a sliding window, is called its state here. A
model with state can resume only where a copy of it was saved.

The ranks run steps strictly in order, and two shortcuts follow from that: blocks and slots may be reused as soon
as they are freed, and a prompt's blocks may be shared as soon as their chunk is planned.
"""

from dataclasses import dataclass, field

from braid.engine.blocks import BlockPool, Reuse, SavedStates, extend_block_hashes
from braid.engine.host_cache import HostCache, KVTransfer
from braid.engine.plan import StateCopy
from braid.engine.sequence import Sequence
from braid.protocol import EngineInfo


@dataclass(frozen=True)
class Match:
    """What the cache has of a sequence. It holds until the cache next changes."""

    tokens: int = 0  # Where its prefill can start.
    blocks: list[int | None] = field(default_factory=list)  # Up to there. None is one that only the host has.
    shared_blocks: int = 0  # Those that others are using, which therefore take no more room.
    checkpoints: frozenset[int] = frozenset()  # Positions where its state is worth saving.
    pending: bool = False  # Another sequence is about to compute more of its prefix.


@dataclass(eq=False)
class Allocation:
    """One sequence's place on the device."""

    sequence: Sequence
    slot: int
    blocks: list[int]
    reuse: Reuse
    checkpoints: set[int]  # Those that are still ahead.
    published: int  # Blocks that the prefix cache has been offered,
    saved: int = 0  # and that the host has.
    cacheable: bool = True
    host_slots: list[int] = field(default_factory=list)
    loads: set[int] = field(default_factory=set)  # The transfers that it waits for.

    @property
    def ready(self) -> bool:
        """Whether steps may use it."""
        return not self.loads


class KVCacheManager:
    def __init__(self, info: EngineInfo, prefix_caching: bool = True) -> None:
        self.pool = BlockPool(info.blocks)
        self._block_tokens = info.block_tokens
        self._prefix_caching = prefix_caching
        self._slots = list(range(info.max_num_seqs, 0, -1))  # Slot 0 is padding.
        self._has_state = info.saved_states > 0
        first_spare_slot = info.max_num_seqs + 1
        self._states = SavedStates(range(first_spare_slot, first_spare_slot + info.saved_states))
        self._host = HostCache(info)
        # The host also has what the device has, so the larger tier decides how many contexts are kept.
        self._largest_tier = max(self.pool, self._host.blocks, key=lambda tier: tier.size)
        self.allocations: list[Allocation] = []
        self._abandoned: list[Allocation] = []  # Freed, but a load still writes to them.
        self._loading: dict[int, int] = {}  # For each block that is on its way, its transfer.
        self._unsaved: list[Allocation] = []
        self._unsaved_states: list[bytes] = []
        self._copies: list[StateCopy] = []

    @property
    def free_slots(self) -> int:
        return len(self._slots)

    @property
    def total_blocks(self) -> int:
        return self.pool.size

    @property
    def free_blocks(self) -> int:
        """Those that no sequence uses, cached or not."""
        return self.pool.free

    @property
    def usage(self) -> float:
        """The share of the device's blocks that sequences use."""
        return 1 - self.pool.free / self.pool.size

    @property
    def awaited_blocks(self) -> int:
        """The pool's free blocks that hold the contexts of agents between turns."""
        return self.pool.free - self.pool.unused(Reuse.IDLE)

    @property
    def spare_blocks(self) -> int:
        """How many new blocks the cache can take without losing an agent's context altogether."""
        return self._largest_tier.unused(Reuse.IDLE)

    @property
    def context_usage(self) -> float:
        """The share of the cache that running requests and conversations between turns take."""
        tier = self._largest_tier
        return 1 - (tier.free - tier.unused(Reuse.CONVERSATION)) / tier.size

    @property
    def offloaded_tokens(self) -> int:
        return self._host.blocks.saved * self._block_tokens

    @property
    def restored_tokens(self) -> int:
        return self._host.blocks.loaded * self._block_tokens

    @property
    def idle(self) -> bool:
        return not (self.allocations or self._abandoned)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)

    def can_swap_out(self, allocation: Allocation) -> bool:
        """Whether it could be freed and its blocks reused, and later resume at little cost."""
        keeps_it = allocation.cacheable and self._largest_tier is not self.pool
        return keeps_it and not self._has_state and self.spare_blocks >= len(allocation.blocks)

    def match(self, sequence: Sequence) -> Match:
        if not self._prefix_caching or sequence.prompt_logprobs is not None:
            return Match()
        block_hashes = self._block_hashes(sequence)
        blocks: list[int | None] = []
        for block_hash in block_hashes:
            block = self.pool.find(block_hash)
            if block is None and self._host.blocks.find(block_hash) is None:
                break
            blocks.append(block)

        checkpoints: frozenset[int] = frozenset()
        if self._has_state:
            # In blocks: the prompt's end, for the next turn, and where it parts from the cached text, as others may.
            worth_saving = len(block_hashes), len(blocks)
            while blocks and not self._knows_state(block_hashes[len(blocks) - 1]):
                blocks.pop()
            checkpoints = frozenset(count * self._block_tokens for count in worth_saving if count > len(blocks))
        return Match(
            tokens=len(blocks) * self._block_tokens,
            blocks=blocks,
            shared_blocks=self.pool.in_use(block for block in blocks if block is not None),
            checkpoints=checkpoints,
            pending=any(self._will_cache(other, block_hashes, len(blocks)) for other in self.allocations),
        )

    def retain(self, sequence: Sequence, match: Match) -> None:
        """Keep the prefix of a sequence that has to wait, as if its last turn had only just ended."""
        tier = self._largest_tier
        found = map(tier.find, sequence.block_hashes[: len(match.blocks)])
        blocks = [block for block in found if block is not None]
        tier.share(blocks)
        tier.release(blocks, Reuse.CONVERSATION)

    def allocate(self, sequence: Sequence, match: Match, tokens: int) -> Allocation:
        """A slot, and blocks for so many tokens. Whatever only the host has starts to load."""
        self.pool.share(block for block in match.blocks if block is not None)
        missing = [index for index, block in enumerate(match.blocks) if block is None]
        arriving = self.pool.take(len(missing))
        fill = iter(arriving)
        blocks = [next(fill) if block is None else block for block in match.blocks]
        # A prompt that only repeats an earlier one, as a retry does, continues nothing.
        continues = 2 * match.tokens >= len(sequence.tokens) and len(blocks) < len(sequence.block_hashes)
        allocation = Allocation(
            sequence,
            slot=self._slots.pop(),
            blocks=blocks,
            reuse=Reuse.CONVERSATION if continues else Reuse.FIRST_TURN,
            checkpoints=set(match.checkpoints),
            published=len(blocks),
            cacheable=self._prefix_caching,
        )
        if missing:
            self._load_blocks([sequence.block_hashes[index] for index in missing], arriving)
        if self._loading:
            allocation.loads = {self._loading[block] for block in blocks if block in self._loading}
        if blocks and self._has_state:
            self._restore_state(allocation, sequence.block_hashes[len(blocks) - 1])
        self.allocations.append(allocation)
        self.grow(allocation, tokens)
        return allocation

    def grow(self, allocation: Allocation, tokens: int) -> bool:
        """Give it blocks for so many tokens in all, unless the pool has too few."""
        needed = self.blocks_for(tokens) - len(allocation.blocks)
        if needed > 0:
            if needed > self.pool.free:
                return False
            allocation.blocks += self.pool.take(needed)
        return True

    def begin_chunk(self, allocation: Allocation, start: int, end: int) -> int:
        """Prepare for a chunk in the step that is being planned. Returns where it must end, which may be sooner."""
        if start in allocation.checkpoints:
            allocation.checkpoints.remove(start)
            block_hash = allocation.sequence.block_hashes[start // self._block_tokens - 1]
            self._copies.append(StateCopy(allocation.slot, self._states.slot(block_hash)))
            self._unsaved_states.append(block_hash)
        return min([end, *allocation.checkpoints])

    def commit(self, allocation: Allocation, computed: int) -> None:
        """Its first `computed` positions are final, or will be after the step that is being planned."""
        if not allocation.cacheable or computed // self._block_tokens <= allocation.saved:
            return
        block_hashes = self._block_hashes(allocation.sequence)
        whole = min(len(block_hashes), computed // self._block_tokens)
        for index in range(allocation.published, whole):
            self.pool.publish(allocation.blocks[index], block_hashes[index])
        allocation.published = whole
        if allocation not in self._unsaved:
            self._unsaved.append(allocation)

    def free(self, allocation: Allocation) -> None:
        """Not for one that has a chunk in the step that is being planned: its last blocks are saved at once."""
        self.allocations.remove(allocation)
        self._copies = [copy for copy in self._copies if copy.target != allocation.slot]
        if allocation in self._unsaved:
            self._unsaved.remove(allocation)
            self._save_blocks(allocation)
        if allocation.ready:
            self._release(allocation)
        else:
            self._abandoned.append(allocation)

    def reset(self) -> None:
        """Nothing that was computed so far will be matched again. Running sequences keep what they have."""
        self.pool.reset()
        self._states.reset()
        self._host.reset()
        self._unsaved.clear()
        self._unsaved_states.clear()
        for allocation in self.allocations:
            allocation.cacheable = False
            allocation.checkpoints.clear()

    def begin_step(self, now: float) -> None:
        """Call before planning a step, once the last one has been launched. The host saves what that one adds."""
        self.pool.advance(now)
        self._host.advance(now)
        for allocation in self._unsaved:
            self._save_blocks(allocation)
        self._unsaved.clear()
        for block_hash in self._unsaved_states:
            if (slot := self._states.find(block_hash)) is not None:
                host_slots = self._host.states.save([block_hash], [slot])
                self._host.states.release(host_slots, Reuse.CONVERSATION)
        self._unsaved_states.clear()

    def take_copies(self) -> list[StateCopy]:
        """What the step that is being planned must copy first."""
        copies = self._copies
        self._copies = []
        return copies

    def take_transfers(self) -> list[KVTransfer]:
        """What the ranks must start before the step that was just planned."""
        return self._host.take_transfers()

    def complete(self, transfer_ids: list[int]) -> None:
        """These loads have ended, as far as any step that is planned from now on can tell."""
        if not transfer_ids:
            return
        done = set(transfer_ids)
        for transfer_id in transfer_ids:
            self._host.complete(transfer_id)
        self._loading = {block: transfer for block, transfer in self._loading.items() if transfer not in done}
        for allocation in self.allocations + self._abandoned:
            allocation.loads -= done
        for allocation in self._abandoned:
            if allocation.ready:
                self._release(allocation)
        self._abandoned = [allocation for allocation in self._abandoned if not allocation.ready]

    def _block_hashes(self, sequence: Sequence) -> list[bytes]:
        extend_block_hashes(sequence.block_hashes, sequence.tokens, self._block_tokens, sequence.request.cache_salt)
        return sequence.block_hashes

    def _knows_state(self, block_hash: bytes) -> bool:
        return self._states.find(block_hash) is not None or self._host.states.find(block_hash) is not None

    def _will_cache(self, other: Allocation, block_hashes: list[bytes], matched: int) -> bool:
        """Whether `other` is about to cache more than the first `matched` of these blocks."""
        if self._has_state:
            counts = [position // self._block_tokens for position in other.checkpoints]
        else:
            counts = [matched + 1] if other.cacheable and other.published <= matched else []
        theirs = other.sequence.block_hashes
        comparable = min(len(block_hashes), len(theirs))
        return any(matched < count <= comparable and theirs[count - 1] == block_hashes[count - 1] for count in counts)

    def _load_blocks(self, block_hashes: list[bytes], blocks: list[int]) -> None:
        """They are published at once, so that others with the same prefix wait for the same transfer."""
        transfer_id = self._host.blocks.load(block_hashes, blocks)
        for block, block_hash in zip(blocks, block_hashes, strict=True):
            self.pool.publish(block, block_hash)
            self._loading[block] = transfer_id

    def _restore_state(self, allocation: Allocation, block_hash: bytes) -> None:
        if self._states.find(block_hash) is None:
            allocation.loads.add(self._host.states.load([block_hash], [allocation.slot]))
        else:
            self._copies.append(StateCopy(self._states.slot(block_hash), allocation.slot))
            self._unsaved_states.append(block_hash)  # The host's copy counts as used too.

    def _save_blocks(self, allocation: Allocation) -> None:
        new = slice(allocation.saved, allocation.published)
        allocation.saved = allocation.published
        if self._host.blocks.size:
            block_hashes = allocation.sequence.block_hashes[new]
            allocation.host_slots += self._host.blocks.save(block_hashes, allocation.blocks[new])

    def _release(self, allocation: Allocation) -> None:
        self._slots.append(allocation.slot)
        self.pool.release(allocation.blocks, allocation.reuse)
        self._host.blocks.release(allocation.host_slots, allocation.reuse)
