"""Large bodies, hopeless prompts and slow clients, against the HTTP layer alone. benchmarks/heavy.py times them."""

import asyncio
import json
import threading
import tracemalloc

import pytest

from braid.api import endpoint, limits
from braid.api.dialects import reply
from braid.api.dialects.body import parse, replace_lone_surrogates
from braid.api.dialects.chat import ChatCompletionRequest
from braid.api.dialects.schema import CompletionRequest
from braid.api.errors import ApiError
from braid.api.prompt import escape
from braid.api.prompt import tokenizer as tokenizing
from braid.api.prompt.template import Template
from braid.api.threads import LARGE_BODY_THREADS
from tests.api.scripted import Api, Reply

TEXT, HI = "/v1/completions", {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture
def api(tmp_path):
    return Api(tmp_path, max_model_len=4096)


@pytest.fixture
def batches(monkeypatch):
    """The characters in each call to the tokenizer. A call waits while `go` is clear."""

    class Batches(list):
        go = threading.Event()

    def encode_pieces(self, pieces):
        seen.append(sum(map(len, pieces)))
        assert seen[-1] < 100 or seen.go.wait(60)
        return original(self, pieces)

    seen, original = Batches(), tokenizing.Tokenizer._encode_pieces
    seen.go.set()
    monkeypatch.setattr(tokenizing.Tokenizer, "_encode_pieces", encode_pieces)
    monkeypatch.setattr(tokenizing, "BATCH_CHARS", 4096)
    monkeypatch.setattr(tokenizing, "COUNTED_EXCESS", 1000)
    yield seen
    seen.go.set()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


def words(count, salt=""):
    return " ".join(f"{number}{salt}w a" for number in range(count))


def with_peak(work):
    """Its result, and the most bytes that it held."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_unknown_field_is_skipped_without_being_built():
    body = b'{"messages": [], "unknown": [%b[]]}' % (b"[]," * 1_000_000)
    fields, peak = with_peak(lambda: parse(body, ChatCompletionRequest))
    assert fields == {"messages": []} and peak < len(body) / 10


def test_mending_one_surrogate_builds_nothing_for_the_other_escapes():
    text = json.dumps("\\ud83d😀" * 50_000 + "\ud83d").encode()
    result, peak = with_peak(lambda: replace_lone_surrogates(text))
    assert json.loads(result) == "\\ud83d😀" * 50_000 + "\ufffd" and peak < 4 * len(text)


def test_text_full_of_special_tokens_is_escaped_in_little_memory():
    text, escaper = "<|user|>" * 100_000, escape.Escaper(["<|user|>"])
    escaped, peak = with_peak(lambda: escaper.text(text))
    assert escaped == f"<{escape.BREAK}|user|>" * 100_000 and peak < 5 * len(text)


@pytest.mark.parametrize("window", range(1, 12))
def test_no_spelling_survives_at_the_edge_of_a_window(monkeypatch, window):
    monkeypatch.setattr(escape, "WINDOW_CHARS", window)
    spellings, text = ["|a|", "<|a|b>", "<c<d>", "<d>"], "x|a|a|a|<|a|b><c<d>y<c<d>" * 3
    escaped = escape.Escaper(spellings).text(text)
    assert escape.unescaped(escaped) == text and not any(spelling in escaped for spelling in spellings)


def test_values_inside_the_arguments_of_calls_count_together(api, monkeypatch):
    def history(calls):
        made = {"function": {"name": "f", "arguments": json.dumps({"x": [[]] * 40})}}
        return [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [made] * calls}]

    monkeypatch.setattr(limits, "JSON_OBJECTS", 100)
    assert api.chat(messages=history(2)).status == 200
    assert "The arguments of the calls may hold at most" in api.chat(messages=history(3)).json["error"]["message"]


@pytest.mark.parametrize("count", [0, 1, 100, 50_000])
def test_a_long_list_of_tokens_is_written_without_an_object_for_each(monkeypatch, count):
    monkeypatch.setattr(reply, "LIST_BATCH", 100)
    text, peak = with_peak(lambda: reply.json_list(range(1000, 1000 + count)))
    assert json.loads(bytes(text)) == list(range(1000, 1000 + count)) and peak < 10_000 + 2 * len(text)


@pytest.mark.parametrize(("item", "most"), [([], 100), ({}, 100), ("ab", 100), (7, 400)])
def test_a_field_that_is_read_holds_a_bounded_number_of_values_whatever_its_strings_hold(monkeypatch, item, most):
    monkeypatch.setattr(limits, "JSON_OBJECTS", 100)
    monkeypatch.setattr(limits, "JSON_VALUES", 400)
    fields = {"messages": ['[{",\\' * 500, *[item] * (most - 2)]}
    assert parse(json.dumps(fields).encode(), ChatCompletionRequest) == fields
    fields["messages"] += [item] * 4
    with pytest.raises(ApiError, match="at most 400 values"):
        parse(json.dumps(fields).encode(), ChatCompletionRequest)


def test_only_a_body_that_may_hold_token_ids_holds_millions_of_numbers():
    ids = [7] * (limits.JSON_VALUES + 2)
    assert parse(json.dumps({"prompt": ids}).encode(), CompletionRequest) == {"prompt": ids}
    with pytest.raises(ApiError, match=f"at most {limits.JSON_VALUES} values"):
        parse(json.dumps({"messages": [{"unknown": ids}]}).encode(), ChatCompletionRequest)


@pytest.mark.parametrize(
    "text",
    [words(50_000), "".join(f"{n}中文，" for n in range(50_000)), "".join(f"{n}中" for n in range(50_000))],
    ids=["words", "clauses", "unbroken"],
)
def test_a_hopeless_prompt_is_refused_after_a_little_of_it_is_tokenised(api, batches, text):
    for path, body in [
        (TEXT, {"prompt": text}),
        (TEXT, {"prompt": text, "truncate_prompt_tokens": 10**6}),
        ("/v1/messages", {"messages": [{"role": "user", "content": text}]}),
    ]:
        batches.clear()
        refusal = api.send(path, body)
        estimate = int(refusal.json["error"]["message"].partition("about ")[2].split()[0])
        assert refusal.status == 400 and sum(batches) < 12_000
        assert estimate == pytest.approx(len(text.encode()), rel=0.25)


def test_a_prompt_of_more_words_than_the_context_has_tokens_is_refused_after_one_batch(tmp_path, batches):
    api = Api(tmp_path, max_model_len=40_000)
    assert api.send(TEXT, {"prompt": words(50_000)}).status == 400 and len(batches) == 1


def test_a_hopeless_last_message_is_refused_before_the_template_copies_it(api, batches, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_BODY_BYTES", 10_000)
    messages = [{"role": "user", "content": "😀" + words(5000)}]
    assert api.chat(messages=messages, truncate_prompt_tokens=-1, max_tokens=1).status == 200
    monkeypatch.setattr(Template, "render", lambda *_: "")
    assert api.chat(messages=messages).json["error"]["code"] == "context_length_exceeded"


def test_a_long_prompt_that_may_be_truncated_or_is_only_counted_is_tokenised_whole(api, batches):
    text = words(3000) + "中" * 5000
    assert api.send("/tokenize", {"prompt": text}).json["count"] == len(text.encode())
    assert api.send(TEXT, {"prompt": text + "end", "truncate_prompt_tokens": 3}).status == 200 and api.prompt == "end"


def test_large_bodies_hold_up_no_small_one_and_their_work_stops_when_their_clients_go(api, batches, monkeypatch):
    async def scenario():
        gone = asyncio.Event()
        calls = [api.call("/tokenize", {"prompt": words(5000, salt)}, hang_up=gone) for salt in "abcdefgh"]
        large = asyncio.gather(*calls)
        await until(lambda: len(batches) == LARGE_BODY_THREADS)
        assert (await api.call(TEXT, HI)).status == 200
        gone.set()
        await large
        batches.clear()
        batches.go.set()
        assert (await api.call(TEXT, HI | {"padding": "x" * 20_000})).status == 200  # It waits for the same threads.
        await asyncio.sleep(0.1)
        assert sum(batches) < 100

    monkeypatch.setattr(limits, "LARGE_BODY_BYTES", 10_000)
    batches.go.clear()
    asyncio.run(scenario())


def test_the_bodies_in_flight_are_bounded_and_large_ones_leave_room_for_the_rest(api, monkeypatch):
    async def scenario():
        api.say(finish := asyncio.Event(), "Hi")
        large, small = HI | {"padding": "x" * 4000}, HI | {"padding": "x" * 900}
        calls = [asyncio.create_task(api.call(TEXT, body)) for body in [large] * 3 + [small] * 14]
        await until(lambda: api.backend.open + sum(call.done() for call in calls) == len(calls))
        finish.set()
        statuses = [each.status for each in await asyncio.gather(*calls)]
        assert statuses == [200, 200, 503] + [200] * 12 + [503] * 2
        assert (await api.call(TEXT, large)).status == 200

    monkeypatch.setattr(limits, "LARGE_BODY_BYTES", 1000)
    monkeypatch.setattr(limits, "ALL_BODIES_BYTES", 20_000)
    asyncio.run(scenario())


def test_a_body_that_stops_coming_times_out(api, monkeypatch):
    async def scenario():
        incoming, sent = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": b"{", "more_body": True})
        await api.app({"type": "http", "method": "POST", "path": TEXT, "headers": []}, incoming.get, sent.put)
        return sent.get_nowait()["status"]

    monkeypatch.setattr(limits, "BODY_S", 0.01)
    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == 408


def test_the_clients_furthest_behind_are_cut_off_once_too_much_is_unread(api, monkeypatch):
    async def scenario():
        reading = asyncio.Event()

        def begin(tokens, **options):
            return asyncio.create_task(api.call(TEXT, HI | {"max_tokens": tokens, "stream": True}, **options))

        little, much = begin(10, reading=reading), begin(1000, reading=reading)
        assert (await much).body == b""
        assert (await begin(1000)).events[-1] == "[DONE]" and not little.done()
        reading.set()
        assert (await little).events[-1] == "[DONE]" and not api.backend.open

    monkeypatch.setattr(limits, "ALL_UNREAD_BYTES", 100_000)
    api.say("a" * 1000)
    asyncio.run(asyncio.wait_for(scenario(), 30))


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_reads_nothing_for_too_long_is_cut_off(api, monkeypatch, stream):
    monkeypatch.setattr(limits, "UNREAD_S", 0.05)
    call = api.call(TEXT, HI | {"stream": stream}, reading=asyncio.Event())
    assert asyncio.run(asyncio.wait_for(call, 30)) == Reply() and not api.backend.open


def test_a_large_answer_arrives_whole_in_slices(api, monkeypatch):
    whole = api.send("/tokenize", {"prompt": words(100)}).body
    monkeypatch.setattr(endpoint, "SLICE_BYTES", 100)
    assert api.send("/tokenize", {"prompt": words(100)}).body == whole
