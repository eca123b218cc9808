"""The block-FP8 GEMM for more than 32 rows, in Gluon, which has no interpreter.

One producer warp fills a ring of tiles in shared memory. Two consumer warpgroups multiply them, each at its own pace,
so that one scales its last block while the other has the tensor cores. They divide a tile's rows between them, or its
channels if it has only the rows of one `wgmma`.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from braid.ops.kernels.launch import SMS, launch, release, wait
from braid.ops.kernels.tiles import BLOCK
from braid.ops.tensors import Terms, Weight

MMA_ROWS = gl.constexpr(64)  # The rows of one `wgmma`.


class Tile(NamedTuple):
    stages: int
    registers: int  # For each thread, before the producer gives most of its own to the consumers.
    block_us: float  # What an H200 takes for one block of the inner dimension.


# By a tile's rows. The shortest has few stages, so that it fits beside its predecessor and can fetch weights early.
TILES = {64: Tile(4, 80, 0.3), 128: Tile(4, 120, 0.43), 256: Tile(3, 168, 0.74)}


@gluon.jit
def _place(tile: gl.tensor, sizes: gl.tuple, ROWS: gl.constexpr) -> gl.tuple:
    """A tile's first row, first channel and part, and its range of blocks."""
    _, across, parts, blocks, _ = sizes
    part = tile // across % parts
    start, stop = part * blocks // parts, (part + 1) * blocks // parts
    return tile // (across * parts) * ROWS, tile % across * BLOCK, part, start, stop


@gluon.jit
def _producer(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple) -> None:
    """Before it waits, it reads the first stages' weights."""
    x, x_scales, w = sources
    tiles, _, _, _, rows = sizes
    xs, scales, ws, full, free = ring
    STAGES: gl.constexpr = xs.shape[0]
    ROWS: gl.constexpr = xs.shape[1]
    BYTES: gl.constexpr = (ROWS + BLOCK) * BLOCK + 4 * ROWS
    _, first, _, start, stop = _place(gl.program_id(0), sizes, ROWS)
    early = gl.minimum(stop - start, STAGES)
    for i in range(early):
        mbarrier.expect(full.index(i), BYTES)
        tma.async_copy_global_to_shared(w, [first, (start + i) * BLOCK], full.index(i), ws.index(i))
    wait()  # For the warpgroups too, which write nothing until they are fed.
    gl.inline_asm_elementwise("fence.proxy.async;", "=r", [], gl.int32, False, 1)  # TMA sees x too.
    n = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, first, _, start, stop = _place(tile, sizes, ROWS)
        for k in range(start, stop):
            stage = n % STAGES
            mbarrier.wait(free.index(stage), n // STAGES & 1 ^ 1)
            done = full.index(stage)
            mbarrier.expect(done, BYTES, n >= early)
            tma.async_copy_global_to_shared(w, [first, k * BLOCK], done, ws.index(stage), n >= early)
            tma.async_copy_global_to_shared(x, [top, k * BLOCK], done, xs.index(stage))
            tma.async_copy_global_to_shared(x_scales, [k * rows + top], done, scales.index(n % (2 * STAGES)))
            n += 1


@gluon.jit
def _consumer(w_scales: gl.tensor, out: gl.tensor, ring: gl.tuple, sizes: gl.tuple, WARPGROUP: gl.constexpr) -> None:
    tiles, _, _, blocks, _ = sizes
    xs, scales, ws, full, free = ring
    STAGES: gl.constexpr = xs.shape[0]
    ROWS: gl.constexpr = xs.shape[1]
    # This warpgroup's share of a tile is MMAS times MMA_ROWS rows, by CHANNELS.
    CHANNELS: gl.constexpr = out.block_shape[2]
    MMAS: gl.constexpr = ROWS * BLOCK // 2 // (MMA_ROWS * CHANNELS)
    OWN_ROW: gl.constexpr = WARPGROUP * MMAS * MMA_ROWS % ROWS
    OWN_CHANNEL: gl.constexpr = WARPGROUP * CHANNELS % BLOCK
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHANNELS, 32])
    zero = gl.zeros([MMA_ROWS, CHANNELS], gl.float32, LAYOUT)
    staged = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout)
    n = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, first, part, start, stop = _place(tile, sizes, ROWS)
        totals: gl.tuple = (zero,) * MMAS
        factors = w_scales + first // BLOCK * blocks
        factor = gl.load(factors + start)
        later = factors + gl.minimum(start + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), stop - 1)
        gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [later.to(gl.int64)], gl.int32, False, 1)
        for k in range(start, stop):
            stage = n % STAGES
            sums: gl.tuple = ()
            for i in gl.static_range(MMAS):
                # A second wait, and the empty asm, keep ptxas from overlapping two MMAs, which would spill.
                mbarrier.wait(full.index(stage), n // STAGES & 1)
                x = xs.index(stage).slice(OWN_ROW + i * MMA_ROWS, MMA_ROWS)
                w = ws.index(stage).slice(OWN_CHANNEL, CHANNELS).permute((1, 0))
                partial = hopper.warpgroup_mma(x, w, zero, use_acc=False, is_async=True)
                own = scales.index(n % (2 * STAGES)).slice(OWN_ROW + i * MMA_ROWS, MMA_ROWS)
                scale = own.load(gl.SliceLayout(1, LAYOUT)) * factor
                partial = hopper.warpgroup_mma_wait(0, [partial])
                if i == MMAS - 1:
                    gl.thread_barrier()
                    mbarrier.arrive(free.index(stage))
                    factor = gl.load(factors + gl.minimum(k + 1, stop - 1))
                total = totals[i] + partial * scale[:, None]
                if i < MMAS - 1:
                    total = gl.inline_asm_elementwise("", "=f,0", [total], gl.float32, False, 1)
                sums += (total,)
            totals = sums
            n += 1
        for i in gl.static_range(MMAS):
            result = totals[i].to(out.dtype).reshape(MMA_ROWS, 1, CHANNELS)
            tma.store_wait(0)
            gl.thread_barrier()
            staged.store(result)
            hopper.fence_async_shared()
            gl.thread_barrier()
            tma.async_copy_shared_to_global(out, [top + OWN_ROW + i * MMA_ROWS, part, first + OWN_CHANNEL], staged)
    # `store_wait` says only that the copies have been read. The successor needs them written.
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _buffers(source: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit(do_not_specialize=["tiles", "across", "parts", "blocks", "rows"])
def _wide_gemm(
    x: gl.tensor,
    x_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    out: gl.tensor,
    tiles: gl.tensor,
    across: gl.tensor,
    parts: gl.tensor,
    blocks: gl.tensor,
    rows: gl.tensor,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    release()
    sources, sizes = (x, x_scales, w), (tiles, across, parts, blocks, rows)
    ring: gl.tuple = ()
    for i in gl.static_range(3):
        # A load of scales may still be queued when its stage is freed, so scales get twice as many buffers.
        ring += (_buffers(sources[i], STAGES * (1 + i % 2)),)
    for i in gl.static_range(2):  # A stage is full once its copies land, and free once both warpgroups are done.
        ring += (gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),)
        for stage in gl.static_range(STAGES):
            mbarrier.init(ring[3 + i].index(stage), 2 if i else 1)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (w_scales, out, ring, sizes, gl.constexpr(0))),
            (_consumer, (w_scales, out, ring, sizes, gl.constexpr(1))),
            (_producer, (sources, ring, sizes)),
        ],
        [4, 1],
        [REGISTERS, 40],
    )


def _tiled(x: Tensor, *tile: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128 if len(tile) > 1 else 0, 8 * x.element_size(), len(tile))
    return TensorDescriptor.from_tensor(x, list(tile), layout)


@functools.cache
def _cut(rows: int, width: int, blocks: int, max_parts: int) -> tuple[int, int]:
    """The rows of a tile and the parts that should finish soonest."""

    def microseconds(cut: tuple[int, int]) -> float:
        height, parts = cut
        waves = triton.cdiv(triton.cdiv(rows, height) * triton.cdiv(width, BLOCK.value) * parts, SMS)
        # Storing a tile takes as long as 1.7 blocks, and each part is written here and read by the next kernel.
        return waves * (triton.cdiv(blocks, parts) + 1.7) * TILES[height].block_us + parts * rows * width * 1e-6

    return min(((h, parts) for h in TILES for parts in range(1, min(max_parts, blocks) + 1)), key=microseconds)


def wide_gemm(codes: Tensor, scales: Tensor, weight: Weight, dtype: torch.dtype, max_parts: int) -> Terms:
    """TMA needs rows in fours and channels in eights."""
    rows, width, block = len(codes), len(weight.values), BLOCK.value
    height, parts = _cut(rows, width, len(scales), max_parts)
    tile = TILES[height]
    across = triton.cdiv(width, block)
    out = codes.new_empty(rows, parts, width, dtype=dtype)
    tiles = triton.cdiv(rows, height) * across * parts
    operands = _tiled(codes, height, block), _tiled(scales.view(-1), height), _tiled(weight.values, block, block)
    out_tiles = _tiled(out, MMA_ROWS.value, 1, block // 2 if height == MMA_ROWS.value else block)
    arguments = *operands, weight.scales, out_tiles, tiles, across, parts, len(scales), rows
    consumer_registers = (3 * tile.registers - 40) // 16 * 8  # The producer's warpgroup gives up all but 40.
    launch(_wide_gemm, (min(tiles, SMS),), *arguments, tile.stages, consumer_registers, maxnreg=tile.registers)
    return out
