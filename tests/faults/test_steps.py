"""A version never mixes steps: after a restart, a lost volume, a dead job or a rollback."""

import asyncio
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import meshstore as ts
from meshstore._tensors.client import bridge, following, stores
from meshstore._tensors.put import put
from meshstore_core.messages.records import StoredBytes, Writer
from meshstore_core.messages.to_controller import Commit, Put, PutItem
from meshstore_core.schema import Entry, Kind, Schema
from support.oracle import as_rank, place
from support.processes import suspend
from support.standing import Standing
from support.stores import controller_pid, run_in_new_loop, steps_in
from support.victims import exit_code, forked
from support.waiting import eventually

MIB = 1 << 20


async def put_half(store, key, rank, step, size=4, **options):
    with as_rank(rank, 2):
        value = place(torch.full((size,), float(step)), (2,), [Shard(0)])
        return await ts.put(key, value, store, **options)


async def put_step(store, key, step, **options):
    [version] = {await put_half(store, key, rank, step, **options) for rank in range(2)}
    return version


async def pending(store, key):
    return (await ts.stat(key, store_name=store)).pending


@pytest.fixture(scope="module")
def small_store():
    """One volume with room for two and a half shards of 4 MiB, and a short timeout."""
    run_in_new_loop(ts.initialize(1, store_name="small", capacity=10 * MIB, timeout=1.5))
    yield "small"
    asyncio.run(ts.shutdown("small"))


@pytest.fixture
async def small(small_store, key):
    yield small_store
    await ts.delete_batch([key, f"{key}-other"], store_name=small_store)


# The store restarts


async def test_serve_restarts_between_the_ranks_of_a_step(key):
    """One restart, which finds each key in another state."""
    store = key
    with Standing("--name", store, "--timeout", 3) as first:
        first.ready()
        await ts.connect(store_name=store)
        for name in ("apart", "apart, other order", "failed", "in step", "deleted", "numbered"):
            await put_step(store, name, 1)
        await ts.delete("deleted", store_name=store)
        for name in ("apart", "apart, other order", "failed", "deleted", "first step"):
            await put_half(store, name, 0, 2)
        await put_half(store, "numbered", 0, 2, version=2)
        await ts.put("followed", 0, store, version=40)
        assert await ts.wait("followed", store_name=store) == 40
    with pytest.raises(ts.UnavailableError):
        await put_half(store, "failed", 1, 2)

    with Standing("--name", store) as second:
        second.ready()
        for name in ("apart", "deleted", "first step"):
            assert await put_half(store, name, 1, 2) == 1
            with pytest.raises(ts.ConflictError, match=r"restarted.*version= above 1"):
                await put_half(store, name, 0, 3)
            with pytest.raises(ts.ConflictError, match="restarted"):
                await put_half(store, name, 0, 3, version=1)  # which `stat` shows as pending
        await put_half(store, "apart, other order", 0, 3)
        with pytest.raises(ts.ConflictError, match="restarted"):
            await put_half(store, "apart, other order", 1, 2)
        await put_half(store, "failed", 0, 3)
        with pytest.raises(ts.ConflictError, match="rank 1 failed"):
            await put_half(store, "failed", 1, 3)
        await put_half(store, "numbered", 1, 2, version=2)
        assert await ts.keys(store_name=store) == []

        await ts.delete("deleted", store_name=store)
        for name in ("apart", "apart, other order", "failed", "first step", "numbered"):
            await put_step(store, name, 4, version=4)
        for name in [*await ts.keys(store_name=store), "in step", "deleted"]:
            for step in (5, 6):
                await put_step(store, name, step)
                assert await steps_in(store, name) == [step]

        for name in ("followed", "told by another rank"):
            await ts.put(name, 0, store, version=31)
            with pytest.raises(KeyError, match=r"restarted.*after=None"):
                await ts.wait(name, after=40, timeout=5, store_name=store)
            assert await ts.wait(name, store_name=store) == 31
            with pytest.raises(TimeoutError):  # a step to come, in a store that it now knows
                await ts.wait(name, after=35, timeout=0, store_name=store)
        await ts.shutdown(store)


async def test_a_job_that_restarts_its_own_store_mixes_no_steps_either(new_store, key):
    store = await new_store(1)
    await put_step(store, "in step", 1)
    await put_half(store, key, 0, 1)
    await ts.shutdown(store)
    await new_store(1, store_name=store)
    assert await put_step(store, "in step", 2) == 1
    await put_half(store, key, 0, 2)
    with pytest.raises(ts.ConflictError, match="restarted"):
        await put_half(store, key, 1, 1)
    assert not await ts.exists(key, store)
    await put_step(store, key, 3, version=3)
    assert await steps_in(store, key) == [3]


# A volume is lost


async def test_a_part_on_a_lost_volume_does_not_count(new_store, monkeypatch):
    """Rank 0 puts on a volume that then dies. The other ranks have one that lives."""
    store = await new_store(2)

    async def put(name, rank, step, extra=None, **options):
        monkeypatch.setenv("LOCAL_RANK", "0" if (rank, step) == (0, 2) else "1")
        with as_rank(rank, 4):
            value = place(torch.full((8,), float(step)), (2, 2), [Replicate(), Shard(0)])
            await ts.put_state_dict({"w": value, **(extra or {})}, name, store, **options)

    async def step_of(name):
        return (await ts.get(name, store_name=store))["w"].unique().tolist()

    cases = {"replica": {}, "own entry": {"extra": {"lr": 0.1}}, "writers": {"writers": 4}}
    for name, options in cases.items():
        for rank in range(4):
            await put(name, rank, 1, **options)
    before = (await ts.usage(store_name=store)).volumes
    for name, options in cases.items():
        await put(name, 0, 2, **options)
    victim = (await ts.usage(store_name=store)).volumes[0]
    assert (before[0].used_bytes, victim.used_bytes > 0) == (0, True)
    os.kill(victim.pid, signal.SIGKILL)

    async def is_replaced():
        volumes = (await ts.usage(store_name=store)).volumes
        return len(volumes) == 2 and volumes[0].pid != victim.pid

    await eventually(is_replaced)
    await put("replica", 1, 2)
    assert await step_of("replica") == [1]
    assert (await pending(store, "replica"))[0].missing == (0, 2, 3)
    for rank in (2, 3):
        await put("replica", rank, 2)
    assert await step_of("replica") == [2]

    for name in ("own entry", "writers"):  # no replica makes up for these
        for rank in (1, 2, 3):
            await put(name, rank, 2, writers=cases[name].get("writers"))
        assert await step_of(name) == [1]
        assert [(each.version, each.missing) for each in await pending(store, name)] == [(2, (0,))]
        await put(name, 0, 2, version=2, **cases[name])
        assert await step_of(name) == [2]
    assert (await ts.get("own entry", store_name=store))["lr"] == 0.1


# A job dies


@pytest.fixture
def run_as(monkeypatch):
    """Sets the job that fake ranks belong to, as all fake process groups count as one job."""

    def rename(job):
        monkeypatch.setattr(put, "process_group_identity", lambda: (job, dist.get_rank()))

    return rename


async def dies_after(store, function, *args):
    with forked(function, *args) as process:
        assert await exit_code(process) == 0
    await ts.usage(store_name=store)  # by now the controller has seen its socket close


async def put_rank_0(store, key, options):
    await put_half(store, key, 0, 1, **options)


@pytest.mark.parametrize("version", [None, 7])
async def test_a_dead_jobs_part_gives_up_its_room_and_its_number(small, key, run_as, version):
    options = {"size": 2 * MIB, "version": version}
    run_as(f"dead-{key}")
    await dies_after(small, put_rank_0, small, key, options)
    run_as(f"live-{key}")
    assert await put_step(small, key, 2, **options) == (version or 1)
    assert await steps_in(small, key) == [2]
    assert await pending(small, key) == []


async def test_a_dead_jobs_high_number_holds_no_lower_one_back(small, key, run_as):
    run_as(f"dead-{key}")
    await dies_after(small, put_rank_0, small, key, {"version": 1000})
    run_as(f"live-{key}")
    assert await put_step(small, key, 1) == 1
    assert await pending(small, key) == []
    assert await put_step(small, key, 2, version=2) == 2


async def test_a_part_outlasts_its_writer_until_its_room_is_needed(small, key, run_as):
    run_as(f"slow-{key}")
    await dies_after(small, put_rank_0, small, key, {})
    assert await put_half(small, key, 1, 1) == 1
    assert await steps_in(small, key) == [1]

    run_as(f"slower-{key}")
    await dies_after(small, put_rank_0, small, key, {"size": 2 * MIB})
    run_as(f"other-{key}")
    with as_rank(0, 1):
        await ts.put(f"{key}-other", torch.ones(2 * MIB), small)
    run_as(f"slower-{key}")
    with pytest.raises(ts.ConflictError, match=r"version 2 were dropped.*higher version="):
        await put_half(small, key, 1, 1, size=2 * MIB)


async def test_a_live_jobs_part_keeps_its_room(small, key):
    await put_half(small, key, 0, 1, size=2 * MIB)
    with pytest.raises(ts.StoreFullError):
        await ts.put(f"{key}-other", torch.ones(2 * MIB), small)
    await put_half(small, key, 1, 1, size=2 * MIB)
    assert await steps_in(small, key) == [1]


async def put_box(store, key, half, step):
    box = ts.TensorSlice((half * MIB,), (half,), (2 * MIB,), (MIB,), (2,))
    await ts.put(key, torch.full((MIB,), float(step)), store, tensor_slice_spec=box, version=step)


async def test_a_dead_writer_outside_any_job_gives_way_too(small, key):
    await dies_after(small, put_box, small, key, 0, 1)
    await dies_after(small, put_box, small, key, 0, 2)
    await put_box(small, key, 1, 2)  # which must make room, but not at its own version's cost
    assert await steps_in(small, key) == [2]


async def test_a_job_ends_with_its_process_group(small, key):
    async def put_in_a_new_group(halves, step):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            box = ts.TensorSlice((0,), (), (2 * MIB,), (halves * MIB,), ())
            value = torch.full((halves * MIB,), float(step))
            return await ts.put(key, value, small, tensor_slice_spec=box)
        finally:
            dist.destroy_process_group()

    await put_in_a_new_group(1, 1)
    assert await put_in_a_new_group(2, 2) == 1
    assert await steps_in(small, key) == [2]


# A rollback


async def roll_back(store, key, to):
    await ts.delete(key, store_name=store)
    await ts.put(key, 0, store, version=to)


@pytest.mark.parametrize("source", ["stat", "another rank"])
async def test_a_wait_on_a_number_from_before_a_rollback_is_told(any_store, key, source):
    await ts.put(key, 0, any_store, version=40)
    if source == "stat":
        assert (await ts.stat(key, store_name=any_store)).version == 40
        await ts.put(key, 0, any_store, version=45)
    await roll_back(any_store, key, 31)
    with pytest.raises(KeyError, match=r"deleted.*after=None"):
        await ts.wait(key, after=40, timeout=5, store_name=any_store)
    assert await ts.wait(key, store_name=any_store) == 31


@pytest.mark.parametrize("was_deleted", [False, True])
async def test_a_wait_that_may_mean_a_step_to_come_says_so_and_goes_on(
    any_store, key, monkeypatch, caplog, was_deleted
):
    if was_deleted:
        await ts.put(key, 0, any_store, version=45)
        await ts.delete(key, store_name=any_store)
    await ts.put(key, 0, any_store, version=31)
    with pytest.raises(TimeoutError, match="at version 31, below after=40"):
        await ts.wait(key, after=40, timeout=0, store_name=any_store)
    monkeypatch.setattr(following, "PARK_SECONDS", 0.01)
    waiting = asyncio.create_task(ts.wait(key, after=40, store_name=any_store))
    await eventually(lambda: "at version 31, below after=40" in caplog.text)
    await ts.put(key, 0, any_store, version=41)
    assert await waiting == 41


async def test_a_long_wait_names_the_missing_ranks(any_store, key, monkeypatch, caplog):
    monkeypatch.setattr(following, "PARK_SECONDS", 0.01)
    await put_half(any_store, key, 0, 1)
    waiting = asyncio.create_task(ts.wait(key, store_name=any_store))
    await eventually(lambda: "ranks [1] are missing" in caplog.text)
    await put_half(any_store, key, 1, 1)
    assert await waiting == 1


# The controller


async def test_a_change_that_the_controller_does_not_answer_has_an_unknown_outcome(small, key):
    await ts.put(f"{key}-other", 0, small)
    pid = await controller_pid(small)
    await suspend(pid)
    try:
        # With no bytes to write, the put's first request is its commit.
        changes = ts.put(key, torch.ones(0), small), ts.delete(f"{key}-other", store_name=small)
        errors = await asyncio.gather(*changes, ts.exists(key, small), return_exceptions=True)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert [type(error) for error in errors] == [ts.DeadlineError] * 3
    assert ["outcome is unknown" in str(error) for error in errors] == [True, True, False]


async def test_an_event_that_fails_halfway_leaves_no_trace(new_store):
    store = await new_store(1)
    await ts.put("kept", "good", store)
    schema = Schema([Entry((), Kind.DICT, 0)], [])
    items = [PutItem(name, schema.digest) for name in ("kept", "other")]
    put = Put(Writer("job", 0), items, definitions=[schema.encoded])

    async def commit():
        # No client sends this: the first value is published, and the second fails an assertion.
        await (await stores.connection_to(store)).call(Commit(0, [StoredBytes(0, ()), None], put))

    with pytest.raises(ts.StoreError, match="internal error"):
        await bridge.run(commit())
    assert await ts.get("kept", store_name=store) == "good"
    assert await ts.put("kept", "better", store) == 2
