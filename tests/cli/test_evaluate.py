import json
import math
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from braid.cli import gsm8k
from braid.cli.gsm8k import read_problems
from braid.cli.intervals import share, share_change
from braid.config import ConfigError
from tests.cli.remote import braid, report, scripted

SAMPLES = Path(__file__).parent / "samples"
PROBLEMS = SAMPLES / "problems.jsonl"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("a")) as a, scripted(tmp_path_factory.mktemp("b")) as b:
        yield a, b


def keeps_the_fields_of(sample, result):
    saved = json.loads((SAMPLES / sample).read_text())
    return saved["version"] == result["version"] and saved.keys() <= result.keys()


def test_logprobs_are_compared_token_by_token(servers, tmp_path, monkeypatch):
    a, b = servers
    plain = b.backend._output

    def skewed(request, tokens, first):
        """Each "z" is one nat less likely, and no longer the likeliest."""
        output = plain(request, tokens, first)
        for index, token in enumerate(request.prompt[1:]):
            if token == b.tokenizer.token_to_id("z"):
                score = output.prompt_logprobs[index]
                output.prompt_logprobs[index] = replace(score, value=score.value - 1, top_ids=[0], top_values=[0.0])
        return output

    (text := tmp_path / "text").write_text("aaaz" * 50)
    command = ["eval", "logprobs", a.url, b.url, "--text", text, "--passage=100"]
    same = report(*command, "--tolerance=0")
    assert (same["tokens"], same["max_distance"], same["same_top_token"]) == (198, 0, 1)

    monkeypatch.setattr(b.backend, "_output", skewed)
    result = report(*command, "--tolerance=0.2", status=3)
    found = [result[name] for name in ("change", "mean_distance", "max_distance", "same_top_token")]
    assert found == pytest.approx([-50 / 198, 50 / 198, 1, 148 / 198])
    assert result["perplexity_b"] / result["perplexity_a"] == pytest.approx(math.exp(50 / 198))
    assert result["interval"][0] < result["change"] < result["interval"][1] < 0
    assert keeps_the_fields_of("logprobs-1.json", result)
    assert "74.75%" in braid(*command).stdout

    text.write_text("Short")
    assert "gives 4 tokens" in braid(*command, status=1).stderr


def test_a_passage_that_the_server_cannot_hold_names_its_option(tmp_path):
    (text := tmp_path / "text").write_text("aaaz" * 50)
    with scripted(tmp_path / "short", max_model_len=128) as short:
        command = ["eval", "logprobs", short.url, short.url, "--text", text]
        assert "Give a --passage below 200" in braid(*command, status=1).stderr
        assert "--passage" not in braid(*command, "--model=other", status=1).stderr
        assert report(*command, "--passage=100")["tokens"] == 198


def test_intervals_of_shares():
    assert share(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert share_change(0, 0, 98) == pytest.approx((-0.0277, 0.0277), abs=1e-4)
    assert share_change(9, 29, 98) == pytest.approx((-0.3176, -0.0824), abs=1e-4)


def test_problems_open_however_they_were_saved_and_bad_ones_are_named(tmp_path):
    text, file = PROBLEMS.read_text("utf-8"), tmp_path / "saved.jsonl"
    file.write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert read_problems(file, 2) == read_problems(PROBLEMS, 2)
    for saved, shots, cause in [
        (text.replace("#### 5", "5"), 2, "line 4: the answer must end"),
        (text.replace('"question"', '"problem"'), 2, "line 1: .*`question`"),
        (text, 6, "has 6 problems"),
    ]:
        file.write_text(saved, "utf-8")
        with pytest.raises(ConfigError, match=cause):
            read_problems(file, shots)


def test_gsm8k_says_how_to_get_lm_eval(servers, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert "pip install" in braid("eval", "gsm8k", servers[0].url, "--data", PROBLEMS, status=1).stderr


def test_gsm8k_offers_a_local_file_when_lm_eval_fails_without_one(servers, monkeypatch):
    failing = shutil.which("false")
    monkeypatch.setattr(shutil, "which", lambda *_, **__: failing)
    command = ["eval", "gsm8k", servers[0].url]
    assert "openai/gsm8k from Hugging Face, give a copy with --data" in braid(*command, status=1).stderr
    assert braid(*command, "--data", PROBLEMS, status=1).stderr.endswith("Its own message is above\n")


def test_gsm8k_gates_on_a_lower_score_and_not_on_chance(servers, monkeypatch):
    def table(*scores, status=0):
        marks = ({name: {item: item < right for item in range(100)} for name in gsm8k.FILTERS} for right in scores)
        monkeypatch.setattr(gsm8k, "_lm_eval", lambda *_: next(marks))
        return braid("eval", "gsm8k", *(server.url for server in servers[: len(scores)]), status=status).stdout

    assert "90.0% (82.6% to 94.5%)" in table(90)
    assert "-1.0% (" in table(90, 89) and "-20.0% (" in table(90, 70, status=3)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm_eval on PATH")
def test_gsm8k_scores_two_servers_on_the_same_problems(tmp_path):
    (keys := tmp_path / "keys").write_text("k")
    with scripted(tmp_path / "a", api_key_file=str(keys)) as a, scripted(tmp_path / "b", api_key_file=str(keys)) as b:
        a.say("It may be 7.</think>#### 42")
        b.say("</think>That makes 1200.")
        result = report("eval", "gsm8k", a.url, b.url, "--data", PROBLEMS, "--shots=1", "--api-key=k")
    values = {name: [found["value"] for found in score.values()] for name, score in result["scores"].items()}
    assert values == {"flexible-extract": [0.4, 0.2, -0.2], "strict-match": [0.4, 0, -0.4]}
    assert "#### 24" in a.prompt and a.prompt.count("Question:") == 2 and a.request.max_tokens == 4096
    assert keeps_the_fields_of("gsm8k-1.json", result)
