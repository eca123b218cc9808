"""Kernels in CUDA C++, compiled at start-up and launched into the same PDL chain as Triton's.

This calls NVRTC and the driver itself. `cuda.core` 1.2 cannot pass a struct by value, raise a kernel's limit of shared
memory, or cache a source that includes another.
"""

import ctypes
import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from braid.ops.kernels.launch import compile_only


class Program(NamedTuple):
    """A source file beside this one. It sees `macros`, THREADS and SHARED_BYTES as macros."""

    file: str
    threads: int
    shared_bytes: int
    macros: tuple[tuple[str, int], ...]

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(self.file)

    @property
    def flags(self) -> list[str]:
        macros = (("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes), *self.macros)
        return ["-std=c++17", *(f"-D{name}={value}" for name, value in macros)]

    def launch(self, name: str, blocks: int, *args: Tensor | int | float | bytes | None) -> None:
        """Run a kernel whose parameters are pointers, ints and floats of 32 bits, and structs given as bytes."""
        if not compile_only():
            _run(self, name, blocks, list(map(_value, args)))
        elif torch.cuda.is_available():
            _cubin(self)


def _value(argument: Tensor | int | float | bytes | None) -> Any:
    if isinstance(argument, bytes):
        return ctypes.create_string_buffer(argument, len(argument))
    if argument is None or isinstance(argument, Tensor):
        return ctypes.c_void_p(None if argument is None else argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int(argument)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if values else None


@functools.cache
def _cubin(program: Program) -> bytes:
    """The machine code, kept in Triton's cache folder."""
    sources = [path.read_text() for path in sorted(program.path.parent.glob("*.cu"))]  # It may include any of them.
    identity = sources, program.file, program.flags, torch.version.cuda
    cache = get_cache_manager(hashlib.sha256(repr(identity).encode()).hexdigest())
    name = f"{program.path.stem}.cubin"
    return Path(cache.get_file(name) or cache.put(_compile(program), name)).read_bytes()


def _compile(program: Program) -> bytes:
    from cuda.bindings import nvrtc  # It comes with the CUDA build of torch alone.

    handle = _checked(nvrtc.nvrtcCreateProgram(program.path.read_bytes(), program.file.encode(), 0, [], []))
    try:
        flags = [flag.encode() for flag in ("-arch=sm_90a", f"-I{program.path.parent}", *program.flags)]
        if nvrtc.nvrtcCompileProgram(handle, len(flags), flags)[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(handle)))
            _checked(nvrtc.nvrtcGetProgramLog(handle, log))
            raise RuntimeError(f"{program.file} does not compile:\n{log.decode()}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(handle)))
        _checked(nvrtc.nvrtcGetCUBIN(handle, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


@functools.cache
def _function(program: Program, name: str, device: int) -> Any:
    from cuda.bindings import driver

    if not int(_checked(driver.cuCtxGetCurrent())):  # A thread has no context until it first uses the device.
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device))))
    module = _checked(driver.cuModuleLoadData(_cubin(program)))
    function = _checked(driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, program.shared_bytes))
    return function


@functools.cache
def _config(program: Program, blocks: int, stream: int) -> Any:
    from cuda.bindings import driver

    chained = driver.CUlaunchAttribute()
    chained.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    chained.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = program.threads, 1, 1
    config.sharedMemBytes = program.shared_bytes
    config.hStream = driver.CUstream(stream)
    config.attrs, config.numAttrs = [chained], 1
    return config


def _run(program: Program, name: str, blocks: int, values: list[Any]) -> None:
    from cuda.bindings import driver

    device = torch.cuda.current_device()
    config = _config(program, blocks, torch.cuda.current_stream(device).cuda_stream)
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    function = _function(program, name, device)
    _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))
