"""A joined client's calls go on through a restart of `meshstore serve`."""

import asyncio
import contextlib

import pytest
import torch

import meshstore as ts
from meshstore._tensors.client import stores
from meshstore._tensors.put import put
from meshstore._tensors.transports.base import SharedMemory
from meshstore_core import addresses
from support.standing import Standing
from support.stores import steps_in
from support.waiting import eventually


@pytest.fixture
def put_half(monkeypatch):
    """Starts one of two ranks' puts, with no `version=`, and returns its task."""

    async def start(store, key, rank, step):
        box = ts.TensorSlice((2 * rank,), (rank,), (4,), (2,), (2,))
        monkeypatch.setattr(put, "process_group_identity", lambda: ("job", rank))
        value = torch.full((2,), float(step))
        task = asyncio.create_task(ts.put(key, value, store, tensor_slice_spec=box))
        await asyncio.sleep(0)  # one turn of the loop, in which the put reads its rank
        return task

    return start


class Gate:
    """Holds this process's copies back, in the middle of their puts and gets."""

    def __init__(self, monkeypatch):
        self.is_open, self.held = True, 0
        copy = SharedMemory._copy

        async def gated(transport, *args):
            self.held += not self.is_open
            await eventually(lambda: self.is_open, 120)
            await copy(transport, *args)

        monkeypatch.setattr(SharedMemory, "_copy", gated)


async def test_calls_in_flight_and_in_the_gap_go_on_and_steps_do_not_mix(
    key, tmp_path, monkeypatch, put_half
):
    gate, file = Gate(monkeypatch), tmp_path / "address"
    flags = ["--name", key, "--address-file", file]
    store, filed, own_file, far = names = [key + each for each in ("", "-1", "-2", "-3")]
    async with contextlib.AsyncExitStack() as stack:
        for name in names:
            stack.push_async_callback(ts.shutdown, name)
        first = stack.enter_context(Standing(*flags)).ready()
        await ts.connect(store_name=store)
        await ts.connect(file, store_name=filed)
        await ts.connect(addresses.file_of(first.address), store_name=own_file)
        with monkeypatch.context() as patch:  # as on another host, it has only the file to go by
            patch.setattr(addresses, "is_running", lambda _: False)
            await ts.connect(file, store_name=far)
        for name in ("both cut", "one cut", "in the gap", "apart", "overtaken"):
            for rank in (0, 1):
                await (await put_half(store, name, rank, 1))
        await (await put_half(store, "apart", 0, 2))
        await ts.put("pinned", "old", store)
        pinned = await stack.enter_async_context(ts.pin("pinned", store_name=store))

        gate.is_open = False
        cut = [("both cut", 0), ("both cut", 1), ("one cut", 0), ("apart", 1), ("overtaken", 0)]
        *parts, overtaken = [await put_half(store, *each, 2) for each in cut]
        whole = asyncio.create_task(ts.put("whole", torch.ones(3), filed))
        getting = asyncio.create_task(ts.get("pinned", store_name=filed))
        waits = [asyncio.create_task(ts.wait("whole", store_name=name)) for name in names]
        await eventually(lambda: gate.held == 7)
        first.process.kill()
        await eventually(lambda: not addresses.is_running(first.address))
        await eventually(lambda: not stores._connections.keys() & {store})

        parts += [await put_half(store, "in the gap", rank, 2) for rank in (0, 1)]
        parts += [await put_half(store, "in the gap", rank, 3) for rank in (0, 1)]
        parts += [await put_half(store, "overtaken", 0, 3)]
        with pytest.raises(ts.DeadlineError):  # the caller's own limit still holds
            await ts.wait("whole", timeout=0, store_name=store)
        stack.enter_context(Standing(*flags))
        gate.is_open = True

        assert await asyncio.gather(*parts) == [1, 1, 1, 1, 1, 1, 2, 2, 1]
        assert await whole == 1
        for name, waiting in zip(names, waits, strict=True):
            with pytest.raises(ts.NotFoundError, match=r"has restarted.*Put again"):
                await waiting
            assert await ts.wait("whole", store_name=name) == 1
        with pytest.raises(KeyError):
            await getting
        with pytest.raises(ts.UnavailableError, match="overtaken"):
            await overtaken
        assert await (await put_half(store, "one cut", 1, 2)) == 1
        for name, step in [("both cut", 2), ("one cut", 2), ("in the gap", 3)]:
            assert await steps_in(store, name) == [step]
        for name, rank, step in [("apart", 0, 3), ("overtaken", 1, 2)]:
            with pytest.raises(ts.ConflictError, match="restarted"):
                await (await put_half(store, name, rank, step))
            assert not await ts.exists(name, store)

        assert await ts.put("pinned", "new", store) == pinned
        with pytest.raises(KeyError, match="pinned in a store that has stopped"):
            await ts.get("pinned", store_name=store, version=pinned)


async def test_a_store_that_stays_away_fails_its_clients_calls_until_it_returns(key, tmp_path):
    file, filed, fixed = tmp_path / "address", key + "-filed", key + "-fixed"
    flags = ["--name", key, "--address-file", file, "--timeout", 3]
    with Standing(*flags) as first:
        first.ready()
        await ts.connect(store_name=key)
        await ts.connect(file, store_name=filed)
        await ts.connect(first.text, store_name=fixed)
        waiting = asyncio.create_task(ts.wait("never", store_name=key))
        await ts.put("old", 1, key)
    assert not file.exists()
    calls = ts.keys(store_name=key), ts.keys(store_name=filed), waiting
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, ts.UnavailableError)
        assert "for 3 s" in str(error) and "ts.connect" in str(error)
        assert "initialize" not in str(error)
    with Standing(*flags) as second:
        second.ready()
        assert await ts.put("new", 2, key) == 1
        assert await ts.keys(store_name=filed) == ["new"]
        with pytest.raises(ts.UnavailableError, match="with its new address"):
            await ts.keys(store_name=fixed)
        with pytest.raises(ts.UnavailableError):
            await ts.connect(first.text, store_name=fixed)
        await ts.connect(file, store_name=fixed)
        assert await ts.keys(store_name=fixed) == ["new"]
        for name in (key, filed, fixed):
            await ts.shutdown(name)
