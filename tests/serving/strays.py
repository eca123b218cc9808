"""Clients that come to the wrong port. They visit only listeners of the test's own processes, on loopback."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

# As long as a real one. A socket without a secret reads its letters as lengths, and delivers nothing of a short one.
SCRAPE = (
    b"GET /metrics HTTP/1.1\r\nHost: localhost:40000\r\nUser-Agent: Prometheus/2.42.0\r\n"
    b"Accept: application/openmetrics-text;version=1.0.0,application/openmetrics-text;version=0.0.1;q=0.75,"
    b"text/plain;version=0.0.4;q=0.5,*/*;q=0.1\r\n"
    b"Accept-Encoding: gzip\r\nX-Prometheus-Scrape-Timeout-Seconds: 10\r\n\r\n"
)
LISTENING = "0A"


def listeners(pid):
    """The TCP addresses that a process listens on, as (host, port)."""
    sockets = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(fd))
    found = set()
    for table in ("tcp", "tcp6"):
        for row in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
            address, state, inode = row[1], row[3], row[9]
            if state == LISTENING and f"socket:[{inode}]" in sockets:
                packed, port = bytes.fromhex(address[:-5]), int(address[-4:], 16)
                host = ip_address(b"".join(packed[at : at + 4][::-1] for at in range(0, len(packed), 4)))
                found.add((getattr(host, "ipv4_mapped", None) or host, port))
    return found


def visit_every_port(pids):
    """A scrape, and a probe that only connects. Returns the number of ports."""
    ports = {port for pid in pids for host, port in listeners(pid) if host.is_unspecified or str(host) == "127.0.0.1"}
    for port in ports:
        socket.create_connection(("127.0.0.1", port)).close()
        with socket.create_connection(("127.0.0.1", port), timeout=0.2) as scraper, suppress(OSError):
            scraper.sendall(SCRAPE)
            scraper.recv(4096)
    return len(ports)
