"""The indexer's ops at GLM-5.2's shapes. Run as `python -m benchmarks.kernels.indexer`."""

from functools import partial

import torch

from benchmarks.kernels.timing import floor_us, replay_us
from braid.config import PAGE_TOKENS
from braid.ops.paged import Store
from braid.ops.step import Paging, locate
from braid.ops.tensors import FP8, Batch, Norm
from braid.ops.triton import indexer
from braid.ops.triton.launch import compiling

HEADS, DIM, ROPE, TOP_K, MAX_LEN = 32, 128, 64, 2048, 135168
FP8_RATE = 1.5e15  # FLOP a second: about what a large FP8 product reaches on an H100 or H200.
POOL_PAGES = 1 << 15  # 277 MB of keys, far more than L2 holds.
DECODE = [(1, 4, 32768), (1, 1, 32768), (1, 6, 32768), (4, 4, 32768), (4, 4, 131072), (16, 4, 32768), (64, 4, 8192)]
PREFILL = [(512, 32768), (8192, 8192), (8192, 32768), (8192, 131072)]


def random_cache() -> Store:
    keys = torch.randn(POOL_PAGES * PAGE_TOKENS, DIM, dtype=torch.bfloat16) * 100
    return Store(keys.clamp(-448, 448).to(FP8), 1 + torch.rand(len(keys)) / 4)


def random_batch(requests: int, rows: int, context: int, group: int, max_len: int = MAX_LEN, shards: int = 1) -> Batch:
    """Each request's last `rows` positions of `context`."""
    table = torch.randint(POOL_PAGES, (1 + requests, max_len // PAGE_TOKENS // shards), dtype=torch.int32)
    positions = torch.arange(context - rows, context, dtype=torch.int32).repeat(requests)
    slots = torch.arange(1, 1 + requests, dtype=torch.int32).repeat_interleave(rows // group)
    return locate(positions, 0, slots, Paging(table, torch.rand(ROPE // 2), 0, shards))


def query_op(rows: int, cache: Store) -> partial:
    """`index_query` on random projections, given all but the batch."""
    parts = 4 if rows <= 256 else 1
    q, k, weights = (torch.randn(rows, parts, width, dtype=torch.bfloat16) for width in (HEADS * DIM, DIM, HEADS))
    norm = Norm(torch.ones(DIM, dtype=torch.bfloat16), 1e-6, torch.zeros(DIM, dtype=torch.bfloat16))
    return partial(indexer.index_query, q, k, weights, norm, cache, interleaved=True)


def report(name: str, batches: list[Batch], cache: Store, keys: int) -> None:
    make_query = query_op(len(batches[0].visible), cache)

    def layer(batch: Batch) -> None:
        indexer.index_select(make_query(batch), cache, batch, TOP_K)

    with compiling():
        layer(batches[0])
    query, both = (replay_us([partial(op, batch) for batch in batches], 5) for op in (make_query, layer))
    visible = batches[0].visible
    flop = 2 * HEADS * DIM * int(visible[visible > TOP_K].sum())
    floor = max(floor_us(keys * (DIM + 4)), flop / FP8_RATE * 1e6)
    print(
        f"{name:28} index_query {query:6.1f} us   with index_select {both:8.1f} us"
        f"   {floor / both:4.0%} of floor   {flop / both / 1e6:5.0f} TFLOP/s"
    )


def report_shards(requests: int, context: int, shards: int, cache: Store) -> None:
    batches = [random_batch(requests, 4, context, 4, shards=shards) for _ in range(16)]
    query = query_op(4 * requests, cache)(batches[0])
    calls = [partial(indexer.index_candidates, query, cache, batch, TOP_K) for batch in batches]
    gathered = torch.stack([call() for call in calls[:shards]])
    gathered[:, :, 1] += torch.arange(shards, dtype=torch.int32)[:, None, None]
    merge = replay_us([partial(indexer.index_merge, gathered, batches[0])] * 16)
    name = f"DCP {shards}, {requests} x 4 at {context}"
    print(f"{name:28} index_candidates {replay_us(calls):6.1f} us   index_merge {merge:6.1f} us")


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    cache = random_cache()
    for requests, group, context in DECODE:
        batches = [random_batch(requests, group, context, group) for _ in range(24)]
        report(f"decode {requests} x {group} at {context}", batches, cache, requests * context)
    for rows, context in PREFILL:
        report(f"prefill {rows} to {context}", [random_batch(1, rows, context, 16)], cache, context)
    report("the same to 8192, 1M table", [random_batch(1, 8192, 8192, 16, max_len=1 << 20)], cache, 8192)
    for requests, shards in (4, 2), (4, 8), (64, 8):
        report_shards(requests, 131072, shards, cache)


if __name__ == "__main__":
    main()
