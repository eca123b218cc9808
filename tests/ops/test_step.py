import pytest
import torch

from braid.ops import step
from braid.ops.kernels import step as kernels
from braid.ops.tensors import activation
from tests.ops.harness import DEVICE, ints, normal


@pytest.mark.parametrize(("shard", "shards"), [(0, 1), (1, 2), (2, 4)])
def test_locate(shard, shards):
    torch.manual_seed(0)
    table = torch.randperm(4 * 16384, device=DEVICE).int().view(4, -1)
    paging = step.Paging(table, 8e6 ** -(torch.arange(0, 48, 2, device=DEVICE) / 48), shard, shards, 1.2)
    positions, slots = ints([0, 1, 2, 62, 63, -1, 5, 6, 7, 999_998, 999_999, 1_000_000]), ints([2, 1, 0, 3])
    got, want = (ops.locate(positions, 1, slots, paging) for ops in (kernels, step))
    assert want.positions.tolist() == [1, 2, 3, 63, 64, -1, -1, -1, -1, 999_999, 1_000_000, 1_000_001]
    for position, visible in zip(want.positions.tolist(), want.visible.tolist(), strict=True):
        assert visible == len(range(shard, position + 1, shards))
    for name in ("positions", "visible", "write_at"):
        assert torch.equal(getattr(got, name), getattr(want, name)), name
    assert (got.rotation - want.rotation).abs().max() < 1e-5


@pytest.mark.parametrize("group", [1, 4, 8])
def test_a_decode_step_reads_what_the_last_one_saved(group):
    torch.manual_seed(0)
    slots = ints([*range(11, 0, -1), 0])
    positions, *tokens = torch.randint(1000, (group + 1, 12), dtype=torch.int32, device=DEVICE)
    for ops in (kernels, step):
        state = torch.zeros(12, 9, dtype=torch.int32, device=DEVICE)
        ops.save_rows(state, slots, positions, tokens)
        ids, at = (x.view(12, group) for x in ops.prepare_decode(slots, state[:, : group + 1]))
        assert torch.equal(ids[:-1], torch.stack(tokens, 1)[:-1]) and not ids[-1].any()
        assert at.tolist() == [[*range(p + 1, p + 1 + group)] for p in positions[:-1].tolist()] + [[-1] * group]


@pytest.mark.parametrize("ops", [kernels, step])
def test_drafts_are_accepted_up_to_the_first_that_differs(ops):
    ids = ints([[9, 1, 2, 3]] * 5)
    sampled = ints([[1, 2, 3, 4], [1, 7, 3, 4], [7, 2, 3, 4], [1, 2, 7, 4], [1, 2, 3, 4]])
    counts, rows = ops.accept(ids, sampled, ints([1, 2, 3, 4, 0]))
    assert counts.tolist() == [4, 2, 1, 3, 0] and rows[:4].tolist() == [3, 5, 8, 14]


def test_take_rows():
    tensors, rows = [ints(range(9)), normal(9, 2500), ints([range(n, n + 16) for n in range(9)])], ints([8, 0, 3])
    assert all(map(torch.equal, kernels.take_rows(rows, tensors), step.take_rows(rows, tensors)))


@pytest.mark.parametrize(("width", "fp8"), [(96, False), (256, True), (2304, True)])
def test_join_rows(width, fp8):
    whole = normal(19, width)
    first, second = (activation(part.contiguous(), fp8) for part in whole.split([16, 3]))
    for ops in (kernels, step):
        for got, want in zip(ops.join_rows(first, second), activation(whole, fp8), strict=True):
            assert got is want is None or torch.equal(got.float(), want.float())
