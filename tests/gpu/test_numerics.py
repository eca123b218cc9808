"""The kernels, in CUDA graphs, may stray from FP32 only about as far as FP8 arithmetic itself does."""

import random
from unittest.mock import patch

import pytest
import torch

from braid.engine.plan import Admission, Chunk, Growth, Plan
from braid.protocol import Request, Sampling
from braid.workers.sampler import Sampler
from tests.plain_glm import PlainGLM
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

PREFILL, DECODE, CHUNK, GROUP = 4500, 256, 1792, 4
IDS = random.Random(0).choices(range(38000), k=PREFILL + DECODE)


def teacher_forced_logits(rank, model, dcp):
    """Two and a half chunks of prefill, then verify passes whose token and drafts are set to the text's own."""
    verified, sample = torch.zeros(GROUP, 38720 // rank.size, device="cuda"), Sampler.sample

    def spy(self, logits, ids, *rest):
        if ids.shape == (1, GROUP) and not logits.is_meta:
            verified.copy_(logits)
        return sample(self, logits, ids, *rest)

    sizes = dict(max_num_seqs=1, max_num_batched_tokens=CHUNK, max_model_len=8000, kv_cache_tokens=8192)
    with patch.object(Sampler, "sample", spy):
        worker = rank.worker(model, dcp, "cuda", kv_cache_dtype="fp8", num_speculative_tokens=GROUP - 1, **sizes)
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
    return torch.cat(worker.world.poll(torch.cat(logits).cpu()), 1)


@pytest.fixture(scope="module")
def references(real_shapes):
    plain, logprobs = PlainGLM(real_shapes, "cuda"), []
    for plain.emulate in (False, True):
        logprobs.append(plain.logits(plain.states(IDS)).log_softmax(-1))
    return logprobs


@pytest.mark.parametrize(("tp", "dcp"), [(1, 1), (2, 2)])
def test_kl_from_fp32_is_within_half_again_of_a_plain_emulation(real_shapes, references, tp, dcp):
    exact, emulated = references
    got = on_ranks(tp, teacher_forced_logits, real_shapes, dcp).cuda().log_softmax(-1)
    ours, theirs = ((exact.exp() * (exact - logprobs)).sum(-1) for logprobs in (got, emulated))
    spans = {"prefill": slice(PREFILL), "decode": slice(PREFILL, None)}
    means = {name: (float(ours[span].mean()), float(theirs[span].mean())) for name, span in spans.items()}
    print(f"TP{tp} x DCP{dcp}, mean KL of Braid and of the emulation: {means}")
    assert all(mine <= 1.5 * bar for mine, bar in means.values())
