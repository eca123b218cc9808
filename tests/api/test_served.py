"""The official SDKs against `serve run`, with a tiny random GLM that drafts. Grammars make it say given things."""

import http.client
import json
import random
import time
from contextlib import closing
from itertools import pairwise

import anthropic
import jsonschema
import openai
import pytest

from tests.api.scripted import call
from tests.api.templates import FAMILIES
from tests.checkpoints import oracle_logprobs
from tests.make_checkpoint import write_checkpoint
from tests.serving.server import serve_run, wait_until

KEY = "sesame"
SYSTEM = "You know the tides. " * 8
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}, "days": {"enum": [1, 2]}}}
PORT |= {"required": ["port", "days"], "additionalProperties": False}
TIDE = {"name": "tide", "description": "Heights", "parameters": PORT}
TWO_CALLS = "Also:" + call("tide", port="Cork", days=2) + call("tide", port="Brest", days=1)
TWO_ARGUMENTS = [{"port": "Cork", "days": 2}, {"port": "Brest", "days": 1}]
FINAL = "6.1 m, 中文"
BLANKS = (197, 198, 201, 220)  # Tab, line ends and space, with which random weights would pad every gap in JSON.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint("tiny", tmp_path_factory.mktemp("glm"), layers=3, draftable=True)
    (folder / "chat_template.jinja").write_text(FAMILIES["glm"])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    (keys := folder / "keys").write_text(KEY)
    sizes = dict(
        max_model_len=2048, max_num_seqs=8, kv_cache_tokens=16384, num_speculative_tokens=3, thinking_token_budget=3
    )
    sizes |= dict(enable_control_routes=True, profile_dir=str(folder / "traces"))
    with serve_run(model=str(folder), served_model_name="m", device="cpu", api_key_file=str(keys), **sizes) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key=KEY, max_retries=0, timeout=240)


def saying(text=None, **more):
    """Greedy, and with no special token in the reasoning, where it would end the turn or be dropped on replay."""
    bias = {str(token): -100 for token in (*BLANKS, *range(256, 512))}
    return {"extra_body": {"temperature": 0, "logit_bias": bias} | ({"guided_choice": [text]} if text else {}) | more}


def metric(client, name):
    lines = client.get(str(client.base_url).replace("/v1/", "/metrics"), cast_to=str).splitlines()
    values = [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{")]
    assert values
    return sum(values)


def assert_each_turn_reused_the_last(usages):
    """`usages`: (prompt tokens, cached tokens). The cache works in blocks of 64."""
    for (before, _), (_, cached) in pairwise(usages):
        assert cached >= before // 64 * 64 > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_chat_completions(client, stream):
    messages, usages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Tides?"}], []

    def turn(**fields):
        fields |= dict(model="m", messages=messages, tools=[{"type": "function", "function": TIDE | {"strict": True}}])
        if stream:
            with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(**fields)
        message = reply.choices[0].message
        assert message.reasoning == message.reasoning_content != ""
        usages.append((reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens))
        calls = message.tool_calls or []
        messages.extend([message, *({"role": "tool", "tool_call_id": one.id, "content": "6.1"} for one in calls)])
        return (
            message.content or "",
            [json.loads(one.function.arguments) for one in calls],
            reply.choices[0].finish_reason,
        )

    _, [arguments], finish = turn(tool_choice="required", parallel_tool_calls=False, **saying())
    jsonschema.validate(arguments, PORT)
    assert finish == "tool_calls"
    assert turn(**saying(TWO_CALLS)) == ("Also:", TWO_ARGUMENTS, "tool_calls")
    assert turn(**saying(FINAL)) == (FINAL, [], "stop")
    assert_each_turn_reused_the_last(usages)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_messages(server, stream):
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, timeout=240)
    messages, usages = [{"role": "user", "content": "Tides?"}], []

    def turn(**fields):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(messages)};"}
        shared = dict(model="m", messages=messages, tools=[{"name": "tide", "input_schema": PORT}])
        shared |= dict(system=[billing, {"type": "text", "text": SYSTEM}], thinking={"type": "adaptive"})
        counted = client.messages.count_tokens(**shared).input_tokens
        if stream:
            with client.messages.stream(max_tokens=32000, **shared, **fields) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(max_tokens=32000, **shared, **fields)
        assert reply.content[0].thinking and reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        usages.append((counted, reply.usage.cache_read_input_tokens))
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": one.id, "content": "6.1"} for one in calls]
        messages.extend([{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}])
        messages.append({"role": "system", "content": "Keep going"})
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, [one.input for one in calls], reply.stop_reason

    _, [arguments], finish = turn(tool_choice={"type": "tool", "name": "tide"}, **saying())
    jsonschema.validate(arguments, PORT)
    assert finish == "tool_use"
    assert turn(**saying(TWO_CALLS)) == ("Also:", TWO_ARGUMENTS, "tool_use")
    assert turn(**saying(FINAL)) == (FINAL, [], "end_turn")
    assert_each_turn_reused_the_last(usages)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_responses(client, stream):
    items, usages = [{"role": "user", "content": "Tides?"}], []
    tools = [{"type": "function", **TIDE}, {"type": "custom", "name": "patch"}]

    def turn(**fields):
        fields |= dict(model="m", instructions=SYSTEM, input=items, tools=tools, store=False)
        if stream:
            with client.responses.stream(**fields) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**fields)
        assert reply.status == "completed" and reply.output[0].content[0].text
        usages.append((reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens))
        calls = [item for item in reply.output if item.type.endswith("_call")]
        items.extend(
            [*reply.output, *({"type": f"{c.type}_output", "call_id": c.call_id, "output": "6.1"} for c in calls)]
        )
        return reply.output_text, [c.input if c.name == "patch" else json.loads(c.arguments) for c in calls]

    _, [arguments] = turn(tool_choice={"type": "function", "name": "tide"}, **saying())
    jsonschema.validate(arguments, PORT)
    assert turn(**saying(TWO_CALLS + call("patch", input='+"a"\n'))) == ("Also:", [*TWO_ARGUMENTS, '+"a"\n'])
    assert turn(**saying(FINAL)) == (FINAL, [])
    assert_each_turn_reused_the_last(usages)


def test_a_turn_says_why_it_missed_the_cache(server, client):
    def why(*questions):
        messages = [{"role": "system", "content": SYSTEM * 2}, *({"role": "user", "content": q} for q in questions)]
        headers = {"x-session-id": "s", "x-explain-cache": "true"}
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=1, extra_headers=headers)
        found, cached = reply.cache_explanation, reply.usage.prompt_tokens_details.cached_tokens
        return found["reason"], found["diverged_in"], cached and cached == found["matched_tokens"]

    assert why("One", "Two")[0] == "unknown"
    assert why("One", "Two") == ("hit", None, True)
    assert why("One", "Three") == ("diverged", "messages[2]", True)
    client.post(server.url + "/reset_prefix_cache", cast_to=object)
    assert why("One", "Three") == ("evicted", None, 0)


def test_a_profile_leaves_a_trace(server, client, folder):
    client.post(server.url + "/start_profile", cast_to=object)
    client.completions.create(model="m", prompt="Tides", max_tokens=1)
    client.post(server.url + "/stop_profile", cast_to=object)
    client.completions.create(model="m", prompt="Tides", max_tokens=1)  # The rank takes this after it has written.
    [trace] = (folder / "traces").iterdir()
    assert any(event["name"].startswith("aten::") for event in json.loads(trace.read_bytes())["traceEvents"])


def test_the_sdks_raise_their_own_errors(server, client):
    messages = [{"role": "user", "content": "x" * 3000}]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        client.chat.completions.create(model="m", messages=messages, stream=True)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic.Anthropic(base_url=server.url, api_key=KEY).messages.create(
            model="m", messages=messages, max_tokens=9
        )
    assert server.get("/health_generate")[0] == 200 and KEY not in server.log()


@pytest.mark.parametrize("budget", [0, 4, 5, 6, 7])
def test_reasoning_closes_at_its_budget_and_the_grammar_takes_over(client, budget):
    """Five budgets put the boundary at every place in a run of four verified tokens."""
    reply = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "Where?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "port", "schema": PORT}},
        **saying(thinking_token_budget=budget),
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == budget
    jsonschema.validate(json.loads(reply.choices[0].message.content), PORT)


def test_a_grammar_s_end_wins_over_min_tokens(client):
    for pattern, least, most in (("a{3}", 3, 3), ("a+", 12, 30)):
        extra = {"guided_regex": pattern, "min_tokens": 12}
        [choice] = client.completions.create(model="m", prompt="Tides", max_tokens=30, extra_body=extra).choices
        assert set(choice.text) == {"a"} and least <= len(choice.text) <= most


def test_a_response_has_one_request_id(server):
    for path, headers in [("/v1/models/m", {}), ("/v1/models/m", {"x-request-id": "mine"}), ("/no/such/route", {})]:
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("GET", path, headers=headers | {"x-api-key": KEY})
            answered = connection.getresponse().headers
        assert answered.get_all("x-request-id") == [headers.get("x-request-id", answered["request-id"])]


def test_penalties_count_the_drafts_before_them(client, folder):
    prompt, accepted = [5, 6, 7] * 10, metric(client, "spec_decode_num_accepted_tokens_total")
    allowed = list(range(12))  # Few enough that tokens must repeat.
    for extra in ({}, {"allowed_token_ids": allowed}):
        extra |= {"ignore_eos": True, "return_token_ids": True}
        reply = client.completions.create(
            model="m", prompt=prompt, max_tokens=40, temperature=0, frequency_penalty=2, extra_body=extra
        )
        tokens = reply.choices[0].token_ids
        rows = oracle_logprobs(folder, prompt + tokens)[len(prompt) - 1 : -1].tolist()
        candidates = extra.get("allowed_token_ids", range(512))
        assert tokens == [max(candidates, key=lambda t: row[t] - 2 * tokens[:i].count(t)) for i, row in enumerate(rows)]
    wait_until(lambda: metric(client, "spec_decode_num_accepted_tokens_total") > accepted, 20, "accepted drafts")


def test_a_stop_inside_an_accepted_run(client):
    fields = dict(model="m", prompt=[9, 8], max_tokens=30, temperature=0, logprobs=0)
    fields["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    chunks = [chunk.choices[0] for chunk in client.completions.create(**fields, stream=True)]
    ids = [token for chunk in chunks for token in chunk.token_ids]
    words = [word for chunk in chunks for word in chunk.logprobs.tokens]
    firsts = [at for at, word in enumerate(words) if word.startswith(" w") and word not in "".join(words[:at])]
    assert len({at % 4 for at in firsts[:6]}) > 1 and len(chunks) < len(ids)
    for at in firsts[:6]:
        reply = client.completions.create(**fields, stop=[words[at]])
        choice = reply.choices[0]
        assert (choice.token_ids, choice.logprobs.tokens) == (ids[: at + 1], words[: at + 1])
        assert (reply.usage.completion_tokens, choice.stop_reason) == (at + 1, words[at])


def test_one_request_may_hold_many_sequences(client, folder):
    """As lm-eval sends them. Each is a call of its own through Serve's router."""
    prompts = [[number, 7, 9] for number in range(6)]
    fields = dict(model="m", prompt=prompts, n=3, max_tokens=1, echo=True, logprobs=1, timeout=60)
    choices = client.completions.create(**fields).choices
    assert [choice.index for choice in choices] == list(range(18))
    for choice in choices:
        rows = oracle_logprobs(folder, prompts[choice.index // 3])
        assert choice.logprobs.token_logprobs[1:-1] == pytest.approx([rows[0, 7].item(), rows[1, 9].item()], abs=1e-3)


def test_neither_bad_requests_nor_hang_ups_disturb_a_stream(server, client):
    fields = dict(model="m", prompt="Tides", max_tokens=60, seed=1, extra_body={"ignore_eos": True})
    expected = client.completions.create(**fields).choices[0].text
    stream = client.completions.create(**fields, stream=True)
    texts, rng, connections = [next(stream).choices[0].text], random.Random(0), []
    with pytest.raises(openai.BadRequestError, match="top_logprobs"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "x"}], top_logprobs=500000)
    for number in range(300):  # Eight run, in prefill or decode, and the rest queue.
        body = dict(prompt=rng.choices(range(256), k=100), max_tokens=1900, ignore_eos=True, stream=number % 2 == 0)
        connections.append(http.client.HTTPConnection("127.0.0.1", server.port))
        connections[-1].request("POST", "/v1/completions", json.dumps(body), {"x-api-key": KEY})
        if number % 3 == 0:  # These hang-ups overtake their requests on the way through the proxy.
            connections[-1].close()
    wait_until(lambda: metric(client, "num_requests_waiting") > 0, 120, "a queue")
    for connection in connections:
        connection.close()
    assert "".join(texts + [chunk.choices[0].text for chunk in stream]) == expected
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: not any(metric(client, name) for name in gauges), 60, "the gauges to return to 0")
    assert client.completions.create(**fields).choices[0].text == expected


def test_a_hang_up_is_seen_when_the_body_came_after_the_headers(server, client):
    """HAProxy 2.8 misses every such hang-up if it may splice the body."""
    before, body = metric(client, "generation_tokens_total"), b'{"prompt": "x", "max_tokens": 2000, "ignore_eos": true}'

    def late():
        time.sleep(0.5)
        yield body

    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/completions", late(), {"x-api-key": KEY, "content-length": len(body)})
    wait_until(lambda: metric(client, "num_requests_running") == 1, 60, "it to run")
    connection.close()
    wait_until(lambda: metric(client, "num_requests_running") == 0, 240, "it to end")
    assert metric(client, "generation_tokens_total") - before < 2000
