import math
from unittest import mock

import pytest
import torch
from torch.nn.functional import silu

from braid.config import ConfigError
from braid.ops.dense import linear
from braid.ops.kernels import experts_stream, experts_wide
from braid.ops.kernels import moe as kernels
from braid.ops.kernels.dense import add_norm
from braid.ops.kernels.launch import on_hopper
from braid.ops.moe import Experts, ExpertShard, Router, moe, route, run_experts, select_experts
from braid.ops.tensors import Norm, activation, total
from tests.ops.harness import DEVICE, DTYPE, check_overlapped, error, normal
from tests.ops.weights import by_channel, inputs, weight

EPS = torch.finfo(DTYPE).eps


def layer(hidden, width, routed, shared, top_k, fp8, skew=0.01):
    torch.manual_seed(0)
    bias = normal(routed, dtype=torch.float32, scale=skew)
    count = routed + shared
    experts = Experts(weight(count, 2 * width, hidden, fp8=fp8), weight(count, hidden, width, fp8=fp8))
    return Router(weight(routed, hidden, fp8=False).values, bias, top_k, 2.5), experts


def close(got, want, bound):
    return bool(((got - want).norm(dim=-1) <= bound * want.norm(dim=-1)).all())


def check_chained(run, x, layers):
    """Experts and norms in turn give the same bits when their kernels overlap."""
    norm = Norm(normal(x.values.shape[1]), 1e-5)

    def chain(first, pause):
        for _ in range(layers):
            terms = run(first)
            pause()
            first, _ = add_norm(terms, x.values, norm, fp8=True)
            pause()
        return first.values

    check_overlapped(chain, x)


def check(rows, router, experts):
    """Each GEMM is held to rounding error on its own input, row by row.

    Only a bound on the whole output can span both: one last bit in the intermediate can change a block's FP8
    scale, and with it many codes.
    """
    fp8, count = experts.down.quantized, len(experts.down.values)
    x = inputs(rows, router.weight.shape[1], fp8)
    positions = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    positions[2::5] = -1
    with mock.patch.object(kernels, "down", wraps=kernels.down) as down:
        got = kernels.moe(x, router, experts, positions)
    assert not got[2::5].any()
    assert error(total(got), total(moe(x, router, experts, positions))) < (0.008 if fp8 else EPS)

    ids, shares = route(x.values, router)
    shared = torch.arange(len(router.weight), count, device=DEVICE).expand(rows, -1)
    ids, shares = torch.cat([ids, shared], 1), torch.cat([shares, torch.ones_like(shared)], 1)
    inner, outputs = down.call_args.args[0].unflatten(0, ids.shape), got.unflatten(1, (ids.shape[1], -1)).float().sum(2)
    for expert in ids.unique().tolist():
        row, slot = ((ids == expert) & (positions >= 0)[:, None]).nonzero().T
        first, second = (w.select(expert) for w in (experts.gate_up, experts.down))
        gate, up = total(linear(x, first))[row].chunk(2, -1)
        if experts.limit is not None:
            gate, up = gate.clamp(max=experts.limit), up.clamp(-experts.limit, experts.limit)
        assert close(inner[row, slot], silu(gate) * up, EPS)
        want = total(linear(activation(inner[row, slot], fp8), second)) * shares[row, slot, None]
        assert close(outputs[row, slot], want, EPS)
    return x, positions, got


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "routed", "shared", "top_k", "fp8"),
    [
        (1, 128, 64, 12, 1, 3, False),
        (9, 136, 24, 12, 0, 3, False),
        (2, 128, 320, 3, 2, 1, False),
        (2, 128, 16, 168, 1, 8, False),
        (4, 256, 256, 5, 1, 2, True),
        (1, 128, 640, 2, 1, 1, True),
        (26, 128, 128, 8, 1, 1, True),
        (12, 128, 512, 2, 1, 1, True),
        (84, 256, 256, 2, 1, 1, True),
    ],
)
def test_moe(monkeypatch, rows, hidden, width, routed, shared, top_k, fp8):
    monkeypatch.setattr(experts_wide, "MIN_LOAD", math.inf)
    check(rows, *layer(hidden, width, routed, shared, top_k, fp8))


@pytest.mark.parametrize("fp8", [False, True])
def test_routing_in_shares_and_then_running_the_experts_is_the_moe(fp8):
    router, experts = layer(128, 128, 5, 1, 2, fp8)
    x = inputs(4, 128, fp8)
    positions = torch.tensor([0, 1, -1, 7], dtype=torch.int32, device=DEVICE)
    want = total(moe(x, router, experts, positions))
    routing = select_experts(x.values, router, 1, positions)
    shares = [kernels.select_experts(x.values[at], router, 1, positions[at]) for at in (slice(0, 1), slice(1, 4))]
    assert torch.equal(torch.cat([share.ids for share in shares]), routing.ids)
    assert error(torch.cat([share.weights for share in shares]), routing.weights) < 1e-4
    if fp8:
        x = x._replace(values=x.values.new_full((1, 1), torch.nan).expand(4, 128))
    for run in (run_experts, kernels.run_experts):
        got = run(x, routing, experts)
        assert got.dtype == DTYPE and got.is_contiguous()
        assert error(total(got), want) < (0.008 if fp8 else EPS) and not got[2].any()


def shard_of(experts, routed, rank, size):
    """One rank's experts under expert parallelism, at their full width."""
    held = routed // size
    own = [*range(rank * held, (rank + 1) * held), *range(routed, len(experts.down.values))]
    weights = (w.select(own) for w in (experts.gate_up, experts.down))
    return Experts(*weights), ExpertShard(rank, size, held)


def test_the_shards_of_the_experts_add_up_to_the_whole():
    router, experts = layer(64, 16, 6, 2, 2, False)
    x = inputs(4, 64, False)
    routing = select_experts(x.values, router, 2, torch.tensor([0, 1, -1, 7], device=DEVICE))
    shards = [shard_of(experts, 6, rank, 3) for rank in range(3)]
    wanted = [run_experts(x, routing, *shard).float() for shard in shards]
    assert error(sum(wanted), run_experts(x, routing, experts)) < EPS
    for shard, want in zip(shards, wanted, strict=True):
        assert close(kernels.run_experts(x, routing, *shard), want, 2 * EPS)


@pytest.mark.parametrize("rows", [2, 44])
def test_experts_with_a_scale_for_each_channel(rows):
    router, experts = layer(128, 128, 2, 0, 1, True)
    check(rows, router, Experts(by_channel(experts.gate_up), by_channel(experts.down)))


def test_every_row_on_the_same_experts_with_negative_scores():
    router, experts = layer(128, 32, 20, 1, 2, False)
    check(24, router._replace(bias=-5.0 - 2 * torch.arange(20.0, device=DEVICE)), experts)


def test_a_tie_goes_to_the_lower_expert():
    router, experts = layer(128, 32, 12, 1, 3, False, skew=0)
    check(2, router._replace(weight=torch.zeros_like(router.weight)), experts)


def test_an_expert_width_that_splits_an_fp8_block_is_refused_by_name():
    with pytest.raises(ConfigError, match="multiple of 128, not 192"):
        check(1, *layer(128, 192, 2, 0, 1, True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "width", "routed", "top_k", "fp8", "skew"),
    [
        (6144, 256, 256, 8, True, 0.01),
        (6144, 512, 168, 8, True, 0.2),
        (6144, 512, 168, 8, False, 0.01),
        (4096, 512, 288, 8, True, 0.01),
        (4096, 128, 512, 10, False, 0.01),
    ],
)
def test_moe_at_real_shapes(monkeypatch, hidden, width, routed, top_k, fp8, skew):
    monkeypatch.setattr(experts_wide, "MIN_LOAD", math.inf)
    monkeypatch.setattr(experts_stream, "MAX_ROWS", 0)
    router, experts = layer(hidden, width, routed, 1, top_k, fp8, skew)
    for rows in (1, 4, 16, 256, 1500):
        x, positions, got = check(rows, router, experts)
        assert all(torch.equal(got, kernels.moe(x, router, experts, positions)) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "hidden", "width", "routed", "top_k", "groups", "limit"),
    [
        (129, 256, 128, 4, 2, 1, None),
        (700, 768, 640, 10, 3, 2, None),
        (700, 512, 256, 7, 2, 1, 0.3),
        (3000, 1024, 512, 40, 4, 4, None),
        (512, 6144, 256, 256, 8, 1, None),
        (4100, 6144, 256, 256, 8, 1, None),
    ],
)
def test_the_kernel_for_many_rows(rows, hidden, width, routed, top_k, groups, limit):
    """Skewed routing gives experts with no tile, with short ones, and with odd and even numbers of them."""
    router, whole = layer(hidden, width, routed, 1, top_k, True, skew=0.1)
    experts, shard = shard_of(whole, routed, groups - 1, groups)
    experts = experts._replace(limit=limit)
    x, positions = inputs(rows, hidden, True), torch.arange(rows, dtype=torch.int32, device=DEVICE)
    positions[2::5] = -1
    routing = select_experts(x.values, router, 1, positions)
    with mock.patch.object(experts_wide, "run", wraps=experts_wide.run) as run:
        got = kernels.run_experts(x, routing, experts, shard)
    want = run_experts(x, routing, experts, shard)
    assert run.called == on_hopper()
    assert error(total(got), total(want)) < 0.008
    assert close(total(got), total(want), 2**-4)  # Half a step of FP8, in which the inner values are held.
    assert not kernels.run_experts(x, routing._replace(ids=torch.full_like(routing.ids, -1)), experts, shard).any()
    check_chained(lambda first: kernels.run_experts(first, routing, experts, shard), x, layers=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "width", "routed", "shared", "top_k", "limit"),
    [
        (6144, 256, 256, 1, 8, None),
        (4096, 512, 288, 1, 8, 0.3),
        (1024, 128, 3, 0, 1, None),
        (7168, 384, 40, 2, 9, None),
    ],
)
def test_the_kernel_for_few_rows(hidden, width, routed, shared, top_k, limit):
    router, experts = layer(hidden, width, routed, shared, top_k, True)
    experts = experts._replace(limit=limit)
    if not experts_stream.suits(8, top_k + shared, experts):
        pytest.skip("it runs on a Hopper with enough multiprocessors")
    for rows in range(1, 9):
        x, positions = inputs(rows, hidden, True), torch.arange(rows, dtype=torch.int32, device=DEVICE)
        positions[2::3] = -1
        got, want = total(kernels.moe(x, router, experts, positions)), total(moe(x, router, experts, positions))
        assert error(got, want) < 0.008 and close(got, want, 2**-4)
        assert not kernels.moe(x, router, experts, torch.full_like(positions, -1)).any()
    check_chained(lambda first: kernels.moe(first, router, experts, positions), x, layers=3)


@pytest.mark.parametrize(
    ("rows", "hidden", "width"), [(2, 128, 128), pytest.param(4096, 4096, 512, marks=pytest.mark.gpu)]
)
def test_experts_with_a_limit(monkeypatch, rows, hidden, width):
    monkeypatch.setattr(experts_wide, "MIN_LOAD", math.inf)
    router, experts = layer(hidden, width, 4, 1, 2, True)
    check(rows, router, experts._replace(limit=0.3))
