"""Socket options and addresses. Unix sockets are abstract, so a killed store leaves no file."""

import os
import socket
import struct
from typing import Protocol

from ..errors import UnavailableError

# A peer's kernel answers keepalives for a frozen process but not for a lost host or link.
LINK_LOST_SECONDS = 10


class Options(Protocol):
    @property
    def family(self) -> int: ...
    def getsockopt(self, level: int, option: int, size: int, /) -> bytes: ...
    def setsockopt(self, level: int, option: int, value: int, /) -> None: ...


def new_unix_name() -> str:
    return f"meshstore-{os.urandom(12).hex()}"


def abstract(name: str) -> str:
    return "\0" + name


def dial(name: str) -> socket.socket:
    """Connect to a local service, at once or not at all. uvloop cannot dial an abstract name."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(abstract(name))
    except OSError:
        connection.close()
        raise
    return connection


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def route_to(ip: str, port: int) -> str:
    """This host's address on the way to another."""
    with socket.socket(family(ip), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((ip, port))  # picks a route, and sends nothing
        except OSError as error:
            raise UnavailableError(f"this host has no route to {ip}: {error.strerror}") from None
        return str(probe.getsockname()[0])


def memory_socket(name: str) -> str:
    """Where a volume hands out its memory's file descriptor."""
    return abstract(name + "-memory")


def peer_pid(connection: Options) -> int:
    return _credentials(connection)[0]


def is_own_user(connection: Options) -> bool:
    return _credentials(connection)[1] == os.geteuid()


def _credentials(connection: Options) -> tuple[int, ...]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def watch_link(connection: Options) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 2),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, LINK_LOST_SECONDS * 1000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
