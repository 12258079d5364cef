"""A copy into a volume's memory keeps that memory, whatever becomes of its client meanwhile."""

import asyncio
import threading

import pytest
import torch

import meshstore as ts
from meshstore._tensors.client import bridge, stores
from meshstore._tensors.client.volumes import volumes_of
from meshstore_core.copying import engine
from meshstore_core.copying.plan import Span
from meshstore_core.messages.to_volume import Allocate
from meshstore_core.net.leases import Lease
from support.stores import uses
from support.waiting import eventually

SIDE = 1024
NBYTES = 4 * SIDE * SIDE


class HeldUp:
    """Replaces the copy kernel, and pauses the first large copy before it moves any bytes."""

    def __init__(self, monkeypatch):
        self.has_begun, self.may_go, self.has_ended = (threading.Event() for _ in range(3))
        self._copy = engine.runner.copy
        monkeypatch.setattr(engine, "runner", self)

    def copy(self, source, target, nbytes, threads, method, stop):
        if nbytes != NBYTES or self.has_begun.is_set():
            return self._copy(source, target, nbytes, threads, method, stop)
        self.has_begun.set()
        self.may_go.wait(60)
        self._copy(source, target, nbytes, threads, method, bytearray(1))  # ignores `stop`
        self.has_ended.set()


async def transport_of(name):
    connection = await stores.connection_to(name)
    return await volumes_of(connection).transport(next(iter(connection.volumes.values())))


async def disconnect(name, task):
    await ts.shutdown(name)


async def cancel(name, task):
    task.cancel()


async def drop_the_link(name, task):
    bridge.post((await bridge.run(transport_of(name))).link.close)


async def be_dropped_by_the_volume(name, task):
    link = (await bridge.run(transport_of(name))).link
    bridge.post(link.send, 0, b"no request")
    await eventually(lambda: link.closed)


@pytest.mark.parametrize(
    "faults",
    [
        [disconnect],
        [drop_the_link],
        [be_dropped_by_the_volume],
        [cancel, disconnect],
        [disconnect, cancel],
        [be_dropped_by_the_volume, cancel, disconnect],
    ],
    ids=lambda faults: ",".join(each.__name__ for each in faults),
)
async def test_a_put_in_mid_copy_never_overwrites_a_later_one(any_store, key, faults, monkeypatch):
    await ts.connect(await ts.address(store_name=any_store), store_name=key)
    held_up, ours = HeldUp(monkeypatch), torch.ones(SIDE, SIDE)
    putting = asyncio.create_task(ts.put("theirs", torch.full((SIDE, SIDE), 7.0).t(), key))
    try:
        await eventually(held_up.has_begun.is_set)
        for fault in faults:
            await fault(key, putting)
        for _ in range(3):  # each makes the controller collect what writers have left behind
            assert (await ts.usage(store_name=any_store)).used_bytes == NBYTES
        await ts.put("ours", ours, any_store)
    finally:
        held_up.may_go.set()
    await asyncio.wait([putting])
    assert held_up.has_ended.is_set()
    assert torch.equal(await ts.get("ours", store_name=any_store), ours)
    is_stored = not putting.cancelled() and putting.exception() is None
    assert is_stored == (disconnect not in faults)  # with only its link gone, a put starts over
    await uses(any_store, NBYTES * (1 + is_stored))
    await ts.shutdown(key)


async def test_a_lease_outlasts_its_release_while_a_copy_runs(any_store, monkeypatch):
    held_up, source = HeldUp(monkeypatch), Span.of(memoryview(bytearray(NBYTES)))

    async def lease_memory():
        transport = await transport_of(any_store)
        lease = Lease(transport.link)
        extents = await transport.link.call(Allocate(lease.id, [NBYTES]))
        return lease, Span(source.selection, lease.memory(transport.arena, extents))

    lease, target = await bridge.run(lease_memory())
    copying = asyncio.create_task(asyncio.to_thread(engine.copy_now, source, target))
    await eventually(held_up.has_begun.is_set)
    bridge.post(lambda: lease.release(discard=True))
    assert (await ts.usage(store_name=any_store)).used_bytes == NBYTES
    held_up.may_go.set()
    await copying
    await uses(any_store, 0)
    with pytest.raises(ts.UnavailableError):
        engine.copy_now(source, target)


@pytest.mark.parametrize("fault", [disconnect, drop_the_link, be_dropped_by_the_volume])
async def test_a_view_keeps_its_memory_without_its_link(any_store, key, fault):
    ones = torch.ones(SIDE, SIDE)
    await ts.put(key, ones, any_store)
    await ts.connect(await ts.address(store_name=any_store), store_name=key)
    async with ts.view(key, store_name=key) as viewed:
        await fault(key, None)
        for _ in range(4):
            await ts.put(key, -ones, any_store)
            assert torch.equal(viewed, ones)
    del viewed
    await uses(any_store, NBYTES)
    await ts.shutdown(key)
