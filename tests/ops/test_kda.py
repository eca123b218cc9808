import pytest
import torch

from braid.config import MAX_DRAFTS
from braid.ops import kda
from braid.ops.deltanet import Recurrent
from braid.ops.gpu import H200, Gpu
from braid.ops.kernels import kda as kernels
from braid.ops.kernels.launch import running_on
from braid.ops.tensors import Norm
from tests.ops.emulator import emulate_cuda
from tests.ops.harness import DEVICE, DTYPE, ROLLBACKS, error, normal, scattered_batch

EPS = torch.finfo(DTYPE).eps


def layer(heads, dim):
    torch.manual_seed(0)
    return kda.KDAWeights(
        taps=normal(4, 3 * heads * dim, scale=0.5),
        up=normal(2 * heads * dim, dim, scale=(3 * dim) ** -0.5),
        rate=torch.linspace(0.5, 2, heads, device=DEVICE),
        shift=torch.linspace(-9, 9, dim, device=DEVICE).repeat(heads),  # From channels that never forget, to the bound.
        lower_bound=float(kda.LOWEST_DECAY),
        norm=Norm(1 + normal(dim, scale=0.2), 1e-6),
    )


def check(history, heads, dim, spread=1.0, fp8=False, gpu=H200, shift=0):
    """The states start as rubbish, which position 0 must ignore. With a low `spread` all keys are nearly the same."""
    emulate_cuda()
    weights, width = layer(heads, dim), heads * dim
    weights.shift.add_(shift)
    slots = 1 + max(len(spans) for _, spans in history)
    states = [Recurrent.allocate((slots,), heads, heads, dim, weights.taps, channel_decays=True) for _ in range(2)]
    for tensor in (tensor for state in states for tensor in state):
        tensor.fill_(torch.nan if tensor.is_floating_point() else 7)
    common = normal(3 * width, scale=0.5)
    for group, spans in history:
        batch, _ = scattered_batch(spans, group, 2)
        rows = len(batch.positions)
        qkv = normal(rows, 2, 3 * width)
        qkv[..., : 2 * width] *= spread
        inputs = qkv + common, normal(rows, 3, 2 * dim + 16, dtype=torch.float32 if fp8 else DTYPE)
        with running_on(gpu):
            got = kernels.kimi_delta(*inputs, weights, states[0], batch, fp8)
        want = kda.kimi_delta(*inputs, weights, states[1], batch, fp8)
        assert error(got.values, want.values) < 2 * EPS and not got.values[batch.positions < 0].any()
        assert not fp8 or error(got.scales, want.scales) < 2 * EPS
        for name, ours, theirs in zip(Recurrent._fields, *states, strict=True):
            assert error(ours.nan_to_num(0), theirs.nan_to_num(0)) < 2 * EPS, name


def test_chunks_and_rejected_rows():
    check(ROLLBACKS, heads=1, dim=16)


def test_several_wide_heads():
    check([(16, [(0, 18)]), (2, [(17, 2)])], heads=3, dim=64)


def test_decode_keeps_rows_pending_until_there_is_no_room():
    """Slot 1 keeps every draft, and fills its rows exactly. Slot 3 keeps some, and overflows in another pass."""
    check([(4, [(4 * n, 4), (0, 0), (5 * n // 2, 3 + n % 2)]) for n in range(8)], heads=2, dim=128)


@pytest.mark.parametrize("group", [1, 4, 5])
def test_requests_that_share_a_block_of_decode(group, monkeypatch):
    """Blocks take three requests, and the last has fewer. They differ in pending rows, and one is padding."""
    monkeypatch.setattr(kernels, "SMS", 1)
    lengths = 16, 3, 0, 0, 16 - group
    prompts = [(0, length) for length in lengths]
    passes = [[(at + n, 0 if i == 2 else max(1, group - i)) for i, at in enumerate(lengths)] for n in range(2)]
    check([(16, prompts), *((group, spans) for spans in passes)], heads=1, dim=128, fp8=True)


def test_prefill_and_decode_take_over_from_each_other():
    history = [(16, [(0, 18), (0, 0), (0, 3)]), (7, [(18, 7), (0, 0), (3, 6)]), (16, [(22, 17), (0, 0), (9, 1)])]
    check([*history, (1, [(39, 1), (0, 1), (10, 1)])], heads=1, dim=128, fp8=True)


@pytest.mark.parametrize("dim", [16, 128])
def test_every_decay_at_its_bound_through_a_whole_group(dim):
    """Decode fills all the pending rows, and a prefill follows them. Then a new sequence takes the slot."""
    history = [(16, [(0, 32)]), (8, [(32, 8)]), (8, [(40, 8)]), (16, [(48, 16)]), (2, [(0, 2)]), (1, [(1, 1)])]
    check(history, heads=1, dim=dim, shift=100)


def test_a_long_chunk_and_requests_that_share_blocks():
    """The first has more groups than the recurrence has stages, and the third starts 17 groups after it."""
    check([(16, [(0, 200), (0, 64), (0, 20)])], heads=2, dim=128, spread=0.3)


@pytest.mark.parametrize("dim", [16, 128])
def test_a_position_far_from_the_state_stays_in_bounds(dim):
    emulate_cuda()
    weights = layer(heads=1, dim=dim)
    state = Recurrent.allocate((2,), 1, 1, dim, weights.taps, channel_decays=True)
    batch, _ = scattered_batch([(1_000_000, 1)], 1, 2)
    out = kernels.kimi_delta(normal(1, 1, 3 * dim), normal(1, 1, 2 * dim + 16), weights, state, batch, False)
    assert out.values.isfinite().all() and state.matrix.count_nonzero() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_at_real_shapes(portable):
    gpu = Gpu.of(DEVICE, portable)
    check(ROLLBACKS, heads=16, dim=128, fp8=True, gpu=gpu)
    history = [(16, [(0, 1080), (0, 300)]), (4, [(1080, 4), (300, 4)])]
    check(history, heads=4, dim=128, spread=0.3, gpu=gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [31, 62])
def test_many_requests_at_real_shapes(requests):
    check([(4, [(n * (1 + i % 4), 4) for i in range(requests)]) for n in range(6)], heads=16, dim=128)


@pytest.mark.gpu
def test_every_number_of_drafts():
    check([(n, [(n * (n - 1) // 2, n), (n - 1, n)]) for n in range(1, MAX_DRAFTS + 2)], heads=4, dim=128)
