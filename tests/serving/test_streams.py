"""Resumption, over a stand-in for the replicas: one engine that takes all its requests with it when it dies."""

import asyncio
from contextlib import contextmanager

import pytest

from braid.api.backend import Unavailable
from braid.config import Config
from braid.deployments import streams as resuming
from braid.deployments.fleet import Fleet
from braid.deployments.mailbox import Mailbox
from braid.deployments.streams import TRIAL_TOKENS, Streams
from braid.deployments.wire import Lost
from braid.protocol import Output, Request, Sampling

TOKENS = 10 * TRIAL_TOKENS


class Board:
    """A request's tokens count up from 0. The engine dies in any step for which `fatal(step, prompts)` holds."""

    def __init__(self, fatal):
        self.fleet, self.fatal, self.running, self.attempts, self.deaths = Fleet(), fatal, {}, [], 0

    async def await_replica(self):
        pass

    @contextmanager
    def dispatch(self, request):
        self.attempts.append(request)
        self.running[mailbox := Mailbox("a")] = request, enumerate(range(len(request.generated), TOKENS))
        yield mailbox

    def step(self, step):
        dies = self.fatal(step, [request.prompt for request, _ in self.running.values()])
        self.deaths += dies
        for mailbox, (_, tokens) in list(self.running.items()):
            number, token = next(tokens)
            if dies:
                mailbox.lose(Lost("rank 0 died: SECRET"))
            mailbox.put(
                number, Output("key", [token], cached_tokens=step, finish="length" * (token == TOKENS - 1) or None)
            )
            mailbox.wake()
            if mailbox.lost or mailbox.finished:
                del self.running[mailbox]


def run(board, prompts, tries=1, **settings):
    """For each prompt, its error or its outputs, after up to `tries` tries that end in a refusal."""

    async def read(streams, prompt):
        for number in range(tries):
            request = Request(f"r{number}", prompt, TOKENS, Sampling(seed=number or None), prompt_logprobs=1)
            outputs = [output async for output in streams.generate(request)]
            if outputs[-1].finish != "error":
                break
        return outputs

    async def scenario():
        streams = Streams(Config(model="m", **settings), board)
        readers = asyncio.gather(*(read(streams, prompt) for prompt in prompts), return_exceptions=True)
        for step in range(10 * TOKENS):
            await asyncio.sleep(0)
            board.step(step)
        return readers.result()

    return asyncio.run(scenario())


def whole(outputs):
    return isinstance(outputs, list) and [token for each in outputs for token in each.tokens] == list(range(TOKENS))


def test_a_resumed_request_keeps_its_seed_and_usage_and_scores_its_prompt_once():
    board = Board(lambda step, _: step == 9)
    [outputs] = run(board, [[1]])
    first, second = board.attempts
    assert whole(outputs) and len({(output.id, output.cached_tokens) for output in outputs}) == 1
    assert first.sampling.seed == second.sampling.seed is not None
    assert (first.prompt_logprobs, second.prompt_logprobs) == (1, None)


@pytest.mark.parametrize("place", range(4))
def test_a_poisonous_request_fails_on_its_third_loss_and_no_other_fails(place):
    board = Board(lambda _, prompts: [place] in prompts)
    results = run(board, [[number] for number in range(4)], tries=3)
    assert "refused for 600 s" in results.pop(place)[-1].error and all(map(whole, results)) and board.deaths == 3


def test_a_refused_request_gets_a_new_trial_once_its_time_is_up(monkeypatch):
    monkeypatch.setattr(resuming, "QUARANTINE_S", 0)
    board = Board(lambda _, prompts: bool(prompts) and board.deaths < 3)
    assert whole(run(board, [[1]], tries=2)[0]) and board.deaths == 3


def test_a_request_holds_a_place_in_the_queue_for_each_of_its_sequences():
    streams = Streams(Config(model="m", max_queued_requests=4), Board(None))
    for _ in range(2):
        with streams.admission(3), streams.admission(8), pytest.raises(Unavailable, match="queue is full"):
            streams.admission(1).__enter__()


@pytest.mark.parametrize(("losses", "timeout_s", "survives"), [(3, 120, True), (4, 120, False), (1, 0, False)])
def test_unrelated_losses_are_survived_up_to_a_limit(losses, timeout_s, survives):
    apart = 2 * TRIAL_TOKENS
    board = Board(lambda step, _: step in range(apart, apart * losses + 1, apart))
    [result] = run(board, [[1]], resume_timeout_s=timeout_s)
    assert whole(result) if survives else isinstance(result, Unavailable) and str(result).endswith("rank 0 died.")
