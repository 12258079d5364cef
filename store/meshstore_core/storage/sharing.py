"""How a caller names a file to a volume: with the caller's own keys, sealed.

The store's connections are authenticated but not encrypted, and cloud keys are worth more than
the store. So they travel XORed with a SHAKE-256 stream of the store's secret and a fresh nonce.
That keeps them from whoever watches the network, and out of any log of a request.
"""

import hashlib
import os
from collections.abc import Mapping

from msgspec import msgpack

from .buckets import RETRY_SECONDS
from .location import Location

SLOWEST_DISK = 5e6  # bytes a second

_NONCE_BYTES = 16


def patience(location: Location, nbytes: int) -> float:
    """How long a volume may take to read or write some bytes, on top of the store's timeout."""
    return nbytes / SLOWEST_DISK + (RETRY_SECONDS if location.is_remote else 0)


def seal(location: Location, secret: bytes) -> bytes:
    """The settings that reach a location."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + _masked(msgpack.encode(dict(location.settings)), secret, nonce)


def unseal(sealed: bytes, secret: bytes) -> Mapping[str, str]:
    plain = _masked(sealed[_NONCE_BYTES:], secret, sealed[:_NONCE_BYTES])
    return msgpack.decode(plain, type=dict[str, str])


def _masked(data: bytes, secret: bytes, nonce: bytes) -> bytes:
    stream = hashlib.shake_256(b"meshstore storage settings" + secret + nonce).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
