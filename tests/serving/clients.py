"""What the serving tests do through the `openai` client."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.checkpoints import oracle_logprobs
from tests.serving.server import wait_until

TINY = {"device": "cpu", "served_model_name": "m", "max_model_len": 2048}


def replicas(count):
    return {"autoscaling": {"min_replicas": count, "max_replicas": count}}


def await_engines(server, count, timeout_s=240):
    wait_until(lambda: len(server.engines()) == count, timeout_s, f"{count} replicas", every_s=1)


def connect(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0, timeout=240)


def complete(client, prompt, tokens, **options):
    extra = {"ignore_eos": True, "return_token_ids": True} | options.pop("extra_body", {})
    return client.completions.create(model="m", prompt=prompt, max_tokens=tokens, extra_body=extra, **options)


def random_ids(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def streamed_ids(stream):
    for chunk in stream:
        for choice in chunk.choices:
            yield from getattr(choice, "token_ids", None) or ()


def assert_logprobs_match_transformers(client, folder, prompts, tokens=12, block_tokens=256):
    """Greedy and sampled, all at once, then all again from the cache, whose blocks are at most `block_tokens`."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        for temperature in (0, 1):
            options = {"logprobs": 3, "temperature": temperature, "seed": 1}
            replies = [pool.submit(complete, client, prompt, tokens, **options) for prompt in prompts]
            for prompt, reply in zip(prompts, [each.result() for each in replies], strict=True):
                [choice] = reply.choices
                rows = oracle_logprobs(folder, prompt + choice.token_ids)[len(prompt) - 1 : -1]
                expected = [row[token].item() for row, token in zip(rows, choice.token_ids, strict=True)]
                assert len(expected) == tokens
                assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
                best = [max(top.values()) for top in choice.logprobs.top_logprobs]
                assert best == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
                if len(prompt) > block_tokens:
                    assert (reply.usage.prompt_tokens_details.cached_tokens > 0) == (temperature == 1)


def assert_streams_survive(client, fault, tokens=120):
    """A greedy and a sampled stream, with `fault` called in their midst, equal an undisturbed run."""
    cases = [(random_ids(90), {"temperature": 0}), (random_ids(40), {"seed": 7, "frequency_penalty": 0.5})]
    expected = [complete(client, prompt, tokens, **options).choices[0].token_ids for prompt, options in cases]
    streams = [streamed_ids(complete(client, prompt, tokens, stream=True, **options)) for prompt, options in cases]
    heads = [[next(stream), next(stream)] for stream in streams]
    fault()
    assert [head + list(stream) for head, stream in zip(heads, streams, strict=True)] == expected


def await_idle(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: not any(server.metric(name) for name in gauges), 20, "the gauges to return to 0")
