"""Real weights, by their Hugging Face id."""

import pytest
from tokenizers import Tokenizer

from braid.config import Config, ConfigError
from braid.files import checkpoint_folder
from tests.serving.clients import assert_logprobs_match_transformers, connect
from tests.serving.server import cluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Hello", "def fibonacci(n):", "A braid is made of three or more strands that cross each other. " * 20]


@pytest.mark.parametrize(
    ("ranks", "fast"),
    [(1, False), pytest.param(3, True, marks=pytest.mark.long)],
    ids=["tp1-default-proxy", "tp3-haproxy"],
)
def test_logprobs_match_transformers(ranks, fast):
    try:
        folder = checkpoint_folder(Config(model=MODEL), weights=True)
    except ConfigError as error:
        pytest.skip(str(error))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    with cluster() as server:
        settings = {"device": "cpu", "dtype": "float32", "tensor_parallel_size": ranks, "max_model_len": 1024}
        server.add_node()
        server.deploy({"model": MODEL, "served_model_name": "m"} | settings, fast=fast)
        server.await_health()
        client = connect(server)
        assert_logprobs_match_transformers(client, folder, [tokenizer.encode(text).ids for text in TEXTS], tokens=8)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = client.chat.completions.create(model="m", messages=question, temperature=0, max_tokens=12, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
