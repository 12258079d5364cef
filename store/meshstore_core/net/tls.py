"""Mutual TLS for TCP connections, with the same certificates as Monarch's.

There is no option to turn it on. A process that has certificates speaks only TLS to other hosts,
and one that has none never does. So a process that was set up wrongly is refused, and no connection
falls back to plain text. Unix sockets stay within one kernel, and are not encrypted.
"""

import contextlib
import os
import ssl
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ..errors import InvalidValueError

# Each variable holds a path or the PEM text itself. Without it, Monarch looks for these files.
_DEFAULT_FILES = {
    "HYPERACTOR_TLS_CA": "/etc/hyperactor/tls/ca.crt",
    "HYPERACTOR_TLS_CERT": "/etc/hyperactor/tls/tls.crt",
    "HYPERACTOR_TLS_KEY": "/etc/hyperactor/tls/tls.key",
}
VARIABLES = "HYPERACTOR_TLS_CA, HYPERACTOR_TLS_CERT and HYPERACTOR_TLS_KEY"


class Contexts(NamedTuple):
    dialing: ssl.SSLContext
    serving: ssl.SSLContext


def is_on() -> bool:
    """Whether this process has been given certificates, even unusable ones."""
    is_named = any(map(os.environ.get, _DEFAULT_FILES))
    return is_named or all(map(os.path.exists, _DEFAULT_FILES.values()))


def contexts() -> Contexts:
    """Load the files as they are now, so that a renewed certificate needs no restart.

    Raises:
        InvalidValueError: One of the three is missing or unusable.
    """
    return _load(*map(_pem, _DEFAULT_FILES))


def check_serves(host: str) -> None:
    """Raise if a peer with these same certificates would refuse this process at `host`."""
    both, there, back = contexts(), ssl.MemoryBIO(), ssl.MemoryBIO()
    dialing = both.dialing.wrap_bio(back, there, server_hostname=host)
    serving = both.serving.wrap_bio(there, back, server_side=True)
    try:
        for end in (dialing, serving) * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        raise InvalidValueError(
            f"other hosts would refuse the certificate in HYPERACTOR_TLS_CERT: {reason(error)}. It "
            f"must come from HYPERACTOR_TLS_CA, list {host} in its subjectAltName, and be valid "
            "for servers and clients alike."
        ) from None


def reason(error: ssl.SSLError) -> str:
    text = getattr(error, "verify_message", None) or getattr(error, "reason", None) or error
    return str(text).rstrip(".")


def _pem(variable: str) -> bytes:
    given = os.environ.get(variable) or _DEFAULT_FILES[variable]
    if "-----BEGIN" in given:
        return os.fsencode(given)
    try:
        with open(given, "rb") as file:
            return file.read()
    except OSError as error:  # the value is not shown, as it may be a mangled key
        raise InvalidValueError(
            f"TLS needs {variable} to name a readable PEM file ({error.strerror})"
        ) from None


@lru_cache(maxsize=1)
def _load(authority: bytes, certificate: bytes, key: bytes) -> Contexts:
    both = Contexts(
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    )
    both.serving.num_tickets = 0  # no session is ever resumed
    for context in both:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        with _as_file(authority, "HYPERACTOR_TLS_CA must hold PEM certificates") as path:
            context.load_verify_locations(path)
        with _as_file(
            certificate + b"\n" + key,
            "HYPERACTOR_TLS_CERT and HYPERACTOR_TLS_KEY must hold a PEM certificate and its key, "
            "with no passphrase",
        ) as path:
            context.load_cert_chain(path, password="")  # or OpenSSL would ask on the terminal
    return both


@contextlib.contextmanager
def _as_file(pem: bytes, complaint: str) -> Iterator[str]:
    """Yield a path to `pem` in memory, since `ssl` can read a key only from a path."""
    with open(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(pem)
        try:
            yield f"/proc/self/fd/{file.fileno()}"
        except ssl.SSLError as error:
            raise InvalidValueError(f"{complaint} ({reason(error)})") from None
