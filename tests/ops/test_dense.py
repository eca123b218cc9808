import sys
from unittest import mock

import pytest
import torch

from braid.config import ConfigError
from braid.ops import dense
from braid.ops.kernels import deepgemm
from braid.ops.kernels import dense as kernels
from braid.ops.table import Ops
from braid.ops.tensors import Norm, activation, total
from tests.ops.harness import DEVICE, DTYPE, check_overlapped, error, ints, normal
from tests.ops.weights import by_channel, inputs, weight

ROUNDING = torch.finfo(DTYPE).eps / 2


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def on_gpu(*cases):
    return [pytest.param(*case, marks=pytest.mark.gpu) for case in cases]


def test_linear_applies_a_scale_for_each_channel():
    x, matrix = inputs(3, 1024, fp8=True), by_channel(weight(264, 1024, fp8=True))
    assert error(total(kernels.linear(x, matrix)), total(dense.linear(x, matrix))) < 2 * ROUNDING


def test_some_rows_of_a_weight_keep_their_block_and_channel_scales():
    matrix = by_channel(weight(392, 256, fp8=True))
    assert torch.equal(matrix.rows(128, 392).dense(), matrix.dense()[128:])


def test_embed_gives_zeros_for_other_ranks_ids():
    ids, table = ints([9, 10, 29, 30, -1, 17]), normal(20, 1100)
    assert torch.equal(kernels.embed(ids, table, 10), dense.embed(ids, table, 10))


@pytest.mark.parametrize("dtype", [DTYPE, torch.float32])
def test_sum_terms_closes_a_slice(dtype):
    terms = normal(3, 5, 1200, dtype=dtype)[..., 64:1164]
    assert error(kernels.sum_terms(terms, torch.float32), total(terms)) < 1e-6


@pytest.mark.parametrize(
    ("rows", "width", "parts", "first", "fp8"),
    [
        (5, 576, 1, True, False),
        (5, 96, 3, False, False),
        (5, 1152, 9, False, True),
        *on_gpu(
            (128, 384, 2, False, True),
            (130, 576, 1, True, False),
            (5, 6144, 9, False, True),
            (256, 6144, 9, False, True),
        ),
    ],
)
@pytest.mark.parametrize("whole_rows", [1, 1000])
def test_add_norm(monkeypatch, whole_rows, rows, width, parts, first, fp8):
    monkeypatch.setattr(kernels, "WHOLE_ROWS", whole_rows)
    update, residual = normal(rows, parts, width + 16)[..., :width], None if first else normal(rows, width)
    update[1] = 0
    norm = Norm(normal(width), 1e-5)
    got, stream = kernels.add_norm(update, residual, norm, fp8)
    want, want_stream = dense.add_norm(update, residual, norm, fp8)
    assert error(stream, want_stream) < ROUNDING / 4
    assert error(got.values, want.values) < ROUNDING / 4
    if fp8:
        exact = activation(got.values, True)
        assert error(got.scales, exact.scales) < 1e-6
        assert error(got.codes, exact.codes) < 0.01  # A tie may round the other way.


@pytest.mark.parametrize(
    ("rows", "width", "depth", "fp8"),
    [
        *[(rows, 328, 1152, True) for rows in (1, 20, 70, 260)],
        *[(rows, 264, 568, False) for rows in (3, 70, 260)],
        *[(rows, 32, 1152, False) for rows in (20, 70)],
        (1100, 136, 96, False),
        (4, 72, 9216, True),
        *on_gpu(*[(rows, 2624, 6144, True) for rows in (4, 24, 64, 75, 116, 192, 256, 2000)]),
        *on_gpu((120, 264, 128, True), (8196, 6144, 384, True), (4100, 2048, 2048, True), (256, 256, 6144, False)),
        *on_gpu((36, 264, 1152, True), (48, 328, 1152, True), (64, 288, 4096, False), (256, 288, 4096, False)),
        *on_gpu(*[(rows, *shape, True) for rows in (16, 256) for shape in [(6144, 2048), (4096, 2048), (6144, 4096)]]),
        *on_gpu(*[(rows, width, 6144, False) for rows in (4, 600) for width in (32, 6144)]),
    ],
)
def test_linear(rows, width, depth, fp8):
    x, w = inputs(rows, depth, fp8), weight(width, depth, fp8=fp8)
    got = kernels.linear(x, w)
    assert got.shape[1] <= (8 if width > 256 else 12)
    assert error(total(got), total(dense.linear(x, w))) < ROUNDING


@pytest.mark.parametrize(
    ("rows", "width", "depth"),
    [(2, 301, 128), (5, 301, 576), *on_gpu((64, 19360, 6144), (256, 19360, 6144), (70, 301, 576))],
)
def test_logits_are_never_rounded(rows, width, depth):
    x, w = normal(rows, depth), normal(width, depth)
    got = kernels.logits(x, w)
    assert got.is_contiguous()
    assert error(got, dense.logits(x, w)) < 2e-5


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "fp8"), [(3, 128, 192, False), (5, 256, 1152, True), *on_gpu((4, 6144, 1536, True))]
)
def test_mlp(rows, hidden, width, fp8):
    arguments = inputs(rows, hidden, fp8), weight(2 * width, hidden, fp8=fp8), weight(hidden, width, fp8=fp8)
    # Rounding gate and up moves a few of the FP8 codes that follow by a whole step.
    assert error(total(kernels.mlp(*arguments)), total(dense.mlp(*arguments))) < (0.025 if fp8 else 2 * ROUNDING)


def test_mlp_with_a_limit():
    arguments = inputs(3, 128, False), weight(128, 128, fp8=False), weight(128, 64, fp8=False)
    want = total(dense.mlp(*arguments, limit=0.3))
    assert (
        error(total(kernels.mlp(*arguments, limit=0.3)), want)
        < 2 * ROUNDING
        < error(total(dense.mlp(*arguments)), want)
    )


@pytest.mark.gpu
def test_deep_gemm_takes_the_largest_gemms_and_replays():
    pytest.importorskip("deep_gemm")
    assert deepgemm.fault(DEVICE) is None
    terms, norm, w = normal(deepgemm.MIN_ROWS, 1, 2048), Norm(normal(2048), 1e-5), weight(2048, 2048, fp8=True)
    kernels.add_norm(terms, None, norm, True)
    with mock.patch.object(deepgemm.gemm, "linear") as ours, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x, _ = kernels.add_norm(terms, None, norm, True)
        got = deepgemm.linear(x, w)
    terms.normal_()
    graph.replay()
    assert not ours.called
    assert error(total(got), total(dense.linear(x, w))) < ROUNDING


@pytest.mark.parametrize(
    ("module", "why"),
    [
        (None, "deep_gemm is not installed"),
        (mock.Mock(**{"fp8_gemm_nt.side_effect": RuntimeError("no\nnvcc")}), "RuntimeError: no nvcc"),
        (mock.Mock(fp8_gemm_nt=lambda x, w, out, **_: out.zero_()), "its trial GEMM is wrong"),
    ],
)
def test_a_deep_gemm_that_cannot_run_says_why(monkeypatch, module, why):
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    monkeypatch.setattr(deepgemm, "MIN_ROWS", 2048)
    deepgemm.enable_if_all_ranks_can(ops := Ops(), 2048, DEVICE, lambda own: [None, own])
    assert ops.linear is dense.linear and ops.reason.endswith(f"without deep_gemm ({why})")


@pytest.mark.parametrize(("rows", "other", "used"), [(8192, None, True), (8192, "no nvcc", False), (4096, None, False)])
def test_deep_gemm_is_used_by_all_ranks_or_none(monkeypatch, rows, other, used):
    monkeypatch.setattr(deepgemm, "fault", lambda device: None)
    deepgemm.enable_if_all_ranks_can(ops := Ops(), rows, DEVICE, lambda own: [own, other])
    assert (ops.linear is deepgemm.linear) == used


@pytest.mark.gpu
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("rows", [64, 128, 256, 2048])
def test_a_chain_of_gemms_gives_the_same_bits_when_its_kernels_overlap(rows, late):
    """A GEMM that starts late reuses its stages while its first loads are still queued."""
    weights, norm = [weight(6144, 2048, fp8=True) for _ in range(12)], Norm(normal(2048), 1e-5)

    def chain(terms, pause):
        for w in weights:
            x, _ = kernels.add_norm(terms, None, norm, True)
            pause()
            x = x._replace(scales=x.scales * 1) if late else x  # Torch's kernel breaks the chain.
            terms = kernels.linear(x, w)[..., :2048]
            pause()
        return terms

    check_overlapped(chain, normal(rows, 1, 2048))


def test_an_unaligned_width_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"multiples of 8 .* not 100"):
        kernels.linear(inputs(1, 100, False), weight(64, 100, fp8=False))
