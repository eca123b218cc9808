import torch

from braid.model.checkpoint import Checkpoint
from braid.model.loader import Loader


class EagerLoader:
    """Declares one weight and fills it, in BF16 on the CPU."""

    def __init__(self, folder, to_fp8=None):
        self._loader = Loader(Checkpoint.open(folder), torch.bfloat16, torch.device("cpu"), to_fp8)

    def fused(self, *matrices):
        return self._filled(self._loader.fused(*matrices))

    def dense(self, *matrices):
        return self._filled(self._loader.dense(*matrices))

    def _filled(self, weight):
        self._loader.fill()
        return weight
