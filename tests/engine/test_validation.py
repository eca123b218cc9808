import pytest

from braid.engine.validation import check_request
from braid.protocol import Request, Sampling


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request("a", [], 1), "empty"),
        (Request("a", [1] * 100, 1), "maximum context length is 100"),
        (Request("a", [5], 1), "prompt has a token id outside"),
        (Request("a", [-1], 1), "prompt has a token id outside"),
        (Request("a", [1], 0), "max_tokens"),
        (Request("a", [1], 1, logprobs=500000), "logprobs"),
        (Request("a", [1], 1, Sampling(temperature=float("nan"))), "temperature"),
        (Request("a", [1], 1, Sampling(logit_bias={9: 1.0})), "logit_bias"),
        (Request("a", [1], 1, Sampling(allowed_token_ids=())), "allowed_token_ids"),
        (Request("a", [1], 1, Sampling(bad_words=((),))), "bad_words"),
    ],
)
def test_a_bad_request_is_refused_by_name(request_, cause):
    with pytest.raises(ValueError, match=cause):
        check_request(request_, vocab_size=5, max_model_len=100)
