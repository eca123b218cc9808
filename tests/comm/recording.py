"""What real ranks hand to the library."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch

from braid.comm.collectives import TorchCollectives


class Call(NamedTuple):
    kind: str
    ranks: int
    nbytes: int  # Of this rank's inputs.


@contextmanager
def recorded():
    calls = []

    def spy(kind):
        real = getattr(TorchCollectives, kind)

        def call(library, *arguments):
            last = arguments[-1]
            inputs = [last] if isinstance(last, torch.Tensor) else [message.x for message in last]
            calls.append(Call(kind, library._group.size(), sum(x.nbytes for x in inputs)))
            real(library, *arguments)

        return call

    kinds = "all_reduce", "all_gather", "all_to_all"
    with patch.multiple(TorchCollectives, **{kind: spy(kind) for kind in kinds}):
        yield calls
