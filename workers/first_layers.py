"""A step over a model's first layers alone, which meets every kernel of the whole model in a fraction of its time."""

from copy import copy
from itertools import pairwise

from torch import Tensor

from braid.model.context import BuildContext
from braid.model.transformer import Stack, Transformer
from braid.ops.table import Ops
from braid.workers.step import StepProgram


def layers_with_every_kernel(model: Transformer) -> int:
    """How many of the first layers it takes. A norm's kernel depends on both its neighbours, so pairs count."""
    outlines = [_outline(layer) for layer in model.stack.layers]
    kinds = [outlines.index(outline) for outline in outlines]

    def neighbours(count: int) -> set[tuple[int | None, int | None]]:
        return set(pairwise([*kinds[:count], None]))

    return next(count for count in range(1, len(kinds) + 1) if neighbours(count) == neighbours(len(kinds)))


def first_layers(step: StepProgram, count: int) -> StepProgram:
    """It shares the weights, caches and buffers of `step`. Its outputs mean nothing."""
    whole = step.model.stack
    short = copy(step)
    short.model = copy(step.model)
    short.model.stack = Stack(whole.context, whole.layers[:count], whole.final_norm)
    return short


def _outline(part: object) -> object:
    """A part of a layer without its tensors' values. Layers of one spec may differ, as in which weights are FP8."""
    match part:
        case Tensor():
            return part.shape, part.dtype
        case tuple() | list():
            return [_outline(item) for item in part]
        case BuildContext() | Ops():
            return None
        case _ if type(part).__module__.startswith(("braid.model.", "braid.ops.")):
            return type(part), [_outline(value) for value in vars(part).values()]
    return part
