"""Where a service process listens for other hosts, and what they dial to reach it.

The address to *bind* and the address to *advertise* differ behind NAT, in a container with
published ports, and behind a Kubernetes Service. Each host gives its own, with command-line flags
or environment variables.
"""

import errno
import ipaddress
import os
import re
import socket
from typing import NamedTuple

from msgspec import Struct

from ..errors import InvalidValueError
from . import sockets

BACKLOG = 4096


class Names(NamedTuple):
    """The names of the three settings, as flags or as variables, for error messages."""

    bind: str
    advertise: str
    ports: str


VARIABLES = Names("MESHSTORE_BIND", "MESHSTORE_ADVERTISE", "MESHSTORE_PORTS")
FLAGS = Names("--bind", "--advertise", "--ports")

_HOST_NAME = re.compile(r"(?=.{1,253}$)[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_MONARCH_SCHEMES = {"tcp": "tcp", "tls": "tls", "metatls": "tls"}


class Interface(Struct, frozen=True):
    """The address and the ports on which one host's processes listen."""

    bind: str  # an IP address of this host, or a wildcard such as 0.0.0.0
    advertise: str  # an IP address or a name
    ports: tuple[int, int] = (0, 0)  # the first and the last to choose from; 0 is any

    def listen(self, port: int) -> socket.socket:
        """Listen on one port. Raise `OSError` if it is not available."""
        return socket.create_server(
            (self.bind, port),
            family=sockets.family(self.bind),
            backlog=BACKLOG,
            dualstack_ipv6=self.bind == "::",
        )

    def listen_on_free_port(self, spared: int = 0) -> socket.socket:
        """Listen on the first free port, except `spared`, which is kept for the controller."""
        first, last = self.ports
        for port in range(first, last + 1):
            try:
                if not port or port != spared:
                    return self.listen(port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise cannot_listen(self.bind, port, error) from None
        raise InvalidValueError(
            f"no port from {first} to {last} is free at {self.bind}. Each volume takes one, as "
            f"does the controller; widen {FLAGS.ports} or {VARIABLES.ports}."
        )


def checked_interface(
    bind: str | None, advertise: str | None, ports: str | None, default: str | None, names: Names
) -> Interface | None:
    """Check the user's settings, and return the interface, or None for no TCP at all.

    Args:
        default: The address to use without `bind`, where the launcher knows of one.

    Raises:
        InvalidValueError: Other hosts could not reach this one with these settings.
    """
    if (bind := bind or default) is None:
        if advertise or ports:
            raise InvalidValueError(
                f"{names.advertise if advertise else names.ports} needs {names.bind}"
            )
        return None
    try:
        ip = str(socket.getaddrinfo(_unbracketed(bind), 0, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise InvalidValueError(f"{names.bind} {bind} is not a known address: {error}") from None
    # Monarch may know its host by a name, which other hosts then dial too.
    dialed = _unbracketed(advertise or (bind if bind == default else ip))
    if is_wildcard(dialed):
        raise InvalidValueError(
            f"other hosts cannot dial {dialed}, which is a wildcard; give this host's own address "
            f"in {names.bind} or in {names.advertise}"
        )
    if _ip_or_none(dialed) is None and not _HOST_NAME.fullmatch(dialed):
        raise InvalidValueError(
            f"{names.advertise} takes an IP address or a name, with no port; got {dialed!r}"
        )
    interface = Interface(ip, dialed, _port_range(ports, names.ports) if ports else (0, 0))
    check_free(interface, 0)
    return interface


def from_environment(default: str | None) -> Interface | None:
    """As `checked_interface`, for the ways to start a store that have no flags."""
    bind, advertise, ports = (os.environ.get(name, "").strip() for name in VARIABLES)
    return checked_interface(bind, advertise, ports, default, VARIABLES)


def check_free(interface: Interface, port: int) -> None:
    try:
        interface.listen(port).close()
    except OSError as error:
        raise cannot_listen(interface.bind, port, error) from None


def cannot_listen(ip: str, port: int, error: OSError) -> InvalidValueError:
    where = f"{ip}, port {port}" if port else ip
    return InvalidValueError(f"cannot listen on {where}: {os.strerror(error.errno or 0)}")


def is_wildcard(host: str) -> bool:
    ip = _ip_or_none(host)
    return ip is not None and ip.is_unspecified


def monarch_place(address: str) -> tuple[str, str | None]:
    """Return the scheme and the host of a Monarch address, such as "tcp:[fd77::2]:26600"."""
    scheme, _, rest = address.partition(":")
    if scheme not in _MONARCH_SCHEMES:
        return "ipc", None
    return _MONARCH_SCHEMES[scheme], _unbracketed(rest.rpartition(":")[0])


def _unbracketed(host: str) -> str:
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


def _ip_or_none(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _port_range(text: str, name: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", text, re.ASCII):
        first, last = int(match[1]), int(match[2] or match[1])
        if 0 < first <= last <= 65_535:
            return first, last
    raise InvalidValueError(f"{name} takes a port or a range, such as 26600-26608; got {text!r}")
