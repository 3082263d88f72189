"""Listeners and addresses."""

from __future__ import annotations

import ipaddress
import select
import socket
import sys

LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = ""
MAX_STRANGERS, STRANGER_TIMEOUT = 64, 10.0
"""For each listener: connections that have yet to show that they belong to the job."""


def listen(host: str, port: int = 0) -> socket.socket:
    if host == EVERY_ADDRESS and socket.has_dualstack_ipv6():
        listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    else:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    if sys.platform == "linux":
        # Our clients speak first. A connection that says nothing stays in the kernel, and costs no descriptor.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 3600)
    return listener


def listen_for_datagrams(host: str) -> socket.socket:
    is_dual = host == EVERY_ADDRESS and socket.has_dualstack_ipv6()
    receiver = socket.socket(socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    if is_dual:
        receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    receiver.bind((host, 0))
    receiver.setblocking(False)
    return receiver


def free_port() -> int:
    with listen(LOOPBACK) as listener:
        return int(listener.getsockname()[1])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind_host_for(host: str) -> str:
    """Where a node binds to be reached at `host`. Any name but loopback may stand for an address that it lacks."""
    return LOOPBACK if host == "localhost" else host if is_loopback(host) else EVERY_ADDRESS


def address_facing(host: str, port: int) -> str:
    """This machine's address on the route to `host`. Sends nothing."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def is_this_machine(host: str) -> bool:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def is_readable(connection: socket.socket, timeout: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(timeout * 1000))
