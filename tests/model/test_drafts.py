"""Mistakes in drafting never change the output, only its speed, so the draft logits are checked directly."""

import functools
import random
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from braid.engine.drafts import DraftTuner
from braid.protocol import Request, Sampling
from tests.checkpoints import DRAFTING, oracle_draft_logits, oracle_logprobs, tiny_model
from tests.model.outputs import assert_same, generate
from tests.model.workloads import SETTINGS, TOLERANCE, prompt
from tests.plain_glm import PlainGLM
from tests.ranks import on_ranks

DRAFTS = 5


def record_drafts(rank, model, dcp):
    """For each request in turn: its output, and the position, logits and token of every draft."""
    runner, seen = rank.runner(model, dcp, num_speculative_tokens=DRAFTS, **SETTINGS), []
    draft = runner.step.sampler.draft

    def spy(logits, positions, offset, slots):
        tokens, whole = draft(logits, positions, offset, slots), runner.world.tp.all_gather(logits[0]).flatten()
        if slots[0]:
            seen.append((int(positions[0]), whole, int(tokens[0])))
        return tokens

    def script(rank):
        first, runs = prompt(330, 5), []
        block = runner.info.block_tokens
        for ids in (first, first[:256] + prompt(9, 6), first[:257] + prompt(9, 7), first[:1]):
            seen.clear()
            (output,) = rank.generate([Request("a", ids, 2 + DRAFTS, Sampling(seed=1))])
            runs.append((ids + output.tokens, output.cached_tokens, list(seen)))
        saved = 256 if len(first) < 256 + block else 256 - block  # After the first prompt, or where the second parts.
        hits = [0, 0, saved, 0] if runner.info.saved_states else [0, 256 - block, 256, 0]
        assert [cached for _, cached, _ in runs] == hits
        return runs

    runner.step.sampler.draft = spy
    return rank.drive(runner, script)


def check_drafts(runs, reference):
    for ids, _, seen in runs:
        assert len(seen) >= 2 * DRAFTS
        for start in range(0, 2 * DRAFTS, DRAFTS):  # After the prefill, and after a decode step.
            positions, logits, drafts = zip(*seen[start : start + DRAFTS], strict=True)
            want = reference(ids[: positions[0] + 2], drafts)
            assert (torch.stack(logits) - want).abs().max() < TOLERANCE


@pytest.mark.parametrize(("tp", "dcp"), [(1, 1), (2, 2)])
def test_every_draft_matches_a_plain_reference_after_chunks_and_cache_hits(tiny, tp, dcp):
    check_drafts(on_ranks(tp, record_drafts, tiny, dcp), PlainGLM(tiny).draft_logits)


def test_the_drafts_that_follow_accepted_ones_match_a_plain_reference(draftable):
    runs = on_ranks(1, record_drafts, draftable, 1)
    gains = [seen[DRAFTS][0] - seen[0][0] for _, _, seen in runs]
    assert max(gains) > 1
    check_drafts(runs, PlainGLM(draftable).draft_logits)


@pytest.mark.parametrize("tp", [1, pytest.param(4, marks=pytest.mark.long)])
@pytest.mark.parametrize("family", DRAFTING)
def test_each_familys_drafts_match_its_layer_in_transformers(tmp_path, family, tp):
    model = tiny_model(tmp_path, family)
    check_drafts(on_ranks(tp, record_drafts, model, 1)[::2], functools.partial(oracle_draft_logits, model))


@pytest.mark.long
@pytest.mark.parametrize(("tp", "dcp"), [(1, 1), (4, 2)])
def test_pooled_drafts_that_reuse_their_keys_match_transformers(tmp_path, tp, dcp):
    """As in GLM-5.3-Flash's own config. The third run starts from a cache hit."""
    model = tiny_model(tmp_path, "glm5_next", index_share_for_mtp_iteration=True)
    check_drafts(on_ranks(tp, record_drafts, model, dcp)[2:], functools.partial(oracle_draft_logits, model))


def test_the_plain_reference_matches_transformers(tiny):
    plain, ids = PlainGLM(tiny), prompt(100, 0)
    assert (plain.logits(plain.states(ids)).log_softmax(-1) - oracle_logprobs(tiny, ids)).abs().max() < TOLERANCE


def test_tokens_are_the_same_for_any_number_of_drafts(draftable):
    samplings = [
        Sampling(temperature=0),
        Sampling(seed=3),
        Sampling(seed=4, temperature=2, top_k=20, top_p=0.9),
        Sampling(temperature=0, frequency_penalty=2, min_tokens=24),
    ]
    requests = [Request(str(n), prompt(50 + n, n), 24, sampling) for n, sampling in enumerate(samplings)]
    plain, _ = on_ranks(1, generate, draftable, 0, requests)
    for drafts in range(1, 6):
        outputs, stats = on_ranks(1, generate, draftable, drafts, requests)
        assert [output.tokens for output in outputs] == [output.tokens for output in plain]
        assert 0 < stats.accepted_by_position[-1] < stats.drafts


@pytest.mark.parametrize("family", DRAFTING)
def test_each_familys_greedy_output_is_the_same_with_drafts_accepted_and_rejected(tmp_path, family):
    model = tiny_model(tmp_path, family, draftable=True)
    requests = [Request(str(n), prompt(14 + n, n), 20, Sampling(temperature=0), logprobs=0) for n in range(4)]
    (plain, _), (drafted, stats) = (on_ranks(1, generate, model, drafts, requests) for drafts in (0, 3))
    assert_same(drafted, plain, tolerance=1e-4)
    assert 0 < stats.accepted_by_position[2] < stats.accepted_by_position[0] < stats.drafts


@pytest.mark.long
def test_pooled_drafts_that_reuse_their_keys_change_no_token(tmp_path):
    model = tiny_model(tmp_path, "glm5_next", draftable=True, index_share_for_mtp_iteration=True)
    requests = [Request(str(n), prompt(30 + n, n), 20, Sampling(temperature=0), logprobs=0) for n in range(4)]
    (plain, _), (drafted, stats) = (on_ranks(1, generate, model, drafts, requests) for drafts in (0, 7))
    assert_same(drafted, plain, tolerance=1e-4)
    assert 0 < stats.accepted_by_position[2] < stats.drafts


def resume(rank, model, requests):
    """Also returns where each admission of a request with generated tokens began its prefill."""
    sizes = dict(max_model_len=240, kv_cache_tokens=320, max_num_batched_tokens=48)
    runner, starts = rank.runner(model, num_speculative_tokens=3, **sizes), []
    launch = runner.launch

    def spy(plan):
        resumed = {admission.slot for admission in plan.admissions if admission.request.generated}
        starts.extend(chunk.start for chunk in plan.chunks if chunk.slot in resumed)
        launch(plan)

    runner.launch = spy
    return rank.drive(runner, lambda rank: rank.generate(requests)), starts


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen3_5_text", pytest.param("glm5_next", marks=pytest.mark.long)])
def test_a_preempted_request_resumes_through_a_cache_hit(draftable, tmp_path, family):
    model = tiny_model(tmp_path, family, draftable=True) if family in DRAFTING else draftable
    samplings = [Sampling(temperature=0), Sampling(seed=1, frequency_penalty=0.5, top_p=0.9)] * 2
    requests = [Request(str(n), [*prompt(100 + n, 0), n], 30, s, logprobs=0) for n, s in enumerate(samplings)]
    outputs, starts = on_ranks(1, resume, model, requests)
    assert starts and min(starts) > 0
    assert_same(outputs, on_ranks(1, generate, model, 0, requests)[0])


def test_a_stop_token_inside_an_accepted_run_ends_tokens_and_logprobs_there(draftable):
    def ask(name, stops=()):
        return Request(name, prompt(20, 1), 12, Sampling(temperature=0), stop_token_ids=stops, logprobs=0)

    ((whole,), _) = on_ranks(1, generate, draftable, 3, [ask("whole")])
    outputs, stats = on_ranks(1, generate, draftable, 3, [ask(str(n), (t,)) for n, t in enumerate(whole.tokens)])
    for token, output in zip(whole.tokens, outputs, strict=True):
        assert output.tokens == whole.tokens[: whole.tokens.index(token) + 1]
        assert output.finish == "stop" and len(output.logprobs) == len(output.tokens)
    assert stats.accepted_by_position[-1] > 0


def test_sampled_tokens_follow_the_models_distribution_under_drafts(short):
    """Chi-squared on the first token, which prefill samples, and on the second, which a verify pass does."""
    ids, count = prompt(3, 0), 1500
    requests = [Request(str(n), ids, 2, Sampling(seed=n, temperature=0.7, top_k=4)) for n in range(count)]
    sizes = dict(max_num_seqs=250, max_num_batched_tokens=4000, kv_cache_tokens=16384)
    outputs, _ = on_ranks(1, lambda rank: generate(rank, short, 1, requests, **sizes))
    seen, expected = Counter(tuple(output.tokens) for output in outputs), {}

    def choices(ids):
        top = oracle_logprobs(short, ids)[-1].topk(4)
        return zip(top.indices.tolist(), (top.values / 0.7).softmax(0).tolist(), strict=True)

    for first, p in choices(ids):
        expected |= {(first, second): count * p * q for second, q in choices([*ids, first])}
    assert seen.keys() <= expected.keys()
    assert sum((seen[pair] - mean) ** 2 / mean for pair, mean in expected.items()) < 37.7  # p = 0.001, 15 degrees


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen3_5_text", pytest.param("glm5_next", marks=pytest.mark.long)])
def test_tokens_are_the_same_when_the_number_of_drafts_changes_with_every_step(draftable, tmp_path, family):
    model, rng = tiny_model(tmp_path, family, draftable=True) if family in DRAFTING else draftable, random.Random(0)
    samplings = [Sampling(temperature=0, frequency_penalty=0.1), Sampling(seed=2, top_p=0.9)]
    requests = [Request(str(n), prompt(50 + n, n), 30, s, logprobs=0) for n, s in enumerate(samplings)]
    with patch.object(DraftTuner, "choose", lambda *_: rng.choice([1, 3, 5])):
        outputs, stats = on_ranks(1, generate, model, "auto", requests)
    assert_same(outputs, on_ranks(1, generate, model, 0, requests)[0], tolerance=1e-4)
    assert stats.drafts < stats.draft_tokens < 5 * stats.drafts and stats.accepted_by_position[1] > 0


@pytest.mark.parametrize("length", [1, 3, 4])
def test_a_benchmark_can_pin_the_accepted_length(tiny, length, caplog):
    request = Request("a", prompt(9, 0), 1 + 4 * length, Sampling(seed=0))
    _, stats = on_ranks(1, lambda rank: generate(rank, tiny, 3, [request], benchmark_accepted_length=length))
    assert stats.accepted_by_position == [4 * (position < length - 1) for position in range(3)]
    assert "OUTPUTS ARE WRONG" in caplog.text
