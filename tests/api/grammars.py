"""A request's grammar, held against llguidance's matcher."""

from functools import cache

from llguidance import LLMatcher, LLTokenizer

from tests.api.scripted import END


@cache
def _vocabulary(tokenizer):
    return LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id(END), slices=[])


def matcher(api, refusable=False, **fields):
    """At the start of a chat's grammar. `refusable`: a 400 gives None."""
    reply = api.chat(max_tokens=1, **fields)
    if refusable and reply.status == 400:
        return None
    assert reply.status == 200, reply.body
    return LLMatcher(_vocabulary(api.tokenizer), api.request.sampling.grammar, log_level=0)


def takes(api, start, said):
    """Whether the grammar lets the model say this text, or these tokens, one by one and then end."""
    tokens = api.tokenizer.encode(said).ids if isinstance(said, str) else said
    state = start.deep_copy()
    return all(
        state.compute_logit_bias()[token] and state.consume_token(token)
        for token in [*tokens, api.tokenizer.token_to_id(END)]
    )


def allowed(api, texts, **fields):
    """Those of `texts` that the request's grammar lets the model say."""
    start = matcher(api, **fields)
    return [text for text in texts if takes(api, start, text)]


def random_answer(start, rng, weights=None):
    """Tokens that the grammar allows, up to its end. `weights` favours some, by id."""
    state, tokens = start.deep_copy(), []
    while not state.is_stopped():
        options = [token for token, bias in enumerate(state.compute_logit_bias()) if bias]
        tokens += rng.choices(options, [(weights or {}).get(token, 1) for token in options])
        assert state.consume_token(tokens[-1]), state.get_error()
    return tokens
