import pytest
import torch
import triton.language as tl

from braid.ops import indexer, pools
from braid.ops.kernels import index_scores
from braid.ops.kernels import pools as kernels
from braid.ops.paged import Store, contexts
from braid.ops.tensors import FP8, Norm, join_batches, quantize
from tests.ops.harness import DEVICE, GPU, ROLLBACKS, error, normal, scattered_batch
from tests.ops.selections import in_shares

SIZE = 4
ON_GPU = [pytest.param(shards, 512, marks=pytest.mark.gpu) for shards in (1, 8)]


@pytest.mark.parametrize(("shard", "shards"), [(1, 2), pytest.param(0, 1, marks=pytest.mark.long)])
def test_pools_are_cached_through_chunks_and_rejected_rows(shard, shards):
    heads, dim = 3, 32
    torch.manual_seed(0)
    weights = pools.PoolWeights(Norm(1 + normal(dim, scale=0.2), 1e-6, normal(dim)), normal(SIZE, dim))
    recents = [torch.full((5, pools.RECENT, 2, dim), torch.nan, device=DEVICE) for _ in range(2)]
    written = 0
    for group, spans in ROLLBACKS:
        tokens, cache_rows = scattered_batch(spans, group, 2, shard, shards)
        batch, located = pools.locate_pools(tokens, SIZE), kernels.locate_pools(tokens, SIZE)
        assert torch.equal(located.visible, batch.visible) and torch.equal(located.write_at, batch.write_at)
        inputs = [normal(len(batch.positions), 2, width) for width in (heads * dim, dim, dim, heads)]
        stores = [Store.allocate((cache_rows // SIZE, dim), FP8, DEVICE) for _ in range(2)]
        got, want = (
            module.pool_query(*inputs, weights, pools.Pools(store, recent), batch)
            for module, store, recent in zip((kernels, pools), stores, recents, strict=True)
        )
        assert error(got.heads.float(), want.heads.float()) < 0.01 and error(got.weights, want.weights) < 1e-4
        everything = torch.arange(cache_rows // SIZE, device=DEVICE)
        assert error(*(store.read(everything) for store in stores)) < 0.01
        assert error(*(recent.nan_to_num(0) for recent in recents)) < 1e-5
        written += int((batch.write_at >= 0).sum())
    assert written > 5


@pytest.mark.parametrize(
    ("prompt", "heads", "dim", "parts", "queries"),
    [(37, 9, 16, 2, 3), (21, 2, 16, 1, 1), pytest.param(1001, 32, 128, 8, 250, marks=pytest.mark.gpu)],
)
def test_a_mixed_pass_reads_the_recent_rows_before_it_replaces_them(prompt, heads, dim, parts, queries, monkeypatch):
    """Each row is a group here, the prompt starts inside a pool, and only some rows have queries."""
    if not GPU:
        monkeypatch.setattr(kernels, "SCAN", tl.constexpr(16))
    torch.manual_seed(0)
    chunk, cache_rows = scattered_batch([(70, prompt), (0, 0), (9, 3)], 16, 2)
    batch = pools.locate_pools(join_batches([chunk, scattered_batch([(0, 0)], 4, 2, max_len=1)[0]]), SIZE)
    weights = pools.PoolWeights(Norm(1 + normal(dim, scale=0.2), 1e-6, normal(dim)), normal(SIZE, dim))
    k, gates = normal(2, len(batch.positions), parts, dim)
    inputs = normal(queries, parts, heads * dim), k, gates, normal(queries, parts, heads), weights
    recent = normal(4, pools.RECENT, 2, dim, dtype=torch.float32)
    ours, theirs = (pools.Pools(Store.allocate((cache_rows // SIZE, dim), FP8, DEVICE), recent.clone()) for _ in "ab")
    got, want = kernels.pool_query(*inputs, ours, batch), pools.pool_query(*inputs, theirs, batch)
    assert got.heads.shape == want.heads.shape == (queries, heads, dim)
    assert error(got.heads.float(), want.heads.float()) < 0.01 and error(got.weights, want.weights) < 1e-4
    written = batch.write_at[batch.write_at >= 0]
    assert error(ours.keys.read(written), theirs.keys.read(written)) < 0.01
    assert error(ours.recent, theirs.recent) < 1e-5


def test_pools_are_scored_across_their_short_pages():
    torch.manual_seed(0)
    tokens, cache_rows = scattered_batch([(700, 4), (0, 0), (2, 3)], 4, 2)
    batch = pools.locate_pools(tokens, SIZE)
    store = Store(*quantize(normal(cache_rows // SIZE, 32)))
    query = indexer.IndexQuery(quantize(normal(12, 4, 32))[0], normal(12, 4, dtype=torch.float32))
    scores = batch.visible.new_zeros(12, index_scores.score_width(batch))
    index_scores.score_keys(query, store, batch, 0, scores)
    scores = torch.where(scores < 0, -(2**31) - scores, scores).view(torch.float32)
    for rows, at, seen in contexts(batch):
        want = ((query.heads[rows].float() @ store.read(at).T).relu() * query.weights[rows, :, None]).sum(1)
        assert error(scores[rows, : len(at)][seen], want[seen]) < 1e-3


@pytest.mark.parametrize("share_rows", [12, 5])
@pytest.mark.parametrize(("shards", "count"), [(1, 4), (3, 4), *ON_GPU])
def test_the_best_pools_and_the_incomplete_one_become_tokens(shards, count, share_rows):
    """The scores take few values, so many are tied."""
    torch.manual_seed(0)
    spans = [(40 * count, 4), (0, 0), (1, 4)]
    batches = [scattered_batch(spans, 4, 2, shard, shards)[0] for shard in range(shards)]
    candidates = torch.full((shards, 12, 2, count), -1, dtype=torch.int32, device=DEVICE)
    scores = candidates[:, :, 0].view(torch.float32).fill_(-torch.inf)
    for shard, batch in enumerate(batches):
        for row, visible in enumerate(pools.locate_pools(batch, SIZE).visible.tolist()):
            own = torch.randperm(visible)[:count].sort().values * shards + shard
            candidates[shard, row, 1, : len(own)] = own
            scores[shard, row, : len(own)] = torch.randint(-2, 2, (len(own),)).float()

    total = 0
    for batch in batches:
        got = kernels.expand_pools(in_shares(candidates, share_rows), batch, SIZE)
        want = pools.expand_pools(candidates, batch, SIZE)
        assert torch.equal(got.counts, want.counts)
        for row, kept in enumerate(want.counts.tolist()):
            assert sorted(got.cache_rows[row, :kept].tolist()) == sorted(want.cache_rows[row, :kept].tolist())
        total += want.counts
    assert total.tolist() == [SIZE * count + tail for tail in (1, 2, 3, 0)] + [0] * 4 + [2, 3, 4, 5]
