"""Grammars and thinking budgets through the whole engine, where masks race with drafts and the step in flight."""

import json
import re
from concurrent.futures import Future

from llguidance import LLMatcher
from tokenizers import Tokenizer

from braid.protocol import Request, Sampling, Thinking
from braid.workers.loop import lead
from tests.model.outputs import generate
from tests.model.workloads import prompt
from tests.ranks import Rank, on_ranks

BUDGETS = (0, 5, 11, 18)
SCHEMA = {"type": "object", "properties": {"port": {"enum": [22, 443]}}, "required": ["port"]}


def test_constraints_give_the_same_valid_text_with_drafts(draftable):
    tokenizer = Tokenizer.from_file(str(draftable / "tokenizer.json"))
    start, end, stop = map(tokenizer.token_to_id, ["<think>", "</think>", "<|user|>"])
    port = LLMatcher.grammar_from_json_schema(SCHEMA | {"additionalProperties": False}, {"whitespace_flexible": False})
    samplings = [Sampling(seed=n, grammar=port, thinking=Thinking(start, end, True, n)) for n in BUDGETS]
    samplings += [Sampling(seed=1, grammar="start: /( w[0-9]+){12}/"), Sampling(grammar="start: missing")]
    requests = [Request(str(n), prompt(40 + n, n), 60, s, stop_token_ids=(stop,)) for n, s in enumerate(samplings)]

    plain, _ = on_ranks(1, generate, draftable, 0, requests)
    (*reasoned, words, broken), stats = on_ranks(1, generate, draftable, 3, requests)
    assert [output.tokens for output in (*reasoned, words, broken)] == [output.tokens for output in plain]
    assert stats.accepted_by_position[-1] > 0
    for budget, output in zip(BUDGETS, reasoned, strict=True):
        assert (output.tokens.index(end), output.finish) == (budget, "stop")
        assert json.loads(tokenizer.decode(output.tokens[budget + 1 :])) in ({"port": 22}, {"port": 443})
    assert re.fullmatch(r"( w\d+){12}", tokenizer.decode(words.tokens))
    assert broken.finish == "error" and "missing" in broken.error


def test_a_row_with_no_possible_token_fails_its_request_alone(tiny):
    def run(rank):
        runner = rank.runner(tiny, num_speculative_tokens=0, kv_cache_tokens=512)
        runner.step.model.embedding[7] = float("nan")
        clash = Sampling(grammar='start: "a"', allowed_token_ids=(300,))
        greedy = Sampling(temperature=0)
        requests = [Request("nan", [7], 3), Request("clash", [1], 3, clash), Request("fine", [1], 3, greedy)]
        return rank.drive(runner, lambda rank: rank.generate(requests))

    *failed, fine = on_ranks(1, run)
    assert all(output.tokens == [] and "no token is possible" in output.error for output in failed)
    assert (fine.finish, len(fine.tokens)) == ("length", 3)


def test_a_model_that_wants_to_end_in_its_reasoning_still_meets_the_grammar(draftable):
    tokenizer = Tokenizer.from_file(str(draftable / "tokenizer.json"))
    start, end, stop = map(tokenizer.token_to_id, ["<think>", "</think>", "<|user|>"])
    bias, thinking = {stop: 2000.0, end: 1000.0}, Thinking(start, end, True)
    sampling = Sampling(temperature=0, logit_bias=bias, grammar='start: "ok"', thinking=thinking)
    [output], _ = on_ranks(1, generate, draftable, 3, [Request("r", prompt(9, 0), 9, sampling, stop_token_ids=(stop,))])
    assert (output.tokens[0], tokenizer.decode(output.tokens[1:-1]), output.tokens[-1]) == (end, "ok", stop)


def test_an_idle_engine_does_not_sleep_while_a_grammar_compiles(tiny):
    runner, compiling = Rank(0, 1, None).runner(tiny, num_speculative_tokens=0, kv_cache_tokens=512), Future()
    request = Request("r", [1], 2, Sampling(grammar='start: "ok"'))
    constraint, runner.grammars.compile = runner.grammars.compile(request).result(), lambda _: compiling
    waits, tokens = [], []

    class Transport:
        def receive(self, wait):
            waits.append(wait)
            if len(waits) == 4:
                compiling.set_result(constraint)
            return [request] if len(waits) == 1 else [] if len(tokens) < 2 else None

        def send(self, update):
            tokens.extend(token for output in update.outputs for token in output.tokens)

    lead(runner, Transport())
    assert waits[0] and waits[-1] and not any(waits[1:-1])
    assert Tokenizer.from_file(str(tiny / "tokenizer.json")).decode(tokens) == "ok"
