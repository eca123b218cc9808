"""The simulated node, held to real ranks on the CPU."""

import json

import pytest
import torch

from braid.comm.collectives import Content
from braid.comm.simulated import simulated_group
from braid.ops.cost import MeasuredLoad, cost
from braid.ops.link import Link, Traffic
from braid.ops.tracing import traced
from braid.protocol import Request, Sampling
from tests import make_checkpoint
from tests.comm.recording import recorded
from tests.ranks import Rank, on_ranks

RANKS = 4
SETTINGS = dict(
    num_speculative_tokens=2,
    benchmark_accepted_length=2,  # So that real and random weights take the same steps.
    max_num_seqs=4,
    max_num_batched_tokens=64,
    kv_cache_tokens=2048,
    max_model_len=200,
)


def requests():
    sampling = Sampling(temperature=1, top_p=0.9, seed=0)
    return [Request(str(n), list(range(n, 500, step)), 5, sampling) for n, step in enumerate((5, 30, 200))]


def received(call):
    """What a ring brings each rank."""
    pieces = {"all_reduce": 2 / call.ranks, "reduce_scatter": 1 / call.ranks, "all_to_all": 1 / call.ranks}
    return round(call.nbytes * pieces.get(call.kind, 1) * (call.ranks - 1))


def real_traffic(rank, model):
    found = {}
    for dcp in (1, 2, 4):
        runner = rank.runner(model, dcp, **SETTINGS)
        with recorded() as calls:
            rank.drive(runner, lambda rank: rank.generate(requests()))
        found[dcp] = Traffic(calls=len(calls), bytes=sum(map(received, calls)))
    return found


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint.write_checkpoint("tiny", tmp_path_factory.mktemp("tiny"), 4)


@pytest.fixture(scope="module")
def config_alone(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text())))
    return folder


def simulate(folder, dcp, script):
    rank = Rank(0, RANKS, None)
    runner = rank.runner(folder, dcp, benchmark_simulated_node=True, **SETTINGS)
    rank.size = 1
    runner.world.link.take_traffic()
    return runner, rank.drive(runner, script)


def test_the_calls_and_bytes_are_those_of_real_ranks(model, config_alone):
    for dcp, real in on_ranks(RANKS, real_traffic, model).items():
        runner, outputs = simulate(config_alone, dcp, lambda rank: rank.generate(requests()))
        assert real.calls > 50 and runner.world.link.take_traffic() == real
        assert [(len(output.tokens), output.error) for output in outputs] == [(5, None)] * 3


def test_tokens_of_any_share_route_apart_and_a_rank_keeps_its_share_of_the_selected_keys(config_alone):
    load, counts = MeasuredLoad(), []

    def watch(name, args, call):
        cost(name, args, load)
        result = call()
        if name == "index_merge":
            counts.append(result.counts)
        return result

    def script(rank):
        with traced(rank.leader.runner.step.ops, watch):
            rank.generate([Request("a", list(range(400, 464)), 3, Sampling(seed=0))])

    simulate(config_alone, RANKS, script)
    assert load.visits[0].count_nonzero() == 12 and load.visits[0].max() < 2 * load.visits[0].float().mean()
    assert counts[-1].max() == 16 // RANKS


def test_gathered_tokens_differ_by_peer_and_keep_their_size():
    states, ids = torch.randn(5, 64).bfloat16(), torch.tensor([[0, 5, 12], [-1, -1, -1]], dtype=torch.int32)
    group = simulated_group(RANKS, Link(torch.device("cpu")))
    all_states, all_ids = group.all_gather_many(states, ids, contents=[Content(states=True), Content(experts=12)])
    assert torch.equal(all_states[0], states) and torch.equal(all_states.abs(), states.abs().expand(RANKS, -1, -1))
    assert len(all_states.flatten(0, 1).unique(dim=0)) == RANKS * 5
    assert all_ids[:, 0].tolist() == [[0, 5, 12], [1, 4, 12], [2, 7, 12], [3, 6, 12]] and (all_ids[:, 1] == -1).all()
