"""Small values lie in the catalog and take a shortcut to it, and still keep every promise."""

import asyncio
import os
import random
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGKILL

import pytest
import torch
from torch.distributed.tensor import Shard

import meshstore as ts
import meshstore.sync
from meshstore._tensors.client import bridge, stores
from meshstore._tensors.client.connection import new_ticket
from meshstore._tensors.client.queries import key_status
from meshstore._tensors.client.shortcut import Shortcut
from meshstore_actors.catalog.extents import MAX_INLINE_BYTES
from meshstore_actors.controller.journal import MIN_COMPACTED_BYTES
from meshstore_core.messages.to_controller import Commit
from support.oracle import as_rank, numbered, place
from support.processes import parents, suspend
from support.stores import controller_pid, run_in_new_loop, settled, used_bytes, uses, volume_pids
from support.waiting import eventually

KIB = 1 << 10


@pytest.fixture(scope="module", autouse=True)
def as_for_users():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MESHSTORE_INLINE", raising=False)
        yield


@pytest.fixture(scope="module")
def default_store(as_for_users):
    run_in_new_loop(ts.initialize(1, store_name="small-values"))
    yield "small-values"
    run_in_new_loop(ts.shutdown("small-values"))


@pytest.fixture
async def store(default_store):
    await open_shortcut(default_store)
    yield default_store
    await ts.delete_batch(await ts.keys(store_name=default_store), store_name=default_store)
    await uses(default_store, 0)


def value(step, kib=4):
    return numbered((kib * 256,)).float() + step


async def open_shortcut(store):
    async def is_open():
        await ts.put("opener", value(0), store)
        await ts.delete("opener", store_name=store)
        return stores.with_shortcut(store)

    await eventually(is_open)


async def is_inline(store, key):
    [stored] = (await bridge.run(key_status(store, key))).newest.stored
    return stored.inline is not None


async def test_a_put_and_a_get_need_no_volume_and_no_other_thread(store, monkeypatch):
    monkeypatch.setattr("meshstore._tensors.client.shortcut.PATIENCE_MILLISECONDS", 10_000)
    await ts.put("key", value(0), store)
    await ts.get("key", store_name=store)
    [before] = (await ts.usage(store_name=store)).volumes
    with monkeypatch.context() as patch:
        patch.setattr(bridge, "post", None)
        for step in range(1, 4):
            assert await ts.put("key", value(step), store) == step + 1
            assert torch.equal(await ts.get("key", store_name=store), value(step))
    [after] = (await ts.usage(store_name=store)).volumes
    assert (after.written_bytes, after.read_bytes) == (before.written_bytes, before.read_bytes)
    assert after.used_bytes == 4 * KIB
    stat = await ts.stat("key", store_name=store)
    assert (stat.nbytes, stat.lost, stat.shards[0].volume) == (4 * KIB, False, 0)


async def test_every_kind_of_value_and_destination(store):
    matrix = numbered((6, 8)).float()
    values = {
        "transposed": matrix.t(),
        "conj": torch.complex(matrix, matrix).conj(),
        "scalar": torch.tensor(True),
        "empty": torch.ones(0, 3),
        "tree": {"w": matrix, "rows": [matrix[1:3].bfloat16()], "step": 7},
        "reward": 0.5,
        "large": value(0, 64),
    }
    for name, expected in values.items():
        await ts.put(name, expected, store)
        assert await is_inline(store, name) == (name not in ("empty", "large"))
        for _ in range(2):  # the first get has no shortcut, as it lacks the schema
            torch.testing.assert_close(await ts.get(name, store_name=store), expected)
        async with ts.view(name, store_name=store) as viewed:
            torch.testing.assert_close(viewed, expected)
    torch.testing.assert_close(await ts.get_batch(list(values), store), values)
    fused = torch.zeros(8, 12)
    await ts.get("transposed", fused[:, 6:], store_name=store)
    assert torch.equal(fused, torch.cat([torch.zeros(8, 6), matrix.t()], 1))
    wider = await ts.get("tree/w", torch.zeros(6, 8).double(), store_name=store)
    assert torch.equal(wider, matrix.double())
    with as_rank(1, 2):
        columns = place(torch.zeros(6, 8), (2,), [Shard(1)])
        await ts.get("tree", columns, store_name=store, entry="w")
    assert torch.equal(columns.to_local(), matrix[:, 4:])
    with pytest.raises(ts.InvalidValueError, match="shape"):
        await ts.get("transposed", torch.zeros(6, 8), store_name=store)
    with torch.inference_mode():
        assert not (await ts.get("scalar", store_name=store)).is_inference()


async def test_versions_pins_and_sizes_follow_a_plain_model(store):
    generator, model = random.Random(0), {name: {} for name in "abc"}
    for step in range(120):
        names = generator.sample(sorted(model), generator.randint(1, 2))
        if generator.random() < 0.1:
            await ts.delete_batch(names, store_name=store)
            model |= {name: {} for name in names}
            continue
        keep = generator.randint(1, 3)
        batch = {name: value(step, generator.choice([1, 4, 16, 17])) for name in names}
        for name, number in (await ts.put_batch(batch, store, keep=keep)).items():
            assert number == max(model[name], default=0) + 1
            model[name] = dict([*model[name].items(), (number, batch[name])][-keep:])
            for version, expected in model[name].items():
                assert torch.equal(await ts.get(name, store_name=store, version=version), expected)
            with pytest.raises(ts.NotFoundError):
                await ts.get(name, store_name=store, version=min(model[name]) - 1)
    await uses(store, sum(kept.nbytes for key in model.values() for kept in key.values()))

    await ts.put("pinned", value(1), store)
    async with ts.pin("pinned", store_name=store) as pinned:
        await ts.put("pinned", value(2), store)
        await ts.delete("pinned", store_name=store)
        assert torch.equal(await ts.get("pinned", store_name=store, version=pinned), value(1))


async def test_a_small_state_dict_is_saved_and_read_as_weights(store, tmp_path):
    model = torch.nn.Linear(4, 3)
    await ts.put_state_dict(model, "model", store)
    assert await is_inline(store, "model")
    await ts.save("model", tmp_path / "saved", store_name=store)
    await ts.load(tmp_path / "saved", "loaded", store_name=store)
    for key in ("model", "loaded"):
        other = torch.nn.Linear(4, 3)
        for _ in range(3):  # the repeats are remembered
            torch.nn.init.zeros_(other.weight)
            await ts.get_state_dict(key, other, store_name=store)
            torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    with meshstore.sync.weights("model", store_name=store) as weights:
        arrived = {name: torch.empty(weight.shape).copy_(weight) for name, weight in weights}
    torch.testing.assert_close(arrived, dict(model.state_dict()), rtol=0, atol=0)


async def test_threads_and_tasks_share_the_shortcut(store):
    def count(key):
        for step in range(1, 100):
            assert meshstore.sync.put(key, value(step), store) == step
            assert torch.equal(meshstore.sync.get(key, store_name=store), value(step))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(count, "abc"))

    async def poll():
        while await ts.get("flag", store_name=store) != "up":
            pass

    await ts.put("flag", "down", store)
    await asyncio.gather(poll(), ts.put("flag", "up", store))


async def test_a_commit_that_the_shortcut_delivers_late_counts_once(store, monkeypatch):
    pid = await controller_pid(store)
    await suspend(pid)
    try:
        putting = asyncio.create_task(ts.put("key", value(1), store))
        await asyncio.sleep(0.05)  # which ends only if the put has let go of this loop
        assert not putting.done()
    finally:
        os.kill(pid, SIGCONT)
    assert await putting == 1

    delayed = []
    with monkeypatch.context() as patch:
        patch.setattr(Shortcut, "ask", lambda _, request: delayed.append(request))
        assert await ts.put("key", value(2), store) == 2
        assert await ts.put("key", value(3), store) == 3
    monkeypatch.setattr("meshstore._tensors.client.shortcut.PATIENCE_MILLISECONDS", 10_000)
    shortcut = stores.with_shortcut(store).shortcut
    assert shortcut.ask(delayed[0]) is None
    assert (await ts.stat("key", store_name=store)).versions == [3]
    assert shortcut.ask(Commit(new_ticket(), delayed[0].stored, delayed[0].put)) == [4]


async def test_the_controller_keeps_only_so_much(store):
    count = MAX_INLINE_BYTES // (16 * KIB)
    for first in range(0, count + 8, 4):
        await ts.put_batch({str(n): value(n, 16) for n in range(first, first + 4)}, store)
    assert await is_inline(store, str(count - 1))
    assert not await is_inline(store, str(count))
    assert await used_bytes(store) == (count + 8) * 16 * KIB
    arrived = await ts.get_batch(map(str, range(count + 8)), store)
    assert all(torch.equal(tensor, value(int(name), 16)) for name, tensor in arrived.items())


async def test_small_and_large_values_share_the_capacity(new_store):
    store = await new_store(1, capacity=1024 * KIB)
    for number in range(32):
        await ts.put(f"small{number}", value(number, 16), store)
    assert await is_inline(store, "small31")
    with pytest.raises(ts.StoreFullError, match=f"{512 * KIB:,} of its capacity"):
        await ts.put("large", value(0, 513), store)
    await uses(store, 512 * KIB)
    await ts.put("large", value(0, 512), store)
    with pytest.raises(ts.StoreFullError, match="Raise capacity=") as raised:
        await ts.put("small0", value(1), store)
    assert "unknown" not in str(raised.value)
    assert torch.equal(await ts.get("small0", store_name=store), value(0, 16))
    await ts.delete("small1", store_name=store)
    await ts.put("small0", value(1), store)
    await uses(store, (1024 - 32 + 4) * KIB)


async def test_small_values_outlive_the_controller_and_the_volume(new_store):
    store, steps, stop = await new_store(1), dict.fromkeys("ab", 0), asyncio.Event()
    await ts.put("old", value(-1), store)
    for step in range(MIN_COMPACTED_BYTES // (16 * KIB) + 1):  # "old" is then in a snapshot
        await ts.put("filler", value(step, 16), store)
    await ts.delete("filler", store_name=store)

    async def write(key):
        while not stop.is_set():
            assert await ts.put(key, value(steps[key] + 1), store) == steps[key] + 1
            steps[key] += 1
            assert torch.equal(await ts.get(key, store_name=store), value(steps[key]))

    async def kill_the_controller():
        await eventually(lambda: stores.with_shortcut(store))
        os.kill(pid := await controller_pid(store), SIGKILL)
        await eventually(lambda: pid not in parents())
        await ts.keys(store_name=store)

    async def disturb():
        await kill_the_controller()
        await kill_the_controller()
        stop.set()

    await asyncio.gather(disturb(), *map(write, steps))
    [victim] = await volume_pids(store)
    os.kill(victim, SIGKILL)
    await settled(store, 1, 12 * KIB, without=victim)
    for key, step in {"old": -1, **steps}.items():
        assert torch.equal(await ts.get(key, store_name=store), value(step))
