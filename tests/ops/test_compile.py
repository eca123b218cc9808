"""Kernels compile with no GPU at hand: those of a GLM-5.2 step at one TP8 rank, and those in CUDA C++."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from braid.ops import deltanet
from braid.ops.gqa import KVCache
from braid.ops.kernels import launch, mirror, push
from braid.ops.kernels.collectives import PeerBuffers
from braid.ops.kernels.launch import dry_run
from braid.ops.kernels.nvrtc import Program
from braid.ops.mla import LatentCache
from braid.ops.moe import Experts, Router, Routing
from braid.ops.nvfp4 import Packed
from braid.ops.paged import Store
from braid.ops.table import Ops
from braid.ops.tensors import FP8, Activation, Batch, Norm, Selection, Weight
from tests.ops.targets import TARGETS, compile_for


def compile_steps(gpu, dcp, max_num_seqs, rows):
    import triton

    from braid.comm.group import Group
    from braid.comm.world import World
    from braid.config import Config
    from braid.model.checkpoint import Checkpoint, Stored
    from braid.model.families import read_spec
    from braid.model.prefill import PrefillLayout
    from braid.ops.kernels.launch import compiling
    from braid.workers.memory import choose_sizes
    from braid.workers.startup import META, ModelPlan, warm_up
    from braid.workers.step import GraphKey
    from tests.make_checkpoint import Weights, glm_config

    fields = glm_config("rank", layers=4, ranks=dcp)
    weights = Weights(fields, draftable=False)
    weights.device = META
    names = {torch.bfloat16: "BF16", torch.float32: "F32", FP8: "F8_E4M3"}
    tensors = [*weights.ends(), *(tensor for layer in range(5) for tensor in weights.layer(layer))]
    checkpoint = Checkpoint({name: Stored(names[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors})
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(fields))
        spec = read_spec(Path(folder))
    limits = dict(max_model_len=135168, max_num_seqs=max_num_seqs, max_num_batched_tokens=rows)
    config = Config(model="outline", tensor_parallel_size=dcp, decode_context_parallel_size=dcp, **limits)
    world, sizes = World(META, Group(0, dcp), Group(0, dcp)), choose_sizes(config, spec, META)
    layout = PrefillLayout.choose(spec, world, sizes, torch.bfloat16, FP8)
    plan = ModelPlan(spec, checkpoint, world, Ops().use_kernels(gpu), torch.bfloat16, FP8, sizes, prefill=layout)
    step = plan.build(META, int)

    def report(*, key, fn, **_):
        kernel = fn.jit_function.device_caches[0][0][key]
        print(fn.name, kernel.metadata.shared, int("griddepcontrol.wait" in kernel.asm["ptx"]))

    compile_for(gpu)
    triton.knobs.runtime.jit_post_compile_hook = report
    with compiling():
        mixed = GraphKey(prefill_rows=rows, requests=1, drafts=3, gather_keys=True)
        warm_up(step, [GraphKey(requests=1, drafts=3), mixed], str)
        if not gpu.hopper_kernels:
            launch_cuda_kernels(Ops().use_kernels(gpu))  # Triton stands in for them.


@pytest.mark.parametrize(
    "target", [name if name == "sm_90" else pytest.param(name, marks=pytest.mark.long) for name in TARGETS]
)
def test_a_step_compiles_fits_in_shared_memory_and_keeps_the_chain(target):
    gpu = TARGETS[target]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.test_compile", target]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert len(kernels) > 20
    assert [name for name, shared, _ in kernels if int(shared) > gpu.shared_bytes] == []
    assert [name for name, _, waits in kernels if bool(int(waits)) != gpu.has_dependent_launch] == []


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_cuda_kernels(ops):
    """Four rows at published widths, through each of `attention.cu`'s products and formats."""
    ints = empty(4, dtype=torch.int32)
    batch = Batch(4, ints[:1], ints, ints, ints, empty(4, 2, 32), ints.new_empty(2, 512))

    def store(*shape, dtype=torch.bfloat16):
        return Store.allocate((64, *shape), dtype, ints.device)

    def packed(lines, depth, matrices):
        return Packed(empty(168, lines, depth // 4), empty(168, lines, depth // 16), empty(168, matrices))

    latents = LatentCache(store(512), store(64))
    ops.sparse_mla(empty(4, 8, 576), latents, Selection(ints.new_empty(4, 2048), ints), 1.0)
    ops.sparse_mla(empty(8, 64, 576), latents, Selection(ints.new_empty(8, 2048), ints.new_empty(8)), 1.0)
    ops.gqa(empty(4, 12, 128), KVCache(store(1, 128, dtype=FP8), store(1, 128, dtype=FP8)), batch, 1.0)
    ops.gqa(empty(4, 16, 256), KVCache(store(1, 256), store(1, 256)), batch, 1.0)
    ops.dense_mla(empty(4, 16, 576), latents, batch, 1.0)
    router = Router(empty(168, 6144), empty(168), 8, 2.5)
    ops.moe_nvfp4(empty(4, 6144), router, packed(1024, 6144, 2), packed(6144, 512, 1), None, ints)
    experts = Experts(*(Weight(empty(9, *shape, dtype=FP8), empty(1)) for shape in ((512, 6144), (6144, 256))))
    x = Activation(empty(64, 6144), empty(64, 6144, dtype=FP8), empty(48, 64, dtype=torch.float32))
    ops.run_experts(x, Routing(ints.new_empty(64, 9), empty(64, 9, dtype=torch.float32)), experts)
    weights = deltanet.DeltaWeights(empty(4, 8192), empty(32), empty(32), Norm(empty(128), 1e-6))
    state = deltanet.Recurrent.allocate((2,), 16, 32, 128, weights.taps)
    ops.delta_net(empty(4, 2, 12288), empty(4, 8, 64, dtype=torch.float32), weights, state, batch, True)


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
    assert sources - {program.file for program in programs} == {"ptx.cu", "link.cu", "mesh.cu", "top_k.cu"}
    for program in programs:
        assert program.shared_bytes <= TARGETS["sm_90"].shared_bytes
        command = ["nvcc", "-cubin", "-arch=sm_90a", "-o", tmp_path / "out", *program.flags, program.path]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    compile_steps(TARGETS[sys.argv[1]], dcp=2, max_num_seqs=64, rows=8192)
