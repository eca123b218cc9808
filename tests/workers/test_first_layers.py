from dataclasses import replace

import pytest
from torch import Tensor
from torch.utils._pytree import tree_leaves

from braid.ops.kernels.launch import dry_run
from braid.ops.table import Ops
from braid.ops.tracing import traced
from braid.workers.first_layers import first_layers, layers_with_every_kernel
from braid.workers.step import GraphKey
from tests.make_checkpoint import glm_config
from tests.ops.compiling import GLM_5_3_FLASH, build

MIXED = GraphKey(prefill_rows=256, requests=2, drafts=3)
HYBRID = GLM_5_3_FLASH | dict(  # Its first layer's attention is not FP8.
    num_hidden_layers=8,
    layer_types=["linear_attention", "deepseek_sparse_attention"] * 4,
    mlp_layer_types=["sparse"] * 8,
    n_routed_experts=16,
)
SPARSE = glm_config("rank", layers=16, ranks=2) | dict(n_routed_experts=16)


def calls(step, key):
    """Each op's name, with the shapes and dtypes of its tensors."""
    seen = set()

    def record(name, args, call):
        seen.add((name, *((x.shape, x.dtype) for x in tree_leaves(args) if isinstance(x, Tensor))))
        return call()

    with dry_run(), traced(step.ops, record):
        step.run(key)
    return seen


@pytest.mark.parametrize(("fields", "key"), [(SPARSE, replace(MIXED, gather_keys=True)), (HYBRID, MIXED)])
def test_the_first_layers_make_every_call_of_the_whole_model(fields, key):
    step, _ = build(Ops().use_kernels(), fields, tp=2, dcp=2)
    count = layers_with_every_kernel(step.model)
    assert count <= fields["num_hidden_layers"] // 2
    assert calls(first_layers(step, count), key) == calls(step, key) != calls(first_layers(step, 1), key)
    assert len(step.model.stack.layers) == fields["num_hidden_layers"]
