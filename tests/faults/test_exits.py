"""Processes that use a store while they exit, and ranks that fail."""

import json
import subprocess
import sys
import threading

import pytest
import torch

import meshstore as ts
from meshstore._tensors.client import bridge
from meshstore_core import workers

COUNT = 1 << 20  # large enough to be copied by a thread


def run(program, *args):
    command = [sys.executable, "-c", program, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


FIRST_USE = """
import asyncio, atexit, sys, threading
store, folder, count = sys.argv[1], sys.argv[2], int(sys.argv[3])

async def use(key):
    import torch

    await ts.connect(store_name=store)
    await ts.put(key, torch.arange(count), store)
    assert torch.equal(await ts.get(key, store_name=store), torch.arange(count))
    await ts.save(key, f"{folder}/{key}", store_name=store)
    await ts.load(f"{folder}/{key}", key + "-loaded", store_name=store)
    await ts.shutdown(store)

def after_main():
    threading.main_thread().join()
    asyncio.run(use("thread"))

atexit.register(lambda: asyncio.run(use("handler")))  # so it runs after any of meshstore's
import meshstore as ts
if (3, 12) <= sys.version_info < (3, 12, 3):  # the advice of docs/faults.md for these releases
    asyncio.run(ts.connect(store_name=store))
threading.Thread(target=after_main).start()
"""


async def test_a_thread_and_an_exit_handler_may_begin_after_main_returns(any_store, tmp_path):
    done = run(FIRST_USE, any_store, tmp_path, COUNT)
    assert (done.returncode, done.stderr) == (0, "")
    for key in ("thread", "thread-loaded", "handler", "handler-loaded"):
        assert torch.equal(await ts.get(key, store_name=any_store), torch.arange(COUNT))


ASYNC_SAVE = """
import asyncio, atexit, sys, torch, meshstore as ts
import torch.distributed.checkpoint as dcp
from concurrent.futures import ThreadPoolExecutor
from meshstore.dcp import StoreWriter
from monarch.actor import this_host
from support.waiting import wait_until

def has_main_returned():
    try:
        ThreadPoolExecutor().submit(int)
    except RuntimeError:
        return True

class LateWriter(StoreWriter):
    def prepare_local_plan(self, plan):
        wait_until(has_main_returned)
        return super().prepare_local_plan(plan)

def too_late():
    try:
        asyncio.run(ts.put("state", 1))
    except ts.UnavailableError as error:
        print(error)
    asyncio.run(ts.shutdown())

atexit.register(too_late)
this_host()  # so that the store's processes are Monarch's, and end with it
asyncio.run(ts.initialize())
atexit.register(lambda: asyncio.run(ts.save("state", sys.argv[1])))
dcp.async_save({"w": torch.arange(int(sys.argv[2]))}, storage_writer=LateWriter("state"))
"""


async def test_a_driver_finishes_an_async_save_and_saves_its_store_at_exit(any_store, tmp_path):
    done = run(ASYNC_SAVE, tmp_path / "saved", COUNT)
    assert done.returncode == 0, done.stderr
    assert "in too_late" not in done.stderr  # Python prints what a handler raises, and exits with 0
    assert "register exit handlers after" in done.stdout, done.stderr
    await ts.load(tmp_path / "saved", "state", store_name=any_store)
    state = await ts.get_state_dict("state", store_name=any_store)
    assert torch.equal(state["w"], torch.arange(COUNT))


DAEMON = """
import asyncio, atexit, os, sys, threading, time
atexit.register(lambda: (has_begun.wait(), os.write(1, b"handler ")))
from meshstore_core import workers
from support.waiting import wait_until

def work():
    has_begun.set()
    wait_until(lambda: workers._pool._is_closed)
    time.sleep(0.1)  # time must pass: an interpreter that did not wait would have ended by then
    os.write(1, b"work")

if sys.argv[1] == "inline":
    workers._pool._max_threads = 0  # as where no thread can be started
has_begun = threading.Event()
threading.Thread(target=asyncio.run, args=(workers.in_thread(work),), daemon=True).start()
"""


@pytest.mark.parametrize("where", ["pool", "inline"])
def test_no_copy_is_under_way_when_the_interpreter_ends(where):
    done = run(DAEMON, where)
    assert (done.returncode, done.stdout) == (0, "handler work")


async def test_calls_work_where_no_thread_can_be_started(any_store, key, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    await ts.exists(key, any_store)
    monkeypatch.setattr(workers, "_pool", workers._ThreadPool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    bridge.block(ts.put(key, torch.arange(COUNT), any_store))
    assert torch.equal(await ts.get(key, store_name=any_store), torch.arange(COUNT))


# Three jobs of two ranks, forked from one process so that torch is imported once.
JOBS = """
import asyncio, json, os, socket, sys, threading, torch, meshstore as ts
from meshstore._api import torchrun
from meshstore._tensors.client import bridge

ts.put, ts.get
torchrun.GRACE_SECONDS = 0

async def start(rank):
    env = ts.spmd.SPMDEnv(rank, rank, 2, 2, "127.0.0.1", port)
    await ts.initialize_spmd(ts.HostStrategy(), env=env, rendezvous_timeout=600)

async def raises():
    await start(0)
    try:
        raise ValueError("the cause")
    finally:
        await ts.shutdown()

def blocks_and_raises():
    bridge.block(start(0))
    try:
        raise ValueError("the cause")
    finally:
        bridge.block(ts.shutdown())

def uncaught():
    asyncio.run(raises())

def launcher():
    try:
        blocks_and_raises()
    except ValueError:
        sys.exit(7)

def recovers():
    async def main():
        await start(0)
        await ts.put("key", torch.arange(5))
        try:
            raise ValueError("handled")
        except ValueError:
            await ts.shutdown()
        await ts.shutdown()

    asyncio.run(main())
    threading.Thread(target=lambda: (threading.main_thread().join(), os.close(tell))).start()

async def other_rank():
    await start(1)
    os.read(hear, 1)  # as in a collective: until rank 0 has exited, or says that it is exiting
    if job is recovers:
        for _ in range(200):
            assert (await ts.get("key")).tolist() == [0, 1, 2, 3, 4]
        await ts.shutdown()

ranks = {}
for job in (uncaught, launcher, recovers):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hear, tell = os.pipe()
    if not (first := os.fork()):
        job()
        sys.exit()
    os.close(tell)
    if not (second := os.fork()):
        asyncio.run(other_rank())
        os._exit(0)
    ranks[job.__name__] = first, second
code = lambda pid: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
print(json.dumps({name: list(map(code, pids)) for name, pids in ranks.items()}), flush=True)
os._exit(0)
"""


def test_a_rank_that_fails_exits_at_once_and_one_that_recovers_serves_the_others():
    done = run(JOBS)
    codes = json.loads(done.stdout)
    assert codes == {"uncaught": [1, 0], "launcher": [7, 0], "recovers": [0, 0]}, done.stderr
    assert done.stderr.count("ValueError: the cause") == 1
    assert "During handling" not in done.stderr
