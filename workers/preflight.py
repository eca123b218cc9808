"""What can be refused about a machine before torch is imported or anything is downloaded."""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import pynvml

from braid.config import Config, ConfigError

OLDEST_DRIVER = {12: 525, 13: 580}  # For each major release of CUDA.


def check_driver(config: Config) -> None:
    """Refuses a driver that is too old for this build of torch, which would then see no GPU."""
    if config.device == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        supported = pynvml.nvmlSystemGetCudaDriverVersion() // 1000  # This counts a forward-compatibility package.
    except pynvml.NVMLError:  # There is no driver.
        return
    if (needed := _cuda_of_torch()) > supported:
        wanted = f"driver {OLDEST_DRIVER[needed]} or later" if needed in OLDEST_DRIVER else "a later driver"
        raise ConfigError(
            f"NVIDIA driver {driver} supports CUDA {supported}, but torch was built for CUDA {needed}. "
            f"Install {wanted}, or set device to 'cpu'"
        )


def _cuda_of_torch() -> int:
    """The major release, or 0 for a CPU build."""
    spec = find_spec("torch")
    assert spec and spec.origin
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else 0
