"""The scheduler against a toy device whose every token depends on every cached entry that it reads."""

import random
from collections import deque

import pytest

from braid.engine.plan import Result
from braid.engine.scheduler import Scheduler
from braid.engine.sequence import check
from braid.protocol import EngineInfo, Request, Sampling


def sizes(blocks=64, drafts=0, seqs=4, rows=32, saved=0):
    return EngineInfo(5, 100, seqs, rows, block_tokens=4, blocks=blocks, drafts=drafts, saved_states=saved)


def following(tokens):
    return hash(tuple(tokens)) % 5


class Device:
    """A cache entry is (token, next token), as the draft layer's are. Rejected rows leave rubbish.

    If it has saved states, each slot also holds a recurrent state: the tokens that it has taken in.
    """

    def __init__(self, info, rng):
        self.info, self.rng, self.tables, self.cache, self.state = info, rng, {}, {}, {}
        self.taken = {}

    def run(self, plan):
        for source, target in plan.copies:
            self.taken[target] = self.taken[source]
        for growth in plan.growth:
            self.tables[growth.slot] = self.tables.get(growth.slot, [])[: growth.start] + growth.blocks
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
            return Result([])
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
        return Result(tokens)

    def at(self, slot, position):
        return self.tables[slot][position // 4], position % 4


def expected(request):
    tokens = list(request.prompt)
    while len(tokens) < min(100, len(request.prompt) + request.max_tokens):
        tokens.append(following(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


@pytest.mark.parametrize("seed", range(60))
def test_any_history_gives_every_request_its_own_tokens_and_frees_everything(seed):
    rng = random.Random(seed)
    saved = rng.choice([1, 3, 20]) if seed >= 40 else 0
    info = sizes(blocks=rng.choice([30, 45, 200]), drafts=rng.choice([0, 1, 3]), rows=rng.choice([16, 48]), saved=saved)
    scheduler, device = Scheduler(info, seed % 5 > 0, headroom=rng.choice([0, 8])), Device(info, rng)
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
        plan = scheduler.plan()
        landing = flights.popleft() if flights else None
        if plan:
            flights.append(device.run(plan))
        for output in scheduler.commit(landing) if landing else ():
            assert output.id in asked and output.id not in finished
            got[output.id] += output.tokens
            finished |= {output.id} if output.finish else set()
        if step >= 150 and scheduler.idle:
            break
    assert {name: got[name] for name in asked} == {name: expected(request) for name, request in asked.items()}
    assert asked.keys() <= finished and scheduler.pool.free == info.blocks


def serve(scheduler):
    device, outputs = Device(scheduler.info, random.Random(0)), []
    while plan := scheduler.plan():
        outputs += scheduler.commit(device.run(plan))
    return outputs


def test_admission_waits_rather_than_preempt():
    scheduler = Scheduler(sizes(blocks=30))
    for name in "abc":
        scheduler.submit(Request(name, [1] * 20, 50, cache_salt=name))
    assert sum(len(output.tokens) for output in serve(scheduler)) == 150
    assert scheduler.stats().preemptions == 0


@pytest.mark.parametrize("saved", [0, 4])
def test_requests_that_arrive_together_share_a_prompt_unless_their_salts_differ(saved):
    scheduler = Scheduler(sizes(saved=saved))
    for name, salt in (("a", ""), ("b", ""), ("c", "other")):
        scheduler.submit(Request(name, [1, 2, 3] * 14, 1, cache_salt=salt))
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
    scheduler.commit([Result([2])])
    scheduler.submit(Request("long", [3] * 90, 1))
    steps = []
    for _ in range(4):
        plan = scheduler.plan(shared_rows=32)
        steps.append([len(chunk.tokens) for chunk in plan.chunks])
        scheduler.commit([Result([2] * len(plan.decoding))])
    assert steps == [[], [32], [], [32]]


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
