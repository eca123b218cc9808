"""The GEMMs of NVFP4 experts in portable Triton: what `nvfp4.cu` is for Hopper. It reads the same packed weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from braid.ops import nvfp4
from braid.ops.kernels.experts import find_tile, tile_visits
from braid.ops.kernels.launch import launch, release, wait
from braid.ops.kernels.tiles import widen_fp8
from braid.ops.kernels.visits import Visits
from braid.ops.nvfp4 import Packed

STEP = tl.constexpr(nvfp4.STEP)
# For each of a code's four bits: its places in the four pairs of a word, as hexadecimal digits.
PLACES = tl.constexpr(tuple(sum(nvfp4.PLACES[4 * pair + bit] << 4 * pair for pair in range(4)) for bit in range(4)))


def tile_rows(visits: int, experts: int) -> int:
    return 16 if visits <= 14 * experts else 64


@triton.jit
def _load_weights(
    words: tl.tensor, scales: tl.tensor, first_channel: tl.tensor, first_column: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """STEP x STEP weights of the stacked matrices, in float16, without their matrix's factor."""
    channel = first_channel + tl.arange(0, STEP)[:, None]
    word = tl.arange(0, STEP // 8)[None, :]
    patch = channel // 16 * (DEPTH // STEP) + first_column // STEP
    group = ((patch * 8 + channel % 16 // 2) * 4 + word // 2) * 2 + channel % 2
    packed = tl.load(words + 2 * group + word % 2)[:, :, None]
    scale = widen_fp8(tl.load(scales + group)).to(tl.float16)[:, :, None]

    code = tl.arange(0, 8)[None, None, :]
    bits = tl.zeros((STEP, STEP // 8, 8), tl.int32)
    for bit in tl.static_range(4):
        place = ((PLACES[bit] >> code // 2 * 4) & 15) + code % 2 * 16
        bits |= ((packed >> place) & 1) << (15 if bit == 3 else 9 + bit)
    values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 2.0**14  # Those bits are 2 ** -14 of the code's value.
    return (values * scale).reshape(STEP, STEP)


@triton.jit(do_not_specialize=["rows"])
def _gemm(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    counters: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    MATRICES: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """STEP channels for one tile of visits: of SiLU(gate) * up with two matrices, or of the weighted down GEMM."""
    release()
    wait()
    first = tl.program_id(0) * STEP
    expert, start = find_tile(counters, tl.program_id(1), EXPERTS, LANES, ROWS)
    if expert < EXPERTS:
        listed, live = tile_visits(counters, members, expert, start, rows, ROWS)
        visit = listed.to(tl.int64)[:, None]
        inputs = x + (visit // SLOTS if MATRICES == 2 else visit) * DEPTH + tl.arange(0, STEP)[None, :]
        words += expert.to(tl.int64) * (MATRICES * CHANNELS * DEPTH // 8)
        scales += expert.to(tl.int64) * (MATRICES * CHANNELS * DEPTH // 16)
        total = tl.zeros((ROWS, STEP), tl.float32)
        up = tl.zeros((ROWS, STEP), tl.float32)
        for column in range(0, DEPTH, STEP):
            values = tl.load(inputs + column, live[:, None], 0.0)
            total = tl.dot(values, _load_weights(words, scales, first, column, DEPTH).to(values.dtype).T, total)
            if MATRICES == 2:
                up = tl.dot(
                    values, _load_weights(words, scales, CHANNELS + first, column, DEPTH).to(values.dtype).T, up
                )
        total *= tl.load(factors + expert * MATRICES)
        if MATRICES == 2:
            total *= tl.sigmoid(total) * up * tl.load(factors + expert * MATRICES + 1)
        else:
            total *= tl.load(shares + visit, live[:, None], 0.0)
        tl.store(out + visit * CHANNELS + first + tl.arange(0, STEP)[None, :], total, live[:, None])


def gemm(x: Tensor, weight: Packed, visits: Visits, out: Tensor, height: int) -> None:
    rows, slots = visits.shares.shape
    experts, matrices = weight.factors.shape
    channels = out.shape[-1]
    tensors = x, weight.words.view(torch.int32), weight.scales, weight.factors, *visits, out
    sizes = matrices, channels, x.shape[1], experts, triton.next_power_of_2(experts), slots, height
    launch(_gemm, (channels // STEP.value, visits.tiles), *tensors, rows, *sizes)
