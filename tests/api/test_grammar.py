"""The grammars that reach the engine, held against llguidance's matcher."""

import json
import random

import jsonschema
import pytest

from tests.api.grammars import allowed, matcher, random_answer
from tests.api.scripted import call, tool
from tests.api.templates import FAMILIES, said_by, sample_calls

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


@pytest.mark.parametrize("family", [*FAMILIES, "GLM-5.2", "GLM-4.5", "Qwen3-0.6B", "plain"])
def test_required_tools_allow_what_the_template_writes(make_api, family):
    api, rng = make_api(family), random.Random(family)
    for _ in range(8):
        tools, calls = sample_calls(rng)
        text = said_by(api, tools, calls)
        wrong = ["", "Hello", "Hi" + text, text[:-3], text.replace(calls[0][0], "other", 1)]
        assert allowed(api, [text, *wrong], tools=tools, tool_choice="required") == [text]


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_tool_grammar_allows_parses_to_valid_arguments(make_api, family):
    api, rng = make_api(family), random.Random(family)
    declared = tool(
        "f",
        strict=True,
        mode={"enum": ["a", "b c"]},
        code={"type": "string", "pattern": "^[a-c]{2}$|^x$"},
        note={"type": "string", "minLength": 1, "maxLength": 4},
        port={"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        item={"$ref": "#/$defs/item"},
    )
    parameters = declared["function"]["parameters"]
    item = {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2}
    parameters |= {"$defs": {"item": item, "flag": {"type": "boolean"}}, "additionalProperties": False}
    parameters["required"].remove("note")
    fields = dict(tools=[declared, tool("g")], tool_choice={"function": {"name": "f"}}, reasoning_effort="none")
    start = matcher(api, **fields)
    for _ in range(15):
        api.say(random_answer(start, rng))
        [(name, arguments)] = api.answer(**fields).calls
        assert name == "f"
        jsonschema.validate(json.loads(arguments), parameters)


def test_only_strict_tools_are_held_to_their_schema_under_auto(make_api):
    api, tools = make_api(), [tool("tight", strict=True, n="integer"), tool("loose", n="integer")]
    good = ["Hello <b>", "Sure.\n" + call("tight", n=1) + call("loose", n=2)]
    bad = [call("tight", n="x"), call("tight"), call("other")]
    assert allowed(api, [*good, call("loose", m="x"), *bad], tools=tools) == [*good, call("loose", m="x")]
    assert allowed(api, good, tools=tools, parallel_tool_calls=False) == good[:1]
    assert allowed(make_api(strict_tools=True), [*good, call("loose", m="x")], tools=tools) == good
    api.chat(tools=tools[1:])
    assert api.request.sampling.grammar is None


def test_a_json_format_leaves_room_for_calls(api):
    shape = form("json_schema", json_schema={"name": "n", "schema": SCHEMA})
    good = ['{"n": 1}', call("f")]
    assert allowed(api, [*good, "Hello", "{}"], tools=[tool("f")], response_format=shape) == good


TAGS = {"structures": [{"begin": "<f=n>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<f="]}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, ['{"a": [1]}'], ["[1]", "{" + " " * 41 + "}"]),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, ['{\n  "n": 1\n}'], ["{}"]),
        ({"response_format": {"type": "structural_tag", **TAGS}}, ["hi", 'a <f=n>{"n": 1}</f> b'], ["<f=n>{}</f>"]),
        ({"structured_outputs": {"structural_tag": json.dumps(TAGS)}}, ['<f=n>{"n": 1}</f>'], ["<f=m>"]),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, ['{"n":1}'], ['{"n":"1"}']),
        ({"structured_outputs": {"json_object": True}}, ["{}"], ["1"]),
        ({"structured_outputs": {"regex": r"\d+/\d"}}, ["12/3"], ["12/"]),
        ({"structured_outputs": {"choice": ["yes", 'n"o😀', call("f")]}}, ["yes", 'n"o😀', call("f")], ["ye"]),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]+'}}, ["a12"], ["a"]),
        ({"structured_outputs": {"grammar": 'start: "a" /[0-9]+/'}}, ["a12"], ["a"]),
        ({"guided_json": SCHEMA}, ['{"n":1}'], ["{}"]),
        ({"guided_regex": "a+"}, ["aa"], ["b"]),
        ({"guided_choice": ["a"]}, ["a"], ["b"]),
        ({"guided_grammar": 'root ::= "a"'}, ["a"], ["b"]),
    ],
)
def test_each_kind_of_constraint_is_enforced(api, fields, good, bad):
    assert allowed(api, good + bad, **fields) == good
    grammar = api.request.sampling.grammar
    api.send("/v1/completions", {"prompt": "x"} | fields)
    assert api.request.sampling.grammar == grammar


def form(kind, **fields):
    return {"type": kind, **fields}


def const(value):
    return form("const_string", value=value)


TEXT, DIGITS, F, G = form("any_text"), form("regex", pattern="[0-9]+"), '<f=n>{"n":1}</f>', "<f=g>any < text</g>"
BOTH = [
    {"begin": "<f=n>", "content": form("json_schema", json_schema=SCHEMA), "end": "</f>"},
    form("tag", begin="<f=g>", content=TEXT, end=["</g>", "</f>"]),
]
TRIGGERED = form("triggered_tags", triggers=["<f="], tags=BOTH)
SEPARATED = form("tags_with_separator", separator=",", tags=BOTH)
GLM_CALL = form("tag", begin="<tool_call>f", end="</tool_call>")
GLM_CALL["content"] = form("json_schema", json_schema=SCHEMA, style="glm_xml")


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        (TRIGGERED | {"excludes": ["no"]}, ["", "hi", f"a{F}b{G}{F}c"], ["<f=n>{}</f>", "<f=g>open", "<f=x>", "a no"]),
        (TRIGGERED | {"at_least_one": True}, [F, f"{G}a{F}b"], ["", "hi", f"a{F}"]),
        (TRIGGERED | {"stop_after_first": True}, ["hi", f"a{F}"], [f"{F}a", F + F]),
        (TRIGGERED | {"at_least_one": True, "stop_after_first": True}, [F, G], ["", f"a{F}", f"{F}a"]),
        (SEPARATED, ["", F, f"{F},{G},{F}"], ["a", F + F, f"{F},"]),
        (SEPARATED | {"at_least_one": True, "stop_after_first": True}, [F], ["", f"{F},{F}"]),
        (form("tag", begin="[", content=TRIGGERED, end="]"), ["[]", f"[a{F}b]"], ["[a", "[a]b]"]),
        (form("sequence", elements=[TEXT, BOTH[1], DIGITS, const("0")]), [f"a{G}100", f"{G}10"], ["a", f"{G}0"]),
        (form("or", elements=[const("yes"), DIGITS, const("")]), ["yes", "12", ""], ["yes1"]),
        (form("sequence", elements=[form("or", elements=[const("")] * 2)] * 99 + [DIGITS]), ["1"], [""]),
        (form("any_text", excludes=["x"]), ["", "abc"], ["axb"]),
        (form("json_schema", json_schema=True), ["[1]"], ["["]),
        (form("repeat", min=2, max=3, content=const("ab")), ["abab", "ababab"], ["ab", "abababab"]),
        (form("plus", content=form("optional", content=BOTH[1])), ["", G + G], ["a"]),
        (form("star", content=GLM_CALL), ["", call("f", n=1) * 2], [call("f", n="x"), call("f")]),
    ],
)
def test_each_structural_format_is_enforced(api, shape, good, bad):
    assert allowed(api, good + bad, response_format={"type": "structural_tag", "format": shape}) == good


@pytest.mark.parametrize(
    "shape",
    [
        None,
        form("token", token=1),
        form("or", elements=[]),
        form("sequence", elements=[TEXT, DIGITS]),
        form("repeat", min=3, max=2, content=DIGITS),
        TRIGGERED | {"triggers": ["<g="]},
    ],
)
def test_a_structural_format_that_cannot_be_enforced_is_refused(api, shape):
    error = api.chat(response_format={"type": "structural_tag", "format": shape}).json["error"]
    assert error["type"] == "BadRequestError" and error["param"].startswith("structural_tag")


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": '"a<think>"'},
        {"guided_json": {"const": "a<think>"}},
        {"guided_grammar": 'root ::= "\\"a<think>\\""'},
    ],
)
def test_fixed_text_may_spell_a_special_token(api, fields):
    state, tokens = matcher(api, **fields), []
    while not state.is_stopped():
        tokens.append(state.compute_logit_bias().index(200))
        state.consume_token(tokens[-1])
    assert not state.is_error() and json.loads(api.tokenizer.decode(tokens)) == "a<think>"


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"grammar": ""}},
        {"structured_outputs": {"grammar": "start: missing"}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"json": {"type": "nothing"}}},
        {"structured_outputs": {"json": {"type": "integer", "minimum": 2, "maximum": 1}}},
        {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
        {"structured_outputs": {"json": {"$ref": "other.json"}}},
        {"structured_outputs": {"json": {"description": "x" * 2**20}}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "yaml"}},
        {"response_format": {"type": "json_object"}, "guided_regex": "a"},
        {"tool_choice": "required"},
        {"tools": [tool("f", strict=True, a={"type": "string", "not": {"const": "x"}})]},
        {"tools": [tool("f", strict=True, a={"$ref": "#/properties/a"})]},
        {"tools": [tool("f")], "tool_choice": {"function": {"name": "g"}}},
        {"tools": [tool("f")], "tool_choice": "required", "guided_regex": "a"},
        {"tools": [tool("f", strict=True, a={"type": "array", "uniqueItems": True})]},
    ],
)
def test_a_constraint_that_cannot_be_met_never_reaches_the_engine(api, fields):
    assert api.chat(**fields).status == 400 and not api.backend.requests


FRAGILE = [
    ({"type": "string", "pattern": "^(?!-)a+$"}, "aa"),
    ({"type": "string", "pattern": r"\ba\b"}, "a"),
    ({"type": "array", "items": {"type": "number", "maximum": 1.797e308}}, [1.5]),
]


@pytest.mark.parametrize("family", ["glm", "qwen3"])
@pytest.mark.parametrize(("schema", "value"), FRAGILE)
def test_only_a_strict_schema_is_refused_for_a_keyword_that_does_not_compile(make_api, family, schema, value):
    api = make_api(family)
    tools = [tool("grep", pattern=schema, maximum="integer")]
    good, bad = (said_by(api, tools, [("grep", {"pattern": value, "maximum": most})]) for most in (1, "x"))
    assert allowed(api, [good, bad], tools=tools, tool_choice="required") == [good]
    assert api.chat(tools=[tool("grep", strict=True, pattern=schema)], tool_choice="required").status == 400

    def held(strict):
        return form("json_schema", json_schema={"schema": schema, "strict": strict})

    for more in ({}, {"tools": [tool("f")]}):
        assert allowed(api, [json.dumps(value), "{}"], response_format=held(False), **more) == [json.dumps(value)]
        assert api.chat(response_format=held(True), **more).status == 400


def test_a_schema_that_compiles_keeps_its_keywords_without_strict(api):
    tools, texts = [tool("f", a={"type": "string", "pattern": "^a$"})], [call("f", a="a"), call("f", a="b")]
    assert allowed(api, texts, tools=tools, tool_choice="required") == texts[:1]
