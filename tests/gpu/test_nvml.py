import time

import pytest
import torch

from braid.workers import nvml
from braid.workers.rank import open_monitor

pytestmark = pytest.mark.gpu


def test_a_reading_is_of_this_card_under_load(monkeypatch):
    monkeypatch.setattr(nvml, "READ_S", 0)
    card, x = open_monitor(torch.device("cuda", 0)), torch.ones(16384, 16384, dtype=torch.bfloat16, device="cuda")
    deadline = time.monotonic() + 10
    while (reading := card.read()).values["utilization"] < 0.5:
        assert time.monotonic() < deadline
        (x @ x).sum().item()
    print(reading)
    assert reading.values["memory_total_bytes"] == pytest.approx(torch.cuda.mem_get_info()[1], rel=0.02)
    assert x.nbytes < reading.values["memory_used_bytes"] < reading.values["memory_total_bytes"]
    assert 30 < reading.values["power_watts"] < 1000 and reading.values["utilization"] <= 1
    assert reading.throttled.keys() == nvml.THROTTLES.keys()
