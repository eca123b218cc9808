"""A prefix that was evicted and restored gives what it gave from the pool, bit for bit."""

import pytest

from braid.config import ConfigError
from tests.ranks import Rank
from tests.restores import SIZES, check


def long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("family", "tp", "dcp", "holders", "kv_cache_dtype"),
    [
        ("glm", 1, 1, 1, "fp8"),
        ("qwen3", 1, 1, 1, "auto"),
        ("qwen3_5_text", 1, 1, 1, "auto"),
        ("glm5_next", 1, 1, 1, "fp8"),
        ("glm", 2, 1, 2, "auto"),
        long("glm", 4, 2, 2, "fp8"),
        long("qwen3", 2, 1, 1, "fp8"),
        long("qwen3", 4, 1, 2, "fp8"),
        long("qwen3", 4, 2, 1, "auto"),
        long("glm5_next", 2, 1, 2, "auto"),
        long("glm5_next", 4, 2, 2, "auto"),
        *(long(family, 1, 1, 1, "auto") for family in ("qwen2", "glm4_moe_lite", "compressed-tensors")),
        long("qwen2", 2, 1, 1, "auto"),
        long("qwen2", 4, 2, 1, "auto"),
        long("glm4_moe_lite", 2, 1, 2, "auto"),
        long("glm4_moe_lite", 4, 2, 2, "auto"),
        long("compressed-tensors", 2, 1, 1, "auto"),
        long("compressed-tensors", 4, 2, 1, "auto"),
        long("qwen3_5_text", 2, 1, 1, "auto"),
        long("qwen3_5_text", 4, 2, 1, "auto"),
    ],
)
def test_a_restored_prefix_gives_the_same_logprobs_and_drafts(tmp_path, family, tp, dcp, holders, kv_cache_dtype):
    check(tmp_path, family, tp, dcp, holders, kv_cache_dtype=kv_cache_dtype)


def test_a_cpu_has_no_host_cache_by_default(tiny):
    runner = Rank(0, 1, None).runner(tiny, **SIZES | dict(kv_offload_gb="auto"))
    assert runner.info.host_blocks == 0 and not runner.offloader.copiers


@pytest.mark.parametrize(("size", "cause"), [(1e6, "too high: it would pin 1000000.0 GiB on"), (1e-9, "too low")])
def test_a_size_that_cannot_work_is_refused_by_name(tiny, size, cause):
    with pytest.raises(ConfigError, match=f"kv_offload_gb .* is {cause}"):
        Rank(0, 1, None).runner(tiny, **SIZES | dict(kv_offload_gb=size))
