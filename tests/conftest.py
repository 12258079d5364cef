"""Fixtures for all tests. The folders sort the tests by what they need:

    unit/      nothing: these start no process
    store/     a store on one host
    faults/    a store whose processes, or whose clients, are killed, stopped or forked
    hosts/     network namespaces or launchers
    programs/  whole programs: the examples, those in the manual, and the benchmark
    engines/   an inference engine, in an environment of its own
    support/   no tests, but the helpers that they share: no test module imports another

Starting a store takes a second, so most tests share one. Take `store` or `any_store`, and name
values with the `key` fixture. A test that harms its store takes `new_store`.
"""

import asyncio
import gc
import os
import tempfile
import uuid
from pathlib import Path

import pytest

import meshstore as ts
from meshstore._tensors.client import bridge
from meshstore._tensors.client.queries import listing
from support.ranks import spawn_ranks
from support.stores import TRANSPORTS, run_in_new_loop

pytest.register_assert_rewrite("support.checkpoints")  # so that its asserts show their values

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("MONARCH_FILE_LOG", "error")
# Idle threads of torch and NumPy would spin, on cores that the tests' other processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Many tests use tiny tensors to exercise volumes, transports and their faults, and the controller
# would keep those itself. A test that needs no volume to hold them has the mark `default_settings`.
os.environ.setdefault("MESHSTORE_INLINE", "0")
# Actor processes import the test modules that define their classes.
TESTS = Path(__file__).parent
FOLDERS = [str(TESTS / name) for name in ("", "store", "faults", "hosts")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.environ.get("PYTHONPATH")]))

# UCX keeps to TCP on loopback, as it would otherwise copy between the processes of one host.
os.environ.update(UCX_NET_DEVICES="lo", UCX_TLS="tcp")


def pytest_collection_finish():
    gc.freeze()  # later collections need not scan torch and the test modules again


@pytest.fixture(scope="session", autouse=True)
def own_temporary_directory():
    """Stores list themselves there, so this hides those of other test workers and of the user."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        yield


@pytest.fixture(scope="session")
def shared_stores():
    """A function from a transport to the name of its store, which starts on first use."""
    started = set()

    def store_for(transport):
        name = f"shared-{transport}"
        if name not in started:
            strategy = ts.LocalRankStrategy(ts.TransportType[transport])
            run_in_new_loop(ts.initialize(2, strategy, name, allow_pickle=True))
            started.add(name)
        return name

    async def stop_all():
        await asyncio.gather(*map(ts.shutdown, started))

    yield store_for
    asyncio.run(stop_all())


def emptied_after_use(name):
    async def empty():
        rows = await bridge.run(listing(name, None, None))
        for _ in range(2):  # the first leaves a mark on a key that a test left in mid-step
            await ts.delete_batch([row.key for row in rows], store_name=name)

    yield name
    asyncio.run(empty())


@pytest.fixture(params=TRANSPORTS)
def store(request, shared_stores):
    """The name of a store with two volumes, once for each transport."""
    yield from emptied_after_use(name := shared_stores(request.param))
    # A fallback to Stream would let a broken transport pass every test.
    volumes = asyncio.run(ts.usage(store_name=name)).volumes
    assert {volume.transport for volume in volumes} == {request.param}


@pytest.fixture(autouse=True)
def has_default_settings(request, monkeypatch):
    """Lets the controller keep small values, as it does for users, if the test has that mark."""
    is_marked = request.node.get_closest_marker("default_settings") is not None
    if is_marked:
        monkeypatch.delenv("MESHSTORE_INLINE")
    return is_marked


@pytest.fixture
def any_store(shared_stores, has_default_settings):
    """The name of a store with two volumes, for a test to which the transport does not matter."""
    yield from emptied_after_use(shared_stores("Unset" if has_default_settings else "SharedMemory"))


@pytest.fixture
async def new_store():
    """Starts stores of the test's own, with `initialize`'s arguments, and stops them after."""
    names = []

    async def start(*args, **options):
        names.append(options.setdefault("store_name", f"own-{uuid.uuid4().hex[:8]}"))
        await ts.initialize(*args, **options)
        return options["store_name"]

    yield start
    for name in names:
        await ts.shutdown(name)


@pytest.fixture
def key():
    """A name that no other test uses, for a key or a store."""
    return f"key-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def ranks():
    """Three actor processes, shared between tests."""
    spawned = asyncio.run(spawn_ranks(3))
    yield spawned
    asyncio.run(spawned.stop())
