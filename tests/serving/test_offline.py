import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import braid
from tests.checkpoints import oracle_logprobs
from tests.serving.hub import local_hub
from tests.serving.server import ROOT, process_status, wait_until

CPU = {"device": "cpu", "max_model_len": 2048}
GREEDY = braid.Sampling(temperature=0)


def children():
    pids = [int(pid) for pid in os.listdir("/proc") if pid.isdigit()]
    mine = [pid for pid in pids if process_status(pid)[1:2] == [str(os.getpid())]]
    return {pid for pid in mine if b"braid.workers.process" in Path(f"/proc/{pid}/cmdline").read_bytes()}


@pytest.fixture(autouse=True)
def no_rank_is_left_behind():
    before = children()
    yield
    assert children() == before


@pytest.fixture(scope="module")
def engine(tiny):
    with braid.Engine(tiny, **CPU) as engine:
        yield engine


def test_text_and_ids_give_the_logprobs_of_transformers(engine, tiny):
    ids = engine._tokenizer.encode("Hello there").ids
    results = engine.generate(["Hello there", ids, np.array(ids)], GREEDY, max_tokens=5, logprobs=0, ignore_eos=True)
    expected = oracle_logprobs(tiny, ids + results[0].tokens)[len(ids) - 1 : -1].max(-1)
    for result in results:
        assert (result.tokens, result.finish) == (expected.indices.tolist(), "length")
        assert [each.value for each in result.logprobs] == pytest.approx(expected.values.tolist(), abs=1e-3)
        assert result.text == engine._tokenizer.decode(result.tokens)


def test_the_models_end_token_stops_a_prompt_unless_ignored(engine, tiny):
    end = json.loads((tiny / "config.json").read_text())["eos_token_id"][0]
    forced = braid.Sampling(allowed_token_ids=(end,))
    assert engine.generate([[1]], forced)[0] == braid.Completion([end], "", "stop")
    assert engine.generate([[1]], forced, max_tokens=3, ignore_eos=True)[0].tokens == [end] * 3


def test_the_prefix_cache_can_be_reset(engine):
    def cached():
        return engine.generate([list(range(100))], max_tokens=1)[0].cached_tokens

    assert [cached(), cached()] == [0, 64]
    engine.reset_prefix_cache()
    assert cached() == 0


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([10**6], {}, "prompt 1: "),
        ([], {}, "prompt 1: "),
        ([1.5], {}, "prompt 1: a token id"),
        ([-1], {}, "prompt 1: a token id"),
        ([1 << 70], {}, "prompt 1: a token id"),
        ([1], {"stop_token_ids": [object()]}, "bad request"),
        ([1], {"sampling": braid.Sampling(temperature="hot")}, "temperature"),
    ],
)
def test_a_bad_prompt_drops_its_call_and_spares_the_engine(engine, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        engine.generate([[1], prompt], max_tokens=2000, ignore_eos=True, **options)
    assert len(engine.generate([[1]], max_tokens=2, ignore_eos=True)[0].tokens) == 2
    wait_until(lambda: engine.stats.running == 0, 5, "the other prompt to be dropped")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (signal.SIGKILL, "rank 1 died: Killed"),
        pytest.param(signal.SIGSTOP, "rank 1 sends no heartbeat", marks=pytest.mark.long),
    ],
)
def test_a_lost_rank_is_named_and_ends_the_engine(tiny, caplog, fault, message):
    caplog.set_level(logging.INFO, "braid")
    with braid.Engine(tiny, tensor_parallel_size=2, step_timeout_s=5, **CPU) as engine, ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, [[1]], max_tokens=2000, ignore_eos=True)
        wait_until(lambda: engine.stats.generated_tokens, 60, "a token")
        os.kill(int(re.search(r"rank 1 is process (\d+)", caplog.text)[1]), fault)
        with pytest.raises(braid.EngineError, match=message):
            call.result(timeout=60)
        with pytest.raises(braid.EngineError, match=message):
            engine.generate([[1]])


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_ranks_device_memory_comes_back(tiny, fault):
    free = torch.cuda.mem_get_info()[0]
    sizes = dict(max_model_len=2048, max_num_seqs=2, max_num_batched_tokens=64, kv_cache_tokens=4096)
    with braid.Engine(tiny, device="cuda", step_timeout_s=5, **sizes) as engine:
        assert torch.cuda.mem_get_info()[0] < free - (256 << 20)  # A CUDA context alone takes more.
        os.kill(*children(), fault)
        with pytest.raises(braid.EngineError):
            engine.generate([[1]])
        wait_until(lambda: torch.cuda.mem_get_info()[0] > free - (16 << 20), 30, "the memory to come back")


def test_a_ranks_config_error_reaches_the_caller(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "cut")
    shard = sorted(folder.glob("*.safetensors"))[0]
    os.truncate(shard, shard.stat().st_size // 2)
    with pytest.raises(braid.ConfigError, match=shard.name):
        braid.Engine(folder, **CPU)


def run_script(tmp_path, text, **env):
    """As a user's script: from another folder, and with no __main__ guard."""
    (script := tmp_path / "script.py").write_text(text)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])} | env
    return subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240)


def test_a_script_needs_no_torch_or_ray_and_its_ranks_die_with_it(tiny, tmp_path):
    done = run_script(
        tmp_path,
        f"""
import logging, os, sys
import braid
assert "pydantic" not in sys.modules
logging.basicConfig(level="INFO")
engine = braid.Engine({str(tiny)!r}, device="cpu")
[completion] = engine.generate(["Hi"], max_tokens=3, ignore_eos=True)
print(len(completion.tokens), {{"torch", "ray"}} & set(sys.modules), flush=True)
os.kill(os.getpid(), 9)
""",
    )
    assert done.stdout == "3 set()\n", done.stderr
    pid = int(re.search(r"rank 0 is process (\d+)", done.stderr)[1])
    wait_until(lambda: not process_status(pid), 10, "the rank to end")


@pytest.mark.parametrize(
    ("pause", "length", "outcome"),
    [
        pytest.param(2, 2048, "serving", marks=pytest.mark.long),
        pytest.param(600, 2048, "(startup_timeout_s): rank 0 is at", marks=pytest.mark.long),
        (600, 10**6, "ConfigError: max_model_len"),
    ],
    ids=["slow", "stalled", "refused first"],
)
def test_a_download_of_weights_is_watched_and_comes_after_the_checks(tiny, tmp_path, pause, length, outcome):
    folder = shutil.copytree(tiny, tmp_path / "hub")
    shard = sorted(folder.glob("*.safetensors"))[0]
    data, padding = shard.read_bytes(), 80 << 20  # The client writes 10 MiB at a time. A header may end in spaces.
    end = 8 + int.from_bytes(data[:8], "little")
    shard.write_bytes((end - 8 + padding).to_bytes(8, "little") + data[8:end] + b" " * padding + data[end:])
    with local_hub(folder, pause) as hub:
        done = run_script(
            tmp_path,
            f"import braid\nbraid.Engine('org/tiny', device='cpu', startup_timeout_s=10, max_model_len={length})\n"
            "print('serving')",
            HF_ENDPOINT=hub.url,
            HF_HOME=str(tmp_path / "cache"),
            HF_HUB_OFFLINE="0",
            HF_HUB_DOWNLOAD_TIMEOUT="300",
        )
    assert outcome in (done.stdout or done.stderr.splitlines()[-1]), done.stderr
