import pytest
import torch

from braid.ops import streams
from braid.ops.kernels import streams as kernels
from braid.ops.tensors import Norm
from tests.ops.emulator import emulate_cuda
from tests.ops.harness import DTYPE, error, normal

EPS = torch.finfo(DTYPE).eps


@pytest.mark.parametrize(
    ("rows", "count", "hidden", "fp8"),
    [
        (17, 4, 96, False),
        (3, 2, 1152, True),
        (2, 4, 4352, True),
        (11, 4, 1024, True),
        (3, 4, 4096, False),
        (195, 4, 1024, True),
        *(pytest.param(rows, 4, 4096, True, marks=pytest.mark.gpu) for rows in (4, 64, 192, 256, 500, 600, 2000)),
    ],
)
def test_a_sublayer_reads_the_streams_and_updates_them(rows, count, hidden, fp8):
    emulate_cuda()
    torch.manual_seed(0)
    outputs = count * (2 + count)
    projection = normal(outputs, count * hidden, scale=(count * hidden) ** -0.5 / 2)
    base, scale = normal(outputs, dtype=torch.float32), normal(3, dtype=torch.float32)
    weights = streams.MixWeights(projection, base, scale, eps=1e-6, iterations=20)
    x = normal(rows, count, hidden, scale=3)
    norm = Norm(1 + normal(hidden, scale=0.2), 1e-5)

    got, got_mix = kernels.read_streams(x, weights, norm, fp8)
    want, mix = streams.read_streams(x, weights, norm, fp8)
    assert error(got.values, want.values) < EPS
    assert not fp8 or error(got.scales, want.scales) < EPS
    assert not fp8 or error(got.codes.float(), want.codes.float()) < 0.01
    assert error(got_mix.post, mix.post) < 1e-5 and error(got_mix.carry, mix.carry) < 1e-5
    assert (mix.carry.sum(1) - 1).abs().max() < 1e-4

    update = normal(rows, 3, hidden)
    assert error(kernels.update_streams(x, update, mix), streams.update_streams(x, update, mix)) < EPS
