import pytest
import torch

from braid.ops.moe import Experts, Router, moe
from braid.ops.tensors import total
from braid.ops.triton import moe as kernels
from tests.ops.harness import DEVICE, DTYPE, error, normal
from tests.ops.weights import inputs, weight


def layer(hidden, width, routed, shared, top_k, fp8, skew=0.01):
    torch.manual_seed(0)
    bias = normal(routed, dtype=torch.float32, scale=skew)
    count = routed + shared
    experts = Experts(weight(count, 2 * width, hidden, fp8=fp8), weight(count, hidden, width, fp8=fp8))
    return Router(weight(routed, hidden, fp8=False).values, bias, top_k, 2.5), experts


def check(rows, router, experts):
    fp8 = experts.down.quantized
    x = inputs(rows, router.weight.shape[1], fp8)
    positions = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    positions[2::5] = -1
    got, want = total(kernels.moe(x, router, experts, positions)), total(moe(x, router, experts, positions))
    assert not got[2::5].any()
    # With FP8, noise in the last bit of the intermediate moves a few of its codes by a whole step.
    bound = 0.015 if fp8 else torch.finfo(DTYPE).eps
    assert ((got - want).norm(dim=1) <= bound * want.norm(dim=1)).all(), error(got, want)
    assert torch.equal(got, total(kernels.moe(x, router, experts, positions)))


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "routed", "shared", "top_k", "fp8"),
    [
        (1, 128, 64, 12, 1, 3, False),
        (20, 136, 24, 12, 0, 3, False),
        (2, 128, 320, 3, 2, 1, False),
        (2, 128, 16, 168, 1, 8, False),
        (4, 256, 256, 5, 1, 2, True),
        (1, 128, 640, 2, 1, 1, True),
        (26, 256, 128, 3, 1, 2, True),
        (90, 256, 256, 2, 1, 1, True),
    ],
)
def test_moe(rows, hidden, width, routed, shared, top_k, fp8):
    check(rows, *layer(hidden, width, routed, shared, top_k, fp8))


def test_every_row_on_the_same_experts_with_negative_scores():
    router, experts = layer(128, 32, 20, 1, 2, False)
    check(45, router._replace(bias=-5.0 - 2 * torch.arange(20.0, device=DEVICE)), experts)


def test_a_tie_goes_to_the_lower_expert():
    router, experts = layer(128, 32, 12, 1, 3, False, skew=0)
    check(2, router._replace(weight=torch.zeros_like(router.weight)), experts)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "routed", "skew"), [(256, 256, 0.01), (512, 168, 0.2)])
def test_moe_at_real_shapes(width, routed, skew):
    router, experts = layer(6144, width, routed, 1, 8, True, skew)
    for rows in (4, 256, 1500):
        check(rows, router, experts)
