"""The service's processes are killed or frozen. Slow scenarios run side by side."""

import asyncio
import contextlib
import errno
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import pytest
import torch
from torch.distributed.tensor import Shard

import meshstore as ts
from meshstore_actors import supervisor
from meshstore_core import host
from meshstore_core.net.link import BrokenLinkError
from support.oracle import as_rank, numbered, place
from support.processes import kill_together, parents, suspend, tree_of
from support.standing import Standing, free_ports, open_link, welcome
from support.stores import controller_pid, settled
from support.waiting import eventually

COUNT = 1 << 16
NBYTES = 4 * COUNT


def value(step):
    return numbered((COUNT,)) + step


async def check(store, key, step, **options):
    assert torch.equal(await ts.get(key, store_name=store, **options), value(step))


async def put_half(store, key, half, step):
    box = ts.TensorSlice((half * COUNT // 2,), (half,), (COUNT,), (COUNT // 2,), (2,))
    await ts.put(key, value(step).chunk(2)[half], store, tensor_slice_spec=box, version=step)


async def side_by_side(*scenarios):
    async with asyncio.TaskGroup() as group:
        for scenario in scenarios:
            group.create_task(scenario)


# A volume


async def lose_the_only_copy(store, signal):
    await ts.put("weights", value(1), store)
    [victim] = await settled(store, 1, NBYTES)
    os.kill(victim.pid, signal)
    await settled(store, 1, 0, without=victim.pid)
    assert victim.pid not in parents()
    with pytest.raises(ts.DataLostError, match="'weights'"):
        await ts.get("weights", store_name=store)
    await ts.put("weights", value(2), store)
    await check(store, "weights", 2)


async def lose_each_copy_in_turn(store, signal):
    async def has_two_copies():
        [shard] = (await ts.stat("whole", store_name=store)).shards
        return len(shard.replicas) == 1

    await ts.put("whole", value(1), store)
    await put_half(store, "halves", 0, 1)
    for victim in await settled(store, 2, 3 * NBYTES):
        os.kill(victim.pid, signal)
        await check(store, "whole", 1)
        await settled(store, 2, 3 * NBYTES, without=victim.pid)
        assert victim.pid not in parents()
        # A copy's room is counted before its bytes have arrived. One batch repairs both keys.
        await eventually(has_two_copies)
    await check(store, "whole", 1)
    await put_half(store, "halves", 1, 1)
    await check(store, "halves", 1)


async def test_a_killed_or_frozen_volume_is_replaced(new_store):
    async def run(scenario, replicas, signal):
        store = f"{signal.name}-{replicas}"
        await new_store(replicas, replicas=replicas, store_name=store)
        await scenario(store, signal)

    await side_by_side(
        *(run(lose_the_only_copy, 1, signal) for signal in (SIGKILL, SIGSTOP)),
        *(run(lose_each_copy_in_turn, 2, signal) for signal in (SIGKILL, SIGSTOP)),
    )


async def test_a_new_volume_has_the_old_ones_port_and_is_not_taken_for_it(key, monkeypatch):
    ports = free_ports(2)
    flags = ["--bind=127.0.0.1", "--advertise=localhost", f"--ports={ports[0]}-{ports[1]}"]
    with Standing("--name", key, *flags, f"--port={ports[0]}") as store:
        address = store.ready().address
        [old] = (await welcome(address)).volumes
        os.kill(old.pid, SIGKILL)

        async def is_replaced():
            return [each.id != old.id for each in (await welcome(address)).volumes] == [True]

        await eventually(is_replaced)
        [new] = (await welcome(address)).volumes
        assert new.endpoint.tcp == old.endpoint.tcp == ("localhost", ports[1])
        monkeypatch.setattr(host, "domain", lambda: "another host")
        with pytest.raises(BrokenLinkError) as caught:
            await open_link(address, old.endpoint)
        assert caught.value.is_refusal
        await ts.connect(store.text, store_name=key)
        await ts.put(key, torch.arange(5), key)
        assert (await ts.get(key, store_name=key)).tolist() == [0, 1, 2, 3, 4]
        await ts.shutdown(key)


# The controller


def live_journal(pid):
    """The generation and the path of the journal that a controller is appending to."""
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "journal-of-meshstore" in os.readlink(path):
                with path.open("rb") as file:
                    found.append((int.from_bytes(file.read(8), "little"), path))
    return max(found)


async def kill(store, pid):
    os.kill(pid, SIGKILL)


async def freeze(store, pid):
    await suspend(pid)


async def kill_in_mid_record(store, pid):
    await suspend(pid)
    with live_journal(pid)[1].open("ab") as file:
        file.write(struct.pack("<HI", 4, 1 << 20) + b"name" + b"\xc1" * (1 << 19))
    os.kill(pid, SIGKILL)


async def kill_after_compaction(store, pid):
    generation = live_journal(pid)[0]
    filler = {f"{index:0200}": index for index in range(2000)}
    while live_journal(pid)[0] == generation:
        await ts.put_batch(filler, store_name=store)
        await ts.delete_batch(list(filler), store_name=store)
    os.kill(pid, SIGKILL)


async def test_the_controller_comes_back_with_all_that_it_acknowledged(new_store):
    store = await new_store(1)

    async def put_shard(rank, step):
        with as_rank(rank, 2):
            return await ts.put("sharded", place(value(step), (2,), [Shard(0)]), store)

    await put_shard(0, 1)
    await put_shard(1, 1)
    # Each fault also tries the journal that the one before it left.
    faults = [kill_in_mid_record, kill, kill_after_compaction, freeze]
    for step, fault in enumerate(faults, 2):
        await ts.put("deleted", value(step), store)
        await ts.delete("deleted", store_name=store)
        await ts.put("pinned", value(-step), store)
        assert await put_shard(0, step) == step
        async with ts.pin("pinned", store_name=store) as pinned:
            await ts.put("pinned", value(step), store)
            waiter = asyncio.create_task(ts.wait("sharded", after=step - 1, store_name=store))
            pid = await controller_pid(store)
            await ts.keys(store_name=store)
            await fault(store, pid)

            assert await ts.keys(store_name=store) == ["pinned", "sharded"]
            assert pid not in parents()
            await check(store, "pinned", -step, version=pinned)
            await check(store, "pinned", step)
            await check(store, "sharded", step - 1)
            [pending] = (await ts.stat("sharded", store_name=store)).pending
            assert (pending.version, pending.missing) == (step, (1,))
            assert not waiter.done()
            assert await put_shard(1, step) == await waiter == step
            await check(store, "sharded", step)
        await settled(store, 1, 2 * NBYTES)


async def test_puts_in_flight_land_once_when_the_controller_is_killed(new_store):
    store, stop, steps = await new_store(1), asyncio.Event(), dict.fromkeys("abcd", 0)

    async def write(key):
        while not stop.is_set():
            step = steps[key] + 1
            assert await ts.put(key, value(step), store) == step
            await check(store, key, step)
            steps[key] = step

    async def kill_while_all_write():
        before = dict(steps)
        await eventually(lambda: all(steps[key] > before[key] + 10 for key in steps))
        await kill(store, pid := await controller_pid(store))
        await eventually(lambda: pid not in parents())
        await ts.keys(store_name=store)

    async def disturb():
        for _ in range(3):
            await kill_while_all_write()
        stop.set()

    await side_by_side(disturb(), *map(write, steps))
    await settled(store, 1, 4 * NBYTES)


# The driver


async def kill_a_store(victims):
    """Kill a slice of the process tree of `meshstore serve`, and check what is left."""
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Standing(env={"TMPDIR": folder}) as standing:
        store = Path(folder).name
        await ts.connect((await asyncio.to_thread(standing.ready)).text, store_name=store)
        await ts.put("weights", value(1), store)
        [volume] = await settled(store, 1, NBYTES)
        await ts.shutdown(store)
        tree = tree_of(standing.process.pid)
        assert volume.pid in tree
        maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in tree)
        shared = re.findall(r"^\S+ rw-s(?: \S+){3} +(.*)", maps, re.M)
        assert any("memfd:meshstore" in name for name in shared)
        kill_together(tree[victims])
        try:
            await eventually(lambda: not parents().keys() & tree, 60)
        finally:
            kill_together(parents().keys() & tree)
        # Memory that has no name in a file system ends with the last process that maps it.
        assert [name for name in shared if os.path.exists(name)] == []

        # Nothing can tidy up during SIGKILL, so the next look for a store does.
        assert standing.file.exists()
        listing = [sys.executable, "-m", "meshstore", "ls"]
        env = os.environ | {"TMPDIR": folder}
        await asyncio.to_thread(subprocess.run, listing, env=env, capture_output=True)
        assert not standing.file.exists()
        assert [path for path in Path(folder).rglob("*") if not path.is_dir()] == []


async def test_a_killed_driver_or_process_tree_leaves_nothing():
    await side_by_side(kill_a_store(slice(1)), kill_a_store(slice(None)))


async def test_a_store_that_is_shut_down_while_it_starts_does_not_come_back(any_store, caplog):
    before = set(tree_of(os.getpid()))
    starting = asyncio.create_task(ts.initialize(2, store_name="brief"))
    await eventually(lambda: set(tree_of(os.getpid())) - before)
    await ts.shutdown("brief")
    await asyncio.gather(starting, return_exceptions=True)
    await eventually(lambda: set(tree_of(os.getpid())) <= before)
    # Time must pass, as the test is that nothing happens: a restart would come within a second.
    await asyncio.sleep(1)
    assert "restarting" not in caplog.text
    assert set(tree_of(os.getpid())) <= before


async def test_a_replacement_that_cannot_be_spawned_is_tried_again(new_store, monkeypatch):
    store, refused = await new_store(1, timeout=10), set()
    spawn = supervisor.stores[store]._spawn

    def refuse_each_once(name, *args):
        if name not in refused:
            refused.add(name)
            raise BlockingIOError(errno.EAGAIN, "at the limit of processes")
        return spawn(name, *args)

    [volume] = await settled(store, 1, 0)
    monkeypatch.setattr(supervisor.stores[store], "_spawn", refuse_each_once)
    os.kill(await controller_pid(store), SIGKILL)
    os.kill(volume.pid, SIGKILL)
    await eventually(lambda: len(refused) == 2, 60)
    await settled(store, 1, 0, without=volume.pid)
