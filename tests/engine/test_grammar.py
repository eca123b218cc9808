import json
import random

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from braid.engine.grammar import Grammars
from braid.protocol import Request, Sampling, Thinking

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
EOS, USER, OPEN, CLOSE = range(256, 260)
VOCAB, EVERYTHING = 288, set(range(288))  # Checkpoints pad their vocabulary beyond the tokenizer's.
THOUGHTS = EVERYTHING - {EOS, USER}
A, B, C = map(ALPHABET.index, "abc")
ABC = 'start: "a" "b"+ "c"?'


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(ALPHABET)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|user|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@pytest.fixture(scope="module")
def grammars(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Grammars(folder, VOCAB)


def start(grammars, grammar, thinking=None, stops=(USER,), generated=()):
    return grammars.compile(
        Request("r", [1], 99, Sampling(grammar=grammar, thinking=thinking), generated, stops)
    ).result()


def allowed(constraint, *drafts):
    packed = constraint.masks(drafts)
    assert len(packed) == (len(drafts) + 1) * VOCAB // 8
    bits = int.from_bytes(packed, "little")
    return [{token for token in range(VOCAB) if bits >> row * VOCAB + token & 1} for row in range(len(drafts) + 1)]


def test_only_the_requests_own_stops_end_a_grammar(grammars):
    assert allowed(start(grammars, ABC), A, B, C) == [{A}, {B}, {B, C, USER}, {USER}]
    assert allowed(start(grammars, ABC, stops=(EOS, USER)), A, B, C)[-1] == {EOS, USER}


def test_a_request_with_no_stops_pads_a_complete_grammar(grammars):
    constraint = start(grammars, ABC, stops=(), generated=[A, B])
    assert allowed(constraint, EOS, EOS) == [{B, C, EOS}, {EOS}, {EOS}]
    constraint.advance([EOS, EOS])
    assert allowed(constraint) == [{EOS}]


def test_a_draft_that_breaks_the_grammar_is_only_a_rejection(grammars):
    constraint = start(grammars, ABC)
    assert allowed(constraint, A, C, B)[:2] == [{A}, {B}]
    constraint.advance([A, B])
    assert allowed(constraint) == [{B, C, USER}]


def test_the_grammar_takes_exactly_the_tokens_after_the_reasoning(grammars):
    constraint = start(grammars, ABC, Thinking(OPEN, CLOSE, True))
    assert allowed(constraint, C, CLOSE, A) == [THOUGHTS, THOUGHTS, {A}, {B}]
    assert allowed(constraint) == [THOUGHTS]
    constraint.advance([C, CLOSE, A])
    assert allowed(constraint) == [{B}]


def test_a_turn_cannot_end_inside_its_reasoning(grammars):
    for stops, barred in [((USER, C), {EOS, USER, C}), ((), {EOS}), ((CLOSE,), {EOS})]:
        assert allowed(start(grammars, ABC, Thinking(OPEN, CLOSE, True), stops)) == [EVERYTHING - barred]


def test_a_model_may_open_its_reasoning_with_its_first_token(grammars):
    constraint = start(grammars, ABC, Thinking(OPEN, CLOSE, False))
    assert allowed(constraint, OPEN, CLOSE) == [{A, OPEN}, THOUGHTS, {A}]
    assert allowed(constraint, A) == [{A, OPEN}, {B}]
    assert allowed(constraint) == [{A, OPEN}]


def test_a_grammar_that_cannot_roll_back_takes_drafts(grammars):
    constraint = start(grammars, 'start: word "c"\nword[max_tokens=2]: /a+/')
    assert allowed(constraint, A, A, C) == allowed(constraint, A, A, C) == [{A}, {A, C}, {C}, {USER}]


@pytest.mark.parametrize("seed", range(5))
def test_any_walk_with_drafts_and_resumption_gives_valid_json(grammars, tokenizer, seed):
    fields = {"name": {"type": "string", "maxLength": 6}, "ports": {"items": {"enum": [22, 443]}, "type": "array"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    grammar, rng = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False}), random.Random(seed)
    constraint, text = start(grammars, grammar), []
    while USER not in text:
        drafts = []
        for _ in range(3):
            drafts.append(rng.choice(sorted(allowed(constraint, *drafts)[-1] if rng.random() < 0.8 else EVERYTHING)))
        run = []
        for mask, draft in zip(allowed(constraint, *drafts), [*drafts, None], strict=True):
            assert [mask] == allowed(start(grammars, grammar, generated=text + run))
            run.append(draft if draft in mask else rng.choice(sorted(mask)))
            if run[-1] != draft:
                break
        constraint.advance(run)
        text += run
    value = json.loads(tokenizer.decode(text))
    assert len(value["name"]) <= 6 and set(value["ports"]) <= {22, 443}


@pytest.mark.parametrize(
    ("grammar", "generated", "cause"),
    [
        ("start: missing", [], 'unknown name: "missing"'),
        ('start: %json {"type": "x"}', [], "Invalid type: x"),
        ("start: NONE\nNONE: /a/ & /b/", [], "NoExtension"),
        (ABC, [A, C], "doesn't satisfy the grammar"),
        (ABC, [A, USER], "doesn't satisfy the grammar"),
    ],
)
def test_a_failure_names_its_cause_and_harms_no_other_request(grammars, grammar, generated, cause):
    with pytest.raises(ValueError, match=cause):
        start(grammars, grammar, generated=generated)
    assert allowed(start(grammars, ABC)) == [{A}]


def test_a_missing_tokenizer_fails_only_the_requests_with_grammars(tmp_path):
    grammars = Grammars(tmp_path, VOCAB)
    grammars.preload()
    with pytest.raises(ValueError, match=r"tokenizer\.json: No such file or directory$"):
        start(grammars, ABC)
