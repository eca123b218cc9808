"""A prefix is evicted and restored on real ranks, and rows make a round trip through host memory."""

import random
from unittest.mock import patch

import torch

from braid.engine.host_cache import KVTransfer
from braid.model.context import nbytes
from braid.protocol import Request, ResetPrefixCache, Sampling
from braid.workers import offload
from tests.checkpoints import MODELS, tiny_glm
from tests.ranks import on_ranks

SIZES = dict(max_num_seqs=1, max_num_batched_tokens=128, kv_cache_tokens=512, max_model_len=400, kv_offload_gb=0.02)
FAMILIES = {
    "glm": dict(num_speculative_tokens=2),
    "qwen3": {},
    "qwen3_5_text": dict(num_speculative_tokens=2),
    "glm5_next": dict(num_speculative_tokens=2),
    "qwen2": {},
    "glm4_moe_lite": dict(num_speculative_tokens=2),
    "compressed-tensors": dict(num_speculative_tokens=2),
}


def prompt(length, seed):
    return random.Random(seed).choices(range(490), k=length)


def history(rank):
    runner, drafts = rank.leader.runner, []
    collect = runner.collect

    def spy():
        results = collect()
        drafts.extend(result.drafts for result in results if result.tokens)
        return results

    def ask(seed, tokens=6):
        drafts.clear()
        [output] = rank.generate([Request("a", prompt(270, seed), tokens, Sampling(seed=0), logprobs=3)])
        return output, list(drafts)

    with patch.object(runner, "collect", spy):
        ask(1, tokens=1)
        warm = ask(1)
        for seed in (2, 3):
            ask(seed, tokens=1)
        restored, stats = ask(1), rank.leader.scheduler.stats()
        rank.leader.tick([ResetPrefixCache()])
        return warm, restored, stats, ask(1, tokens=1)[0]


def round_trip(runner):
    """Whether every rank gets the bits of two rows back, in other rows, and changes nothing else."""
    model, same = runner.step.model, []
    pages = [x.view(runner.info.blocks, -1) for store in model.stores for x in store if x is not None]
    states = [x.view(len(x), -1) for layer in model.stack.recurrents for x in layer.state]
    host = runner.offloader
    for kind, tensors in zip(host.copiers, [pages, states], strict=False):
        tensors = [x.view(torch.uint8) for x in tensors]
        wanted = [torch.zeros_like(x) for x in tensors]
        host.start([KVTransfer(0, "save", kind, [0, 2], [1, 2])])
        for x, want in zip(tensors, wanted, strict=True):
            want[3], want[0] = x[1], x[2]
            x.zero_()
        host.start([KVTransfer(1, "load", kind, [0], [3]), KVTransfer(2, "load", kind, [2], [0])])
        host.complete([2, 1])
        same.append(all(want.any() and torch.equal(x, want) for x, want in zip(tensors, wanted, strict=True)))
    return all(runner.world.poll(all(same)))


def run(rank, model, dcp, settings):
    with patch.multiple(offload, LOAD_BYTES=1, GATHER_BYTES=1):  # One block a piece.
        runner = rank.runner(model, dcp, **SIZES, **settings)
    assert runner.graphs or runner.world.device.type == "cpu"
    result = rank.drive(runner, history)
    block_bytes = nbytes(*runner.step.model.stores) // runner.info.blocks
    host_bytes = sum(copier.host.nbytes for copier in runner.offloader.copiers.values())
    return (
        result,
        round_trip(runner),
        block_bytes / runner.offloader.copiers["block"].host[0].nbytes,
        host_bytes * rank.size,
    )


def check(folder, family, tp, dcp, holders, run=run, **settings):
    model = tiny_glm(folder) if family == "glm" else MODELS[family](folder)
    (warm, restored, stats, reset), same_bits, shares, host_bytes = on_ranks(
        tp, run, model, dcp, FAMILIES[family] | settings
    )
    assert warm[0].cached_tokens == stats.restored_tokens == 256 and reset.cached_tokens == 0
    assert restored == warm and same_bits
    assert shares == holders and 0.9 < host_bytes / (SIZES["kv_offload_gb"] * 2**30) <= 1
