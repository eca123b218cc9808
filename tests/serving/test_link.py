import zmq

from braid.placement.ranks import RankPlacement
from braid.workers.link import Link, bind


def test_followers_that_lag_still_get_every_order_in_order():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as supervisor:
        address = bind(supervisor, "127.0.0.1")
        lead, *followers = (Link(context, RankPlacement(rank, "127.0.0.1", 0, 1, address)) for rank in range(3))
        orders_at = lead.open_orders()
        for follower in followers:
            follower.follow_orders(orders_at)
        lead.await_followers(2)
        orders = [b"%d" % number * 200 for number in range(20_000)]  # Far beyond ZeroMQ's default queues.
        for order in [*orders, b""]:
            lead.broadcast(order)
        received = [list(iter(follower.next_order, None)) for follower in followers]
        for link in (lead, *followers):
            link.close()
    assert received == [orders, orders]
