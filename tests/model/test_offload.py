"""A prefix that was evicted and restored gives what it gave from the pool, bit for bit."""

from unittest.mock import patch

import pytest
import torch

from braid.config import ConfigError
from braid.engine.offload import Transfer
from braid.model.context import nbytes
from braid.protocol import Request, ResetPrefixCache, Sampling
from braid.workers import offload
from tests.checkpoints import tiny_glm, tiny_model
from tests.model.test_logprobs import prompt
from tests.ranks import Rank, on_ranks

SIZES = dict(max_num_seqs=1, max_num_batched_tokens=128, kv_cache_tokens=512, max_model_len=400, kv_offload_gb=0.02)
FAMILIES = {"glm": dict(num_speculative_tokens=2), "qwen3": {}, "qwen3_5_text": dict(num_speculative_tokens=2)}


def history(rank):
    runner, drafts = rank.leader.runner, []
    collect = runner.collect

    def spy():
        results = collect()
        drafts.extend(result.drafts for result in results if result.tokens)
        return results

    def ask(seed, tokens=6):
        drafts.clear()
        [output] = rank.generate([Request("a", prompt(270, seed), tokens, Sampling(seed=0), logprobs=3)])
        return output, list(drafts)

    with patch.object(runner, "collect", spy):
        ask(1, tokens=1)
        warm = ask(1)
        for seed in (2, 3):
            ask(seed, tokens=1)
        restored, stats = ask(1), rank.leader.scheduler.stats()
        rank.leader.tick([ResetPrefixCache()])
        return warm, restored, stats, ask(1, tokens=1)[0]


def round_trip(runner):
    """Whether every rank gets the bits of two rows back, in other rows, and changes nothing else."""
    model, same = runner.step.model, []
    pages = [x.view(runner.info.blocks, -1) for store in model.stores for x in store if x is not None]
    states = [x.view(len(x), -1) for layer in model.stack.recurrents for x in layer.state]
    for recurrent, tensors in enumerate([pages, states][: len(runner.copiers)]):
        tensors = [x.view(torch.uint8) for x in tensors]
        wanted = [torch.zeros_like(x) for x in tensors]
        runner.transfer([Transfer(recurrent, [], [(0, 1), (2, 2)], [])])
        for x, want in zip(tensors, wanted, strict=True):
            want[3], want[0] = x[1], x[2]
            x.zero_()
        for arrivals, loads in (([], [0]), ([3], [2]), ([0], [])):
            runner.transfer([Transfer(recurrent, arrivals, [], loads)])
        same.append(all(want.any() and torch.equal(x, want) for x, want in zip(tensors, wanted, strict=True)))
    return all(runner.world.poll(all(same)))


def run(rank, model, dcp, settings):
    with patch.object(offload, "LOAD_BYTES", 1):  # One block a step.
        runner = rank.runner(model, dcp, **SIZES, **settings)
    assert runner.graphs or runner.world.device.type == "cpu"
    result = rank.drive(runner, history)
    block_bytes = nbytes(*runner.step.model.stores) // runner.info.blocks
    host_bytes = sum(copier.host.nbytes for copier in runner.copiers)
    return result, round_trip(runner), block_bytes / runner.copiers[0].host[0].nbytes, host_bytes * rank.size


def check(folder, family, tp, dcp, holders, **settings):
    model = tiny_glm(folder) if family == "glm" else tiny_model(folder, family)
    (warm, restored, stats, reset), same_bits, shares, host_bytes = on_ranks(
        tp, run, model, dcp, FAMILIES[family] | settings
    )
    assert warm[0].cached_tokens == stats.restored_tokens == 256 and reset.cached_tokens == 0
    assert restored == warm and same_bits
    assert shares == holders and 0.9 < host_bytes / (SIZES["kv_offload_gb"] * 2**30) <= 1


def long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("family", "tp", "dcp", "holders", "kv_cache_dtype"),
    [
        ("glm", 1, 1, 1, "fp8"),
        ("qwen3", 1, 1, 1, "auto"),
        ("qwen3_5_text", 1, 1, 1, "auto"),
        ("glm", 2, 1, 2, "auto"),
        long("glm", 4, 2, 2, "fp8"),
        long("qwen3", 2, 1, 1, "fp8"),
        long("qwen3", 4, 1, 2, "fp8"),
        long("qwen3", 4, 2, 1, "auto"),
        long("qwen3_5_text", 2, 1, 1, "auto"),
        long("qwen3_5_text", 4, 2, 1, "auto"),
    ],
)
def test_a_restored_prefix_gives_the_same_logprobs_and_drafts(tmp_path, family, tp, dcp, holders, kv_cache_dtype):
    check(tmp_path, family, tp, dcp, holders, kv_cache_dtype=kv_cache_dtype)


@pytest.mark.parametrize(("size", "cause"), [(1e6, "too high: it would pin 1000000.0 GiB on"), (1e-9, "too low")])
def test_a_size_that_cannot_work_is_refused_by_name(tiny, size, cause):
    with pytest.raises(ConfigError, match=f"kv_offload_gb .* is {cause}"):
        Rank(0, 1, None).runner(tiny, **SIZES | dict(kv_offload_gb=size))


@pytest.mark.parametrize(("limit", "available"), [("max", 8192), ("5000", 3800), ("90000", 8192)])
def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path, limit, available):
    (tmp_path / "meminfo").write_text("MemTotal: 64 kB\nMemAvailable: 8 kB\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 200\n")
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    assert offload._available_bytes(tmp_path, tmp_path) == available
