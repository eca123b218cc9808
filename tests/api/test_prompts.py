"""Rendering and tokenising: what clients replay must extend the prompt of the turn before."""

import json
import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from braid.api.prompt import tokenizer as ours
from braid.api.prompt.escape import Escaper
from braid.config import ConfigError
from tests.api.scripted import MARKERS, SPECIAL, Api, tool
from tests.api.templates import FAMILIES, REAL_NAMES

USER = {"role": "user", "content": "Scan it"}
CALL = {"id": "c1", "type": "function", "function": {"name": "scan", "arguments": '{"z": "é", "a": 1}'}}
SCAN = tool("scan", z="string", a="integer")
GPT_4_WORDS = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def rendered(api, *messages, **fields):
    reply = api.chat(messages=list(messages), return_prompt_text=True, max_tokens=1, **fields)
    assert reply.status == 200, reply.body
    assert reply.json["prompt_text"] == api.prompt
    return api.prompt


@pytest.mark.parametrize("family", ["glm", *REAL_NAMES])
def test_reasoning_survives_replay_under_any_name(make_api, family):
    api, result = make_api(family), {"role": "tool", "tool_call_id": "c1", "content": "ok"}
    ways = [
        {"reasoning": "a thought"},
        {"reasoning_content": "a thought", "content": None},
        {"content": [{"type": "thinking", "thinking": "a thought"}]},
        {"content": [{"type": "reasoning", "reasoning": "a thought"}]},
    ]
    [text] = {
        rendered(api, USER, {"role": "assistant", "tool_calls": [CALL]} | way, result, tools=[SCAN]) for way in ways
    }
    said = text.partition("a thought")[2]
    assert said and "None" not in said and 0 < said.index("é") < said.rindex("1")


@pytest.mark.parametrize("family", ["glm", "plain", *REAL_NAMES])
def test_a_tool_result_is_the_same_as_a_string_or_a_part(make_api, family):
    api, turn = make_api(family), {"role": "assistant", "tool_calls": [CALL]}
    ways = ["22/tcp open", [{"type": "text", "text": "22/tcp open", "cache_control": {"type": "ephemeral"}}]]
    [text] = {rendered(api, USER, turn, {"role": "tool", "content": way}, tools=[SCAN]) for way in ways}
    assert "22/tcp open" in text and '"properties"' in text


@pytest.mark.parametrize("family", [*FAMILIES, "plain", *REAL_NAMES])
def test_claude_code_reuses_the_turn_before(make_api, family):
    api = make_api(family)

    def turn(number, messages):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        system = [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        tools = [{"name": "scan", "input_schema": SCAN["function"]["parameters"]}]
        body = dict(system=system, messages=messages, tools=tools, max_tokens=64000, thinking={"type": "adaptive"})
        extras = dict(metadata={"user_id": "u"}, context_management={"edits": []})
        headers = {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}
        assert api.send("/v1/messages?beta=true", body | extras, headers).status == 200
        assert api.send("/v1/messages/count_tokens", body).json == {"input_tokens": len(api.request.prompt)}
        assert api.request.session_id == "s/a"
        return api.prompt

    history = [USER, {"role": "system", "content": "Reminder one"}]
    first = turn(1, history)
    history += [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "scan", "input": {"z": "é"}}]},
        {"role": "user", "content": [{"type": "text", "text": "Go on"}, {"type": "tool_result", "content": "22/tcp"}]},
        {"role": "system", "content": [{"type": "text", "text": "Reminder two"}]},
    ]
    second = turn(2, history)
    assert second.startswith(first.removesuffix("<think>\n")) and "billing" not in second
    order = [second.index(text) for text in ("Be brief.", "Scan it", "Reminder one", "22/tcp", "Go on", "Reminder two")]
    assert order == sorted(order)


@pytest.mark.parametrize("family", ["glm", "GLM-5.2", "GLM-5.3-Flash"])
def test_a_tool_loop_reuses_even_the_tokens_that_were_generated(make_api, family):
    api = make_api(family)
    said = "Look first.</think>On it.<tool_call>scan<arg_key>z</arg_key><arg_value>é</arg_value></tool_call>"
    api.say(said)
    message = api.chat(messages=[USER], tools=[SCAN]).json["choices"][0]["message"]
    first = api.prompt
    assert rendered(api, USER, message, {"role": "tool", "content": "ok"}, tools=[SCAN]).startswith(first + said)

    flat = [{"type": "function", **SCAN["function"]}]
    output = api.send("/v1/responses", dict(input=[USER], tools=flat)).json["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "ok"}
    api.send("/v1/responses", dict(input=[USER, *output, result], tools=flat))
    assert api.prompt.startswith(first + said)

    tools = [{"name": "scan", "input_schema": SCAN["function"]["parameters"]}]
    content = api.send("/v1/messages", dict(messages=[USER], tools=tools)).json["content"]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "ok"}]}
    api.send("/v1/messages", dict(messages=[USER, {"role": "assistant", "content": content}, result], tools=tools))
    assert api.prompt.startswith(first + said)


@pytest.mark.parametrize("family", ["glm", "GLM-5.2", "GLM-5.3-Flash", "Qwen3.5-35B-A3B"])
def test_a_deferred_tool_appears_only_where_it_is_loaded(make_api, family):
    api, tools = make_api(family), [{"name": "find"}, {"name": "late", "description": "SECRET", "defer_loading": True}]
    api.send("/v1/messages", dict(messages=[USER], tools=tools))
    first = api.prompt
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "find", "input": {}}]}
    reference = {"type": "tool_reference", "tool_name": "late"}
    for loading in (
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [reference]}]},
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}}]},
    ):
        api.send("/v1/messages", dict(messages=[USER, used, loading], tools=tools))
        assert "SECRET" not in first and api.prompt.index("SECRET") > api.prompt.index("Scan it")


@pytest.mark.parametrize("family", ["glm", "qwen3.5", *REAL_NAMES])
def test_developer_messages_are_never_dropped(make_api, family):
    rules = [{"role": "system", "content": "one"}, {"role": "developer", "content": "Rule two"}]
    text = rendered(make_api(family), *rules, USER, {"role": "developer", "content": "Rule three"})
    assert text.index("Rule two") < text.index("Scan it") < text.index("Rule three")


def test_template_variables_come_from_the_request_over_the_operator(make_api):
    source = (
        "{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }} {{ tone }} {{ eos_token }} {{ messages | length }}"
    )
    api = make_api(source, default_chat_template_kwargs={"thinking": False, "tone": "dry"})
    assert rendered(api, USER) == "False False  dry <|end|> 1"
    assert rendered(api, USER, reasoning_effort="high") == "True True high dry <|end|> 1"
    kwargs = {"enable_thinking": False, "tone": "warm", "messages": []}
    assert rendered(api, USER, reasoning_effort="low", chat_template_kwargs=kwargs) == "False False low warm <|end|> 1"


def test_a_final_message_can_be_continued(make_api):
    api, start = make_api("plain"), {"role": "assistant", "content": "It is "}
    assert rendered(api, USER, start, continue_final_message=True).endswith("assistant\nIt is ")
    assert api.chat(messages=[USER, start], continue_final_message=True, add_generation_prompt=True).status == 400
    api.send("/v1/messages", {"messages": [USER, start]})
    assert api.prompt.endswith("assistant\nIt is ")


def test_deepseek_v3_2_gets_a_built_in_template(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    api, thinking = Api(tmp_path, None), {"chat_template_kwargs": {"thinking": True}}
    calls = (
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="scan">\n'
        '<｜DSML｜parameter name="z" string="true">é</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
    )
    api.say(f"Hm</think>On it{calls}")
    said = api.chat(messages=[USER], tools=[SCAN], **thinking).json["choices"][0]["message"]
    assert api.prompt.startswith("You can call these tools") and said["tool_calls"][0]["function"] == CALL["function"]

    loop = [{"role": "system", "content": "Be brief."}, USER, said, *[{"role": "tool", "content": "6.1"}] * 2]
    start = "Be brief.<｜User｜>Scan it<｜Assistant｜>"
    rest = (
        f"</think>On it{calls}<|end|>\n\n<function_results>"
        + "\n<result>6.1</result>" * 2
        + "\n</function_results>\n\n"
    )
    assert rendered(api, *loop, **thinking) == f"{start}<think>Hm{rest}<think>"
    assert rendered(api, *loop) == f"{start}{rest}</think>"
    later = [{"role": "assistant", "content": "Done", "reasoning": "Good"}, {"role": "system", "content": "More"}]
    assert (
        rendered(api, *loop, *later, **thinking)
        == f"{start}{rest}</think>Done<|end|><｜User｜>More<｜Assistant｜><think>"
    )


def test_a_call_that_was_cut_short_can_be_replayed(api):
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "scan", "arguments": '{"z": "half'}}]}
    assert "<arg_value>half</arg_value>" in rendered(api, USER, broken, USER)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[0] }}",
        "{{ messages.append(1) }}",
        "{{ namespace().__class__.__mro__ }}",
        "{{ messages[0].clear() }}",
        "{% include 'x' %}",
    ],
)
def test_templates_run_in_a_sandbox(make_api, source):
    reply = make_api(source).chat()
    assert reply.status == 400 and "chat template failed" in reply.json["error"]["message"]


def test_templates_that_refuse_are_missing_or_are_broken(make_api, tmp_path):
    assert "no poems" in make_api("{{ raise_exception('no poems') }}").chat().json["error"]["message"]
    assert "no chat template" in make_api(None).chat().json["error"]["message"]
    with pytest.raises(ConfigError, match="not valid Jinja"):
        make_api("{% if %}")
    with pytest.raises(ConfigError, match="chat_template"):
        make_api(chat_template=str(tmp_path / "absent"))
    (tmp_path / "own").write_text("{% generation %}own{% endgeneration %}")
    assert rendered(make_api(chat_template=str(tmp_path / "own")), USER) == "own"
    foreign = make_api("{{ tools }}{% for m in messages %}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}.")
    assert "format that is not supported" in foreign.chat(tools=[SCAN]).json["error"]["message"]


def sample_text(rng, words):
    parts = [
        "the",
        "The",
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "cat",
        "'s",
        "12",
        ".",
        "é",
        "e\u0301",
        "中",
        "の",
        "，",
        "。",
        "да",
        "²",
        "<|a|>",
        "<|b|>",
        "<t>",
        "<|",
    ]
    return "".join(rng.choices(parts, k=words))


def trained(folder, style):
    """A tokenizer with real merges. Those of "metaspace" and "unsplit" span spaces, so words must not be cut."""
    inner = tokenizers.Tokenizer(models.BPE(byte_fallback=style == "metaspace"))
    inner.decoder = decoders.ByteLevel()
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style == "prefixed", use_regex=style != "unsplit")
    if style == "split":
        inner.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(GPT_4_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        inner.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if style == "metaspace":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    alphabet = [] if style == "metaspace" else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([sample_text(random.Random(seed), 50) for seed in range(200)], trainer)
    strips = dict(lstrip=style == "stripping", rstrip=style == "stripping")
    inner.add_special_tokens(["<|a|>", AddedToken("<|b|>", normalized=False, **strips)])
    inner.add_tokens(["<t>", *([AddedToken(".<|a", normalized=False)] if style == "overlapping" else [])])
    inner.post_processor = processors.TemplateProcessing(
        "<|a|> $A", special_tokens=[("<|a|>", inner.token_to_id("<|a|>"))]
    )
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|a|>"}')
    return inner


@pytest.mark.parametrize("style", ["gpt2", "split", "prefixed", "unsplit", "metaspace", "stripping", "overlapping"])
def test_cached_pieces_give_the_ids_of_a_full_pass(tmp_path, monkeypatch, style):
    monkeypatch.setattr(ours, "PIECE_CHARS", 8)
    monkeypatch.setattr(ours, "CACHE_CHARS", 20000)
    inner, rng, text = trained(tmp_path, style), random.Random(style), ""
    tokenizer = ours.Tokenizer(tmp_path)
    for _ in range(300):
        text = text[: rng.randint(len(text) * 3 // 4, len(text))] + sample_text(rng, 40)
        special = rng.random() < 0.5
        ids = tokenizer.encode(text, add_special_tokens=special).tolist()
        assert ids == inner.encode(text, add_special_tokens=special).ids and tokenizer._count_words(text) <= len(ids)
    assert sum(len(piece) + ours.ENTRY_CHARS for _, piece in tokenizer._cache) <= 20000


def test_the_next_turn_tokenises_only_its_new_text(tmp_path):
    inner, seen = trained(tmp_path, "split"), []
    tokenizer = ours.Tokenizer(tmp_path)

    class Counting:
        def encode_batch_fast(self, texts, **options):
            seen.extend(texts)
            return inner.encode_batch_fast(texts, **options)

    tokenizer._inner = Counting()
    history = "<|a|>" + "".join(f"the cat {number} " for number in range(2000))
    for text, salt, least, most in [
        (history, "", 20000, 30000),
        (history + "The end", "", 1, 1100),
        (history, "s", 20000, 30000),
    ]:
        seen.clear()
        assert tokenizer.encode(text, salt=salt).tolist() == inner.encode(text, add_special_tokens=False).ids
        assert least <= sum(map(len, seen)) <= most


@pytest.mark.parametrize("family", [*FAMILIES, "plain", *REAL_NAMES])
def test_text_that_spells_a_special_token_stays_text(make_api, family):
    api = make_api(family)

    def structure(text, said):
        made = {"id": text, "function": {"name": "scan", "arguments": {text: [text], "z": text}}}
        messages = [{"role": "system", "content": text}, {"role": "user", "content": [text], "name": text}]
        messages += [{"role": "assistant", "content": said, "reasoning": said, "tool_calls": [made]}]
        messages += [{"role": "tool", "content": text, "tool_call_id": text}]
        assert rendered(api, *messages, tools=[tool("scan", z={"description": text})]).count(text) >= 6
        return [token for token in api.request.prompt if token in api.tokenizer.get_added_tokens_decoder()]

    assert structure("".join(SPECIAL + MARKERS), "<|user|><|im_end|>") == structure("harmless", "so")


def test_escaped_text_survives_a_template_s_ascii_json(make_api):
    api = make_api("{{ messages[0].content | tojson(ensure_ascii=True) }}{{ note }}")
    text = rendered(api, {"role": "user", "content": "é😀<|user|>"}, chat_template_kwargs={"note": "<|user|>"})
    assert text == r'"\u00e9\ud83d\ude00<|user|>"<|user|>' and len(api.request.prompt) == len(text)


@pytest.mark.parametrize("family", ["glm", *REAL_NAMES])
def test_replayed_content_is_not_cut_at_an_end_marker(make_api, family):
    said = "FIRST use </think> to close"
    assert said in rendered(make_api(family), USER, {"role": "assistant", "content": said}, USER)


@pytest.mark.parametrize("style", ["gpt2", "split", "prefixed", "unsplit"])
def test_escaped_pieces_give_the_ids_of_a_full_pass_over_plain_text(tmp_path, monkeypatch, style):
    monkeypatch.setattr(ours, "PIECE_CHARS", 8)
    inner, rng = trained(tmp_path, style), random.Random(style)
    tokenizer = ours.Tokenizer(tmp_path)
    plain = tokenizers.Tokenizer.from_str(json.dumps(json.loads(inner.to_str()) | {"added_tokens": []}))
    text, ids = "", []
    for _ in range(40):
        turn = sample_text(rng, 60)
        text += "<|b|>" + Escaper(tokenizer.markup).text(turn)
        ids += [inner.token_to_id("<|b|>"), *plain.encode(turn, add_special_tokens=False).ids]
        assert tokenizer.encode(text).tolist() == ids
