"""SmolLM2's real weights on the kernels. Trained activations have outliers, which random weights lack."""

import pytest
from tokenizers import Tokenizer

from braid.config import Config
from braid.files import checkpoint_folder
from braid.protocol import Request, Sampling
from tests.checkpoints import assert_within_noise
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = dict(max_num_seqs=4, max_num_batched_tokens=128, kv_cache_tokens=4096, max_model_len=1024)
QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
TEXTS = ["Hello", "def fibonacci(n):", "A braid is made of three or more strands that cross each other. " * 20]


def generate(rank, folder, requests, backend):
    runner = rank.runner(folder, device="cuda", kernel_backend=backend, **SIZES)
    assert runner.graphs is not None
    return rank.drive(runner, lambda rank: rank.generate(requests))


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_logprobs_are_within_bf16_noise_of_transformers(backend):
    folder = checkpoint_folder(Config(model=MODEL), weights=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    requests = [Request("question", tokenizer.encode(QUESTION).ids, 12, Sampling(temperature=0), logprobs=0)]
    requests += [
        Request(str(seed), tokenizer.encode(text).ids, 80, Sampling(seed=seed), logprobs=0)
        for seed, text in enumerate(TEXTS)
    ]
    outputs = on_ranks(1, generate, folder, requests, backend)
    assert "Paris" in tokenizer.decode(outputs[0].tokens)
    assert_within_noise(folder, requests, outputs)
