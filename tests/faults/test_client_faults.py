"""Writers and readers that are killed, stopped, cancelled or frozen in the middle of a call."""

import asyncio
import contextlib
import os
import signal
import uuid

import pytest
import torch
from monarch.actor import Actor, concurrent_endpoint

import meshstore as ts
from meshstore._tensors.transports import by_monarch
from support.processes import suspend
from support.ranks import spawn_ranks
from support.stores import uses, volume_pids
from support.victims import PUT_POINTS, exit_code, forked, freeze, frozen, set_trap
from support.waiting import eventually

N = 1 << 19
NBYTES = 4 * N


def value(step):
    return torch.arange(N, dtype=torch.int32) + step * N


async def holds(store, key, step):
    return torch.equal(await ts.get(key, store_name=store), value(step))


class User(Actor):
    @concurrent_endpoint
    async def run(self, function, *args):
        return await function(*args)


@pytest.fixture(scope="module")
def new_actor():
    """Actors in one process, which outlives them."""
    ranks = asyncio.run(spawn_ranks(1))
    yield lambda: ranks.actors._proc_mesh.spawn(f"user_{uuid.uuid4().hex[:8]}", User)
    asyncio.run(ranks.stop())


async def halting(function, marker, *args):
    async def halt():
        marker.touch()
        await asyncio.Event().wait()

    await function(halt, *args)


@pytest.fixture(params=["killed", "stopped", "cancelled"])
def halted(request, tmp_path):
    """Runs `function(halt, *args)` until it halts. Leaving the block kills, stops or cancels it."""
    marker = tmp_path / "halted"
    new_actor = request.getfixturevalue("new_actor") if request.param == "stopped" else None

    @contextlib.asynccontextmanager
    async def run(function, *args):
        async with contextlib.AsyncExitStack() as stack:
            if request.param == "killed":
                stack.enter_context(forked(halting, function, marker, *args))
            elif request.param == "stopped":
                actor = new_actor()
                actor.run.broadcast(halting, function, marker, *args)
                stack.push_async_callback(stop, actor)
            else:
                task = asyncio.create_task(halting(function, marker, *args))
                stack.push_async_callback(cancel, task)
            await eventually(marker.exists)
            yield

    return run


async def stop(actor):
    await actor.stop()


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def put_half(store, key, rank, step):
    spec = ts.TensorSlice((rank * N // 2,), (rank,), (N,), (N // 2,), (2,))
    await ts.put(key, value(step).chunk(2)[rank], store, tensor_slice_spec=spec, version=step)


async def write_whole(halt, store, key, point):
    set_trap(point, halt)
    await ts.put(key, value(2), store)


async def write_half(halt, store, key, point):
    set_trap(point, halt)
    await put_half(store, key, 0, 2)


@pytest.mark.parametrize("point", PUT_POINTS)
async def test_lost_writer_leaves_one_whole_version(any_store, key, halted, point):
    await ts.put(key, value(1), any_store)
    async with halted(write_whole, any_store, key, point):
        pass
    await uses(any_store, NBYTES)
    assert await holds(any_store, key, 2 if point == "after commit" else 1)


@pytest.mark.parametrize("point", PUT_POINTS[1::2])
async def test_lost_writers_part_joins_no_later_version(any_store, key, halted, point):
    await ts.put(key, value(1), any_store)
    async with halted(write_half, any_store, key, point):
        pass
    await put_half(any_store, key, 1, 3)
    assert await holds(any_store, key, 1)
    await put_half(any_store, key, 0, 3)
    assert await holds(any_store, key, 3)
    await uses(any_store, NBYTES)
    assert not (await ts.stat(key, store_name=any_store)).pending


async def in_get(halt, store, key):
    set_trap("mid-copy", halt)
    await ts.get(key, store_name=store)


async def in_view(halt, store, key):
    async with ts.view(key, store_name=store) as seen:
        try:
            await halt()
        finally:
            del seen  # a traceback would keep it


async def in_pin(halt, store, key):
    async with ts.pin(key, store_name=store):
        await halt()


async def in_wait(halt, store, key):
    set_trap("waiting", halt)
    await ts.wait(key, after=2, store_name=store)


@pytest.mark.parametrize("reading", [in_get, in_view, in_pin, in_wait])
async def test_lost_reader_releases_its_version(any_store, key, halted, reading):
    await ts.put(key, value(1), any_store)
    before = await volume_pids(any_store)
    async with halted(reading, any_store, key):
        await ts.put(key, value(2), any_store)
        await uses(any_store, NBYTES if reading is in_wait else 2 * NBYTES)
    await uses(any_store, NBYTES)
    await ts.put(key, value(3), any_store)
    assert await holds(any_store, key, 3)
    assert await volume_pids(any_store) == before


async def frozen_reader(store):
    set_trap("mid-copy", freeze)
    assert await holds(store, "read", 1)


async def frozen_writer(store):
    set_trap("mid-copy", freeze)
    await ts.put("written", value(2), store)


@pytest.mark.parametrize("transport", ["SharedMemory", "Stream"])
async def test_clients_frozen_past_their_deadline_harm_nothing(new_store, transport):
    strategy = ts.LocalRankStrategy(ts.TransportType[transport])
    store = await new_store(1, strategy, timeout=1.5)
    await ts.put_batch({"read": value(1), "written": value(1)}, store)
    with forked(frozen_reader, store) as reader, forked(frozen_writer, store) as writer:
        await frozen(reader)
        await frozen(writer)
        await ts.delete("read", store_name=store)
        await asyncio.sleep(2)  # time must pass: the test is what happens after timeout=1.5
        for step in range(3, 8):  # these would reuse any extent that was freed too early
            await ts.put(f"other{step}", value(step), store)
        assert await holds(store, "written", 1)
        for each in (reader, writer):
            os.kill(each.pid, signal.SIGCONT)
        assert [await exit_code(reader), await exit_code(writer)] == [0, 0]
    assert await holds(store, "written", 2)
    assert all([await holds(store, f"other{step}", step) for step in range(3, 8)])
    await uses(store, 6 * NBYTES)


def on_monarch_call(action):
    """Await `action` while the next Monarch call to a frozen volume is unanswered."""
    ask = by_monarch.ask

    async def asking(*args):
        by_monarch.ask = ask
        call = asyncio.ensure_future(ask(*args))
        try:
            # Time must pass, as Monarch gives no sign that a message has left this process.
            await asyncio.wait([call], timeout=0.1)
            assert not call.done()
            await action()
            return await call
        finally:
            call.cancel()

    by_monarch.ask = asking


async def put_as_volume_dies(store, key, pid):
    async def kill():
        os.kill(pid, signal.SIGKILL)

    set_trap("before write", lambda: suspend(pid))
    on_monarch_call(kill)
    await ts.put(key, value(2), store)


async def put_to_dead_volume(store, key, pid):
    set_trap("before write", lambda: send(pid, signal.SIGKILL))
    await ts.put(key, value(2), store)


async def send(pid, number):
    os.kill(pid, number)


@pytest.mark.parametrize("transport", ["MonarchRPC", "MonarchRDMA"])
async def test_actor_and_driver_outlive_a_volume_killed_mid_call(new_store, new_actor, transport):
    store = await new_store(1, ts.LocalRankStrategy(ts.TransportType[transport]))
    actor = new_actor()
    for putting in (put_as_volume_dies, put_to_dead_volume):
        [volume] = await volume_pids(store)
        await actor.run.call_one(putting, store, "key", volume)
        assert await volume_pids(store) != [volume]
    # Time must pass, as the test is that nothing happens when Monarch returns undelivered calls.
    await asyncio.sleep(1)
    assert await actor.run.call_one(holds, store, "key", 2)
    assert await holds(store, "key", 2)


async def get_from_frozen_volume(halt, store, key, pid):
    set_trap("before write", lambda: suspend(pid))
    on_monarch_call(halt)
    await ts.get(key, store_name=store)


@pytest.mark.parametrize("transport", ["MonarchRPC", "MonarchRDMA"])
async def test_volume_outlives_an_actor_stopped_mid_call(new_store, new_actor, transport, tmp_path):
    store = await new_store(1, ts.LocalRankStrategy(ts.TransportType[transport]))
    await ts.put("key", value(1), store)
    actor, [volume], marker = new_actor(), await volume_pids(store), tmp_path / "halted"
    actor.run.broadcast(halting, get_from_frozen_volume, marker, store, "key", volume)
    await eventually(marker.exists)
    await actor.stop()
    os.kill(volume, signal.SIGCONT)
    # Time must pass, as the test is that nothing happens when the volume's replies find no actor.
    await asyncio.sleep(1)
    assert await holds(store, "key", 1)
    assert await new_actor().run.call_one(holds, store, "key", 1)
    assert await volume_pids(store) == [volume]
