"""The sampler, without its exchanges. Launches and reductions set its time, so it is far from the floor."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from braid.cli.kernels.dense import VOCAB
from braid.cli.kernels.timing import Calls, KernelCase
from braid.comm.group import Group
from braid.ops.table import Ops
from braid.protocol import Request, Sampling, packed
from braid.workers.sampler import Sampler

GROUP = 4  # A token and its drafts.
SETTINGS = {
    "greedy": Sampling(seed=1, temperature=0),
    "top_p": Sampling(seed=1, top_p=0.95),
    "top_p and penalties": Sampling(seed=1, top_p=0.95, frequency_penalty=0.5, repetition_penalty=1.1),
}


def _sorting(logits: Tensor) -> Calls:
    def draw() -> Tensor:
        chances, ids = logits.softmax(-1).sort(descending=True)
        kept = chances * (chances.cumsum(-1) - chances < 0.95)
        return ids.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(-1, keepdim=True))

    return [draw] * 10


def sample() -> Iterator[KernelCase]:
    for requests in 1, 16, 64:
        logits = 2 * torch.randn(requests * GROUP, VOCAB)
        positions = torch.arange(requests * GROUP, dtype=torch.int32)
        ids, slots = positions.view(requests, GROUP), positions[:requests] + 1
        for name, settings in SETTINGS.items():
            with torch.device("cpu"):  # Admission stages its uploads on the host.
                sampler = Sampler(requests + 1, VOCAB, Group(), Ops().use_kernels(), logits.device)
                for slot in range(1, requests + 1):
                    sampler.admit(slot, Request("", packed([1]), 1, settings))
            calls = [partial(sampler.sample, logits, ids, positions, slots)] * 10
            libraries = {"torch.sort": partial(_sorting, logits)} if name == "top_p" else {}
            yield KernelCase("sample", f"{name}, {len(logits)} rows", calls, logits.nbytes, 0, libraries)


OPS = {"sample": sample}
