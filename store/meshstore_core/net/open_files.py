"""The limit on open files, which a socket for each client or volume soon reaches.

The usual soft limit of 1,024 is there for programs that use `select`. Any process may raise it to
the hard limit, which is commonly half a million.
"""

import contextlib
import errno
import resource
import socket

MAX_LIMIT = 1 << 20  # containers may allow a billion, and some programs close each one in turn


def raise_limit() -> int:
    """As far as this process may. Returns the limit that now holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := min(hard, MAX_LIMIT) if hard >= 0 else MAX_LIMIT):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return _limit()


def new_socket(family: socket.AddressFamily) -> socket.socket:
    """A non-blocking one. The process may be the user's, so its limit stays unless it is near."""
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
