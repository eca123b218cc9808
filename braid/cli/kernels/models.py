"""The kernels that GLM-5.2-FP8 does not use. No library is timed beside them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from braid.cli.kernels.inputs import normal
from braid.cli.kernels.timing import KernelCase
from braid.config import PREFILL_GROUP
from braid.ops.deltanet import CHUNK, DeltaWeights, Recurrent
from braid.ops.kda import KDAWeights
from braid.ops.kernels import deltanet, kda, nvfp4, streams
from braid.ops.moe import Router, route
from braid.ops.nvfp4 import Packed
from braid.ops.step import Paging, locate
from braid.ops.streams import MixWeights
from braid.ops.tensors import FP8, Batch, Norm

NVFP4_ROWS = 4, 16, 64, 128, 256, 512, 8192
RECURRENT_BATCHES = (1, 4), (16, 1), (16, 4), (64, 1), (64, 4), (1, 8192)  # Requests, and the rows of each.
LAYERS = 8


def moe_nvfp4(experts: int = 168, hidden: int = 6144, width: int = 512) -> Iterator[KernelCase]:
    """A pruned GLM-5.2 at TP4, with its routing and without its shared expert."""

    def packed(lines: int, columns: int, matrices: int) -> Packed:
        words = torch.randint(-(2**15), 2**15, (experts, lines, columns // 4), dtype=torch.int16)
        scales = normal(experts, lines, columns // 16).abs().to(FP8)
        return Packed(words, scales, torch.full((experts, matrices), 0.01))

    router = Router(normal(experts, hidden, scale=0.01), torch.zeros(experts), 8, 2.5)
    layers = [(packed(2 * width, hidden, 2), packed(hidden, width, 1)) for _ in range(2)] * 2
    for rows in NVFP4_ROWS:
        x = normal(rows, hidden)
        positions = torch.zeros(rows, dtype=torch.int32)
        each = 3 * hidden * width
        size = len(route(x, router)[0].unique()) * each * 4.5 / 8 + router.weight.nbytes
        calls = [partial(nvfp4.moe_nvfp4, x, router, *layer, None, positions) for layer in layers]
        yield KernelCase("moe_nvfp4", f"{rows} rows", calls, size, 4 * rows * router.top_k * each)


def _recurrent_case(op: Callable[..., object], inputs: Tensor, states: Recurrent, *operands: object) -> KernelCase:
    """Each decode pass keeps all its rows. A matrix is read in every pass, and written in one of a cycle."""
    requests = states.start.shape[1] - 1
    rows = len(inputs) // requests
    group = min(rows, PREFILL_GROUP)
    passes = CHUNK // group
    states.matrix.normal_()
    slots = torch.arange(requests + 1, dtype=torch.int32)
    starts = CHUNK - group * (1 + slots % passes)  # Requests take turns to write.
    paging = Paging(slots.new_zeros(requests + 1, rows + CHUNK), torch.ones(1), 0, 1)
    positions = torch.arange(rows, dtype=torch.int32).repeat(requests)

    def call(layer: int, batch: Batch, first: bool) -> None:
        if first:
            states.start.copy_(starts[:, None])
        op(inputs, *operands, Recurrent(*(x[layer] for x in states)), batch, False)

    owners = slots[1:].repeat_interleave(rows // group)
    batches = [locate(positions, CHUNK + n * rows, owners, paging) for n in range(passes)]
    calls = [partial(call, layer, batch, n == layer == 0) for n, batch in enumerate(batches) for layer in range(LAYERS)]
    size = (1 + 1 / passes) * states.matrix[0, 1:].nbytes + inputs.nbytes
    return KernelCase(op.__name__, f"{requests} x {rows} rows", calls, size)


def delta_net(key_heads: int = 16, heads: int = 32) -> Iterator[KernelCase]:
    """Qwen3.5-35B-A3B at TP1."""
    channels, rate = (2 * key_heads + heads) * 128, torch.full((heads,), -0.1)
    weights = DeltaWeights(normal(4, channels), rate, rate, Norm(normal(128), 1e-6))
    for requests, rows in RECURRENT_BATCHES:
        qkvz = normal(requests * rows, 1, channels + heads * 128)
        ab = normal(requests * rows, 1, 2 * heads).float()
        states = Recurrent.allocate((LAYERS, requests + 1), key_heads, heads, 128, qkvz)
        yield _recurrent_case(deltanet.delta_net, qkvz, states, ab, weights)


def kimi_delta(heads: int = 16) -> Iterator[KernelCase]:
    """GLM-5.3-Flash at TP4."""
    width = heads * 128
    taps, up = normal(4, 3 * width), normal(2 * width, 128, scale=0.05)
    weights = KDAWeights(taps, up, torch.ones(heads), torch.zeros(width), -5.0, Norm(normal(128), 1e-5))
    for requests, rows in RECURRENT_BATCHES:
        qkv = normal(requests * rows, 1, 3 * width)
        gates = normal(requests * rows, 1, 2 * 128 + heads)
        states = Recurrent.allocate((LAYERS, requests + 1), heads, heads, 128, qkv, channel_decays=True)
        yield _recurrent_case(kda.kimi_delta, qkv, states, gates, weights)


def read_streams(count: int = 4, hidden: int = 4096) -> Iterator[KernelCase]:
    """GLM-5.3-Flash's 90 sublayers. They read the same streams, which stay in L2 if they fit, as they do in a step."""
    outputs, norm = count * (2 + count), Norm(normal(hidden), 1e-5)
    projections = normal(90, outputs, count * hidden, scale=0.01)
    layers = [MixWeights(each, torch.zeros(outputs), torch.ones(3), 1e-6, 20) for each in projections]
    for rows in (4, 64, 256, 8192):
        x = normal(rows, count, hidden)
        calls = [partial(streams.read_streams, x, weights, norm, True) for weights in layers]
        yield KernelCase("read_streams", f"{rows} rows", calls, x.nbytes + projections[0].nbytes + 3 * rows * hidden)


OPS = {"moe_nvfp4": moe_nvfp4, "delta_net": delta_net, "kimi_delta": kimi_delta, "read_streams": read_streams}
