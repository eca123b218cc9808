"""Time the attention kernels at one TP8 rank's shapes: `python -m benchmarks.kernels.attention`.

The floor is the time to move each op's bytes from memory once. Sparse rows that share keys find them in L2, and
so can beat it. GQA's prefill is bound by arithmetic, so its floor says little.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.kernels.timing import floor_us, replay_us
from braid.config import PAGE_TOKENS
from braid.ops.gqa import KVCache
from braid.ops.mla import LatentCache
from braid.ops.paged import Store
from braid.ops.step import Paging, locate
from braid.ops.tensors import FP8, Batch, Norm, Selection
from braid.ops.triton import gqa, mla, paged
from braid.ops.triton.launch import compiling

BF16 = torch.bfloat16
POOL = 2**21  # Cache rows. Each request of each call has its own, until they wrap around.
TOP_K = 2048
Calls = list[Callable[[], object]]


def normal(*shape: int, dtype: torch.dtype = BF16, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device="cuda", dtype=BF16) * scale).to(dtype)


@cache
def store(name: str, dtype: torch.dtype, *shape: int) -> Store:
    if dtype != FP8:
        return Store(normal(POOL, *shape), None)
    return Store(normal(POOL, *shape, dtype=FP8, scale=50), torch.full((POOL, *shape[:-1]), 0.02, device="cuda"))


@cache
def batch(requests: int, length: int, context: int, call: int) -> Batch:
    """The last `length` rows of each request. Slot 0 is padding."""
    pages = torch.arange((requests + 1) * context // PAGE_TOKENS, device="cuda", dtype=torch.int32)
    table = ((pages + call * len(pages)) % (POOL // PAGE_TOKENS)).view(requests + 1, -1)
    positions = torch.arange(context - length, context, device="cuda", dtype=torch.int32).repeat(requests)
    slots = torch.arange(1, requests + 1, device="cuda", dtype=torch.int32).repeat_interleave(max(1, length // 16))
    return locate(positions, 0, slots, Paging(table, torch.rand(32, device="cuda"), 0, 1))


@cache
def selection(requests: int, length: int, context: int, call: int) -> Selection:
    """One key at random from each of TOP_K stretches of the context, so rows share less than real ones do."""
    stretch, rows = context // TOP_K, requests * length
    keys = torch.arange(TOP_K, device="cuda") * stretch + torch.randint(stretch, (rows, TOP_K), device="cuda")
    firsts = (torch.arange(rows, device="cuda") // length + call * requests) * context
    return Selection(((firsts[:, None] + keys) % POOL).int(), torch.full_like(firsts, TOP_K).int())


@cache
def weights(heads: int, call: int) -> tuple[Tensor, Tensor]:
    return normal(heads, 512, 192, scale=0.07), normal(heads, 256, 512, scale=0.04)


def mla_ops(requests: int, length: int, context: int, kv: torch.dtype, heads: int = 8) -> dict[str, tuple[Calls, int]]:
    """Each op's calls and bytes, and those of all four in a chain."""
    rows, calls = requests * length, range(40 if requests * length <= 64 else 8 if length < 512 else 2)
    parts = 4 if rows <= 64 else 2 if rows <= 256 else 1
    fused, q = normal(rows, 2 * parts - (parts == 1), 2624), normal(rows, parts, heads * 256, scale=0.5)
    norms = Norm(normal(2048), 1e-5), Norm(normal(512), 1e-5)
    latents = LatentCache(store("latent", kv, 512), store("rope", BF16, 64))
    batches, chosen = ([make(requests, length, context, i) for i in calls] for make in (batch, selection))
    absorb, expand = zip(*(weights(heads, i) for i in calls), strict=True)
    query = normal(rows, heads, 576)
    attended = mla.sparse_mla(query, latents, chosen[0], 1 / 16)

    def write(i: int) -> None:
        mla.mla_latents(fused[..., :2048], fused[..., 2048:], *norms, latents, batches[i], True)

    def chain(i: int) -> None:
        write(i)
        mla.mla_output(
            mla.sparse_mla(mla.mla_query(q, absorb[i], batches[i]), latents, chosen[i], 1 / 16), expand[i], True
        )

    entry = 644 if kv == FP8 else 1152
    ops: dict[str, tuple[Callable[[int], object], int]] = {
        "mla_latents": (write, fused.nbytes + rows * (3 * 2048 + entry)),
        "mla_query": (lambda i: mla.mla_query(q, absorb[i], batches[i]), q.nbytes + absorb[0].nbytes + query.nbytes),
        "sparse_mla": (lambda i: mla.sparse_mla(query, latents, chosen[i], 1 / 16), rows * TOP_K * entry),
        "mla_output": (lambda i: mla.mla_output(attended, expand[i], True), expand[0].nbytes + rows * heads * 1792),
    }
    ops["all four"] = chain, sum(size for _, size in ops.values())
    return {name: ([partial(op, i) for i in calls], size) for name, (op, size) in ops.items()}


def gqa_ops(
    requests: int, length: int, context: int, kv: torch.dtype, heads: int = 12, kv_heads: int = 1
) -> dict[str, tuple[Calls, int]]:
    """The defaults are one TP8 rank of GLM-4.7."""
    pool = KVCache(store("keys", kv, kv_heads, 128), store("values", kv, kv_heads, 128))
    q = normal(requests * length, heads, 128)

    def attend(rows: Batch) -> None:
        paged.merge_heads(gqa.gqa(q, pool, rows, 128**-0.5), BF16, True)

    calls: Calls = [partial(attend, batch(requests, length, context, i)) for i in range(16 if length < 512 else 2)]
    return {"gqa + merge_heads": (calls, requests * context * kv_heads * 2 * (132 if kv == FP8 else 256))}


def main() -> None:
    shapes = [(1, 4, 32768), (4, 4, 32768), (16, 4, 32768), (64, 4, 8192), (1, 8192, 32768), (1, 8192, 131072)]
    cases = [(ops, *shape, kv) for ops in (mla_ops, gqa_ops) for kv in (FP8, BF16) for shape in shapes]
    with compiling():
        for ops, *case in cases:
            for calls, _ in ops(*case).values():
                calls[0]()
    for ops, requests, length, context, kv in cases:
        for name, (calls, size) in ops(requests, length, context, kv).items():
            time = replay_us(calls)
            case = f"{requests} x {length} rows at {context // 1024}k, {'FP8' if kv == FP8 else 'BF16'} KV"
            print(f"{name:18} {case:32} {time:8.1f} us {floor_us(size) / time:5.0%} of floor", flush=True)


if __name__ == "__main__":
    main()
