"""Reading cards through a stand-in for NVML, and judging groups of them."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from braid.config import Config
from braid.placement.ranks import Location, assign_ranks
from braid.placement.topology import can_multicast, obstacle, read_card, stay_near

UUIDS = [f"GPU-{number}" for number in range(8)]


class NVMLError(Exception):
    pass


def nvml(linked=lambda a, b: True, switch=True, hidden=()):
    def found(value, present):
        if not present:
            raise NVMLError("not supported")
        return value

    return SimpleNamespace(
        **dict(NVML_P2P_CAPS_INDEX_WRITE=1, NVML_P2P_CAPS_INDEX_NVLINK=2, NVML_P2P_STATUS_OK=0, NVMLError=NVMLError),
        **dict(NVML_NVLINK_DEVICE_TYPE_SWITCH=2, NVML_NVLINK_MAX_LINKS=36, nvmlInit=int, nvmlShutdown=int),
        nvmlDeviceGetCount=lambda: len(UUIDS),
        nvmlDeviceGetHandleByUUID=UUIDS.index,
        nvmlDeviceGetHandleByIndex=lambda index: found(index, index not in hidden),
        nvmlDeviceGetUUID=UUIDS.__getitem__,
        nvmlDeviceGetP2PStatus=lambda a, b, ability: 0 if ability == 1 or linked(a, b) else 5,
        nvmlDeviceGetNvLinkState=lambda card, link: found(1, link < 18),
        nvmlDeviceGetNvLinkRemoteDeviceType=lambda card, link: 2 if switch else 0,
        nvmlDeviceGetCpuAffinity=lambda card, words: [0xFFF, 0] if card < 4 else [0, 0b101],
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(free=1000 + card),
    )


def read(library, numbers):
    with patch.dict(sys.modules, pynvml=library):
        return [read_card(UUIDS[number], "H200", ordinal) for ordinal, number in enumerate(numbers)]


def test_cards_on_a_switch_can_share_buffers_and_multicast():
    cards = read(nvml(hidden=[7]), [4, 6, 1, 3])
    assert obstacle(cards, 1) is None and can_multicast(cards)
    assert [(card.free_bytes, card.cores) for card in cards[1:3]] == [(1006, {64, 66}), (1001, set(range(12)))]


def test_bridged_pairs_can_share_buffers_only_within_a_pair():
    cards = read(nvml(lambda a, b: a // 2 == b // 2, switch=False), range(4))
    assert obstacle(cards, 1) == "GPU-0 has no peer access over NVLink to GPU-2"
    assert obstacle(cards[2:], 1) is None and not can_multicast(cards[2:])


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"node": "other"}, "spans 2 nodes"), ({"name": "H100"}, "cards differ"), ({"ordinal": 0}, "hides the ranks")],
)
def test_one_odd_card_is_an_obstacle(change, reason):
    first, second = read(nvml(), [0, 1])
    assert reason in obstacle([first, replace(second, **change)], 1)


def test_a_shared_card_is_admitted_only_by_the_setting_and_never_multicasts():
    cards = read(nvml(), [0]) * 2
    assert obstacle(cards, 1) == "ranks share a card"
    assert obstacle(cards, 2) is None and not can_multicast(cards)


def test_without_nvml_the_reason_is_given():
    assert "NVML cannot describe GPU-0 (ModuleNotFoundError" in obstacle(read(None, [0, 1]), 1)


@pytest.mark.parametrize("ids", [["0", "1", "2", "3"], ["4", "6", "1", "3"], [UUIDS[n] for n in (4, 6, 1, 3)]])
def test_two_replicas_on_one_node_pass_the_gate_on_four_distinct_cards(ids):
    config, used = Config(model="m", device="cuda", tensor_parallel_size=2), set()
    node = read(nvml(), [int(name.removeprefix("GPU-")) for name in ids])
    for given in (ids[2], ids[0]), (ids[1], ids[3]):
        placements = assign_ranks(config, [Location("n", "h", 8, gpu, ",".join(ids)) for gpu in given])
        cards = [node[placement.ordinal] for placement in placements]
        assert [card.uuid[-1] for card in cards] == [gpu[-1] for gpu in given] and obstacle(cards, 1) is None
        used |= {card.uuid for card in cards}
    assert len(used) == 4


@pytest.mark.parametrize(("allowed", "pinned"), [(set(range(4, 40)), [set(range(4, 12))]), (set(range(5, 40)), [])])
def test_a_rank_keeps_to_its_cards_cores_within_its_own_mask_if_enough_remain(allowed, pinned):
    [card], calls = read(nvml(), [0]), []
    with patch.multiple(os, sched_getaffinity=lambda pid: allowed, sched_setaffinity=lambda pid, c: calls.append(c)):
        stay_near(card)
    assert calls == pinned
