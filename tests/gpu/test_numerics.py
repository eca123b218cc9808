"""The kernels, in CUDA graphs, may stray from FP32 only about as far as FP8 arithmetic itself does."""

import gc
import math
import random
import shutil
from importlib.util import find_spec
from itertools import accumulate, pairwise
from unittest.mock import Mock, patch

import pytest
import torch

from braid.engine.plan import Admission, Chunk, NewBlocks, StepPlan
from braid.model import indexer, prefill
from braid.model.families import read_spec
from braid.protocol import Request, Sampling
from braid.workers.sampler import Sampler
from braid.workers.step import StepProgram
from tests.make_checkpoint import write_checkpoint
from tests.plain_glm import PlainGLM
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

PREFILL, DECODE, GROUP = 4500, 256, 4
CHUNKS = 1792, 1792, 512, 192, 128, 64, 20  # Each route gets some of the prefill.
PIECE_KEYS = 2048  # Gathered keys then take up to three pieces.
SPANS = {"prefill": slice(PREFILL), "decode": slice(PREFILL, None)}
ROUTES = {  # Those that TP, then DCP, must take at TP4 x DCP2.
    "nccl": [{"nccl"}, {"nccl"}],
    "symm_mem": [{"one_shot", "two_shot", "push"}, {"swap", "heads", "gather_pages"}],
    "flashinfer": [{"flashinfer", "nccl"}, {"nccl"}],
}


def text_of(model):
    return random.Random(0).choices(range(read_spec(model).vocab), k=PREFILL + DECODE)


def teacher_forced_logits(rank, model, dcp, backend, ep):
    """A prefill, then verify passes whose token and drafts are set to the text's own.

    Also gives the routes, of TP and of DCP, in the graphs that those replayed.
    """
    verified, sample = torch.zeros(GROUP, read_spec(model).vocab // rank.size, device="cuda"), Sampler.sample
    text, run, routes = text_of(model), StepProgram.forward, {}

    def counted(self, shape):
        groups = self.model.context.tp, self.model.context.dcp
        before = [group.calls.copy() for group in groups]
        forwarded = run(self, shape)
        routes[shape] = [set(group.calls - calls) for group, calls in zip(groups, before, strict=True)]
        return forwarded

    def spy(self, logits, ids, *rest, **options):
        if ids.shape == (1, GROUP) and not logits.is_meta:
            verified.copy_(logits)
        return sample(self, logits, ids, *rest, **options)

    sizes = dict(max_num_seqs=1, max_num_batched_tokens=max(CHUNKS), max_model_len=8000, kv_cache_tokens=8192)
    settings = dict(kv_cache_dtype="fp8", num_speculative_tokens=GROUP - 1, communication_backend=backend)
    settings["expert_parallel_size"] = ep
    spans = list(pairwise(accumulate(CHUNKS, initial=0)))
    prefills = [Chunk(1, start, text[start:end], text[end]) for start, end in spans]
    decode = StepPlan(decoding=[1], drafts=GROUP - 1)
    plans = [decode, *(StepPlan(chunks=[chunk]) for chunk in prefills)]
    with (
        patch.object(Sampler, "sample", spy),
        patch.object(StepProgram, "forward", counted),
        patch.object(prefill, "PIECE_KEYS", PIECE_KEYS),
    ):
        runner = rank.runner(model, dcp, "cuda", plans, **settings, **sizes)
    assert runner.graphs is not None
    step, logits, runner.graphs.run = runner.step, [], Mock(wraps=runner.graphs.run)
    blocks = random.Random(0).sample(range(runner.info.blocks), runner.info.blocks - 4)
    admitted = [Admission(1, Request("a", text, 1, Sampling(seed=0)))], [NewBlocks(1, 0, blocks)]

    def run_with_a_late_rank(plan, cycles):
        if len(logits) % rank.size == rank.rank:
            torch.cuda._sleep(cycles)
        runner.launch(plan)
        runner.collect()

    for chunk in prefills:
        run_with_a_late_rank(StepPlan(*admitted, chunks=[chunk]), cycles=100_000_000)
        logits.append(step.model.logits(step.prefill_hidden)[: len(chunk.tokens)])
    for start in range(PREFILL, len(text), GROUP):
        step.state[1] = torch.tensor([start, *text[start : start + GROUP]])
        run_with_a_late_rank(decode, cycles=20_000_000)
        logits.append(verified.clone())
    replayed = [routes[call.args[0]] for call in runner.graphs.run.call_args_list]
    return torch.cat(logits), [set.union(*each) for each in zip(*replayed, strict=True)]


def divergences(rank, model, dcp, backends, ep=1):
    """For each backend, each position's KL from FP32, and the routes that ran. Only sums leave a rank."""
    world, results = rank.world(rank.config(model, dcp, "cuda")), []
    for backend in backends:
        logits, routes = teacher_forced_logits(rank, model, dcp, backend, ep)
        exact = torch.load(model / "exact.pt", mmap=True).chunk(rank.size, 1)[rank.rank].contiguous().cuda()
        own = torch.stack([(exact.exp() * (exact - logits)).sum(1), logits.logsumexp(1)])
        gaps, totals = torch.stack(world.poll(own.cpu()), 1)
        results.append((means(gaps.sum(0) + totals.logsumexp(0)), routes))
        if rank.rank == 0:
            print(f"TP{rank.size} x DCP{dcp}, EP{ep}, {backend}: mean KL {results[-1][0]} through {routes}")
        del logits, exact
        gc.collect()
        torch.cuda.empty_cache()
    return results


def means(kl):
    return {name: float(kl[span].mean()) for name, span in SPANS.items()}


def emulation_kl(model):
    """Also leaves the FP32 logprobs beside the weights."""
    plain, logprobs = PlainGLM(model, "cuda"), []
    for plain.emulate in (False, True):
        logprobs.append(plain.logits(plain.states(text_of(model))).log_softmax(-1))
    exact, emulated = logprobs
    torch.save(exact.cpu(), model / "exact.pt")
    bar = means((exact.exp() * (exact - emulated)).sum(-1))
    print(f"The emulation: mean KL {bar}")
    return bar


def within(ours, bar):
    return all(0 < ours[span] <= 1.5 * bar[span] for span in SPANS)


@pytest.fixture(scope="module")
def bar(real_shapes):
    return emulation_kl(real_shapes)


@pytest.mark.parametrize(("tp", "dcp"), [(1, 1), (2, 1), (2, 2)])
def test_kl_from_fp32_is_within_half_again_of_a_plain_emulation(real_shapes, bar, tp, dcp):
    [(ours, (routes, _))] = on_ranks(tp, divergences, real_shapes, dcp, ["auto"])
    assert within(ours, bar)
    assert tp == 1 or routes >= {"one_shot", "swap", *filter(find_spec, ["flashinfer"])}
    assert ours["prefill"] <= 1.05 * bar["prefill"]  # The bar is high on random weights, but this mean is steady.


@pytest.fixture
def brief_path(tmp_path):
    """pytest would keep these gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_each_backend_keeps_that_bound_at_tp4_with_dcp2(brief_path):
    model = write_checkpoint("rank", brief_path, layers=5, ranks=4)
    bar, backends = emulation_kl(model), [name for name in ROUTES if name != "flashinfer" or find_spec(name)]
    torch.cuda.empty_cache()
    for backend, (ours, routes) in zip(backends, on_ranks(4, divergences, model, 2, backends), strict=True):
        assert within(ours, bar) and all(map(set.issuperset, routes, ROUTES[backend])), backend
        assert backend == "symm_mem" or routes == ROUTES[backend]
    if "flashinfer" not in backends:
        pytest.skip("the others passed, but flashinfer is not installed")


@pytest.mark.parametrize(("dcp", "ep"), [(4, 1), (8, 1), (8, 4)])
def test_a_whole_node_keeps_that_bound_at_full_width(brief_path, dcp, ep):
    """TP8, on four layers of GLM-5.2's own size: 25 GB."""
    model = write_checkpoint("rank", brief_path, layers=4, ranks=8)
    bar = emulation_kl(model)
    torch.cuda.empty_cache()
    [(ours, (tp_routes, dcp_routes))] = on_ranks(8, divergences, model, dcp, ["symm_mem"], ep)
    assert within(ours, bar)
    assert tp_routes >= ROUTES["symm_mem"][0] and dcp_routes >= ROUTES["symm_mem"][1]


def shared_and_alone(rank, model, device, lengths, steps):
    """Every indexer that shares out its rows also scores them all, in the same graph, and tallies on the device.

    Each rank gives the slots' tokens and drafts after every step, and for prefill and decode how many rows had to
    choose between keys and how many values differed.
    """
    tally, select = torch.zeros(2, 2, dtype=torch.int64, device=device), indexer.Indexer.select

    def spy(self, query, segment):
        batch = segment.batch
        with patch.object(indexer, "MIN_SHARED_GROUPS", math.inf):
            alone = select(self, query, segment)
        sent = self.context.tp.calls.total()
        shared = select(self, query, segment)
        if self.context.tp.calls.total() > sent:
            meant = torch.arange(self.spec.top_k, device=device) < alone.counts[:, None]
            wrong = (shared.counts != alone.counts).sum() + ((shared.cache_rows != alone.cache_rows) & meant).sum()
            tally[int(batch.group == GROUP)].add_(torch.stack([(batch.visible > self.spec.top_k).sum(), wrong]))
        return shared

    chunk, rng, states = 240, random.Random(0), []  # Too few rows to split, in 15 groups, so that two shares overlap.
    sizes = dict(max_num_seqs=len(lengths), max_num_batched_tokens=chunk, max_model_len=3000, kv_cache_tokens=16384)
    settings = dict(kv_cache_dtype="fp8", communication_backend="symm_mem") if device == "cuda" else {}
    with patch.object(indexer.Indexer, "select", spy):
        runner = rank.runner(model, 1, device, num_speculative_tokens=GROUP - 1, **settings, **sizes)
        assert runner.graphs is not None or device == "cpu"
        tally.zero_()
        plans, blocks = [], rng.sample(range(runner.info.blocks), runner.info.blocks)
        for slot, length in enumerate(lengths, 1):
            ids = rng.choices(range(runner.info.vocab_size), k=length)
            own = [blocks.pop() for _ in range((length + (steps + 2) * GROUP) // runner.info.block_tokens + 1)]
            admitted = [Admission(slot, Request(str(slot), ids, 100, Sampling(seed=slot)))], [NewBlocks(slot, 0, own)]
            for start in range(0, length, chunk):
                following = ids[start + chunk] if start + chunk < length else None
                plans.append(StepPlan(*admitted, chunks=[Chunk(slot, start, ids[start : start + chunk], following)]))
        slots = range(1, len(lengths) + 1)
        plans += [StepPlan(decoding=rng.sample(slots, len(slots)), drafts=GROUP - 1) for _ in range(steps)]
        for plan in plans:
            runner.launch(plan)
            runner.collect()
            states.append(runner.step.state[1:].tolist())
    return runner.world.poll((states, tally.tolist()))


def check_sharing(model, device, top_k):
    lengths, steps = [top_k + extra for extra in (301, 5, 430, 64, 170)], 6
    ranks = on_ranks(2, shared_and_alone, model, device, lengths, steps)
    for states, ((prefill_rows, prefill_wrong), (decode_rows, decode_wrong)) in ranks:
        assert (prefill_wrong, decode_wrong) == (0, 0)
        assert prefill_rows >= 430 and decode_rows >= steps * len(lengths) * GROUP
        assert states == ranks[0][0]
        assert all(state[0] >= length + steps for state, length in zip(states[-1], lengths, strict=True))


def test_tp2_shares_out_five_requests_and_selects_what_each_rank_would_alone(real_shapes):
    check_sharing(real_shapes, "cuda", top_k=2048)
