"""`Follower`, alone and on real ranks, and `StoreActor`."""

import asyncio
import os
import signal

import pytest
import torch
from monarch.actor import ActorError
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import meshstore
import meshstore.sync as ts
from meshstore._jobs.weight_sync import follower as _follower
from meshstore._tensors.client import following
from meshstore._tensors.get.snapshot import Snapshot
from support.forked_proc import spawn_procs
from support.oracle import make_mesh, numbered, place
from support.parked_waits import once_a_call_waits
from support.ranks import own_rank
from support.standing import Standing
from support.waiting import eventually


def state(value):
    return {"w": numbered((7, 5)) + value, "b": torch.full((3,), float(value))}


def holds(model, value):
    return all(torch.equal(model[name], tensor) for name, tensor in state(value).items())


def test_it_polls_waits_skips_versions_and_leaves_none_pinned(any_store, key, monkeypatch):
    follower, model = ts.Follower(key, store_name=any_store), state(0)
    assert follower.update(model, timeout=0) is follower.update(model, 0.05) is None
    once_a_call_waits(monkeypatch, any_store, lambda: ts.put_state_dict(state(1), key, any_store))
    assert follower.update(model) == follower.version == 1 and holds(model, 1)

    model["b"].fill_(-1)
    assert follower.update(model, timeout=0) is None and model["b"][0] == -1
    for value in (2, 3, 4):
        ts.put_state_dict(state(value), key, any_store)
    assert ts.stat(key, store_name=any_store).versions == [4]
    assert follower.update(model, timeout=0) == 4 and holds(model, 4)


def test_a_long_wait_for_the_first_version_is_logged_once(any_store, key, monkeypatch, caplog):
    monkeypatch.setattr(following, "QUIET_SECONDS", 0)
    ts.put_state_dict(state(1), key, any_store)
    right, mistyped = (ts.Follower(name, store_name=any_store) for name in (key, "polciy"))
    for _ in range(3):
        right.update(state(0), timeout=0)
        mistyped.update(state(0), timeout=0)
    [message] = caplog.messages
    assert "'polciy': still waiting for a first version" in message


@pytest.mark.parametrize("number", [3, 5, 8])
def test_it_follows_a_rollback_to_any_number(any_store, key, number):
    follower, model = ts.Follower(key, store_name=any_store), state(0)
    ts.put_state_dict(state(1), key, any_store, version=5)
    assert follower.update(model) == 5
    ts.delete(key, store_name=any_store)
    if number == 3:
        assert follower.update(model, timeout=0) is None and follower.version == 5
    ts.put_state_dict(state(2), key, any_store, version=number)
    assert follower.update(model, timeout=0) == number and holds(model, 2)
    assert follower.update(model, timeout=0) is None


def test_it_waits_while_a_rollback_has_given_a_number_to_two_versions(any_store, key, monkeypatch):
    follower, model = ts.Follower(key, store_name=any_store), state(0)
    get = _follower.get_state_dict

    def roll_back(value, version=5):
        ts.delete(key, store_name=any_store)
        ts.put_state_dict(state(value), key, any_store, version=version)

    async def read_between_two_rollbacks(*args, **options):
        monkeypatch.undo()
        roll_back(3)
        try:
            await get(*args, **options)
        finally:
            roll_back(4, version=1)

    ts.put_state_dict(state(1), key, any_store, version=5)
    with ts.pin(key, store_name=any_store):  # as by another job
        roll_back(2)
        assert follower.update(model, timeout=0) is None and holds(model, 0)
    monkeypatch.setattr(_follower, "get_state_dict", read_between_two_rollbacks)
    assert follower.update(model, timeout=0) == 1 and holds(model, 4)


def test_a_mismatch_changes_nothing_and_can_be_put_right(any_store, key):
    follower, model = ts.Follower(key, store_name=any_store), {"bias": torch.zeros(3)}
    ts.put_state_dict(state(1), key, any_store)
    with pytest.raises(ts.MismatchError):
        follower.update(model)
    with pytest.raises(KeyError, match="has no entry 'c'"):
        follower.update(model, mapping={"bias": ts.Concat(["b", "c"])})
    assert follower.update(model, 0, {"bias": "b"}, strict="destination") == 1
    assert model["bias"].tolist() == [1] * 3


def test_bad_input_is_refused(any_store, key):
    follower = ts.Follower(key, store_name=any_store)
    for model in (None, {}):
        with pytest.raises(TypeError, match="a module or a state dict"):
            follower.update(model)
    with pytest.raises(ValueError, match="timeout must be 0 or more"):
        follower.update(state(0), -1)
    with pytest.raises(TypeError, match="group must be a process group"):
        ts.Follower(key, any_store)
    with pytest.raises(ts.UnavailableError, match="store 'never started'"):
        ts.Follower(key, store_name="never started").update(state(0))


def test_it_follows_a_restart_and_raises_for_a_half_written_model(tmp_path, monkeypatch):
    flags, model = ("--name", "followed", "--address-file", tmp_path / "address"), state(0)
    follower, by_text = (ts.Follower("p", store_name=name) for name in ("followed", "by text"))
    fetch = Snapshot._fetch_from

    async def stop_halfway(*args, **options):
        model["b"].fill_(-1)
        await asyncio.to_thread(first.stop)
        await fetch(*args, **options)

    with Standing(*flags, "--timeout", 1) as first:
        ts.connect(first.ready().text, store_name="by text")
        ts.connect(tmp_path / "address", store_name="followed")
        ts.put_state_dict(state(1), "p", "followed")
        assert follower.update(model) == by_text.update(model) == 1
        ts.put_state_dict(state(2), "p", "followed")
        with monkeypatch.context() as patch:
            patch.setattr(Snapshot, "_fetch_from", stop_halfway)
            with pytest.raises(ts.UnavailableError, match="a mix of two versions"):
                follower.update(model, timeout=0)
    assert follower.version is None
    with pytest.raises(ts.UnavailableError, match="has stopped"):
        by_text.update(model)
    with Standing(*flags) as second:
        second.ready()
        ts.put_state_dict(state(9), "p", "followed", version=1)
        assert follower.update(model, timeout=60) == 1 and holds(model, 9)
    assert follower.update(model, timeout=0) is None and follower.version == 1
    for name in ("followed", "by text"):
        ts.shutdown(name)


async def test_it_skips_a_version_that_was_lost(new_store):
    store, model = await new_store(1), state(0)
    follower = ts.Follower("p", store_name=store)
    ts.put_state_dict(state(1), "p", store)
    assert follower.update(model) == 1
    ts.put_state_dict(state(2), "p", store)
    os.kill(ts.usage(store_name=store).volumes[0].pid, signal.SIGKILL)
    await eventually(lambda: ts.stat("p", store_name=store).lost, 60)
    assert ts.stat("p", store_name=store).shards[0].volume is None
    with pytest.raises(ts.DataLostError), ts.weights("p", store_name=store):
        pytest.fail("a loader would have begun")
    assert follower.update(model, timeout=0) is None and follower.version == 1 and holds(model, 1)
    ts.put_state_dict(state(3), "p", store)
    assert follower.update(model, timeout=0) == 3 and holds(model, 3)


def sharded_model():
    return {"w": place(torch.zeros(7, 5), (3,), [Shard(1)]), "b": torch.zeros(3)}


async def follow_to_the_last(store, key):
    """Each version that this rank got, with the value that the ranks then held together."""
    follower, model, seen = ts.Follower(key, store_name=store), sharded_model(), []
    while not seen or seen[-1][1] != -1:
        version = follower.update(model, timeout=60)
        value = int(model["b"][0])
        assert holds(model | {"w": model["w"].full_tensor()}, value)
        seen.append((version, value))
        await asyncio.sleep(0.004 * own_rank())  # so that the ranks call at different times
    return seen


async def fail_on_one_rank(store, key):
    follower, model = ts.Follower(key, store_name=store), sharded_model()
    wrong = model | {"extra": torch.zeros(1)} if own_rank() == 1 else model
    with pytest.raises(ts.MismatchError, match="extra") as caught:
        follower.update(wrong)
    with pytest.raises(ts.StoreError, match="timeout must be"):
        follower.update(model, timeout=-1 if own_rank() == 2 else 0)
    return str(caught.value).startswith("on rank 1"), follower.version, follower.update(model, 0)


async def test_ranks_end_on_the_same_versions_and_fail_together(ranks, any_store, key):
    async with ranks.gloo():
        following = asyncio.ensure_future(ranks.all(follow_to_the_last, any_store, key))
        for value in range(1, 151):  # with rollbacks, so that each number stands for many values
            await meshstore.put_state_dict(state(value), key, any_store)
            await asyncio.sleep(0.01)  # only sets the trainer's pace; any timing must pass
            if value % 3 == 0:
                await meshstore.delete(key, store_name=any_store)
        await meshstore.put_state_dict(state(-1), key, any_store)
        first, *others = await following
        assert others == [first] * 2 and first[-1] == (1, -1)
        assert all(version == (value - 1) % 3 + 1 for version, value in first[:-1])

        told = await ranks.all(fail_on_one_rank, any_store, key)
        assert told == [(True, None, 1), (False, None, 1), (True, None, 1)]


PLACEMENTS = [Shard(0), Shard(1), Replicate(), _StridedShard(0, split_factor=2)]


async def reshard_through_actor(actor, key):
    gathers_strided = True
    try:
        place(numbered((12, 5)), (3,), PLACEMENTS[3:]).full_tensor()
    except ValueError:  # torch 2.11
        gathers_strided = False
    for version, source in enumerate([*PLACEMENTS[:2], PLACEMENTS[3], Partial()], 1):
        full = numbered((12, 5)) * 3 * version
        if source.is_partial():
            sent = DTensor.from_local(full / 3, make_mesh((3,)), [source])
        else:
            sent = place(full, (3,), [source])
        assert await actor.put.call_one(key, sent) == version
        torch.distributed.barrier()
        for target in PLACEMENTS:
            like = place(torch.zeros_like(full), (3,), [target])
            found = await actor.get.call_one(key, like)
            assert torch.equal(found.to_local(), place(full, (3,), [target]).to_local())
            if type(target) is not _StridedShard or gathers_strided:
                assert torch.equal(found.full_tensor(), full)
        torch.distributed.barrier()


async def test_a_store_actor_reshards_for_its_callers(ranks, any_store, key):
    procs = spawn_procs(1)
    actor = procs.spawn("store", meshstore.StoreActor, any_store)
    try:
        async with ranks.gloo():
            await ranks.all(reshard_through_actor, actor, key)
        assert (await meshstore.stat(key, store_name=any_store)).writers == [0, 1, 2]
        assert torch.equal(await actor.get.call_one(key), numbered((12, 5)) * 12)

        assert await actor.put.call_one(key, state(1), keep=2) == 5
        assert await actor.put.call_one(key, state(2), keep=2) == 6
        assert holds(await actor.get.call_one(key, version=5), 1)
        for call in (actor.put.call_one(7, state(1)), actor.get.call_one("absent")):
            with pytest.raises(ActorError) as caught:
                await call
            assert isinstance(caught.value.exception, TypeError | KeyError)
    finally:
        await procs.stop()
