"""A rank's ZeroMQ sockets, and the messages between it and its supervisor. Nothing here is ever unpickled."""

from typing import Any

import zmq
from msgspec import Struct, msgpack

from braid.placement.ranks import RankPlacement
from braid.protocol import Command, EngineInfo, Update, decoder_of
from braid.workers.channel import ChannelAddress, connect, listen, lossless
from braid.workers.nvml import Reading

WAIT_MS = 50


class Heartbeat(Struct, frozen=True, tag=True):
    """Sent by a thread of its own, so it arrives while the step loop is stuck and stops if the process is."""

    rank: int
    pid: int
    stage: str
    progress: int  # Changes whenever start-up advances.
    polls: int = 0  # Times that the step loop has looked for commands.
    launched: int = 0
    collected: int = 0
    gpu: Reading | None = None


class Rendezvous(Struct, frozen=True, tag=True):
    """Where rank 0's TCPStore listens, and where its orders come from."""

    host: str
    port: int
    orders: ChannelAddress


class FindRendezvous(Struct, frozen=True, tag=True):
    """The supervisor answers once rank 0 has sent it."""


class Ready(Struct, frozen=True, tag=True):
    rank: int
    info: EngineInfo


class Failed(Struct, frozen=True, tag=True):
    rank: int
    message: str
    bad_config: bool


class Stop(Struct, frozen=True, tag=True):
    pass


Report = Heartbeat | Rendezvous | FindRendezvous | Ready | Failed | Update


class ZmqTransport:
    """Commands in and updates out on rank 0, and rank 0's orders to the others. For one thread only."""

    def __init__(self, context: "zmq.Context[Any]", placement: RankPlacement, supervisor: ChannelAddress) -> None:
        self.polls = 0
        self._context, self._placement = context, placement
        self._encoder = msgpack.Encoder()
        self._decoder: msgpack.Decoder[Command | Stop] = decoder_of(Command | Stop)
        self._orders: zmq.Socket[bytes] | None = None
        self._supervisor = lossless(context.socket(zmq.DEALER))
        self._supervisor.routing_id = b"rank %d" % placement.rank
        connect(self._supervisor, supervisor, placement.node)

    def receive(self, wait: bool) -> list[Command] | None:
        """The commands that have arrived, or None to shut down. With `wait`, blocks briefly for a first one."""
        self.polls += 1
        commands: list[Command] = []
        if wait:
            self._supervisor.poll(WAIT_MS)
        while self._supervisor.poll(0):
            command = self._decoder.decode(self._supervisor.recv())
            if isinstance(command, Stop):
                return None
            commands.append(command)
        return commands

    def send(self, report: Report) -> None:
        self._supervisor.send(self._encoder.encode(report))

    def broadcast(self, order: bytes) -> None:
        """From rank 0 to every other rank, in order. An empty order tells them to shut down."""
        if self._orders is not None:
            self._orders.send(order)

    def next_order(self) -> bytes | None:
        """Blocks for rank 0's next order. None means shut down."""
        assert self._orders is not None
        return self._orders.recv() or None

    def find_rendezvous(self) -> Rendezvous:
        self.send(FindRendezvous())
        return msgpack.decode(self._supervisor.recv(), type=Rendezvous)

    def open_orders(self) -> ChannelAddress:
        self._orders = lossless(self._context.socket(zmq.XPUB))
        self._orders.xpub_verbose = True
        placement = self._placement
        return listen(self._orders, placement.node, placement.host if placement.spans_nodes else None)

    def await_followers(self, count: int) -> None:
        """An order sent before a rank has subscribed would never reach it."""
        assert self._orders is not None
        for _ in range(count):
            self._orders.recv()

    def follow_orders(self, orders: ChannelAddress) -> None:
        self._orders = connect(lossless(self._context.socket(zmq.SUB)), orders, self._placement.node)
        self._orders.subscribe(b"")

    def close(self) -> None:
        for socket in (self._orders, self._supervisor):
            if socket is not None:
                socket.close(linger=1000)
