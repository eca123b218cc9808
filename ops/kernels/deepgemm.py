"""deep_gemm, for the GEMMs at which it beats ours. It compiles with nvcc, for seconds a kernel."""

from collections.abc import Callable, Sequence

import torch

from braid.ops.kernels import gemm
from braid.ops.kernels.launch import compile_only
from braid.ops.table import Ops
from braid.ops.tensors import BLOCK, FP8, Activation, Terms, Weight

MIN_ROWS = 8192  # Each further class of rows would cost more kernels at a cold start, for under 1% of a prefill.


def linear(x: Activation, weight: Weight) -> Terms:
    rows, width = len(x.values), len(weight.values)
    aligned = rows % 4 == width % 8 == 0
    by_blocks = weight.quantized and weight.channel_scales is None
    if rows < MIN_ROWS or width <= gemm.NARROW or not (by_blocks and aligned):
        return gemm.linear(x, weight)
    assert x.scales is not None
    out = x.values.new_empty(rows, width)
    if not compile_only():
        import deep_gemm

        # With no compiled dimensions, all shapes share kernels.
        deep_gemm.fp8_gemm_nt((x.codes, x.scales.T), (weight.values, weight.scales), out, compiled_dims="")
    return out[:, None]


def fault(device: torch.device) -> str | None:
    """Why deep_gemm cannot be used, if it cannot. The trial is a usual shape, so its kernel is rarely wasted."""
    try:
        import deep_gemm

        deep_gemm.set_pdl(True)
        width, blocks = 16 * BLOCK, 16
        with device:
            ones = torch.ones(MIN_ROWS, width, dtype=torch.bfloat16)
            x = Activation(ones, ones.to(FP8), torch.ones(blocks, MIN_ROWS))
            right = (linear(x, Weight(ones[:width].to(FP8), torch.ones(blocks, blocks))) == width).all()
        return None if right else "its trial GEMM is wrong"
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Exception as error:  # Its wheel is built for one torch, and it needs a CUDA toolkit.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def enable_if_all_ranks_can(
    ops: Ops, rows: int, device: torch.device, poll: Callable[[str | None], Sequence[str | None]]
) -> None:
    """Make it `ops.linear`, for passes of up to `rows` rows. The ranks' copies of a GEMM must agree to the bit."""
    if rows < MIN_ROWS:
        return
    if why := next(filter(None, poll(fault(device))), None):
        ops.reason += f", without deep_gemm ({why})"
    else:
        ops.fill({"linear": linear})
        ops.reason += ", and deep_gemm"
