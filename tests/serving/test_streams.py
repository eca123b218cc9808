"""Resumption, over a stand-in for the replicas: one engine that takes all its requests with it when it dies."""

import asyncio
from contextlib import contextmanager

import pytest

from braid.api.backend import Unavailable
from braid.config import Config
from braid.deployments.fleet import Fleet
from braid.deployments.mailbox import Mailbox
from braid.deployments.streams import TRIAL_TOKENS, Streams
from braid.deployments.wire import Lost
from braid.protocol import Output, Request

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
                mailbox.lose(Lost("rank 0 died"))
            mailbox.put(
                number, Output("key", [token], cached_tokens=step, finish="length" * (token == TOKENS - 1) or None)
            )
            mailbox.wake()
            if mailbox.lost or mailbox.finished:
                del self.running[mailbox]


def run(board, prompts, **settings):
    """For each prompt, its outputs or its error."""

    async def read(streams, prompt):
        return [output async for output in streams.generate(Request("r", prompt, TOKENS, prompt_logprobs=1))]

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
    results = run(board, [[number] for number in range(4)])
    assert isinstance(results.pop(place), Unavailable) and all(map(whole, results)) and board.deaths == 3


@pytest.mark.parametrize(("losses", "timeout_s", "survives"), [(3, 120, True), (4, 120, False), (1, 0, False)])
def test_unrelated_losses_are_survived_up_to_a_limit(losses, timeout_s, survives):
    apart = 2 * TRIAL_TOKENS
    board = Board(lambda step, _: step in range(apart, apart * losses + 1, apart))
    [result] = run(board, [[1]], resume_timeout_s=timeout_s)
    assert whole(result) if survives else "rank 0 died" in str(result)
