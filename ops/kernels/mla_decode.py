"""MLA's two small GEMMs in decode, in Gluon, which has no interpreter.

Their time is all latency. Each program loads its weights into the tensor cores' operand registers while its
predecessor runs, so that after `wait` only a few rows pass through shared memory.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from braid.ops.kernels.launch import on_hopper, release, wait
from braid.ops.kernels.paged import split_weights
from braid.ops.kernels.tiles import BLOCK, load_total, quantize

RANK = gl.constexpr(512)
PUBLISHED_ROPE = 64
DEPTH = gl.constexpr(64)  # The inner dimension is cut into steps of this, whose GEMMs do not wait for each other.


def fits_hopper_mla(rank: int, rope: int = PUBLISHED_ROPE) -> bool:
    """Whether Hopper's MLA kernels can run. They are written for DeepSeek's widths, which other MLA models share."""
    return on_hopper() and (rank, rope) == (RANK.value, PUBLISHED_ROPE)


@gluon.constexpr_function
def _mma(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.jit
def _load_weights(weights: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """16 rows of a matrix [n, WIDTH] for each warp, as one left operand for each step."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, _mma(gl.num_warps()), 8)
    weights += gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, LEFT))[:, None] * WIDTH
    fragments: gl.tuple = ()
    for i in gl.static_range(WIDTH // DEPTH):
        fragments += (gl.load(weights + i * DEPTH + gl.arange(0, DEPTH, gl.SliceLayout(0, LEFT))[None, :]),)
    return fragments


@gluon.jit
def _multiply(fragments: gl.tuple, x: gl.tensor) -> gl.tensor:
    """The loaded weights times x [rows, at least their width], in float32: [channels, rows]."""
    MMA: gl.constexpr = _mma(gl.num_warps())
    shared = gl.allocate_shared_memory(
        fragments[0].dtype, x.shape, gl.SwizzledSharedLayout(32, 1, 2, [1, 0]), x.to(fragments[0].dtype)
    )
    zero = gl.zeros([fragments[0].shape[0], x.shape[0]], gl.float32, MMA)
    total = zero
    for i in gl.static_range(len(fragments)):
        right = shared.slice(i * DEPTH, DEPTH, 1).permute((1, 0)).load(gl.DotOperandLayout(1, MMA, 8))
        total += mma_v2(fragments[i], right, zero)
    return total


@gluon.jit(do_not_specialize=["rows"])
def query(
    q: gl.tensor,
    absorb: gl.tensor,
    rotation: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    q_row: gl.tensor,
    q_part: gl.tensor,
    PARTS: gl.constexpr,
    HEADS: gl.constexpr,
    NOPE: gl.constexpr,
    ROPE: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    """16 channels a warp of one head's absorbed query, or after the last of them its RoPE part, if any.

    NOPE is at most 256. Before it waits, it reads its weights.
    """
    WARPS: gl.constexpr = gl.num_warps()
    release()
    first = gl.program_id(0) * 16 * WARPS
    head = gl.program_id(1)
    first_row = gl.program_id(2) * ROWS
    q += head * (NOPE + ROPE)
    out += head * (RANK + ROPE)
    if ROPE == 0 or first < RANK:
        BY_ROW: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0])
        fragments = _load_weights(absorb + (head * RANK + first) * NOPE, NOPE)
        row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROW))[:, None]
        inner = gl.arange(0, 256, gl.SliceLayout(0, BY_ROW))[None, :]
        column = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, _mma(WARPS)))[None, :]
        channel = first + gl.arange(0, 16 * WARPS, gl.SliceLayout(1, _mma(WARPS)))[:, None]
        wait()
        y = _multiply(fragments, load_total(q + row * q_row + inner, q_part, (row < rows) & (inner < NOPE), PARTS))
        gl.store(out + column * (HEADS * (RANK + ROPE)) + channel, y, column < rows)
    else:
        PAIRS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
        token = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, PAIRS))[:, None]
        pair = gl.arange(0, ROPE // 2, gl.SliceLayout(0, PAIRS))[None, :]
        live = token < rows
        source = q + token * q_row + NOPE + 2 * pair
        angle = rotation + token * ROPE + pair
        target = out + token * (HEADS * (RANK + ROPE)) + RANK + 2 * pair
        wait()
        cos, sin = gl.load(angle, live), gl.load(angle + ROPE // 2, live)
        a = load_total(source, q_part, live, PARTS)
        b = load_total(source + 1, q_part, live, PARTS)
        gl.store(target, a * cos - b * sin, live)
        gl.store(target + 1, a * sin + b * cos, live)


@gluon.jit(do_not_specialize=["rows", "splits"], do_not_specialize_on_alignment=["lse_row", "lse_split", "lse_head"])
def output(
    out: gl.tensor,
    lse: gl.tensor,
    expand: gl.tensor,
    values: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    rows: gl.tensor,
    splits: gl.tensor,
    out_row: gl.tensor,
    out_split: gl.tensor,
    out_head: gl.tensor,
    lse_row: gl.tensor,
    lse_split: gl.tensor,
    lse_head: gl.tensor,
    HEADS: gl.constexpr,
    DIM: gl.constexpr,
    SPLIT_TILE: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    """One FP8 block of values for ROWS rows, with 8 warps. Each warp merges its own 64 channels of the latents.

    Before it waits, it reads its weights.
    """
    ACROSS: gl.constexpr = min(ROWS, 4)
    SPLIT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [ACROSS, 4 // ACROSS, 8], [1, 1, 8], [2, 1, 0])
    SPLITS: gl.constexpr = gl.SliceLayout(2, SPLIT)
    BY_ROW: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0])
    release()
    block, first_row = gl.program_id(0), gl.program_id(1) * ROWS
    head = block // (DIM // BLOCK)
    fragments = _load_weights(expand + block * BLOCK * RANK, RANK)
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SPLITS))[:, None]
    split = gl.arange(0, SPLIT_TILE, gl.SliceLayout(0, SPLITS))[None, :]
    live = (row < rows) & (split < splits)
    inner = gl.arange(0, RANK, gl.SliceLayout(0, gl.SliceLayout(1, SPLIT)))[None, :][:, None, :]
    at = (row * out_row + split * out_split + head * out_head)[:, :, None] + inner
    wait()
    # Volatile loads keep their place. Otherwise the assembler holds some back until the first have arrived.
    x = gl.load(out + at, live[:, :, None], volatile=True)
    split_lse = gl.load(
        lse + row * lse_row + split * lse_split + head * lse_head, live, other=-float("inf"), volatile=True
    )
    shares = split_weights(split_lse)[0][:, :, None]
    merged = gl.sum(gl.where(shares > 0, x, 0.0).to(gl.float32) * shares, 1)
    y = gl.convert_layout(_multiply(fragments, merged).to(values.dtype.element_ty).permute(1, 0), BY_ROW)
    token = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROW))
    place = token[:, None] * (HEADS * DIM) + block * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(0, BY_ROW))[None, :]
    gl.store(values + place, y, token[:, None] < rows)
    if codes is not None:
        rounded, scale = quantize(y.to(gl.float32), 1)
        gl.store(codes + place, rounded, token[:, None] < rows)
        gl.store(scales + block * rows + token, scale, token < rows)
