"""The host cache in CUDA graphs, with one stream or another held back so that a missing wait would show."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from braid.config import ConfigError
from braid.engine.host_cache import KVTransfer
from braid.engine.plan import StepPlan
from braid.workers import offload
from tests import restores
from tests.ranks import Rank

pytestmark = pytest.mark.gpu

MS = 2_000_000  # In clock cycles, roughly.
SETTINGS = dict(device="cuda", kv_cache_dtype="fp8", **restores.SIZES, **restores.FAMILIES["glm"])


def run_held_back(rank, *arguments):
    aside, calls = offload.KVCopier._aside, []

    @contextmanager
    def late(self, lane):
        calls.append(self)
        torch.cuda._sleep(5 * MS * (len(calls) % 3 == 0))
        with aside(self, lane):
            torch.cuda._sleep(20 * MS * (len(calls) % 3 == 1))
            yield

    with patch.object(offload.KVCopier, "_aside", late):
        return restores.run(rank, *arguments)


@pytest.mark.parametrize(
    ("family", "tp", "dcp", "holders"),
    [
        ("glm", 1, 1, 1),
        ("qwen3", 1, 1, 1),
        ("qwen3_5_text", 1, 1, 1),
        ("glm5_next", 1, 1, 1),
        ("glm", 2, 1, 2),
        ("glm", 2, 2, 1),
    ],
)
def test_a_restored_prefix_gives_the_same_logprobs_and_drafts(tmp_path, family, tp, dcp, holders):
    routes = dict(communication_backend="symm_mem") if tp > 1 else {}
    restores.check(tmp_path, family, tp, dcp, holders, run_held_back, device="cuda", kv_cache_dtype="fp8", **routes)


def test_by_default_there_is_a_host_cache_whose_copies_hold_up_no_step(tiny):
    runner = Rank(0, 1, None).runner(tiny, **SETTINGS | dict(kv_offload_gb="auto"))
    host, aside = runner.offloader, offload.KVCopier._aside
    assert host.copiers["block"].host.is_pinned()
    assert runner.info.host_blocks == offload.AUTO_POOLS * runner.info.blocks

    @contextmanager
    def late(self, lane):
        with aside(self, lane):
            torch.cuda._sleep(500 * MS)
            yield

    runner._greedy[0], runner._logprobs[0] = False, None
    with patch.object(offload.KVCopier, "_aside", late):
        host.start([KVTransfer(0, "save", "block", [0], [1]), KVTransfer(1, "load", "block", [0], [2])])
    runner.launch(StepPlan(decoding=[0], drafts=2))
    runner.collect()
    assert host.finished() == []
    torch.cuda.synchronize()
    assert host.finished() == [1]


def test_memory_that_the_driver_will_not_pin_is_refused_by_name(tiny):
    from cuda.bindings import driver

    with (
        patch.object(driver, "cuMemHostRegister", lambda *_: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)),
        pytest.raises(ConfigError, match=r"kv_offload_gb is too high: rank 0 could not pin .*out of memory"),
    ):
        Rank(0, 1, None).runner(tiny, device="cuda", dtype="float32", **restores.SIZES)
