"""What a caller needs to have a volume use its storage: its sealed cloud keys, and a timeout.

The store's connections are authenticated but not encrypted by default, and cloud keys give access
to more than the store does. So they are *sealed*: XORed with a SHAKE-256 stream of the store's
secret and a fresh nonce. That hides them from anyone who watches the network, and from any log of a
request.
"""

import hashlib
import os
from collections.abc import Mapping

from msgspec import msgpack

from .buckets import RETRY_SECONDS
from .location import Location

SLOWEST_DISK = 5e6  # the lowest rate that is waited for, in bytes per second

_NONCE_BYTES = 16


def patience(location: Location, nbytes: int) -> float:
    """Return the seconds that a volume may spend on these bytes, beyond the store's timeout."""
    return nbytes / SLOWEST_DISK + (RETRY_SECONDS if location.is_remote else 0)


def seal(location: Location, secret: bytes) -> bytes:
    """Encrypt a location's settings with the store's secret."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + _masked(msgpack.encode(dict(location.settings)), secret, nonce)


def unseal(sealed: bytes, secret: bytes) -> Mapping[str, str]:
    """Decrypt what `seal` returned, to pass to `Location.of`."""
    plain = _masked(sealed[_NONCE_BYTES:], secret, sealed[:_NONCE_BYTES])
    return msgpack.decode(plain, type=dict[str, str])


def _masked(data: bytes, secret: bytes, nonce: bytes) -> bytes:
    stream = hashlib.shake_256(b"meshstore storage settings" + secret + nonce).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
