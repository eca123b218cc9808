"""Kernels compile with no GPU at hand: every op for each kind of GPU, and the sources in CUDA C++."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from braid.ops.kernels import launch, mirror, push
from braid.ops.kernels.collectives import PeerBuffers
from braid.ops.kernels.launch import dry_run
from braid.ops.kernels.nvrtc import Program
from braid.ops.table import Ops
from tests.ops.compiling import launch_cuda_kernels
from tests.ops.targets import TARGETS


@pytest.mark.parametrize("extent", ["two-steps", pytest.param("every-bucket", marks=pytest.mark.long)])
@pytest.mark.parametrize("target", TARGETS)
def test_every_op_compiles_fits_in_shared_memory_and_keeps_the_chain(target, extent):
    gpu = TARGETS[target]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compiling", target, extent]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    called, kernels = json.loads(done.stdout)
    assert set(Ops.names()) - set(called) == {"move_rows"}  # The host cache launches it, outside any step.
    assert len(kernels) > 50
    assert [(name, shared) for name, shared, _ in kernels if shared > gpu.shared_bytes] == []
    assert [name for name, _, waits in kernels if waits != gpu.has_dependent_launch] == []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_kernels_compile_and_fit_in_shared_memory(monkeypatch, tmp_path):
    """The emulator replaces their PTX, or cannot run them at all. test_indexer.py compiles `top_k.cu`."""
    peers = PeerBuffers(0, 8, 6144, 1 << 18, 1 << 23, 1 << 24)
    programs = [peers.program, peers.heads_program, mirror.COPY, push.program(8, 16)]
    monkeypatch.setattr(Program, "launch", lambda program, *_: programs.append(program))
    monkeypatch.setattr(launch, "INTERPRETED", False)
    with dry_run():
        launch_cuda_kernels(Ops().use_kernels())
    sources = {path.name for path in programs[0].path.parent.glob("*.cu")}
    others = sources - {program.file for program in programs}
    assert others == {"ptx.cu", "delta_rule.cu", "lamport.cu", "link.cu", "top_k.cu"}
    for program in programs:
        assert program.shared_bytes <= TARGETS["sm_90"].shared_bytes
        command = ["nvcc", "-cubin", "-arch=sm_90a", "-o", tmp_path / "out", *program.flags, program.path]
        subprocess.run(command, check=True)
