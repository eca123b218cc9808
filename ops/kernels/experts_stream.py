"""Launching experts_stream.cu, which runs both GEMMs of block-FP8 experts for a few rows. It has no interpreter."""

from torch import Tensor

from braid.ops.kernels.launch import gpu, on_hopper
from braid.ops.kernels.nvrtc import Program
from braid.ops.kernels.tensor_map import Axis, tensor_map
from braid.ops.moe import Experts, Routing
from braid.ops.tensors import BLOCK, Activation, Terms

MAX_ROWS = 8
MAX_HIDDEN, MAX_WIDTH, MAX_EXPERTS = 7168, 512, 1024  # For shared memory and registers.
CONSUMERS, QUANTIZERS = 8, 4  # Warps.
STAGES = 4  # More bytes in flight only lengthen the quantisers' waits.
# The experts that own the last LATE_BYTES of gate and up weights are the late ones, whose down tasks come last.
LATE_BYTES = 36 << 20
TILE_BYTES, OPERAND_BYTES, OTHER_BYTES = 8192, 1056, 16 << 10  # The parts of its shared memory.


def suits(rows: int, slots: int, experts: Experts) -> bool:
    count, hidden, width = experts.down.values.shape
    widths_fit = hidden % (CONSUMERS * BLOCK) == 0 and hidden <= MAX_HIDDEN and width <= MAX_WIDTH
    visits_fit = rows <= MAX_ROWS and 3 * MAX_ROWS * slots <= 2 * gpu().multiprocessors and count <= MAX_EXPERTS
    return widths_fit and visits_fit and experts.by_blocks and on_hopper()


def _program(slots: int, shared: int, experts: Experts) -> Program:
    count, hidden, width = experts.down.values.shape
    macros = dict(HIDDEN=hidden, WIDTH=width, SLOTS=slots, EXPERTS=count, SHARED_EXPERTS=shared, STAGES=STAGES)
    macros |= dict(LATE_EXPERTS=LATE_BYTES // (2 * width * hidden), CLAMPED=int(experts.limit is not None))
    macros |= dict(BLOCKS=gpu().multiprocessors)
    operands = (hidden + QUANTIZERS * width) // BLOCK
    shared_bytes = 2 * STAGES * TILE_BYTES + operands * OPERAND_BYTES + OTHER_BYTES
    return Program("experts_stream.cu", 32 * (CONSUMERS + QUANTIZERS), shared_bytes, tuple(macros.items()))


def _tiles(weight: Tensor, rows: int, matrices: int, blocks: int) -> bytes | None:
    """The tensor map of a stack of matrices, for tiles that take so many of each."""
    count, height, depth = weight.shape
    axes = Axis(height, depth, rows), Axis(count, height * depth, matrices), Axis(depth // BLOCK, BLOCK, blocks)
    return tensor_map(weight.view(-1, BLOCK), *axes)


def run(x: Activation, routing: Routing, experts: Experts, shared: int, counters: Tensor) -> Terms:
    """As `run_experts`. The last `shared` experts are the shared ones, and `counters` has a zero for each visit."""
    assert x.codes is not None and x.scales is not None and x.codes.is_contiguous() and x.scales.is_contiguous()
    (rows, slots), (count, hidden, width) = routing.ids.shape, experts.down.values.shape
    inner = x.values.new_empty(rows, slots, width)
    out = x.values.new_empty(rows, slots, hidden)
    gate_up = _tiles(experts.gate_up.values.view(2 * count, width, hidden), rows=8, matrices=2, blocks=4)
    down = _tiles(experts.down.values, rows=64, matrices=1, blocks=1)
    weights = gate_up, down, experts.gate_up.values, experts.gate_up.scales, experts.down.scales
    arguments = *weights, x.codes, x.scales, *routing, counters, inner, out, rows, float(experts.limit or 0)
    _program(slots, shared, experts).launch("stream_experts", gpu().multiprocessors, *arguments)
    return out
