"""Nodes and cards without GPUs: the real set-up and the real kernel source, built by g++, over shared files."""

import ctypes
import fcntl
import functools
import itertools
import os
import shutil
import subprocess
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from braid.comm import backends
from braid.comm.crossovers import Crossovers
from braid.comm.group import Group
from braid.comm.world import poll
from braid.ops.kernels import nvrtc
from braid.ops.tensors import Norm
from braid.placement.topology import GpuInfo
from braid.workers.comm_setup import choose_routes
from tests.ops.emulator import run_built

needs_emulator = pytest.mark.skipif(
    torch.cuda.is_available() or not shutil.which("g++"), reason="emulates a GPU with g++"
)

HERE = Path(__file__).parent
MULTICAST = 1 << 60  # Nothing is mapped there. See primitives.h.
buffers = weakref.WeakValueDictionary()  # This rank's, by file.
_libraries = set()
_names, _turn = itertools.count(), threading.Lock()


def cards(size, nodes=1, switched=False):
    uuids = [f"GPU-{number}" for number in range(size)]
    return [
        GpuInfo(f"node {n * nodes // size}", uuid, "H200", n, 1 << 30, frozenset(uuids), switched)
        for n, uuid in enumerate(uuids)
    ]


def open_world(rank, folder, width, dcp=1, backend="auto", on=None, unfit=None, **limits):
    """Sums of up to 4 rows take one shot, and up to 8 two."""
    nvrtc._run, backends.symmetric_words = functools.partial(_run, folder), functools.partial(_words, folder)
    backends.rendezvous = _rendezvous
    world = rank.world(rank.config("none", dcp))
    config = rank.config("none", dcp, "cuda", communication_backend=backend)
    limits = dict(flashinfer=0, one_shot=8 * width, two_shot=16 * width) | limits
    measured = [Crossovers(gpu="H200", ranks=size, **dict(swap=size << 15) | limits) for size in (2, 3, 4, 8)]
    return choose_routes(config, world, on or cards(rank.size), unfit, measured, width, 8192, str)


class StubFlashInferBackend(backends.FlashInferBackend):
    """The real backend, with an emulated kernel of ours where the library's would be."""

    def _compile(self):
        patterns = SimpleNamespace(kAllReduce=0, kARResidualRMSNorm=1)
        self._api = SimpleNamespace(
            AllReduceFusionPattern=patterns, trtllm_destroy_ipc_workspace_for_all_reduce_fusion=str
        )

    def _meet(self, peers):
        limits = Crossovers(gpu="", ranks=self._size, flashinfer=0, one_shot=self._limit, two_shot=0, swap=0)
        inner = backends.SymmMemBackend(Group(self._rank, self._size), torch.device("cpu"), self.width, limits, False)
        inner._allocate()
        self._workspace = SimpleNamespace(ipc_handles=[], destroy=inner.close, add_norm=inner._add_norm)
        self._awaited.append(inner._buffer)
        inner._meet(peers)

    def _launch(self, local, pattern, residual_in=None, rms_gamma=None, rms_eps=1.0, **outputs):
        norm = Norm(rms_gamma if pattern else local[0], rms_eps)
        out, stream = self._workspace.add_norm(1, None, local[:, None], residual_in, norm, False)
        for name, output in outputs.items():
            output.copy_(out.values if name == "norm_out" else stream)


def bytes_posted_to_peers():
    """By this rank's sums so far."""
    return sum(ctypes.c_long.in_dll(library, "bytes_posted_to_peers").value for library in _libraries)


def _words(folder, count, device):
    name = f"{folder}/{os.getpid()}.{next(_names)}"
    buffers[name] = words = torch.from_file(name, shared=True, size=count, dtype=torch.int32)
    return words


def _rendezvous(buffer, peers):
    [name] = [name for name, words in buffers.items() if words is buffer]
    mapped = [torch.from_file(name, shared=True, size=len(buffer), dtype=torch.int32) for name in poll(peers, name)]
    return SimpleNamespace(mapped=mapped, buffer_ptrs=[words.data_ptr() for words in mapped], multicast_ptr=MULTICAST)


@functools.cache
def _build(folder, program):
    built = Path(folder, "".join(program.flags) + ".so")
    with open(f"{built}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One rank builds for all.
        if not built.exists():
            options = ["-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-o", built]
            headers = [
                f"-include{HERE.parent / name}" for name in ("ops/emulator.h", "ops/link.h", "comm/primitives.h")
            ]
            subprocess.run(["g++", *options, *program.flags, *headers, "-x", "c++", program.path], check=True)
    return ctypes.CDLL(str(built))


def _run(folder, program, name, blocks, values):
    if name == "swap":  # The emulator would run it in clusters too.
        program = program._replace(macros=tuple((key, 1 if key == "CLUSTER" else n) for key, n in program.macros))
    _libraries.add(library := _build(folder, program))
    with _turn:
        run_built(library, name, blocks, values)
