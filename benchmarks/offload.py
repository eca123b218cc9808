"""Time a long prompt's first token on one GPU: computed, cached in the pool, and restored from host memory.

    python benchmarks/offload.py CHECKPOINT [--set KEY=VALUE]...

Then restore it while other requests decode, and time their steps. There is no HTTP, and the step loop is the server's.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from braid.cli.overrides import read_overrides
from braid.cli.ranks import on_ranks
from braid.comm.world import World
from braid.config import Config
from braid.protocol import Abort, Command, Ids, Output, Request, Sampling, Update, packed
from braid.workers.loop import Leader
from braid.workers.model_runner import ModelRunner

STREAMS, REPEATS = 4, 5
SETTINGS = dict(device="cuda", kv_cache_dtype="fp8", num_speculative_tokens=3, max_model_len=135168, max_num_seqs=8)


class Client:
    def __init__(self, config: Config, world: World) -> None:
        self.leader = Leader(ModelRunner(config, world), self)
        self.answers: dict[str, tuple[float, Output]] = {}  # Each request's first output, and when it came.
        self.steps: list[float] = []  # When the streams got tokens.

    def send(self, update: Update) -> None:
        for output in update.outputs:
            self.answers.setdefault(output.id, (time.perf_counter(), output))
        if any(output.id.isdigit() for output in update.outputs):
            self.steps.append(time.perf_counter())

    def tick(self, *commands: Command) -> None:
        self.leader.tick(list(commands))
        self.leader.wait_to_plan()

    def run_until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.tick()

    def words(self, count: int) -> Ids:
        """From this rank's share of the vocabulary: on a simulated node the others only repeat its rows."""
        runner = self.leader.runner
        return packed(random.choices(range(runner.info.vocab_size // runner.world.tp.size), k=count))

    def ask(self, name: str, prompt: Ids) -> None:
        self.answers.pop(name, None)
        self.tick(Request(name, prompt, 1, Sampling(temperature=0), logprobs=0))

    def first_token(self, prompt: Ids) -> tuple[float, Output]:
        began = time.perf_counter()
        self.ask("long", prompt)
        self.run_until(lambda: "long" in self.answers)
        answered, answer = self.answers["long"]
        return 1e3 * (answered - began), answer

    def restored(self, prompt: Ids) -> tuple[float, Output]:
        scheduler = self.leader.scheduler
        scheduler.cache.pool.reset()  # As good as evicted.
        before = scheduler.stats().restored_tokens
        ms, answer = self.first_token(prompt)
        restored = scheduler.stats().restored_tokens - before
        if not len(prompt) - scheduler.info.block_tokens <= answer.cached_tokens == restored:
            raise SystemExit(f"only {answer.cached_tokens} tokens returned: raise kv_offload_gb")
        return ms, answer

    def gaps(self) -> dict[str, float]:
        """Between the streams' steps since the last call."""
        gaps = [1e3 * (after - before) for before, after in pairwise(self.steps)]
        del self.steps[:-1]
        return dict(steps=len(gaps), median_ms=round(median(gaps), 2), longest_ms=round(max(gaps), 2))


def time_restores(client: Client, tokens: int) -> dict:
    prompt = client.words(tokens)
    computed, _ = client.first_token(prompt)
    cached = [client.first_token(prompt) for _ in range(REPEATS)]
    restored = [client.restored(prompt) for _ in range(REPEATS)]
    row = dict(
        computed_ms=round(computed),
        cached_ms=round(median(ms for ms, _ in cached), 1),
        restored_ms=round(median(ms for ms, _ in restored), 1),
        same_logprobs=all(answer.logprobs == cached[0][1].logprobs != [] for _, answer in restored),
    )
    client.tick(*(Request(str(n), client.words(2048), 4000, Sampling(top_p=0.95)) for n in range(STREAMS)))
    client.run_until(lambda: len(client.steps) == 40)
    del client.steps[:-30]
    row["decode_alone"] = client.gaps()
    for name, ask in (("decode_beside_cached", client.first_token), ("decode_beside_restored", client.restored)):
        for _ in range(REPEATS):
            ask(prompt)
            client.tick()
        row[name] = client.gaps()
    client.tick(*(Abort(str(n)) for n in range(STREAMS)))
    client.run_until(lambda: client.leader.idle)
    return row


def measure(config: Config, tokens: int, world: World) -> None:
    client = Client(config, world)
    client.first_token(client.words(9000))
    restores = time_restores(client, tokens)
    print(json.dumps(dict(gpu=torch.cuda.get_device_name(), tokens=tokens) | restores), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="a setting of the engine")
    args = parser.parse_args()
    config = Config.checked(**SETTINGS | dict(model=args.model, kv_cache_tokens=400_000) | read_overrides(args.set))
    if config.rank_processes > 1:
        parser.error("it runs one rank: set benchmark_simulated_node=true for a larger layout")
    on_ranks(config, partial(measure, config, args.tokens))
