"""Bad requests, keys, failures and hang-ups."""

import asyncio
import copy
import json
import random
import threading
import tracemalloc

import pytest

from braid.api import limits
from braid.api.backend import Unavailable
from braid.api.constraints import trial
from braid.api.dialects.chat import ChatCompletionRequest
from braid.api.dialects.completions_writer import CompletionWriter
from braid.api.dialects.schema import CompletionRequest
from braid.config import ConfigError
from braid.protocol import Output
from tests.api.dialects import CODEX_TOOLS, READ, USER
from tests.api.scripted import Reply, gathered, tool

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
ERROR_TYPES = {400: "BadRequestError", 500: "InternalServerError", 503: "OverloadedError"}
BODIES = {
    CHAT: {"messages": [USER]},
    TEXT: {"prompt": "Hi"},
    MESSAGES: {"messages": [USER]},
    RESPONSES: {"input": "Hi"},
}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_logprobs", 500000),
        ("top_logprobs", 2),
        ("temperature", 2.1),
        ("temperature", "hot"),
        ("top_p", 1.1),
        ("top_k", -2),
        ("min_p", 2),
        ("frequency_penalty", 3),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("min_tokens", 10**6),
        ("seed", 0.5),
        ("n", limits.CHOICES + 1),
        ("stop", ""),
        ("stop", ["x"] * (limits.STOPS + 1)),
        ("stop_token_ids", [10**6]),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {"1000000": 1}),
        ("allowed_token_ids", []),
        ("bad_words", [" "]),
        ("bad_words", ["x" * 40]),
        ("cache_salt", ""),
        ("stream_options", {"include_usage": True}),
        ("reasoning_effort", "SECRET"),
        ("thinking_token_budget", -2),
        ("messages", []),
        ("messages", [{"role": "SECRET"}]),
        ("messages", [{"role": "user", "content": [{"type": "text", "text": ["SECRET"]}]}]),
        ("messages", [USER] * (limits.MESSAGES + 1)),
        (
            "messages",
            [{"role": "tool", "content": [{"type": "tool_reference", "name": "f"}] * (limits.TOOL_LOADS + 1)}],
        ),
        ("tools", [tool("a b")]),
        ("tools", [tool("a"), tool("a", x="string")]),
        ("tools", [tool(f"t{number}") for number in range(limits.TOOLS + 1)]),
        ("tools", [tool("a", x={"description": "x" * limits.SCHEMA_BYTES})]),
        ("use_beam_search", True),
        ("chat_template", "SECRET"),
        ("modalities", ["text", "audio"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_value_gets_a_400_that_names_its_field(api, name, value):
    reply = api.chat(**{name: value})
    assert (reply.status, reply.json["error"]["type"]) == (400, "BadRequestError")
    assert reply.json["error"]["param"].startswith(name) and b"SECRET" not in reply.body and not api.backend.requests


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], [-1], [10**6], [1, "a"], [1, [2]], ["a", 1], [True], [1.5], ["a"] * 1025], ids=str
)
def test_a_bad_prompt_gets_a_400(api, prompt):
    assert api.send(TEXT, {"prompt": prompt}).json["error"]["param"].startswith("prompt") and not api.backend.requests


@pytest.mark.parametrize("path", BODIES)
def test_a_bad_body_is_refused_in_the_dialect_s_shape(api, monkeypatch, path):
    def nested(depth):
        lists = b"[" * (depth - 2) + b"]" * (depth - 2)
        return json.dumps(BODIES[path]).encode()[:-1] + b', "response_format": {"type": "text", "x": %b}}' % lists

    assert api.send(path, nested(limits.JSON_DEPTH)).status == 200
    for body in (b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": NaN}', nested(65), nested(10**5)):
        reply = api.send(path, body)
        assert reply.status == 400 and set(reply.json) == ({"type", "error"} if path == MESSAGES else {"error"})
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    assert api.send(path, [b" " * 60] * 2).status == api.send(path, b"{}", {"content-length": "101"}).status == 413


def test_impossible_logits_are_the_server_s_fault_unless_the_request_masks_them(api):
    api.say(Output("", finish="error", error="the logits are NaN", fault=True))
    assert [api.chat(**fields).status for fields in ({}, {"guided_regex": "a"})] == [500, 400]
    api.say(Output("", finish="error", error="the logits are NaN"))
    assert api.chat().status == 400


def test_a_nested_null_means_unset(api):
    assert api.chat(tools=[tool("f") | {"type": None}]).status == 200
    body = {"input": [USER | {"type": None}], "tools": [{"type": None, "name": "listed"}]}
    assert api.send(RESPONSES, body).status == 200 and "listed" in api.prompt


def test_max_completion_tokens_wins_even_over_zero(api):
    api.say("</think>abcdef")
    assert api.answer(max_tokens=0, max_completion_tokens=5).content == "abcd"


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("keep", [1, -1])
def test_tokenize_truncates_as_generation_does(make_api, path, keep):
    api, body = make_api(max_model_len=20), {"truncate_prompt_tokens": keep}
    body |= {"prompt": "ab" * 20} if path == TEXT else {"messages": [USER] * 9}
    assert api.send(path, body).status == 200 and api.send("/tokenize", body).json["tokens"] == api.request.prompt


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"chat_template": "x"}, "chat_template"),
        (MESSAGES, {"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        (CHAT, {"best_of": 1, "functions": [], "documents": [{"text": "x"}]}, "documents"),
        (TEXT, {"use_beam_search": False, "prompt_embeds": "AAAA"}, "prompt_embeds"),
        (CHAT, {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}, "disable_any_whitespace"),
        (TEXT, {"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "whitespace_pattern"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"separate_reasoning": False}, "separate_reasoning"),
        (CHAT, {"enable_search": True}, "enable_search"),
        (TEXT, {"stop_regex": "a+"}, "stop_regex"),
        (TEXT, {"lora_path": "adapter"}, "lora_path"),
        (TEXT, {"best_of": 3, "n": 2}, "best_of"),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        (MESSAGES, {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "output_config.task_budget"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (CHAT, {"logprob_token_ids": [1]}, "logprob_token_ids"),
        (CHAT, {"safe_prompt": True}, "safe_prompt"),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
    ],
)
def test_a_known_field_that_is_not_served_is_refused(api, path, fields, name):
    error = api.send(path, BODIES[path] | fields).json["error"]
    assert error["message"].startswith(name) if path == MESSAGES else error["param"].endswith(name)


def test_a_lone_surrogate_becomes_a_replacement_character(api):
    text, replace_lone_surrogates = "a\ud83d 😀 \ude00 \\ud83d <\ud800", "a\ufffd 😀 \ufffd \\ud83d <\ufffd"
    made = {"function": {"name": "f", "arguments": json.dumps({"k": text})}}
    messages = [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [made]}]
    assert api.chat(messages=messages).status == 200 and api.prompt.count(replace_lone_surrogates) == 2


def test_a_prompt_of_ids_may_hold_any_in_the_vocabulary_and_nothing_else(api):
    last = asyncio.run(api.backend.info()).vocab_size - 1
    assert api.send(TEXT, {"prompt": [0, last]}).status == 200 and api.request.prompt == [0, last]
    for wrong, cause in [(last + 1, "outside"), (2**32, "outside"), ("a", "mixes"), ([1], "mixes")]:
        reply = api.send(TEXT, {"prompt": [0, wrong]})
        assert reply.status == 400 and cause in reply.json["error"]["message"]
    assert len(api.backend.requests) == 1


def test_a_small_request_cannot_ask_for_a_huge_answer(api):
    body = {"prompt": [1] * 2000, "n": 128, "logprobs": 20, "max_tokens": 1}
    assert api.send(TEXT, body | {"echo": True}).status == 400 and not api.backend.requests
    assert api.send(TEXT, body).status == 200


def test_a_chat_s_prompt_logprobs_are_limited_too(api, monkeypatch):
    assert api.chat(prompt_logprobs=2, n=2).status == 200
    monkeypatch.setattr(limits, "ECHOED", 3 * len(api.request.prompt))
    assert [api.chat(prompt_logprobs=count, n=2).status for count in (2, 3)] == [200, 400]


@pytest.mark.parametrize("path", [TEXT, "/tokenize"])
def test_text_that_cannot_be_cut_is_refused_before_it_is_tokenised(api, monkeypatch, path):
    monkeypatch.setattr(limits, "UNBROKEN_BYTES", 2000)
    assert api.send(path, {"prompt": "word " * 1000 + "a" * 900}).status == 200
    assert "no gap between two words" in api.send(path, {"prompt": "a" * 2001}).json["error"]["message"]


def test_text_that_cannot_be_cut_is_an_overflow_on_which_agents_compact(api, monkeypatch):
    monkeypatch.setattr(limits, "UNBROKEN_BYTES", 2000)
    reply = api.send(MESSAGES, {"messages": [USER | {"content": "a" * 2001}]})
    assert reply.json["error"]["message"].startswith("prompt is too long")
    assert b"context_length_exceeded" in api.send(RESPONSES, {"input": "a" * 2001, "stream": True}).body


def test_all_the_sequences_of_a_request_are_admitted_at_once(api):
    assert api.send(TEXT, {"prompt": ["a", "b"], "n": 3}).status == 200
    assert api.backend.admitted == [6] + [-1] * 6 and len(api.backend.requests) == 6


def test_a_streamed_echo_is_written_off_the_event_loop(api, monkeypatch):
    threads, write = [], CompletionWriter.delta
    monkeypatch.setattr(
        CompletionWriter, "delta", lambda *args: (threads.append(threading.get_ident()), write(*args))[1]
    )
    *chunks, _ = api.send(TEXT, {"prompt": "Say ", "echo": True, "n": 2, "stream": True}).events
    texts = [chunk["choices"][0]["text"] for chunk in chunks]
    assert [thread != threading.get_ident() for thread in threads] == [text.startswith("Say ") for text in texts]
    assert texts.count("Say H") == 2


def test_a_client_that_stops_reading_holds_only_its_own_tokens(api):
    async def main():
        reading, body = asyncio.Event(), {"prompt": "a", "stream": True, "max_tokens": len(text)}
        tracemalloc.start()
        stalled = asyncio.create_task(api.call(TEXT, body, reading=reading))
        await until(lambda: api.backend.requests and not api.backend.open)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 600 * len(text) and (await api.call(TEXT, BODIES[TEXT])).status == 200 and not stalled.done()
        assert sum(api.backend.admitted) == 0
        reading.set()
        return (await stalled).events[:-1]

    api.say(text := "abcd" * 500)
    api.send(TEXT, BODIES[TEXT]), api.backend.requests.clear()
    assert "".join(chunk["choices"][0]["text"] for chunk in asyncio.run(main())) == text


def test_keys_guard_every_route_but_health(make_api, tmp_path):
    (keys := tmp_path / "keys").write_text("sesame")
    api = make_api(api_key_file=str(keys), enable_control_routes=True)
    for route in api.app.routes:
        path = route.path.replace("{name:path}", "m")
        body, is_open = None if "GET" in route.methods else b"{}", route.path.startswith("/health")
        for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}, {"x-api-key": "é"}):
            reply = api.send(path, body, headers)
            assert reply.status == (200 if is_open else 401) and b"sesam" not in reply.body
        for headers in ({"authorization": "bearer sesame"}, {"x-api-key": "sesame", "authorization": "Bearer other"}):
            assert api.send(path, body, headers).status in (200, 400)
    assert api.send(MESSAGES, {}).json["error"]["type"] == "authentication_error"


def test_keys_rotate_without_a_restart_and_fail_closed(make_api, tmp_path):
    file = tmp_path / "keys"
    with pytest.raises(ConfigError, match="api_key_file"):
        make_api(api_key_file=str(file))
    file.write_text("old\n\nnew\n")
    api = make_api(api_key_file=str(file))
    for text, statuses in [("old\n\nnew\n", [200, 200, 401]), ("\ufeffnew\r\n", [401, 200, 401]), ("\n", [503] * 3)]:
        file.write_text(text, "utf-8")
        assert [api.send("/v1/models", None, {"x-api-key": key}).status for key in ("old", "new", "")] == statuses


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fault", "status"),
    [(Unavailable("full"), 503), (Output("", finish="error", error="too big"), 400), (KeyError("SECRET"), 500)],
)
def test_a_failure_never_looks_like_a_finish(api, caplog, path, fault, status):
    for script, stream in [([fault], True), ([fault], False), (["Hi", fault], False)]:
        api.say(*script)
        reply = api.send(path, BODIES[path] | {"stream": stream})
        assert (reply.status, "retry-after" in reply.headers) == (status, status == 503)
    reply = api.send(path, BODIES[path] | {"stream": True}, {"x-request-id": "trace"})
    if path in (CHAT, TEXT):
        *chunks, error, done = reply.events
        assert (error["error"]["type"], done) == (ERROR_TYPES[status], "[DONE]")
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    else:
        assert reply.events[-1]["type"] == ("error" if path == MESSAGES else "response.failed")
    assert "SECRET" not in reply.body.decode() + caplog.text and "trace" in caplog.text
    assert api.backend.open == 0


@pytest.mark.parametrize(
    ("path", "ping"),
    [
        (CHAT, b": keep-alive"),
        (TEXT, b": keep-alive"),
        (MESSAGES, b"event: ping"),
        (RESPONSES, b"event: response.in_pr"),
    ],
)
def test_a_quiet_stream_is_kept_alive(api, monkeypatch, path, ping):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.005)

    async def main():
        reply, gate = Reply(), asyncio.Event()
        api.say(gate, "Hi")
        call = asyncio.create_task(api.call(path, BODIES[path] | {"stream": True}, reply=reply))
        await until(lambda: reply.body.count(ping) >= 3)
        gate.set()
        return (await call).events

    events = asyncio.run(main())
    assert events[-1] == "[DONE]" or (events[0]["type"], events[-1]["type"]) in (
        ("message_start", "message_stop"),
        ("response.created", "response.completed"),
    )


@pytest.mark.parametrize("said", ["", "Hi"], ids=["queued", "decoding"])
def test_clients_that_hang_up_leave_no_work_behind(api, said):
    async def main():
        api.say(said, asyncio.Event())
        gone, paths = asyncio.Event(), list(BODIES) * 75
        bodies = [BODIES[path] | {"stream": number % 3 == 0} for number, path in enumerate(paths)]
        calls = [asyncio.create_task(api.call(*pair, hang_up=gone)) for pair in zip(paths, bodies, strict=True)]
        await until(lambda: api.backend.open == 300)
        for call in calls[::2]:  # Ray Serve reports a hang-up by cancelling.
            call.cancel()
        gone.set()
        await asyncio.wait(calls)
        await until(lambda: api.backend.open == 0 and len(asyncio.all_tasks()) == 1)

    asyncio.run(main())
    api.say("Hi")
    assert api.chat().status == 200


def test_slow_grammars_delay_no_other_request(api, monkeypatch):
    known, entered, release = BODIES[CHAT] | {"guided_regex": "known"}, threading.Event(), threading.Event()
    api.send(CHAT, known)
    monkeypatch.setattr(trial, "_ask", lambda job: (entered.set(), release.wait(60), trial.Verdict())[2])

    async def main():
        slow = [asyncio.create_task(api.call(CHAT, BODIES[CHAT] | {"guided_regex": f"{i}"})) for i in range(20)]
        await until(entered.is_set)
        assert [(await api.call(CHAT, body)).status for body in (BODIES[CHAT], known)] == [200, 200]
        assert not any(call.done() for call in slow)
        release.set()
        assert {reply.status for reply in await asyncio.gather(*slow)} == {200}

    asyncio.run(main())


def test_a_small_new_grammar_passes_slow_ones(api, monkeypatch):
    waiting, release = [], threading.Event()

    def ask(job):
        if "slow" in job.grammar and job.cpu_s < trial.CPU_S:
            return trial.Verdict(trial.TOO_COMPLEX)
        if "slow" in job.grammar:
            waiting.append(job.grammar)
            release.wait(60)
        return trial.Verdict()

    async def main():
        slow = [asyncio.create_task(api.call(CHAT, BODIES[CHAT] | {"guided_regex": f"slow{i}"})) for i in range(20)]
        await until(lambda: len(waiting) >= 2)
        assert (await api.call(CHAT, BODIES[CHAT] | {"guided_regex": "new"})).status == 200
        assert not any(call.done() for call in slow)
        release.set()
        assert {reply.status for reply in await asyncio.gather(*slow)} == {200}

    monkeypatch.setattr(trial, "_ask", ask)
    asyncio.run(main())


def test_each_grammar_is_tried_once_while_there_is_room(api, make_api, monkeypatch):
    jobs, ask = [], trial._ask
    monkeypatch.setattr(trial, "QUICK_S", trial.CPU_S)
    monkeypatch.setattr(trial, "_ask", lambda job: (jobs.append(job), ask(job))[1])
    grammars = ['root ::= "a"', 'start: "a"', "start: missing"]
    assert [api.chat(guided_grammar=grammar).status for grammar in grammars * 2] == [200, 200, 400] * 2
    assert len(jobs) == 3 and api.backend.requests[0].sampling.grammar == api.backend.requests[2].sampling.grammar
    monkeypatch.setattr(trial, "REMEMBERED_CHARS", 0)
    api = make_api()
    assert [api.chat(guided_grammar=grammars[0]).status for _ in range(2)] == [200, 200] and len(jobs) == 5


def test_a_grammar_that_would_crash_or_stall_the_compiler_gets_a_400(api, monkeypatch):
    chain = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(20000)} | {"20000": {}}
    replies = [api.chat(guided_json={"$ref": "#/$defs/0", "$defs": chain})]
    with monkeypatch.context() as patch:
        patch.setattr(trial, "CPU_S", 0.001)
        replies.append(api.chat(guided_choice=[str(number) for number in range(100000)]))
    for reply in replies:
        assert reply.status == 400 and "too complex" in reply.json["error"]["message"]
    assert not api.backend.requests and api.chat(guided_regex="Hi").status == 200


def test_the_largest_tool_sets_that_agents_send_compile(api):
    fields = {
        f"field_{number}": ["string", "integer", {"enum": ["a", "b"]}, "array"][number % 4] for number in range(8)
    }
    tools = [tool(f"t{number}", **fields) for number in range(300)] + [
        tool("wide", **dict.fromkeys(map(str, range(300)), "integer"))
    ]
    api.backend.max_model_len = 10**6
    assert api.chat(tools=tools, tool_choice="required").status == 200
    assert api.chat(guided_json={"properties": tools[-1]["function"]["parameters"]["properties"]}).status == 200


def seed_bodies():
    """Valid bodies that use most of each dialect, for the fuzzer to damage."""
    nested = {"anyOf": [{"$ref": "#/properties/a"}, {"enum": [1, "x"]}, {"type": ["array", "null"]}]}
    tools = [tool("f", strict=True, a={"type": "string", "pattern": "^a", "maxLength": 3}, b=nested)]
    turn = {"role": "assistant", "content": [{"type": "text", "text": "x"}], "reasoning": "r"}
    turn["tool_calls"] = [{"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}]
    chat = {"messages": [USER, turn, {"role": "tool", "content": "ok"}], "tools": tools, "logprobs": True}
    chat |= {"chat_template_kwargs": {"enable_thinking": False}, "tool_choice": "required", "logit_bias": {"1": 1}}
    form = {"type": "json_schema", "schema": READ["input_schema"]}
    blocks = [{"type": "tool_use", "id": "c", "name": "read", "input": {}}, {"type": "thinking", "thinking": "t"}]
    result = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "read"}]}
    messages = {"system": [{"type": "text", "text": "s"}], "tools": [READ], "tool_choice": {"type": "any"}}
    messages["messages"] = [USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    messages |= {"thinking": {"type": "enabled", "budget_tokens": 1}, "output_config": {"format": form}}
    items = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]}]
    items += [{"type": "function_call", "name": "read", "arguments": "{}"}, {"type": "custom_tool_call", "input": "x"}]
    items += [{"type": "function_call_output", "output": "ok"}]
    tags = {"structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f"]}
    tag = {"type": "tag", "begin": "<f>", "content": {"type": "any_text", "excludes": ["x"]}, "end": ["</f>"]}
    loops = [{"type": "repeat", "min": 1, "max": 2, "content": {"type": "json_schema", "json_schema": {}}}]
    loops += [{"type": "triggered_tags", "triggers": ["<f"], "tags": [tag], "at_least_one": True}]
    tree = {"type": "structural_tag", "format": {"type": "sequence", "elements": loops}}
    late = {"type": "function", "name": "late", "parameters": tools[0]["function"]["parameters"]}
    update = {"type": "configuration_update", "tools": {"add": [{"definition": late}], "remove": [late]}}
    rarer_items = [{"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}}, update]
    rarer_items += [{"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a", "outcome": {}}]}]
    rarer_items += [{"type": "tool_search_output", "tools": [late]}, {"type": "mcp_call", "output": "x"}]
    rarer_items += [{"type": "agent_message", "content": [{"type": "input_file", "file_data": "YQ=="}]}]
    rarer_blocks = [{"type": "document", "source": {"type": "content", "content": ["x"]}}]
    rarer_blocks += [{"type": "compaction", "content": "x", "tool_changes": [{"type": "tool_removal", "tool": READ}]}]
    rarer_blocks += [{"type": "tool_addition", "tool": {"definition": {"type": "bash_20250124", "name": "bash"}}}]
    return [
        (RESPONSES, {"input": rarer_items}),
        (MESSAGES, {"messages": [USER | {"content": rarer_blocks}]}),
        (CHAT, chat),
        (CHAT, BODIES[CHAT] | {"response_format": tree}),
        (CHAT, BODIES[CHAT] | {"tools": tools, "response_format": {"type": "json_schema", "json_schema": form}}),
        (CHAT, BODIES[CHAT] | {"tools": [tool("f", a="object", b=nested)]}),
        (TEXT, {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1, "stop": ["x"], "prompt_logprobs": 1}),
        (TEXT, {"prompt": "Hi", "structured_outputs": {"structural_tag": tags}}),
        (MESSAGES, messages),
        (MESSAGES + "/count_tokens", messages),
        (RESPONSES, {"input": [USER, *items], "tools": CODEX_TOOLS, "text": {"format": form}}),
        ("/tokenize", chat),
        ("/detokenize", {"tokens": [1, 2]}),
    ]


def damaged(body, rng):
    words = ["", " ", "x", "\0", "(", "{", "#", "</think>", "system", "assistant", "tool", "object", "string", "none"]
    values = [
        None,
        True,
        False,
        0,
        1,
        2,
        -1,
        2**63,
        -(2**70),
        1.5,
        1e308,
        1e-320,
        *words,
        [],
        {},
        [[]],
        [None],
        [1],
        ["x"],
    ]
    keys = [*ChatCompletionRequest.__struct_fields__, *CompletionRequest.__struct_fields__]
    inner_keys = [
        "type",
        "$ref",
        "allOf",
        "anyOf",
        "enum",
        "const",
        "properties",
        "required",
        "content",
        "name",
        "role",
    ]
    body = copy.deepcopy(body)
    for _ in range(rng.randint(1, 2)):
        nodes = [body]
        for node in nodes:
            nodes += [
                one for one in (node.values() if isinstance(node, dict) else node) if isinstance(one, dict | list)
            ]
        node = body if rng.random() < 0.3 else rng.choice(nodes)
        value = copy.deepcopy(rng.choice(values if rng.random() < 0.8 else nodes))
        if isinstance(node, list):
            node[rng.randint(0, len(node)) :] = [value] * rng.randint(0, 2)
        elif node and rng.random() < 0.5:
            node[rng.choice(list(node))] = value
        else:
            node[rng.choice(keys if node is body else inner_keys)] = value
    return body


@pytest.mark.parametrize("family", ["glm", "qwen3", "plain", "GLM-5.2"])
def test_arbitrary_bodies_never_give_a_500_or_disturb_a_stream(make_api, caplog, family, rounds=800):
    api, rng, seeds = make_api(family), random.Random(family), seed_bodies()

    async def main():
        gate, reply = asyncio.Event(), Reply()
        api.say("one ", gate, "two")
        body = BODIES[CHAT] | {"stream": True, "stream_options": {"include_usage": True}, "reasoning_effort": "none"}
        beside = asyncio.create_task(api.call(CHAT, body, reply=reply))
        await until(lambda: reply.body)
        api.say("</think><tool_call>f<arg_key>b</arg_key><arg_value>1</arg_value></tool_call>", runs=[9])
        assert [(await api.call(*seed)).status for seed in seeds] == [200] * len(seeds)
        statuses = []
        for path, body in rng.choices(seeds, k=rounds):
            body = damaged(body, rng)
            statuses.append((await api.call(path, body, {"x-session-id": "s", "x-explain-cache": "1"})).status)
            assert statuses[-1] in (200, 400, 404) and not caplog.text, (path, body, caplog.text)
        gate.set()
        assert gathered(await beside).content == "one two"
        assert min(statuses.count(200), statuses.count(400)) > rounds / 10

    asyncio.run(main())
