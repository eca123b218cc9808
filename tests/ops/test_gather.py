"""The kernels that serve a prefill which gathers its keys."""

import torch

from braid.ops import gather
from braid.ops.kernels import gather as kernels
from braid.ops.tensors import FP8, Selection

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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
