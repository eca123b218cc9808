"""Llama 3's tool calls, which are plain JSON."""

import pytest

from tests.api.dialects import USER
from tests.api.grammars import allowed
from tests.api.scripted import tool

READ = tool("read", path="string")
CALL = '{"name": "read", "parameters": {"path": "a"}}'
MADE = ("read", '{"path": "a"}')


@pytest.fixture
def api(make_api):
    return make_api("llama3")


@pytest.mark.parametrize(
    ("said", "content", "count"),
    [
        (CALL, "", 1),
        ("<|system|>" + CALL, "", 1),  # A special token, as <|python_tag|> is.
        (CALL.replace("{", '{"type": "function", ', 1), "", 1),
        (f"Let me look.\n\n{CALL}; {CALL}\n{CALL}", "Let me look.", 3),
    ],
)
def test_calls_are_found(api, said, content, count):
    for size in (1, 99):
        api.say(said, runs=[size])
        answer = api.answer(tools=[READ])
        assert (answer.content, answer.calls, answer.finish) == (content, [MADE] * count, "tool_calls")


@pytest.mark.parametrize(
    "text", ['{"name": "read", "age": 3}', CALL.replace("read", "other"), '{"name": 1} or {"name"']
)
def test_other_json_is_text(api, text):
    api.say(text)
    assert (api.answer(tools=[READ]).content, api.answer(tools=[READ], max_tokens=len(text)).content) == (text, text)


def test_a_call_that_was_cut_short_stays_open(api):
    api.say(CALL)
    answer = api.answer(tools=[READ], max_tokens=len(CALL) - 3)
    assert (answer.calls, answer.finish) == ([("read", '{"path": "a')], "length")


def test_the_next_prompt_extends_the_call(api):
    api.say(CALL)
    turn, first = api.chat(tools=[READ]).json["choices"][0]["message"], api.prompt
    assert api.chat(messages=[USER, turn, {"role": "tool", "content": "ok"}], tools=[READ]).status == 200
    assert api.prompt.startswith(first + CALL)


def test_a_turn_of_text_and_several_calls_is_shown_as_several_turns(api):
    calls = [{"id": name, "function": {"name": "read", "arguments": {"path": name}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    assert (
        api.chat(messages=[USER, {"role": "assistant", "content": "So", "tool_calls": calls}, *results]).status == 200
    )
    turns = [turn.removesuffix("<|im_end|>").partition("\n")[2] for turn in api.prompt.split("<|im_start|>")]
    assert turns[2:-1] == ["So", CALL, "A", CALL.replace('"a"', '"b"'), "B"]
    assert api.chat(messages=[{"role": "system", "content": "Read"}], tools=[READ]).status == 200


def test_grammars_hold_calls_to_their_schemas(api):
    texts = [CALL, f"{CALL}; {CALL}", "Hi", CALL.replace('"a"', "1")]
    assert allowed(api, texts, tools=[READ], tool_choice="required") == texts[:2]
    assert allowed(api, texts, tools=[tool("read", strict=True, path="string")]) == texts[:3]
    both = dict(tools=[READ], response_format={"type": "json_object"})
    assert "not supported" in api.chat(**both).json["error"]["message"]
    api.say(CALL)
    assert api.answer(**both, tool_choice="required").calls == [MADE]
