"""Dialing, socket options, and the limit on open files.

Unix sockets have abstract names, which are not files, so a killed store leaves nothing behind.
"""

import asyncio
import contextlib
import errno
import os
import resource
import socket
import struct
from typing import Protocol

from ..errors import UnavailableError
from ..workers import in_thread

# A TCP connection breaks after this long without an answer to keepalives. The peer's kernel answers
# for a frozen process, so only a lost host or link has this effect.
LINK_LOST_SECONDS = 10
# Of open files. Containers may allow a billion, and some programs try to close each one in turn.
MAX_LIMIT = 1 << 20


class SocketLike(Protocol):
    @property
    def family(self) -> int: ...
    def getsockopt(self, level: int, option: int, size: int, /) -> bytes: ...
    def setsockopt(self, level: int, option: int, value: int, /) -> None: ...


def new_unix_name() -> str:
    return f"meshstore-{os.urandom(12).hex()}"


def abstract(name: str) -> str:
    return "\0" + name


def dial(name: str) -> socket.socket:
    """Connect to a Unix socket without blocking. uvloop cannot dial an abstract name itself."""
    connection = new_socket(socket.AF_UNIX)
    try:
        connection.connect(abstract(name))
        check_own_user(connection)
    except OSError:
        connection.close()
        raise
    return connection


async def dial_host(host: str, port: int) -> socket.socket:
    """Connect to the first of a host's addresses that answers."""
    loop = asyncio.get_running_loop()
    try:
        infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:  # a name, and looking that up may block
        infos = await in_thread(socket.getaddrinfo, host, port, 0, socket.SOCK_STREAM)
    failures: list[OSError] = []
    for kind, *_, address in infos:
        connection = new_socket(kind)
        try:
            async with asyncio.timeout(LINK_LOST_SECONDS / 2):
                await loop.sock_connect(connection, address)
        except BaseException as error:
            loop.remove_writer(connection)  # otherwise uvloop would delay the close
            connection.close()
            if not isinstance(error, OSError):
                raise
            failures.append(error)
        else:
            return connection
    # Callers take a refusal to mean that the peer is gone, so report one only if every address
    # refused.
    raise min(failures, key=lambda error: isinstance(error, ConnectionRefusedError))


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def route_to(host: str, port: int) -> tuple[str, str]:
    """Return the local address that would be used to reach a host, and that host's address."""
    try:
        infos = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"cannot find the address of {host}: {error}") from None
    for kind, *_, address in infos:  # a name may have one of each family
        try:
            with socket.socket(kind, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # picks a route, and sends nothing
                return str(probe.getsockname()[0]), str(address[0])
        except OSError as error:
            reason = error.strerror
    raise UnavailableError(f"this host has no route to {host}: {reason}")


def is_own_address(host: str) -> bool:
    try:
        kind, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(kind, socket.SOCK_DGRAM) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def memory_socket(name: str) -> str:
    """Return the socket on which a volume hands out the file descriptor of its memory."""
    return abstract(name + "-memory")


def peer_pid(connection: SocketLike) -> int:
    """Return the pid at the other end of a Unix socket. gVisor may give the caller's own."""
    return _credentials(connection)[0]


def is_own_user(connection: SocketLike) -> bool:
    return _credentials(connection)[1] == os.geteuid()


def check_own_user(dialed: SocketLike) -> None:
    """Raise unless this user listens there. Anyone may take an abstract name once it is free."""
    if not is_own_user(dialed):
        raise ConnectionRefusedError("it belongs to another user")


def _credentials(connection: SocketLike) -> tuple[int, ...]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def watch_link(connection: SocketLike) -> None:
    """Turn off Nagle's algorithm, and have the kernel notice a lost host or link."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 2),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, LINK_LOST_SECONDS * 1000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def raise_limit() -> int:
    """Raise the limit on open files as far as this process may, and return the new limit.

    With a socket for each client or volume, the usual soft limit of 1,024 is soon reached. It
    exists for programs that use `select`, and any process may raise it to the hard limit, which is
    commonly half a million.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := min(hard, MAX_LIMIT) if hard >= 0 else MAX_LIMIT):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return _limit()


def new_socket(family: socket.AddressFamily) -> socket.socket:
    """Make a non-blocking socket.

    This may be the user's process, so its limit on open files is raised only once half is used.
    """
    try:
        new = socket.socket(family)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise_limit()
        new = socket.socket(family)
    if new.fileno() > _limit() // 2:  # descriptors are given out from the lowest up
        raise_limit()
    new.setblocking(False)
    return new


def _limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft >= 0 else MAX_LIMIT
