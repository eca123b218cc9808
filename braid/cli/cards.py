"""The cards that the commands know."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    nbytes: int  # As CUDA reports it.
    bandwidth: float  # Bytes a second, as measured on a large read.


GPUS = {"H100": GpuSpec(int(79.18 * 2**30), 3.15e12), "H200": GpuSpec(150_109_880_320, 4.3e12)}


def bandwidth_of(device_name: str) -> float:
    """Other Hopper cards are held to an H100's."""
    return GPUS["H200" if "H200" in device_name else "H100"].bandwidth
