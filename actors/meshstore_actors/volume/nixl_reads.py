"""Lets readers fetch a volume's extents with NIXL, straight from its memory.

**NIXL runs in a child process**, which maps the arena. Over TCP, UCX aborts its process when a
reader dies in mid-read. In the volume that would lose every stored byte. In a child it costs a
restart, after which the other readers go on.

**A registration must not outlive its pages.** A network card keeps the pages that were there when a
range was registered. If the volume returned those to the system and a later put filled new ones,
readers would silently get the old bytes. So each registration covers exactly one extent. It is
dropped when any of its pages is returned, or when a different extent takes any of its bytes.
Neither can happen while that extent is held, so no registration is dropped during a read.

Otherwise a registration is kept, even after its extent is freed. Every second version of a state
dict lands in the same place, so a training loop registers nothing twice.
"""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
from bisect import bisect_left, insort

from msgspec import msgpack

from meshstore_core import nixl
from meshstore_core.errors import UnavailableError
from meshstore_core.memory import Range
from meshstore_core.messages.records import Endpoint
from meshstore_core.messages.to_volume import Exposed

from . import nixl_process
from .nixl_process import LENGTH_BYTES, Answer, Order, Region, framed
from .pool import HeldExtents, Pool

ANSWER_SECONDS = 60.0  # to start NIXL, and to pin the pages of a large extent

CHILD_ENVIRONMENT = {
    # Overrides the user's setting, because UCX's cache cannot see the volume return pages.
    "UCX_RCACHE_ENABLE": "n",
    "UCX_HANDLE_ERRORS": "none",  # an abort must end the process at once
}


class NixlReads:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._child: _Child | None = None
        self._regions: list[Region] = []  # that the child has registered; sorted and disjoint
        self._numbers = itertools.count(1)
        self._turn = asyncio.Lock()
        pool.file.before_give_back = self._drop

    async def expose(self, extents: list[int], own: Endpoint) -> Exposed:
        """Register extents with NIXL, and return what a reader needs to reach them."""
        # The task is shielded. Even if the reader leaves, the child's answer must be read, or the
        # next order would get it.
        task = asyncio.create_task(self._expose(HeldExtents.take(self._pool, extents), own))
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(task)

    async def _expose(self, held: HeldExtents, own: Endpoint) -> Exposed:
        with held:
            async with self._turn:
                try:
                    async with asyncio.timeout(ANSWER_SECONDS):
                        return await self._register(held, own)
                except (OSError, EOFError) as error:
                    self._stop()
                    why = "it ended" if isinstance(error, EOFError) else str(error) or "no answer"
                    raise UnavailableError(f"the volume's NIXL process failed: {why}") from None

    async def _register(self, held: HeldExtents, own: Endpoint) -> Exposed:
        if self._child is None or self._child.process.poll() is not None:
            self._stop()
            self._child = await _Child.start(self._pool, nixl.is_loopback(own))
        described, regions, new = held.describe(), list[Region](), list[Region]()
        for place in zip(described.offsets, described.sizes, strict=True):
            known = self._regions[self._overlapping(*place)]
            if known and known[0][:2] == place:
                regions.append(known[0])
            else:
                self._drop([place])
                new.append((*place, next(self._numbers)))
                regions.append(new[-1])
                insort(self._regions, new[-1])
        answer = await self._child.ask(Order([], new, sorted(set(regions))))
        addresses = [answer.address + offset for offset in described.offsets]
        return Exposed(answer.description, addresses, [number for _, _, number in regions])

    def _drop(self, ranges: list[Range]) -> None:
        """Deregister whatever overlaps these ranges."""
        dropped: list[Region] = []
        for span in ranges if self._regions else ():
            overlapping = self._overlapping(*span)
            dropped += self._regions[overlapping]
            del self._regions[overlapping]
        if dropped and self._child is not None:
            self._child.tell(Order(dropped, [], []))

    def _overlapping(self, offset: int, size: int) -> slice:
        first = bisect_left(self._regions, offset + 1, key=lambda region: region[0] + region[1])
        return slice(first, bisect_left(self._regions, (offset + size,)))

    def _stop(self) -> None:
        if self._child is not None:
            self._child.stop()
        self._child, self._regions = None, []


class _Child:
    """The volume's handle on its NIXL process."""

    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        answers: asyncio.StreamReader,
        orders: asyncio.StreamWriter,
    ) -> None:
        self.process = process
        self._answers = answers
        self._orders = orders

    @classmethod
    async def start(cls, pool: Pool, is_local: bool) -> "_Child":
        if nixl.installed_build() is None:
            raise UnavailableError(nixl.NOT_INSTALLED)
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            fds = theirs.fileno(), pool.file.fd
            arguments = map(str, (*fds, pool.arena.size, int(is_local)))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", nixl_process.__name__, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=os.environ | CHILD_ENVIRONMENT,
                process_group=0,  # Ctrl-C is for the driver, and the child ends with the volume
            )
        return cls(process, *streams)

    def tell(self, order: Order) -> None:
        if not self._orders.is_closing():
            self._orders.write(framed(order))

    async def ask(self, order: Order) -> Answer:
        self.tell(order)
        length = int.from_bytes(await self._answers.readexactly(LENGTH_BYTES))
        answer = msgpack.decode(await self._answers.readexactly(length), type=Answer)
        if answer.error:
            raise OSError(answer.error)
        return answer

    def stop(self) -> None:
        self._orders.close()
        self.process.kill()  # `subprocess` reaps it later
