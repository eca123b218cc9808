"""The kernels, in CUDA graphs, may stray from FP32 only about as far as FP8 arithmetic itself does."""

import gc
import random
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from braid.engine.plan import Admission, Chunk, Growth, Plan
from braid.model.families import read_spec
from braid.protocol import Request, Sampling
from braid.workers.sampler import Sampler
from tests.make_checkpoint import write_checkpoint
from tests.plain_glm import PlainGLM
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

PREFILL, DECODE, CHUNK, GROUP = 4500, 256, 1792, 4
IDS = random.Random(0).choices(range(38000), k=PREFILL + DECODE)
SPANS = {"prefill": slice(PREFILL), "decode": slice(PREFILL, None)}
ROUTES = {  # Those that TP, then DCP, must take at TP4 x DCP2.
    "nccl": [{"nccl"}, {"nccl"}],
    "symm_mem": [{"one_shot", "two_shot", "swap", "nccl"}, {"swap", "nccl"}],
    "flashinfer": [{"flashinfer", "nccl"}, {"nccl"}],
}


def teacher_forced_logits(rank, model, dcp, backend):
    """Two and a half chunks of prefill, then verify passes whose token and drafts are set to the text's own."""
    verified, sample = torch.zeros(GROUP, read_spec(model).vocab // rank.size, device="cuda"), Sampler.sample

    def spy(self, logits, ids, *rest):
        if ids.shape == (1, GROUP) and not logits.is_meta:
            verified.copy_(logits)
        return sample(self, logits, ids, *rest)

    sizes = dict(max_num_seqs=1, max_num_batched_tokens=CHUNK, max_model_len=8000, kv_cache_tokens=8192)
    settings = dict(kv_cache_dtype="fp8", num_speculative_tokens=GROUP - 1, communication_backend=backend)
    with patch.object(Sampler, "sample", spy):
        worker = rank.worker(model, dcp, "cuda", **settings, **sizes)
    assert worker.graphs is not None
    step, logits = worker.step, []
    blocks = random.Random(0).sample(range(worker.info.blocks), worker.info.blocks - 4)
    admitted = [Admission(1, Request("a", IDS, 1, Sampling(seed=0)))], [Growth(1, 0, blocks)]
    for start in range(0, PREFILL, CHUNK):
        end = min(PREFILL, start + CHUNK)
        worker.launch(Plan(*admitted, chunks=[Chunk(1, start, IDS[start:end], IDS[end])]))
        worker.land()
        logits.append(step.model.logits(step.prefill_states)[: end - start])
    for start in range(PREFILL, len(IDS), GROUP):
        step.state[1] = torch.tensor([start, *IDS[start : start + GROUP]])
        worker.launch(Plan(decoding=[1]))
        worker.land()
        logits.append(verified.clone())
    context = step.model.context
    return torch.cat(logits), [set(context.tp.calls), set(context.dcp.calls)]


def divergences(rank, model, dcp, backends):
    """For each backend, each position's KL from FP32, and the routes that ran. Only sums leave a rank."""
    world, results = rank.world(rank.config(model, dcp, "cuda")), []
    for backend in backends:
        logits, routes = teacher_forced_logits(rank, model, dcp, backend)
        exact = torch.load(model / "exact.pt", mmap=True).chunk(rank.size, 1)[rank.rank].contiguous().cuda()
        own = torch.stack([(exact.exp() * (exact - logits)).sum(1), logits.logsumexp(1)])
        gaps, totals = torch.stack(world.poll(own.cpu()), 1)
        results.append((means(gaps.sum(0) + totals.logsumexp(0)), routes))
        if rank.rank == 0:
            print(f"TP{rank.size} x DCP{dcp}, {backend}: mean KL {results[-1][0]} through {routes}")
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
        logprobs.append(plain.logits(plain.states(IDS)).log_softmax(-1))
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


@pytest.mark.parametrize(("tp", "dcp"), [(1, 1), (2, 2)])
def test_kl_from_fp32_is_within_half_again_of_a_plain_emulation(real_shapes, bar, tp, dcp):
    [(ours, _)] = on_ranks(tp, divergences, real_shapes, dcp, ["auto"])
    assert within(ours, bar)
    assert ours["prefill"] <= 1.05 * bar["prefill"]  # The bar is high on random weights, but this mean is steady.


def test_each_backend_keeps_that_bound_at_tp4_with_dcp2(tmp_path):
    model = write_checkpoint("rank", tmp_path, layers=5, ranks=4)
    bar, backends = emulation_kl(model), [name for name in ROUTES if name != "flashinfer" or find_spec(name)]
    torch.cuda.empty_cache()
    for backend, (ours, routes) in zip(backends, on_ranks(4, divergences, model, 2, backends), strict=True):
        assert within(ours, bar) and routes == ROUTES[backend], backend
