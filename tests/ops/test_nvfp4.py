import pytest
import torch

from braid.ops import nvfp4
from braid.ops.kernels import nvfp4 as kernels
from braid.ops.moe import Router, select_experts
from braid.ops.tensors import FP8, activation, total
from tests.ops.emulator import emulate_cuda
from tests.ops.harness import DEVICE, DTYPE, normal


def packed(experts, rows, columns, matrices):
    """Scales cover FP8's range within a row, subnormals included, and each matrix has its own factor."""
    words = torch.randint(-(2**15), 2**15, (experts, rows, columns // 4), dtype=torch.int16, device=DEVICE)
    scales = torch.randint(0, 127, (experts, rows, columns // 16), dtype=torch.uint8, device=DEVICE).view(FP8)
    return nvfp4.Packed(words, scales, (0.5 + torch.rand(experts, matrices, device=DEVICE)) / 300 / columns**0.5)


def layer(hidden, width, experts, top_k, gated=False):
    torch.manual_seed(0)
    weight, bias = normal(experts + gated, hidden, scale=hidden**-0.5), normal(experts, dtype=torch.float32, scale=0.02)
    return Router(weight, bias, top_k, 2.5), packed(experts, 2 * width, hidden, 2), packed(experts, hidden, width, 1)


def check(rows, weights, parts):
    emulate_cuda()
    hidden = weights[0].weight.shape[1]
    x, shared = normal(rows, hidden), normal(rows, parts, hidden, scale=0.2) if parts else None
    positions = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    positions[2::5] = -1
    got, want = (total(module.moe_nvfp4(x, *weights, shared, positions)) for module in (kernels, nvfp4))
    assert ((got - want).norm(dim=1) <= torch.finfo(DTYPE).eps * want.norm(dim=1)).all()


def test_codes_mean_what_modelopt_says_and_survive_packing():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]]).byte()
    values = nvfp4.dequantize(codes, torch.tensor([[3.0]]).to(FP8), torch.tensor(2.0))
    assert values.tolist() == [[0, 3, 6, 9, 12, 18, 24, 36, 0, -3, -6, -9, -12, -18, -24, -36]]
    torch.manual_seed(0)
    codes, scales = torch.randint(256, (32, 96)).byte(), torch.randint(127, (32, 12)).byte().view(FP8)
    weight = nvfp4.Packed(*(x[None] for x in nvfp4.pack(codes, scales)), torch.tensor([[2.0]]))
    assert torch.equal(weight.dense(0), nvfp4.dequantize(codes, scales, torch.tensor(2.0)))


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "experts", "top_k", "parts", "gated"),
    [
        (2, 512, 64, 5, 2, 3, False),
        (12, 192, 192, 3, 2, 0, False),
        (60, 128, 64, 2, 2, 1, True),
        pytest.param(1, 64, 640, 2, 1, 1, False, marks=pytest.mark.long),
    ],
)
def test_moe(rows, hidden, width, experts, top_k, parts, gated):
    check(rows, layer(hidden, width, experts, top_k, gated), parts)


def test_routed_rows_are_run_from_their_fp8_codes_alone():
    emulate_cuda()
    router, *weights = layer(128, 64, 2, 1, gated=True)
    x, shared = activation(normal(2, 128), fp8=True), normal(2, 1, 128, scale=0.2)
    positions = torch.tensor([-1, 3], dtype=torch.int32, device=DEVICE)
    rounded = (x.codes.float() * x.scales.T).to(DTYPE)
    want = total(nvfp4.moe_nvfp4(rounded, router, *weights, shared, positions))
    routing = select_experts(rounded, router, 1, positions)
    for module in (kernels, nvfp4):
        got = total(module.run_experts_nvfp4(x._replace(values=x.values * torch.nan), routing, *weights, shared))
        assert ((got - want).norm(dim=1) <= torch.finfo(DTYPE).eps * want.norm(dim=1)).all()


@pytest.mark.gpu
def test_moe_at_the_shapes_of_a_pruned_glm_at_tp4():
    weights = layer(6144, 512, 168, 8)
    for rows in (4, 16, 256, 512, 3000):
        check(rows, weights, 1)
