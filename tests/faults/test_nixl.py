"""One-sided reads over UCX's TCP, and what happens when either end fails during one.

`make test-nixl` also runs every test of the `store` fixture on this transport.
"""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor import Shard

import meshstore as ts
from meshstore._cli import doctor
from meshstore._tensors.transports import by_monarch, one_sided, opening
from meshstore._tensors.transports.base import SharedMemory, Stream
from meshstore_core import nixl
from support.oracle import as_rank, numbered, place
from support.processes import is_alive, parents
from support.stores import transports, uses, volume_pids
from support.victims import exit_code, forked
from support.waiting import eventually

MIB = 1 << 20
COUNT = 10 * MIB  # of int32: five batches
NIXL = ts.LocalRankStrategy(ts.TransportType.NIXL)


def value(step):
    return torch.arange(COUNT, dtype=torch.int32) + step


@pytest.fixture(autouse=True)
def warnings(caplog, monkeypatch):
    """A function that lists the warnings which the store has logged in this test."""
    monkeypatch.setattr(opening, "_warned", set())
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.fixture
def one_sided_only(monkeypatch):
    async def refuse(*_):
        raise AssertionError("bytes were read by another transport")

    for other in (Stream, SharedMemory):
        monkeypatch.setattr(other, "read", refuse)


@pytest.fixture
async def nixl_store(shared_stores):
    store = shared_stores("NIXL")
    yield store
    await ts.delete_batch(await ts.keys(store_name=store), store_name=store)


def nixl_process(volume):
    [child] = [pid for pid, parent in parents().items() if parent == volume]
    return child


def in_mid_read(monkeypatch, action):
    """The next read awaits `action` once its first batch has come, with a second under way."""
    finish = one_sided._Read._finish_first

    async def finishing(read, *args):
        await finish(read, *args)
        monkeypatch.setattr(one_sided._Read, "_finish_first", finish)
        await action(read)

    monkeypatch.setattr(one_sided._Read, "_finish_first", finishing)


async def test_rows_become_columns_with_no_other_transport(
    nixl_store, key, one_sided_only, monkeypatch
):
    state = {"a": numbered((515, 1024)), "b": numbered((3, 5, 7), torch.bfloat16)}
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        with as_rank(rank, 3):
            shards = {name: place(each, (3,), [Shard(0)]) for name, each in state.items()}
            await ts.put_state_dict(shards | {"step": 3}, key, nixl_store)
    for rank in range(2):
        with as_rank(rank, 2):
            into = {n: place(torch.zeros(v.shape), (2,), [Shard(1)]) for n, v in state.items()}
            got = await ts.get_state_dict(key, into | {"step": 0}, store_name=nixl_store)
        assert got["step"] == 3
        for name, whole in state.items():
            assert torch.equal(into[name].to_local(), whole.chunk(2, 1)[rank].float())
    assert await transports(nixl_store) == ["NIXL", "NIXL"]
    for volume in await volume_pids(nixl_store):
        loaded = [Path(f"/proc/{pid}/maps").read_text() for pid in (volume, nixl_process(volume))]
        assert ["libnixl" in each for each in loaded] == [False, True]
        assert not any("libtorch" in each for each in loaded)


async def test_very_short_runs_are_gathered_by_the_volume(nixl_store, key, monkeypatch, warnings):
    monkeypatch.setattr(one_sided, "descriptors", None)
    await ts.put(key, numbered((300, 200)), nixl_store)
    into = torch.zeros(200, 300).t()
    await ts.get(key, into, store_name=nixl_store)
    assert torch.equal(into, numbered((300, 200)))
    assert (await transports(nixl_store), warnings()) == (["NIXL", "NIXL"], [])


async def test_a_read_is_whole_while_the_volume_gives_pages_back(
    nixl_store, key, one_sided_only, monkeypatch
):
    async def reserved():
        return (await ts.usage(store_name=nixl_store)).volumes[0].reserved_bytes

    async def is_trimmed():
        return await reserved() <= 2 * 4 * COUNT + 4 * MIB

    async def delete_all(_):
        await ts.delete_batch([key, "before", "after"], store_name=nixl_store)
        await eventually(is_trimmed)
        await ts.put("other", value(9), nixl_store)

    for step, name in enumerate(["before", key, "after"]):
        await ts.put(name, value(step), nixl_store)
        assert torch.equal(await ts.get(name, store_name=nixl_store), value(step))
    assert not await is_trimmed()
    in_mid_read(monkeypatch, delete_all)
    assert torch.equal(await ts.get(key, store_name=nixl_store), value(1))
    assert torch.equal(await ts.get("other", store_name=nixl_store), value(9))


async def test_a_volume_that_dies_during_a_read(new_store, one_sided_only, monkeypatch, warnings):
    store = await new_store(2, NIXL, replicas=2)
    pids, children = await volume_pids(store), []

    async def kill(read):
        [volume] = [pid for rank, pid in enumerate(pids) if f"volume {rank} " in read._link.peer]
        children.append(nixl_process(volume))
        os.kill(volume, signal.SIGKILL)

    await ts.put("key", value(1), store)
    in_mid_read(monkeypatch, kill)
    assert torch.equal(await ts.get("key", store_name=store), value(1))
    await eventually(lambda: not is_alive(children[0]))
    assert set(await transports(store)) == {"NIXL"}
    assert not [each for each in warnings() if "Stream" in each]


async def test_a_read_counts_only_if_its_lease_has_held(nixl_store, key, monkeypatch):
    """The connection breaks unnoticed, and the volume reuses the memory that is being read."""
    old, run = value(1), one_sided._Read.run
    await ts.put(key, old, nixl_store)
    await uses(nixl_store, old.nbytes)

    async def run_late(read, *args):
        monkeypatch.setattr(one_sided._Read, "run", run)
        link, read._link = read._link, SimpleNamespace(closed=False, timeout=60)
        link.on_close.clear()
        link.close()
        await run(read, *args)
        read.target.part(0, 4).window()[:] = b"else"  # as another put's bytes would be

    monkeypatch.setattr(one_sided._Read, "run", run_late)
    assert torch.equal(await ts.get(key, store_name=nixl_store), old)
    assert await transports(nixl_store) == ["NIXL", "NIXL"]


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_nothing_writes_to_the_destination_of_a_cancelled_get(
    nixl_store, key, one_sided_only, monkeypatch, warnings, is_frozen
):
    await ts.put(key, value(1), nixl_store)
    await ts.get(key, store_name=nixl_store)
    volumes, into = await volume_pids(nixl_store), torch.zeros(COUNT, dtype=torch.int32)
    child, start = nixl_process(volumes[0]), nixl.Agent.start

    async def halt(_):
        if is_frozen:
            os.kill(child, signal.SIGSTOP)
        monkeypatch.setattr(nixl.Agent, "start", lambda *args: (start(*args), cancel()))

    def cancel():
        monkeypatch.setattr(nixl.Agent, "start", start)
        asyncio.current_task().cancel()

    in_mid_read(monkeypatch, halt)
    try:
        with pytest.raises(asyncio.CancelledError):
            await ts.get(key, into, store_name=nixl_store)
        assert into[0] == 1 and into[-1] == 0
        into.zero_()
    finally:
        os.kill(child, signal.SIGCONT)
    # This read drives the same connections, and so would bring in what was left on them.
    assert torch.equal(await ts.get(key, store_name=nixl_store), value(1))
    assert not into.any()
    assert (await volume_pids(nixl_store), warnings()) == (volumes, [])


async def test_the_volume_and_its_readers_outlive_its_nixl_process(
    nixl_store, key, one_sided_only, monkeypatch, warnings
):
    """That process ends when a reader dies in mid-read. Both reads share the agent that fails."""
    await ts.put(key, value(1), nixl_store)
    await ts.put("other", value(2), nixl_store)
    volumes = await volume_pids(nixl_store)

    async def kill(_):
        os.kill(nixl_process(volumes[0]), signal.SIGKILL)

    in_mid_read(monkeypatch, kill)
    got = await asyncio.gather(*(ts.get(name, store_name=nixl_store) for name in (key, "other")))
    assert torch.equal(got[0], value(1)) and torch.equal(got[1], value(2))
    assert (await volume_pids(nixl_store), warnings()) == (volumes, [])


async def test_a_forked_child_of_a_reader_uses_stream(nixl_store, key):
    async def read():
        assert (await ts.get(key, store_name=nixl_store)).tolist() == [1, 1]
        assert await transports(nixl_store) == ["Stream", "Stream"]

    await ts.put(key, torch.ones(2), nixl_store)
    await ts.get(key, store_name=nixl_store)
    with forked(read) as child:
        assert await exit_code(child) == 0
    assert (await ts.get(key, store_name=nixl_store)).tolist() == [1, 1]
    assert await transports(nixl_store) == ["NIXL", "NIXL"]


def fail(*_):
    raise RuntimeError("the device is gone")


@pytest.mark.parametrize(
    ("transport", "target", "fault", "reason"),
    [
        ("NIXL", "meshstore_core.nixl.installed_build", lambda: None, "pip install nixl"),
        ("NIXL", "meshstore_core.nixl.Agent.is_done", fail, "gone"),
        ("MonarchRDMA", f"{by_monarch.__name__}._registered", fail, "gone"),
    ],
    ids=["not installed", "a transfer fails", "Monarch's fails"],
)
async def test_stream_takes_over_with_one_warning(
    shared_stores, key, monkeypatch, warnings, transport, target, fault, reason
):
    monkeypatch.setattr("meshstore._tensors.transports.choice.without_rdma", failed := set())
    monkeypatch.setattr(opening, "without_rdma", failed)
    monkeypatch.setattr(target, fault)
    await ts.connect(
        await ts.address(store_name=shared_stores(transport)), store_name=key, allow_pickle=True
    )
    try:
        for rank in (0, 1, 0):
            monkeypatch.setenv("RANK", str(rank))
            await ts.put(key, numbered((300, 200)) + rank, key)
            assert torch.equal(await ts.get(key, store_name=key), numbered((300, 200)) + rank)
        assert await transports(key) == ["Stream", "Stream"]
        await ts.delete(key, store_name=key)
    finally:
        await ts.shutdown(key)
    [warning] = warnings()
    assert transport in warning and "Stream" in warning and reason in warning


def test_loading_nixl_leaves_the_programs_logs_alone(tmp_path):
    program = (
        "import logging, sys; from meshstore_core import nixl\n"
        "logging.basicConfig(filename=sys.argv[1], filemode='w')\n"
        "nixl.probe(); logging.error('after')"
    )
    ran = subprocess.run([sys.executable, "-c", program, tmp_path / "log"], capture_output=True)
    assert (ran.stdout, ran.stderr) == (b"", b"")
    assert (tmp_path / "log").read_text() == "ERROR:root:after\n"


def test_doctor_says_what_is_usable_and_how_to_turn_it_on(monkeypatch):
    found = doctor._nixl("over TCP")
    assert (found.status, "usable over TCP" in found.found) == ("ok", True)
    assert "--transport NIXL" in found.fix
    monkeypatch.setenv("UCX_TLS", "no_such_transport")
    assert doctor._nixl("over TCP").status == "warning"
    monkeypatch.setattr(nixl, "installed_build", lambda: None)
    assert "pip install nixl" in doctor._nixl("over TCP").fix
