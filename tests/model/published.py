"""Published configs, their tensors, and the memory plan of a rank that holds one."""

import json
from pathlib import Path

import torch

from braid.comm.world import last_rank
from braid.model.checkpoint import Checkpoint, Stored
from braid.ops.table import Ops
from braid.ops.tensors import FP8
from braid.workers.memory import GIB, MemoryPlan, choose_sizes
from braid.workers.startup import META, ModelPlan

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared/reference/checkpoints"
H200 = 139 * GIB


def planned(config, spec, checkpoint, memory=H200, scratch=0):
    """The last rank's model, the engine's sizes, and the rank's bytes of weights."""
    weights = []
    spec.check_split(config.layout)
    world, sizes = last_rank(config.layout, META), choose_sizes(config, spec, torch.device("cuda"))
    cache_dtype = FP8 if config.kv_cache_dtype == "fp8" else torch.bfloat16
    to_fp8 = config.quantized_modules if config.quantization else None
    plan = ModelPlan(spec, checkpoint, world, Ops(), torch.bfloat16, cache_dtype, sizes, to_fp8)
    model = plan.build(META, weights.append).model
    states = sum(x.nbytes for layer in model.stack.recurrents for x in layer.state)
    room = int(config.gpu_memory_utilization * memory) - sum(weights) - states - scratch
    return model, MemoryPlan(sum(weights), scratch, plan.allocate(model, 1), room).fit(config, sizes), sum(weights)


def numbers(text):
    spans = [part.split("-") for part in text.split(",")] if text != "-" else [[0]]
    return [n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)]


def listed_layout(folder):
    checkpoint = Checkpoint()
    for line in (folder / "tensors.derived.tsv").read_text().splitlines()[1:]:
        name, dtype, shape, layers, experts = line.split("\t")
        stored = Stored(dtype, tuple(json.loads(shape)))
        checkpoint |= {name.format(L=layer, E=e): stored for layer in numbers(layers) for e in numbers(experts)}
    return checkpoint
