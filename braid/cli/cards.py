"""The cards that the commands know."""

import re
from typing import NamedTuple

GIB = 2**30


class GpuSpec(NamedTuple):
    nbytes: int  # As CUDA reports it.
    bandwidth: float  # Bytes a second on a large read.
    arithmetic: float = 1.0  # Its rate in BF16, over an H100's.
    hopper: bool = True


# The H100's and H200's memory and bandwidth are measured. The rest are nominal, with nine tenths of the peak bandwidth.
GPUS = {
    "H100": GpuSpec(int(79.18 * GIB), 3.15e12),
    "H200": GpuSpec(150_109_880_320, 4.3e12),
    "H800": GpuSpec(79 * GIB, 3.0e12),
    "H20": GpuSpec(95 * GIB, 3.6e12, arithmetic=0.15),
    "A100": GpuSpec(79 * GIB, 1.8e12, arithmetic=0.32, hopper=False),
    "L40S": GpuSpec(44 * GIB, 0.78e12, arithmetic=0.37, hopper=False),
    "B200": GpuSpec(178 * GIB, 6.9e12, arithmetic=2.3, hopper=False),
    "RTXPRO6000": GpuSpec(94 * GIB, 1.4e12, arithmetic=0.5, hopper=False),
}
MEASURED = "H100", "H200"


def find_card(name: str) -> GpuSpec | None:
    """One of `GPUS`, or any other by its memory, as in 24GiB. That is taken to be as fast as an A100."""
    if found := re.fullmatch(r"([1-9]\d{0,3})GiB", name):
        return GPUS["A100"]._replace(nbytes=int(found[1]) * GIB)
    return GPUS.get(name)


def bandwidth_of(device_name: str) -> float:
    """By the name that CUDA gives, such as `NVIDIA A100-SXM4-80GB`. A card that `GPUS` lacks is held to an H100's."""
    compact = device_name.replace("RTX PRO ", "RTXPRO")
    return GPUS[next((name for name in GPUS if re.search(rf"{name}\b", compact)), "H100")].bandwidth
