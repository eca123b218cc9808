"""The attention kernels against their references: small shapes anywhere, and the real ones on a GPU."""

import pytest
import torch

from braid.config import ConfigError
from braid.ops import gqa, mla, paged
from braid.ops.kernels import gqa as gqa_kernels
from braid.ops.kernels import mla as mla_kernels
from braid.ops.kernels import paged as paged_kernels
from braid.ops.kernels.sparse_mla import sparse_mla
from braid.ops.paged import Store
from braid.ops.tensors import FP8, AttentionState, Norm, Selection, activation, quantize
from tests.ops.harness import DEVICE, DTYPE, GPU, check_overlapped, error, ints, normal, scattered_batch

ROUNDING = torch.finfo(DTYPE).eps  # Two results that each rounded once or twice to DTYPE lie within this.
CACHES = pytest.mark.parametrize("kv", [DTYPE, FP8], ids=["plain", "fp8"])
RAGGED = [(70, 4), (0, 0), (0, 3), (190, 4)]


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def filled(shape, dtype, size=1.0):
    """Vectors whose sizes differ, so that a misplaced scale shows."""
    x = normal(*shape, dtype=torch.float32, scale=size) * (0.25 + torch.rand(*shape[:-1], 1, device=DEVICE))
    return Store(*quantize(x)) if dtype == FP8 else Store(x.to(dtype), None)


def copied(cache):
    return type(cache)(*(Store(*(x if x is None else x.clone() for x in store)) for store in cache))


def gain(width):
    return Norm(1 + normal(width, scale=0.3), 1e-2)


def check_cache(got, want, batch):
    everything = torch.arange(len(want[0].values), device=DEVICE)
    written = torch.isin(everything, batch.write_at)
    for ours, theirs in zip(got, want, strict=True):
        assert torch.equal(ours.read(everything[~written]), theirs.read(everything[~written]))
        bound = ROUNDING if ours.scales is None else 5e-3  # A few FP8 codes may fall on the other side of a tie.
        assert error(ours.read(everything[written]), theirs.read(everything[written])) < bound


def check_activation(got, want):
    assert error(got.values, want.values) < ROUNDING
    assert (got.codes is None) == (want.codes is None)
    if got.codes is not None:
        exact = activation(got.values, True)
        assert error(got.scales, exact.scales) < 1e-6
        assert error(got.codes.float(), exact.codes.float()) < 1e-2


def check_attended(got, want):
    got, want = paged.merge(got), paged.merge(want)
    torch.testing.assert_close(got.lse, want.lse, atol=2e-3, rtol=1e-4)
    assert max(map(error, got.out, want.out)) < ROUNDING


def exchanged(rows, splits, heads, dim, dtype):
    """Pieces laid out as after a DCP exchange. Some are empty and hold NaN, and row 1 has no keys at all."""
    out, lse = normal(splits, rows, heads, dim, dtype=dtype), normal(splits, rows, heads, dtype=torch.float32, scale=3)
    empty = torch.rand(splits, rows, device=DEVICE) < 0.3
    empty[0, 0], empty[:, 1] = False, True
    out[empty], lse[empty] = torch.nan, -torch.inf
    return AttentionState(out.transpose(0, 1), lse.transpose(0, 1))


@CACHES
@pytest.mark.parametrize(
    ("q_rank", "rank", "rope", "parts", "fp8", "shards"),
    [(96, 64, 16, 1, False, 1), (384, 80, 24, 3, True, 2), (96, 64, 0, 1, False, 1), on_gpu(2048, 512, 64, 4, True, 1)],
)
def test_mla_latents(q_rank, rank, rope, parts, fp8, shards, kv):
    batch, size = scattered_batch(RAGGED, 4, rope, shards - 1, shards)
    fused = normal(16, parts, q_rank + 32 + rank + rope, dtype=torch.float32)
    inputs = fused[..., :q_rank], fused[..., q_rank + 32 :], gain(q_rank), gain(rank)
    want = mla.LatentCache(filled((size, rank), kv), filled((size, rope), DTYPE))
    got = copied(want)
    check_activation(mla_kernels.mla_latents(*inputs, got, batch, fp8), mla.mla_latents(*inputs, want, batch, fp8))
    check_cache(got, want, batch)


@pytest.mark.parametrize(
    ("rows", "parts", "heads", "nope", "rank", "rope"),
    [
        (11, 3, 2, 24, 64, 16),
        (300, 1, 1, 24, 144, 24),
        (3, 1, 2, 24, 64, 0),
        *(on_gpu(rows, 4, 16, 256, 512, 0) for rows in (4, 64, 256)),
        on_gpu(4, 4, 8, 192, 512, 64),
        on_gpu(35, 4, 16, 128, 512, 64),
        on_gpu(68, 2, 16, 192, 512, 64),
        on_gpu(1000, 1, 8, 192, 512, 64),
        on_gpu(200, 1, 64, 192, 512, 64),
        on_gpu(70, 2, 32, 128, 512, 64),
    ],
)
def test_mla_query(rows, parts, heads, nope, rank, rope):
    batch, _ = scattered_batch([(37, rows)], 1, rope)
    q = normal(rows, parts, heads * (nope + rope) + 32, dtype=torch.float32 if parts > 1 else DTYPE)[..., :-32]
    absorb = normal(heads, rank, nope, scale=nope**-0.5)
    assert error(mla_kernels.mla_query(q, absorb, batch), mla.mla_query(q, absorb, batch)) < ROUNDING / 2


def sparse_case(rows, heads, rank, rope, top_k, kv, size=1.0):
    """Full, empty and ragged rows. What lies past a row's count points far outside the cache."""
    cache = mla.LatentCache(filled((3 * top_k, rank), kv, size), filled((3 * top_k, rope), DTYPE))
    counts = torch.randint(top_k, (rows,), device=DEVICE).int()
    counts[:4] = ints([top_k, 0, 1, top_k - 1])[:rows]
    chosen = torch.rand(rows, 3 * top_k, device=DEVICE).argsort()[:, :top_k].int()
    chosen = chosen.masked_fill(torch.arange(top_k, device=DEVICE) >= counts[:, None], 2**31 - 1).contiguous()
    return normal(rows, heads, rank + rope), cache, Selection(chosen, counts), 3 * (rank + rope) ** -0.5


@CACHES
@pytest.mark.parametrize(
    ("rows", "heads", "rank", "rope", "top_k"),
    [
        (5, 2, 64, 16, 16),
        (4, 20, 80, 24, 300),
        (4, 2, 128, 0, 20),
        *(on_gpu(rows, 16, 512, 0, 2052) for rows in (4, 64, 300)),
        *(on_gpu(4, heads, 512, 0, 2052) for heads in (8, 64)),
        *(on_gpu(rows, 8, 512, 64, 2048) for rows in (4, 12, 64, 200, 600)),
        on_gpu(4, 4, 512, 64, 2048),
        on_gpu(4, 16, 512, 64, 2048),
        on_gpu(300, 16, 512, 64, 2048),
        *(on_gpu(rows, 64, 512, 64, 2048) for rows in (1, 4, 8, 9, 16, 64, 300)),
        on_gpu(70, 128, 512, 64, 300),
        on_gpu(4500, 64, 512, 64, 100),
        on_gpu(9, 12, 512, 64, 300),
    ],
)
def test_sparse_mla(rows, heads, rank, rope, top_k, kv):
    case = sparse_case(rows, heads, rank, rope, top_k, kv)
    check_attended(sparse_mla(*case), mla.sparse_mla(*case))


@CACHES
@pytest.mark.parametrize("op", [mla.sparse_mla, sparse_mla], ids=["reference", "kernel"])
@pytest.mark.parametrize(
    ("rows", "heads", "rank", "rope", "top_k"),
    [(5, 2, 64, 16, 100), *(on_gpu(rows, heads, 512, 64, 2048) for rows in (4, 9, 300) for heads in (8, 32, 64))],
)
def test_sparse_mla_merges_more_keys_into_an_earlier_result(rows, heads, rank, rope, top_k, op, kv):
    q, cache, (chosen, counts), scale = sparse_case(rows, heads, rank, rope, top_k, kv)
    first = counts // 3
    first[3] = counts[3]  # Row 2 has keys only in the second piece, and row 3 only in the first.
    later = (torch.arange(top_k, device=DEVICE) + first[:, None]) % top_k
    earlier = op(q, cache, Selection(chosen, first), scale)
    earlier.out[earlier.lse == -torch.inf] = torch.nan
    untouched = earlier.out[3].clone(), earlier.lse[3].clone()

    assert op(q, cache, Selection(chosen.gather(1, later), counts - first), scale, into=earlier) is earlier
    check_attended(earlier, mla.sparse_mla(q, cache, Selection(chosen, counts), scale))
    torch.testing.assert_close((earlier.out[3], earlier.lse[3]), untouched, atol=0, rtol=0, equal_nan=True)


@CACHES
@pytest.mark.parametrize(
    ("heads", "rank", "rope", "before"),
    [(8, 64, 16, 1000), *(on_gpu(heads, 512, 64, 2**32 // 512) for heads in (8, 64))],
)
def test_sparse_mla_reads_the_end_of_a_large_cache(heads, rank, rope, before, kv):
    q, cache, (chosen, counts), scale = sparse_case(9, heads, rank, rope, 100, kv)

    def moved(x):
        large = x.new_zeros(before + len(x), *x.shape[1:])
        large[before:] = x
        return large

    large = mla.LatentCache(*(Store(*(x if x is None else moved(x) for x in store)) for store in cache))
    got = sparse_mla(q, large, Selection(chosen.clamp(max=300) + before, counts), scale)
    check_attended(got, mla.sparse_mla(q, cache, Selection(chosen, counts), scale))


@CACHES
@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "heads"), [(4, 8), (16, 8), (64, 8), (256, 8), (4, 64), (16, 64), (300, 64)])
def test_a_chain_of_attention_gives_the_same_bits_when_its_kernels_overlap(rows, heads, kv):
    batch, _ = scattered_batch([(37, rows)], 1, 64)
    _, cache, selection, scale = sparse_case(rows, heads, 512, 64, 2048, kv)
    absorb, expand = normal(heads, 512, 192, scale=192**-0.5), normal(heads, 256, 512, scale=0.5)

    def chain(x, pause):
        for _ in range(8):
            q = mla_kernels.mla_query(x.view(rows, 1, -1), absorb, batch)
            pause()
            attended = sparse_mla(q, cache, selection, scale)
            pause()
            x = mla_kernels.mla_output(attended, expand, True).values
            pause()
        return x

    check_overlapped(chain, normal(rows, heads * 256))


@pytest.mark.parametrize(
    ("heads", "rank", "rope", "top_k"), [(8, 64, 16, 100), on_gpu(8, 512, 64, 2048), on_gpu(64, 512, 64, 2048)]
)
def test_small_fp8_scales_do_not_underflow_the_probabilities(heads, rank, rope, top_k):
    case = sparse_case(9, heads, rank, rope, top_k, FP8, size=1e-3)
    check_attended(sparse_mla(*case), mla.sparse_mla(*case))


def beyond_float16(q, keys):
    """Queries with two channels that float16 cannot hold. The keys are zero there, so that the scores stay modest."""
    q = q if GPU else q.float()
    q[..., 0], q[..., 1] = 1e5, -1e30
    keys.values.view(torch.uint8)[..., :2] = 0
    return q


@pytest.mark.parametrize(("heads", "rank", "rope"), [(2, 64, 16), *(on_gpu(heads, 512, 64) for heads in (8, 32, 64))])
def test_sparse_mla_saturates_queries_that_meet_fp8_keys(heads, rank, rope):
    q, (latent, rotated), selection, scale = sparse_case(9, heads, rank, rope, 100, FP8)
    q = beyond_float16(q, latent)
    case = q, mla.LatentCache(latent, Store(rotated.values.to(q.dtype), None)), selection, scale
    check_attended(sparse_mla(*case), mla.sparse_mla(*case))


@pytest.mark.parametrize("dim", [32, on_gpu(128)])
def test_gqa_saturates_queries_that_meet_fp8_keys(dim):
    batch, size = scattered_batch([(70, 4)], 4, dim)
    cache = gqa.KVCache(filled((size, 1, dim), FP8), filled((size, 1, dim), FP8))
    case = beyond_float16(normal(4, 4, dim), cache[0]), cache, batch, dim**-0.5
    check_attended(gqa_kernels.gqa(*case), gqa.gqa(*case))


@CACHES
@pytest.mark.parametrize(
    ("rows", "heads", "rank", "rope", "top_k"),
    [(4, 2, 64, 16, 100), on_gpu(200, 8, 512, 64, 2048), on_gpu(100, 64, 512, 64, 2048)],
)
def test_sparse_mla_follows_scores_that_tower_over_earlier_ones(rows, heads, rank, rope, top_k, kv):
    *case, scale = sparse_case(rows, heads, rank, rope, top_k, kv)
    check_attended(sparse_mla(*case, 10 * scale), mla.sparse_mla(*case, 10 * scale))


@pytest.mark.parametrize(
    ("rows", "splits", "heads", "rank", "dim", "dtype", "fp8"),
    [
        (35, 1, 2, 64, 32, DTYPE, False),
        (11, 3, 2, 80, 256, torch.float32, True),
        (3, 32, 1, 64, 128, DTYPE, True),
        on_gpu(2, 64, 8, 512, 256, DTYPE, True),
        on_gpu(3, 32, 8, 512, 256, DTYPE, True),
        on_gpu(7, 16, 8, 512, 256, DTYPE, True),
        on_gpu(21, 11, 8, 512, 256, DTYPE, True),
        on_gpu(9, 2, 16, 512, 128, torch.float32, True),
        on_gpu(68, 4, 16, 512, 256, torch.float32, True),
        on_gpu(4, 2, 8, 512, 256, DTYPE, True),
        on_gpu(68, 4, 8, 512, 256, DTYPE, True),
        on_gpu(600, 4, 8, 512, 256, DTYPE, True),
        on_gpu(250, 1, 8, 512, 256, DTYPE, True),
        on_gpu(1000, 1, 8, 512, 256, DTYPE, True),
        on_gpu(16, 8, 8, 512, 256, DTYPE, False),
        on_gpu(60, 2, 64, 512, 256, DTYPE, False),
        on_gpu(200, 1, 64, 512, 256, DTYPE, True),
    ],
)
def test_mla_output(rows, splits, heads, rank, dim, dtype, fp8):
    inputs = exchanged(rows, splits, heads, rank, dtype), normal(heads, dim, rank, scale=rank**-0.5), fp8
    check_activation(mla_kernels.mla_output(*inputs), mla.mla_output(*inputs))


def test_mla_output_refuses_heads_that_split_an_fp8_block():
    with pytest.raises(ConfigError, match="v_head_dim"):
        mla_kernels.mla_output(exchanged(2, 1, 4, 64, DTYPE), normal(4, 32, 64), True)


@pytest.mark.parametrize(
    ("splits", "heads", "dim", "dtype", "fp8"),
    [(1, 9, 64, DTYPE, False), (3, 4, 96, torch.float32, True), (32, 2, 512, DTYPE, True), (128, 3, 24, DTYPE, False)],
)
def test_merges(splits, heads, dim, dtype, fp8):
    attended = exchanged(3, splits, heads, dim, dtype)
    out, lse = paged.merge(attended)
    torch.testing.assert_close(tuple(paged_kernels.merge(attended)), (out.to(dtype), lse))
    target = AttentionState(out.new_zeros(out.shape, dtype=dtype), lse.new_zeros(lse.shape))
    paged_kernels.merge(attended, target=target)
    torch.testing.assert_close(tuple(target), (out.to(dtype), lse))
    merged_lse = torch.empty_like(lse[:, 0]).contiguous()
    got = paged_kernels.merge_heads(attended, DTYPE, fp8, merged_lse)
    check_activation(got, paged.merge_heads(attended, DTYPE, fp8))
    torch.testing.assert_close(merged_lse, lse[:, 0])


@pytest.mark.parametrize(("ranks", "heads", "dim"), [(3, 2, 24), (2, 5, 512)])
def test_heads_are_dealt_out_to_ranks_and_joined_again(ranks, heads, dim):
    attended = exchanged(3, 2, ranks * heads, dim, DTYPE)
    out, lse = paged.merge(attended, ranks)
    dealt = paged_kernels.merge(attended, ranks)
    torch.testing.assert_close(tuple(dealt), (out.to(DTYPE), lse))
    joined = paged_kernels.join_heads(dealt.out.view(ranks, 3, -1))
    assert torch.equal(joined, paged_kernels.merge(attended).out.flatten(1))


@CACHES
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rope", "parts", "normed", "shards"),
    [(9, 3, 64, 64, 1, False, 1), (5, 5, 48, 24, 2, True, 2), on_gpu(12, 1, 128, 64, 4, True, 1)],
)
def test_gqa_query(heads, kv_heads, dim, rope, parts, normed, shards, kv):
    batch, size = scattered_batch(RAGGED[:2], 4, rope, shards - 1, shards)
    qkv = normal(8, parts, (heads + 2 * kv_heads) * dim, dtype=torch.float32)
    norms = (gain(dim), gain(dim)) if normed else None
    want = gqa.KVCache(filled((size, kv_heads, dim), kv), filled((size, kv_heads, dim), kv))
    got = copied(want)
    queries = gqa_kernels.gqa_query(qkv, norms, got, batch, DTYPE), gqa.gqa_query(qkv, norms, want, batch, DTYPE)
    assert error(*queries) < ROUNDING / 2
    check_cache(got, want, batch)


@CACHES
@pytest.mark.parametrize(
    ("spans", "group", "heads", "kv_heads", "dim", "shards"),
    [
        (RAGGED, 4, 9, 3, 64, 1),
        ([(0, 2), (600, 1)], 2, 4, 1, 48, 4),
        ([(55, 27)], 16, 5, 1, 32, 1),
        on_gpu([(9000, 4), (0, 0), (300, 2)], 4, 12, 1, 128, 2),
        on_gpu([(5000, 1)], 1, 16, 8, 128, 1),
        on_gpu([(30000, 4), (0, 0), (62, 3)], 4, 16, 4, 128, 1),
        on_gpu([(700, 100), (0, 9)], 16, 24, 2, 128, 1),
        on_gpu([(0, 2), (20000, 3)] * 40, 3, 14, 2, 128, 2),
        on_gpu([(9000, 1), (70, 1)], 1, 8, 1, 256, 1),
        on_gpu([(9000, 2), (70, 1)], 2, 8, 1, 256, 1),
        on_gpu([(1000, 1500), (0, 70)], 16, 16, 2, 256, 1),
    ],
)
def test_gqa(spans, group, heads, kv_heads, dim, shards, kv):
    batch, size = scattered_batch(spans, group, dim, shards // 4, shards)
    cache = gqa.KVCache(filled((size, kv_heads, dim), kv), filled((size, kv_heads, dim), kv, size=0.01))
    inputs = normal(len(batch.positions), heads, dim), cache, batch, 3 * dim**-0.5
    check_attended(gqa_kernels.gqa(*inputs), gqa.gqa(*inputs))
