"""Times the kernels that GLM-5.2-FP8 does not use, each at one rank's real shapes."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.kernels.timing import floor_us, replay_us
from braid.ops.deltanet import DeltaWeights, Recurrent
from braid.ops.mla import LatentCache
from braid.ops.moe import Router, route
from braid.ops.nvfp4 import Packed
from braid.ops.paged import Store
from braid.ops.step import Paging, locate
from braid.ops.tensors import FP8, Batch, Norm
from braid.ops.triton.deltanet import delta_net
from braid.ops.triton.dense_mla import dense_mla
from braid.ops.triton.nvfp4 import moe_nvfp4

Case = tuple[list[Callable[[], object]], float]  # Calls on distinct memory, and the bytes that one must move.
LAYERS = 4


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def batch_of(requests: int, rows: int, start: int) -> Batch:
    group, pages = min(rows, 16), (start + rows) // 64 + 1
    table = torch.randperm((requests + 1) * pages, device="cuda").int().view(-1, pages)
    slots = torch.arange(1, requests + 1, device="cuda").int().repeat_interleave(rows // group)
    positions = torch.arange(start, start + rows, device="cuda").int().repeat(requests)
    return locate(positions, 0, slots, Paging(table, torch.ones(32, device="cuda"), 0, 1))


def nvfp4_moe(rows: int, experts: int = 168, hidden: int = 6144, width: int = 512) -> Case:
    """A pruned GLM-5.2 at TP4, with its routing and without its shared expert."""

    def packed(lines: int, columns: int, matrices: int) -> Packed:
        words = torch.randint(-(2**15), 2**15, (experts, lines, columns // 4), dtype=torch.int16, device="cuda")
        scales = normal(experts, lines, columns // 16).abs().to(FP8)
        return Packed(words, scales, torch.full((experts, matrices), 0.01, device="cuda"))

    x, positions = normal(rows, hidden), torch.zeros(rows, dtype=torch.int32, device="cuda")
    router = Router(normal(experts, hidden) / 100, torch.zeros(experts, device="cuda"), 8, 2.5)
    layers = [(packed(2 * width, hidden, 2), packed(hidden, width, 1)) for _ in range(LAYERS)]
    size = len(route(x, router)[0].unique()) * 3 * hidden * width * 4.5 / 8 + router.weight.nbytes
    return [partial(moe_nvfp4, x, router, *layer, None, positions) for layer in layers], size


def gated_delta_net(requests: int, rows: int, key_heads: int = 16, heads: int = 32) -> Case:
    """Qwen3.5-35B-A3B at TP1."""
    channels, batch = (2 * key_heads + heads) * 128, batch_of(requests, rows, 1000)
    qkvz, ab = normal(requests * rows, 1, channels + heads * 128), normal(requests * rows, 1, 2 * heads).float()
    rate = torch.full((heads,), -0.1, device="cuda")
    weights = DeltaWeights(normal(4, channels), rate, rate, Norm(normal(128), 1e-6))
    states = [Recurrent.allocate((requests + 1,), key_heads, heads, 128, qkvz) for _ in range(2 * LAYERS)]
    for state in states:
        state.start.fill_(999)
    calls = [partial(delta_net, qkvz, ab, weights, state, batch, False) for state in states]
    return list(calls), 2 * states[0].matrix[1:].nbytes + qkvz.nbytes


def paged_mla(requests: int, rows: int, context: int, fp8: bool = False) -> Case:
    """DeepSeek-V3 at TP8."""
    batch, q = batch_of(requests, rows, context), normal(requests * rows, 16, 576)
    size = batch.page_table.numel() * 64

    def cache() -> LatentCache:
        latent = (
            Store(normal(size, 512).to(FP8), torch.ones(size, device="cuda")) if fp8 else Store(normal(size, 512), None)
        )
        return LatentCache(latent, Store(normal(size, 64), None))

    return [partial(dense_mla, q, cache(), batch, 0.1) for _ in range(LAYERS)], requests * context * (
        644 if fp8 else 1152
    )


CASES: list[tuple[Callable[..., Case], tuple[int, ...]]] = [
    *((nvfp4_moe, (rows,)) for rows in (4, 16, 64, 256, 8192)),
    *((gated_delta_net, sizes) for sizes in ((1, 4), (16, 1), (16, 4), (64, 4), (1, 8192))),
    *((paged_mla, (*sizes, fp8)) for fp8 in (False, True) for sizes in ((1, 4, 32768), (16, 1, 32768), (16, 4, 32768))),
    (paged_mla, (1, 2048, 8192)),
]

if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for case, sizes in CASES:
        calls, size = case(*sizes)
        time = replay_us(calls)
        print(f"{case.__name__}{sizes}: {time:.1f} us, {floor_us(size) / time:.0%} of bandwidth", flush=True)
