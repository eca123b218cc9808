"""Messages and Responses on the wire."""

import json
import random

import pytest

from tests.api.dialects import CODEX_TOOLS, READ, SCHEMA, USER, message, response, without_ids
from tests.api.scripted import call


def test_a_message_holds_thinking_text_and_calls(api):
    api.say("hm</think>Sure." + call("read", path="a") + call("read") + "Done.", runs=[3])
    api.backend.cached = 5
    reply = message(api, tools=[READ])
    assert without_ids(reply["content"]) == [
        {"type": "thinking", "thinking": "hm", "signature": "braid"},
        {"type": "text", "text": "Sure."},
        {"type": "tool_use", "name": "read", "input": {"path": "a"}},
        {"type": "tool_use", "name": "read", "input": {}},
        {"type": "text", "text": "Done."},
    ]
    usage = reply["usage"]
    assert reply["stop_reason"] == "tool_use" and usage["cache_read_input_tokens"] == 5
    assert usage["input_tokens"] + 5 + usage["cache_creation_input_tokens"] == len(api.request.prompt)


def test_why_a_message_stops(api):
    api.say("</think>one two")
    assert message(api)["stop_reason"] == "end_turn"
    stopped = message(api, stop_sequences=[" t"])
    assert (stopped["stop_reason"], stopped["stop_sequence"], stopped["content"][0]["text"]) == (
        "stop_sequence",
        " t",
        "one",
    )
    api.say("</think>" + call("read", path="/etc/hosts"))
    assert message(api, tools=[READ], tool_choice={"type": "tool", "name": "read"})["stop_reason"] == "tool_use"
    cut = message(api, tools=[READ], max_tokens=17)
    assert (cut["stop_reason"], cut["content"][0]["input"]) == ("max_tokens", {})


def test_anthropic_fields_become_the_same_request_as_openai_s(api):
    def same(anthropic, openai):
        assert api.send("/v1/messages", {"messages": [USER], "seed": 1} | anthropic).status == 200
        first = api.request
        assert api.chat(seed=1, **openai).status == 200
        assert (first.prompt, first.sampling) == (api.request.prompt, api.request.sampling)

    tools = [{"function": {"name": "read", "parameters": SCHEMA}}]
    same({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, {"reasoning_effort": "none"})
    same({"thinking": {"type": "enabled", "budget_tokens": 0}, "top_k": 3}, {"thinking_token_budget": 0, "top_k": 3})
    same({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"guided_json": SCHEMA})
    same(
        {"tools": [READ], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
    )
    blocks = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Hi"}]
    failed = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [{"type": "text", "text": "no"}]}
    same(
        {"messages": [USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": [failed]}]},
        {"messages": [USER, {"role": "assistant", "content": "Hi"}, {"role": "tool", "content": "Error:\nno"}]},
    )


def test_messages_errors_have_anthropic_s_shape(make_api):
    api, long = make_api(max_model_len=40), [{"role": "user", "content": "x" * 97}]
    error = {"type": "invalid_request_error", "message": "prompt is too long: 100 tokens > 39 maximum"}
    assert api.send("/v1/messages", {"messages": long, "stream": True}).json == {"type": "error", "error": error}
    assert api.send("/v1/messages/count_tokens", {"messages": long}).json == {"input_tokens": 100}
    for fields, kind, word in [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "web_search"),
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, "invalid_request_error", "stored state"),
        ({"model": "other"}, "not_found_error", "other"),
    ]:
        error = api.send("/v1/messages", {"messages": [USER]} | fields).json["error"]
        assert error["type"] == kind and word in error["message"]


def test_codex_gets_calls_back_in_the_kind_it_declared(api):
    patch = '*** Begin "x"\n+\\n 😀\t'
    said = "hm</think>Sure." + call("read", path="a") + call("patch", input=patch) + call("mcp__fs__read")
    api.say(said, runs=[2])
    api.backend.cached = 3
    fields = dict(tools=CODEX_TOOLS, instructions="Be brief.", store=False, include=["reasoning.encrypted_content"])
    fields |= dict(prompt_cache_key="k", text={"verbosity": "low"}, reasoning={"effort": "high", "summary": "auto"})
    reply = response(api, input=[USER], **fields)
    first = api.prompt
    assert "web_search" not in first and "start: DIFF" in first
    assert [tool["type"] for tool in reply["tools"]] == ["function", "custom", "namespace"]
    assert (api.request.session_id, api.request.cache_salt) == ("k", "")
    assert [item["type"] for item in reply["output"][:2]] == ["reasoning", "message"]
    assert [without_ids(item) | {"status": None} for item in reply["output"][2:]] == [
        {"type": "function_call", "name": "read", "arguments": '{"path": "a"}', "status": None},
        {"type": "custom_tool_call", "name": "patch", "input": patch, "status": None},
        {"type": "function_call", "name": "read", "namespace": "mcp__fs", "arguments": "{}", "status": None},
    ]
    assert reply["usage"]["input_tokens_details"] == {"cached_tokens": 3, "cache_write_tokens": 0}

    results = [
        {"type": item["type"] + "_output", "call_id": item["call_id"], "output": [{"type": "input_text", "text": "ok"}]}
        for item in reply["output"][2:]
    ]
    late = {"role": "developer", "content": [{"type": "input_text", "text": "Careful"}]}
    for items in (reply["output"], without_ids(reply["output"])):
        response(api, input=[USER, *items, *results, late], **fields)
        assert api.prompt == first + said + "<|observation|>ok" * 3 + "<|system|>Careful<|assistant|><think>"


def test_a_custom_input_is_unescaped_however_it_is_split(make_api):
    api, rng = make_api("qwen3"), random.Random(0)
    for _ in range(20):
        text = "".join(rng.choices(["a", "\\", '"', "\n", "😀", "é", "\\u", "}"], k=8))
        written = json.dumps({"name": "patch", "arguments": {rng.choice(["input", "input", "text"]): text}})
        api.say(f"<tool_call>\n{written}\n</tool_call>", runs=[rng.randint(1, 5)])
        assert response(api, tools=CODEX_TOOLS)["output"][0]["input"] == text


@pytest.mark.parametrize(
    "said", ["a long thought" * 3, "</think>" + call("read", path="x" * 30), "</think>" + call("patch", input="x" * 30)]
)
def test_a_response_that_runs_out_of_tokens_is_incomplete(api, said):
    api.say(said)
    reply = response(api, tools=CODEX_TOOLS, max_output_tokens=20)
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert reply["output"][-1]["status"] == "incomplete" and not reply["output"][-1].get("arguments", "").endswith("}")


def test_responses_errors(make_api):
    api = make_api(max_model_len=40)
    failed = api.send("/v1/responses", {"input": "x" * 50, "stream": True}).events[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    for fields in (
        {"input": "x" * 50},
        {"input": []},
        {"input": [{"type": "item_reference", "id": "x"}]},
        {"previous_response_id": "resp_1"},
        {"truncation": "auto"},
        {"text": {"format": {"type": "json_schema", "name": "x"}}},
    ):
        assert api.send("/v1/responses", {"input": "Hi"} | fields).status == 400
    assert not api.backend.requests


def test_a_message_that_fills_the_context_says_so(make_api):
    api = make_api(max_model_len=20)
    api.say("a" * 50)
    assert message(api)["stop_reason"] == "model_context_window_exceeded"
    assert message(api, max_tokens=api.request.max_tokens)["stop_reason"] == "max_tokens"


def test_a_response_repeats_the_settings_that_were_used(api):
    form = {"type": "json_schema", "name": "n", "schema": SCHEMA}
    reply = response(api, text={"format": form}, temperature=0.5, prompt_cache_key="k", reasoning={"effort": "low"})
    assert (reply["temperature"], reply["top_p"], reply["presence_penalty"], reply["top_logprobs"]) == (0.5, 0.95, 0, 0)
    assert reply["text"] == {"format": form | {"description": "", "strict": False}}
    assert (reply["reasoning"]["effort"], reply["prompt_cache_key"], reply["background"]) == ("low", "k", False)
    assert reply["completed_at"] >= reply["created_at"] and reply["previous_response_id"] is None
