"""Real ranks in plain processes, which run many engines one after another and let a test reach inside them."""

import itertools
import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from braid.comm.world import connect
from braid.config import Config
from braid.engine.policy import Policy
from braid.engine.scheduler import Scheduler
from braid.protocol import Output
from braid.workers.loop import Leader, follow
from braid.workers.model_runner import ModelRunner


class Rank:
    """One rank's process, and its `Transport` to the others."""

    def __init__(self, rank, size, store):
        self.rank, self.size, self.store, self.orders, self.worlds = rank, size, store, itertools.count(), {}

    def config(self, model, dcp=1, device="cpu", **settings):
        layout = dict(tensor_parallel_size=self.size, decode_context_parallel_size=dcp, ranks_per_gpu=self.size)
        return Config(model=str(model), device=device, **layout, **settings)

    def world(self, config):
        dcp, device = config.decode_context_parallel_size, torch.device("cuda:0" if config.device == "cuda" else "cpu")
        if dcp not in self.worlds:
            self.worlds[dcp] = connect(config, self.store, self.rank, device)
        return self.worlds[dcp]

    def runner(self, model, dcp=1, device="cpu", plans=(), **settings):
        config = self.config(model, dcp, device, **settings)
        return ModelRunner(config, self.world(config), plans=plans)

    def drive(self, runner, script):
        """Rank 0 returns `script(leader)`, and the others follow it."""
        if self.rank:
            return follow(runner, self)
        self.leader, self.outputs = Leader(runner, self), {}
        # Preemption then needs no long outputs, and chunks do not depend on this machine's speed.
        self.leader.scheduler = Scheduler(runner.info, policy=Policy(headroom=0, step_s=3600))
        result = script(self)
        if self.size > 1:
            self.broadcast(b"")
        return result

    def generate(self, requests):
        """Each request's outputs, joined."""
        self.outputs = {request.id: Output(request.id) for request in requests}
        self.leader.tick(requests)
        while not (self.leader.scheduler.idle and all(output.finish for output in self.outputs.values())):
            self.leader.tick([])
        return list(self.outputs.values())

    def send(self, update):
        for output in update.outputs:
            whole = self.outputs[output.id]
            for name in ("tokens", "logprobs", "prompt_logprobs"):
                getattr(whole, name).extend(getattr(output, name))
            whole.cached_tokens, whole.finish, whole.error = output.cached_tokens, output.finish, output.error

    def broadcast(self, order):
        self.store.set(f"order {next(self.orders)}", order)

    def next_order(self):
        return self.store.get(f"order {next(self.orders)}") or None


def _main(rank, size, folder, function, args):
    torch.set_num_threads(1)
    # Ranks outnumber the cores. A gloo thread that preempts its own rank then spins on a lock that the rank holds.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=f"rank-{rank}")
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    store = dist.FileStore(f"{folder}/store", size)
    store.set_timeout(timedelta(minutes=10))
    result = function(Rank(rank, size, store), *args)
    if rank == 0:
        torch.save(result, f"{folder}/result")
    dist.barrier()
    os._exit(0)  # NCCL's shutdown waits for ever on communicators that live graphs hold.


def on_ranks(size, function, *args):
    """What `function(rank, *args)` returns on rank 0."""
    if size == 1:
        return function(Rank(0, 1, None), *args)
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.set_forkserver_preload(["pytest", "braid.workers.loop"])  # Importing torch outlasts most tests.
        torch.multiprocessing.start_processes(_main, (size, folder, function, args), size, start_method="forkserver")
        return torch.load(Path(folder) / "result", weights_only=False)
