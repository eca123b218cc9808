"""What a rank asks of torch and of the kernel on a real node, with stand-ins for both."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from braid.comm import backends
from braid.comm.crossovers import look_up
from braid.comm.group import Group
from braid.comm.world import World
from braid.config import Config
from braid.workers import comm_setup


def test_only_the_attempt_with_multicast_lets_torch_set_it_up(monkeypatch):
    pytest.importorskip("triton")
    disabled = []

    def rendezvous(buffer, peers):
        disabled.append(os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"])
        return SimpleNamespace(buffer_ptrs=[0, 0], multicast_ptr=1)

    monkeypatch.setenv("TORCH_SYMM_MEM_DISABLE_MULTICAST", "0")
    monkeypatch.setattr(backends, "rendezvous", rendezvous)
    monkeypatch.setattr(backends, "symmetric_words", lambda count, device: torch.zeros(1, dtype=torch.int32))
    for multicast in (False, True, False):
        backend = backends.SymmMemBackend(Group(0, 2), torch.device("cpu"), 64, look_up([], "H200", 2), multicast)
        stages = backend.stages(Mock())
        stages["allocating"]()
        stages["rendezvous"]()
    assert disabled == ["1", "0", "1"]


def test_a_lone_rank_also_stays_near_its_card(monkeypatch):
    monkeypatch.setattr(comm_setup, "own_card", lambda device: "the card")
    monkeypatch.setattr(comm_setup, "stay_near", stay_near := Mock())
    comm_setup.open_fast_routes(Config(model="m"), World(torch.device("cuda")), Mock(), 64, 16, str)
    stay_near.assert_called_once_with("the card")
