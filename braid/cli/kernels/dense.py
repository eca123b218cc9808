"""Norms, GEMMs and the MoE."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from braid.cli.kernels.inputs import inputs, normal, weight
from braid.cli.kernels.timing import Calls, KernelCase
from braid.ops.kernels import dense
from braid.ops.kernels import moe as moe_kernels
from braid.ops.moe import Experts, Router, route
from braid.ops.tensors import Activation, Norm, Weight

# One TP8 rank of GLM-5.2.
HIDDEN = 6144
ROUTED = 256, 168  # Experts, in the whole model and in a pruned one.
WIDTH = 256  # Of an expert.
TOP_K = 8
VOCAB = 19360
ROWS = (4, 16, 64, 256, 8192)
MOE_ROWS = (4, 16, 64, 256, 512, 1152, 2048, 8192)
LINEARS = {"qkv_a": (2624, HIDDEN), "q_b": (2048, 2048), "o_proj": (HIDDEN, 2048)}
CYCLED_BYTES = 200 << 20  # Several times L2.


def _copies(width: int, depth: int, fp8: bool) -> list[Weight]:
    return [weight(width, depth, fp8=fp8) for _ in range(max(CYCLED_BYTES // (width * depth * (2 - fp8)), 2))]


def _operand(x: Activation) -> tuple[Tensor, Tensor]:
    assert x.codes is not None and x.scales is not None
    return x.codes, x.scales.T


def _deep_gemm(x: Activation, weights: list[Weight]) -> Calls:
    import deep_gemm

    deep_gemm.set_pdl(True)
    out = x.values.new_empty(len(x.values), len(weights[0].values))
    return [partial(deep_gemm.fp8_gemm_nt, _operand(x), (w.values, w.scales), out, compiled_dims="nk") for w in weights]


def _cublas(x: Tensor, weights: list[Weight], dtype: torch.dtype) -> Calls:
    return [partial(torch.mm, x, w.dense(x.dtype).T, out_dtype=dtype) for w in weights]


def linear() -> Iterator[KernelCase]:
    for name, (width, depth) in LINEARS.items():
        copies = _copies(width, depth, fp8=True)
        for rows in ROWS:
            x, weights = inputs(rows, depth), copies if rows <= 256 else copies[:2]
            calls = [partial(dense.linear, x, w) for w in weights]
            libraries = {"deep_gemm": partial(_deep_gemm, x, weights)}
            libraries["cuBLAS in BF16"] = partial(_cublas, x.values, weights, torch.bfloat16)
            yield KernelCase(
                "linear", f"{name}, {rows} rows", calls, width * depth, 2 * rows * width * depth, libraries
            )


def logits() -> Iterator[KernelCase]:
    heads = _copies(VOCAB, HIDDEN, fp8=False)
    for rows in ROWS[:-1]:
        x, size = normal(rows, HIDDEN), heads[0].values.nbytes
        calls = [partial(dense.logits, x, head.values) for head in heads]
        libraries = {"cuBLAS": partial(_cublas, x, heads, torch.float32)}
        yield KernelCase("logits", f"{rows} rows", calls, size, 2 * rows * size, libraries)


def _torch_norm(terms: Tensor, residual: Tensor, norm: Norm) -> Calls:
    return [lambda: functional.rms_norm(terms.sum(1) + residual, [HIDDEN], norm.weight, norm.eps)] * 16


def add_norm() -> Iterator[KernelCase]:
    """On a token's experts, which in decode are still in L2."""
    for rows in ROWS:
        operands = normal(rows, TOP_K + 1, HIDDEN), normal(rows, HIDDEN), Norm(normal(HIDDEN), 1e-5)
        calls = [partial(dense.add_norm, *operands, True)] * 16
        size = operands[0].nbytes + 3.5 * operands[1].nbytes
        libraries = {"torch, not quantising": partial(_torch_norm, *operands)}
        yield KernelCase("add_norm", f"{rows} rows", calls, size, 0, libraries)


def _grouped(ids: Tensor, layers: list[Experts]) -> Calls:
    """A bound on any MoE built from deep_gemm: no routing, gathering, SiLU or quantising."""
    import deep_gemm

    tile = deep_gemm.get_mk_alignment_for_contiguous_layout()
    count = len(layers[0].down.values)
    visits = torch.cat([ids.flatten().bincount(minlength=count - 1), torch.tensor([len(ids)])])
    owners = torch.arange(count, dtype=torch.int32).repeat_interleave(-(-visits // tile) * tile)
    shapes = [w.values.shape[1:] for w in (layers[0].gate_up, layers[0].down)]
    operands = [(_operand(inputs(len(owners), k)), normal(len(owners), n)) for n, k in shapes]

    def gemms(experts: Experts) -> None:
        for (x, out), w in zip(operands, (experts.gate_up, experts.down), strict=True):
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, (w.values, w.scales), out, owners)

    return [partial(gemms, experts) for experts in layers]


def _moe_cases(routed: int) -> Iterator[KernelCase]:
    gate_up, down = (routed + 1, 2 * WIDTH, HIDDEN), (routed + 1, HIDDEN, WIDTH)
    layers = [Experts(weight(*gate_up, fp8=True), weight(*down, fp8=True)) for _ in range(2)]
    gates = [weight(routed, HIDDEN, fp8=False).values for _ in range(12)]
    expert_bytes = 3 * WIDTH * HIDDEN
    for routing, skew in ("even", 0.0), ("skewed", 0.1):
        every = [Router(gate, torch.randn(routed) * skew, TOP_K, 2.5) for gate in gates]
        for rows in MOE_ROWS:
            x, positions = inputs(rows, HIDDEN), torch.zeros(rows, dtype=torch.int32)
            routers = every if rows <= 256 else every[:2]
            chosen = [route(x.values, router)[0] for router in routers]
            size = sum(len(ids.unique()) + 1 for ids in chosen) / len(chosen) * expert_bytes + gates[0].nbytes
            calls = [partial(moe_kernels.moe, x, router, layers[i % 2], positions) for i, router in enumerate(routers)]
            compared = rows >= 256 and routed == ROUTED[0]
            libraries = {"deep_gemm's two GEMMs alone": partial(_grouped, chosen[0], layers)} if compared else {}
            name = f"{routed} experts, {routing}, {rows} rows"
            yield KernelCase("moe", name, calls, size, 2 * rows * (TOP_K + 1) * expert_bytes, libraries)


def moe() -> Iterator[KernelCase]:
    """With its router and a shared expert."""
    for routed in ROUTED:
        yield from _moe_cases(routed)


OPS = {"add_norm": add_norm, "linear": linear, "logits": logits, "moe": moe}
