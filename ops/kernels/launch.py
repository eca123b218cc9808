"""Launching kernels as one chain of programmatic dependent launches (PDL), and compiling them ahead.

A kernel in the chain may start while its predecessors still run. Until it has called `wait` it may read
weights and nothing else, and it may write nothing, since the allocator hands out memory that they still
use. Every program must call `wait`, even one with no work, or the chain's order breaks. The few kernels
that bend these rules say so, and why it is safe.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SMS = 132  # An H100's or H200's multiprocessors. It shapes grids; no result depends on it being right.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_compiled: ContextVar[set[Any] | None] = ContextVar("compiled", default=None)
_dry = ContextVar("dry", default=False)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if _dry.get():
        return
    compiled = _compiled.get()
    variant = kernel.run(*args, grid=grid, warmup=compiled is not None, launch_pdl=True, **options)
    if compiled is not None and isinstance(variant, triton.FutureKernel):
        compiled.add(variant)


def compile_only() -> bool:
    return _dry.get() or _compiled.get() is not None


@contextmanager
def dry_run() -> Iterator[None]:
    """The body's ops allocate as they would, but compile and launch nothing, so they need no GPU."""
    token = _dry.set(True)
    try:
        yield
    finally:
        _dry.reset(token)


@contextmanager
def compiling() -> Iterator[None]:
    """Compile, side by side, the kernels that the body launches, and run none: their outputs stay unwritten."""
    variants: set[Any] = set()
    token = _compiled.set(variants)
    try:
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            with triton.AsyncCompileMode(pool):
                yield
            if variants:  # Each also needs a C stub, which its first launch would otherwise wait for.
                stub = triton.runtime.driver.active.launcher_cls
                list(pool.map(lambda variant: stub(variant.kernel.src, variant.kernel.metadata), variants))
    finally:
        _compiled.reset(token)


@triton.jit
def wait() -> None:
    """Block until the predecessor has finished and its writes are visible."""
    if not INTERPRETED:
        gdc_wait()


@triton.jit
def release() -> None:
    """Let the successor start, once every program of this kernel has called this or ended."""
    if not INTERPRETED:
        gdc_launch_dependents()


@triton.jit
def prefetch(address: tl.tensor, size: tl.tensor) -> None:
    """Ask for `size` bytes at each address to be brought into L2. Both must be multiples of 16."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [address.to(tl.int64), size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
