"""A step has several graphs to choose from, and the choice changes no token."""

import pytest

from braid.protocol import Request, Sampling
from tests.model.workloads import prompt
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu

SIZES = dict(max_num_seqs=2, max_num_batched_tokens=64, kv_cache_tokens=1024, enable_prefix_caching=False)


def greedy_runs(rank, model):
    """The tokens, and whether the decode graphs were the greedy ones, without logprobs and then with them."""
    settings = dict(num_speculative_tokens=3, communication_backend="symm_mem")
    runner, shapes = rank.runner(model, device="cuda", **settings, **SIZES), []
    replay = runner.graphs.run
    runner.graphs.run = lambda key, greedy: shapes.append((key, greedy)) or replay(key, greedy)

    def run(logprobs):
        shapes.clear()
        requests = [Request(str(n), prompt(20, n), 30, Sampling(temperature=0), logprobs=logprobs) for n in range(2)]
        tokens = [output.tokens for output in rank.generate(requests)]
        return tokens, {greedy for key, greedy in shapes if not key.prefill_rows}

    return rank.drive(runner, lambda rank: (run(None), run(0)))


def test_the_greedy_graphs_give_the_tokens_of_the_general_ones(draftable):
    (quick, quick_kinds), (general, general_kinds) = on_ranks(2, greedy_runs, draftable)
    assert (quick_kinds, general_kinds) == ({True}, {False})
    assert quick == general and len(set(quick[0])) > 1
