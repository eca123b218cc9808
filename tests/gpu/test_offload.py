"""Offload in CUDA graphs, with either stream held back so that a missing wait would show."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from braid.config import ConfigError
from braid.engine.offload import Transfer
from braid.engine.plan import StepPlan
from braid.workers import offload
from tests.model import test_offload as on_cpu
from tests.ranks import Rank

pytestmark = pytest.mark.gpu

MS = 2_000_000  # In clock cycles, roughly.


def run_held_back(rank, *arguments, run=on_cpu.run):
    aside, calls = offload.KVCopier._aside, []

    @contextmanager
    def late(self):
        calls.append(self)
        torch.cuda._sleep(5 * MS * (len(calls) % 3 == 0))
        with aside(self):
            torch.cuda._sleep(20 * MS * (len(calls) % 3 == 1))
            yield

    with patch.object(offload.KVCopier, "_aside", late):
        return run(rank, *arguments)


@pytest.mark.parametrize(
    ("family", "tp", "dcp", "holders"),
    [("glm", 1, 1, 1), ("qwen3", 1, 1, 1), ("qwen3_5_text", 1, 1, 1), ("glm", 2, 1, 2), ("glm", 2, 2, 1)],
)
def test_a_restored_prefix_gives_the_same_logprobs_and_drafts(tmp_path, family, tp, dcp, holders):
    with patch.object(on_cpu, "run", run_held_back):
        on_cpu.check(tmp_path, family, tp, dcp, holders, device="cuda", kv_cache_dtype="fp8")


def test_a_step_overtakes_the_copies_ordered_before_it_and_the_host_never_waits(tiny):
    runner = Rank(0, 1, None).runner(
        tiny, device="cuda", kv_cache_dtype="fp8", **on_cpu.SIZES, **on_cpu.FAMILIES["glm"]
    )
    [copier], aside = runner.copiers, offload.KVCopier._aside
    assert copier.host.is_pinned()

    @contextmanager
    def late(self):
        with aside(self):
            torch.cuda._sleep(500 * MS)
            yield

    runner._greedy[0], runner._tops[0] = False, None
    with patch.object(offload.KVCopier, "_aside", late):
        runner.transfer([Transfer(False, [], [(0, 1)], [0])])
    runner.launch(StepPlan(decoding=[0], drafts=2))
    runner.collect()
    runner.transfer([Transfer(False, [2], [], [])])
    assert not copier._side.query()


def test_memory_that_the_driver_will_not_pin_is_refused_by_name(tiny):
    runtime = torch.cuda.cudart()
    with (
        patch.object(runtime, "cudaHostRegister", lambda address, size, flags: runtime.cudaError(2)),
        pytest.raises(ConfigError, match=r"kv_offload_gb is too high: rank 0 could not pin .*out of memory"),
    ):
        Rank(0, 1, None).runner(tiny, device="cuda", dtype="float32", **on_cpu.SIZES)
