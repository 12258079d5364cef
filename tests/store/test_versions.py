"""Which parts make a version, when it appears, and how long it stays."""

import asyncio
from contextlib import nullcontext
from threading import Thread

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import meshstore as ts
from support.oracle import as_rank, place
from support.stores import used_bytes
from support.waiting import eventually


def shard(step, world=2, size=8, dtype=torch.float32):
    return place(torch.full((size,), step, dtype=dtype), (world,), [Shard(0)])


def unusable_shard(step):
    broken = shard(step)
    broken.to_local().untyped_storage().resize_(0)
    return broken


class Job:
    """Plays ranks that put one key. Every element of a step is the step's number."""

    def __init__(self, store, key):
        self.store, self.key = store, key

    async def put(self, rank, step, world=2, **options):
        with as_rank(rank, world):
            return await ts.put(self.key, shard(step, world), self.store, **options)

    async def put_all(self, step, **options):
        [version] = {await self.put(rank, step, **options) for rank in range(2)}
        return version

    async def put_value(self, rank, value, **options):
        with as_rank(rank, 8):
            return await ts.put(self.key, value, self.store, **options)

    async def put_replica(self, rank, step, **options):
        """Ranks 0 and 1 hold the two halves, and so do ranks 2 and 3."""
        with as_rank(rank, 4):
            value = place(torch.full((8,), float(step)), (2, 2), [Replicate(), Shard(0)])
            return await ts.put(self.key, value, self.store, **options)

    async def put_box(self, rank, start, stop):
        spec = ts.TensorSlice((start,), None, (8,), (stop - start,), None)
        return await self.put_value(rank, torch.ones(stop - start), tensor_slice_spec=spec)

    async def get(self, **options):
        return await ts.get(self.key, store_name=self.store, **options)

    async def step(self, **options):
        [step] = (await self.get(**options)).unique().tolist()
        return step

    async def exists(self):
        return await ts.exists(self.key, self.store)

    async def stat(self):
        return await ts.stat(self.key, store_name=self.store)

    async def delete(self):
        await ts.delete(self.key, store_name=self.store)


@pytest.fixture
def job(any_store, key):
    return Job(any_store, key)


async def cancelled(coroutine, after=0):
    """Start a call and cancel it. Returns whether that came in time."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(after)  # time must pass: it chooses the point at which the call is cut
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


# Numbering


async def test_versions_count_upward_across_kinds_and_explicit_numbers(job):
    assert await job.put_value(0, "text") == 1
    assert await job.put_all(0) == 2
    assert await job.put_all(0, version=10) == 10
    assert await job.put_all(0) == 11
    assert await job.put_value(1, torch.ones(1)) == 12


async def test_version_0_is_a_version(job):
    assert await job.put_all(7, version=0) == 0
    assert await job.step(version=0) == 7


async def test_a_rank_runs_ahead_by_8_versions(job):
    assert [await job.put(0, step) for step in range(1, 10)] == list(range(1, 10))
    for step in range(1, 10):
        assert await job.put(1, step) == step
        assert await job.step() == step


async def test_a_rank_too_far_ahead_is_told_whom_it_waits_for(job):
    with pytest.raises(ts.StoreFullError, match=r"waits for ranks \[1\]"):
        for step in range(100):
            await job.put(0, step)
    await job.put(1, 0)
    assert await job.step() == 0


async def test_pending_versions_never_block_a_whole_value(job):
    with pytest.raises(ts.StoreFullError):
        for step in range(100):
            await job.put(0, step)
    await job.put_value(0, "whole", version=1000)
    assert await job.get() == "whole"


async def test_concurrent_puts_of_a_rank_count_in_the_order_of_the_calls(job):
    for rank in range(2):
        with as_rank(rank, 2):
            sizes = [1 << 20, 8, 1 << 18, 8]
            puts = [
                ts.put(job.key, shard(step, size=size), job.store, keep=4)
                for step, size in enumerate(sizes, 1)
            ]
            assert await asyncio.gather(*puts) == [1, 2, 3, 4]
    versions = (await job.stat()).versions
    assert versions[-1] == 4
    assert [await job.step(version=version) for version in versions] == versions


async def test_a_skipped_step_is_overtaken_and_freed(job):
    await job.put(0, 1, version=1)
    await job.put_all(2, version=2)
    assert await job.step() == 2
    assert (await job.stat()).pending == []
    assert await job.put(0, 3) == await job.put(1, 3) == 3


async def test_a_whole_put_overtakes_a_pending_step_without_shifting_the_count(job):
    await job.put(0, 1)
    await job.put_value(0, "whole")
    await job.put(1, 1)
    assert await job.get() == "whole"
    await job.put_all(2)
    assert await job.step() == 2


# Replicas and explicit versions


async def test_any_one_replica_will_do_and_a_late_one_changes_nothing(job):
    for step in range(1, 41):
        await job.put_replica(0, step)
        await job.put_replica(3, step)
    used = await used_bytes(job.store)
    assert [await job.put_replica(2, -1) for _ in range(40)] == list(range(1, 41))
    assert await job.step() == 40
    assert await used_bytes(job.store) == used
    await job.put_replica(2, 41)
    await job.put_replica(3, 41)
    assert await job.step() == 41


async def test_version_keeps_a_slow_rank_from_turning_the_clock_back(job):
    for step in (5, 6):
        await job.put_value(0, step, version=step)
    assert await job.put_value(1, 5, version=5) == 5
    assert await job.get() == 6


@pytest.mark.parametrize("version", [5, 4])
async def test_reusing_or_lowering_a_version_is_an_error(job, version):
    await job.put_all(1, version=5)
    for attempt in (job.put(0, 2, version=version), job.put_value(1, "x", version=version)):
        with pytest.raises(ts.ConflictError, match=f"{job.key}.*reused or lowered"):
            await attempt
    assert await job.step() == 1


async def test_a_rank_cannot_replace_its_pending_part(job):
    await job.put(0, 1, version=5)
    with pytest.raises(ValueError, match="reused"):
        await job.put(0, 2, version=5)
    await job.put(1, 1, version=5)
    assert await job.step() == 1


async def test_a_counted_number_cannot_be_claimed_afterwards(job):
    await job.put_value(0, "first")
    with pytest.raises(ValueError, match="reused"):
        await job.put_value(1, "second", version=1)


# Incomplete versions


async def test_a_partial_key_does_not_exist_and_names_the_missing_ranks(job):
    for rank in (0, 2):
        await job.put(rank, 1, world=4)
    assert not await job.exists()
    assert await ts.keys(store_name=job.store) == []
    with pytest.raises(KeyError, match=rf"{job.key}.*partially committed.*ranks \[1, 3\]"):
        await job.get()


async def test_missing_ranks_are_global_ranks(job):
    with as_rank(5, 8):
        await ts.put(job.key, place(torch.ones(6), (3,), [Shard(0)], [7, 5, 2]), job.store)
    with pytest.raises(KeyError, match=r"ranks \[2, 7\]"):
        await job.get()


async def test_slices_on_no_mesh_blame_no_rank(job):
    await job.put_box(3, 0, 4)
    assert (await job.stat()).pending[0].missing == ()


async def test_a_pending_version_cannot_be_asked_for(job):
    await job.put_all(1)
    await job.put(1, 2)
    assert await job.step() == 1
    with pytest.raises(KeyError, match=r"partially committed.*ranks \[0\]"):
        await job.get(version=2)


# writers=


async def test_writers_waits_for_every_rank_and_unites_their_entries(job):
    for rank in (2, 0, 1):
        assert not await job.exists()
        value = {f"w{rank}": torch.tensor(rank), "shared": torch.tensor(7), "step": 8}
        assert await job.put_value(rank, value, writers=3) == 1
    got = await job.get()
    assert {name: int(value) for name, value in got.items()} == {
        **{"w0": 0, "w1": 1, "w2": 2},
        **{"shared": 7, "step": 8},
    }


async def test_writers_names_the_ranks_it_waits_for(job):
    await job.put_value(1, torch.ones(1), writers=3)
    with pytest.raises(KeyError, match=r"writers=3.*ranks \[0, 2\]"):
        await job.get()


async def test_writers_does_not_excuse_a_missing_shard(job):
    for rank in range(2):
        await job.put(rank, 1, world=4, writers=2)
    assert not await job.exists()


async def test_a_late_part_with_new_entries_points_to_writers(job):
    await job.put_value(0, {"l0": torch.ones(1)}, version=1)
    with pytest.raises(ts.ConflictError, match=r"'l1'.*writers="):
        await job.put_value(1, {"l1": torch.ones(1)}, version=1)
    assert not await job.exists()


# Conflicts


@pytest.mark.parametrize(
    ("options", "named"), [({"size": 10}, r"\(10,\).*\(8,\)"), ({"dtype": torch.int32}, "int32")]
)
async def test_parts_must_agree_on_shape_and_dtype(job, options, named):
    await job.put(0, 1)
    with as_rank(1, 2), pytest.raises(ts.ConflictError, match=f"{job.key}.*{named}"):
        await ts.put(job.key, shard(1, **options), job.store)
    assert not await job.exists()
    await job.put(1, 1, version=1)
    assert await job.step() == 1


async def test_a_late_replica_must_agree_too(job):
    await job.put_value(0, torch.ones(2), version=1)
    with pytest.raises(ts.ConflictError, match="agree"):
        await job.put_value(1, torch.ones(3), version=1)


async def test_parts_may_be_equal_but_not_overlap_in_part(job):
    await job.put_box(0, 0, 5)
    await job.put_box(1, 0, 5)
    with pytest.raises(ts.ConflictError, match="overlaps"):
        await job.put_box(2, 4, 7)
    assert not await job.exists()
    await job.put_box(3, 5, 8)
    assert await job.step() == 1


async def test_a_late_part_may_not_overlap_in_part_either(job):
    await job.put_box(0, 0, 5)
    await job.put_box(1, 5, 8)
    await job.put_box(2, 5, 8)
    assert await job.step() == 1
    with pytest.raises(ts.ConflictError, match=f"{job.key}.*overlaps the shards of version 1"):
        await job.put_box(3, 4, 7)
    assert not await job.exists()


async def test_a_replica_far_behind_is_no_overlap_although_the_shards_have_changed(job):
    for step in range(40):
        cut = 5 if step else 3
        await job.put_box(0, 0, cut)
        await job.put_box(1, cut, 8)
    assert await job.put_box(2, 0, 3) == 1


async def test_a_late_part_in_another_layout_must_hold_a_region_of_its_version(job):
    for rank in (0, 1):
        await job.put_replica(rank, 1, version=1)
    halves, quarters = ((2, 2), [Shard(0), Replicate()]), ((4,), [Shard(0)])
    for rank, layout, outcome in [
        (2, halves, nullcontext()),
        (3, quarters, pytest.raises(ts.ConflictError, match="overlaps")),
    ]:
        assert await job.step() == 1
        with as_rank(rank, 4), outcome:
            await ts.put(job.key, place(torch.zeros(8), *layout), job.store, version=1)
    assert not await job.exists()


async def test_ranks_must_agree_on_the_placement(job):
    outcomes = [nullcontext(), pytest.raises(ts.ConflictError, match="overlaps")]
    for rank, outcome in enumerate(outcomes):
        with as_rank(rank, 2), outcome:
            await ts.put(job.key, place(torch.ones(4, 4), (2,), [Shard(rank)]), job.store)
    assert not await job.exists()


# Failed and cancelled parts


async def fail_in_the_client(job):
    with pytest.raises(ValueError, match="storage"):
        await ts.put(job.key, unusable_shard(2), job.store)


async def fail_in_the_store(job):
    with pytest.raises(ts.ConflictError, match="agree"):
        await ts.put(job.key, shard(2, size=10), job.store)


async def cancel(job):
    assert await cancelled(ts.put(job.key, shard(2), job.store))


@pytest.mark.parametrize("fail", [fail_in_the_client, fail_in_the_store, cancel])
@pytest.mark.parametrize("recovery", ["retry", "next version", "delete"])
async def test_after_a_failed_part_the_rank_is_refused_until_it_recovers(job, fail, recovery):
    await job.put_all(1)
    await job.put(0, 2)
    with as_rank(1, 2):
        await fail(job)
    for _ in range(2):
        with pytest.raises(ts.ConflictError, match=r"rank 1 failed or was cancelled.*version="):
            await job.put(1, 3)
    assert await job.step() in (1, 2)

    if recovery == "retry":
        await job.put(1, 2, version=2)
        assert await job.step() == 2
    elif recovery == "next version":
        await job.put_all(3, version=3)
        assert await job.step() == 3
    else:
        await job.delete()
    await job.put_all(4)
    assert await job.step() == 4


@pytest.mark.parametrize("failure", ["client", "store", "cancel"])
async def test_a_put_already_under_way_never_takes_a_failed_parts_place(job, failure):
    for _ in range(10):
        await job.put(0, 1)
        with as_rank(1, 2):
            first = {"client": unusable_shard(1), "store": shard(1, size=10), "cancel": shard(1)}
            puts = [
                asyncio.create_task(ts.put(job.key, value, job.store))
                for value in (first[failure], shard(2))
            ]
            await asyncio.sleep(0)  # one turn of the loop, so that both puts have begun
            if failure == "cancel":
                puts[0].cancel()
            _, second = await asyncio.gather(*puts, return_exceptions=True)
        assert second == 2 or isinstance(second, ts.ConflictError)
        assert not await job.exists() or await job.step() == 1
        await job.delete()


async def test_a_whole_value_cancelled_at_any_moment_can_be_retried(store, key):
    before, value = await used_bytes(store), torch.ones(1 << 16)
    for version in range(1, 41):
        if await cancelled(ts.put(key, value, store, version=version), after=version * 5e-5):
            await ts.put(key, value, store, version=version)
        assert (await ts.stat(key, store_name=store)).versions == [version]
    await ts.delete(key, store_name=store)
    await used_bytes(store)  # this asks the volumes what cancelled puts left
    assert await used_bytes(store) <= before


async def test_a_put_that_is_cancelled_after_it_landed_can_be_retried(job):
    task = asyncio.create_task(ts.put(job.key, "value", job.store, version=1))
    await asyncio.sleep(0)  # one turn of the loop, so that the put has begun
    # Another loop watches, so that this one cannot hand the task its result.
    watcher = Thread(target=asyncio.run, args=[eventually(job.exists)])
    watcher.start()
    watcher.join()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert await ts.put(job.key, "value", job.store, version=1) == 1


async def test_a_failed_whole_put_needs_no_recovery(job):
    with pytest.raises(TypeError):
        await job.put_value(0, torch.ones(2).to_sparse())
    assert await job.put_value(0, "next") == 1


# keep= and delete


async def test_the_newest_keep_versions_stay(job):
    for step in range(1, 6):
        await job.put_all(step, keep=3)
    assert [await job.step(version=version) for version in (3, 4, 5)] == [3, 4, 5]
    for version in (2, 6):
        with pytest.raises(KeyError, match=rf"no version {version}.*\[3, 4, 5\]"):
            await job.get(version=version)
    await job.put_all(6)
    assert (await job.stat()).versions == [6]


async def test_dropped_versions_give_their_memory_back(store, key):
    before, value = await used_bytes(store), torch.ones(1 << 18)
    for _ in range(8):
        await ts.put(key, value, store, keep=2)
    assert round((await used_bytes(store) - before) / value.nbytes) == 2
    with as_rank(0, 2):
        await ts.put(key, shard(1, size=1 << 19), store)
    await ts.delete(key, store_name=store)
    assert await used_bytes(store) <= before


async def test_delete_starts_the_key_afresh(job):
    await job.put_all(1, version=100)
    assert await job.step() == 1
    await job.put(0, 2, version=101)
    await job.delete()
    assert await job.put(1, 3) == 1
    assert not await job.exists()
    await job.put(0, 3)
    assert await job.step() == 3
    await job.put_all(4, version=100)
    assert await job.step(version=100) == 4


@pytest.mark.parametrize("remedy", ["version", "delete"])
async def test_a_delete_in_the_middle_of_a_step_never_mixes_two_steps(job, remedy):
    await job.put(0, 1)
    await job.delete()
    for rank, step in (1, 1), (0, 2):
        with pytest.raises(ts.ConflictError, match="deleted when only some ranks had put"):
            await job.put(rank, step)
    assert not await job.exists()
    if remedy == "version":
        await job.put_all(2, version=7)
    else:
        await job.delete()
    await job.put_all(3)
    assert await job.step() == 3


async def test_a_delete_before_a_late_replica_never_mixes_two_steps(job):
    for rank in range(4):
        await job.put_replica(rank, 1)
    for rank in range(3):
        await job.put_replica(rank, 2)
    await job.delete()
    for rank, step in (3, 2), (0, 3):
        with pytest.raises(ts.ConflictError, match="deleted when only some ranks had put"):
            await job.put_replica(rank, step)


async def test_a_pin_outlasts_a_delete_also_below_another_key(any_store):
    await ts.put("run", {"policy": torch.zeros(1)}, any_store)
    await ts.put("run/policy", torch.ones(1), any_store)
    async with ts.pin("run/policy", store_name=any_store) as version:
        await ts.delete("run/policy", store_name=any_store)
        assert await ts.get("run/policy", store_name=any_store, version=version) == 1


# Batches


async def put_batch(store, rank, step, names="ab", **options):
    with as_rank(rank, 2):
        entries = {name: shard(step) for name in names} | {"step": step}
        return await ts.put_batch(entries, store, **options)


async def test_a_batch_with_a_sharded_entry_appears_as_a_whole(store):
    assert await put_batch(store, 1, 1) == {"a": 1, "b": 1, "step": 1}
    assert await ts.keys(store_name=store) == []
    with pytest.raises(KeyError, match=r"'step' is partially committed.*ranks \[0\]"):
        await ts.get("step", store_name=store)
    await put_batch(store, 0, 1)
    await put_batch(store, 0, 2)
    got = await ts.get_batch(["a", "b", "step"], store)
    assert (got["a"].tolist(), got["b"].tolist(), got["step"]) == ([1] * 8, [1] * 8, 1)


async def test_a_batch_waits_for_its_slowest_key(any_store):
    await put_batch(any_store, 0, 1)
    await put_batch(any_store, 1, 1, names="a")
    assert await ts.keys(store_name=any_store) == []
    with pytest.raises(KeyError, match=r"ranks \[1\]"):
        await ts.get("a", store_name=any_store)


async def test_a_batch_is_read_at_one_moment(store):
    async def write():
        for step in range(1, 21):
            for rank in range(2):
                await put_batch(store, rank, step)

    async def read():
        got = {"step": 0}
        while got["step"] < 20:
            got = await ts.get_batch(["a", "b", "step"], store)
            assert got["a"].tolist() == got["b"].tolist() == [got["step"]] * 8

    for rank in range(2):
        await put_batch(store, rank, 0)
    async with asyncio.TaskGroup() as group:
        group.create_task(write())
        group.create_task(read())


async def test_each_key_of_a_batch_has_its_own_number(any_store):
    await ts.put("a", 0, any_store)
    assert await ts.put_batch({"a": 1, "b": 1}, any_store) == {"a": 2, "b": 1}


async def test_a_batch_with_one_refused_key_stores_none(any_store):
    await ts.put("b", "old", any_store, version=7)
    with pytest.raises(ts.ConflictError, match="'b'"):
        await ts.put_batch({"a": "new", "b": "new"}, any_store, version=3)
    assert await ts.keys(store_name=any_store) == ["b"]


async def test_a_late_batch_with_a_new_key_points_to_writers(any_store):
    async def put(rank, extra):
        with as_rank(rank, 4):
            value = place(torch.ones(4), (2, 2), [Replicate(), Shard(0)])
            await ts.put_batch({"w": value, **extra}, any_store)

    await put(0, {})
    await put(1, {})
    with pytest.raises(ts.ConflictError, match=r"'extra'.*writers="):
        await put(2, {"extra": 1})
    assert await ts.keys(store_name=any_store) == []
