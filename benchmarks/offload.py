"""Time a long prompt's first token on one GPU: computed, cached in the pool, and restored from host memory.

    python benchmarks/offload.py CHECKPOINT

Then restore it while other requests decode, and time their steps. There is no HTTP, and the step loop is the server's.
"""

import argparse
import json
import random
import time
from statistics import median

import torch

from braid.comm.world import World
from braid.config import Config
from braid.protocol import Abort, Ids, Output, Request, Sampling, Update, packed
from braid.workers.loop import Leader
from braid.workers.model_runner import ModelRunner

STREAMS, REPEATS = 4, 5


class Client:
    def __init__(self, model: str, host_gb: float) -> None:
        sizes = dict(max_model_len=135168, max_num_seqs=64, kv_cache_tokens=160_000, kv_offload_gb=host_gb)
        config = Config(model=model, kv_cache_dtype="fp8", num_speculative_tokens=3, **sizes)
        self.leader = Leader(ModelRunner(config, World(torch.device("cuda"))), self)
        self.answer: Output | None = None
        self.steps: list[float] = []  # When the streams got tokens.

    def send(self, update: Update) -> None:
        self.answer = next((output for output in update.outputs if output.id == "long"), self.answer)
        if any(output.id != "long" for output in update.outputs):
            self.steps.append(time.perf_counter())

    def first_token(self, prompt: Ids) -> tuple[float, Output]:
        began, self.answer = time.perf_counter(), None
        self.leader.tick([Request("long", prompt, 1, Sampling(temperature=0), logprobs=0)])
        while not self.answer:
            self.leader.tick([])
        return 1e3 * (time.perf_counter() - began), self.answer

    def restored(self, prompt: Ids) -> tuple[float, Output]:
        scheduler = self.leader.scheduler
        scheduler.pool.forget()  # As good as evicted.
        before, (ms, answer) = scheduler.stats().restored_tokens, self.first_token(prompt)
        if not len(prompt) - 64 <= answer.cached_tokens == scheduler.stats().restored_tokens - before:
            raise SystemExit(f"only {answer.cached_tokens} tokens returned: raise --host-gb")
        return ms, answer

    def gaps(self) -> dict[str, float]:
        """Between the streams' steps since the last call."""
        gaps = [1e3 * (after - before) for before, after in zip(self.steps, self.steps[1:], strict=False)]
        del self.steps[:-1]
        return dict(steps=len(gaps), median_ms=round(median(gaps), 2), longest_ms=round(max(gaps), 2))


def measure(client: Client, tokens: int) -> dict:
    vocab, tick = range(client.leader.runner.info.vocab_size), client.leader.tick
    prompt = packed(random.choices(vocab, k=tokens))
    client.first_token(random.choices(vocab, k=9000))
    computed, _ = client.first_token(prompt)
    cached, restored = ([ask(prompt) for _ in range(REPEATS)] for ask in (client.first_token, client.restored))
    row = dict(
        gpu=torch.cuda.get_device_name(),
        tokens=tokens,
        gigabytes=round(client.leader.runner.copiers[0].host[0].nbytes * (tokens // 64) / 1e9, 2),
        computed_ms=round(computed),
        cached_ms=round(median(ms for ms, _ in cached), 1),
        restored_ms=round(median(ms for ms, _ in restored), 1),
        same_logprobs=all(answer.logprobs == cached[0][1].logprobs != [] for _, answer in restored),
    )
    tick([Request(str(n), random.choices(vocab, k=2048), 4000, Sampling(top_p=0.95)) for n in range(STREAMS)])
    for _ in range(100):
        tick([])
    del client.steps[:-80]
    row["decode_alone"] = client.gaps()
    for name, ask in (("decode_beside_cached", client.first_token), ("decode_beside_restored", client.restored)):
        for _ in range(REPEATS):
            ask(prompt)
            tick([])
        row[name] = client.gaps()
    tick([Abort(str(n)) for n in range(STREAMS)])
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--host-gb", type=float, default=8)
    args = parser.parse_args()
    print(json.dumps(measure(Client(args.model, args.host_gb), args.tokens)))
