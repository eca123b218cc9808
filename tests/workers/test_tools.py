"""Traces and the kernel cache."""

import json
import os
from unittest.mock import patch

import pytest
import triton

from braid.config import ConfigError
from braid.protocol import Profile, Request, Sampling
from braid.workers import trace
from tests.ranks import Rank, on_ranks

SIZES = dict(max_model_len=100, kv_cache_tokens=256, num_speculative_tokens=0)


def traced(rank, model, folder, stop):
    def script(rank):
        rank.leader.tick([Profile(on=False), Profile(on=True), Profile(on=True)])
        [output] = rank.generate([Request("a", [1, 2], 3, Sampling(seed=0))])
        rank.leader.tick([Profile(on=False)] * stop)
        return output.tokens

    return rank.drive(rank.runner(model, profile_dir=str(folder), **SIZES), script)


def test_every_rank_writes_a_trace(tiny, tmp_path):
    on_ranks(2, traced, tiny, tmp_path / "new", True)
    files = list((tmp_path / "new").iterdir())
    assert sorted(file.stem[-5:] for file in files) == ["rank0", "rank1"]
    assert all("aten::" in str(json.loads(file.read_text())["traceEvents"]) for file in files)


def test_a_forgotten_trace_ends_itself_and_a_bad_folder_harms_no_request(tiny, tmp_path, caplog):
    (tmp_path / "file").touch()
    with patch.object(trace, "MAX_STEPS", 2):
        assert len(on_ranks(1, traced, tiny, tmp_path / "file", False)) == 3
    assert "profile_dir cannot be written" in caplog.text


def test_kernels_are_kept_in_the_named_folder(tiny, tmp_path):
    with patch.dict(os.environ):
        Rank(0, 1, None).runner(tiny, kernel_cache_dir=str(tmp_path), **SIZES)
        assert triton.knobs.cache.dir == str(tmp_path / "triton")
    with pytest.raises(ConfigError, match="kernel_cache_dir cannot be written"):
        Rank(0, 1, None).runner(tiny, kernel_cache_dir=str(tiny / "config.json"), **SIZES)
