"""Routing, autoscaling and output collectors, without Ray."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from braid.config import Autoscaling, ConfigError
from braid.deployments import build_app
from braid.deployments.fleet import Fleet
from braid.deployments.output_collector import OutputCollector
from braid.deployments.prefixes import PrefixIndex, prompt_hashes, session_hashes
from braid.deployments.scaling import demand, replicas_for_demand
from braid.deployments.wire import STATUS_S, Status
from braid.protocol import EngineInfo, Output, Request, Stats, packed

INFO = EngineInfo(512, 1 << 16, max_num_seqs=32, max_num_batched_tokens=512, block_tokens=64, blocks=4096, drafts=0)


def status(name, prefix_hashes=(), **stats):
    return Status(name, INFO, Stats(**stats), {}, {}, list(prefix_hashes))


def fleet_of(*statuses):
    fleet = Fleet()
    for each in statuses:
        fleet.update(each)
    return fleet


def request(prompt, **fields):
    return Request("r", packed(prompt), 1, **fields)


@pytest.mark.parametrize("ingresses", [1, 3])
def test_agents_with_one_system_prompt_spread_out_and_stay_on_their_cache(ingresses):
    rng = random.Random(0)
    caches = {name: PrefixIndex(INFO) for name in "abc"}
    fleets = [fleet_of(*map(status, caches)) for _ in range(ingresses)]
    system = rng.choices(range(512), k=2048)
    agents, unbounded = [list(system) for _ in range(32)], PrefixIndex(INFO)
    served, hits, possible = Counter(), 0, 0
    for _ in range(10):
        for history in rng.sample(agents, 32):
            history += rng.choices(range(512), k=rng.randint(70, 300))
            name, prefix_hashes = rng.choice(fleets).preferred(request(history))[0], prompt_hashes(request(history), 64)
            served[name] += 1
            hits += caches[name].matched_blocks(prefix_hashes)
            possible += unbounded.matched_blocks(prefix_hashes)
            for cache in (caches[name], unbounded):
                cache.add(reversed(prefix_hashes))
            for fleet in fleets:
                fleet.update(status(name, reversed(prefix_hashes)))
    assert hits >= 0.95 * possible
    assert max(served.values()) <= 1.5 * 320 / 3


def test_turns_shorter_than_a_block_stay_on_their_cache():
    fleet = fleet_of(status("idle"), status("home", prompt_hashes(request(range(256)), 64), running=9))
    assert {fleet.preferred(request(range(length)))[0] for length in range(260, 320, 5)} == {"home"}


def test_a_full_replica_spills_over_and_a_new_one_takes_no_conversation():
    turn = request(range(256))
    prefix_hashes = prompt_hashes(turn, 64)
    assert fleet_of(status("new"), status("home", prefix_hashes, running=20)).preferred(turn)[0] == "home"
    assert fleet_of(status("new"), status("home", prefix_hashes, running=32)).preferred(turn)[0] == "new"
    out_of_room = status("home", prefix_hashes, running=2, waiting=1, blocked=1, blocked_short=1)
    assert fleet_of(status("new"), out_of_room).preferred(turn)[0] == "new"


@pytest.mark.parametrize(("new_tokens", "chosen"), [(700, "home"), (20_000, "busier")])
def test_a_replica_that_holds_long_prompts_back_keeps_its_short_turns_and_gets_no_long_ones(new_tokens, chosen):
    prefix_hashes = prompt_hashes(request(range(30_000)), 64)
    home = status("home", prefix_hashes, running=2, waiting=1, blocked=1, kv_usage=0.95)
    assert fleet_of(status("busier", running=9), home).preferred(request(range(30_000 + new_tokens)))[0] == chosen


def test_a_prefix_that_only_host_memory_holds_still_attracts():
    turn, later = request(range(128)), prompt_hashes(request(range(1, 257)), 64)
    for host_blocks, chosen in ((0, "idle"), (6, "home")):
        home = status("home", prompt_hashes(turn, 64) + later, running=1)
        home = replace(home, info=replace(INFO, blocks=4, host_blocks=host_blocks))
        assert fleet_of(status("idle"), home).preferred(turn)[0] == chosen


def test_replicas_with_different_block_sizes_each_attract_their_own_conversations():
    first, second = request([1] * 1100), request([1] * 600 + [2] * 500)
    fine = status("fine", prompt_hashes(first, 64))
    coarse = replace(status("coarse", prompt_hashes(second, 512)), info=replace(INFO, block_tokens=512))
    assert fleet_of(fine, coarse).preferred(second)[0] == "coarse"
    assert fleet_of(coarse, fine).preferred(first)[0] == "fine"


def test_a_session_returns_to_its_replica_when_no_prefix_decides():
    turn = request([1], session_id="s")
    assert fleet_of(status("a"), status("b", session_hashes(turn), running=3)).preferred(turn)[0] == "b"


def test_a_burst_spreads_before_any_status_shows_it():
    fleet = fleet_of(status("a"), status("b"))
    assert Counter(fleet.preferred(request([n]))[0] for n in range(10)) == {"a": 5, "b": 5}


def test_marks_depend_on_the_salt():
    assert prompt_hashes(request(range(64)), 64) != prompt_hashes(request(range(64), cache_salt="x"), 64)


def test_a_silent_replica_is_first_avoided_then_forgotten():
    fleet = fleet_of(status("a"))
    assert not any(fleet.tick(60) for _ in range(int(30 / STATUS_S)))
    assert fleet.preferred(request([1])) == []
    assert [name for _ in range(int(31 / STATUS_S)) for name in fleet.tick(60)] == ["a"]


def test_only_a_new_step_shows_that_an_engine_runs():
    fleet, idle = Fleet(), []
    for steps in (5, 5, 6, 6):
        fleet.update(status("a", steps=steps))
        idle.append(fleet.idle_s)
        fleet.tick(60)
    assert idle == [float("inf"), float("inf"), 0, STATUS_S]


def test_the_queue_is_bounded_by_own_streams_and_by_everyones():
    assert not fleet_of(status("a", waiting=3)).overloaded(streams=35, max_queued=4)
    assert fleet_of(status("a")).overloaded(streams=36, max_queued=4)
    assert fleet_of(status("a", waiting=2), status("b", waiting=2)).overloaded(streams=0, max_queued=4)


@pytest.mark.parametrize(
    ("engines", "wanted"),
    [
        ([Stats(), Stats()], 0),
        ([Stats(running=1), Stats(running=1)], 1),
        ([Stats(running=2, kv_usage=0.9)], 2),
        ([Stats(running=2, kv_usage=0.1, context_usage=0.9)], 2),
        ([Stats(running=1, waiting=2, waiting_tokens=150_000)], 3),
        ([Stats(running=32, waiting=40)], 3),
        ([], 7),
    ],
)
def test_replicas_follow_whichever_limit_binds(engines, wanted):
    demands = {index: demand(stats, INFO, Autoscaling()) for index, stats in enumerate(engines)}
    context = SimpleNamespace(aggregated_metrics={"demand": demands}, target_num_replicas=7)
    assert replicas_for_demand(context)[0] == wanted


def test_unread_outputs_merge_and_a_gap_ends_the_stream_after_them():
    async def scenario():
        collector = OutputCollector("a")
        for number, token in [(0, 10), (1, 11), (3, 13), (4, 14)]:
            collector.put(number, Output("r", [token]))
        return await collector.get(), await collector.get(), collector.lost

    merged, after, lost = asyncio.run(scenario())
    assert merged.tokens == [10, 11] and after is None and lost


def test_bad_args_are_named_and_the_key_is_not_repeated():
    with pytest.raises(ConfigError, match="tensor_paralel_size"):
        build_app({"model": "m", "tensor_paralel_size": 2})
    with pytest.raises(ConfigError, match="set api_key_file") as caught:
        build_app({"api_key": "hunter2", "model": "m"})
    assert "hunter2" not in str(caught.value)
