"""Prompts, a workload that chunks, caches and preempts them, and its check against transformers."""

import random

import torch

from braid.engine.scheduler import lookahead
from braid.protocol import Request, Sampling
from tests.checkpoints import oracle_logprobs

TOLERANCE = 1e-3
SETTINGS = dict(max_num_batched_tokens=160, max_num_seqs=6, kv_cache_tokens=1536, max_model_len=1000)


def prompt(length, seed):
    return random.Random(seed).choices(range(490), k=length)


def request(name, ids, tokens=4, **options):
    return Request(name, ids, tokens, Sampling(seed=len(ids)), logprobs=5, **options)


def workload(rank, hit):
    """Three waves: short and long prompts side by side, cache hits of `hit` tokens, and a pool that runs out."""
    scheduler, long, pairs = rank.leader.scheduler, prompt(hit + 188, 0), []

    def wave(*requests):
        pairs.extend(zip(requests, rank.generate(list(requests)), strict=True))

    wave(request("long", long), *(request(f"short {n}", prompt(n, n)) for n in (1, 2, 3, 65)))
    wave(
        request("one more", long[: hit + 1]),
        request("diverges", long[: hit + 8] + prompt(30, 4)),
        request("scored", long[:170], 1, prompt_logprobs=5),
    )
    edge = scheduler.info.block_tokens - lookahead(scheduler.info.drafts) - 1  # Soon outgrows its one block.
    pool = scheduler.cache.pool
    held = pool.take(pool.free - 2)
    wave(request("stays", long[:edge], 6), request("preempted", long[:edge], 6))
    pool.release(held)
    return pairs, scheduler.stats()


def check(model, results, hit=512, recurrent=False):
    oracle = {}
    for pairs, stats in results:
        for asked, output in pairs:
            assert (output.finish, len(output.tokens)) == ("length", asked.max_tokens), output.error
            ids = tuple(asked.prompt + output.tokens)
            if ids not in oracle:
                oracle[ids] = oracle_logprobs(model, ids)
            reported = output.prompt_logprobs + output.logprobs
            assert len(reported) == (len(ids) - 1 if asked.prompt_logprobs else asked.max_tokens)
            for position, logprob in enumerate(reported, len(ids) - len(reported)):
                want = oracle[ids][position - 1]
                got = torch.tensor([logprob.value, *logprob.top_values])
                assert (got - want[[ids[position], *logprob.top_ids]]).abs().max() < TOLERANCE, (asked.id, position)
                assert (got[1:] - want.topk(5).values).abs().max() < TOLERANCE
        cached = {asked.id: output.cached_tokens for asked, output in pairs}
        # A recurrent model saves a state at `hit` only once a prompt has parted from the long one there.
        assert cached["one more"] == (0 if recurrent else hit) and cached["diverges"] >= hit and cached["scored"] == 0
        assert stats.preemptions > 0 and stats.kv_usage == 0
