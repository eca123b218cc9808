"""The sockets between Braid's processes, and the strangers that may find them. All are the test's own, on loopback."""

import socket
from contextlib import suppress
from dataclasses import replace

import pytest
import zmq

from braid.config import Config
from braid.placement.ranks import Location, assign_ranks
from braid.workers.channel import connect, listen, lossless
from braid.workers.transport import ZmqTransport
from tests.serving.strays import SCRAPE


@pytest.fixture
def context():
    with zmq.Context() as context:
        yield context
        context.destroy(linger=0)


def transports_on(context, nodes):
    locations = [Location(node, "127.0.0.1", 2) for node in nodes]
    supervisor = listen(context.socket(zmq.ROUTER), nodes[0], "127.0.0.1")
    return [ZmqTransport(context, placement, supervisor) for placement in assign_ranks(Config(model="m"), locations)]


@pytest.mark.parametrize("nodes", ["aaa", "aab"])
def test_followers_that_lag_still_get_every_order_in_order(context, nodes):
    lead, *followers = transports_on(context, nodes)
    endpoint = lead.open_orders()
    assert bool(endpoint.network_address) == ("b" in nodes)
    for follower in followers:
        follower.follow_orders(endpoint)
    lead.await_followers(2)
    orders = [b"%d" % number * 200 for number in range(5000)]  # Far beyond ZeroMQ's default queues.
    for order in [*orders, b""]:
        lead.broadcast(order)
    assert [list(iter(follower.next_order, None)) for follower in followers] == [orders, orders]


@pytest.mark.parametrize(("kind", "peer_kind"), [(zmq.ROUTER, zmq.DEALER), (zmq.PULL, zmq.PUSH), (zmq.XPUB, zmq.XSUB)])
def test_only_a_peer_with_the_secret_is_heard_and_only_it_hears(context, kind, peer_kind):
    listener = lossless(context.socket(kind))
    endpoint = listen(listener, "here", "127.0.0.1")
    assert endpoint.secret not in repr(endpoint)
    plain = lossless(context.socket(peer_kind))
    plain.connect(endpoint.local_address)
    plain.connect(endpoint.network_address)
    guess = replace(endpoint, secret=zmq.curve_keypair()[0].decode())
    strangers = [plain, *(connect(lossless(context.socket(peer_kind)), guess, node) for node in ("here", "there"))]
    for stranger in strangers:
        stranger.send(b"\1")  # To a publisher, a subscription to everything.
    port = int(endpoint.network_address.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), timeout=10) as scraper, suppress(ConnectionResetError):
        scraper.sendall(SCRAPE)
        assert len(scraper.makefile("rb").read()) <= 64  # No more than ZeroMQ's greeting, and then it hangs up.
    peer = connect(lossless(context.socket(peer_kind)), endpoint, "there")
    peer.send(b"\1ours")
    assert listener.recv_multipart()[-1] == b"\1ours" and not listener.poll(100)
    if kind == zmq.XPUB:
        listener.send(b"ours: a prompt")
        assert peer.recv() == b"ours: a prompt" and not any(stranger.poll(10) for stranger in strangers)
