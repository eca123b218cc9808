"""A residual of several streams (hyper-connections). Sublayers use it as they do the plain one."""

from collections.abc import Iterable

import torch
from torch import Tensor

from braid.comm.group import Partial
from braid.model.context import BuildContext
from braid.model.residual import Residual
from braid.model.spec import HyperConnectionSpec
from braid.ops.streams import Mix, MixWeights
from braid.ops.tensors import Activation, Norm


class HyperConnection:
    """The weights with which one sublayer reads the streams and writes to them. Every rank holds them whole."""

    def __init__(self, context: BuildContext, name: str, spec: HyperConnectionSpec) -> None:
        load = context.load
        self.streams = spec.streams
        outputs = spec.streams * (2 + spec.streams)
        self.weights = MixWeights(
            projection=load.tensor(f"{name}_fn", outputs, spec.streams * context.spec.hidden),
            base=load.tensor(f"{name}_base", outputs, dtype=torch.float32),
            scale=load.tensor(f"{name}_scale", 3, dtype=torch.float32),
            eps=spec.eps,
            iterations=spec.iterations,
        )


class HyperResidual(Residual):
    """Every rank holds all of the streams, so only a sublayer's update is summed across the ranks."""

    def __init__(self, context: BuildContext, embedded: Partial, connections: Iterable[HyperConnection]) -> None:
        """`connections` has one for each sublayer, in their order."""
        super().__init__(context, embedded)
        self._connections = iter(connections)
        self._streams: Tensor | None = None  # [rows, streams, hidden]
        self._mix: Mix | None = None

    def normed(self, norm: Norm, fp8: bool = False) -> Activation:
        """The next sublayer's input. After the last sublayer, it is the norm of the streams' mean."""
        assert self._pending is not None, "there is no update to reduce"
        connection = next(self._connections, None)
        if self._streams is None or self._mix is None:
            assert connection is not None
            _, embedded = self._tp.add_norm(self._ops, self._pending, None, norm, fp8=False)  # For its sum alone.
            self._streams = embedded[:, None].repeat(1, connection.streams, 1)
        else:
            self._streams = self._tp.update_streams(self._ops, self._streams, self._pending, self._mix)
        self._pending = None
        if connection is None:  # The norm of a sum equals that of the mean, once its epsilon has grown to match.
            count = self._streams.shape[1]
            return self._ops.add_norm(self._streams, None, norm._replace(eps=norm.eps * count**2), fp8)[0]
        x, self._mix = self._ops.read_streams(self._streams, connection.weights, norm, fp8)
        return x
