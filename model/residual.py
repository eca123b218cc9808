"""The residual stream. Each sublayer adds a `Partial` to it, and the next norm all-reduces that."""

from torch import Tensor

from braid.comm.group import Partial
from braid.model.context import BuildContext
from braid.ops.tensors import Activation, Norm


class Residual:
    """Every rank holds every row. No caller keeps a `Partial`: unsummed expert rows must not outlive their norm."""

    def __init__(self, context: BuildContext, embedded: Partial) -> None:
        self._ops = context.ops
        self._tp = context.tp
        self._pending: Partial | None = embedded
        self._sum: Tensor | None = None

    def defer(self, update: Partial) -> None:
        assert self._pending is None, "the previous update was never reduced"
        self._pending = update

    def normed(self, norm: Norm, fp8: bool = False) -> Activation:
        """Add the pending update, and return the normed stream. With `fp8`, it comes quantised too."""
        assert self._pending is not None, "there is no update to reduce"
        x, self._sum = self._tp.add_norm(self._ops, self._pending, self._sum, norm, fp8)
        self._pending = None
        return x

    def keep_rows(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Drop all other rows. Returns the kept rows' `positions`, which the same launch picks out."""
        assert self._pending is not None and self._sum is not None
        terms, self._sum, kept = self._ops.take_rows(rows, [self._pending.terms.contiguous(), self._sum, positions])
        self._pending = Partial(terms)
        return kept
