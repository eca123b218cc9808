"""GLM-5.3-Flash's own template, which always thinks, in the three dialects."""

import json

import pytest

from tests.api.dialects import USER, message, response
from tests.api.scripted import call, tool

TIDE = tool("tide", port="string", days="integer")
ARGUMENTS = [{"port": "2", "days": 2}, {"port": "Brest\n<b>", "days": -1}]
SAID = "Two ports.</think>Looking." + "".join(call("tide", **arguments) for arguments in ARGUMENTS)
RESULTS = ["6.1", "7.4"]


@pytest.fixture
def api(make_api):
    return make_api("GLM-5.3-Flash")


def chat_turn(api):
    """Each of these gives the reasoning, the text and the calls, and a function that sends the calls' results."""
    answer, turn = api.answer(tools=[TIDE]), api.chat(tools=[TIDE]).json["choices"][0]["message"]
    assert answer.finish == "tool_calls"
    pairs = zip(turn["tool_calls"], RESULTS, strict=True)
    results = [{"role": "tool", "tool_call_id": made["id"], "content": text} for made, text in pairs]
    parsed = answer.reasoning, answer.content, [(name, json.loads(arguments)) for name, arguments in answer.calls]
    return parsed, lambda *more: api.chat(messages=[USER, turn, *results[::-1], *more], tools=[TIDE])


def messages_turn(api):
    tools = [{"name": "tide", "input_schema": TIDE["function"]["parameters"]}]
    reply = message(api, tools=tools)
    assert reply["stop_reason"] == "tool_use"
    thought, text, *calls = reply["content"]
    pairs = zip(calls, RESULTS, strict=True)
    results = [{"type": "tool_result", "tool_use_id": made["id"], "content": text} for made, text in pairs]
    history = [USER, {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results[::-1]}]
    parsed = thought["thinking"], text["text"], [(made["name"], made["input"]) for made in calls]
    return parsed, lambda *more: api.send("/v1/messages", dict(messages=[*history, *more], tools=tools))


def responses_turn(api):
    tools = [{"type": "function", **TIDE["function"]}]
    thought, text, *calls = output = response(api, tools=tools)["output"]
    pairs = zip(calls, RESULTS, strict=True)
    results = [{"type": "function_call_output", "call_id": made["call_id"], "output": text} for made, text in pairs]
    made = [(made["name"], json.loads(made["arguments"])) for made in calls]
    parsed = thought["content"][0]["text"], text["content"][0]["text"], made
    return parsed, lambda *more: api.send(
        "/v1/responses", dict(input=[USER, *output, *results[::-1], *more], tools=tools)
    )


@pytest.mark.parametrize("turn", [chat_turn, messages_turn, responses_turn])
def test_calls_are_parsed_and_later_prompts_extend_them(api, turn):
    api.say(SAID, "<|observation|>", runs=[1, 3])
    parsed, go_on = turn(api)
    assert parsed == ("Two ports.", "Looking.", [("tide", arguments) for arguments in ARGUMENTS])
    first = api.prompt
    assert first.startswith("[gMASK]<sop><|system|>Reasoning Effort: Max<|system|>\n# Tools")
    assert json.dumps(TIDE["function"]["parameters"]) in first and first.endswith("<|user|>Hello<|assistant|><think>")

    results = "<|observation|>" + "".join(f"<tool_response>{text}</tool_response>" for text in RESULTS)
    assert go_on().status == 200
    assert api.prompt == f"{first}{SAID}{results}<|assistant|><think>"
    assert go_on(USER).status == 200
    assert api.prompt == f"{first}{SAID}{results}<|user|>Hello<|assistant|><think>"


@pytest.mark.parametrize(
    ("path", "fields", "effort"),
    [
        ("chat/completions", {"reasoning_effort": "high"}, "High"),
        ("chat/completions", {"reasoning_effort": "none"}, "Low"),
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, "Low"),
        ("messages", {"output_config": {"effort": "low"}}, "Low"),
        ("messages", {"thinking": {"type": "adaptive"}}, "Max"),
        ("messages", {"thinking": {"type": "disabled"}}, "Low"),
        ("responses", {"reasoning": {"effort": "high"}}, "High"),
        ("responses", {"reasoning": {"effort": "minimal"}}, "Low"),
    ],
)
def test_asking_for_no_thinking_gets_the_least(api, path, fields, effort):
    api.say("Hm.</think>Hi")
    reply = api.send(f"/v1/{path}", {"input" if path == "responses" else "messages": [USER]} | fields)
    assert api.prompt == f"[gMASK]<sop><|system|>Reasoning Effort: {effort}<|user|>Hello<|assistant|><think>"
    assert b'"Hi"' in reply.body and b"</think>" not in reply.body
