"""The kernels that GLM-5.2-FP8 does not use. No library is timed beside either."""

from collections.abc import Iterator
from functools import partial

import torch

from braid.cli.kernels.inputs import normal
from braid.cli.kernels.timing import KernelCase
from braid.config import PREFILL_GROUP
from braid.ops.deltanet import KEPT, DeltaWeights, Recurrent
from braid.ops.kernels import deltanet, nvfp4
from braid.ops.moe import Router, route
from braid.ops.nvfp4 import Packed
from braid.ops.step import Paging, locate
from braid.ops.tensors import FP8, Batch, Norm

NVFP4_ROWS = 4, 16, 64, 128, 256, 512, 8192


def moe_nvfp4(experts: int = 168, hidden: int = 6144, width: int = 512) -> Iterator[KernelCase]:
    """A pruned GLM-5.2 at TP4, with its routing and without its shared expert."""

    def packed(lines: int, columns: int, matrices: int) -> Packed:
        words = torch.randint(-(2**15), 2**15, (experts, lines, columns // 4), dtype=torch.int16)
        scales = normal(experts, lines, columns // 16).abs().to(FP8)
        return Packed(words, scales, torch.full((experts, matrices), 0.01))

    router = Router(normal(experts, hidden, scale=0.01), torch.zeros(experts), 8, 2.5)
    layers = [(packed(2 * width, hidden, 2), packed(hidden, width, 1)) for _ in range(2)] * 2
    for rows in NVFP4_ROWS:
        x, positions, each = normal(rows, hidden), torch.zeros(rows, dtype=torch.int32), 3 * hidden * width
        size = len(route(x, router)[0].unique()) * each * 4.5 / 8 + router.weight.nbytes
        calls = [partial(nvfp4.moe_nvfp4, x, router, *layer, None, positions) for layer in layers]
        yield KernelCase("moe_nvfp4", f"{rows} rows", calls, size, 4 * rows * router.top_k * each)


def _recurrent_case(requests: int, rows: int, key_heads: int = 16, heads: int = 32) -> KernelCase:
    """Each decode pass keeps all its rows. A matrix is read in every pass, and written in one of a cycle."""
    group, channels, rate = min(rows, PREFILL_GROUP), (2 * key_heads + heads) * 128, torch.full((heads,), -0.1)
    qkvz, ab = normal(requests * rows, 1, channels + heads * 128), normal(requests * rows, 1, 2 * heads).float()
    weights, passes = DeltaWeights(normal(4, channels), rate, rate, Norm(normal(128), 1e-6)), KEPT // group
    states = Recurrent.allocate((8, requests + 1), key_heads, heads, 128, qkvz)
    states.matrix.normal_()
    slots = torch.arange(requests + 1, dtype=torch.int32)
    starts = KEPT - group * (1 + slots % passes)  # Requests take turns to write.
    paging = Paging(slots.new_zeros(requests + 1, rows + KEPT), torch.ones(1), 0, 1)
    positions = torch.arange(rows, dtype=torch.int32).repeat(requests)

    def call(layer: int, batch: Batch, first: bool) -> None:
        if first:
            states.start.copy_(starts[:, None])
        deltanet.delta_net(qkvz, ab, weights, Recurrent(*(x[layer] for x in states)), batch, False)

    owners = slots[1:].repeat_interleave(rows // group)
    batches = [locate(positions, KEPT + n * rows, owners, paging) for n in range(passes)]
    calls = [partial(call, layer, batch, n == layer == 0) for n, batch in enumerate(batches) for layer in range(8)]
    size = (1 + 1 / passes) * states.matrix[0, 1:].nbytes + qkvz.nbytes
    return KernelCase("delta_net", f"{requests} x {rows} rows", calls, size)


def delta_net() -> Iterator[KernelCase]:
    """Qwen3.5-35B-A3B at TP1."""
    return (_recurrent_case(*sizes) for sizes in ((1, 4), (16, 1), (16, 4), (64, 1), (64, 4), (1, 8192)))


OPS = {"moe_nvfp4": moe_nvfp4, "delta_net": delta_net}
