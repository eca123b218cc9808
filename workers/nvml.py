"""What NVML says of a rank's card."""

import logging
import time
from contextlib import suppress

import pynvml
from msgspec import Struct

log = logging.getLogger(__name__)

READ_S = 2.0
THROTTLES = {
    "power": pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hardware": pynvml.nvmlClocksEventReasonHwSlowdown,
}


class Reading(Struct):
    """Of the whole card, whoever uses it. A value that the card does not report is left out."""

    uuid: str
    values: dict[str, float] = {}
    throttled: dict[str, bool] = {}


class GpuMonitor:
    def __init__(self, uuid: str) -> None:
        """By UUID, since NVML numbers cards in its own order and ignores CUDA_VISIBLE_DEVICES."""
        self._reading, self._due, self._handle = Reading(uuid), 0.0, None
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError as error:
            log.warning("no GPU metrics: NVML cannot open %s: %s", uuid, error)

    def read(self) -> Reading:
        """At most READ_S old."""
        if self._handle is None or time.monotonic() < self._due:
            return self._reading
        reading = Reading(self._reading.uuid)
        with suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2)
            reading.values |= {"memory_used_bytes": memory.used, "memory_total_bytes": memory.total}
        with suppress(pynvml.NVMLError):
            reading.values["utilization"] = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        with suppress(pynvml.NVMLError):
            reading.values["power_watts"] = pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000
        with suppress(pynvml.NVMLError):
            reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
            reading.throttled = {name: bool(reasons & mask) for name, mask in THROTTLES.items()}
        self._reading, self._due = reading, time.monotonic() + READ_S
        return reading
