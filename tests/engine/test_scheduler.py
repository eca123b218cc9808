"""The scheduler against a toy device whose every token depends on every cached entry that it reads."""

import random
from collections import deque
from itertools import product

import pytest
from msgspec.structs import astuple

from braid.engine.plan import StepResult
from braid.engine.scheduler import Scheduler
from braid.engine.sequence import check
from braid.protocol import EngineInfo, Request, Sampling


def sizes(blocks=64, drafts=0, seqs=4, rows=32, saved=0, **host):
    return EngineInfo(5, 100, seqs, rows, block_tokens=4, blocks=blocks, drafts=drafts, saved_states=saved, **host)


def following(tokens):
    return hash(tuple(tokens)) % 5


class Device:
    """A cache entry is (token, next token), as the draft layer's are. Rejected rows leave rubbish.

    If it has saved states, each slot also holds a recurrent state: the tokens that it has taken in.
    """

    def __init__(self, info, rng):
        self.info, self.rng, self.tables, self.cache, self.state = info, rng, {}, {}, {}
        self.taken, self.host, self.staging = {}, {}, {}

    def transfer(self, transfers):
        """What was loaded must arrive in the very next transfer, since its staging buffer also serves saves."""
        for states, arrivals, saves, loads in map(astuple, transfers):
            store, keys = (
                (self.taken, lambda row: [row]) if states else (self.cache, lambda row: product([row], range(4)))
            )
            staged = self.staging.pop(states, None)
            for row, contents in zip(arrivals, staged, strict=True) if arrivals else ():
                store.update(zip(keys(row), contents, strict=True))
            for slot, row in saves:
                assert 0 <= slot < (self.info.host_states if states else self.info.host_blocks)
                self.host[states, slot] = [store[key] for key in keys(row)]
            assert len(loads) <= (1 if states else self.info.restore_blocks)
            self.staging[states] = [self.host[states, slot] for slot in loads]

    def run(self, plan):
        for source, target in plan.copies:
            self.taken[target] = self.taken[source]
        for new_blocks in plan.new_blocks:
            self.tables[new_blocks.slot] = self.tables.get(new_blocks.slot, [])[: new_blocks.start] + new_blocks.blocks
        assert sum(-(-len(chunk.tokens) // 16) * 16 for chunk in plan.chunks) <= self.info.max_num_batched_tokens
        return [self.prefill(chunk) for chunk in plan.chunks] + [self.decode(slot) for slot in plan.decoding]

    def prefill(self, chunk):
        if self.info.saved_states:
            before = self.taken[chunk.slot] if chunk.start else []
            assert before == [self.cache[self.at(chunk.slot, p)][0] for p in range(chunk.start)]
            self.taken[chunk.slot] = before + chunk.tokens
        for position, pair in enumerate(zip(chunk.tokens, [*chunk.tokens[1:], chunk.next_token], strict=True)):
            self.cache[self.at(chunk.slot, chunk.start + position)] = pair
        if chunk.next_token is not None:
            return StepResult([])
        self.state[chunk.slot] = chunk.start + len(chunk.tokens) - 1, chunk.tokens[-1]
        return self.advance(chunk.slot, 1)

    def decode(self, slot):
        self.taken[slot] = None
        return self.advance(slot, self.rng.randint(1, self.info.drafts + 1))

    def advance(self, slot, count):
        (start, token), tokens = self.state[slot], []
        for position in range(start, start + count):
            pairs = [self.cache[self.at(slot, p)] for p in range(position)]
            history = [pair[0] for pair in pairs] + [token]
            assert [pair[1] for pair in pairs] == history[1:]
            tokens.append(token := following(history))
            self.cache[self.at(slot, position)] = history[-1], token
        for position in range(start + count, start + count + self.info.drafts):
            self.cache[self.at(slot, position)] = None
        self.state[slot] = start + count, token
        return StepResult(tokens)

    def at(self, slot, position):
        return self.tables[slot][position // 4], position % 4


def expected(request):
    tokens = list(request.prompt)
    while len(tokens) < min(100, len(request.prompt) + request.max_tokens):
        tokens.append(following(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


@pytest.mark.parametrize("seed", range(140))
def test_any_history_gives_every_request_its_own_tokens_and_frees_everything(seed):
    rng = random.Random(seed)
    saved = rng.choice([1, 3, 20]) if seed % 3 == 0 else 0
    host, blocks = {}, rng.choice([30, 45, 200])
    if seed >= 60:
        host = dict(host_blocks=rng.choice([9, 60, 900]), restore_blocks=rng.choice([1, 3, 30]))
        host["host_states"], blocks = saved and rng.choice([2, 90]), min(blocks, 60)
    info = sizes(blocks, drafts=rng.choice([0, 1, 3]), rows=rng.choice([16, 48]), saved=saved, **host)
    scheduler, device = Scheduler(info, seed % 5 > 0 or seed >= 60, headroom=rng.choice([0, 8])), Device(info, rng)
    stems, asked, got, finished, flights = [[]], {}, {}, set(), deque()
    for step in range(5000):
        if step < 150 and rng.random() < 0.3:
            ids = (rng.choice(stems)[: rng.randint(0, 90)] + rng.choices(range(5), k=rng.randint(1, 40)))[:99]
            stops = (0,) if rng.random() < 0.2 else ()
            request = Request(str(step), ids, rng.randint(1, 60), stop_token_ids=stops, priority=rng.randint(0, 1))
            stems.append(ids + expected(request))
            asked[request.id], got[request.id] = request, []
            scheduler.submit(request)
        if step < 150 and asked and rng.random() < 0.04:
            scheduler.abort(asked.pop(rng.choice(list(asked))).id)
        if scheduler.host.held and rng.random() < 0.02:
            scheduler.forget()
        if scheduler.host.held and asked.keys() - finished and rng.random() < 0.05:
            scheduler.abort(asked.pop(min(asked.keys() - finished, key=lambda block_hash: int(block_hash))).id)
        device.transfer(scheduler.host.transfers())
        plan = scheduler.plan(rows_at=(lambda depth: 60 - depth // 2) if seed % 4 == 1 else None)
        landing = flights.popleft() if flights else None
        if plan:
            flights.append(device.run(plan))
        for output in scheduler.commit(landing) if landing else ():
            assert output.id in asked and output.id not in finished
            got[output.id] += output.tokens
            finished |= {output.id} if output.finish else set()
        if step >= 150 and scheduler.idle:
            break
    assert {block_hash: got[block_hash] for block_hash in asked} == {
        block_hash: expected(request) for block_hash, request in asked.items()
    }
    assert asked.keys() <= finished and scheduler.pool.free == info.blocks
    assert scheduler.stats().restored_tokens > 0 or info.host_blocks < 900 or info.host_states == 2


def tick(scheduler, device):
    device.transfer(scheduler.host.transfers())
    return scheduler.commit(device.run(plan)) if (plan := scheduler.plan()) else []


def serve(scheduler, device=None, *requests):
    device, outputs = device or Device(scheduler.info, random.Random(0)), []
    for request in requests:
        scheduler.submit(request)
    while not scheduler.idle:
        outputs += tick(scheduler, device)
    return outputs


def test_admission_waits_rather_than_preempt():
    scheduler = Scheduler(sizes(blocks=30))
    for block_hash in "abc":
        scheduler.submit(Request(block_hash, [1] * 20, 50, cache_salt=block_hash))
    assert sum(len(output.tokens) for output in serve(scheduler)) == 150
    assert scheduler.stats().preemptions == 0


@pytest.mark.parametrize("saved", [0, 4])
def test_requests_that_arrive_together_share_a_prompt_unless_their_salts_differ(saved):
    scheduler = Scheduler(sizes(saved=saved))
    for block_hash, salt in (("a", ""), ("b", ""), ("c", "other")):
        scheduler.submit(Request(block_hash, [1, 2, 3] * 14, 1, cache_salt=salt))
    assert {output.id: output.cached_tokens for output in serve(scheduler)} == {"a": 0, "b": 40, "c": 0}


def test_a_recurrent_model_resumes_from_a_prompts_end_and_from_where_prompts_have_parted():
    scheduler, system = Scheduler(sizes(saved=8)), [1, 2, 3] * 7
    device, cached = Device(scheduler.info, random.Random(0)), []
    for ids in (system + [0] * 10, system + [0] * 30, system + [4] * 10, system + [2] * 10):
        scheduler.submit(Request("a", ids, 1))
        while plan := scheduler.plan():
            cached += [output.cached_tokens for output in scheduler.commit(device.run(plan))]
    assert cached == [0, 28, 0, 20]


def test_a_long_prefill_takes_turns_with_decode_in_capped_chunks():
    scheduler = Scheduler(sizes(rows=64))
    scheduler.submit(Request("stream", [1], 50))
    scheduler.plan()
    scheduler.commit([StepResult([2])])
    scheduler.submit(Request("long", [3] * 90, 1))
    steps = []
    for _ in range(4):
        plan = scheduler.plan(rows_at=lambda depth: 32)
        steps.append([len(chunk.tokens) for chunk in plan.chunks])
        scheduler.commit([StepResult([2] * len(plan.decoding))])
    assert steps == [[], [32], [], [32]]


def test_prompts_beside_a_stream_share_one_steps_time_by_their_depths():
    scheduler = Scheduler(sizes(blocks=200, rows=192))
    serve(scheduler, None, Request("earlier", [3] * 49, 1))
    scheduler.submit(Request("stream", [1], 50))
    scheduler.plan()
    scheduler.commit([StepResult([2])])
    scheduler.submit(Request("deep", [3] * 64, 1))
    scheduler.submit(Request("shallow", [4] * 96, 1))
    scheduler.plan()
    plan = scheduler.plan(rows_at=lambda depth: 32 if depth else 128)
    assert [(chunk.start, len(chunk.tokens)) for chunk in plan.chunks] == [(48, 16), (0, 64)]


@pytest.mark.parametrize(("priority", "order"), [(0, ["begun", "queued", "late"]), (-1, ["late", "begun", "queued"])])
def test_a_higher_priority_passes_the_queue_and_a_prompt_that_has_begun(priority, order):
    scheduler = Scheduler(sizes(blocks=200, rows=16))
    device = Device(scheduler.info, random.Random(0))
    scheduler.submit(Request("begun", [1] * 90, 1))
    scheduler.submit(Request("queued", [2] * 16, 1))
    tick(scheduler, device)
    assert [output.id for output in serve(scheduler, device, Request("late", [3], 1, priority=priority))] == order


STORY = [1, 2, 3] * 27


@pytest.fixture(params=[0, 1], ids=["attention", "recurrent"])
def evicted(request):
    """The host has STORY's 20 blocks, and the device has none."""
    host = dict(host_blocks=100, host_states=9 * request.param, restore_blocks=2)
    scheduler = Scheduler(sizes(blocks=40, saved=request.param, **host))
    device = Device(scheduler.info, random.Random(0))
    for ids in (STORY, [0] * 90, [4] * 90):
        serve(scheduler, device, Request("a", ids, 1))
    return scheduler, device


def test_an_evicted_prefix_returns_once_for_all_who_share_its_salt(evicted):
    requests = Request("a", STORY, 1), Request("b", STORY, 1), Request("c", STORY, 1, cache_salt="other")
    assert [output.cached_tokens for output in serve(*evicted, *requests)] == [80, 80, 0]
    tick(*evicted)  # Saves what the last step computed.
    stats = evicted[0].stats()
    assert (stats.restored_tokens, stats.offloaded_tokens) == (80, 80 + 88 + 88 + 80)


def test_decode_takes_every_step_of_a_restore_that_outlives_its_request(evicted):
    scheduler, _ = evicted
    scheduler.submit(Request("stream", [1], 40))
    tick(*evicted)
    scheduler.submit(Request("gone", STORY, 1))
    for step in range(13):  # One decode step is owed, one starts the restore, ten load, and the last unpacks.
        assert [output.id for output in tick(*evicted)] == ["stream"]
        assert step < 12 or scheduler.stats().restored_tokens == 80
        if step == 4:
            scheduler.abort("gone")
    assert [output.cached_tokens for output in serve(*evicted, Request("a", STORY, 1)) if output.id == "a"] == [80]
    assert scheduler.stats().restored_tokens == 80 and scheduler.pool.free == 40


@pytest.mark.parametrize("ticks", [0, 4])
def test_a_reset_empties_the_host_too_even_in_mid_restore(evicted, ticks):
    evicted[0].submit(Request("a", STORY, 1))
    for _ in range(ticks):
        tick(*evicted)
    evicted[0].forget()
    assert [output.cached_tokens for output in serve(*evicted)] == [0]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request("a", [], 1), "empty"),
        (Request("a", [1] * 100, 1), "maximum context length is 100"),
        (Request("a", [5], 1), "prompt has a token id outside"),
        (Request("a", [-1], 1), "prompt has a token id outside"),
        (Request("a", [1], 0), "max_tokens"),
        (Request("a", [1], 1, logprobs=500000), "logprobs"),
        (Request("a", [1], 1, Sampling(temperature=float("nan"))), "temperature"),
        (Request("a", [1], 1, Sampling(logit_bias={9: 1.0})), "logit_bias"),
        (Request("a", [1], 1, Sampling(allowed_token_ids=())), "allowed_token_ids"),
        (Request("a", [1], 1, Sampling(bad_words=((),))), "bad_words"),
    ],
)
def test_a_bad_request_is_refused_by_name(request_, cause):
    with pytest.raises(ValueError, match=cause):
        check(request_, vocab_size=5, max_model_len=100)
