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

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.distributed.tensor import Shard

import meshstore as ts
from meshstore._cli import doctor
from meshstore._transports import by_monarch, one_sided, opening
from meshstore._transports.base import Stream
from meshstore._transports.shared_memory import SharedMemory
from meshstore_actors.volume import nixl_reads
from meshstore_actors.volume.nixl_process import Answer
from meshstore_actors.volume.pool import Pool
from meshstore_core import nixl
from meshstore_core.copying.plan import Selection
from meshstore_core.messages.records import Endpoint
from support.network import Client, hosts
from support.oracle import as_rank, numbered, place, seeded
from support.ranks import eventually, is_alive
from support.victims import exit_code, forked, uses

needs_nixl = pytest.mark.skipif(not nixl.installed_build(), reason="needs the nixl extra")

MIB = 1 << 20
COUNT = 10 * MIB  # of int32: five batches
NIXL = ts.LocalRankStrategy(ts.TransportType.NIXL)


def value(step):
    return torch.arange(COUNT, dtype=torch.int32) + step


@pytest.fixture(autouse=True)
def warnings(caplog, monkeypatch):
    """Those that the store has logged in this test."""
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


async def volume_pids(store):
    return [volume.pid for volume in (await ts.usage(store_name=store)).volumes]


async def transports(store):
    return [volume.transport for volume in (await ts.usage(store_name=store)).volumes]


def nixl_process(volume):
    children = [
        int(pid)
        for task in Path(f"/proc/{volume}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]
    [child] = filter(is_alive, children)
    return child


def in_mid_read(monkeypatch, action):
    """The next read awaits `action` once its first batch has come, with a second under way."""
    finish = one_sided._Read._finish_first

    async def finishing(read, *args):
        await finish(read, *args)
        monkeypatch.setattr(one_sided._Read, "_finish_first", finish)
        await action(read)

    monkeypatch.setattr(one_sided._Read, "_finish_first", finishing)


@needs_nixl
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


@needs_nixl
async def test_very_short_runs_are_gathered_by_the_volume(nixl_store, key, monkeypatch, warnings):
    monkeypatch.setattr(one_sided, "descriptors", None)
    await ts.put(key, numbered((300, 200)), nixl_store)
    into = torch.zeros(200, 300).t()
    await ts.get(key, into, store_name=nixl_store)
    assert torch.equal(into, numbered((300, 200)))
    assert (await transports(nixl_store), warnings()) == (["NIXL", "NIXL"], [])


@seeded(200)
@given(st.data())
def test_descriptors_pair_each_byte_with_its_place(data):
    def draw_side():
        """A selection, and the address and number of each of its bytes, by plain loops."""
        rows, listed = [], []
        for _ in range(data.draw(st.integers(1, 3))):
            first, buffers, offset, width, count, gap = (
                data.draw(st.integers(low, 4)) for low in (0, 1, 0, 1, 1, 0)
            )
            rows.append((first, buffers, offset, width, count, width + gap))
            for buffer in range(first, first + buffers):
                for at in range(offset, offset + count * (width + gap), width + gap):
                    listed += [(1000 * buffer + at + byte, -buffer) for byte in range(width)]
        return Selection.of(rows), listed

    (source, theirs), (target, ours) = draw_side(), draw_side()
    size = data.draw(st.integers(1, min(len(theirs), len(ours))))
    a, b = (data.draw(st.integers(0, len(each) - size)) for each in (theirs, ours))
    buffers = np.array([(1000 * buffer, -buffer) for buffer in range(8)])
    rows = source.rows(a, a + size), target.rows(b, b + size)
    tables = one_sided.descriptors(*rows, buffers, buffers)
    assert tables[0][:, 1].tolist() == tables[1][:, 1].tolist()
    found = [[(at + n, number) for at, size, number in t for n in range(size)] for t in tables]
    assert found == [theirs[a : a + size], ours[b : b + size]]


@needs_nixl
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


async def test_no_registration_outlives_its_pages_or_its_place():
    """Over TCP a stale one would do no harm, so this plays the network card."""
    pool, registered = Pool(64 * MIB, 0, lambda _: False), set()

    class Child:
        process = SimpleNamespace(poll=lambda: None)

        def tell(self, order):
            for region in order.drop:
                registered.remove(region)
            registered.update(order.add)

        async def ask(self, order):
            self.tell(order)
            assert registered.issuperset(order.describe)
            return Answer()

    exposed = nixl_reads.NixlReads(pool)
    exposed._child = Child()

    async def put(*sizes):
        ids, _ = pool.allocate([size * MIB for size in sizes])
        return ids, (await exposed.expose(ids, Endpoint("", ""))).numbers

    def places():
        return sorted((offset // MIB, size // MIB) for offset, size, _ in registered)

    (first, second, third), numbers = await put(4, 4, 4)
    pool.arena.discard([second])
    [second], again = await put(4)
    assert again == numbers[1:2]  # the same pages, so it is not registered anew
    pool.arena.discard([first, second])
    [first], _ = await put(3)
    assert places() == [(0, 3), (4, 4), (8, 4)]
    pool.file.give_back(pool.arena.cool(0))
    assert places() == [(0, 3), (8, 4)]
    pool.arena.discard([first, third])
    pool.file.give_back(pool.arena.cool(0))
    assert places() == []
    assert set((await put(4, 4, 4))[1]).isdisjoint(numbers)
    os.close(pool.file.fd)


@needs_nixl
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


@needs_nixl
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


@needs_nixl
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


@needs_nixl
async def test_the_volume_and_its_readers_outlive_its_nixl_process(
    nixl_store, key, one_sided_only, monkeypatch, warnings
):
    """It ends whenever a reader dies in mid-read. Both reads here share the agent that fails."""
    await ts.put(key, value(1), nixl_store)
    await ts.put("other", value(2), nixl_store)
    volumes = await volume_pids(nixl_store)

    async def kill(_):
        os.kill(nixl_process(volumes[0]), signal.SIGKILL)

    in_mid_read(monkeypatch, kill)
    got = await asyncio.gather(*(ts.get(name, store_name=nixl_store) for name in (key, "other")))
    assert torch.equal(got[0], value(1)) and torch.equal(got[1], value(2))
    assert (await volume_pids(nixl_store), warnings()) == (volumes, [])


@needs_nixl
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


async def use_both_volumes(address):
    logged = []
    logging.getLogger("meshstore").addFilter(lambda record: logged.append(record.getMessage()))
    await ts.connect(address)
    for rank in (0, 1, 1):
        os.environ["RANK"] = str(rank)
        await ts.put("key", value(rank))
        assert torch.equal(await ts.get("key"), value(rank))
    return await transports(ts.DEFAULT_TORCHSTORE_NAME), logged


@needs_nixl
def test_between_hosts_only_the_volume_that_ucx_cannot_reach_falls_back(tmp_path):
    address, on_the_network = tmp_path / "address", {"UCX_NET_DEVICES": "eth0"}
    with hosts(3) as (a, b, c):
        reader = Client(c, on_the_network)
        flags = [f"--bind={a.ip}", f"--address-file={address}", "--transport=NIXL"]
        server = a.start("-m", "meshstore", "serve", *flags, env=on_the_network)
        assert "is ready" in server.stdout.readline()
        worker = b.start("-m", "meshstore", "worker", address, env={"UCX_NET_DEVICES": "lo"})
        assert "Joined" in worker.stdout.readline()
        used, [warning] = reader(use_both_volumes, address)
    assert used == ["NIXL", "Stream"]
    assert "NIXL cannot reach volume 1" in warning


def fail(*_):
    raise RuntimeError("the device is gone")


async def with_tls(kind, volume, link, open_transport=opening.open_transport):
    encrypted = replace(volume.endpoint, is_tls=True)
    return await open_transport(kind, replace(volume, endpoint=encrypted), link)


@pytest.mark.parametrize(
    ("transport", "target", "fault", "reason"),
    [
        ("NIXL", "meshstore_core.nixl.installed_build", lambda: None, "pip install nixl"),
        ("NIXL", "meshstore._client.volumes.open_transport", with_tls, "unencrypted"),
        pytest.param("NIXL", "meshstore_core.nixl.Agent.is_done", fail, "gone", marks=needs_nixl),
        ("MonarchRDMA", f"{by_monarch.__name__}._registered", fail, "gone"),
    ],
    ids=["not installed", "TLS", "a transfer fails", "Monarch's fails"],
)
async def test_stream_takes_over_with_one_warning(
    shared_stores, key, monkeypatch, warnings, transport, target, fault, reason
):
    monkeypatch.setattr("meshstore._transports.choice.without_rdma", failed := set())
    monkeypatch.setattr(opening, "without_rdma", failed)
    monkeypatch.setattr(target, fault)
    await ts.connect(await ts.address(store_name=shared_stores(transport)), store_name=key)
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


async def test_a_volume_under_tls_starts_no_nixl():
    pool = Pool(MIB, 0, lambda _: False)
    ids, _ = pool.allocate([64])
    with pytest.raises(ts.UnavailableError, match="TLS"):
        await nixl_reads.NixlReads(pool).expose(ids, Endpoint("", "", is_tls=True))
    os.close(pool.file.fd)


@needs_nixl
def test_loading_nixl_leaves_the_programs_logs_alone(tmp_path):
    program = (
        "import logging, sys; from meshstore_core import nixl\n"
        "logging.basicConfig(filename=sys.argv[1], filemode='w')\n"
        "nixl.probe(); logging.error('after')"
    )
    ran = subprocess.run([sys.executable, "-c", program, tmp_path / "log"], capture_output=True)
    assert (ran.stdout, ran.stderr) == (b"", b"")
    assert (tmp_path / "log").read_text() == "ERROR:root:after\n"


def test_a_device_that_a_container_only_lists_is_not_usable(tmp_path):
    for index in range(2):
        (entry := tmp_path / f"sys/class/infiniband_verbs/uverbs{index}").mkdir(parents=True)
        (entry / "ibdev").write_text(f"mlx5_{index}\n")
        (tmp_path / f"sys/class/infiniband/mlx5_{index}").mkdir(parents=True)
    assert doctor._rdma_devices(tmp_path) == []
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    (tmp_path / "dev/infiniband/uverbs1").touch()
    assert doctor._rdma_devices(tmp_path) == ["mlx5_1"]


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_rdma_is_never_chosen_by_itself(scheme):
    """So a container that lists a device which it cannot open gets `Stream`."""
    far = Endpoint("another host", "", ("10.77.0.2", 1))
    volume = SimpleNamespace(id=0, endpoint=far, monarch_scheme=scheme)
    for preferred in (ts.TransportType.Unset, ts.TransportType.SharedMemory):
        assert opening.choose(preferred, volume) is ts.TransportType.Stream


def test_doctor_says_what_is_usable_and_how_to_turn_it_on(monkeypatch):
    if nixl.installed_build():
        found = doctor._nixl("over TCP")
        assert (found.status, "usable over TCP" in found.found) == ("ok", True)
        assert "--transport NIXL" in found.fix
        monkeypatch.setenv("UCX_TLS", "no_such_transport")
        assert doctor._nixl("over TCP").status == "warning"
    monkeypatch.setattr(nixl, "installed_build", lambda: None)
    assert "pip install nixl" in doctor._nixl("over TCP").fix
