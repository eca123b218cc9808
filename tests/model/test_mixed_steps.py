"""Prompt rows and decoding requests in one step give what the same work gives in two."""

import pytest

from tests.checkpoints import tiny_model
from tests.mixed_steps import CONSTRAINED, PROMPT_TOKENS, SCORED, STEPS, mixed_and_apart
from tests.ranks import on_ranks


def values(logprobs):
    return [value for logprob in logprobs for value in (logprob.value, *logprob.top_values)]


@pytest.mark.parametrize(
    ("family", "tp", "dcp"),
    [
        ("glm_moe_dsa", 1, 1),
        ("glm_moe_dsa", 2, 2),
        pytest.param("glm_moe_dsa", 4, 2, marks=pytest.mark.long),
        ("qwen3_5_text", 1, 1),
        ("glm5_next", 1, 1),
        pytest.param("glm5_next", 4, 2, marks=pytest.mark.long),
        pytest.param("glm4_moe", 4, 2, marks=pytest.mark.long),
        pytest.param("deepseek_v3", 2, 2, marks=pytest.mark.long),
    ],
)
def test_a_mixed_step_gives_the_tokens_drafts_and_logprobs_of_two_steps(draftable, tmp_path, family, tp, dcp):
    model = draftable if family == "glm_moe_dsa" else tiny_model(tmp_path, family, draftable=True)
    mixed, apart = on_ranks(tp, mixed_and_apart, model, dcp)

    scores = 0
    for (decoding, chunks), got_step, want_step in zip(STEPS, mixed, apart, strict=True):
        for slot, got, want in zip([*decoding, *chunks], got_step, want_step, strict=True):
            assert (got.tokens, got.error) == (want.tokens, None)
            assert not got.tokens or got.drafts == want.drafts
            assert len(got.logprobs) == len(got.tokens)
            assert values(got.logprobs + got.prompt_logprobs) == pytest.approx(
                values(want.logprobs + want.prompt_logprobs), abs=1e-4
            )
            assert slot not in CONSTRAINED or all(token % 2 == 0 for token in got.tokens)
            scores += len(got.prompt_logprobs)
    assert scores == PROMPT_TOKENS[SCORED] - 1
    assert any(len(result.tokens) > 1 for step in mixed[1:-1] for result in step), "no draft was accepted"
