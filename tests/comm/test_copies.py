"""Between a step's kernels and its exchanges, torch only allocates and takes views. The kernels run dry."""

import gc
import re
import traceback
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from braid.comm.crossovers import look_up
from braid.comm.simulated import with_simulated_routes
from braid.model import prefill
from braid.ops.gpu import H200
from braid.ops.kernels.launch import dry_run
from braid.ops.link import Link
from braid.ops.table import Ops
from braid.ops.tracing import traced
from braid.workers.allocator import Allocator
from braid.workers.startup import META, warm_up
from braid.workers.step import GraphKey
from tests.make_checkpoint import glm_config
from tests.ops.compiling import GLM_5_3_FLASH, build

MODELS = {
    "sparse": glm_config("rank", layers=1, ranks=8),
    "pooled": GLM_5_3_FLASH,
    "gqa": dict(
        model_type="qwen3", num_hidden_layers=1, hidden_size=4096, intermediate_size=12288, vocab_size=151936,
        num_attention_heads=32, num_key_value_heads=2, head_dim=128, rms_norm_eps=1e-6, rope_theta=1e6,
        max_position_embeddings=262144,
    ),
}  # fmt: skip
EXCHANGING = {
    "group.py", "workspace.py", "split.py", "keys.py", "dcp.py", "indexer.py", "mla.py", "pooled_mla.py", "gqa.py",
    "sampler.py",
}  # fmt: skip
# Once a pass, torch works out where its rows and keys are. It also puts a scored prompt's results together.
EXEMPT = {"OwnRows.of", "KeyGather.__init__", "pack_record"}


class TorchWork(TorchDispatchMode):
    """Notes each op that is neither a view nor an allocation, under any of the files that make exchanges."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not re.search("empty|zeros", op.name()):
            stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
            lines = ((Path(code.co_filename).name, line) for code, line in stack)
            place = next((f"{file}:{line}" for file, line in lines if file in EXCHANGING), None)
            if place and not any(code.co_qualname in EXEMPT for code, _ in stack):
                self.found.add(f"{op} at {place}")
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("backend", ["symm_mem", "nccl", "portable"])
@pytest.mark.parametrize(
    ("model", "dcp"), [("sparse", 1), ("sparse", 4), ("sparse", 8), ("pooled", 1), ("pooled", 4), ("gqa", 4)]
)
def test_torch_copies_no_message(model, dcp, backend):
    step, _ = build(Ops().use_kernels(H200._replace(portable=backend == "portable")), MODELS[model], 8, dcp)
    context = step.model.context
    if backend == "symm_mem":
        for group in (context.tp, context.dcp):
            limits = look_up([], H200.name, group.size)
            group.routes = with_simulated_routes(group, Link(META), context.spec.hidden, limits).routes
    drafts = 3 if step.model.drafter else 0
    keys = [GraphKey(requests=requests, drafts=drafts) for requests in (1, 9, 57)]
    keys += [GraphKey(prefill_rows=rows, requests=9, drafts=drafts) for rows in (144, 1024)]
    if backend == "symm_mem" and dcp > 1 and model != "pooled":
        keys.append(GraphKey(prefill_rows=8192, requests=9, drafts=drafts, gather_keys=True))
    with dry_run(), TorchWork() as work:
        warm_up(step, keys, str)
    assert not work.found
    assert bool(context.tp.traffic.hops) == (backend == "symm_mem")


def test_dense_attention_merges_its_pieces_of_keys_without_torch(monkeypatch):
    monkeypatch.setattr(prefill, "PIECE_KEYS", 1024)
    ops, merges = Ops().use_kernels(), []
    step, _ = build(ops, MODELS["gqa"], 8, 4)
    with dry_run(), TorchWork() as work, traced(ops, lambda name, _, call: merges.append(name == "merge") or call()):
        step.forward(GraphKey(prefill_rows=1024, gather_keys=True))
    assert not work.found
    assert sum(merges) == prefill.MAX_PIECES + 1


def test_scoring_a_prompt_computes_in_torch_but_copies_no_message():
    step, _ = build(Ops().use_kernels(), MODELS["gqa"], 8, 4)
    with dry_run(), TorchWork() as work:
        step.score(0, 5)
    ops = {found.split(".")[1] for found in work.found}
    assert "topk" in ops and not ops & {"cat", "stack", "clone", "copy_"}


@pytest.mark.parametrize("model", MODELS)
def test_a_step_frees_its_tensors_without_the_garbage_collector(model):
    """A cycle would make the scratch memory that start-up measures, and so the KV pool, depend on when that runs."""
    step, _ = build(Ops().use_kernels(), MODELS[model], 8, 4)
    drafts = 3 if step.model.drafter else 0
    keys = [GraphKey(prefill_rows=1024, requests=9, drafts=drafts), GraphKey(requests=1, drafts=drafts)]
    if model != "pooled":
        keys.append(GraphKey(prefill_rows=1024, requests=9, drafts=drafts, gather_keys=True))
    with dry_run(), Allocator():  # The first use of a dispatch mode imports modules, which leaves cycles of its own.
        warm_up(step, keys[1:2], str)
    gc.disable()
    try:
        with dry_run(), Allocator() as allocator:
            warm_up(step, keys, str)
        assert allocator.reserved > allocator.used == 0
    finally:
        gc.enable()


def test_a_copy_is_noticed():
    step, _ = build(Ops().use_kernels(), MODELS["gqa"], 8, 4)
    with TorchWork() as work:
        step.model.context.tp.all_gather(torch.empty(4, 4, device=META).T)
    assert len(work.found) == 1
