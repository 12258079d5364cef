"""Batches by Monarch's RDMA, between buffers that each side registers once.

The volume starts each transfer, so no client is ever given access to its memory.
"""

import mmap
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from monarch.rdma import RDMABuffer

from meshstore_core.messages.requests import ask
from meshstore_core.messages.spans import Span

from .monarch_rpc import MonarchRPC

MIN_BUFFER_BYTES = 4096

# By size, for all volumes. Only the client's loop touches them.
_idle: defaultdict[int, list[tuple[memoryview, RDMABuffer]]] = defaultdict(list)


class MonarchRDMA(MonarchRPC):
    batch_bytes = 4 << 20
    in_flight = 3

    async def fetch(self, spans: list[Span], into: memoryview) -> None:
        async with _registered(len(into)) as (memory, buffer):
            await self.watch(ask(self.actor.read_by_rdma, spans, buffer))
            into[:] = memory[: len(into)]

    async def send(self, spans: list[Span], payload: memoryview) -> None:
        async with _registered(len(payload)) as (memory, buffer):
            memory[: len(payload)] = payload
            await self.watch(ask(self.actor.write_by_rdma, spans, buffer))


@asynccontextmanager
async def _registered(needed: int) -> AsyncIterator[tuple[memoryview, RDMABuffer]]:
    size = max(MIN_BUFFER_BYTES, 1 << (needed - 1).bit_length())  # a put moves the whole buffer
    if _idle[size]:
        memory, buffer = _idle[size].pop()
    else:
        memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        buffer = RDMABuffer(memory)
    try:
        yield memory, buffer
    except BaseException:
        buffer.drop()  # the volume may yet write to it, so it is never used again
        raise
    if len(_idle[size]) < 4 * MonarchRDMA.in_flight:
        _idle[size].append((memory, buffer))
    else:
        buffer.drop()
