"""The sampler's time on one rank, without its exchanges. Run on a Hopper GPU: python -m benchmarks.kernels.sampling

The floor is one read of the logits. At these sizes launches and reductions set the time, so it is far off.
"""

import torch

from benchmarks.kernels.timing import floor_us, replay_us
from braid.comm.group import Group
from braid.ops.table import Ops
from braid.protocol import Request, Sampling
from braid.workers.sampler import Sampler

GROUP = 4
CASES = {
    "greedy": {"temperature": 0},
    "unfiltered": {},
    "top_p": {"top_p": 0.95},
    "+top_k": {"top_p": 0.95, "top_k": 20},
    "+penalties": {"top_p": 0.95, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "+grammar": {"top_p": 0.95, "grammar": "half"},
    "+logprobs": {"top_p": 0.95},
}


def measure(vocab, requests, cases=CASES):
    """Microseconds for `sample` in each case, and for `commit` and `draft`."""
    device, times = torch.device("cuda"), {}
    sampler = Sampler(requests + 1, vocab, requests * GROUP, Group(), Ops().use_kernels(), device)
    logits = 2 * torch.randn(requests * GROUP, vocab, device=device)
    positions = torch.arange(requests * GROUP, dtype=torch.int32, device=device)
    ids, slots = positions.view(requests, GROUP), positions[:requests] + 1
    for name in cases:
        for slot in range(1, requests + 1):
            logprobs = 20 if name == "+logprobs" else None
            sampler.admit(slot, Request("", [1], 1, Sampling(seed=slot, **CASES[name]), logprobs=logprobs))
            sampler.constrain({slot: b"\x55" * GROUP * (-(-vocab // 32) * 4)})
        times[name] = replay_us([lambda: sampler.sample(logits, ids, positions, slots)] * 10)
    counts = torch.full_like(slots, GROUP)
    times["commit"] = replay_us([lambda: sampler.commit(slots, ids, counts)] * 10)
    times["draft"] = replay_us([lambda: sampler.draft(logits[:requests], positions[:requests], 1, slots)] * 10)
    return times


if __name__ == "__main__":
    for vocab in (19_360, 154_880):
        for requests in (1, 4, 16, 64):
            times, floor = measure(vocab, requests), floor_us(requests * GROUP * vocab * 4)
            listed = ", ".join(f"{name} {us:.1f}" for name, us in times.items())
            print(f"{requests} x {GROUP} x {vocab}, us: {listed}; top_p at {floor / times['top_p']:.1%} of floor")
