"""What a save or a load tells a volume that is to open a file, and when it does not ask one.

The caller reads or writes whatever a volume may not or cannot, so the result is the same either
way. `meshstore_core.storage.access` is the volume's side.
"""

import logging
import os

from meshstore._tensors.transports.base import Transport
from meshstore_core.errors import StoreError
from meshstore_core.messages.files import CloudSettings
from meshstore_core.messages.records import Settings
from meshstore_core.storage import Location
from meshstore_core.storage.access import is_allowed
from meshstore_core.storage.buckets import RETRY_SECONDS
from meshstore_core.storage.cloud import CloudPath
from meshstore_core.storage.local import LocalPath
from meshstore_core.workers import in_thread

logger = logging.getLogger("meshstore")

SLOWEST_DISK = 5e6  # the lowest rate that is waited for, in bytes per second

_reported: set[tuple[str, str]] = set()  # the actions and buckets that were warned of


class NotDelegatedError(StoreError):
    """The volume is not to open this file. The message says why."""


async def describe_for(
    transport: Transport, file: Location, store: Settings
) -> tuple[str, CloudSettings | None]:
    """Return the path by which a volume opens a file, and the cloud keys that it needs from us.

    Keys expire, so call this for each request. They go only to a store that a job runs for itself:
    anyone with a standing store's secret can add a volume to it.
    """
    allowed = transport.volume.allowed
    if allowed is not None:
        if isinstance(file, LocalPath):
            file = LocalPath(await in_thread(os.path.realpath, file))
        if not is_allowed(file, allowed):
            raise NotDelegatedError(f"it was started with no --allow that covers {file.parent}")
    elif isinstance(file, CloudPath):
        if store.is_standing:
            raise NotDelegatedError("a standing store is given no cloud keys")
        if not transport.link.is_private:
            raise NotDelegatedError("encryption is off, so it is given no cloud keys")
        return str(file), await in_thread(file.settings)
    try:
        str(file).encode()
    except UnicodeError:
        raise NotDelegatedError("no request can carry a path that is not Unicode") from None
    return str(file), None


def patience(file: Location, nbytes: int) -> float:
    """Return the seconds that a volume may spend on these bytes, beyond the store's timeout."""
    return nbytes / SLOWEST_DISK + (RETRY_SECONDS if file.is_remote else 0)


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
