"""A request's grammar, held against llguidance's matcher."""

from llguidance import LLMatcher, LLTokenizer

from tests.api.scripted import END


def matcher(api, **fields):
    reply = api.chat(max_tokens=1, **fields)
    assert reply.status == 200, reply.body
    vocabulary = LLTokenizer(api.tokenizer.to_str(), eos_token=api.tokenizer.token_to_id(END), slices=[])
    return LLMatcher(vocabulary, api.request.sampling.grammar, log_level=0)


def allowed(api, texts, **fields):
    """Those of `texts` that the request's grammar lets the model say, token by token and then end."""
    start, kept = matcher(api, **fields), []
    for text in texts:
        state = start.deep_copy()
        tokens = api.tokenizer.encode(text + END).ids
        if all(state.compute_logit_bias()[token] and state.consume_token(token) for token in tokens):
            kept.append(text)
    return kept


def random_answer(start, rng, weights=None):
    """Tokens that the grammar allows, up to its end. `weights` favours some, by id."""
    state, tokens = start.deep_copy(), []
    while not state.is_stopped():
        options = [token for token, bias in enumerate(state.compute_logit_bias()) if bias]
        tokens += rng.choices(options, [(weights or {}).get(token, 1) for token in options])
        assert state.consume_token(tokens[-1]), state.get_error()
    return tokens
