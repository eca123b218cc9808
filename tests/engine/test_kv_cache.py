"""What the cache keeps, shares, restores and forgets, seen through the requests that it serves."""

import pytest

from braid.engine.blocks import RETURN_S
from braid.protocol import Request
from tests.engine.toy import MODELS, Engine, has_state, sizes

STORY = [1, 2, 3] * 27
every_model = pytest.mark.parametrize("model", MODELS)


def engine_for(model, saved=8, **options):
    layers = MODELS[model]
    return Engine(sizes(saved=saved * has_state(layers), **options), layers)


def cached(engine, *prompts):
    """For each prompt, served alone."""
    return [engine.serve(Request("a", prompt, 1))[0].cached_tokens for prompt in prompts]


@every_model
def test_requests_that_arrive_together_share_a_prompt_unless_their_salts_differ(model):
    requests = [
        Request(name, [1, 2, 3] * 14, 1, cache_salt=salt) for name, salt in zip("abc", ["", "", "x"], strict=True)
    ]
    outputs = engine_for(model).serve(*requests)
    assert {output.id: output.cached_tokens for output in outputs} == {"a": 0, "b": 40, "c": 0}


@pytest.mark.parametrize("model", ["recurrent", "window"])
def test_a_model_with_state_resumes_from_a_prompts_end_and_from_where_prompts_have_parted(model):
    system = [1, 2, 3] * 7
    prompts = system + [0] * 10, system + [0] * 30, system + [4] * 10, system + [2] * 10
    assert cached(engine_for(model), *prompts) == [0, 28, 0, 20]


@every_model
@pytest.mark.parametrize("host", [0, 1])
def test_a_reset_forgets_blocks_and_states(model, host):
    engine = engine_for(model, host_blocks=100 * host, host_states=9 * host)
    cached(engine, STORY)
    engine.scheduler.reset_prefix_cache()
    # The longer prompt brings the blocks back, but saves no state where the story ends.
    assert cached(engine, STORY + [0] * 12, STORY) == [0, 0 if has_state(MODELS[model]) else 80]


def test_a_request_that_ran_across_a_reset_leaves_nothing_cached():
    engine = engine_for("attention", host_blocks=100)
    engine.submit(Request("running", STORY, 9))
    engine.tick()
    engine.scheduler.reset_prefix_cache()
    engine.serve()
    assert cached(engine, STORY) == [0]


@pytest.mark.parametrize("host_blocks", [0, 45])
@pytest.mark.parametrize(("away_s", "kept"), [(RETURN_S / 2, True), (RETURN_S, False)])
def test_an_agent_between_turns_outlasts_newer_prompts_that_nobody_continued(host_blocks, away_s, kept):
    engine = engine_for("attention", blocks=30 if host_blocks else 45, host_blocks=host_blocks)
    cached(engine, STORY[:60], STORY)
    engine.now += away_s
    cached(engine, [0] * 85, [4] * 85, [2] * 85)
    assert cached(engine, STORY) == [80 * kept]


def test_a_prompt_that_was_only_repeated_does_not_outlast_newer_ones():
    engine, newer = engine_for("attention", blocks=50), ([0] * 85, [4] * 85)
    assert cached(engine, STORY, STORY, *newer, *newer) == [0, 80, 0, 0, 84, 84]


def test_the_prefix_of_a_waiting_request_is_kept_however_long_it_waits():
    engine = Engine(sizes(blocks=45, seqs=1), tick_s=1)
    cached(engine, STORY)
    engine.submit(Request("running", [0], 2 * int(RETURN_S)))
    engine.tick()
    engine.submit(Request("waits", STORY, 1))
    engine.ticks(int(RETURN_S) + 5)
    assert engine.scheduler.cache.awaited_blocks == 20


@pytest.fixture(params=MODELS)
def evicted(request):
    """The host has 20 blocks of STORY and 20 of zeros, and the device has none. A load takes ten ticks."""
    engine = engine_for(request.param, saved=1, blocks=46, host_blocks=200, host_states=9)
    engine.device.load_ticks = lambda: 10
    cached(engine, STORY, [0] * 81, [4] * 93, [2] * 93)
    return engine


def test_an_evicted_prefix_returns_once_for_all_who_share_its_salt(evicted):
    outputs = evicted.serve(Request("a", STORY, 1), Request("b", STORY, 1), Request("c", STORY, 1, cache_salt="other"))
    assert {output.id: output.cached_tokens for output in outputs} == {"a": 80, "b": 80, "c": 0}
    stats = evicted.scheduler.stats()
    assert (stats.restored_tokens, stats.offloaded_tokens) == (80, 80 + 80 + 92 + 92 + 80)


def test_restores_run_side_by_side(evicted):
    evicted.submit(Request("a", STORY, 1), Request("b", [0] * 81, 1))
    assert {output.id: output.cached_tokens for output in evicted.ticks(12)} == {"a": 80, "b": 80}


def test_a_restore_holds_up_nobody_and_outlives_its_request(evicted):
    evicted.submit(Request("stream", [1], 40))
    evicted.tick()
    evicted.submit(Request("gone", STORY, 1))
    for tick in range(11):
        assert [output.id for output in evicted.tick()] == ["stream", "later"][: 1 + (tick == 3)]
        if tick == 1:
            evicted.submit(Request("later", [2, 2], 1))
        if tick == 4:
            evicted.scheduler.abort("gone")
    assert evicted.scheduler.stats().restored_tokens == 80
    assert [output.cached_tokens for output in evicted.serve(Request("a", STORY, 1)) if output.id == "a"] == [80]
    assert evicted.scheduler.stats().restored_tokens == 80
    evicted.assert_nothing_is_held()


@pytest.mark.parametrize("ticks", [0, 4])
def test_a_reset_empties_the_host_too_even_in_mid_restore(evicted, ticks):
    evicted.submit(Request("a", STORY, 1))
    evicted.ticks(ticks)
    evicted.scheduler.reset_prefix_cache()
    assert [output.cached_tokens for output in evicted.serve()] == [0]
