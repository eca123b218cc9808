"""Tensor maps, through which TMA brings tiles of FP8 weights to kernels in CUDA C++."""

import ctypes
import functools
from typing import NamedTuple

from torch import Tensor

from braid.ops.kernels.launch import compile_only
from braid.ops.tensors import BLOCK


class Axis(NamedTuple):
    size: int
    stride: int  # In bytes.
    box: int  # How many of `size` a tile takes.


def tensor_map(weight: Tensor, *axes: Axis) -> bytes | None:
    """For tiles one BLOCK deep, swizzled as `swizzled` in ptx.cu says. `axes` are the others, innermost first."""
    return None if compile_only() else _encode(weight.data_ptr(), weight.shape[-1], axes)


@functools.cache
def _encode(address: int, depth: int, axes: tuple[Axis, ...]) -> bytes:
    from cuda.bindings import driver  # It comes with the CUDA build of torch alone.

    sizes, strides, box = zip(*axes, strict=True)
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        1 + len(axes),
        address,
        [driver.cuuint64_t(size) for size in (depth, *sizes)],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(size) for size in (BLOCK, *box)],
        [driver.cuuint32_t(1)] * (1 + len(axes)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"cuTensorMapEncodeTiled failed with {status.name}")
    return ctypes.string_at(encoded.getPtr(), 128)
