"""On real ranks, a seeded crowd of conversations gets the answers that each turn gets alone."""

import random

import pytest

from braid.engine.policy import Policy
from braid.engine.scheduler import Scheduler
from braid.protocol import Output, Request, Sampling
from tests.checkpoints import tiny_model
from tests.ranks import on_ranks

AGENTS, TURNS = 4, 3
MOST_TICKS = 200
SIZES = dict(max_num_seqs=3, max_num_batched_tokens=64, kv_cache_tokens=640, max_model_len=400, kv_offload_gb=0.02)
CROWDED = Policy(headroom=0, long_tokens=100, step_s=60)


def crowd(rank, seed):
    """Every turn with its output, and what the run exercised."""
    rng, leader = random.Random(seed), rank.leader
    leader.scheduler = Scheduler(leader.runner.info, policy=CROWDED)
    plans, launch = [], leader.runner.launch
    leader.runner.launch = lambda plan: plans.append(plan) or launch(plan)

    def words(least, most):
        return rng.choices(range(490), k=rng.randint(least, most))

    requests, latest = [], {}
    for tick in range(MOST_TICKS):
        arriving = []
        for agent in range(min(AGENTS, 1 + tick // 4)):
            turn, prompt = 0, words(140, 260)
            if last := latest.get(agent):
                output = rank.outputs[last.id]
                turn, prompt = int(last.id[-1]) + 1, last.prompt + output.tokens + words(1, 30)
                if turn == TURNS or not output.finish or rng.random() < 0.7:
                    continue
            sampling = Sampling(seed=rng.randrange(1000), temperature=rng.choice([0, 1]))
            latest[agent] = Request(f"{agent}.{turn}", prompt, rng.randint(2, 8), sampling, logprobs=0)
            rank.outputs[latest[agent].id] = Output(latest[agent].id)
            arriving.append(latest[agent])
        requests += arriving
        leader.tick(arriving)
        if len(requests) == AGENTS * TURNS and leader.idle:
            break
    started = [admission.request.id for plan in plans for admission in plan.admissions]
    exercised = dict(
        mixed=any(plan.chunks and plan.decoding for plan in plans),
        passing=started != [request.id for request in requests],
        restores=leader.scheduler.stats().restored_tokens > 0,
        ended=leader.idle and len(requests) == AGENTS * TURNS,
        freed=leader.scheduler.stats().kv_usage == 0 and not leader.runner.offloader.loading,
    )
    return [(request, rank.outputs[request.id]) for request in requests], exercised


def together_and_alone(rank, model, dcp, seed):
    def script(rank):
        turns, exercised = crowd(rank, seed)
        rank.leader.scheduler = Scheduler(rank.leader.runner.info, prefix_caching=False, policy=CROWDED)
        return [(output, *rank.generate([request])) for request, output in turns], exercised

    return rank.drive(rank.runner(model, dcp, num_speculative_tokens=2, **SIZES), script)


@pytest.mark.parametrize(
    ("family", "tp", "dcp", "seed"),
    [
        ("glm", 1, 1, 0),
        pytest.param("qwen3_5_text", 1, 1, 2, marks=pytest.mark.long),
        pytest.param("glm", 2, 1, 2, marks=pytest.mark.long),
        pytest.param("glm", 2, 2, 3, marks=pytest.mark.long),
    ],
)
def test_each_answer_in_a_crowd_equals_the_same_request_alone(draftable, tmp_path, family, tp, dcp, seed):
    model = draftable if family == "glm" else tiny_model(tmp_path, family, draftable=True)
    pairs, exercised = on_ranks(tp, together_and_alone, model, dcp, seed)
    assert all(exercised.values()), exercised
    for together, alone in pairs:
        assert (together.tokens, together.finish) == (alone.tokens, "length")
        wanted = [logprob.value for logprob in alone.logprobs]
        assert [logprob.value for logprob in together.logprobs] == pytest.approx(wanted, abs=1e-3)
