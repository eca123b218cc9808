"""Times the dense ops and the MoE at the shapes of one rank of GLM-5.2-FP8 at TP8.

Run `python -m benchmarks.kernels.gemm` on a Hopper GPU. The floor is the time to read the weights that the op touches.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from benchmarks.kernels.timing import floor_us, replay_us
from braid.ops.moe import Experts, Router, route
from braid.ops.tensors import BLOCK, FP8, Activation, Norm, Weight, activation
from braid.ops.triton import dense
from braid.ops.triton.moe import moe

HIDDEN, ROUTED, WIDTH, TOP_K = 6144, 256, 256, 8
ROWS = (1, 4, 16, 64, 256, 8192)
LINEARS = {
    "qkv_a": (2624, HIDDEN, True),
    "q_b": (2048, 2048, True),
    "o_proj": (HIDDEN, 2048, True),
    "head weights": (32, HIDDEN, False),
    "eh_proj": (HIDDEN, 2 * HIDDEN, False),
}
CYCLED_BYTES = 200 << 20  # Several times L2.


def weight(*shape: int, fp8: bool) -> Weight:
    values = torch.randn(shape, dtype=torch.bfloat16)
    if not fp8:
        return Weight(values / shape[-1] ** 0.5)
    blocks = *shape[:-2], -(-shape[-2] // BLOCK), shape[-1] // BLOCK
    return Weight((values * 64).to(FP8), torch.full(blocks, 1 / 64 / shape[-1] ** 0.5))


def copies(width: int, depth: int, fp8: bool) -> list[Weight]:
    count = CYCLED_BYTES // (width * depth * (1 if fp8 else 2))
    return [weight(width, depth, fp8=fp8) for _ in range(min(max(count, 2), 48))]


def inputs(rows: int, width: int) -> Activation:
    return activation(torch.randn(rows, width, dtype=torch.bfloat16), fp8=True)


def report(name: str, rows: int, calls: Sequence[Callable[[], object]], size: float) -> None:
    time = replay_us(calls if rows <= 256 else calls[:2])
    print(f"{name:14}{rows:6} rows{time:10.1f} us{floor_us(size) / time:7.0%} of floor", flush=True)


def time_moe() -> None:
    layers = [
        Experts(weight(ROUTED + 1, 2 * WIDTH, HIDDEN, fp8=True), weight(ROUTED + 1, HIDDEN, WIDTH, fp8=True))
        for _ in range(2)
    ]
    gates = [weight(ROUTED, HIDDEN, fp8=False).values for _ in range(12)]
    for name, skew in (("moe, even", 0.0), ("moe, skewed", 0.1)):
        routers = [Router(gate, torch.randn(ROUTED) * skew, TOP_K, 2.5) for gate in gates]
        for rows in ROWS:
            x, positions = inputs(rows, HIDDEN), torch.zeros(rows, dtype=torch.int32)
            touched = sum(len(route(x.values, router)[0].unique()) + 1 for router in routers) / len(routers)
            calls = [partial(moe, x, router, layers[i % 2], positions) for i, router in enumerate(routers)]
            report(name, rows, calls, touched * 3 * WIDTH * HIDDEN + gates[0].nbytes)


def time_dense() -> None:
    for name, (width, depth, fp8) in LINEARS.items():
        weights = copies(width, depth, fp8)
        for rows in ROWS:
            x = inputs(rows, depth)
            report(name, rows, [partial(dense.linear, x, w) for w in weights], weights[0].values.nbytes)
    heads = [w.values for w in copies(19360, HIDDEN, fp8=False)]
    mlps = list(zip(copies(3072, HIDDEN, fp8=True), copies(HIDDEN, 1536, fp8=True), strict=False))
    norm = Norm(torch.ones(HIDDEN, dtype=torch.bfloat16), 1e-5)
    for rows in ROWS:
        x, terms = inputs(rows, HIDDEN), torch.randn(rows, TOP_K + 1, HIDDEN, dtype=torch.bfloat16)
        if rows <= 256:
            report("logits", rows, [partial(dense.logits, x.values, head) for head in heads], heads[0].nbytes)
        report("mlp", rows, [partial(dense.mlp, x, *pair) for pair in mlps], 3 * 1536 * HIDDEN)
        moved = terms.nbytes + 3.5 * x.values.nbytes  # No weights here: the terms, the residual and the outputs.
        report("add_norm", rows, [partial(dense.add_norm, terms, x.values, norm, True)] * 16, moved)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    time_moe()
    time_dense()
