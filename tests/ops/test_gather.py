"""The kernels on either side of a prefill's large exchanges."""

import pytest
import torch

from braid.ops import gather
from braid.ops.kernels import gather as kernels
from braid.ops.tensors import FP8, Selection
from tests.ops.harness import DEVICE, DTYPE

LAYOUTS = {  # Each takes a flat tensor to [3, 5, 4, width].
    "contiguous": lambda x, width: x[: 60 * width].view(3, 5, 4, width),
    "by owner": lambda x, width: x[: 60 * width].view(5, 3, 4, width).transpose(0, 1),
    "by heads": lambda x, width: x[: 60 * width].view(5, 4, 3, width).permute(2, 0, 1, 3),
    "ragged": lambda x, width: x[: 60 * (width + 3)].view(3, 5, 4, -1)[..., :width],
    "unaligned": lambda x, width: x[1 : 1 + 60 * width].view(3, 5, 4, width),
    "broadcast": lambda x, width: x[: 20 * width].view(5, 4, width).expand(3, -1, -1, -1),
}


@pytest.mark.parametrize("copy", [gather.copy_strided, kernels.copy_strided], ids=["torch", "triton"])
@pytest.mark.parametrize(
    ("source", "target", "dtype", "width"),
    [
        ("by owner", "contiguous", torch.bfloat16, 520),
        ("contiguous", "by heads", FP8, 256),
        ("by heads", "by owner", torch.int32, 9),
        ("contiguous", "ragged", torch.float32, 16),
        ("broadcast", "unaligned", FP8, 256),
        ("ragged", "by owner", torch.float32, 1),
        ("contiguous", "ragged", torch.float32, 0),
    ],
)
def test_copy_strided_moves_any_bits_and_writes_nothing_else(copy, source, target, dtype, width):
    torch.manual_seed(0)
    bits, got = torch.randint(256, (2, 64 * (width + 3) * dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    want = got.clone()
    copy(LAYOUTS[source](bits.view(dtype), width), LAYOUTS[target](got.view(dtype), width))
    places = torch.arange(64 * (width + 3), device=DEVICE)
    elements = bits.view(-1, dtype.itemsize)[LAYOUTS[source](places, width)]
    want.view(-1, dtype.itemsize)[LAYOUTS[target](places, width)] = elements
    assert torch.equal(got, want)


@pytest.mark.parametrize("copy", [gather.copy_strided, kernels.copy_strided], ids=["torch", "triton"])
@pytest.mark.parametrize("parts", [1, 9])
def test_copy_strided_sums_parts_in_float32(copy, parts):
    torch.manual_seed(0)
    terms = torch.randint(-2000, 2000, (5, 3, 4, parts, 8 + 136), device=DEVICE).to(DTYPE)[..., 8:].transpose(0, 1)
    got = terms.new_zeros(3, 5, 4, 136)
    copy(terms, got)
    assert torch.equal(got, terms.double().sum(3).to(DTYPE))


@pytest.mark.gpu
def test_copy_strided_reaches_past_32_bits_of_offset():
    memory = torch.zeros(2**31 + 2**20, dtype=torch.uint8, device=DEVICE)
    far = memory.as_strided((3, 1, 2, 48), (2**30, 0, 64, 1))
    sent = torch.randint(1, 256, far.shape, dtype=torch.uint8, device=DEVICE)
    returned = torch.zeros_like(sent)
    kernels.copy_strided(sent, far)
    kernels.copy_strided(far, returned)
    assert torch.equal(far, sent) and torch.equal(returned, sent)


def test_scatter_rows_writes_the_named_rows_and_no_others():
    torch.manual_seed(0)
    rows = torch.randperm(40)[:19].int().to(DEVICE)
    rows[::3] = -1

    def tensors(count):
        return [
            x.to(DEVICE) for x in (torch.randn(count, 48).to(FP8), torch.randn(count), torch.randn(count, 6).half())
        ]

    sources, got = tensors(19), tensors(40)
    want = [x.clone() for x in got]
    kernels.scatter_rows(sources, got, rows)
    gather.scatter_rows(sources, want, rows)
    assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(got, want, strict=True))


def test_cut_selection_gives_each_selected_key_to_its_piece():
    torch.manual_seed(0)
    keys = torch.stack([torch.randperm(192)[:24] for _ in range(4)]).int().to(DEVICE)
    selection = Selection(keys, torch.tensor([24, 0, 1, 17], dtype=torch.int32, device=DEVICE))
    for cut in (gather.cut_selection, kernels.cut_selection):
        for number, piece in enumerate(cut(selection, 64, 4)):
            for row, count in enumerate(selection.counts):
                want = [key % 64 for key in keys[row, :count].tolist() if key // 64 == number]
                assert piece.cache_rows[row, : piece.counts[row]].tolist() == want
