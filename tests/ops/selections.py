"""Indexer inputs whose scores are exact, so that selections must be equal."""

import torch

from braid.ops.indexer import IndexQuery
from braid.ops.paged import Store
from braid.ops.tensors import FP8
from tests.ops.harness import DEVICE


def integers(low, high, *shape):
    return torch.randint(low, high + 1, shape, device=DEVICE).float()


def exact_query(rows, heads, dim, weights=(-3, 3)):
    """Small integers, so that scores are exact in any order of summing, and often tie."""
    return IndexQuery(integers(-2, 2, rows, heads, dim).to(FP8), integers(*weights, rows, heads))


def exact_cache(size, dim):
    return Store(integers(-2, 2, size, dim).to(FP8), 2 ** integers(-1, 1, size))


def assert_same_selection(got, want):
    assert torch.equal(got.counts, want.counts)
    meant = torch.arange(want.cache_rows.shape[1], device=DEVICE) < want.counts[:, None]
    assert torch.equal(got.cache_rows * meant, want.cache_rows * meant)


def in_shares(candidates, share_rows):
    """[shards, rows, ...] as holders send it. The last share overlaps unless they divide the rows."""
    rows = candidates.shape[1]
    starts = [min(start, rows - share_rows) for start in range(0, rows, share_rows)]
    return torch.stack([candidates[:, start : start + share_rows] for start in starts])
