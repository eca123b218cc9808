"""The sampler, with references and with kernels, against a plain float64 sampler that sorts the whole vocabulary."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from braid.comm.group import Group
from braid.ops.sampling import NO_TOKEN, RANK, gumbel
from braid.ops.table import Ops
from braid.protocol import Request, Sampling, Thinking
from braid.workers.sampler import Sampler, read_logprob
from tests.ops.harness import DEVICE, GPU, ints

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, about masked infinities.
each_path = pytest.mark.parametrize("kernels", [False, True], ids=["torch", "triton"])


class ThreadGroup(Group):
    """Ranks as threads that take turns, since Triton's interpreter cannot run two kernels at once."""

    def __init__(self, rank, posts, turn, barrier):
        super().__init__(rank, len(posts))
        self.posts, self.turn, self.barrier, self.sent = posts, turn, barrier, []

    def all_gather(self, x):
        self.sent.append(x.nbytes)
        self.posts[self.rank] = x.clone()
        self.turn.release()
        try:
            self.barrier.wait()
            received = torch.stack(self.posts)
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return received

    def all_gather_many(self, *xs):
        return [self.all_gather(x) for x in xs]


def on_ranks(size, kernels, vocab, requests, work):
    """What `work(sampler, shard)` returns, which must be the same on every rank. Request i is in slot i + 1."""
    posts, turn, barrier = [None] * size, threading.Lock(), threading.Barrier(size, timeout=120)

    def run(rank):
        with turn:
            ops, group = Ops().use_kernels() if kernels else Ops(), ThreadGroup(rank, posts, turn, barrier)
            sampler = Sampler(len(requests) + 1, vocab, group, ops, DEVICE)
            for slot, request in enumerate(requests, 1):
                sampler.admit(slot, request)
            return work(sampler, lambda logits: logits.chunk(size, -1)[rank].contiguous().to(DEVICE))

    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(run, range(size))
    assert all(other == first for other in others)
    return first


def ask(seed=1, logprobs=None, **fields):
    return Request("r", [3, 4, 5], 99, Sampling(seed=seed, **fields), stop_token_ids=(0, 17), logprobs=logprobs)


def sample_rows(sampler, logits, positions):
    """One row for each request."""
    return sampler.sample(logits, ints([[0]] * len(logits)), ints(positions), ints(range(1, len(logits) + 1)))


def probabilities(values, asked):
    p = (values.double() / asked.temperature).softmax(0)
    p = p * (p >= asked.min_p * p.max())
    if 0 < asked.top_k < len(p):
        p = p * (values >= values.topk(asked.top_k).values[-1])
    ordered = (p / p.sum()).sort(descending=True).values
    last = min(int((ordered.cumsum(0) < asked.top_p).sum()), len(p) - 1) if asked.top_p < 1 else -1
    p = p * (p / p.sum() >= ordered[last])
    return p / p.sum()


def plain_sample(values, asked, position):
    if asked.temperature == 0:
        return int(values.argmax())
    noise = gumbel(torch.tensor([asked.seed]), torch.tensor([position]), torch.arange(len(values)))[0]
    return int((probabilities(values, asked).log() + noise).argmax())


FILTERS = [
    {"temperature": 0, "top_p": 0.5},
    {},
    {"temperature": 0.01},
    {"top_p": 0.3},
    {"top_p": 1e-9},
    {"min_p": 0.4, "temperature": 2},
    {"min_p": 1.0},
    {"top_k": 1},
    {"top_k": 37, "temperature": 1.7},
    {"top_k": 20, "top_p": 0.63},
    {"top_k": 1111, "top_p": 0.41, "temperature": 2},
    {"top_k": 300, "top_p": 0.71, "min_p": 0.05, "temperature": 1.5},
    {"top_k": 10**12, "top_p": 0.95, "temperature": 0.7},
]
SHAPES = [
    lambda x: 3 * x + 10,
    lambda x: 1e-3 * x,  # Flat, and on both sides of zero.
    lambda x: (2 * x).round() / 2,  # Ties, with both zeros.
    lambda x: 0 * x - 7,
    lambda x: torch.where(x > 2.5, x, -math.inf),  # Fewer tokens than top_k.
]


@each_path
@pytest.mark.parametrize("size", [1, 2])
def test_filters_keep_exactly_what_a_sort_would(kernels, size, monkeypatch):
    if not GPU:  # So that a program takes several pieces, as it does in a large batch.
        monkeypatch.setattr("braid.ops.kernels.sampling.SMS", 1)
    torch.manual_seed(size)
    vocab, cases = 154_880 if GPU and kernels else 2100, [(fields, shape) for fields in FILTERS for shape in SHAPES]
    cases = cases[size :: 3 * size + 1] if kernels and not GPU else cases * 2
    requests = [ask(random.Random(i).randrange(-(2**63), 2**63), **fields) for i, (fields, _) in enumerate(cases)]
    logits, positions = torch.stack([shape(torch.randn(vocab)) for _, shape in cases]), range(9, 9 + len(cases))
    got = on_ranks(
        size, kernels, vocab, requests, lambda s, shard: sample_rows(s, shard(logits), positions)[0].tolist()
    )
    assert got == [plain_sample(x, r.sampling, at) for x, r, at in zip(logits, requests, positions, strict=True)]


@each_path
def test_a_token_at_the_edge_of_a_filter_falls_on_the_right_side(kernels):
    torch.manual_seed(0)
    logits, cases = torch.randn(2100) * 0.1, []
    winner = plain_sample(logits, Sampling(seed=1), 5)
    p, rank = logits.double().softmax(0), int((logits >= logits[winner]).sum())
    above, ratio = float(p[p > p[winner]].sum()), float(p[winner] / p.max())
    within_k = above / float(p.topk(rank + 9).values.sum())
    for nudge in (1 + 1e-5, 1 - 1e-5):
        cases += [{"top_k": rank - (nudge < 1)}, {"top_p": above * nudge}, {"min_p": ratio / nudge}]
        cases += [{"top_k": rank + 9, "top_p": within_k * nudge}]
    requests, rows = [ask(**fields) for fields in cases], logits.expand(8, -1)
    got = on_ranks(2, kernels, 2100, requests, lambda s, shard: sample_rows(s, shard(rows), [5] * 8)[0].tolist())
    assert [token == winner for token in got] == [True] * 4 + [False] * 4


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.6, "top_p": 0.9}, {"top_k": 9, "top_p": 0.8, "min_p": 0.1}])
def test_samples_follow_the_distribution(fields):
    torch.manual_seed(0)
    logits, request, draws = torch.randn(12), ask(**fields), 200_000 if GPU else 1500

    def work(sampler, shard):
        rows = shard(logits.expand(draws, -1))
        return sampler.sample(rows, ints([[0]] * draws), ints(range(draws)), ints([1] * draws)).tokens.tolist()

    counts = torch.tensor(on_ranks(1, GPU, 12, [request], work)).bincount(minlength=12)
    expected = probabilities(logits, request.sampling) * draws
    kept = expected > 0
    assert not counts[~kept].any()
    freedom = int(kept.sum()) - 1
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 4 * math.sqrt(2 * freedom)


@each_path
def test_logprobs_come_from_the_raw_logits(kernels):
    torch.manual_seed(0)
    logits = 3 * torch.randn(4, 2100)
    requests = [
        ask(logprobs=20, temperature=2, top_p=0.9),
        ask(logprobs=0, temperature=0, logit_bias={2000: 100}),
        ask(logprobs=3, top_k=50, allowed_token_ids=tuple(range(0, 2100, 7))),
        ask(),
    ]

    def work(sampler, shard):
        tokens, records = sample_rows(sampler, shard(logits), [8] * 4)
        sampled = [read_logprob(records[row].tolist(), requests[row].logprobs) for row in range(3)]
        scored = [read_logprob(record, 20) for record in sampler.score(shard(logits), tokens).tolist()]
        return tokens.tolist(), sampled, scored

    tokens, *answers = on_ranks(2, kernels, 2100, requests, work)
    assert tokens[1] == 2000
    assert [len(got.top_ids) for got in answers[0]] == [20, 0, 3]
    for answer in answers:
        for got, token, want in zip(answer, tokens, logits.log_softmax(1), strict=False):
            top = want.topk(len(got.top_ids))
            assert (got.rank, got.top_ids) == (int((want > want[token]).sum()) + 1, top.indices.tolist())
            assert [got.value, *got.top_values] == pytest.approx([float(want[token]), *top.values.tolist()], abs=1e-5)


VOCAB, OPEN, CLOSE = 36, 7, 30  # Three ranks hold 12 ids each, so their masks start inside a byte.


def toy_logits(tokens):
    """A model with a few favourite tokens, whose logits depend on the position and the last token."""
    generator = torch.Generator().manual_seed(len(tokens) * 100 + tokens[-1])
    return torch.randn(VOCAB, generator=generator) + 3 * torch.isin(
        torch.arange(VOCAB), torch.tensor([4, OPEN, 17, 25])
    )


def toy_grammar(tokens):
    return (torch.arange(64) + sum(tokens)) % 3 > 0


def plain_next(request, generated):
    asked, tokens = request.sampling, request.prompt + generated
    x = toy_logits(tokens)
    for token in range(VOCAB):
        x[token] += asked.logit_bias.get(token, 0)
        if token in tokens:
            x[token] *= 1 / asked.repetition_penalty if x[token] > 0 else asked.repetition_penalty
        x[token] -= asked.frequency_penalty * generated.count(token) + asked.presence_penalty * (token in generated)
        if (
            token not in (asked.allowed_token_ids or [token])
            or (token in request.stop_token_ids and len(generated) < asked.min_tokens)
            or any(word == (*generated, token)[-len(word) :] for word in asked.bad_words)
            or (asked.grammar and not toy_grammar(tokens)[token])
        ):
            x[token] = -math.inf
    if asked.thinking and (asked.thinking.open or OPEN in generated):
        reasoning = generated if asked.thinking.open else generated[generated.index(OPEN) + 1 :]
        if CLOSE not in reasoning and len(reasoning) >= asked.thinking.budget:
            return CLOSE
    return plain_sample(x, asked, len(tokens) - 1)


def plain_generate(request, length):
    generated = []
    while len(generated) < length:
        generated.append(plain_next(request, generated))
    return generated


def generate(sampler, shard, request, want, length):
    """Decode in slot 1 beside padding, with three drafts that are mostly right, and one preemption."""
    generated, rng, group = [], random.Random(0), 1
    while len(generated) < length:
        drafts = [token if rng.random() < 0.8 else 4 for token in want[len(generated) :][: group - 1]]
        texts = [request.prompt + generated + drafts[:depth] for depth in range(group)]
        if request.sampling.grammar:
            sampler.constrain({1: np.packbits([toy_grammar(text) for text in texts], bitorder="little").tobytes()})
        logits, ids = torch.stack([*map(toy_logits, texts)]), [text[-1] for text in texts]
        tokens = sampler.sample(shard(logits), ints([ids]), ints([len(text) - 1 for text in texts]), ints([1])).tokens
        count = 1 + next((i for i, draft in enumerate(drafts) if draft != tokens[i]), len(drafts))
        sampler.commit(ints([0, 1]), tokens.repeat(2, 1), ints([0, count]))
        resume = len(generated) < 4 <= len(generated) + count
        generated, group = generated + tokens.tolist()[:count], 1 if resume else 4
        if resume:
            sampler.admit(1, ask(frequency_penalty=-2, bad_words=((4,),), thinking=Thinking(OPEN, CLOSE, True, 0)))
            sampler.admit(1, replace(request, generated=generated))
    return generated[:length]


FIELDS = {
    "frequency": {"frequency_penalty": 2},
    "presence": {"presence_penalty": 2},
    "repetition": {"repetition_penalty": 3},
    "bias": {"logit_bias": {4: -100, 35: 3.5}},
    "allowed": {"allowed_token_ids": (1, 13, 35)},
    "min_tokens": {"min_tokens": 7, "logit_bias": {17: 100}},
    "bad_words": {"bad_words": (*((1, 2, i) for i in range(20)), (25,), (5, 4), (4, 4), (17, 7), (7, 7, 17), (7, 4))},
    "budget": {"thinking": Thinking(OPEN, CLOSE, True, 7)},
    "no_budget_left": {"thinking": Thinking(OPEN, CLOSE, True, 0)},
    "opens_itself": {"thinking": Thinking(OPEN, CLOSE, False, 2)},
    "grammar": {"grammar": "toy"},
}
TOGETHER = {
    key: value for name in ("frequency", "bad_words", "budget", "grammar") for key, value in FIELDS[name].items()
}
TOGETHER |= {"repetition_penalty": 1.3, "presence_penalty": -1, "min_tokens": 6, "logit_bias": {4: 1, 35: 3}}


@each_path
@pytest.mark.parametrize("name", [*FIELDS, "together"])
def test_each_field_works_under_drafts_and_preemption(kernels, name):
    base, length = {"temperature": 0}, 11 if kernels and not GPU else 40
    if name == "together" or not kernels:
        base = {"temperature": 0.8, "top_p": 0.9}
    request = ask(**base, **FIELDS.get(name, TOGETHER))
    want = plain_generate(request, length + 4)
    assert want[:length] != plain_generate(ask(**base), length), "the field must matter"
    size = 3 if GPU or not kernels or name == "grammar" else 1  # The interpreter is slow.
    assert (
        on_ranks(size, kernels, VOCAB, [request], lambda *own: generate(*own, request, want, length)) == want[:length]
    )


@each_path
def test_each_slot_and_row_gets_its_own_mask(kernels):
    def work(sampler, shard):
        only = {2: (35, 0), 1: (12, 23)}
        sampler.constrain({slot: b"".join((1 << t).to_bytes(8, "little") for t in only[slot]) for slot in only})
        return sampler.sample(shard(torch.zeros(4, VOCAB)), ints([[1, 1]] * 2), ints([5, 6] * 2), ints([1, 2]))[
            0
        ].tolist()

    assert on_ranks(3, kernels, VOCAB, [ask(grammar="toy")] * 2, work) == [12, 23, 35, 0]


@each_path
def test_a_draft_from_the_same_logits_is_the_sample(kernels):
    torch.manual_seed(0)
    logits, requests = torch.randn(4, 2100), [ask(-5), ask(6, temperature=0.3), ask(temperature=0)]

    def work(sampler, shard):
        return sampler.draft(shard(logits), ints([10, 10, 10, -1]), 2, ints([1, 2, 3, 0])).tolist()

    *got, padding = on_ranks(2, kernels, 2100, requests, work)
    assert got == [plain_sample(x, request.sampling, 12) for x, request in zip(logits, requests, strict=False)]
    assert 0 <= padding < 2100


@each_path
def test_greedy_rows_need_one_pair_from_each_rank(kernels):
    logits = torch.randn(5, VOCAB, generator=torch.Generator().manual_seed(0))
    logits[1, [VOCAB - 1, VOCAB // 2, VOCAB // 2 + 1]], logits[2], logits[3] = 9, -logits[2].abs() - 1, math.nan
    requests = [ask(temperature=0)] * 4 + [ask(temperature=0, top_k=2, logit_bias={VOCAB - 2: 50})]

    def work(sampler, shard):
        tokens, records = sampler.sample(shard(logits), ints([[0]] * 5), ints([2] * 5), ints(range(1, 6)), greedy=True)
        return tokens.tolist(), (records[:, RANK] == NO_TOKEN).tolist(), sampler._tp.sent

    tokens, flagged, sent = on_ranks(3, kernels, VOCAB, requests, work)
    assert tokens == [logits[0].argmax(), VOCAB // 2, logits[2].argmax(), 0, VOCAB - 2]
    assert flagged == [False, False, False, True, False] and sent == [5 * 8]


@each_path
def test_broken_logits_and_impossible_requests_give_a_valid_id_and_are_flagged(kernels):
    logits = torch.zeros(6, VOCAB)
    logits[0], logits[1], logits[2, 20], logits[5] = math.nan, -math.inf, math.inf, math.nan
    filtered = ask(top_k=3, top_p=0.5, min_p=0.1, logprobs=2)
    requests = [filtered] * 3 + [ask(min_tokens=5, allowed_token_ids=(17,)), ask(temperature=1e-300, top_p=0.5), ask()]

    def work(sampler, shard):
        tokens, records = sample_rows(sampler, shard(logits), [2] * 5 + [-1])
        return tokens.tolist(), (records[:5, RANK] == NO_TOKEN).tolist()

    tokens, flagged = on_ranks(3 if GPU else 1, kernels, VOCAB, requests, work)
    assert tokens == [0, 0, 20, 17, 0, 0] and flagged == [True, True, False, False, False]


def test_no_exchange_grows_with_the_vocabulary():
    def sent(vocab):
        def work(sampler, shard):
            sample_rows(sampler, shard(torch.zeros(1, vocab)), [5])
            sampler.draft(shard(torch.zeros(1, vocab)), ints([5]), 1, ints([1]))
            return sampler._tp.sent

        return on_ranks(2, False, vocab, [ask(top_k=50, top_p=0.95, logprobs=20)], work)

    assert sent(200) == sent(20_000) == [1808] * 4 + [8]


@pytest.mark.gpu
def test_a_graph_follows_later_admissions_without_synchronising():
    sampler = Sampler(2, 19_360, Group(), Ops().use_kernels(), DEVICE)
    logits, ids, positions, slots = torch.randn(4, 19_360, device=DEVICE), ints([[1] * 4]), ints(range(4)), ints([1])
    sampler.sample(logits, ids, positions, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = sampler.sample(logits, ids, positions, slots).tokens
    requests, got = [ask(seed, grammar="all", **fields) for seed, fields in enumerate(FILTERS * 4)], []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for request in requests:
            sampler.admit(1, request)
            sampler.constrain({1: b"\xff" * 2420 * 4})
            graph.replay()
            got.append(tokens.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for request, row in zip(requests, got, strict=True):
        assert row.tolist() == [plain_sample(x, request.sampling, at) for at, x in enumerate(logits.cpu())]
