"""A step over a model's first layers alone, which meets every kernel of the whole model in a fraction of its time."""

from copy import copy
from itertools import pairwise

from braid.model.transformer import LayerKind, Transformer
from braid.workers.step import StepProgram


def layers_with_every_kernel(model: Transformer) -> int:
    """How many of the first layers it takes. A norm's kernel depends on both its neighbours, so pairs count."""
    kinds = [layer.kind for layer in model.stack.layers]

    def neighbours(count: int) -> set[tuple[LayerKind | None, LayerKind | None]]:
        return set(pairwise([*kinds[:count], None]))  # None is the final norm.

    every_pair = neighbours(len(kinds))
    return next(count for count in range(1, len(kinds) + 1) if neighbours(count) == every_pair)


def first_layers(step: StepProgram, count: int) -> StepProgram:
    """It shares the weights, caches and buffers of `step`. Its outputs mean nothing."""
    short = copy(step)
    short.model = step.model.first_layers(count)
    return short
