"""The noise, and the front's capacity. tests/workers/test_sampler.py runs the ops together."""

import math

import pytest
import torch
import triton
import triton.language as tl

from braid.ops import sampling
from braid.ops.kernels import candidates
from tests.ops.harness import DEVICE, ints

WORD = 2**64


def splitmix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def exact_gumbel(seed, position, token):
    stream = splitmix((splitmix(seed % WORD) + (position + 1) * 0x9E3779B97F4A7C15) % WORD)
    return -math.log(-math.log1p(-(splitmix((stream + token * 0x9E3779B97F4A7C15) % WORD) % 2**63) / 2**63))


@triton.jit
def kernel_gumbel(seed, position, ids, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, candidates.gumbel(tl.load(seed), tl.load(position), tl.load(ids + at)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_noise_is_precise_far_into_its_tail():
    seed, position = torch.tensor([-123456789012345], device=DEVICE), ints([77])
    noise = sampling.gumbel(seed, position, torch.arange(2**22, device=DEVICE))[0]
    ids = torch.cat([noise.topk(512).indices, (noise > -1).nonzero()[:512, 0]]).int()
    want = torch.tensor([exact_gumbel(int(seed), 77, token) for token in ids.tolist()], device=DEVICE)
    kernel_gumbel[(1,)](seed, position, ids, got := torch.empty_like(want), 1024)
    assert want.max() > 14
    assert (noise[ids] - want).abs().max() < 4e-6
    assert (got - want).abs().max() < 4e-6


def test_noise_is_independent_across_neighbouring_keys():
    keys = torch.cartesian_prod(torch.arange(-2, 2), torch.arange(4))
    noise = sampling.gumbel(*keys.T, torch.arange(100_001))
    correlations = torch.cat([noise[:, 1:], noise[:, :-1]]).corrcoef() - torch.eye(32)
    assert correlations.abs().max() < 4.5 / math.sqrt(100_000)
    for level in (-2, 0, 2, 6, 10):
        expected = noise.numel() * -math.expm1(-math.exp(-level))
        assert abs((noise > level).sum() - expected) < 4 * math.sqrt(expected)


@pytest.mark.parametrize("ops", [sampling, candidates], ids=["torch", "triton"])
def test_a_front_too_long_to_hold_still_ends_at_the_peak(ops):
    front, settings = sampling.FRONT, ints([[0] * sampling.SETTINGS])
    settings[0, sampling.FILTERED] = 1
    values = torch.arange(2 * front, dtype=torch.int32, device=DEVICE).view(1, 2, front)
    splits, out = torch.cat([-values, *[values] * 5], 2), ints([[0] * sampling.FIELDS * front])
    rounds, state = sampling.SampleRounds(None, None, ints([0]), None), sampling.SamplerState(settings, *[None] * 5)
    ops.merge_candidates(splits, rounds, state, out)
    assert out.view(-1, front)[sampling.ID].tolist() == [*range(front - 1), 2 * front - 1]
