"""The kernels that GLM-5.2 does not use: other routers, dense MLA, and what surrounds grouped-query attention."""

import pytest
import torch

from braid.ops import dense_mla, moe, paged, pointwise
from braid.ops.kernels import dense_mla as mla_kernels
from braid.ops.kernels import moe as moe_kernels
from braid.ops.kernels import pointwise as pointwise_kernels
from braid.ops.mla import LatentCache
from braid.ops.tensors import FP8, quantize, total
from tests.ops.harness import DEVICE, DTYPE, error, normal, scattered_batch
from tests.ops.weights import inputs, weight

EPS = torch.finfo(DTYPE).eps


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("routed", "shared", "top_k", "gated", "softmax", "groups"),
    [
        (256, 1, 8, 0, False, (8, 4)),
        (12, 1, 3, 0, False, (4, 2)),
        (10, 0, 3, 0, True, (1, 1)),
        (16, 1, 2, 1, True, (1, 1)),
    ],
)
def test_routers(routed, shared, top_k, gated, softmax, groups):
    bias = torch.zeros(routed, device=DEVICE) if softmax else normal(routed, dtype=torch.float32, scale=0.2) - 1
    router = moe.Router(weight(routed + gated, 128, fp8=False).values, bias, top_k, 2.5, softmax, groups)
    experts = moe.Experts(weight(routed + shared, 32, 128, fp8=False), weight(routed + shared, 128, 16, fp8=False))
    arguments = inputs(3, 128, False), router, experts, torch.arange(3, dtype=torch.int32, device=DEVICE)
    assert error(total(moe_kernels.moe(*arguments)), total(moe.moe(*arguments))) < EPS


def check_dense_mla(spans, group, heads, rank, rope, fp8, shards=1):
    batch, rows = scattered_batch(spans, group, rope, shards - 1, shards)
    latent = normal(rows, rank) * (0.2 + torch.rand(rows, 1, device=DEVICE)).to(DTYPE)
    cache = LatentCache(
        paged.Store(*quantize(latent) if fp8 else (latent, None)), paged.Store(normal(rows, rope), None)
    )
    q = normal(len(batch.positions), heads, rank + rope)
    got, want = (paged.merge(module.dense_mla(q, cache, batch, 2 * rank**-0.5)) for module in (mla_kernels, dense_mla))
    assert error(got.out, want.out) < EPS
    assert torch.allclose(got.lse, want.lse, atol=1e-3)


@pytest.mark.parametrize(
    ("spans", "group", "heads", "fp8", "shards"),
    [([(300, 1), (0, 0), (0, 1)], 1, 3, False, 2), ([(126, 4), (5, 4)], 4, 4, True, 1), ([(60, 20)], 16, 5, False, 1)],
)
def test_dense_mla(spans, group, heads, fp8, shards):
    check_dense_mla(spans, group, heads, 48, 16, fp8, shards)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_dense_mla_at_real_shapes(fp8):
    check_dense_mla([(20000, 4), (0, 0), (1, 4), (4093, 4)], 4, 16, 512, 64, fp8)
    check_dense_mla([(9000, 1), (63, 1)], 1, 16, 512, 64, fp8, shards=2)
    check_dense_mla([(9000, 1), (63, 1)], 1, 8, 512, 64, fp8)
    check_dense_mla([(1000, 300)], 16, 16, 512, 64, fp8)
    check_dense_mla([(700, 3), (0, 0), (63, 2), (0, 1)], 3, 32, 512, 64, fp8, shards=2)
    check_dense_mla([(3000, 4), (63, 2)], 4, 128, 512, 64, fp8, shards=8)


def test_add_bias():
    terms, bias = normal(3, 2, 1200)[..., 16:1100], normal(1084)
    assert error(pointwise_kernels.add_bias(terms, bias), pointwise.add_bias(terms, bias)) < EPS


@pytest.mark.parametrize(("width", "fp8"), [(96, False), (1152, True)])
def test_gate_heads(width, fp8):
    heads, gate = normal(3, width), normal(3, 2, width + 32)[..., 32:]
    got, want = (module.gate_heads(heads, gate, fp8) for module in (pointwise_kernels, pointwise))
    assert error(got.values, want.values) < EPS
    if fp8:
        assert got.codes.dtype == FP8 and error(got.codes, want.codes) < 0.01 and error(got.scales, want.scales) < EPS
