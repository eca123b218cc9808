"""Kernels run for real on a GPU, and otherwise in Triton's interpreter, which has no bfloat16 arithmetic."""

import torch

from braid.config import PAGE_TOKENS
from braid.ops.step import Paging, locate

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float16
# Each pass's group, and its (start, rows) in each slot. A start before the last pass's end rejects rows.
ROLLBACKS = [
    (16, [(0, 50), (0, 2), (0, 0), (0, 16)]),
    (16, [(50, 17), (0, 0), (0, 1), (16, 3)]),
    (4, [(67, 4), (2, 4), (1, 4), (0, 0)]),
    (4, [(68, 4), (6, 4), (3, 4), (19, 4)]),
    (8, [(71, 8), (0, 0), (4, 8), (23, 8)]),
    (1, [(72, 1), (7, 1), (12, 1), (24, 1)]),
    (16, [(0, 5), (8, 1), (0, 0), (0, 0)]),
]


def normal(*shape, dtype=DTYPE, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def error(got, want):
    """The relative error in norm. NaN never passes a bound."""
    got, want = got.double(), want.double()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def check_overlapped(chain, first):
    """`chain(first, pause)` gives the same bits in a graph, where its kernels overlap, as with a pause after each."""
    want = chain(first, torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chain(first, lambda: None)
    for replay in range(200):
        graph.replay()
        assert torch.equal(got, want), f"replay {replay} differs"


def scattered_batch(spans, group, rope_dim, shard=0, shards=1, max_len=None):
    """A batch with a request for each (start, rows) span on shuffled pages, and the cache rows it needs.

    A span of no rows gives a group of padding.
    """
    pages = -(-(max_len or max(start + rows for start, rows in spans)) // (PAGE_TOKENS * shards))
    table = torch.randperm((len(spans) + 1) * pages, device=DEVICE).int().view(-1, pages)
    positions, slots = [], []
    for slot, (start, rows) in enumerate(spans, 1):
        groups = max(1, -(-rows // group))
        positions += [*range(start, start + rows), *[-1] * (groups * group - rows)]
        slots += [slot if rows else 0] * groups
    frequencies = 1e4 ** -(torch.arange(0, rope_dim, 2, device=DEVICE) / rope_dim)
    paging = Paging(table, frequencies, shard, shards)
    return locate(ints(positions), 0, ints(slots), paging), table.numel() * PAGE_TOKENS
