"""The scheduler's rules, one to a test."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from braid.engine.blocks import RETURN_S
from braid.engine.plan import StepResult
from braid.engine.policy import Policy
from braid.engine.scheduler import Scheduler
from braid.protocol import Request
from tests.engine.toy import Engine, expected, sizes

POLICY = Policy(headroom=0, long_tokens=32)


def finishing_order(outputs):
    return [output.id for output in outputs if output.finish]


def rows(plan):
    return [len(chunk.tokens) for chunk in plan.chunks]


def test_admission_waits_rather_than_preempt():
    engine = Engine(sizes(blocks=30))
    outputs = engine.serve(*(Request(name, [1] * 20, 50, cache_salt=name) for name in "abc"))
    assert sum(len(output.tokens) for output in outputs) == 150
    assert engine.scheduler.stats().preemptions == 0


def test_a_stream_decodes_in_every_step_of_a_long_prefill():
    engine = Engine(sizes(rows=32))
    engine.submit(Request("stream", [1], 50))
    engine.tick()
    engine.submit(Request("long", [3] * 90, 1))
    engine.ticks(4)
    assert [(len(plan.decoding), rows(plan)) for plan in engine.plans[1:]] == [(1, [32]), (1, [32]), (1, [26]), (1, [])]


@pytest.mark.parametrize(("step_s", "chunk"), [(0.001, 256), (0.08, 1024), (0.13, 2048), (9, 4096)])
def test_the_step_time_sets_a_chunk_beside_a_stream_and_it_fills_a_bucket(step_s, chunk):
    engine = Engine(sizes(blocks=2000, rows=4096, length=6000), policy=Policy(step_s=step_s))
    engine.submit(Request("stream", [1], 50))
    engine.tick()
    engine.submit(Request("long", [3] * 5000, 1))
    engine.tick()
    assert rows(engine.plans[-1]) == [chunk]


def cuts(scheduler, step_s, *lengths):
    """The rows of each step for cold prompts that come together, if every step takes `step_s`."""
    for number, length in enumerate(lengths):
        scheduler.submit(Request(str(number), [number] * length, 1))
    steps = []
    while plan := scheduler.plan():
        steps.append(sum(rows(plan)))
        scheduler.commit([StepResult([0] if chunk.next_token is None else []) for chunk in plan.chunks], step_s)
    return steps


def large_scheduler():
    return Scheduler(replace(sizes(blocks=5000, rows=8192, length=1 << 18), block_tokens=64), prefix_caching=False)


def test_a_lone_prompt_is_cut_alike_whatever_steps_took_and_whatever_ran_before():
    scheduler = large_scheduler()
    for step_s in (0.001, 30, 0.3):
        assert cuts(scheduler, step_s, 32768) == [8192] * 4
        assert cuts(scheduler, step_s, 147456) == [8192] * 5 + [6144] * 15 + [4096] * 3 + [2048]
        for name in "ab":
            scheduler.submit(Request(name, [1] * 50000, 1))
        scheduler.plan()
        scheduler.commit([StepResult([])], step_s)
        for name in "ab":
            scheduler.abort(name)


def test_with_nobody_decoding_a_backlog_takes_the_largest_steps_at_any_depth():
    assert cuts(large_scheduler(), 30, 131072, 131072) == [8192] * 32


def test_a_short_turn_passes_a_long_prompt_and_has_the_step_to_itself():
    engine = Engine(sizes(rows=32), policy=POLICY)
    engine.submit(Request("long", [1] * 96, 1))
    engine.tick()
    assert finishing_order(engine.serve(Request("short", [2] * 5, 1))) == ["short", "long"]
    assert list(map(rows, engine.plans)) == [[32], [5], [32], [32]]


def test_a_turn_is_short_if_most_of_it_is_cached():
    engine = Engine(sizes(rows=16), policy=POLICY)
    engine.serve(Request("before", [2] * 80, 1))
    outputs = engine.serve(Request("long", [1] * 60, 1), Request("turn", [2] * 90, 1))
    assert finishing_order(outputs) == ["turn", "long"]


def test_a_long_prompt_keeps_a_quarter_of_the_steps():
    engine = Engine(sizes(rows=16), policy=POLICY)
    engine.submit(Request("long", [1] * 96, 1))
    engine.tick()
    for number in range(12):
        engine.submit(Request(str(number), [2] * 16, 1, priority=-1, cache_salt=str(number)))
        engine.tick()
    assert [plan.chunks[0].tokens[0] for plan in engine.plans[1:]] == [2, 2, 2, 1] * 3


@pytest.mark.parametrize(("priority", "order"), [(0, ["begun", "queued", "late"]), (-1, ["late", "begun", "queued"])])
def test_a_higher_priority_passes_the_queue_and_a_prompt_that_has_begun(priority, order):
    engine = Engine(sizes(blocks=200, rows=16), policy=POLICY)
    engine.submit(Request("begun", [1] * 90, 1), Request("queued", [2] * 90, 1))
    engine.tick()
    assert finishing_order(engine.serve(Request("late", [3] * 40, 1, priority=priority))) == order


@pytest.mark.parametrize("waited_s", [0, 5, 25], ids=["fresh", "reserving", "starved"])
def test_a_small_request_passes_one_that_does_not_fit_however_long_that_has_waited(waited_s):
    engine = Engine(sizes(blocks=100, length=390), tick_s=1, policy=Policy(headroom=0))
    engine.submit(Request("running", [1] * 200, 100))
    engine.ticks(8)
    engine.submit(Request("large", [2] * 300, 1))
    engine.ticks(waited_s + 1)
    assert engine.scheduler.stats().blocked == 1
    engine.submit(Request("small", [3] * 5, 1))
    assert finishing_order(engine.ticks(2)) == ["small"]


def test_a_request_that_has_waited_reserves_the_blocks_that_come_free():
    engine = Engine(sizes(blocks=100, length=390), tick_s=1, policy=Policy(headroom=0))
    engine.submit(Request("running", [1] * 200, 20))
    engine.ticks(8)
    engine.submit(Request("large", [2] * 300, 1))
    engine.ticks(3)
    assert finishing_order(engine.serve(Request("would fit", [3] * 60, 40))) == ["running", "large", "would fit"]


def fleet(host_blocks):
    """One agent is between turns with 25 blocks, another decodes with 30, and 45 have never been used."""
    info = sizes(blocks=100, rows=128, length=390, host_blocks=host_blocks)
    engine = Engine(info, policy=POLICY)
    engine.serve(Request("paused", [1] * 101, 1), Request("busy", [2] * 101, 1))
    engine.submit(Request("busy", [2] * 110, 280))
    engine.ticks(2)
    return engine


@pytest.mark.parametrize("host_blocks", [0, 1000])
@pytest.mark.parametrize(("tokens", "priority", "starts"), [(160, 0, True), (240, 0, False), (240, -1, True)])
def test_a_long_prompt_leaves_room_for_an_agent_between_turns(host_blocks, tokens, priority, starts):
    engine = fleet(host_blocks)
    engine.submit(Request("long", [3] * tokens, 1, priority=priority))
    assert ("long" in finishing_order(engine.ticks(4))) == starts
    stats = engine.scheduler.stats()
    assert (stats.blocked, stats.blocked_short, stats.waiting_tokens) == ((0, 0, 0) if starts else (1, 0, tokens))


def test_in_a_crowded_pool_a_long_prompt_gets_only_its_share_so_that_turns_end_sooner():
    engine = Engine(sizes(blocks=100, rows=16, length=390), policy=POLICY)
    engine.serve(Request("agent", [2] * 101, 1))
    engine.submit(Request("agent", [2] * 110, 280))
    engine.ticks(2)
    engine.submit(Request("long", [3] * 240, 1))
    engine.ticks(9)
    assert [bool(plan.chunks) for plan in engine.plans[-9:]] == [True, False, False, False] * 2 + [True]


@pytest.mark.parametrize(
    ("host_blocks", "time_slice", "priority", "swaps"),
    [(1000, 20, 0, True), (0, 20, 0, False), (1000, 80, 0, False), (1000, 20, -1, False)],
    ids=["swaps", "no host cache", "within its slice", "more urgent"],
)
def test_in_a_full_pool_a_long_answer_waits_in_host_memory_for_an_agent_that_comes_back(
    host_blocks, time_slice, priority, swaps
):
    info = sizes(blocks=100, rows=256, length=390, host_blocks=host_blocks)
    engine = Engine(info, policy=Policy(headroom=0, time_slice=time_slice))
    engine.serve(Request("agent", [1] * 201, 1))
    answer = Request("answer", [2] * 220, 80, priority=priority)
    engine.submit(answer)
    outputs = engine.ticks(30)
    outputs += engine.serve(Request("agent", [1] * 210, 5))
    assert finishing_order(outputs)[0] == ("agent" if swaps else "answer")
    assert [token for each in outputs if each.id == "answer" for token in each.tokens] == expected(answer, length=390)
    assert max(rows(plan)[0] for plan in engine.plans[2:] if plan.chunks) <= 10 or not host_blocks


def test_an_answer_is_not_swapped_out_for_a_less_urgent_agent_that_comes_back_beside_an_urgent_one():
    engine = Engine(sizes(blocks=100, rows=256, length=390, host_blocks=1000), policy=Policy(headroom=0, time_slice=5))
    engine.serve(Request("large", [1] * 201, 1), Request("small", [3] * 41, 1))
    engine.submit(Request("answer", [2] * 220, 60))
    engine.ticks(10)
    outputs = engine.serve(Request("large", [1] * 210, 5, priority=1), Request("small", [3] * 45, 5))
    assert finishing_order(outputs) == ["small", "answer", "large"]
    assert engine.scheduler.stats().preemptions == 0


def test_a_swapped_out_answer_does_not_wait_for_each_older_request_to_starve():
    policy = Policy(headroom=0, time_slice=5)
    engine = Engine(sizes(blocks=100, rows=256, length=390, host_blocks=5000), tick_s=1, policy=policy)
    engine.serve(Request("agent", [1] * 201, 1))
    engine.submit(*(Request(f"older {n}", [4] * 260, 1, priority=2, cache_salt=str(n)) for n in range(5)))
    engine.submit(Request("answer", [2] * 220, 60, priority=1))
    heard_at = []
    while "answer" in engine.scheduler:
        if engine.now > 10 and engine.scheduler.stats().waiting < 8:
            engine.submit(Request(f"urgent {engine.now}", [1] * 210, 4))
        heard_at += [engine.now for output in engine.tick() if output.id == "answer"]
    longest_pause = max(later - earlier for earlier, later in pairwise(heard_at))
    assert policy.starved_s < longest_pause < 2 * policy.starved_s


def test_conversations_between_turns_count_as_using_the_cache_until_they_stay_away():
    engine = Engine(sizes(blocks=40, host_blocks=100))
    engine.serve(Request("once", [1] * 81, 1), Request("agent", [2] * 61, 1))
    engine.serve(Request("agent", [2] * 81, 1))
    stats = engine.scheduler.stats()
    assert (stats.kv_usage, stats.context_usage) == (0, pytest.approx(0.2))
    engine.now += RETURN_S
    engine.tick()
    assert engine.scheduler.stats().context_usage == 0


def test_no_room_is_kept_while_no_conversation_runs():
    engine = fleet(host_blocks=0)
    engine.scheduler.abort("busy")
    engine.submit(Request("long", [3] * 380, 1))
    assert finishing_order(engine.ticks(4)) == ["long"]


def test_waiting_tokens_leave_out_what_is_cached_and_the_prompt_that_is_being_served():
    engine = Engine(sizes(rows=16), policy=POLICY)
    engine.serve(Request("before", [2] * 81, 1))
    engine.submit(Request("turn", [2] * 90, 1), Request("long", [1] * 60, 1))
    assert engine.scheduler.stats().waiting_tokens == 10 + 60
    engine.ticks(2)
    assert engine.scheduler.stats().waiting_tokens == 0
