"""Sampling fields, stopping, scoring and the small routes."""

import asyncio
import random

import pytest

from braid.config import Config, ConfigError
from braid.protocol import Profile, ResetPrefixCache, Sampling
from tests.api.scripted import END, tool


def complete(api, prompt="Hello", **fields):
    return api.send("/v1/completions", {"prompt": prompt} | fields)


def text_of(api, **fields):
    """(text, finish reason, stop reason), after checking that a stream carries the same."""
    choice = complete(api, **fields).json["choices"][0]
    chunks = [event["choices"][0] for event in complete(api, stream=True, **fields).events[:-1]]
    whole = (choice["text"], choice["finish_reason"], choice["stop_reason"])
    assert ("".join(chunk["text"] for chunk in chunks), chunks[-1]["finish_reason"], chunks[-1]["stop_reason"]) == whole
    return whole


def test_every_sampling_field_reaches_the_engine(api):
    plain = dict(
        top_k=5, top_p=0.5, min_p=0.1, seed=-7, presence_penalty=1, frequency_penalty=-2, repetition_penalty=1.5
    )
    other = dict(temperature=0.001, logit_bias={"3": 500}, allowed_token_ids=[4, 3], bad_words=["ab"], min_tokens=2)
    headers = {"X-Vllm-Priority": "-3", "X-Session-ID": "s", "X-Request-Id": "trace-1"}
    reply = api.send(
        "/v1/completions?x=1", {"prompt": [1, 2], "cache_salt": "k", "unknown": 1} | plain | other, headers
    )
    words = tuple(tuple(api.tokenizer.encode(word).ids) for word in ("ab", " ab"))
    expected = dict(temperature=0.01, logit_bias={3: 100}, allowed_token_ids=(3, 4), bad_words=words, min_tokens=2)
    request = api.request
    assert request.sampling == Sampling(**plain, **expected)
    assert (request.prompt, request.max_tokens, request.priority) == ([1, 2], 16, -3)
    assert (request.session_id, request.cache_salt) == ("s", "k")
    assert (reply.json["id"], reply.headers["x-request-id"]) == ("cmpl-trace-1", "trace-1")
    assert api.request.id == "trace-1-0"  # The name under which a lost replica's requests are logged.
    for top_k in (-1, 0, 10**6):
        complete(api, top_k=top_k)
        assert api.request.sampling.top_k == 0


def test_defaults_come_from_the_operator_then_the_model(make_api):
    api = make_api(override_generation_config={"temperature": 0.5, "max_new_tokens": 9})
    api.chat(temperature=None, stop=None, stream=None, n=None, tools=None)
    assert (api.request.sampling.temperature, api.request.sampling.top_p, api.request.max_tokens) == (0.5, 0.95, 9)
    api.chat(temperature=0, top_p=1, max_tokens=20, max_completion_tokens=30)
    assert (api.request.sampling.temperature, api.request.sampling.top_p, api.request.max_tokens) == (0, 1, 30)
    with pytest.raises(ConfigError, match="temperature"):
        make_api(override_generation_config={"temperature": 3})


def test_choices_are_numbered_by_prompt_and_each_has_its_own_seed(api):
    api.backend.cached = 1
    reply = complete(api, [[1, 2], [3, 4, 5]], n=3, seed=2**63 - 1, echo=True).json
    starts = [api.tokenizer.decode(prompt) + "Hi" for prompt in ([1, 2], [3, 4, 5]) for _ in range(3)]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(starts))
    assert reply["usage"] | {"completion_tokens_details": 0} == dict(
        prompt_tokens=5,
        completion_tokens=18,
        total_tokens=23,
        prompt_tokens_details={"cached_tokens": 2},
        completion_tokens_details=0,
    )
    seeds = {request.sampling.seed for request in api.backend.requests}
    assert len(seeds) == 3 and 2**63 - 1 in seeds and all(-(2**63) <= seed < 2**63 for seed in seeds)
    api.backend.requests.clear()
    chunks = [event["choices"][0] for _ in range(2) for event in api.chat(n=2, stream=True).events[:-1]]
    assert len({request.sampling.seed for request in api.backend.requests}) == 4
    assert [chunk["index"] for chunk in chunks if "role" in chunk["delta"]] == [0, 1, 0, 1]


def test_the_context_clamps_the_answer_and_refuses_only_the_prompt(make_api):
    api = make_api(max_model_len=10)
    assert complete(api, [1] * 9, max_tokens=500).status == 200 and api.request.max_tokens == 1
    error = complete(api, [1] * 10).json["error"]
    assert error["message"].startswith("This model's maximum context length is 10 tokens")
    assert error["code"] == "context_length_exceeded"
    prompt = list(range(20))
    for fields, kept in [
        (dict(truncate_prompt_tokens=3), [17, 18, 19]),
        (dict(truncate_prompt_tokens=3, truncation_side="right"), [0, 1, 2]),
        (dict(truncate_prompt_tokens=-1, max_tokens=8), [18, 19]),
    ]:
        assert complete(api, prompt, **fields).status == 200 and api.request.prompt == kept


def test_stopping(api):
    api.say("one, two<|user|>. three", runs=[4])
    dot, fields = api.tokenizer.token_to_id("."), dict(max_tokens=50)
    assert text_of(api, **fields) == ("one, two. three", "stop", None)
    assert text_of(api, **fields, skip_special_tokens=False)[0] == "one, two<|user|>. three"
    assert text_of(api, **fields, stop=["wo", "e, t"]) == ("on", "stop", "e, t")
    assert text_of(api, **fields, stop="e, t", include_stop_str_in_output=True)[0] == "one, t"
    assert text_of(api, **fields, stop="e", min_tokens=5) == ("one, two. thr", "stop", "e")
    assert text_of(api, **fields, stop_token_ids=[dot]) == ("one, two", "stop", dot)
    assert text_of(api, max_tokens=4, stop=", x") == ("one,", "length", None)
    api.say("a<|observation|>b" + END + "cd")
    assert text_of(api) == ("a", "stop", None)
    assert text_of(api, ignore_eos=True, max_tokens=5) == ("abc", "length", None)
    assert api.backend.open == 0


def test_stop_strings_cut_where_a_plain_search_does(api):
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices("ab中", k=30))
        stops = ["".join(rng.choices("ab中", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 6))]
        hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        api.say(text, runs=[rng.randint(1, 6)])
        assert text_of(api, stop=stops, max_tokens=200)[0] == (text[: min(hits)[1]] if hits else text)


def test_a_stop_inside_a_run_ends_text_ids_logprobs_and_usage_there(api):
    api.say("abcdeXYZ", runs=[4])
    reply = api.chat(stop="eX", logprobs=True, return_token_ids=True, reasoning_effort="none").json
    choice = reply["choices"][0]
    assert (choice["message"]["content"], choice["token_ids"]) == ("abcd", api.tokenizer.encode("abcdeX").ids)
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == list("abcdeX")
    assert reply["usage"]["completion_tokens"] == 6 and reply["prompt_token_ids"] == api.request.prompt


def test_split_characters_join_to_the_whole_decoding(api):
    api.say("中文中文😀")
    assert api.tokenizer.token_to_id("Ńæ") in api.tokenizer.encode("中文").ids
    assert text_of(api)[0] == "中文中文😀"
    rng = random.Random(0)
    for _ in range(30):
        tokens = [*rng.choices(range(257), k=40), api.tokenizer.token_to_id("ÿ")]
        api.say([*tokens, api.tokenizer.get_vocab_size() + 1])  # The last is a padding row of the embedding.
        assert text_of(api, max_tokens=50)[0] == api.tokenizer.decode(tokens)


def test_chat_logprobs(api):
    api.say("é")
    first, second, end = api.chat(logprobs=True, top_logprobs=2).json["choices"][0]["logprobs"]["content"]
    assert bytes(first["bytes"] + second["bytes"]).decode() == "é" and end["token"] == END
    assert len(first["top_logprobs"]) == 2 and first["top_logprobs"][0]["logprob"] == first["logprob"] < 0
    events = api.chat(logprobs=True, stream=True, return_tokens_as_token_ids=True).events[1:-1]
    names = [entry["token"] for event in events for entry in event["choices"][0]["logprobs"]["content"]]
    assert names == [f"token_id:{token}" for token in api.tokenizer.encode("é" + END).ids]


def test_scoring_as_lm_eval_does_it(api):
    api.say("")
    prompts = [api.tokenizer.encode(text).ids for text in ("abc", "é!")]
    reply = complete(api, prompts, echo=True, logprobs=1, max_tokens=1, temperature=0).json
    for choice, prompt in zip(reply["choices"], prompts, strict=True):
        scores = choice["logprobs"]
        end = api.tokenizer.token_to_id(END)
        assert scores["token_logprobs"] == [None, *(-token / 1000 for token in [*prompt[1:], end])]
        assert [top and max(top.values()) for top in scores["top_logprobs"]] == scores["token_logprobs"]
    assert [choice["logprobs"]["text_offset"] for choice in reply["choices"]] == [[0, 1, 2, 3], [0, 1, 1, 2]]
    api.say("more")
    alone = complete(api, "abc", echo=True, logprobs=0, max_tokens=0).json
    assert (alone["choices"][0]["text"], alone["choices"][0]["logprobs"]["tokens"]) == ("abc", list("abc"))
    assert (alone["choices"][0]["finish_reason"], alone["usage"]["completion_tokens"]) == ("length", 0)


def test_prompt_logprobs(api):
    b = api.tokenizer.token_to_id("b")
    entries = {
        str(b): {"logprob": -b / 1000, "rank": 1, "decoded_token": "b"},
        str(b + 1): {"logprob": -b / 1000 - 1, "rank": 2, "decoded_token": "c"},
    }
    choices = complete(api, "ab", prompt_logprobs=2, n=2).json["choices"]
    assert [choice["prompt_logprobs"] for choice in choices] == [[None, entries]] * 2
    assert len(api.chat(prompt_logprobs=0).json["prompt_logprobs"]) == len(api.request.prompt)


def test_streams_as_benchmarks_read_them(api):
    api.say("abcde", runs=[1, 3])
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, done = complete(
        api, [7], stream=True, return_token_ids=True, stream_options=usage, max_tokens=5
    ).events
    assert [len(chunk["choices"][0]["token_ids"]) for chunk in chunks] == [1, 3, 1]
    assert [chunk["choices"][0].get("prompt_token_ids") for chunk in chunks] == [[7], None, None]
    assert [chunk["usage"]["completion_tokens"] for chunk in [*chunks, last]] == [1, 4, 5, 5]
    assert (last["choices"], last["usage"]["prompt_tokens_details"], done) == ([], {"cached_tokens": 0}, "[DONE]")


def test_tokenising_routes(make_api):
    api, messages = make_api(max_model_len=30), [{"role": "user", "content": "Hi"}]
    counted = api.send("/tokenize", {"messages": messages}).json
    assert counted["count"] == api.chat(messages=messages).json["usage"]["prompt_tokens"]
    assert (counted["tokens"], counted["max_model_len"]) == (api.request.prompt, 30)
    assert api.send("/detokenize", {"tokens": counted["tokens"]}).json == {"prompt": api.prompt}
    assert api.send("/tokenize", {"prompt": "a b", "return_token_strs": True}).json["token_strs"] == ["a", "Ġ", "b"]
    assert api.send("/tokenize", {"prompt": "a" * 50}).json["count"] == 50
    assert api.send("/detokenize", {"tokens": [10**6]}).status == 400


def test_models_health_and_control(make_api):
    api = make_api(served_model_name=("big", "small"))
    models = api.send("/v1/models").json["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("big", 32768), ("small", 32768)]
    assert [api.chat(model=name).json["model"] for name in ("small", None)] == ["small", "big"]
    assert api.chat(model="other").json["error"]["type"] == "NotFoundError"
    assert api.send("/metrics").body.startswith(b"vllm:") and api.send("/version").json["version"]
    controls = ["/reset_prefix_cache", "/start_profile", "/stop_profile"]
    assert [api.send(path, {}).status for path in controls] == [404] * 3

    api = make_api(enable_control_routes=True, benchmark_accepted_length=2, num_speculative_tokens=3)
    assert api.send("/v1/models").json["data"][0]["benchmark_accepted_length"] == 2
    assert [api.send(path, b"").status for path in controls] == [200] * 3
    assert api.backend.commands == [ResetPrefixCache(), Profile(on=True), Profile(on=False)]
    api.say(RuntimeError())
    assert api.send("/health_generate").status != 200
    api.backend.stepped_s_ago = 0  # For other clients, who may hold every sequence.
    assert api.send("/health_generate").status == 200
    api.backend.stepped_s_ago = 60
    api.say("Hi")
    assert [api.send(path).status for path in ("/health", "/health_generate", "/health_generate")] == [200] * 3
    assert len(api.backend.requests) == 2 and not api.backend.admitted
    api.backend.up = False
    assert [api.send(path).status for path in ("/health", "/health_generate")] == [503] * 2


def test_a_model_is_retrieved_by_its_name(make_api):
    api = make_api(served_model_name=("m", "org/big"))
    assert [api.send(f"/v1/models/{name}").json for name in ("m", "org/big")] == api.send("/v1/models").json["data"]
    for reply in (api.send("/v1/models/other"), api.chat(model="other")):
        assert (reply.status, reply.json["error"]["code"]) == (404, "model_not_found")


def test_every_response_has_one_request_id(api):
    for path in ("/v1/models", "/no/such/route"):
        assert api.send(path, None, {"x-request-id": "mine"}).headers["x-request-id"] == "mine"
        headers = api.send(path, None, {"x-request-id": "not one word"}).headers
        assert headers["x-request-id"] == headers["request-id"] and headers["request-id"].isalnum()


def test_a_chat_says_that_it_did_not_refuse(api):
    choice = api.chat(logprobs=True).json["choices"][0]
    assert choice["message"]["refusal"] is None and choice["logprobs"]["refusal"] is None


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"enable_thinking": False}, {"reasoning_effort": "none"}),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
        ({"enable_thinking": False, "chat_template_kwargs": {"thinking": True}}, {}),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, {"thinking_token_budget": 7}),
        ({"thinking_budget": 7}, {"thinking_token_budget": 7}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"seed": None, "random_seed": 5}, {"seed": 5}),
        ({"top_k": 40.0, "max_tokens": 9.0}, {"top_k": 40, "max_tokens": 9}),
        ({"max_tokens": 2**63 - 1, "top_k": 2**63 - 1, "priority": 2**63 - 1}, {}),
        ({"response_format": {"type": "json_object", "schema": {"type": "null"}}}, {"guided_json": {"type": "null"}}),
        ({"tools": [tool("f") | {"strict": True}]}, {"tools": [tool("f", strict=True)]}),
        ({"tools": [tool("f"), tool("f")]}, {"tools": [tool("f")]}),
        ({"top_p": 0}, {"top_p": 1, "top_k": 1}),
        ({"max_new_tokens": 9, "min_new_tokens": 3}, {"max_tokens": 9, "min_tokens": 3}),
        ({"regex": "a+"}, {"guided_regex": "a+"}),
        ({"ebnf": 'root ::= "a"'}, {"guided_grammar": 'root ::= "a"'}),
        ({"json_schema": '{"type": "null"}'}, {"guided_json": {"type": "null"}}),
        ({"seed": 9223372036854776000}, {"seed": 9223372036854776000 - 2**64}),
        ({"best_of": 1, "typical_p": 1.0, "separate_reasoning": True, "lora_path": "", "modalities": ["text"]}, {}),
    ],
    ids=str,
)
def test_a_switch_works_under_the_names_that_other_servers_give_it(api, theirs, ours):
    def planned(fields):
        assert api.chat(**{"seed": 1} | fields).status == 200
        return api.request.prompt, api.request.sampling, api.request.max_tokens

    assert planned(theirs) == planned(ours)


def test_other_names_for_stops_salts_and_prefills(api):
    api.say("ab.c")
    assert text_of(api, stop=".", no_stop_trim=True)[0] == "ab."
    salts = set()
    for fields in ({}, {"cache_salt": "a"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "a"}):
        api.chat(**fields)
        salts.add(api.request.cache_salt)
    assert len(salts) == 4
    for flag in ("prefix", "partial"):
        api.chat(messages=[{"role": "user", "content": "Go"}, {"role": "assistant", "content": "It is", flag: True}])
        assert api.prompt.endswith("It is")


def test_each_way_to_keep_earlier_reasoning_reaches_the_template(make_api):
    api, messages = make_api("{{ clear_thinking }} {{ preserve_thinking }}"), [{"role": "user", "content": "Go"}]
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
    for path, fields in [
        ("/v1/chat/completions", {"thinking": {"type": "enabled", "clear_thinking": False}}),
        ("/v1/chat/completions", {"preserve_thinking": True}),
        ("/v1/messages", {"context_management": {"edits": edits}}),
        ("/v1/responses", {"input": "Go", "reasoning": {"context": "all_turns"}}),
    ]:
        assert api.send(path, {"messages": messages} | fields).status == 200 and api.prompt == "False True"


def test_a_request_for_no_tokens_only_fills_the_cache(api):
    assert text_of(api, max_tokens=0) == ("", "length", None)
    reply = api.send("/v1/messages", {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 0}).json
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    reply = api.send("/v1/responses", {"input": "Go", "prompt_cache_options": {"prewarm": True}}).json
    assert (reply["output"], reply["status"], api.request.max_tokens) == ([], "completed", 1)


def test_only_the_allowed_origins_may_read_answers_in_a_browser(make_api, tmp_path):
    (tmp_path / "keys").write_text("sesame")
    ours, other = "https://chat.example.com", "https://example.org"

    def allowed(api, origin):
        asking = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        preflight = asyncio.run(api.call("/tokenize", headers=asking, method="OPTIONS"))
        replies = [
            preflight,
            *(api.send("/v1/models", None, {"origin": origin, "x-api-key": key}) for key in ("sesame", "")),
        ]
        return [reply.status for reply in replies if reply.headers.get("access-control-allow-origin") == origin]

    api = make_api(allowed_origins=ours, api_key_file=str(tmp_path / "keys"))
    assert (allowed(api, ours), allowed(api, other), allowed(make_api(), ours)) == ([200, 200, 401], [], [])
    with pytest.raises(ConfigError, match=r"allowed_origins.*without a path"):
        Config.checked(model="m", allowed_origins=[ours + "/"])
