"""What the kernels need to know of the GPU that they run on."""

from typing import NamedTuple, Self

import torch

OLDEST = (8, 0)  # Ampere. Earlier tensor cores have no BF16.


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most shared memory for one block.
    portable: bool = False  # Whether to do without Hopper's kernels even where they could run.

    @classmethod
    def of(cls, device: torch.device, portable: bool = False) -> Self:
        found = torch.cuda.get_device_properties(device)
        capability = found.major, found.minor
        shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(found.name, capability, found.multi_processor_count, shared_bytes, portable)

    @property
    def hopper_kernels(self) -> bool:
        """Whether the kernels in CUDA C++ and Gluon run. They use instructions that later GPUs dropped again."""
        return self.capability[0] == 9 and not self.portable

    @property
    def little_shared_memory(self) -> bool:
        return self.shared_bytes < 128 * 1024

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= (9, 0)


H200 = Gpu("NVIDIA H200", (9, 0), 132, 227 * 1024)
