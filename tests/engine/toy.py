"""A toy device for the scheduler and the cache. Its every token depends on every cached entry that it reads."""

import random
from collections import deque

from braid.engine.buckets import padded
from braid.engine.plan import StepResult
from braid.engine.scheduler import Scheduler
from braid.protocol import EngineInfo

VOCAB = 5
BLOCK = 4
WINDOW = 6
RUBBISH = "rubbish"


def sizes(blocks=64, drafts=0, seqs=4, rows=32, saved=0, length=100, **host):
    return EngineInfo(VOCAB, length, seqs, rows, BLOCK, blocks, drafts, saved_states=saved, **host)


class FullAttention:
    """Paged. An entry is (token, next token), as the draft layer's are."""

    paged = True

    def sees(self, history):
        return tuple(history)

    def write(self, device, slot, position, token, next_token):
        device.row("block", device.tables[slot][position // BLOCK])[self, position % BLOCK] = token, next_token

    def read(self, device, slot, position, token):
        table = device.tables[slot]
        pairs = [device.row("block", table[at // BLOCK])[self, at % BLOCK] for at in range(position)]
        history = [*(first for first, _ in pairs), token]
        assert [second for _, second in pairs] == history[1:]
        return tuple(history)


class Recurrent:
    """For each slot, a digest of all the tokens that it has taken in."""

    paged = False

    def sees(self, history):
        state = 0
        for token in history:
            state = hash((state, token))
        return state

    def write(self, device, slot, position, token, next_token):
        device.row("state", slot)[self] = self.read(device, slot, position, token)

    def read(self, device, slot, position, token):
        return hash((device.row("state", slot)[self] if position else 0, token))


class SlidingWindow:
    """For each slot, a ring of its last few tokens. It keeps nothing older."""

    paged = False

    def sees(self, history):
        return tuple(history[-WINDOW - 1 :])

    def write(self, device, slot, position, token, next_token):
        device.row("state", slot)[self, position % WINDOW] = position, token

    def read(self, device, slot, position, token):
        window = range(max(0, position - WINDOW), position)
        entries = [device.row("state", slot)[self, at % WINDOW] for at in window]
        assert [at for at, _ in entries] == list(window)
        return *(kept for _, kept in entries), token


ATTENTION = [FullAttention()]
MODELS = {
    "attention": ATTENTION,
    "recurrent": [FullAttention(), Recurrent()],
    "window": [FullAttention(), SlidingWindow()],
    "window alone": [SlidingWindow()],
}


def has_state(layers):
    return not all(layer.paged for layer in layers)


def expected(request, layers=ATTENTION, length=100):
    """The answer, with no cache at all."""
    tokens = list(request.prompt)
    while len(tokens) < min(length, len(request.prompt) + request.max_tokens):
        tokens.append(hash(tuple(layer.sees(tokens) for layer in layers)) % VOCAB)
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Device:
    """A load takes `load_ticks()` and reads the host only as it ends. Until then nothing may touch its rows."""

    def __init__(self, info, layers, rng, load_ticks):
        self.info, self.layers, self.rng, self.load_ticks = info, layers, rng, load_ticks
        self.tables, self.rows, self.host, self.cursors = {}, {}, {}, {}
        self.loads = {}  # By id: the transfer, and the ticks that it has left.
        self.arriving = set()

    def row(self, kind, number):
        assert (kind, number) not in self.arriving
        return self.rows.setdefault((kind, number), {})

    def start(self, transfers):
        for transfer in transfers:
            kind = transfer.kind
            for slot, row in zip(transfer.host_slots, transfer.rows, strict=True):
                assert 0 <= slot < (self.info.host_blocks if kind == "block" else self.info.host_states)
                contents = dict(self.row(kind, row))
                if transfer.direction == "save":
                    self.host[kind, slot] = contents
                else:
                    self.arriving.add((kind, row))
            if transfer.direction == "load":
                self.loads[transfer.id] = transfer, self.load_ticks()

    def finish_loads(self):
        self.loads = {id_: (transfer, left - 1) for id_, (transfer, left) in self.loads.items()}
        finished = [id_ for id_, (_, left) in self.loads.items() if left <= 0]
        for id_ in finished:
            transfer, _ = self.loads.pop(id_)
            for slot, row in zip(transfer.host_slots, transfer.rows, strict=True):
                self.rows[transfer.kind, row] = dict(self.host[transfer.kind, slot])
                self.arriving.remove((transfer.kind, row))
        return finished

    def run(self, plan):
        for source, target in plan.copies:
            self.row("state", target)
            self.rows["state", target] = dict(self.row("state", source))
        for new in plan.new_blocks:
            self.tables[new.slot] = self.tables.get(new.slot, [])[: new.start] + new.blocks
        assert sum(padded(len(chunk.tokens)) for chunk in plan.chunks) <= self.info.max_num_batched_tokens
        assert len(set(plan.slots)) == len(plan.slots)
        decoded = [self._advance(slot, self.rng.randint(1, plan.drafts + 1)) for slot in plan.decoding]
        return decoded + [self._prefill(chunk) for chunk in plan.chunks]

    def _prefill(self, chunk):
        tokens = chunk.tokens if chunk.next_token is None else [*chunk.tokens, chunk.next_token]
        for offset in range(len(tokens) - 1):
            for layer in self.layers:
                layer.write(self, chunk.slot, chunk.start + offset, tokens[offset], tokens[offset + 1])
        if chunk.next_token is not None:
            return StepResult([])
        self.cursors[chunk.slot] = chunk.start + len(tokens) - 1, tokens[-1]
        return self._advance(chunk.slot, 1)

    def _advance(self, slot, count):
        start, token = self.cursors[slot]
        tokens = []
        for position in range(start, start + count):
            sampled = hash(tuple(layer.read(self, slot, position, token) for layer in self.layers)) % VOCAB
            for layer in self.layers:
                layer.write(self, slot, position, token, sampled)
            token = sampled
            tokens.append(token)
        for position in range(start + count, start + count + self.info.drafts):  # Rejected drafts' rows.
            for layer in self.layers:
                if layer.paged:
                    layer.write(self, slot, position, RUBBISH, RUBBISH)
        self.cursors[slot] = start + count, token
        return StepResult(tokens)


class Engine:
    """The step loop around a scheduler and a toy device. A tick takes `tick_s`, and a step is collected in the next."""

    def __init__(self, info, layers=ATTENTION, seed=0, load_ticks=lambda: 1, tick_s=0.1, **options):
        self.scheduler = Scheduler(info, **options)
        self.device = Device(info, layers, random.Random(seed), load_ticks)
        self.now, self.tick_s = 0.0, tick_s
        self.plans = []
        self._inflight = deque()

    def submit(self, *requests):
        for request in requests:
            self.scheduler.submit(request, self.now)

    def tick(self):
        cache = self.scheduler.cache
        cache.complete(self.device.finish_loads())
        plan = self.scheduler.plan(self.now)
        self.device.start(cache.take_transfers())
        previous = self._inflight.popleft() if self._inflight else None
        if plan:
            self.plans.append(plan)
            self._inflight.append(self.device.run(plan))
        self.now += self.tick_s
        return self.scheduler.commit(previous) if previous else []

    def ticks(self, count):
        return [output for _ in range(count) for output in self.tick()]

    def serve(self, *requests):
        """Every output until the engine is idle."""
        self.submit(*requests)
        outputs = []
        while not self.scheduler.idle:
            outputs += self.tick()
        return outputs

    def assert_nothing_is_held(self):
        cache, info = self.scheduler.cache, self.scheduler.info
        assert self.scheduler.idle and not self.device.loads
        assert (cache.pool.free, cache.free_slots) == (info.blocks, info.max_num_seqs)
        assert (cache._host.blocks.free, cache._host.states.free) == (info.host_blocks, info.host_states)
