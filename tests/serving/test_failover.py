"""Resumption, over stand-ins for the replicas: engines that take all their requests with them when they die."""

import asyncio
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from braid.api.backend import STOPPED, Unavailable
from braid.config import Config
from braid.deployments import failover as resuming
from braid.deployments.failover import REFUSED_LOSSES, Failover
from braid.deployments.fleet import Fleet
from braid.deployments.output_collector import OutputCollector
from braid.deployments.quarantine import STARTING_TOKENS, Quarantine
from braid.deployments.wire import Lost
from braid.protocol import Output, Request, Sampling, Stats, packed

TOKENS = 10 * STARTING_TOKENS
POISON = 13


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(resuming, "STATUS_S", 0)


class OneReplica:
    """One replica, on which a request's tokens count up from 0. It dies in any step for which `fatal(step, prompts)`
    holds, and is back `down` steps later. A request waits for it for `patience` steps."""

    def __init__(self, fatal, down=3, patience=1000, verdicts=True):
        self.fatal, self.down, self.patience, self.verdicts = fatal, down, patience, verdicts
        self.fleet, self.quarantine, self.running = SimpleNamespace(live=True), Quarantine(), {}
        self.attempts, self.deaths, self.back_at, self.names = [], 0, 0, map(str, count())

    async def await_replica(self):
        for _ in range(self.patience):
            await asyncio.sleep(0)
            if self.fleet.live:
                return
        raise Unavailable("No replica is ready")

    @contextmanager
    def dispatch(self, request, suspect):
        async def start(quarantine):
            await quarantine.enter(replace(request, id=name), suspect)
            if quarantine is self.quarantine:
                self.attempts.append(request)
                self.running[name] = collector, request, enumerate(range(len(request.generated), TOKENS))
            else:
                collector.mark_lost(Lost("", started=False))
                quarantine.leave(name)

        name, collector = next(self.names), OutputCollector("a")
        call = asyncio.create_task(start(self.quarantine))
        yield collector
        call.result()

    def step(self, step):
        self.fleet.live = step >= self.back_at
        quarantine = self.quarantine
        dies = self.fatal(step, [request.prompt[0] for _, request, _ in self.running.values()])
        if dies:
            self.deaths += 1
            self.back_at = step + self.down
            self.quarantine = Quarantine()
            self.fleet.live = False
        for name, (collector, _, tokens) in list(self.running.items()):
            number, token = next(tokens)
            if dies:
                collector.mark_lost(
                    Lost("rank 0 died: SECRET", isolated=self.verdicts and name == quarantine.culprit(Stats()))
                )
            finish = "length" if token == TOKENS - 1 else None
            collector.put(number, Output("key", [token], cached_tokens=step, finish=finish))
            collector.wake()
            if collector.lost or collector.finished:
                del self.running[name]
            if name not in self.running or number + 1 == STARTING_TOKENS:
                quarantine.leave(name)


def run(replica, prompts, tries=1, ingresses=1, **settings):
    """For each prompt, the outputs or the error of its last try. Its client retries whatever fails."""

    async def read(failover, prompt):
        request = Request("r", packed([prompt]), TOKENS, prompt_logprobs=1)
        for seed in range(tries):
            try:
                if whole(result := [output async for output in failover.generate(request)]):
                    break
            except Unavailable as error:
                result = error
            request = replace(request, id=f"r{seed}", sampling=Sampling(seed=seed))
        return result

    async def scenario():
        each = [Failover(Config(model="m", **settings), replica) for _ in range(ingresses)]
        readers = asyncio.gather(*(read(each[at % ingresses], prompt) for at, prompt in enumerate(prompts)))
        for step in range(20 * TOKENS):
            await asyncio.sleep(0)
            replica.step(step)
        return readers.result()

    return asyncio.run(scenario())


def whole(outputs):
    return isinstance(outputs, list) and [token for each in outputs for token in each.tokens] == list(range(TOKENS))


def refused(outputs):
    return isinstance(outputs, list) and "Engines kept failing" in (outputs[-1].error or "")


def poisoned(_, prompts):
    return POISON in prompts


def test_a_resumed_request_keeps_its_seed_and_usage_and_scores_its_prompt_once():
    replica = OneReplica(lambda step, _: step == 9)
    [outputs] = run(replica, [1])
    first, second = replica.attempts
    assert whole(outputs) and len({(output.id, output.cached_tokens) for output in outputs}) == 1
    assert first.sampling.seed == second.sampling.seed is not None
    assert (first.prompt_logprobs, second.prompt_logprobs) == (1, None)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    ("fleet", "clients"),
    [
        ({}, {}),
        ({}, {"tries": 3}),
        ({}, {"ingresses": 2}),
        ({"down": 30, "patience": 12}, {"tries": 20}),
        ({}, {"tries": 5, "resume_timeout_s": 0}),
    ],
    ids=["plain", "retried", "two ingresses", "slow replacement", "no resumption"],
)
def test_a_poisonous_request_fails_on_its_third_loss_and_no_other_fails(place, fleet, clients):
    replica, prompts = OneReplica(poisoned, **fleet), [1, 2, 3]
    prompts.insert(place, POISON)
    results = run(replica, prompts, **clients)
    assert refused(results.pop(place)) and all(map(whole, results)) and replica.deaths == 3


def test_copies_of_a_poisonous_request_share_its_fate():
    replica = OneReplica(poisoned)
    *copies, other = run(replica, [POISON] * 8 + [1])
    assert all(map(refused, copies)) and whole(other) and replica.deaths == 3


def test_a_request_whose_replicas_die_without_a_verdict_is_refused_in_the_end():
    replica = OneReplica(poisoned, verdicts=False)
    assert refused(run(replica, [POISON], tries=5)[0]) and replica.deaths == REFUSED_LOSSES


def test_a_refused_request_starts_afresh_once_its_time_is_up(monkeypatch):
    monkeypatch.setattr(resuming, "REMEMBERED_S", 0)
    replica = OneReplica(lambda _, prompts: bool(prompts) and replica.deaths < 3)
    assert whole(run(replica, [1], tries=2)[0]) and replica.deaths == 3


@pytest.mark.parametrize(("losses", "timeout_s", "survives"), [(3, 120, True), (4, 120, False), (1, 0, False)])
def test_unrelated_losses_are_survived_up_to_a_limit(losses, timeout_s, survives):
    apart = 2 * STARTING_TOKENS
    replica = OneReplica(lambda step, _: step in range(apart, apart * losses + 1, apart))
    [result] = run(replica, [1], resume_timeout_s=timeout_s)
    assert whole(result) if survives else isinstance(result, Unavailable) and str(result).endswith("rank 0 died.")


def test_a_suspect_starts_alone_and_a_cancelled_wait_holds_up_nothing():
    async def scenario():
        quarantine, entered = Quarantine(), []

        async def enter(name):
            await quarantine.enter(Request(name, packed([1]), 1), suspect=name.isupper())
            entered.append(name)

        async def after_leaving(name):
            quarantine.leave(name)
            for _ in range(10):
                await asyncio.sleep(0)
            return "".join(entered), quarantine.culprit(Stats())

        calls = {name: asyncio.create_task(enter(name)) for name in "abCDef"}
        states = [await after_leaving(name) for name in " aab"]
        calls["D"].cancel()
        return [*states, await after_leaving("D"), await after_leaving("C")]

    assert asyncio.run(scenario()) == [("ab", None)] * 3 + [("abC", "C")] * 2 + [("abCef", None)]


def test_held_requests_count_as_waiting_and_keep_their_priority_and_a_queued_suspect_is_not_blamed():
    async def scenario():
        quarantine, calls = Quarantine(), {}

        async def arrive(name, priority=0):
            request = Request(name, packed([1, 2]), 9, priority=priority, generated=[3])
            calls[name] = asyncio.create_task(quarantine.enter(request, suspect=name.isupper()))
            await asyncio.sleep(0)
            return calls[name].done()

        assert [await arrive(*each) for each in (("a",), ("B",), ("c",), ("d", -1))] == [True, False, False, True]
        assert quarantine.with_held_requests(Stats(waiting=1, waiting_tokens=10, steps=4)) == Stats(
            waiting=3, waiting_tokens=16, steps=4
        )
        quarantine.leave("a")
        quarantine.leave("d")
        assert (quarantine.culprit(Stats()), quarantine.culprit(Stats(waiting=1))) == ("B", None)
        assert not await arrive("e", -1)
        quarantine.leave("B")
        await asyncio.gather(*calls.values())
        assert quarantine.with_held_requests(Stats()) == Stats()

    asyncio.run(scenario())


@pytest.mark.parametrize(("reason", "suspect_afterwards"), [(STOPPED, False), (None, True)])
def test_a_stop_string_clears_a_requests_losses_and_a_hang_up_does_not(reason, suspect_afterwards):
    suspects = []

    @contextmanager
    def dispatch(request, suspect):
        suspects.append(suspect)
        collector = OutputCollector("a")
        if len(suspects) <= 2:
            collector.mark_lost(Lost("rank 0 died"))
        yield collector

    async def scenario():
        failover = Failover(Config(model="m"), SimpleNamespace(fleet=SimpleNamespace(live=True), dispatch=dispatch))
        for attempts in (3, 4):
            call = asyncio.ensure_future(anext(failover.generate(Request("r", packed([1]), 9))))
            while len(suspects) < attempts:
                await asyncio.sleep(0)
            call.cancel(reason)
            await asyncio.wait([call])

    asyncio.run(scenario())
    assert suspects == [False, False, True, suspect_afterwards]


def test_a_request_holds_a_place_in_the_queue_for_each_sequence_that_has_not_ended():
    failover = Failover(Config(model="m", max_queued_requests=4), SimpleNamespace(fleet=Fleet()))
    for _ in range(2):
        with failover.admission(4) as free:
            with pytest.raises(Unavailable, match="queue is full"):
                failover.admission(1).__enter__()
            free()
            with failover.admission(8):
                pass
        free()
