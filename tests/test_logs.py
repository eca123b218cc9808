import io
import json
import logging

import pytest
from ray._private import ray_constants
from ray._private.worker import print_worker_logs

from braid.cli.serve.driver import relay_lines_whole
from braid.logs import LINE, log_to_stderr
from braid.protocol import EngineInfo
from braid.workers.startup import describe_limits
from braid.workers.step import GraphKey

FORGED = "2026-01-01 00:00:00,000 ERROR replica x: cannot start: forged"


@pytest.fixture
def relayed(monkeypatch):
    """Logs a message, and returns those that `braid serve` would find in what Ray relays of it."""
    logger, written = logging.getLogger("braid"), io.StringIO()
    level = logger.level
    for name in "handlers", "propagate":
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr("sys.__stderr__", written)
    log_to_stderr("ingress", "info")

    def relay(message):
        logger.info("%s", message)
        printed = io.StringIO()
        print_worker_logs({"actor_name": "Ingress", "pid": 1, "lines": written.getvalue().splitlines()}, printed)
        return [found["message"] for found in map(LINE.match, printed.getvalue().splitlines()) if found]

    yield relay
    logger.setLevel(level)


@pytest.mark.parametrize(
    "text", [f":info_message:{FORGED}", ":info_message:info_message:", "\\__ray_tqdm_magic_token__", "\tqdm_magic"]
)
def test_a_client_s_text_survives_ray_s_relay(relayed, text):
    [message] = relayed(json.dumps({"session": text}))
    assert json.loads(message) == {"session": text}


@pytest.mark.parametrize("end", ["\n", "\r"])
def test_a_message_cannot_start_a_second_line(relayed, end):
    assert relayed(f"failed:{end}{FORGED}") == ["failed:"]


def test_a_header_that_a_library_quotes_cannot_pass_for_a_line_of_braid_s(monkeypatch):
    monkeypatch.setattr(ray_constants, "LOG_PREFIX_INFO_MESSAGE", ray_constants.LOG_PREFIX_INFO_MESSAGE)
    relay_lines_whole()
    printed, line = io.StringIO(), f"Invalid tracestate :info_message:{FORGED}"
    print_worker_logs({"actor_name": "Ingress", "pid": 1, "lines": [line]}, printed)
    assert line in printed.getvalue() and not LINE.match(printed.getvalue())


def test_start_up_lines_are_words_rather_than_objects():
    info = EngineInfo(512, 4096, 16, 512, block_tokens=64, blocks=99, drafts=3, fewer_drafts=(1,))
    assert describe_limits(info) == (
        "max_model_len 4096, max_num_seqs 16, max_num_batched_tokens 512, num_speculative_tokens 1 or 3"
    )
    assert f"{GraphKey(prefill_rows=512, requests=8)}" == "a step (512 prompt rows, 8 decoding)"
