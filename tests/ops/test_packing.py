import pytest
import torch

from braid.ops import packing
from braid.ops.kernels import packing as kernels
from tests.ops.harness import DEVICE


@pytest.mark.parametrize("ops", [kernels, packing])
@pytest.mark.parametrize("shares", [1, 3])
def test_rows_are_packed_share_by_share_and_return_to_other_rows(ops, shares):
    torch.manual_seed(0)
    tensors = [torch.randint(-(2**31), 2**31, (5, n), dtype=torch.int32, device=DEVICE) for n in (64, 1, 9001, 2049, 3)]
    before, width = torch.cat(tensors, 1), -(-11118 // shares)
    packed = before.new_zeros(2 * shares, 2, width)[1::2]
    for share in range(shares):
        own = packing.packing(tensors, width, only=share)
        ops.move_rows(own, torch.tensor([4, 1], device=DEVICE), packed[share : share + 1], unpack=False)
    assert torch.equal(packed.transpose(0, 1).flatten(1)[:, :11118], before[[4, 1]])
    ops.move_rows(packing.packing(tensors, width), torch.tensor([0, 3], device=DEVICE), packed, unpack=True)
    assert torch.equal(torch.cat(tensors, 1), before[[4, 1, 2, 1, 4]])
