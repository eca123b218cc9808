"""Generating on one rank, and comparing what two runs gave."""

import pytest

from tests.model.workloads import SETTINGS, TOLERANCE


def assert_same(got, want, tolerance=TOLERANCE):
    for a, b in zip(got, want, strict=True):
        assert a.tokens == b.tokens
        assert [x.value for x in a.logprobs] == pytest.approx([x.value for x in b.logprobs], abs=tolerance)


def generate(rank, model, drafts, requests, **settings):
    runner = rank.runner(model, num_speculative_tokens=drafts, **SETTINGS | settings)
    return rank.drive(runner, lambda rank: (rank.generate(requests), rank.leader.scheduler.stats()))
