"""Why a turn missed the cache."""

import logging

import pytest

from braid.api import cache_misses
from tests.api.scripted import tool
from tests.api.templates import REAL_NAMES

ASK = {"x-explain-cache": "true", "x-session-id": "s"}
RULES, TASK = "Be brief. " * 20, "Find the tides. " * 20
SYSTEM, USER = {"role": "system", "content": RULES}, {"role": "user", "content": TASK}


def why(api, *messages, headers=ASK, **fields):
    reply = api.send("/v1/chat/completions", {"messages": list(messages)} | fields, headers)
    assert reply.status == 200, reply.body
    return reply.json.get("cache_explanation")


def verdict(api, *messages, **fields):
    found = why(api, *messages, **fields)
    return found["reason"], found["matched_tokens"], found["diverged_in"]


def test_each_reason(make_api):
    api, backend = (api := make_api()), api.backend
    api.say("Hm</think>" + "Soon. " * 30)
    assert why(api, USER, headers={"x-session-id": "s"}) is None
    held = (len(api.request.prompt) + 3 + 180 - 1) // 64 * 64
    history = [USER, {"role": "assistant", "reasoning": "Hm", "content": "Soon. " * 30}, USER]
    backend.cached = held
    assert verdict(api, *history) == ("hit", held, None)
    whole = (len(api.request.prompt) - 1) // 64 * 64
    assert verdict(api, *history) == ("evicted", whole, None)
    backend.replica = "b"
    assert verdict(api, *history) == ("other_replica", whole, None)
    backend.cached = 320
    history[1] = {"role": "assistant", "content": "Soon. " * 30}
    assert verdict(api, *history) == ("diverged", 320, "messages[1]")
    assert verdict(api, *history, prompt_logprobs=0) == ("not_cached", None, None)
    assert verdict(make_api(enable_prefix_caching=False), USER) == ("not_cached", None, None)
    assert verdict(api, *history, headers={"x-explain-cache": "1"}) == ("unknown", None, None)


def test_a_recurrent_model_is_not_blamed_for_the_states_that_it_never_saves(api):
    api.backend.saved_states, api.backend.cached = 4, 320
    api.say("</think>" + TASK)
    why(api, USER)
    assert verdict(api, USER, {"role": "assistant", "content": TASK}, USER) == ("hit", 640, None)
    api.backend.cached = 0
    assert verdict(api, USER, USER) == ("diverged", 320, "messages[1]")
    assert verdict(api, USER, USER)[0] == "evicted"


@pytest.mark.parametrize("family", ["glm", "plain", *REAL_NAMES])
def test_any_edit_is_traced_to_its_message(make_api, family):
    api, tools = make_api(family), [tool("f", a="string")]
    made = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "same"}'}}]}
    history = [SYSTEM, USER, made, *[{"role": "tool", "content": "same"}] * 2]
    history += [{"role": "assistant", "content": "same"}, {"role": "user", "content": "same"}]

    def place(edited, **fields):
        why(api, *history, max_tokens=1, tools=tools, **fields)
        return why(api, *edited, max_tokens=1, tools=tools, **fields)["diverged_in"]

    for number, message in enumerate(history):
        text = message.get("content", "same")
        for content in ("X" + text, text + "X", text[:-2]):
            edited = [*history[:number], message | {"content": content}, *history[number + 1 :]]
            assert place(edited) == f"messages[{number}]"
    other = made | {"tool_calls": [{"function": {"name": "f", "arguments": '{"a": "sane"}'}}]}
    assert place([SYSTEM, USER, other, *history[3:]]) == "messages[2]"
    assert place([*history[:-1], {"role": "user", "content": "sane"}], truncate_prompt_tokens=99) == "messages[6]"
    why(api, *history, tools=tools)
    assert why(api, *history, tools=[tool("g")])["diverged_in"] == ("messages[0]" if family == "plain" else "preamble")


def test_what_the_template_changes_by_itself_is_traced_too(make_api):
    api, history = make_api("GLM-5.2"), [USER, {"role": "assistant", "reasoning": "Hm", "content": "Hi"}]
    api.say("Hm</think>Hi")
    why(api, USER)
    assert why(api, *history, USER)["diverged_in"] == "messages[1]"  # A new question clears earlier reasoning.
    assert why(api, *history, USER, reasoning_effort="high")["diverged_in"] == "preamble"


def test_a_switch_of_thinking_is_in_the_generation_prompt(api):
    why(api, USER)
    assert why(api, USER, reasoning_effort="none")["diverged_in"] == "generation_prompt"


@pytest.mark.parametrize("stream", [False, True])
def test_each_dialect_names_the_place_in_its_own_body(api, stream):
    def place(path, body):
        reply = api.send(path, body | {"stream": stream}, ASK)
        if not stream:
            return reply.json["cache_explanation"]["diverged_in"]
        holders = {
            "/v1/chat/completions": lambda events: [events[0]],
            "/v1/messages": lambda events: [events[0]["message"], events[-2]],
            "/v1/responses": lambda events: [events[-1]["response"]],
        }[path](reply.events)
        [found] = {holder["cache_explanation"]["diverged_in"] for holder in holders}
        return found

    def bodies(rules, result):
        used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
        results = {"role": "user", "content": [{"type": "tool_result", "content": text} for text in ("ok", result)]}
        items = [USER, {"type": "reasoning"}, {"type": "function_call", "name": "f"}]
        items.append({"type": "function_call_output", "output": result})
        return {
            "/v1/chat/completions": {"messages": [SYSTEM | {"content": rules}, USER | {"content": result}]},
            "/v1/messages": {"system": rules, "messages": [USER, used, results]},
            "/v1/responses": {"instructions": rules, "input": items},
        }

    expected = [["messages[1]", "messages[0]"], ["messages[2]", "system"], ["input[3]", "instructions"]]
    for path, places in zip(bodies("", ""), expected, strict=True):
        assert [place(path, bodies(*edit)[path]) for edit in ("aa", "ab", "bb")][1:] == places


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [USER]}),
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/messages", {"messages": [USER], "max_tokens": 9}),
        ("/v1/responses", {"input": "Hello"}),
    ],
)
def test_keys_share_cached_prefixes_only_if_they_have_one_name(make_api, tmp_path, path, body):
    (tmp_path / "keys").write_text("old # ci\nnew # ci\nother # docs\nunnamed\n")
    api = make_api(api_key_file=str(tmp_path / "keys"))

    def salt(key, **fields):
        assert api.send(path, body | fields, {"x-api-key": key}).status == 200
        return api.request.cache_salt

    ours = salt("old")
    assert salt("new") == ours
    others = [salt("other"), salt("unnamed"), salt("new", cache_salt="x"), salt("other", cache_salt=ours)]
    assert len({ours, *others}) == 5


def test_a_caller_learns_nothing_of_another_s_turn(make_api, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "keys").write_text("ours\ntheirs")
    api, ours = make_api(api_key_file=str(tmp_path / "keys")), ASK | {"x-api-key": "ours"}
    secret = USER | {"content": TASK + "PIN 1234"}
    nothing = why(api, secret, headers=ours, cache_salt="salt")
    assert why(api, secret, headers=ASK | {"x-api-key": "theirs"}, cache_salt="salt") == nothing
    assert why(api, secret, headers=ours) == why(api, secret, headers=ours, cache_salt="other") == nothing
    assert why(api, secret, headers=ours | {"x-session-id": "t"}, cache_salt="salt") == nothing

    def after_the_secret(*guesses, **fields):
        why(api, secret, headers=ours)
        return [why(api, USER | {"content": TASK + guess}, USER, headers=ours, **fields) for guess in guesses]

    # Even with the same key, salt and session, a nearer guess looks no better, and a second meets only the first.
    assert after_the_secret("PIN 123") == after_the_secret("PIN 9") == after_the_secret("X")
    assert after_the_secret("X", "PIN 1234")[1] == after_the_secret("X", "PIN 9999")[1]
    cut = {"truncate_prompt_tokens": 1 + len(TASK) + 5, "truncation_side": "right"}
    assert after_the_secret("PIN 1", **cut) == after_the_secret("PIN 9", **cut)
    assert "messages[0]" in caplog.text and "PIN" not in caplog.text


def test_the_oldest_sessions_are_forgotten(make_api, monkeypatch):
    monkeypatch.setattr(cache_misses, "KEPT_TOKENS", 2000)  # Three turns.
    api = make_api()

    def known(name):
        return why(api, USER, session_id=name)["reason"] != "unknown"

    assert [known(name) for name in "abcabcdbca"] == [False] * 3 + [True] * 3 + [False, True, True, False]
