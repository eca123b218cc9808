"""Launching kernels as one chain of programmatic dependent launches (PDL), and compiling them ahead.

A kernel in the chain may start while its predecessors still run. Until it has called `wait` it may read
weights and nothing else, and it may write nothing, since the allocator hands out memory that they still
use. Every program must call `wait`, even one with no work, or the chain's order breaks. A kernel that reads
anything first says what, and beyond weights why it is safe.

Before Hopper there is no chain, and kernels run one after another.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq
from triton.runtime.jit import JITCallable
from triton.tools.tensor_descriptor import TensorDescriptor

from braid.ops.gpu import H200, Gpu
from braid.ops.tensors import FP8

SMS = 132  # An H100's or H200's multiprocessors. It shapes grids; no result depends on it being right.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_compiled: ContextVar[dict[Any, Any] | None] = ContextVar("compiled", default=None)
_dry = ContextVar("dry", default=False)
_gpu = ContextVar("gpu", default=H200)
_parsing = threading.Lock()
_parse = JITCallable.parse


def _parse_alone(kernel: JITCallable) -> Any:
    """Before Python 3.11.8, `ast.parse` fails if a garbage collection lets another thread parse meanwhile."""
    with _parsing:
        return _parse(kernel)


JITCallable.parse = _parse_alone


def gpu() -> Gpu:
    """The GPU that the running op was chosen for."""
    return _gpu.get()


@contextmanager
def running_on(target: Gpu) -> Iterator[None]:
    token = _gpu.set(target)
    try:
        yield
    finally:
        _gpu.reset(token)


def on_hopper() -> bool:
    """Whether an op may take its kernels for Hopper that have neither an interpreter nor an emulator."""
    return gpu().hopper_kernels and not INTERPRETED


def _adapt(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A launch's arguments, less what was tuned for Hopper and would not do elsewhere."""
    most_stages = 2 if gpu().little_shared_memory else 3

    def adapted(name: str, value: Any) -> Any:
        if name in ("STAGES", "num_stages"):
            return min(value, most_stages)
        return value if gpu().has_fp8 else _as_bytes(value)

    options = {"num_stages": most_stages} | options
    named = {name: adapted(name, value) for name, value in options.items() if name != "maxnreg"}
    return tuple(map(adapted, kernel.arg_names, args)), named


def _as_bytes(argument: Any) -> Any:
    """Triton has no FP8 type for Ampere, so kernels get the codes as bytes, which `tiles.widen_fp8` reads."""
    if type(argument) is tuple:
        return tuple(map(_as_bytes, argument))
    if isinstance(argument, TensorDescriptor):
        return replace(argument, base=_as_bytes(argument.base))
    return argument.view(torch.uint8) if isinstance(argument, torch.Tensor) and argument.dtype == FP8 else argument


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if _dry.get():
        return
    compiled = _compiled.get()
    if not gpu().hopper_kernels:
        args, options = _adapt(kernel, args, options)
    chained = gpu().has_dependent_launch
    if compiled is None:
        kernel.run(*args, grid=grid, warmup=False, launch_pdl=chained, **options)
    elif not INTERPRETED:
        _compile_once(kernel, grid, args, options | {"launch_pdl": chained}, compiled)


def _compile_once(
    kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any], compiled: dict[Any, Any]
) -> None:
    """Until a variant has compiled, Triton takes ten launches' time to find that it has begun on it already."""
    *_, bind = kernel.device_caches[triton.runtime.driver.active.get_current_device()]
    _, specialization, settings = bind(*args, **options)
    key = id(kernel), tuple(specialization), str(settings)
    if key not in compiled:
        variant = kernel.run(*args, grid=grid, warmup=True, **options)
        if isinstance(variant, triton.FutureKernel):
            compiled[key] = variant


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
    variants: dict[Any, Any] = {}
    token = _compiled.set(variants)
    try:
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            with triton.AsyncCompileMode(pool):
                yield
            if variants:  # Each also needs a C stub, which its first launch would otherwise wait for.
                stub = triton.runtime.driver.active.launcher_cls
                list(
                    pool.map(lambda variant: stub(variant.kernel.src, variant.kernel.metadata), set(variants.values()))
                )
    finally:
        _compiled.reset(token)


@triton.jit
def wait() -> None:
    """Block until the predecessor has finished and its writes are visible."""
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def release() -> None:
    """Let the successor start, once every program of this kernel has called this or ended."""
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def prefetch(address: tl.tensor, size: tl.tensor) -> None:
    """Ask for `size` bytes at each address to be brought into L2. Both must be multiples of 16."""
    if not INTERPRETED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [address.to(tl.int64), size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
