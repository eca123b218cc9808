"""Seeded random histories of the scheduler and the cache, on a toy device."""

import random

import pytest

from braid.engine.policy import Policy
from braid.protocol import Request
from tests.engine.toy import MODELS, VOCAB, Engine, expected, has_state, sizes

ARRIVAL_TICKS = 150


def random_engine(rng, layers, with_host):
    saved = rng.choice([1, 3, 20]) if has_state(layers) else 0
    host = {}
    if with_host:
        host = dict(host_blocks=rng.choice([9, 60, 900]), host_states=saved and rng.choice([2, 90]))
    blocks = rng.choice([30, 45, 60 if with_host else 200])
    info = sizes(blocks, drafts=rng.choice([0, 1, 3]), rows=rng.choice([16, 48]), saved=saved, **host)
    chosen = dict(headroom=rng.choice([0, 8]), long_tokens=rng.choice([12, 30]), time_slice=rng.choice([1, 8]))
    policy = Policy(backfill_share=0.25, starved_s=3, **chosen)
    return Engine(
        info,
        layers,
        seed=rng.random(),
        load_ticks=lambda: rng.choice([1, 1, 2, 9]),
        tick_s=rng.choice([0.1, 1]),
        prefix_caching=with_host or rng.random() < 0.8,
        policy=policy,
    )


def random_request(rng, name, stems):
    prompt = rng.choice(stems)[: rng.randint(0, 90)] + rng.choices(range(VOCAB), k=rng.randint(1, 40))
    stops = (0,) if rng.random() < 0.2 else ()
    return Request(name, prompt[:99], rng.randint(1, 60), stop_token_ids=stops, priority=rng.randint(0, 1))


def check_history(rng, layers, with_host):
    """Returns the engine, which has served it."""
    engine = random_engine(rng, layers, with_host)
    scheduler = engine.scheduler
    stems, wanted, got, finished = [[]], {}, {}, set()
    for tick in range(5000):
        if tick < ARRIVAL_TICKS and rng.random() < 0.3:
            request = random_request(rng, str(tick), stems)
            wanted[request.id], got[request.id] = expected(request, layers), []
            stems.append(request.prompt + wanted[request.id])
            engine.submit(request)
        aborted = []
        if tick < ARRIVAL_TICKS and wanted and rng.random() < 0.04:
            aborted = [rng.choice(list(wanted))]
        elif engine.device.loads and rng.random() < 0.05:
            aborted = [name for name, run in scheduler.running.items() if not run.allocation.ready][:1]
        for name in aborted:
            scheduler.abort(name)
            del wanted[name]
        if engine.device.loads and rng.random() < 0.01:
            scheduler.reset_prefix_cache(engine.now)
        for output in engine.tick():
            assert output.id in wanted and output.id not in finished
            got[output.id] += output.tokens
            if output.finish:
                finished.add(output.id)
        if tick >= ARRIVAL_TICKS and scheduler.idle:
            break
    assert {name: got[name] for name in wanted} == wanted
    assert wanted.keys() <= finished
    engine.assert_nothing_is_held()
    return engine


@pytest.mark.parametrize("with_host", [False, True], ids=["pool", "host"])
@pytest.mark.parametrize("model", MODELS)
def test_any_history_gives_every_request_its_own_tokens_and_frees_everything(model, with_host):
    seeds = range(30 if model == "attention" else 14)
    engines = [check_history(random.Random(f"{model} {seed}"), MODELS[model], with_host) for seed in seeds]

    stats = [engine.scheduler.stats() for engine in engines]
    assert any(each.preemptions for each in stats) and any(each.cached_tokens for each in stats)
    assert any(plan.decoding and plan.chunks for engine in engines for plan in engine.plans)
    for engine, each in zip(engines, stats, strict=True):
        info = engine.scheduler.info
        assert each.restored_tokens > 0 or info.host_blocks < 900 or info.host_states == 2


@pytest.mark.parametrize("seed", range(12))
def test_a_request_ends_within_a_bound_under_an_endless_flood_of_urgent_turns(seed):
    rng = random.Random(seed)
    policy = Policy(headroom=0, long_tokens=30, starved_s=2)
    info = sizes(rng.choice([28, 40]), seqs=rng.choice([2, 8]), rows=16, host_blocks=rng.choice([0, 200]))
    engine = Engine(info, seed=seed, policy=policy)
    prompts = [rng.choices(range(VOCAB), k=rng.choice([5, 60, 90])) for _ in range(3)]
    patient = {f"patient {number}": prompt for number, prompt in enumerate(prompts)}
    stem, flood_tokens, own_tokens = [1] * 12, 10, 8
    # Each in turn: becomes starved, waits for those that run, prefills in every fourth step, and decodes.
    each = policy.starved_s / engine.tick_s + 3 * flood_tokens + policy.oldest_first_every * 6 + own_tokens
    for tick in range(20 + int(len(patient) * each)):
        while engine.scheduler.stats().waiting < 3 + len(patient) * (tick > 20):
            prompt = stem + rng.choices(range(VOCAB), k=rng.randint(1, 16))
            engine.submit(Request(str(rng.random()), prompt, rng.randint(1, flood_tokens), priority=-(2**40)))
        if tick == 20:
            engine.submit(*(Request(name, prompt, own_tokens, priority=9) for name, prompt in patient.items()))
        for output in engine.tick():
            if output.finish:
                patient.pop(output.id, None)
    assert not patient
