"""Compiling for sm_90 on a machine with no GPU. The process must not have TRITON_INTERPRET set."""

from triton.backends.compiler import GPUTarget
from triton.runtime import driver


class _Hopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        """Launching is the one part that needs the CUDA driver."""


def pretend_hopper():
    """After this, ops called on meta tensors under `launch.compiling()` fill Triton's cache."""
    driver.set_active(_Hopper())
