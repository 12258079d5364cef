"""Following a writer: `wait`, `pin`, `keep=` and `version=`."""

import asyncio

import pytest
import torch

import meshstore as ts
from meshstore._tensors.client import following
from meshstore_core.messages.to_controller import Wait
from meshstore_core.net.link import Link
from support.oracle import as_rank
from support.waiting import eventually


@pytest.fixture
def wait_requests(monkeypatch):
    """For each `Wait` request that this process has sent, whether it is still unanswered."""
    is_open, call = [], Link.call

    async def recording(link, request, *args, **options):
        if not isinstance(request, Wait):
            return await call(link, request, *args, **options)
        at = len(is_open)
        is_open.append(True)
        try:
            return await call(link, request, *args, **options)
        finally:
            is_open[at] = False

    monkeypatch.setattr(Link, "call", recording)
    return is_open


@pytest.fixture
def parked(wait_requests):
    """Starts a `ts.wait`, and returns its task once the controller is holding the request."""

    async def start(store, key, **options):
        before = len(wait_requests)
        task = asyncio.create_task(ts.wait(key, store_name=store, **options))
        await eventually(lambda: len(wait_requests) > before)
        await ts.exists(key, store)  # the controller reads a connection's requests in order
        assert any(wait_requests[before:]) and not task.done()
        return task

    return start


async def versions(store, key):
    return (await ts.stat(key, store_name=store)).versions


async def test_wait_gives_the_newest_version(any_store, key, parked):
    first = await parked(any_store, key)
    await ts.put(key, 0, any_store, version=0)
    assert await first == 0
    await ts.put(key, 0, any_store, version=5)
    await ts.put(key, 0, any_store, version=9)
    assert await ts.wait(key, after=0, timeout=0, store_name=any_store) == 9


async def test_wait_is_pushed_when_the_version_is_complete(any_store, key, parked, wait_requests):
    waiting = await parked(any_store, key)
    for rank in range(2):
        await asyncio.sleep(0.1)  # time must pass: a client that polled would ask again meanwhile
        assert not waiting.done()
        with as_rank(rank, 2):
            await ts.put_state_dict({rank: torch.ones(1)}, key, any_store, writers=2)
    assert await waiting == 1
    assert len(wait_requests) == 1


async def test_wait_times_out_and_can_be_cancelled(any_store, key, parked):
    await ts.put(key, 0, any_store)
    with pytest.raises(TimeoutError, match=f"{key}.*above 1"):
        await ts.wait(key, after=1, timeout=0.05, store_name=any_store)
    cancelled, other = await parked(any_store, key, after=1), await parked(any_store, key, after=1)
    cancelled.cancel()
    await ts.put(key, 0, any_store)
    assert await other == 2
    with pytest.raises(asyncio.CancelledError):
        await cancelled


@pytest.mark.parametrize("options", [{"after": -1}, {"after": "1"}, {"timeout": -1}])
async def test_wait_refuses_bad_arguments(any_store, key, options):
    with pytest.raises((ts.InvalidValueError, ts.InvalidTypeError), match=key):
        await ts.wait(key, store_name=any_store, **options)


async def test_a_wait_outlasts_the_stores_timeout_but_not_the_store(
    new_store, key, monkeypatch, parked, wait_requests
):
    monkeypatch.setattr(following, "PARK_SECONDS", 1.2)
    store = await new_store(timeout=1)
    waiting = await parked(store, key)
    await eventually(lambda: len(wait_requests) > 1)  # the first has outlasted the timeout
    await ts.put(key, 0, store)
    assert await waiting == 1
    waiting = await parked(store, key, after=1)
    async with ts.pin(key, store_name=store):
        await ts.shutdown(store)
    with pytest.raises(ts.UnavailableError, match="shut down"):
        await waiting


async def test_delete_tells_waiters(any_store, key, parked):
    await ts.put(key, 0, any_store, version=7)
    waiting = await parked(any_store, key, after=7)
    await ts.delete(key, store_name=any_store)
    with pytest.raises(KeyError, match="deleted"):
        await waiting


async def test_a_delete_between_two_waits_is_noticed(any_store, key):
    await ts.put(key, 0, any_store, version=7)
    seen = await ts.wait(key, store_name=any_store)
    await ts.delete(key, store_name=any_store)
    await ts.put(key, 0, any_store)
    with pytest.raises(KeyError, match="deleted"):
        await ts.wait(key, after=seen, store_name=any_store)
    assert await ts.wait(key, store_name=any_store) == 1


async def test_a_mesh_reads_the_pinned_version_while_the_next_appear(ranks, store, key):
    async def read(version):
        return (await ts.get_state_dict(key, store_name=store, version=version))["w"].item()

    await ts.put_state_dict({"w": torch.tensor(1)}, key, store)
    async with ts.pin(key, store_name=store) as version:
        for step in (2, 3):
            await ts.put_state_dict({"w": torch.tensor(step)}, key, store)
        async with ts.pin(key, version=version, store_name=store):
            assert await versions(store, key) == [1, 3]
        assert await ranks.all(read, version) == [1, 1, 1]
    assert await versions(store, key) == [3]
    with pytest.raises(KeyError, match=key):
        await read(version)
    with pytest.raises(KeyError, match=key):
        async with ts.pin(key, version=version, store_name=store):
            pytest.fail("pinned a dropped version")


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
async def test_a_pin_ends_however_its_block_does(any_store, key, error):
    async def is_dropped():
        return await versions(any_store, key) == [2]

    await ts.put(key, 0, any_store)
    with pytest.raises(error):
        async with ts.pin(key, store_name=any_store):
            await ts.put(key, 0, any_store)
            raise error
    await eventually(is_dropped)


async def test_a_slow_reader_costs_one_version(new_store, key):
    store, weight = await new_store(), torch.zeros(16 << 20)
    await ts.put_state_dict({"w": weight.fill_(1)}, key, store, keep=2)
    async with ts.pin(key, store_name=store) as version:
        for step in range(2, 101):
            await ts.put_state_dict({"w": weight.fill_(step)}, key, store, keep=2)
        assert await versions(store, key) == [1, 99, 100]
        usage = await ts.usage(store_name=store)
        assert usage.used_bytes < 3.1 * weight.nbytes
        assert usage.reserved_bytes < 5.1 * weight.nbytes
        await ts.get_state_dict(key, {"w": weight}, store_name=store, version=version)
    assert weight.min() == weight.max() == 1
