"""A strict schema is enforced in full or refused by name, and one that is not strict never fails a request."""

import json
import random
import tarfile

import jsonschema
import pytest

from tests.api.conformance import SUITES
from tests.api.grammars import allowed, matcher, random_answer, takes
from tests.api.scripted import call, tool
from tests.api.templates import said_by

SUITE = SUITES / "json-schema-2020-12.tar.xz"
BARE_FAMILIES = ["glm", "glm4.5", "qwen3.5", "deepseek3.2"]
OFF = {"reasoning_effort": "none"}


def as_format(schema, strict=True):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": strict}}
    }


def with_parameters(parameters, name="f", strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def suite_groups():
    if not SUITE.exists():
        pytest.skip("the JSON Schema suite is not at hand")
    with tarfile.open(SUITE) as archive:
        return [group for file in archive if file.isfile() for group in json.load(archive.extractfile(file))]


def test_the_json_schema_suite_as_a_strict_format(api):
    taken = valid_allowed = 0
    for group in suite_groups():
        if start := matcher(api, refusable=True, **as_format(group["schema"])):
            taken += 1
            for case in group["tests"]:
                is_allowed = takes(api, start, json.dumps(case["data"], ensure_ascii=False))
                assert case["valid"] or not is_allowed, (group["schema"], case["data"])
                valid_allowed += is_allowed
    assert taken >= 269 and valid_allowed >= 514


def test_the_json_schema_suite_as_a_strict_argument(api):
    """Bare text does not say whether it is a string, so what counts is the value that the client is given."""
    taken = valid_allowed = 0
    for group in suite_groups():
        schema = group["schema"]
        if isinstance(schema, dict):
            schema = {"$id": "https://example.com/argument"} | schema  # Its references stay its own.
        fields = dict(tools=[tool("f", strict=True, a=schema)], tool_choice="required", **OFF)
        if not (start := matcher(api, refusable=True, **fields)):
            continue
        taken += 1
        values = [case["data"] for case in group["tests"]]
        texts = [call("f", a=one if isinstance(one, str) else json.dumps(one, ensure_ascii=False)) for one in values]
        cases = [(case, text) for case, text in zip(group["tests"], texts, strict=True) if takes(api, start, text)]
        api.say("".join(text for _, text in cases), runs=[1000])
        calls = api.chat(**fields).json["choices"][0]["message"].get("tool_calls", [])
        for (case, _), made in zip(cases, calls, strict=True):
            value = json.loads(made["function"]["arguments"])["a"]
            if json.dumps(value) == json.dumps(case["data"]):
                assert case["valid"], (schema, value)
                valid_allowed += 1
            else:
                jsonschema.validate(value, group["schema"])
    assert taken >= 270 and valid_allowed >= 500


CAT = {"type": "object", "properties": {"kind": {"const": "cat"}, "toys": {"type": "array"}}, "required": ["kind"]}
DOG = {"type": "object", "properties": {"kind": {"const": "dog"}}, "required": ["kind"]}
PAIR = {"type": "object", "properties": {"id": {"type": "integer"}, "name": {"type": "string"}}}
REWRITTEN = [
    (
        PAIR | {"oneOf": [{"required": ["id"]}, {"required": ["name"]}]},
        [{"id": 1}, {"name": "b"}],
        [{"id": 1, "name": "b"}, {}],
    ),
    (
        {"oneOf": [{"$ref": "#/$defs/cat"}, DOG], "$defs": {"cat": CAT}},
        [{"kind": "cat"}, {"kind": "dog"}],
        [{"kind": "x"}],
    ),
    (PAIR | {"dependentRequired": {"id": ["name"]}}, [{}, {"id": 1, "name": "b"}], [{"id": 1}]),
    (PAIR | {"dependencies": {"id": ["name"]}}, [{"name": "b"}], [{"id": 1}]),
    (PAIR | {"not": {"required": ["id", "name"]}}, [{"id": 1}, {"name": "b"}], [{"id": 1, "name": "b"}]),
    (
        PAIR | {"if": {"properties": {"id": {"minimum": 5}}}, "then": {"required": ["name"]}},
        [{"id": 4}, {"id": 5, "name": "b"}],
        [{"id": 5}],
    ),
    ({"allOf": [PAIR], "unevaluatedProperties": False}, [{"id": 1}], [{"id": 1, "x": 1}]),
    ({"allOf": [PAIR, {"properties": {"id": {"maximum": 3}}}]}, [{"id": 3}], [{"id": 4}, {"id": "a"}]),
    (PAIR | {"required": ["other"]}, [{"other": "x"}], [{}]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), REWRITTEN)
def test_keywords_that_the_compiler_lacks_are_enforced_exactly(api, schema, good, bad):
    texts = [json.dumps(value) for value in good + bad]
    assert allowed(api, texts, **as_format(schema)) == texts[: len(good)]
    tools = [with_parameters(schema)]
    texts = [said_by(api, tools, [("f", value)]) for value in good + bad]
    assert allowed(api, texts, tools=tools) == texts[: len(good)]


ARGUMENTS = [
    ({"items": {"type": "integer"}, "maxItems": 2}, [[1, 2], "text", 3], [[1, "x", 3], [1, 2, 3]]),
    ({"type": ["string", "null"], "minLength": 2}, [None, "ab", "nullable"], ["a"]),
    ({"type": ["string", "integer"], "minimum": 5}, [12, "1.5", "12 ways"], [4]),
    ({"anyOf": [{"type": "string"}, DOG]}, ["x{", {"kind": "dog"}], [{"kind": "cat"}]),
    ({"allOf": [{"type": "string", "maxLength": 2}, {"maxLength": 5}]}, ["ab"], ["abc"]),
    ({"type": "string", "oneOf": [{"minLength": 2}, {"maxLength": 4}]}, ["a", "abcde"], ["abc"]),
    ({"type": "object", "propertyNames": {"pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
    ({"type": "array", "items": {"type": "string"}}, [["</arg_value><arg_key>a</arg_key><arg_value>"]], [[1]]),
]


@pytest.mark.parametrize("family", BARE_FAMILIES)
def test_an_argument_of_several_types_keeps_each_and_is_held_to_each(make_api, family):
    api = make_api(family)
    for schema, good, bad in ARGUMENTS:
        fields = dict(tools=[tool("f", strict=True, a=schema)], tool_choice="required", **OFF)
        start = matcher(api, **fields)
        for value in good + bad:
            made = {"function": {"name": "f", "arguments": {"a": value}}}
            body = {"messages": [{"role": "assistant", "tool_calls": [made]}]}
            tokens = api.send("/tokenize", body | {"add_generation_prompt": False}).json["tokens"]
            tokens = tokens[tokens.index(api.tokenizer.token_to_id("</think>")) + 1 :]
            assert takes(api, start, tokens) == (value in good), (schema, value)
            if value in good:
                api.say(tokens, runs=[7])
                assert [json.loads(made) for _, made in api.answer(**fields).calls] == [{"a": value}]


@pytest.mark.parametrize("family", ["glm", "qwen3.5", "qwen3"])
def test_random_walks_of_a_strict_grammar_give_valid_arguments(make_api, family):
    api, rng = make_api(family), random.Random(family)
    short = {"maxLength": 4, "maxItems": 2, "items": {"type": "boolean"}}
    schemas = [
        short | {"type": ["string", "array", "null"]},
        short | {"type": ["string", "integer"], "minimum": 7, "maximum": 99},
    ]
    weights = dict.fromkeys(api.tokenizer.encode('[]"0123456789nul,}').ids, 100)
    for schema in schemas:
        parameters = tool("f", a=schema)["function"]["parameters"] | {"additionalProperties": False}
        fields = dict(tools=[with_parameters(parameters)], tool_choice={"function": {"name": "f"}}, **OFF)
        start = matcher(api, **fields)
        for _ in range(25):
            api.say(random_answer(start, rng, weights), runs=[99])
            [made] = api.chat(**fields).json["choices"][0]["message"]["tool_calls"]
            jsonschema.validate(json.loads(made["function"]["arguments"]), parameters)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:00.5+02:00", "24:00:00Z"),
        ("date-time", "2026-12-31T08:00:00Z", "2026-11-31T08:00:00Z"),
        ("duration", "P1DT2H", "P"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-1.example.org", "-a.example.org"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "2001::db8::1"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://u@example.org:8/a%20b?c=d#e", "/a/path"),
    ],
)
def test_a_format_is_enforced_on_a_bare_string(api, name, good, bad):
    tools, texts = [tool("f", strict=True, a={"type": "string", "format": name})], [call("f", a=good), call("f", a=bad)]
    assert allowed(api, texts, tools=tools) == texts[:1]


HOPELESS = [
    {"type": "string", "format": "path"},
    {"type": "array", "uniqueItems": True},
    {"type": "string", "pattern": "^(?!-)a+$"},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"type": "array", "minItems": 2, "maxItems": 1},
    {"$ref": "#/$defs/absent"},
    {"$ref": "https://example.com/schema"},
    {"$ref": "#/properties/a"},
    {"type": "object", "required": True, "properties": 5},
    {"type": "thing"},
    {"enum": []},
]


@pytest.mark.parametrize("family", ["glm", "qwen3"])
def test_only_a_strict_tool_can_fail_a_request_and_the_error_names_it(make_api, family):
    api, sound = make_api(family), tool("sound", n={"type": "string", "pattern": "^a$"})
    good, bad = (said_by(api, [sound], [("sound", {"n": value})]) for value in "ab")
    for schema in HOPELESS:
        lax = tool("odd", a=schema)
        assert allowed(api, [good, bad], tools=[lax, sound], tool_choice="required") == [good], schema
        reply = api.chat(
            tools=[tool("first", strict=True), lax | {"function": lax["function"] | {"strict": True}}, sound]
        )
        assert reply.status == 400 and "'odd'" in reply.json["error"]["message"], schema


def test_references_within_a_pasted_schema_are_followed_unless_the_tool_is_strict(api):
    address = {"type": "object", "properties": {"zip": {"type": "integer"}}}
    pasted = {"$defs": {"Address": address}, "type": "object", "properties": {"to": {"$ref": "#/$defs/Address"}}}
    texts = [call("f", q='{"to": {"zip": 1}}'), call("f", q='{"to": {"zip": "x"}}')]
    assert allowed(api, texts, tools=[tool("f", q=pasted)], tool_choice="required") == texts[:1]
    assert "#/$defs/Address" in api.chat(tools=[tool("f", strict=True, q=pasted)]).json["error"]["message"]


def test_only_openai_s_formats_are_lenient_by_default(api):
    schema = {"type": "object", "properties": {"a": {"type": "string", "format": "path"}}}
    texts, user = ['{"a": "x"}', '{"a": 1}'], [{"role": "user", "content": "Go"}]
    assert allowed(api, texts, **as_format(schema, strict=None)) == texts[:1]
    form = {"type": "json_schema", "name": "s", "schema": schema}
    assert api.send("/v1/responses", {"input": "Go", "text": {"format": form}}).status == 200
    assert api.send("/v1/responses", {"input": "Go", "text": {"format": form | {"strict": True}}}).status == 400
    assert api.send("/v1/messages", {"messages": user, "output_config": {"format": form}}).status == 400
    for fields in (as_format(schema), {"guided_json": schema}, {"structured_outputs": {"json": schema}}):
        assert api.chat(**fields).status == 400


def test_a_strict_tool_is_refused_where_another_constraint_would_replace_its_grammar(api):
    assert "'f'" in api.chat(tools=[tool("f", strict=True)], guided_regex=".*").json["error"]["message"]
    assert api.chat(tools=[tool("f")], guided_regex=".*").status == 200
    tools, fitting = [tool("f", strict=True, n="integer")], ["Hi", "So:" + call("f", n=1)]
    assert allowed(api, [*fitting, "Bye"], tools=tools, guided_choice=fitting) == fitting
    assert "number 3" in api.chat(tools=tools, guided_choice=[*fitting, call("f", n="x")]).json["error"]["message"]


def test_no_missing_tag_lets_a_strict_call_around_its_grammar(make_api):
    api = make_api("qwen3.5")
    tools = [tool("tight", strict=True, s="string", n="integer"), tool("lax")]
    unopened = "<function=tight>\n<parameter=n>\nx\n</parameter>\n</function>"
    api.say(unopened)
    assert api.answer(tools=tools, **OFF).content == unopened
    api.say("<function=lax>\n</function>")
    assert api.answer(tools=tools, **OFF).calls == [("lax", "{}")]
    arguments = {"s": "a\n<parameter=n>\nx", "n": 1}
    api.say(said_by(api, tools, [("tight", arguments)]))
    assert api.answer(tools=tools, **OFF).calls == [("tight", json.dumps(arguments))]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PAIR, '{"other": "a\\n"}', '{"\\u0069d": "x"}'),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "time"}, '"10:00:59Z"', '"10:00:60Z"'),
        ({"type": "integer", "minimum": 0, "maximum": 10**18 - 1}, str(10**17), str(10**18)),
    ],
)
def test_what_the_compiler_would_let_through_is_barred(api, schema, good, bad):
    assert allowed(api, [good, bad], **as_format(schema)) == [good]


@pytest.mark.parametrize("schema", [{"const": 2**53 + 1}, {"minProperties": 2}, {"maximum": 10**400}], ids=lambda _: "")
def test_what_the_compiler_would_only_approximate_is_refused(api, schema):
    assert api.chat(**as_format(schema)).status == 400
    assert api.chat(**as_format(schema, strict=False)).status == 200


def test_a_strict_call_that_the_grammar_took_for_another_s_value_is_not_made(api):
    fields = dict(tools=[tool("tight", strict=True, n="integer"), tool("lax", s="string")], **OFF)
    start, _, end = call("lax", s="HERE").partition("HERE")
    inside = "a</tool_call>" + call("tight", n="x").removesuffix(end)
    spelled = [token for letter in inside for token in api.tokenizer.encode(letter).ids]
    said = [*api.tokenizer.encode(start).ids, *spelled, *api.tokenizer.encode(end).ids]
    assert takes(api, matcher(api, **fields), said)
    api.say(said)
    answer = api.answer(**fields)
    assert (answer.calls, answer.finish) == ([("lax", '{"s": "a"}')], "length")
