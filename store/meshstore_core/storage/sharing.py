"""What a caller needs to have a volume use its storage: its sealed cloud keys, and a timeout.

The store's connections are authenticated but not encrypted by default, and cloud keys give access
to more than the store does. So they are *sealed*: XORed with a SHAKE-256 stream of the store's
secret and a fresh nonce. That hides them from anyone who watches the network, and from any log of a
request.
"""

import hashlib
import logging
import os

from msgspec import msgpack

from ..workers import in_thread
from .buckets import RETRY_SECONDS
from .location import Location
from .settings import Settings

logger = logging.getLogger("meshstore")

SLOWEST_DISK = 5e6  # the lowest rate that is waited for, in bytes per second

_NONCE_BYTES = 16

_reported: set[tuple[str, str]] = set()  # the actions and buckets that were warned of


def patience(location: Location, nbytes: int) -> float:
    """Return the seconds that a volume may spend on these bytes, beyond the store's timeout."""
    return nbytes / SLOWEST_DISK + (RETRY_SECONDS if location.is_remote else 0)


def report_takeover(volume: str, action: str, file: Location, why: object) -> None:
    """Log that the caller will "read" or "write" a file because a volume could not.

    A disk that only the caller has is ordinary. But volumes should reach a bucket, and a save that
    passes through one process is many times slower, so that gets one warning.
    """
    level = logging.INFO
    if file.is_remote:
        occasion = action, str(file).split("/")[2]
        if occasion not in _reported:
            level = logging.WARNING
        _reported.add(occasion)
    message = "%s could not %s %s, so this process will, which is slower: %s"
    logger.log(level, message, volume, action, file, why)


async def seal(location: Location, secret: bytes) -> bytes:
    """Encrypt a location's settings with the store's secret. They expire, so do not keep them."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + _masked(msgpack.encode(await in_thread(location.settings)), secret, nonce)


def unseal(sealed: bytes, secret: bytes) -> Settings:
    """Decrypt what `seal` returned, to pass to `location_of`."""
    plain = _masked(sealed[_NONCE_BYTES:], secret, sealed[:_NONCE_BYTES])
    return msgpack.decode(plain, type=Settings)


def _masked(data: bytes, secret: bytes, nonce: bytes) -> bytes:
    stream = hashlib.shake_256(b"meshstore storage settings" + secret + nonce).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
