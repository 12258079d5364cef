"""Leases: a volume reuses none of a lease's extents until the lease is given back.

A lease is given back by `Release`, or by its connection closing. A client that maps the volume's
memory copies on threads that the volume cannot see, so neither may happen while such a copy runs,
whatever else the client does meanwhile. Two things ensure that:

- The only addresses that a copy can get come from `Lease.memory`. They carry the lease as their
  guard, which the copy enters on its own thread. `release` takes effect when the last copy has
  left, and no copy can enter after it.
- Such a lease keeps a second descriptor of the connection. So the volume sees no close until the
  lease ends or the process dies, even if the client shuts down or drops the link.

The volume does its part in `server.py`: when it drops a connection itself, it waits for the other
end to close too.
"""

import asyncio
import os
import threading

from ..copying.plan import Buffers
from ..memory import Mapping
from ..messages.to_volume import Extents, Release
from .link import Link


class Lease:
    """A claim on some extents. Send its `id` in the request that takes them, then `release` it."""

    def __init__(self, link: Link) -> None:
        self.link = link
        # Unique among all clients, as Monarch's calls come to a volume outside any connection.
        self.id = int.from_bytes(os.urandom(7))
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._copies = 0
        self._ending: Release | None = None
        self._keeps_link = False

    def memory(self, arena: Mapping, extents: Extents) -> Buffers:
        """Return the leased extents as buffers in this process's mapping of the arena."""
        if not self._keeps_link:
            self.link.keep_open()
            self._keeps_link = True
        places = extents.offsets + extents.sizes
        places[::2], places[1::2] = (
            [arena.address + offset for offset in extents.offsets],
            extents.sizes,
        )
        return Buffers(places, arena, guard=self)

    def release(self, *, discard: bool = False, read_bytes: int = 0) -> None:
        """Give the extents back, now or as soon as no copy is using them. Call it once."""
        with self._lock:
            self._ending = Release(self.id, discard, read_bytes)
            is_idle = not self._copies
        if is_idle:
            self._give_back(self._ending)

    def __enter__(self) -> None:
        with self._lock:
            if self._ending is not None:
                raise self.link.broken()
            self._copies += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._copies -= 1
            if self._ending is not None and not self._copies:
                self._loop.call_soon_threadsafe(self._give_back, self._ending)

    def _give_back(self, notice: Release) -> None:
        self.link.tell(notice)
        if self._keeps_link:
            self.link.let_close()
