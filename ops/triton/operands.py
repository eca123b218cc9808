"""FP8 keys and values as float16 operands of the tensor cores, in Gluon, which has no interpreter.

Triton would widen a tile and pass it through shared memory again for each product. Here the cached bytes stay
in shared memory as 16-bit pairs of channels, `ldmatrix` reads them as they are or transposed, and they are widened
in registers. That leaves the channels shuffled, so queries and results are shuffled to match.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
SCALES = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # Eight threads move 128 bytes of a vector.


@gluon.jit
def widen(pairs: gl.tensor, TRANSPOSED: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Two float16 operands from one whose elements are pairs of FP8 channels.

    A register holds two neighbours along the product's inner dimension. Where that is the channels, the results
    are channels 0 and 1, and 2 and 3, of every four. Where it is the keys, they are the even and the odd channels.
    """
    return gl.inline_asm_elementwise(
        "{ .reg .b32 x; .reg .b16 a, b; "
        + ("prmt.b32 x, $2, 0, 0x3120; " if TRANSPOSED else "mov.b32 x, $2; ")
        + "mov.b32 {a, b}, x; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
        "=r,=r,r",
        [pairs],
        dtype=(gl.float16, gl.float16),
        is_pure=True,
        pack=2,
    )


@gluon.jit
def share(x: gl.tensor) -> gl.shared_memory_descriptor:
    """[n, inner] in shared memory, as a product's right side."""
    return gl.allocate_shared_memory(x.dtype, x.shape, TILE, x).permute((1, 0))


@gluon.jit
def share_halves(queries: gl.tensor) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """The right sides for the two operands that `widen` makes of keys."""
    N: gl.constexpr = queries.shape[0]
    DIM: gl.constexpr = queries.shape[1]
    low, high = gl.split(queries.to(gl.float32).to(gl.float16).reshape(N, DIM // 4, 2, 2).permute(0, 1, 3, 2))
    return share(low.reshape(N, DIM // 2)), share(high.reshape(N, DIM // 2))


@gluon.jit
def interleave(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    """[n, channels] from the two products [channels / 2, n] of widened values."""
    return gl.join(even.permute(1, 0), odd.permute(1, 0)).reshape(even.shape[1], 2 * even.shape[0])
