"""What Triton's interpreter is to its kernels, for those in CUDA C++: g++ builds the same source for the CPU."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from braid.ops.triton import nvrtc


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
        headers = [Path(__file__).with_name(f"{stem}.h") for stem in ("emulator", program.path.stem)]
        sources = [*(f"-include{header}" for header in headers if header.exists()), "-x", "c++", program.path]
        subprocess.run(["g++", *options, *program.flags, *sources], check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


def _run(program, name, blocks, values):
    library = _build(program)
    library.run(library[name], blocks, (ctypes.c_long * 12)(*(value.value or 0 for value in values)))
