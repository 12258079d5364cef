"""Starting and stopping stores, and leaving the caller's process as it was."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import meshstore as ts
from meshstore._tensors.transports.base import SharedMemory
from support.processes import is_alive, mapped_arenas, parents
from support.waiting import eventually


def children():
    return {pid for pid, parent in parents().items() if parent == os.getpid()}


async def test_shutdown_leaves_no_process_and_no_memory(new_store, key):
    before, arenas = children(), mapped_arenas()
    store = await new_store(2)
    await ts.put(key, torch.ones(1 << 20), store)
    service = children() - before
    assert len(service) == 3
    for pid in service:
        assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
    await ts.shutdown(store)
    assert not any(map(is_alive, service))
    await eventually(lambda: mapped_arenas() <= arenas)
    await ts.shutdown(store)  # again does nothing
    with pytest.raises(ts.UnavailableError, match=store):
        await ts.get(key, store_name=store)


async def test_stopping_one_store_leaves_another_untouched(new_store, any_store, key):
    other = await new_store()
    await ts.put(key, "kept", any_store)
    await ts.put(key, "other", other)
    await ts.shutdown(other)
    assert await ts.get(key, store_name=any_store) == "kept"


async def test_a_name_is_taken_while_its_store_runs(any_store, key):
    await ts.put(key, 1, any_store)
    with pytest.raises(ValueError, match="already running"):
        await ts.initialize(store_name=any_store)
    assert await ts.get(key, store_name=any_store) == 1


async def test_reserve_faults_memory_in_ahead_of_time(new_store):
    store = await new_store(reserve="64 MiB", capacity="1gb")
    [volume] = (await ts.usage(store_name=store)).volumes
    assert (volume.reserved_bytes, volume.used_bytes, volume.capacity) == (64 << 20, 0, 10**9)
    files = Path(f"/proc/{volume.pid}/fd").iterdir()
    [memory] = [each for each in files if "memfd:meshstore" in str(each.readlink())]
    assert memory.stat().st_blocks * 512 == 64 << 20


async def test_a_failed_start_leaves_nothing(new_store):
    before = children()
    with pytest.raises(ValueError, match="reserve"):
        await new_store(capacity="1MB", reserve="8MB")
    assert children() <= before


@pytest.mark.parametrize("variable", ["RANK", "LOCAL_RANK"])
async def test_ranks_beyond_the_volumes_wrap_around(any_store, key, monkeypatch, variable):
    before = (await ts.usage(store_name=any_store)).volumes
    monkeypatch.setenv(variable, "5")
    await ts.put(key, torch.ones(16), any_store)
    after = (await ts.usage(store_name=any_store)).volumes
    assert after[1].used_bytes - before[1].used_bytes == 64


def test_any_thread_and_any_loop_may_call(store, key):
    def round_trip(index):
        asyncio.run(ts.put(f"{key}.{index}", torch.full((5,), index), store))
        return asyncio.run(ts.get(f"{key}.{index}", store_name=store))[0].item()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(round_trip, range(40))) == list(range(40))


def test_importing_changes_no_logger_environment_or_loop_policy():
    program = """
import asyncio, logging, os, sys
import torch.distributed.tensor
def state():
    return dict(os.environ), logging.root.level, logging.root.handlers[:], asyncio.get_event_loop_policy()
before = state()
from meshstore import *
assert state() == before
try:
    asyncio.run(get("weights"))
except UnavailableError as error:
    print(error)
assert state() == before and "monarch" not in sys.modules
"""  # noqa: E501
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "'weights'" in output
    assert "ts.initialize()" in output


def test_a_process_exits_cleanly_although_its_client_wakes_after_python_has_ended(any_store):
    program = """
import asyncio, atexit, ctypes, sys
atexit.register(lambda: print(asyncio.run(ts.exists("key", sys.argv[1]))))
import meshstore as ts
from meshstore._tensors.client import bridge

asyncio.run(ts.connect(store_name=sys.argv[1]))
bridge.post(lambda: asyncio.get_running_loop().call_later(0.7, int))
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.sleep, 2, None)  # as torch's destructors take their time
"""
    done = subprocess.run([sys.executable, "-c", program, any_store], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"False\n", b"")


async def test_a_get_that_shutdown_overtakes_fails_rather_than_returning_zeros(
    new_store, key, monkeypatch
):
    store, copy = await new_store(), SharedMemory._copy
    await ts.put(key, torch.ones(1 << 20), store)
    is_copying, is_stopped = threading.Event(), threading.Event()

    async def late_copy(*args, **options):
        is_copying.set()
        await asyncio.to_thread(is_stopped.wait)
        await copy(*args, **options)

    monkeypatch.setattr(SharedMemory, "_copy", late_copy)
    getting = asyncio.create_task(ts.get(key, torch.zeros(1 << 20), store_name=store))
    await eventually(is_copying.is_set)
    await ts.shutdown(store)
    is_stopped.set()
    with pytest.raises(ts.UnavailableError, match="undefined"):
        await getting
