"""The GPUs that kernels are compiled for on a machine with none. The process must not have TRITON_INTERPRET set."""

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from braid.ops.gpu import H200, Gpu

TARGETS = {
    "sm_80": Gpu("A100", (8, 0), 108, 163 * 1024),
    "sm_89": Gpu("L40S", (8, 9), 142, 99 * 1024),
    "sm_90": H200,
    "sm_100": Gpu("B200", (10, 0), 148, 227 * 1024),
    "sm_120": Gpu("RTX PRO 6000", (12, 0), 188, 99 * 1024),
}


class _Driver:
    def __init__(self, gpu):
        major, minor = gpu.capability
        self.target = GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        """Launching is the one part that needs the CUDA driver."""


def compile_for(gpu):
    """After this, ops called on meta tensors under `launch.compiling()` fill Triton's cache."""
    driver.set_active(_Driver(gpu))
