"""The kernels that stand in for Hopper's, and FP8 on a GPU without it, against their references.

`pytest tests/ops --portable` holds every op's portable kernels to the rest of these tests too.
"""

import pytest
import torch

from braid.ops import nvfp4
from braid.ops.gpu import H200
from braid.ops.indexer import IndexQuery
from braid.ops.kernels import top_k as kernels
from braid.ops.mla import LatentCache
from braid.ops.moe import Experts, Router
from braid.ops.paged import Store, merge
from braid.ops.table import Ops
from braid.ops.tensors import FP8, Norm, Selection, activation, quantize, total
from tests.ops.harness import DEVICE, DTYPE, GPU, error, ints, normal, scattered_batch
from tests.ops.selections import in_shares
from tests.ops.targets import TARGETS
from tests.ops.weights import weight

ROUNDING = torch.finfo(DTYPE).eps
REFERENCE = Ops()


@pytest.fixture
def ops():
    """The interpreter can pass for an A100. A real GPU runs what is compiled for itself."""
    torch.manual_seed(0)
    return Ops().use_kernels(H200._replace(portable=True) if GPU else TARGETS["sm_80"])


def integers(low, high, *shape):
    return torch.randint(low, high + 1, shape, device=DEVICE).float()


def assert_same_selection(got, want):
    assert torch.equal(got.counts, want.counts)
    meant = torch.arange(want.cache_rows.shape[1], device=DEVICE) < want.counts[:, None]
    assert torch.equal(got.cache_rows * meant, want.cache_rows * meant)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sm_90", "kernels tuned for Hopper"),
        ("sm_100", "portable Triton kernels on B200"),
        ("sm_80", "portable Triton kernels on A100, with FP8 widened to FP16"),
    ],
)
def test_the_table_says_what_it_chose(name, reason):
    chosen = Ops().use_kernels(TARGETS[name])
    assert chosen.reason == reason
    assert chosen.why_not_hopper == (None if name == "sm_90" else reason)
    assert f"kernels.{'indexer' if name == 'sm_90' else 'top_k'}.index_select" in chosen.sources()


@pytest.mark.parametrize("most_weight", [0, 3], ids=["all tie", "some tie"])
@pytest.mark.parametrize(
    ("shards", "longest", "top_k"),
    [(1, 150, 16), (2, 150, 16), *(pytest.param(n, 50000, 2048, marks=pytest.mark.gpu) for n in (1, 8))],
)
def test_the_top_k_is_exact(ops, shards, longest, top_k, most_weight):
    """Small integers make the scores exact in any order of summing."""
    query = IndexQuery(integers(-2, 2, 6, 4, 32).to(FP8), integers(-most_weight, most_weight, 6, 4))
    batches, candidates = [], []
    for shard in range(shards):
        batch, size = scattered_batch([(0, 1), (top_k - 1, 2), (longest, 2)], 2, 16, shard, shards)
        arguments = query, Store(integers(-2, 2, size, 32).to(FP8), 2 ** integers(-1, 1, size)), batch, top_k
        if shards == 1:
            assert_same_selection(ops.index_select(*arguments, lead=2), REFERENCE.index_select(*arguments, lead=2))
            return
        got, want = (each.index_candidates(*arguments, padding=2) for each in (ops, REFERENCE))
        assert torch.equal(got[:, 1], want[:, 1])
        assert torch.equal(got[:, 0].view(torch.float32), want[:, 0].view(torch.float32))
        batches.append(batch)
        candidates.append(got[:-2])
    for batch in batches:
        whole = torch.stack(candidates)
        for gathered in (whole, in_shares(whole, 4)):
            assert_same_selection(ops.index_merge(gathered, batch), REFERENCE.index_merge(whole, batch))


LONG_ROWS = {
    "normal": lambda n: torch.randn(n, device=DEVICE),
    "negative with ties": lambda n: integers(-3, -1, n),
    "equal": lambda n: torch.zeros(n, device=DEVICE),
    "ascending": lambda n: torch.arange(n, device=DEVICE) - 3000.0,
    "some NaN": lambda n: torch.randn(n, device=DEVICE).where(torch.arange(n, device=DEVICE) % 5 > 0, torch.nan),
    "too many for a shortlist": lambda n: torch.rand(n, device=DEVICE) + (torch.arange(n, device=DEVICE) % 4096 < 2000),
}


@pytest.mark.parametrize("kind", LONG_ROWS)
def test_the_top_k_of_long_rows_is_exact(kind):
    torch.manual_seed(0)
    lengths = [4096, 4097, 13001]
    scores = torch.full((len(lengths), 13056), torch.inf, device=DEVICE)
    for row, n in zip(scores, lengths, strict=True):
        row[:n] = LONG_ROWS[kind](n)
    bits, got = scores.view(torch.int32), ints(0).new_empty(len(lengths), 2, 2048)
    kernels.write_candidates(torch.where(bits < 0, -(2**31) - bits, bits), ints(lengths), got, 0, 1)
    for row, n, (got_bits, positions) in zip(scores, lengths, got, strict=True):
        want = row[:n].argsort(descending=True, stable=True)[:2048].sort().values
        assert positions.tolist() == want.tolist()
        assert torch.equal(got_bits, row[want].view(torch.int32))


@pytest.mark.parametrize("rows", [3, pytest.param(200, marks=pytest.mark.gpu)])
def test_nvfp4_experts(ops, rows):
    def packed(channels, depth, matrices):
        words = torch.randint(-(2**15), 2**15, (3, channels, depth // 4), dtype=torch.int16, device=DEVICE)
        scales = torch.randint(0, 127, (3, channels, depth // 16), dtype=torch.uint8, device=DEVICE).view(FP8)
        return nvfp4.Packed(words, scales, (0.5 + torch.rand(3, matrices, device=DEVICE)) / 300 / depth**0.5)

    router = Router(normal(3, 128, scale=0.1), normal(3, dtype=torch.float32, scale=0.02), 2, 2.5)
    shared, positions = normal(rows, 1, 128, scale=0.2), ints(range(-1, rows - 1))
    arguments = normal(rows, 128), router, packed(128, 128, 2), packed(128, 64, 1), shared, positions
    assert error(total(ops.moe_nvfp4(*arguments)), total(REFERENCE.moe_nvfp4(*arguments))) < ROUNDING


def test_fp8_activations_are_written(ops):
    got, _ = ops.add_norm(normal(2, 1, 256), None, Norm(normal(256), 1e-5), True)
    assert got.codes.dtype == FP8
    assert error(got.codes.float(), activation(got.values, True).codes.float()) < 1e-2


@pytest.mark.parametrize("rows", [2, 70])
def test_fp8_weights_are_multiplied(ops, rows):
    arguments = activation(normal(rows, 256), True), weight(384, 256, fp8=True)
    assert error(total(ops.linear(*arguments)), total(REFERENCE.linear(*arguments))) < ROUNDING


@pytest.mark.parametrize("rows", [2, 6])
def test_fp8_experts_are_multiplied(ops, rows):
    router = Router(normal(2, 128, scale=0.1), normal(2, dtype=torch.float32, scale=0.02), 1, 1.0)
    experts = Experts(weight(2, 256, 128, fp8=True), weight(2, 128, 128, fp8=True))
    arguments = activation(normal(rows, 128), True), router, experts, ints(range(rows))
    assert error(total(ops.moe(*arguments)), total(REFERENCE.moe(*arguments))) < 2**-6  # It quantises in between.


def test_fp8_keys_are_attended_to(ops):
    cache = LatentCache(Store(*quantize(normal(100, 64))), Store(normal(100, 16), None))
    selection = Selection(torch.randperm(100, device=DEVICE).int()[None], ints([90]))
    arguments = normal(1, 2, 80), cache, selection, 0.2
    assert error(merge(ops.sparse_mla(*arguments)).out, REFERENCE.sparse_mla(*arguments).out) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1.0, 1e-3])
@pytest.mark.parametrize("rows", [3, 40])
def test_many_heads_attend_to_fp8_keys(ops, rows, size):
    """On a Hopper, 40 rows take blocks of 64 heads."""
    cache = LatentCache(Store(*quantize(normal(300, 512, scale=size))), Store(normal(300, 64), None))
    chosen = torch.rand(rows, 300, device=DEVICE).argsort()[:, :192].int()
    selection = Selection(chosen, ints([0, 70, *[192] * (rows - 2)]))
    arguments = normal(rows, 64, 576), cache, selection, 1 / 16
    got, want = (merge(each.sparse_mla(*arguments)).out for each in (ops, REFERENCE))
    assert error(got, want) < ROUNDING and not got[0].any()
