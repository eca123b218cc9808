"""The ingress's lines to the replicas, over a stand-in for Serve's handle."""

import asyncio
from unittest.mock import AsyncMock, Mock

from braid.config import Config
from braid.deployments.replica_client import ORPHAN_OUTPUTS, ReplicaClient
from braid.deployments.wire import Delivery
from braid.protocol import Output


def test_a_request_whose_cancellation_was_lost_is_told_to_end(monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("braid.placement.cluster.own_node", lambda: "node")
    stop = AsyncMock()

    async def scenario():
        board = ReplicaClient(Config(model="m"), Mock(**{"stop.remote": stop}))
        board._mailboxes["awaited"] = Mock()
        for number in range(ORPHAN_OUTPUTS + 1):
            board._deliver(Delivery("a", [(number, Output(name, [1])) for name in ("awaited", "orphan")]))
        board._deliver(Delivery("a", [(0, Output("ended", [1], finish="length"))]))
        await asyncio.gather(*board._chores)
        board._socket.close()

    asyncio.run(scenario())
    assert stop.await_args_list == [(("orphan", "abort"), {"prefer": ["a"]})] * 2
