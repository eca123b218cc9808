"""The simulated node, held to real ranks on the CPU."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import braid
from braid.comm.crossovers import Crossovers
from braid.comm.group import Partial
from braid.comm.simulated import simulated_group, with_simulated_routes
from braid.comm.world import World, with_dcp
from braid.config import Config
from braid.ops.cost import MeasuredLoad, cost
from braid.ops.gpu import H200
from braid.ops.kernels import nvrtc
from braid.ops.kernels.mirror import mirror
from braid.ops.link import Content, Link, Traffic, as_sent_by
from braid.ops.table import Ops
from braid.ops.tensors import AttentionState, Norm
from braid.ops.tracing import traced
from braid.protocol import Request, Sampling
from braid.workers import comm_setup
from tests import make_checkpoint
from tests.comm import emulated
from tests.comm.recording import recorded
from tests.ops import emulator
from tests.prefill_ways import count_ways, small_prefills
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
    shares = {"all_reduce": 2 / call.ranks, "all_to_all": 1 / call.ranks}
    return round(call.nbytes * shares.get(call.kind, 1) * (call.ranks - 1))


def real_traffic(rank, model, prefills):
    found = {}
    for dcp in (1, 2, 4):
        with prefills(), recorded() as calls:
            runner = rank.runner(model, dcp, **SETTINGS)
            calls.clear()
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


@pytest.mark.parametrize("prefills", [nullcontext, pytest.param(small_prefills, marks=pytest.mark.long)])
def test_the_calls_and_bytes_are_those_of_real_ranks(model, config_alone, prefills):
    def script(rank):
        return count_ways(rank.leader.runner), rank.generate(requests())

    for dcp, real in on_ranks(RANKS, real_traffic, model, prefills).items():
        with prefills():
            runner, (ways, outputs) = simulate(config_alone, dcp, script)
        assert any(gathered for gathered, _ in ways) == (prefills is small_prefills and dcp > 1)
        assert real.calls > 50 and runner.world.link.take_traffic() == real
        assert [(len(output.tokens), output.error) for output in outputs] == [(5, None)] * 3


def test_an_engine_of_eight_ranks_is_one_process_that_needs_no_weights(model, tmp_path, capfd):
    shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    layout = dict(tensor_parallel_size=8, decode_context_parallel_size=4, benchmark_simulated_node=True)
    with braid.Engine(tmp_path / "model", device="cpu", **layout, **SETTINGS) as engine:
        [output] = engine.generate([list(range(40))], max_tokens=6, ignore_eos=True)
    assert len(output.tokens) == 6 and capfd.readouterr().err.count("benchmark_simulated_node runs one rank of 8") == 1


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
    all_states, all_ids = group.all_gather_many(states, ids, contents=[Content(activations=True), Content(experts=12)])
    assert torch.equal(all_states[0], states) and torch.equal(all_states.abs(), states.abs().expand(RANKS, -1, -1))
    assert len(all_states.flatten(0, 1).unique(dim=0)) == RANKS * 5
    assert all_ids[:, 0].tolist() == [[0, 5, 12], [1, 4, 12], [2, 7, 12], [3, 6, 12]] and (all_ids[:, 1] == -1).all()


WIDTH, SUM_ROWS = 128, (1, 4, 5, 270)  # Up to 4 rows take one shot. From 265, a block takes two turns.
LIMITS = dict(one_shot=8 * WIDTH, two_shot=540 * WIDTH)


def exchanges(group):
    """Yields each exchange's result, and what simulated peers make of it."""
    for rows in SUM_ROWS:
        terms, residual = torch.randn(rows, 1, WIDTH).bfloat16(), torch.randn(rows, WIDTH).bfloat16()
        _, stream = group.add_norm(Ops(), Partial(terms), residual, Norm(residual[0], 1e-5), False)
        yield stream, terms[:, 0] + residual
    heads = torch.randn(3, 1, 1, 256).bfloat16().repeat(1, 1, RANKS, 1)
    yield group.gather_heads(Ops(), heads[:, :, 0], heads.dtype), heads.flatten(1)
    merged, _ = group.reduce_heads(Ops(), AttentionState(heads, torch.zeros(3, 1, RANKS)), heads.dtype, fp8=False)
    yield merged.values, heads[:, 0, 0]


def real_sums(rank, folder):
    group = emulated.open_world(rank, folder, WIDTH, **LIMITS).tp
    before, traffic = emulated.bytes_posted_to_peers(), []
    for _ in exchanges(group):
        hops = group.calls["one_shot"] + 2 * group.calls["two_shot"] + group.calls["heads"]
        traffic.append(Traffic(hops=hops, bytes=emulated.bytes_posted_to_peers() - before))
    return traffic


@emulated.needs_emulator
def test_our_kernels_count_the_hops_and_bytes_that_real_ranks_send(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "_run", partial(emulated._run, tmp_path))
    link = Link(torch.device("cpu"))
    limits = Crossovers(gpu="", ranks=RANKS, flashinfer=0, swap=1 << 16, **LIMITS)
    group, total = with_simulated_routes(simulated_group(RANKS, link), link, WIDTH, limits), Traffic()
    for (stream, own), real in zip(exchanges(group), on_ranks(RANKS, real_sums, tmp_path), strict=True):
        total = total.plus(link.take_traffic())
        assert total == real and torch.equal(stream, own)
    assert total.hops == 8 and group.traffic == total

    sent, ids = torch.randn(RANKS, 3, 40), torch.arange(-1, 14, dtype=torch.int32)
    assert torch.equal(group.all_to_all(sent), sent)
    assert link.take_traffic() == Traffic(hops=1, bytes=sent[1:].nbytes)
    states, all_ids = group.all_gather_many(sent, ids, contents=[Content(activations=True), Content(experts=12)])
    check_gathered(states, sent, all_ids, ids)


@pytest.mark.parametrize(
    ("settings", "routes"),
    [
        ({}, ["one_shot", "two_shot", "swap"]),
        ({"communication_backend": "symm_mem"}, ["one_shot", "two_shot", "swap"]),
        ({"communication_backend": "flashinfer"}, []),
        ({"communication_backend": "nccl"}, []),
        ({"kernel_backend": "portable"}, []),
    ],
)
def test_a_simulated_rank_gets_its_routes_by_the_start_up_of_a_real_one(monkeypatch, settings, routes):
    monkeypatch.setattr(comm_setup, "own_card", lambda device: emulated.cards(1)[0])
    config = Config(model="m", tensor_parallel_size=8, decode_context_parallel_size=4, **settings)
    link = Link(torch.device("meta"))
    world = with_dcp(World(torch.device("cuda"), tp=simulated_group(8, link), link=link), config.layout)
    ops = Ops().use_kernels(H200._replace(portable=config.kernel_backend == "portable"))
    world = comm_setup.open_fast_routes(config, world, ops, 6144, 8192, str)
    assert [route.name for route in world.tp.routes] == routes
    assert [route.name for route in world.dcp.routes] == routes[2:]
    assert world.describe_ranks("a card") == ["a card"] * 8


def check_gathered(states, x, all_ids, ids):
    assert torch.equal(states[0], x) and torch.equal(states.abs(), x.abs().expand_as(states))
    assert all(0.3 < (states[peer] == x).float().mean() < 0.7 for peer in range(1, RANKS))
    assert all(torch.equal(all_ids[peer], as_sent_by(peer, ids, Content(experts=12), RANKS)) for peer in range(RANKS))


@emulated.needs_emulator
@pytest.mark.parametrize("instant", [False, True])
def test_the_stand_in_for_nccl_copies_and_takes_the_link_for_the_rules_time(monkeypatch, instant):
    monkeypatch.setattr(nvrtc, "_run", emulator._run)
    monkeypatch.setattr("braid.ops.kernels.mirror.SMS", 1)
    monkeypatch.setattr("braid.ops.kernels.mirror.NCCL_SMS", 1)
    link, x, ids = Link(torch.device("cpu")), torch.randn(9, 64).bfloat16(), torch.arange(-1, 14, dtype=torch.int32)
    states, all_ids = x.new_zeros(RANKS, 9, 64), ids.new_zeros(RANKS, 15)
    link.set_instant(instant)
    link.state[1] = busy_until = 1_000_000  # Another transfer has the link for the emulator's first millisecond.
    mirror(link, [(states, x, Content(activations=True)), (all_ids, ids, Content(experts=12))], RANKS, sent=3_500_000)
    check_gathered(states, x, all_ids, ids)
    assert link.take_traffic() == Traffic(calls=1, bytes=3_500_000)
    assert link.state[1] - busy_until == pytest.approx(0 if instant else 10_000, abs=5)
