import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from braid.config import PAGE_TOKENS, ConfigError
from braid.ops import indexer as reference
from braid.ops.indexer import IndexQuery
from braid.ops.kernels import index_scores
from braid.ops.kernels import indexer as kernels
from braid.ops.paged import Store
from braid.ops.tensors import FP8, Norm
from tests.ops.emulator import emulate_cuda
from tests.ops.harness import DEVICE, DTYPE, GPU, error, ints, normal, scattered_batch
from tests.ops.selections import assert_same_selection, exact_cache, exact_query, in_shares, integers

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def prepare(monkeypatch):
    emulate_cuda()
    if not GPU:  # Few programs, so that each takes several pages and some span two requests.
        monkeypatch.setattr(index_scores, "SMS", 1)
    torch.manual_seed(0)


def assert_same_candidates(got, want):
    assert torch.equal(got[:, 1], want[:, 1])
    assert torch.equal(got[:, 0].view(torch.float32), want[:, 0].view(torch.float32))


@pytest.mark.parametrize(
    ("heads", "dim", "rope", "interleaved", "parts", "shards"),
    [(32, 128, 64, True, 3, 1), (32, 32, 16, True, 1, 2), (64, 128, 64, False, 1, 1), (6, 48, 24, False, 2, 2)],
)
def test_index_query_matches_the_reference(heads, dim, rope, interleaved, parts, shards):
    batch, size = scattered_batch([(62, 4), (0, 0), (700, 3)], 4, rope, shards - 1, shards)
    fused = normal(12, parts, 16 + (heads + 1) * dim, dtype=torch.float32 if parts > 1 else DTYPE) + 0.5
    q, k, weights = fused[..., 16 + dim :], fused[..., 16 : 16 + dim], normal(12, 2, heads, dtype=torch.float32)
    norm = Norm(normal(dim), 1e-6, normal(dim))
    caches = [Store.allocate((size, dim), FP8, DEVICE) for _ in range(2)]
    got = kernels.index_query(q, k, weights, norm, caches[0], batch, interleaved)
    want = reference.index_query(q, k, weights, norm, caches[1], batch, interleaved)
    assert error(got.heads.float(), want.heads.float()) < 3e-3
    assert error(got.weights, want.weights) < 1e-5
    assert error(caches[0].values.float(), caches[1].values.float()) < 3e-3
    assert error(caches[0].scales, caches[1].scales) < 1e-5


@pytest.mark.parametrize(
    ("spans", "group", "heads", "dim", "top_k"),
    [
        ([(0, 1), (15, 1), (16, 1), (0, 0), (300, 1)], 1, 32, 32, 16),
        ([(14, 3), (190, 2), (62, 3)], 3, 32, 32, 16),
        ([(14, 4), (0, 0), (254, 4), (127, 1)], 4, 32, 128, 16),
        ([(125, 6), (70, 5)], 6, 32, 128, 16),
        ([(0, 40), (0, 0), (120, 19)], 16, 32, 32, 16),
        ([(100, 21)], 16, 64, 128, 16),
        ([(100, 7)], 8, 6, 48, 16),
        ([(0, 0), (1, 0)], 4, 32, 32, 16),
        pytest.param([(131000, 4), (0, 0), (2046, 4), (8190, 4), (32768, 3), (5, 4)], 4, 32, 128, 2048, marks=gpu),
        pytest.param([(n * 23, 6) for n in range(256)], 6, 32, 128, 2048, marks=gpu),
        pytest.param([(0, 4500), (40000, 333)], 16, 32, 128, 2048, marks=gpu),
        pytest.param([(1_000_000, 4)], 4, 32, 128, 2048, marks=gpu),
    ],
)
def test_selection_matches_the_reference(spans, group, heads, dim, top_k):
    batch, size = scattered_batch(spans, group, 16)
    arguments = exact_query(len(batch.visible), heads, dim), exact_cache(size, dim), batch, top_k
    assert_same_selection(kernels.index_select(*arguments), reference.index_select(*arguments))


@pytest.mark.parametrize("weights", [(0, 0), (-3, -1)], ids=["all equal", "all negative"])
def test_selection_needs_no_positive_score(weights):
    batch, size = scattered_batch([(200, 4)], 4, 16)
    arguments = exact_query(4, 32, 32, weights), exact_cache(size, 32), batch, 16
    assert_same_selection(kernels.index_select(*arguments), reference.index_select(*arguments))


def test_scores_are_close_on_real_values():
    batch, size = scattered_batch([(250, 4)], 4, 16)
    query = IndexQuery(normal(4, 32, 128, scale=100).clamp(-448, 448).to(FP8), normal(4, 32, dtype=torch.float32))
    cache = Store(normal(size, 128, scale=100).clamp(-448, 448).to(FP8), torch.rand(size, device=DEVICE))
    got, want = (ops.index_candidates(query, cache, batch, 2048)[..., :251] for ops in (kernels, reference))
    assert torch.equal(got[:, 1], want[:, 1])
    assert error(got[:, 0].view(torch.float32), want[:, 0].view(torch.float32)) < 1e-3


def test_chunks_share_one_bounded_buffer(monkeypatch):
    batch, size = scattered_batch([(60, 70)], 16, 16)
    monkeypatch.setattr(kernels, "SCORE_BYTES", 2 * 16 * 192 * 4)
    arguments = exact_query(80, 32, 32), exact_cache(size, 32), batch, 16
    assert [scores.shape for *_, scores in kernels.scored_chunks(*arguments)] == [(32, 192), (32, 192), (16, 192)]
    assert_same_selection(kernels.index_select(*arguments, lead=48), reference.index_select(*arguments, lead=48))
    assert_same_candidates(*(ops.index_candidates(*arguments, padding=3) for ops in (kernels, reference)))


@pytest.mark.parametrize(
    ("spans", "shards", "top_k", "weights"),
    [
        ([(0, 3), (0, 0), (14, 4), (300, 4)], 2, 16, (-3, 3)),
        ([(0, 2), (61, 4), (280, 3)], 4, 16, (0, 0)),
        pytest.param([(0, 4), (0, 0), (2046, 4), (9000, 4), (100000, 4)], 8, 2048, (-3, 3), marks=gpu),
    ],
)
def test_shards_agree_with_the_reference(spans, shards, top_k, weights):
    batches = [scattered_batch(spans, 4, 16, shard, shards) for shard in range(shards)]
    query, gathered = exact_query(4 * len(spans), 32, 32, weights), []
    for batch, size in batches:
        arguments = query, exact_cache(size, 32), batch, top_k
        gathered.append(kernels.index_candidates(*arguments))
        assert_same_candidates(gathered[-1], reference.index_candidates(*arguments))
    candidates, total = torch.stack(gathered), 0
    quotas = kernels.index_quotas(candidates)
    assert torch.equal(quotas, reference.index_quotas(candidates))
    for (batch, _), own, quota in zip(batches, gathered, quotas, strict=True):
        selection = kernels.index_merge(candidates, batch)
        assert_same_selection(kernels.index_keep(own, quota, batch), selection)
        assert_same_selection(reference.index_keep(own, quota, batch), selection)
        assert_same_selection(selection, reference.index_merge(candidates, batch))
        assert_same_selection(kernels.index_merge(in_shares(candidates, 8), batch), selection)
        total += selection.counts
    assert torch.equal(total, (batches[0][0].positions + 1).clamp(max=top_k))


def misleading(n, sign):
    """Scores whose 1,024 even samples all lie on one side of the rest, so that the guessed threshold is useless."""
    scores = torch.rand(n, device=DEVICE)
    scores[(torch.arange(1024, device=DEVICE) * (n / 1024)).long()] += sign
    return scores


SCORES = {
    "normal": lambda n: torch.randn(n, device=DEVICE),
    "negative": lambda n: -torch.rand(n, device=DEVICE),
    "close": lambda n: 1000 + torch.randn(n, device=DEVICE) * 1e-3,
    "some ties": lambda n: integers(-200, 200, n),
    "heavy ties": lambda n: integers(-1, 1, n),
    "equal": lambda n: torch.full((n,), -2.5, device=DEVICE),
    "rising": lambda n: torch.arange(n, device=DEVICE).float(),
    "infinite": lambda n: torch.randn(n, device=DEVICE) * 3e38,
    "high sample": lambda n: misleading(n, 1),
    "low sample": lambda n: misleading(n, -1),
}


@pytest.mark.parametrize("rows", [8, 40, 140], ids=["cluster", "large block", "small block"])
@pytest.mark.parametrize("kind", SCORES)
def test_top_k_is_exact_on_long_rows(kind, rows):
    lengths, top_k, pages = [2047, 2049, 8192, 8193, 40002, 65537, 131071], 2048, 2048
    scores = torch.full((len(lengths), pages * PAGE_TOKENS), torch.inf, device=DEVICE)
    for row, n in zip(scores, lengths, strict=True):
        row[:n] = SCORES[kind](n)
    bits = scores.view(torch.int32)
    visible, got = ints(lengths + [0] * (rows - len(lengths))), ints(0).new_empty(rows, 2, top_k)
    sortable = torch.where(bits < 0, -(2**31) - bits, bits)
    kernels._top_k("index_candidates", rows, top_k, sortable, visible, got, rows, scores.shape[1], 0, 1)
    for row, n, (got_bits, positions) in zip(scores, lengths, got, strict=False):
        want = row[:n].argsort(descending=True, stable=True)[:top_k].sort().values
        assert positions.tolist() == want.tolist() + [-1] * (top_k - len(want))
        assert torch.equal(got_bits[: len(want)].view(torch.float32), row[want])
    assert (got[len(lengths) :, 1] == -1).all()


def test_keys_that_no_row_sees_may_hold_anything():
    batch, size = scattered_batch([(70, 4)], 4, 16)
    query, cache = exact_query(4, 32, 32), exact_cache(size, 32)
    want = reference.index_select(query, cache, batch, 16)
    cache.scales[int(batch.write_at[-1]) + 1 :][: 128 - 74] = torch.nan
    assert_same_selection(kernels.index_select(query, cache, batch, 16), want)


@gpu
def test_a_graph_replays_with_other_lengths():
    batch, size = scattered_batch([(10, 4), (0, 0)], 4, 16, max_len=65536)
    query, cache = exact_query(8, 32, 128), exact_cache(size, 128)
    kernels.index_select(query, cache, batch, 2048)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = kernels.index_select(query, cache, batch, 2048)
    for spans in [(60000, 4), (3000, 2)], [(0, 0), (20000, 4)]:
        later = replace(scattered_batch(spans, 4, 16, max_len=65536)[0], page_table=batch.page_table)
        batch.visible.copy_(later.visible)
        batch.slots.copy_(later.slots)
        graph.replay()
        assert_same_selection(got, reference.index_select(query, cache, later, 2048))


def test_sizes_past_the_limits_are_refused_by_name():
    batch, size = scattered_batch([(5, 1)], 1, 16)
    with pytest.raises(ConfigError, match="index_topk is 8192"):
        kernels.index_select(exact_query(1, 32, 32), exact_cache(size, 32), batch, 8192)
    terms = normal(1, 1, 4 * 256), normal(1, 1, 256), normal(1, 1, 4)
    with pytest.raises(ConfigError, match="not 4 of 256"):
        kernels.index_query(*terms, Norm(normal(256), 1e-6, normal(256)), exact_cache(size, 256), batch, True)


@pytest.mark.skipif(GPU or not shutil.which("nvcc"), reason="needs nvcc, and a GPU compiles it anyway")
def test_top_k_compiles_for_hopper(tmp_path):
    program = kernels._program(2048, 8, 512)
    command = ["nvcc", "-cubin", "-arch=sm_90", "-o", tmp_path / "out", *program.flags]
    subprocess.run([*command, program.path], check=True)
