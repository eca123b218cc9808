"""What Triton's interpreter is to its kernels, for those in CUDA C++: g++ builds the same source for the CPU."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from braid.ops.kernels import nvrtc


def emulate_cuda():
    """After this, CUDA C++ kernels run on the CPU, unless there is a GPU."""
    if not torch.cuda.is_available():
        nvrtc._run = _run


@functools.cache
def _build(program):
    if not shutil.which("g++"):
        pytest.skip("needs a GPU or g++")
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-o", f"{folder}/kernels.so"]
        stems = "emulator", *re.findall(r'#include "(\w+)\.cu"', program.path.read_text()), program.path.stem
        headers = [Path(__file__).with_name(f"{stem}.h") for stem in stems]
        sources = [*(f"-include{header}" for header in headers if header.exists()), "-x", "c++", program.path]
        subprocess.run(["g++", *options, *program.flags, *sources], check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


def _run(program, name, blocks, values):
    run_built(_build(program), name, blocks, values)


def run_built(library, name, blocks, values):
    floats = [value for value in values if isinstance(value, ctypes.c_float)]
    integers = (_integer(value) for value in values if value not in floats)
    library.run(library[name], blocks, (ctypes.c_long * 24)(*integers), (ctypes.c_float * 2)(*floats))


def _integer(value):
    """A struct goes by reference, so a kernel that takes one says so where `__CUDACC__` is not defined."""
    return ctypes.addressof(value) if isinstance(value, ctypes.Array) else value.value or 0
