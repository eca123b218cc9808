"""Small models of each family on the kernels, in BF16, with requests side by side."""

import pytest
import torch

from braid.protocol import Request, Sampling
from tests.checkpoints import oracle_logprobs, tiny_glm, tiny_gqa
from tests.model.test_logprobs import prompt
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

SIZES = dict(max_num_seqs=4, max_num_batched_tokens=128, kv_cache_tokens=2048)
MODELS = {
    "glm_moe_dsa": lambda folder: tiny_glm(folder, draftable=True),
    "llama": lambda folder: tiny_gqa(folder, "llama"),
    "qwen3": lambda folder: tiny_gqa(folder, "qwen3"),
}


def generate(rank, model, requests):
    worker = rank.worker(model, device="cuda", **SIZES)
    assert worker.graphs is not None
    return rank.drive(worker, lambda rank: (rank.generate(requests), rank.leader.scheduler.stats()))


@pytest.mark.parametrize("family", MODELS)
def test_logprobs_are_within_bf16_noise_of_transformers(tmp_path, family):
    model = MODELS[family](tmp_path)
    requests = [Request(str(n), prompt(n, 0), 40, Sampling(seed=n), logprobs=0) for n in (1, 15, 64, 300, 301)]
    outputs, stats = on_ranks(1, generate, model, requests)
    for request, output in zip(requests, outputs, strict=True):
        want = oracle_logprobs(model, request.prompt + output.tokens)[len(request.prompt) - 1 : -1]
        got = torch.tensor([logprob.value for logprob in output.logprobs])
        assert (got - want[range(40), output.tokens]).abs().mean() < 0.05
    assert stats.cached_tokens > 0 and all(count > 0 for count in stats.accepted_by_position)
