import pytest
import torch

from braid.ops import kda
from braid.ops.deltanet import Recurrent
from braid.ops.kernels import kda as kernels
from braid.ops.tensors import Norm
from tests.ops.harness import DEVICE, DTYPE, ROLLBACKS, error, normal, scattered_batch

EPS = torch.finfo(DTYPE).eps


def layer(heads, dim):
    torch.manual_seed(0)
    return kda.KDAWeights(
        taps=normal(4, 3 * heads * dim, scale=0.5),
        rate=torch.linspace(0.5, 2, heads, device=DEVICE),
        shift=torch.linspace(-9, 9, dim, device=DEVICE).repeat(heads),  # From channels that never forget, to the bound.
        lower_bound=float(kda.LOWEST_DECAY),
        norm=Norm(1 + normal(dim, scale=0.2), 1e-6),
    )


def check(history, heads, dim, spread=1.0):
    """The states start as rubbish, which position 0 must ignore. With a low `spread` all keys are nearly the same."""
    weights, width = layer(heads, dim), heads * dim
    states = [Recurrent.allocate((5,), heads, heads, dim, weights.taps, channel_decays=True) for _ in range(2)]
    for tensor in (tensor for state in states for tensor in state):
        tensor.fill_(torch.nan if tensor.is_floating_point() else 7)
    common = normal(3 * width, scale=0.5)
    for group, spans in history:
        batch, _ = scattered_batch(spans, group, 2)
        rows = len(batch.positions)
        qkv = normal(rows, 2, 3 * width)
        qkv[..., : 2 * width] *= spread
        inputs = qkv + common, normal(rows, 1, width), normal(rows, 3, heads, dtype=torch.float32)
        got = kernels.kimi_delta(*inputs, weights, states[0], batch)
        want = kda.kimi_delta(*inputs, weights, states[1], batch)
        assert error(got, want) < 2 * EPS and not got[batch.positions < 0].any()
        for name, ours, theirs in zip(Recurrent._fields, *states, strict=True):
            assert error(ours.nan_to_num(0), theirs.nan_to_num(0)) < 2 * EPS, name


def test_chunks_and_rejected_rows():
    check(ROLLBACKS, heads=1, dim=16)


def test_several_wide_heads():
    check([(16, [(0, 18)]), (2, [(17, 2)])], heads=2, dim=64)


def test_a_position_far_from_the_state_stays_in_bounds():
    weights = layer(heads=1, dim=16)
    state = Recurrent.allocate((2,), 1, 1, 16, weights.taps, channel_decays=True)
    batch, _ = scattered_batch([(1_000_000, 1)], 1, 2)
    out = kernels.kimi_delta(normal(1, 1, 48), normal(1, 1, 16), normal(1, 1, 1), weights, state, batch)
    assert out.isfinite().all() and state.matrix.count_nonzero() == 0


@pytest.mark.gpu
def test_at_real_shapes():
    check(ROLLBACKS, heads=16, dim=128)
    check([(16, [(0, 1000), (0, 300)]), (4, [(1000, 4), (300, 4)])], heads=4, dim=128, spread=0.3)
