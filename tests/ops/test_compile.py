"""Every kernel of a GLM-5.2 step compiles for Hopper, at the shapes of one TP8 rank, with no GPU at hand."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SHARED_MEMORY = 227 * 1024


def compile_steps(dcp, max_num_seqs, rows):
    import triton

    from braid.comm.group import Group
    from braid.comm.world import World
    from braid.config import Config
    from braid.model.checkpoint import Checkpoint, Stored
    from braid.model.families import read_spec
    from braid.ops.table import Ops
    from braid.ops.tensors import FP8
    from braid.ops.triton.launch import compiling
    from braid.workers.memory import choose_sizes
    from braid.workers.startup import META, Blueprint, rehearse
    from braid.workers.step import Shape
    from tests.make_checkpoint import Weights, glm_config
    from tests.ops.hopper import pretend_hopper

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
    step = Blueprint(spec, checkpoint, world, Ops().use_kernels(), torch.bfloat16, FP8, sizes).build(META, int)

    def report(*, key, fn, **_):
        kernel = fn.jit_function.device_caches[0][0][key]
        print(fn.name, kernel.metadata.shared, int("griddepcontrol.wait" in kernel.asm["ptx"]))

    pretend_hopper()
    triton.knobs.runtime.jit_post_compile_hook = report
    with compiling():
        rehearse(step, [Shape(1, 0, 3), Shape(1, 0, 3, "greedy"), Shape(max_num_seqs, rows)], str)


def test_a_step_compiles_fits_in_shared_memory_and_keeps_the_chain():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.test_compile"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert len(kernels) > 20
    assert [name for name, shared, waits in kernels if int(shared) > SHARED_MEMORY or waits == "0"] == []


if __name__ == "__main__":
    compile_steps(dcp=2, max_num_seqs=64, rows=8192)
