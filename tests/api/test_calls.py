"""Reasoning and tool calls. `Api.answer` also checks that the stream says the same as the whole answer."""

import json
import random
from itertools import pairwise

import pytest

from braid.api.dialects.events import joined
from braid.api.parsing import formats
from braid.api.parsing.arguments import ArgumentTypes
from braid.api.parsing.calls import CallOptions, CallParser
from tests.api.dialects import USER
from tests.api.scripted import END, call, tool
from tests.api.templates import FAMILIES, REAL_NAMES, said_by, sample_calls

FORMS = {name: form for name, form in vars(formats).items() if isinstance(form, formats.CallFormat)}
READ = tool("read", path="string")


def parsed(form, parts, schemas, cut=False):
    parser = CallParser(CallOptions(form, {name: ArgumentTypes(schema) for name, schema in schemas.items()}))
    return joined([piece for part in parts for piece in parser.feed(part)] + parser.finish(cut=cut))


@pytest.mark.parametrize("family", [*FAMILIES, *REAL_NAMES, "GLM-4.7-Flash", "plain"])
def test_parsing_what_the_template_rendered_returns_the_calls(make_api, family):
    api, rng = make_api(family), random.Random(family)
    for _ in range(12):
        tools, calls = sample_calls(rng)
        unasked = "</think>" * (family == "GLM-5.3-Flash")  # It always thinks.
        api.say(unasked + said_by(api, tools, calls), runs=[rng.randint(1, 6) for _ in range(9)])
        answer = api.answer(tools=tools, reasoning_effort="none")
        assert [(name, json.loads(arguments)) for name, arguments in answer.calls] == calls
        assert (answer.content, answer.finish) == ("", "tool_calls")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_cut_at_every_position_joins_to_the_same_json(make_api, family):
    api, tools = make_api(family), [tool("edit", text="string", options="object")]
    arguments = {"text": 'say "</hi>" \\ 中\n', "options": {"lines": [1, {"}": None}]}}
    text = said_by(api, tools, [("edit", arguments)])
    form = formats.format_of(text, "edit")
    schemas = {"edit": tools[0]["function"]["parameters"]}
    whole = [("call", "edit"), ("arguments", json.dumps(arguments, ensure_ascii=False))]
    for at in range(len(text) + 1):
        assert parsed(form, [text[:at], text[at:]], schemas) == whole
    for size in range(1, 7):
        api.say(text, runs=[size])
        assert api.answer(tools=tools, reasoning_effort="none").calls == [("edit", whole[1][1])]


@pytest.mark.parametrize("name", FORMS)
def test_any_split_of_any_output_parses_as_the_whole_does(name):
    form, rng = FORMS[name], random.Random(name)
    tags = form.tagged
    keys = (
        [tags.before_key + key + tags.after_key.format(string=flag) for key in "sno" for flag in ("true", "false")]
        if tags
        else []
    )
    ends = [tags.after_value, *tags.value_ends] if tags else ['{"s": "', '"}', "{}"]
    heads = [form.section_start + form.before_name + "f" + form.after_name, form.before_name + "g" + form.after_name]
    markup = [*heads, *heads, *keys, *ends, *ends, form.after_arguments, *form.openers, form.closer]
    markup += tags.after_open_value if tags else ()
    markup += [tags.before_key + "n", "n</arg_key>"] if tags else ['{"arguments": {}, "name": "f"}']
    noise = [
        "<",
        "</",
        "\n",
        " ",
        "x",
        "中",
        '"',
        "\\",
        "{",
        "}",
        "12",
        "null",
        "True",
        "[1]",
        "`",
        " " * 70,
        "y" * 300,
    ]
    schemas = {
        "f": tool("f", s="string", n={"type": ["integer", "string", "null"]}, o="object")["function"]["parameters"]
    }
    calls = 0
    for _ in range(1500):
        words = [rng.choice(markup if rng.random() < 0.55 else noise) for _ in range(rng.randint(1, 14))]
        text = "".join(word[: rng.randint(0, len(word))] if rng.random() < 0.05 else word for word in words)
        cuts, cut = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 40))), rng.random() < 0.3
        whole = parsed(form, [text], schemas, cut)
        assert parsed(form, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], schemas, cut) == whole
        kinds = ["content", *(kind for kind, _ in whole)]
        assert all(before == "call" for before, kind in pairwise(kinds) if kind == "arguments")
        calls += any(kind == "arguments" for kind, _ in whole)
    assert calls > 100


def test_any_run_of_tokens_gives_the_same_answer_as_any_other(api):
    rng = random.Random(0)
    words = ["<think>", "</think>", call("read", path="a"), "<tool_call>", "<tool", "read", "<arg_key>", "</tool_call>"]
    words += ["\n", " ", "中文", "ST", "OP", "x", "<", "<|user|>"]
    for _ in range(150):
        script = "".join(rng.choices(words, k=rng.randint(1, 12)))
        fields = dict(tools=[READ], stop="STOP", max_tokens=rng.randint(1, 60), parallel_tool_calls=rng.random() < 0.8)
        api.say(script, runs=[1000])
        whole = api.answer(**fields)
        api.say(script, runs=[rng.randint(1, 6) for _ in range(9)])
        assert api.answer(**fields) == whole


def test_a_call_inside_open_reasoning_is_recovered(api):
    api.say("need the file" + call("read", path="a"))
    answer = api.answer(tools=[READ])
    assert (answer.reasoning, answer.calls, answer.finish) == (
        "need the file",
        [("read", '{"path": "a"}')],
        "tool_calls",
    )


def test_a_call_drafted_in_reasoning_is_not_made(api):
    draft = f"maybe {call('read', path='a')} no"
    for closing in ("</think>", ""):
        api.say(draft + closing + call("read", path="b"))
        answer = api.answer(tools=[READ])
        assert (answer.reasoning, answer.calls) == (draft, [("read", '{"path": "b"}')])
    api.say(draft)
    answer = api.answer(tools=[READ])
    assert (answer.reasoning, answer.calls, answer.finish) == (draft, [], "stop")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ("integer", "8080", 8080),
        ("string", "0042", "0042"),
        ("string", "true", "true"),
        ("string", "  x = 1 \n", "  x = 1 \n"),
        ("string", "", ""),
        ("boolean", "True", True),
        ("integer", "many", "many"),
        ("integer", "1.5", "1.5"),
        ("integer", "true", "true"),
        ("number", "NaN", "NaN"),
        ("number", "3", 3),
        ("array", '{"a": 1}', '{"a": 1}'),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "12", "12"),
        ({"$ref": "#/$defs/pin"}, "42", "42"),
        ({"allOf": [{"$ref": "#/$defs/pin"}]}, "42", "42"),
        ({"$ref": "#/$defs/loop"}, "42", 42),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({}, "[1]", [1]),
        ("integer", "null", None),
        ("array", """['a', 'it\\'s "b"', "None's", None]""", ["a", 'it\'s "b"', "None's", None]),
        ("object", "{'on': True}", {"on": True}),
        ("array", '["two\nlines"]', ["two\nlines"]),
        ("array", "['a, b]", "['a, b]"),
        ({"type": ["string", "array"]}, "['a']", "['a']"),
    ],
)
def test_arguments_take_their_type_from_the_schema(api, schema, text, value):
    declared = tool("f", a=schema)
    declared["function"]["parameters"]["$defs"] = {"pin": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    api.say("</think>" + call("f", a=text))
    assert api.answer(tools=[declared]).calls == [("f", json.dumps({"a": value}))]


def test_a_call_without_arguments_has_an_empty_object(api):
    api.say("</think>" + call("list_hosts") + call("read", path="a") + call("list_hosts"))
    calls = api.answer(tools=[tool("list_hosts"), READ]).calls
    assert calls == [("list_hosts", "{}"), ("read", '{"path": "a"}'), ("list_hosts", "{}")]
    ids = [call["id"] for _ in range(2) for call in api.chat(tools=[READ]).json["choices"][0]["message"]["tool_calls"]]
    assert len(set(ids)) == 6


@pytest.mark.parametrize("family", FAMILIES)
def test_truncation_invents_no_brace_and_leaks_no_markup(make_api, family):
    api, tools = make_api(family), [tool("run", command="string", timeout="integer")]
    arguments = {"command": "rm -r /tmp/x", "timeout": 10}
    text = "On it." + said_by(api, tools, [("run", arguments)])
    api.say(text, runs=[37])
    tokens = api.tokenizer.encode(text).ids
    for count in range(9, len(tokens)):
        answer = api.answer(tools=tools, max_tokens=count, reasoning_effort="none")
        assert answer.finish == "length" and answer.content.rstrip("\n") in ("On it.", "On it.\n\n<")
        for _, written in answer.calls:
            assert json.dumps(arguments).startswith(written)
            assert not written.endswith("}") or "10" in api.tokenizer.decode(tokens[:count])


def test_an_opener_spread_over_deltas_does_not_leak(make_api):
    api = make_api("deepseek3.2")
    api.say("</think>Looking." + said_by(api, [READ], [("read", {"path": "a"})]))
    assert api.answer(tools=[READ]).content == "Looking."


@pytest.mark.parametrize("text", ["a < b", "a <", "use <tool_c", "the <tool_call> tag opens a call", "two\n\n"])
def test_what_proves_to_be_text_is_released(api, text):
    api.say("</think>" + text)
    answer = api.answer(tools=[READ])
    assert (answer.content, answer.calls, answer.finish) == (text, [], "stop")
    assert api.answer(tools=[READ], max_tokens=len(api.tokenizer.encode(text).ids) + 1).content == text


def test_naming_the_model_s_end_token_as_a_stop_changes_nothing(api):
    api.say("</think>" + call("read", path="a"))
    assert api.answer(tools=[READ], stop_token_ids=[api.tokenizer.token_to_id(END)]).finish == "tool_calls"


def test_a_long_string_streams_as_it_is_written(api):
    api.say("</think>" + call("write", text="x" * 50))
    events = api.chat(tools=[tool("write", text={"type": ["string", "null"]})], stream=True).events
    calls = [call for event in events[:-1] for call in event["choices"][0]["delta"].get("tool_calls", [])]
    assert sum(call["function"]["arguments"].count("x") == 1 for call in calls[2:]) == 50


def test_stop_strings_apply_once_reasoning_has_ended(api):
    api.say("Question: why?</think>Because. Question: more")
    answer = api.answer(stop=["Question:"])
    assert (answer.reasoning, answer.content, answer.finish) == ("Question: why?", "Because. ", "stop")


def test_without_parallel_calls_generation_ends_at_the_second(api):
    for opening in ("</think>", ""):
        api.say(opening + call("read", path="a") + call("read", path="b"))
        answer = api.answer(tools=[READ], parallel_tool_calls=False)
        assert (answer.calls, answer.finish) == ([("read", '{"path": "a"}')], "tool_calls")


def test_calls_are_text_when_no_tool_may_be_called(api):
    api.say("</think>" + call("read", path="a"))
    for fields in (dict(tools=[READ], tool_choice="none"), dict(tools=[], tool_choice="auto")):
        answer = api.answer(**fields)
        assert (answer.content, answer.calls) == (call("read", path="a"), [])
    assert api.answer(tools=[READ], tool_choice={"type": "function", "function": {"name": "read"}}).finish == "stop"


def test_the_reasoning_state_comes_from_the_prompt(make_api):
    opened, undecided = make_api("glm"), make_api("qwen3")
    opened.say("hm</think>\n\nYes")
    undecided.say("\n<think>hm</think>\n\nYes")
    for api in (opened, undecided):
        answer = api.answer()
        assert (answer.reasoning, answer.content) == ("hm", "Yes")
        assert answer.usage["completion_tokens_details"] == {"reasoning_tokens": 2}
        assert api.request.sampling.thinking.open == (api is opened)
        assert api.answer(include_reasoning=False).reasoning == ""
    undecided.say("Yes <think> is a tag" + END)
    assert undecided.answer().content == "Yes <think> is a tag"
    for fields in (dict(reasoning_effort="none"), dict(chat_template_kwargs={"thinking": False})):
        opened.say("Yes")
        assert opened.answer(**fields).content == "Yes" and opened.request.sampling.thinking is None


def test_the_thinking_budget_has_a_default_that_a_request_overrides(make_api):
    api = make_api(thinking_token_budget=100)
    for asked, budget in [(None, 100), (0, 0), (500, 500), (-1, None)]:
        api.chat(thinking_token_budget=asked)
        assert api.request.sampling.thinking.budget == budget


@pytest.mark.parametrize("field", ["both", "reasoning", "reasoning_content"])
def test_reasoning_is_written_under_the_chosen_names(make_api, field):
    api = make_api(reasoning_field=field)
    api.say("h</think>")
    expected = dict.fromkeys(["reasoning", "reasoning_content"] if field == "both" else [field], "h") | {
        "content": None
    }
    assert api.chat().json["choices"][0]["message"] == expected | {"role": "assistant", "refusal": None}
    assert api.chat(stream=True).events[1]["choices"][0]["delta"] == expected


@pytest.mark.parametrize("family", ["glm", "glm4.5", "qwen3.5", "deepseek3.2"])
def test_a_value_may_spell_its_own_end_marker(make_api, family):
    api, tools = make_api(family), [tool("run", command="string", note="string")]
    form = formats.format_of(said_by(api, tools, [("run", {})]), "run")
    for end in form.tagged.value_ends:
        arguments = {"command": f"rm -rf /a/{end}/b", "note": f"{end}{end}" + "x" * 600}
        api.say(said_by(api, tools, [("run", arguments)]), runs=[3])
        answer = api.answer(tools=tools, reasoning_effort="none")
        assert (answer.calls, answer.finish) == ([("run", json.dumps(arguments, ensure_ascii=False))], "tool_calls")


def test_markup_inside_a_json_answer_is_not_a_call(api):
    fields, text = dict(tools=[READ], response_format={"type": "json_object"}), '{"a": "<tool_call>read</tool_call>"}'
    api.say("</think>" + text)
    answer = api.answer(**fields)
    assert (answer.content, answer.calls, answer.finish) == (text, [], "stop")
    api.say("</think>\n" + call("read", path="a"))
    assert api.answer(**fields).calls == [("read", '{"path": "a"}')]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_end_token_inside_an_argument_is_not_a_finished_call(make_api, family):
    api, off = make_api(family), dict(reasoning_effort="none")
    api.say(said_by(api, [READ], [("read", {"path": "/a/CUT"})]).partition("CUT")[0])
    answer = api.answer(tools=[READ], **off)
    assert (answer.calls, answer.finish) == ([("read", '{"path": "/a/')], "length")
    body = dict(messages=[{"role": "user", "content": "Go"}], tools=[{"name": "read"}], **off)
    assert api.send("/v1/messages", body).json["stop_reason"] == "max_tokens"
    reply = api.send("/v1/responses", dict(input="Go", tools=[{"type": "function", "name": "read"}], **off)).json
    assert reply["status"] == reply["output"][-1]["status"] == "incomplete"


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": ["string", "number"]}, "1.10"),
        ("number", "1e400"),
        ("integer", "123456789012345678901234567890"),
        ("array", '[0.10,{"a":2E3}]'),
    ],
)
def test_a_number_keeps_its_digits_in_every_dialect(api, schema, text):
    declared = tool("f", v=schema)
    api.say("</think>" + call("f", v=text))
    assert api.answer(tools=[declared]).calls == [("f", f'{{"v": {text}}}')]
    tools = [{"name": "f", "input_schema": declared["function"]["parameters"]}]
    reply = api.send("/v1/messages", {"messages": [{"role": "user", "content": "Go"}], "tools": tools})
    assert f'"input":{{"v":{text}}}'.encode() in reply.body


@pytest.mark.parametrize(
    ("reference", "rest"),
    [
        ("#/properties/p/anyOf/0", {"p": {"anyOf": [{"type": "string"}, {"type": "null"}]}}),
        ("#/properties/a%20b~1c", {"a b/c": {"type": "string"}}),
        ("#/properties/p/items/0", {"p": {"items": [{"type": "string"}]}}),
        ("#text", {"p": {"$anchor": "text", "type": "string"}}),
        ("text.json", {"p": {"$id": "text.json", "$ref": "#/definitions/t", "definitions": {"t": {"type": "string"}}}}),
    ],
)
def test_any_local_reference_gives_an_argument_its_type(api, reference, rest):
    api.say("</think>" + call("f", q="2024"))
    assert api.answer(tools=[tool("f", q={"$ref": reference}, **rest)]).calls == [("f", '{"q": "2024"}')]


def without_tags(tags, missing):
    return "".join(tag for number, tag in enumerate(tags) if number not in missing)


QWEN_CALL = ["<tool_call>\n", "<function=w>\n<parameter=s>\na\n", "</parameter>\n", "<parameter=o>\n{}\n"]
QWEN_CALL += ["</parameter>\n", "</function>\n", "</tool_call>\n"]
GLM_CALL = ["<tool_call>w<arg_key>s</arg_key><arg_value>a", "</arg_value>", "<arg_key>o</arg_key><arg_value>{}"]
GLM_CALL += ["</arg_value>", "</tool_call>"]
JSON_CALL = ["<tool_call>\n", '{"name": "w", "arguments": {"s": "a", "o": {}}', "}\n", "</tool_call>\n"]
WRITE = tool("w", s="string", o="object")


@pytest.mark.parametrize(
    ("name", "tags", "omissions"),
    [
        ("QWEN_3_5", QWEN_CALL, [{0}, {2}, {4}, {5}, {6}, {0, 6}, {2, 4}, {4, 5}, {4, 6}, {5, 6}, {0, 2, 4, 6}]),
        ("GLM", GLM_CALL, [{1}, {3}, {4}, {1, 3}]),
        ("QWEN_3", JSON_CALL, [{0}, {2}, {3}]),
    ],
)
def test_a_call_that_lacks_a_tag_is_recovered(name, tags, omissions):
    schemas = {"w": WRITE["function"]["parameters"]}
    made = [("call", "w"), ("arguments", '{"s": "a", "o": {}}')]
    for missing in omissions:
        text = "So.\n\n" + without_tags(tags, missing) * 2
        for parts in ([text], list(text)):
            assert parsed(FORMS[name], parts, schemas) == [("content", "So."), *made, *made], missing


@pytest.mark.parametrize("family", ["qwen3.5", "Qwen3.5-35B-A3B", "Qwen3-Coder-480B-FP8"])
def test_a_recovered_call_finishes_as_a_call(make_api, family):
    api = make_api(family)
    for missing in ({0}, {2}, {4}):
        for thought in ("", "Hm\n") if "Coder" not in family else ("",):
            api.say(thought + without_tags(QWEN_CALL, missing).rstrip(), runs=[5])
            answer = api.answer(tools=[WRITE], reasoning_effort="high" if thought else "none")
            assert (answer.calls, answer.finish) == ([("w", '{"s": "a", "o": {}}')], "tool_calls")


def test_markup_that_is_only_quoted_is_not_taken_for_a_call_that_lacks_a_tag(make_api):
    api, off = make_api("qwen3.5"), dict(tools=[WRITE], reasoning_effort="none")
    for text in ("Write <function=w> to call it", "<function=other>\n</function>", "a <function="):
        api.say(text)
        assert api.answer(**off).content == text
    for value in ("a\n<parameter=other>\nb", "a\n<parameter=s>\nb", "a\n</function>\n</tool_call>\nb", "</function>"):
        api.say(said_by(api, [WRITE], [("w", {"s": value, "o": {}})]), runs=[4])
        assert api.answer(**off).calls == [("w", json.dumps({"s": value, "o": {}}))]
    api = make_api("qwen3")
    api.say(text := 'Send {"name": "w", "arguments": {"s": "a"}} to call it')
    assert api.answer(**off).content == text


@pytest.mark.parametrize(("family", "value"), [("glm", "None"), ("glm", "True"), ("qwen3.5", None), ("qwen3.5", True)])
def test_python_s_words_are_strings_unless_the_format_writes_them(make_api, family, value):
    api, tools = make_api(family), [tool("f", a={"type": ["string", "boolean", "null"]})]
    api.say(said_by(api, tools, [("f", {"a": str(value)})]))
    assert api.answer(tools=tools, reasoning_effort="none").calls == [("f", json.dumps({"a": value}))]


@pytest.mark.parametrize(
    ("name", "tags", "right", "wrong"),
    [
        ("GLM", GLM_CALL, "<arg_key>o", "o"),
        ("GLM", GLM_CALL, "o</arg_key>", "o"),
        ("GLM", GLM_CALL, "s</arg_key><arg_value>", "s</arg_key>"),
        ("GLM", GLM_CALL, "o</arg_key><arg_value>", "o</arg_key>"),
        ("QWEN_3_5", QWEN_CALL, "=o>", "=o"),
        ("QWEN_3_5", QWEN_CALL, "=w>", "=w"),
        ("QWEN_3_5", QWEN_CALL, "</parameter>\n</function>\n</tool_call>\n", ""),
        ("QWEN_3", JSON_CALL, '"arguments"', '"parameters"'),
        ("QWEN_3", JSON_CALL, '{"s": "a", "o": {}}', json.dumps('{"s": "a", "o": {}}')),
        ("QWEN_3", JSON_CALL, JSON_CALL[1], '{"arguments": {"s": "a", "o": {}}, "name": "w"'),
    ],
)
def test_a_misspelled_call_swallows_nothing(name, tags, right, wrong):
    whole = "".join(tags)
    text = whole.replace(right, wrong) + whole
    made = [("call", "w"), ("arguments", '{"s": "a", "o": {}}')]
    for parts in ([text], list(text)):
        assert right in whole and parsed(FORMS[name], parts, {"w": WRITE["function"]["parameters"]}) == made * 2


def test_an_unclosed_value_does_not_swallow_the_text_after_its_call():
    made = [("call", "w"), ("arguments", '{"s": "a", "o": {}}')]
    text = (without_tags(QWEN_CALL, {4}) + "Next.\n") * 2
    for parts in ([text], list(text)):
        pieces = parsed(formats.QWEN_3_5, parts, {"w": WRITE["function"]["parameters"]})
        assert pieces == [*made, ("content", "Next."), *made, ("content", "Next.\n")]


def test_arguments_that_are_not_json_are_mended_or_the_call_is_not_reported_as_good(make_api):
    api = make_api("qwen3")
    for written, expected in [('{"s": "a\n\tb"}', ({"s": "a\n\tb"}, "tool_use")), ('{"s": "a",}', ({}, "max_tokens"))]:
        api.say(formats.QWEN_3.written("w", written))
        reply = api.send("/v1/messages", {"messages": [USER], "tools": [{"name": "w"}]}).json
        assert (reply["content"][0]["input"], reply["stop_reason"]) == expected
