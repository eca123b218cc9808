"""What NVML says about a rank's card, and whether a group of cards can share buffers."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

MIN_CORES = 8  # On fewer, the ranks of a node could be made to queue for a core.


@dataclass(frozen=True)
class GpuInfo:
    node: str
    uuid: str
    name: str
    ordinal: int  # In its rank's process.
    free_bytes: int = 0
    peers: frozenset[str] = frozenset()  # The UUIDs of the cards that it can write to over NVLink.
    switched: bool = False  # Whether its links lead to an NVSwitch, which multicast needs.
    cores: frozenset[int] = frozenset()  # Those of its NUMA node.
    unknown: str | None = None  # Why NVML could not say.


def read_card(uuid: str, name: str, ordinal: int) -> GpuInfo:
    """NVML ignores CUDA_VISIBLE_DEVICES and has its own order, so cards go by UUID. Never raises."""
    node = socket.gethostname()
    with suppress(OSError):  # Machines can share a name.
        node += " " + Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            return _with_nvml_facts(GpuInfo(node, uuid, name, ordinal), pynvml)
        finally:
            pynvml.nvmlShutdown()
    except Exception as error:
        return GpuInfo(node, uuid, name, ordinal, unknown=f"{type(error).__name__}: {error}")


def _with_nvml_facts(info: GpuInfo, nvml: Any) -> GpuInfo:
    def ask(question: Callable[..., T], *arguments: object) -> T | None:
        """Cards lack some links, and containers hide some cards."""
        try:
            return question(*arguments)
        except nvml.NVMLError:
            return None

    card = nvml.nvmlDeviceGetHandleByUUID(info.uuid)
    others = (ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(nvml.nvmlDeviceGetCount()))
    abilities = nvml.NVML_P2P_CAPS_INDEX_WRITE, nvml.NVML_P2P_CAPS_INDEX_NVLINK
    peers = frozenset(
        nvml.nvmlDeviceGetUUID(other)
        for other in others
        if other is not None
        and all(ask(nvml.nvmlDeviceGetP2PStatus, card, other, what) == nvml.NVML_P2P_STATUS_OK for what in abilities)
    )
    switched = any(
        ask(nvml.nvmlDeviceGetNvLinkState, card, link)
        and ask(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, card, link) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
        for link in range(nvml.NVML_NVLINK_MAX_LINKS)
    )
    words = ask(nvml.nvmlDeviceGetCpuAffinity, card, -(-(os.cpu_count() or 1) // 64)) or ()
    cores = frozenset(64 * index + bit for index, word in enumerate(words) for bit in range(64) if word >> bit & 1)
    free_bytes = nvml.nvmlDeviceGetMemoryInfo(card).free
    return replace(info, free_bytes=free_bytes, peers=peers, switched=switched, cores=cores)


def obstacle(cards: Sequence[GpuInfo], ranks_per_gpu: int) -> str | None:
    """Why the ranks on these cards cannot share buffers, if they cannot."""
    if len(nodes := {card.node for card in cards}) > 1:
        return f"the group spans {len(nodes)} nodes"
    for card in cards:
        if card.unknown:
            return f"NVML cannot describe {card.uuid} ({card.unknown})"
    if len(names := {card.name for card in cards}) > 1:
        return f"the cards differ: {sorted(names)}"
    uuids = {card.uuid for card in cards}
    if ranks_per_gpu == 1 and len(uuids) < len(cards):
        return "ranks share a card"
    if len({card.ordinal for card in cards}) < len(uuids):
        return "CUDA_VISIBLE_DEVICES hides the ranks' cards from each other"
    for card in cards:
        if missing := uuids - card.peers - {card.uuid}:
            return f"{card.uuid} has no peer access over NVLink to {min(missing)}"
    return None


def can_multicast(cards: Sequence[GpuInfo]) -> bool:
    return all(card.switched for card in cards) and len({card.uuid for card in cards}) == len(cards)


def stay_near(card: GpuInfo) -> None:
    """Keep this thread, and so the pinned memory that it touches, on the card's NUMA node, within its own mask."""
    if len(cores := card.cores & os.sched_getaffinity(0)) >= MIN_CORES:
        with suppress(OSError):
            os.sched_setaffinity(0, cores)
