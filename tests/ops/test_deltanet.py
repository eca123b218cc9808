import pytest
import torch

from braid.config import MAX_DRAFTS
from braid.ops import deltanet
from braid.ops.kernels import deltanet as kernels
from braid.ops.tensors import Norm
from tests.ops.emulator import emulate_cuda
from tests.ops.harness import DEVICE, DTYPE, ROLLBACKS, error, normal, scattered_batch

EPS = torch.finfo(DTYPE).eps


def check(history, key_heads, heads, dim, fp8, spread=1.0):
    """The states start as rubbish, which position 0 must ignore. With a low `spread` all keys are nearly the same."""
    emulate_cuda()
    torch.manual_seed(0)
    channels, rate = (2 * key_heads + heads) * dim, -torch.logspace(-3, 1, heads, device=DEVICE)
    norm = Norm(1 + normal(dim, scale=0.2), 1e-6)
    weights = deltanet.DeltaWeights(normal(4, channels, scale=0.5), rate, normal(heads, dtype=torch.float32), norm)
    states = [deltanet.Recurrent.allocate((5,), key_heads, heads, dim, weights.taps) for _ in range(2)]
    for x in (x for state in states for x in state):
        x.fill_(torch.nan if x.is_floating_point() else 7)
    common = normal(channels + heads * dim, scale=0.5)
    for group, spans in history:
        batch, _ = scattered_batch(spans, group, 2)
        qkvz, ab = normal(len(batch.positions), 2, len(common)), normal(len(batch.positions), 3, 2 * heads)
        ab = ab.float() if fp8 else ab
        qkvz[..., : 2 * key_heads * dim] *= spread
        pairs = zip((kernels, deltanet), states, strict=True)
        got, want = (module.delta_net(qkvz + common, ab, weights, state, batch, fp8) for module, state in pairs)
        assert error(got.values, want.values) < 2 * EPS and not got.values[batch.positions < 0].any()
        assert not fp8 or error(got.scales, want.scales) < 2 * EPS
        for name, ours, theirs in zip(deltanet.Recurrent._fields, *states, strict=True):
            assert error(ours.nan_to_num(0), theirs.nan_to_num(0)) < 2 * EPS, name


def test_chunks_and_rejected_rows():
    check(ROLLBACKS, 1, 2, 16, fp8=False)


def test_decode_keeps_rows_pending_until_there_is_no_room():
    """Slot 1 keeps every draft, and fills its rows exactly. Slot 3 keeps some, and overflows in another pass."""
    check([(4, [(4 * n, 4), (0, 0), (5 * n // 2, 3 + n % 2)]) for n in range(8)], 2, 4, 128, fp8=False)


def test_wide_heads_in_fp8():
    check([(16, [(0, 18)]), (3, [(18, 3)]), (3, [(19, 3)])], 1, 2, 128, fp8=True)


@pytest.mark.gpu
def test_at_real_shapes():
    check(ROLLBACKS, 16, 32, 128, fp8=True)
    check([(16, [(0, 3), (0, 9)]), *((1, [(3 + n, 1), (9 + n, 1)]) for n in range(40))], 4, 8, 128, fp8=False)
    check([(16, [(0, 2000), (0, 700)]), (4, [(2000, 4), (700, 4)])], 2, 8, 128, fp8=False, spread=0.3)


@pytest.mark.gpu
def test_every_number_of_drafts():
    check([(n, [(n * (n - 1) // 2, n), (n - 1, n)]) for n in range(1, MAX_DRAFTS + 2)], 4, 12, 128, fp8=True)
