"""Small models of each family and format on the kernels, in BF16, with requests side by side."""

import pytest

from braid.protocol import Request, Sampling
from tests.checkpoints import MODELS, WHOLE_BLOCKS, assert_within_noise, tiny_glm, tiny_model
from tests.model.test_logprobs import prompt
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

SIZES = dict(max_num_seqs=4, max_num_batched_tokens=128, kv_cache_tokens=2048)


def generate(rank, model, requests, settings):
    worker = rank.worker(model, device="cuda", **SIZES, **settings)
    assert worker.graphs is not None
    return rank.drive(worker, lambda rank: (rank.generate(requests), rank.leader.scheduler.stats()))


def check(model, settings, **fp8):
    requests = [Request(str(n), prompt(n, 0), 80, Sampling(seed=n), logprobs=0) for n in (1, 15, 64, 100, 300, 301)]
    outputs, stats = on_ranks(1, generate, model, requests, settings)
    assert_within_noise(model, requests, outputs, **fp8)
    assert stats.cached_tokens > 0
    return stats


@pytest.mark.parametrize("family", MODELS)
def test_logprobs_are_within_bf16_noise_of_transformers(tmp_path, family):
    check(MODELS[family](tmp_path), {}, fp8_inputs="*.layers.0.mlp.*" if family == "modelopt" else "")


def test_glm_is_within_bf16_noise_and_accepts_drafts(tmp_path):
    assert all(check(tiny_glm(tmp_path, draftable=True), {}).accepted_by_position)


def test_quantising_while_loading_is_within_fp8_noise(tmp_path):
    check(tiny_model(tmp_path, "glm4_moe", **WHOLE_BLOCKS), dict(quantization="fp8"), fp8_inputs="*", fp8_weights="*")
