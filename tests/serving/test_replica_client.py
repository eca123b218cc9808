"""The ingress's connections to the replicas, over a stand-in for Serve's handle."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest
from ray.exceptions import ActorDiedError

from braid.api.backend import Unavailable
from braid.config import Config
from braid.deployments import replica_client
from braid.deployments.replacement import MAX_FAILED_STARTS, Replacements
from braid.deployments.replica_client import ORPHAN_OUTPUTS, ReplicaClient
from braid.deployments.wire import Delivery, Status
from braid.protocol import EngineInfo, Output, Request, Stats, packed

STATUS = Status("a", EngineInfo(512, 1 << 21, 32, 512, 64, 4096, 0), Stats(), {}, {}, [1, 2, 3])


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("braid.placement.cluster.own_node", lambda: "node")
    monkeypatch.setattr(replica_client, "replicas_with_ranks", lambda pool: set())
    monkeypatch.setattr(replica_client, "SUBSCRIBE_S", 0.005)


@asynccontextmanager
async def client_of(handle, **settings):
    client = ReplicaClient(Config(model="m", **settings), handle, "pool")
    try:
        async with asyncio.timeout(30):
            yield client
    finally:
        client._socket.close()


def failing(error):
    async def call():
        raise error

    return lambda *_, **__: asyncio.ensure_future(call())


def test_a_request_whose_cancellation_was_lost_is_told_to_end():
    stop = AsyncMock()

    async def scenario():
        async with client_of(Mock(**{"stop.remote": stop})) as client:
            client._collectors["awaited"] = Mock()
            for number in range(ORPHAN_OUTPUTS + 1):
                client._deliver(Delivery("a", [(number, Output(name, [1])) for name in ("awaited", "orphan")]))
            client._deliver(Delivery("a", [(0, Output("ended", [1], finish="length"))]))
            await asyncio.gather(*client._short_tasks)

    asyncio.run(scenario())
    assert stop.await_args_list == [(("orphan", "abort"), {"prefer": ["a"]})] * 2


@pytest.mark.parametrize(("error", "dead"), [(ActorDiedError(), True), (RuntimeError("message too large"), False)])
def test_only_a_death_counts_as_a_loss_and_no_failed_call_costs_the_prefix_map(error, dead):
    async def scenario():
        async with client_of(Mock(**{"generate.remote": failing(error)})) as client:
            client.fleet.update(STATUS)
            with client.dispatch(Request("r", packed([1]), 1), suspect=False) as collector:
                output = await collector.get()
            assert (bool(collector.lost), bool(client.fleet.live)) == (dead, not dead)
            assert output is None if dead else output.finish == "abort" and "RuntimeError" in output.error
            assert client.fleet.members["a"].prefixes.matched_blocks([1, 2, 3]) == 3

    asyncio.run(scenario())


def test_a_stream_whose_call_breaks_off_is_resumed_and_not_blamed():
    async def scenario():
        call = asyncio.get_running_loop().create_future()
        async with client_of(Mock(**{"generate.remote.return_value": call})) as client:
            client.fleet.update(STATUS)
            with client.dispatch(Request("r", packed([1]), 9), suspect=False) as collector:
                collector.put(0, Output("r", [7]))
                call.set_exception(RuntimeError("RST_STREAM"))
                assert (await collector.get()).tokens == [7] and await collector.get() is None
            assert not collector.lost.started and client.fleet.live

    asyncio.run(scenario())


@pytest.mark.parametrize(("tokens", "by_reference"), [(1 << 17, False), (1 << 20, True)])
def test_a_prompt_that_grpc_would_refuse_goes_by_rays_own_calls(tokens, by_reference):
    async def scenario():
        async with client_of(handle) as client:
            client.fleet.update(STATUS)
            with client.dispatch(Request("r", packed(bytes(4 * tokens)), 1), suspect=False):
                pass

    handle = Mock()
    asyncio.run(scenario())
    assert handle.options.return_value.generate.remote.called == by_reference != handle.generate.remote.called


@pytest.mark.parametrize(
    ("starting", "settings", "served"),
    [({"b"}, {}, True), (set(), {}, False), ({"b"}, {"resume_timeout_s": 0.1}, False)],
)
def test_a_request_waits_for_as_long_as_a_replica_is_starting(monkeypatch, starting, settings, served):
    async def scenario():
        async with client_of(Mock(), **settings) as client:
            waiting = asyncio.create_task(client.await_replica())
            await asyncio.wait([waiting], timeout=1)
            client.fleet.update(STATUS)
            client._fleet_changed.set()
            return await asyncio.gather(waiting, return_exceptions=True)

    monkeypatch.setattr(replica_client, "NO_REPLACEMENT_S", 0.5)
    monkeypatch.setattr(replica_client, "replicas_with_ranks", lambda pool: starting)
    [outcome] = asyncio.run(scenario())
    assert outcome is None if served else isinstance(outcome, Unavailable)


def test_replicas_that_keep_failing_to_start_are_no_progress_but_those_that_were_lost_do_not_count():
    replacements = Replacements()
    assert replacements.observe(set("abcdefgh")) and not replacements.observe(set())
    verdicts = [replacements.observe({str(attempt)}) for attempt in range(MAX_FAILED_STARTS + 1)]
    assert verdicts == [True] * MAX_FAILED_STARTS + [False]


def test_a_new_ingress_waits_while_only_replicas_of_other_weights_serve():
    async def scenario():
        async with client_of(Mock(**{"broadcast.return_value.results_async": answers})) as client:
            handover = asyncio.create_task(client.await_handover())
            assert not (await asyncio.wait([handover], timeout=0.05))[0]
            answers.return_value = [False, True]
            await handover

    answers = AsyncMock(return_value=[False, TypeError("an earlier release")])
    asyncio.run(scenario())


def test_an_ingress_that_only_other_weights_are_left_to_refuses_at_once():
    async def scenario():
        async with client_of(Mock(**{"broadcast.return_value.results_async": answers})) as client:
            waiting = asyncio.create_task(client.await_replica())
            assert not (await asyncio.wait([waiting], timeout=0.05))[0]
            answers.return_value = [False]
            with pytest.raises(Unavailable, match="being replaced"):
                await waiting
            client.fleet.update(STATUS)  # From one that is draining, and takes nothing new.
            with (
                pytest.raises(Unavailable, match="being replaced"),
                client.dispatch(Request("r", packed([1]), 1), False),
            ):
                pass

    answers = AsyncMock(return_value=[False, ActorDiedError()])
    asyncio.run(scenario())
