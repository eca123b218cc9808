"""ZeroMQ sockets that only Braid's own processes can talk to.

Each listener has a CURVE key pair of its own. A peer must know the public key to finish the handshake, and that key
never crosses the socket, so it serves as a secret. ZeroMQ drops every other connection before it delivers anything.
"""

import secrets
import sys
from dataclasses import dataclass, field
from typing import Any, TypeVar

import zmq

Socket = TypeVar("Socket", bound="zmq.Socket[Any]")

# Linux's abstract names leave no file behind. Neither form uses TMPDIR, which may be too long for a socket's path.
LOCAL_PREFIX = "ipc://@braid-" if sys.platform == "linux" else "ipc:///tmp/braid-"


@dataclass(frozen=True)
class ChannelAddress:
    """How to reach a listener. It travels only in Ray's calls, in a pipe, or over another of these sockets."""

    node: str
    local_address: str
    network_address: str  # Empty if the listener takes no peer from another node.
    secret: str = field(repr=False)


def lossless(socket: Socket) -> Socket:
    """Queue without limit: at its high-water mark, ZeroMQ would drop messages or block the step loop."""
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
    return socket


def listen(socket: "zmq.Socket[Any]", node: str, host: str | None) -> ChannelAddress:
    """Listen on a local socket. With `host`, also listen on a free port of that address alone."""
    public_key, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server = True
    local_address, network_address = LOCAL_PREFIX + secrets.token_hex(12), ""
    socket.bind(local_address)
    if host:
        socket.ipv6 = ":" in host
        socket.bind(f"tcp://[{host}]:*" if socket.ipv6 else f"tcp://{host}:*")
        network_address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
    return ChannelAddress(node, local_address, network_address, public_key.decode())


def connect(socket: Socket, listener: ChannelAddress, node: str) -> Socket:
    """`node` is the caller's own."""
    address = listener.local_address if node == listener.node else listener.network_address
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = listener.secret.encode()
    socket.ipv6 = "[" in address
    socket.connect(address)
    return socket
