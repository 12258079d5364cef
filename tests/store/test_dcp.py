"""The store behind torch.distributed.checkpoint. Async tests call it inside a running loop."""

import asyncio
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import meshstore as ts
from meshstore.dcp import StoreReader, StoreWriter
from support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WHOLE = torch.arange(60.0).view(12, 5)


def nested(step):
    return {
        "model": {"a.weight": WHOLE * step, "none": torch.ones(0, 2)},
        "groups": [{"lr": step / 4, "betas": (step, 2), "params": [step, 1]}],
        "mixed": [torch.tensor(step), step],
        "pair": (torch.full((2,), step), step),
        "step": step,
    }


def assert_same(found, expected):
    assert repr(found) == repr(expected)  # the containers' types too
    assert_close(found, expected, rtol=0, atol=0)


async def test_a_save_is_one_version_with_its_nesting(store, key, tmp_path):
    writer = StoreWriter(key, store_name=store, keep=2)
    dcp.save(nested(1), storage_writer=writer)
    state = nested(2)
    saving = dcp.async_save(state, storage_writer=writer)
    state["model"]["a.weight"].zero_()
    saving.result()
    assert_same(await ts.get_state_dict(key, store_name=store), nested(2))

    await ts.save(key, tmp_path / "saved", store_name=store)
    await ts.load(tmp_path / "saved", "again", store_name=store)
    for name, version, step in [(key, None, 2), (key, 1, 1), ("again", None, 2)]:
        state = nested(0)
        weight = state["model"]["a.weight"]
        dcp.load(state, storage_reader=StoreReader(name, store_name=store, version=version))
        assert_same(state, nested(step))
        assert state["model"]["a.weight"] is weight


def test_an_optimizer_and_scheduler_load_from_a_put_with_no_loop_running(any_store, key):
    def trained(steps):
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.AdamW([weight])
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2] * steps)
        for _ in range(steps):
            weight.grad = weight.detach() * steps
            optimizer.step()
            scheduler.step()
        return {"optimizer": optimizer, "scheduler": scheduler}

    saved = {name: each.state_dict() for name, each in trained(3).items()}
    asyncio.run(ts.put_state_dict(saved, key, any_store))
    resumed = trained(1)
    dcp.load(resumed, storage_reader=StoreReader(key, store_name=any_store))
    optimizer = resumed["optimizer"].state_dict()
    assert_close(optimizer["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert optimizer["param_groups"] == saved["optimizer"]["param_groups"]
    assert resumed["scheduler"].state_dict() == saved["scheduler"]
    assert resumed["scheduler"].milestones == Counter({2: 3})


async def test_flat_names_from_a_file_fill_a_nested_destination(any_store, key, tmp_path):
    save_file({"model.w": WHOLE, "other": WHOLE + 1}, tmp_path / "model.safetensors")
    await ts.load(tmp_path, key, store_name=any_store)
    state = {"model": {"w": torch.zeros(12, 5)}, "absent": 7}
    reader = StoreReader(key, store_name=any_store)
    with pytest.raises(dcp.CheckpointException, match="absent"):
        dcp.load(state, storage_reader=reader)
    dcp.load(state, storage_reader=reader, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_same(state, {"model": {"w": WHOLE}, "absent": 7})

    async def only_the_newest_is_left():
        return (await ts.stat(key, store_name=any_store)).versions == [2]

    await ts.put_state_dict({"step": 1}, key, any_store)
    await eventually(only_the_newest_is_left)


def why_load_cannot_begin(reader, caplog):
    """From the exception, unless this torch drops a reader's errors."""

    class Failing(StoreReader):
        def read_metadata(self):
            raise ValueError("passed on")

    told = []
    for each in (Failing("any"), reader):
        caplog.clear()
        with pytest.raises(dcp.CheckpointException) as caught:
            dcp.load({"w": 0}, storage_reader=each)
        told.append(str(caught.value))
    return told[1] if "passed on" in told[0] else caplog.text


async def test_what_cannot_be_exact_is_refused(any_store, key, caplog):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return value.half()

    writer = StoreWriter(key, store_name=any_store, version=5)
    reader = StoreReader(key, store_name=any_store)
    with pytest.raises(dcp.CheckpointException, match="overrides transform_object"):
        dcp.save({"w": WHOLE}, storage_writer=writer, planner=Halving())
    with pytest.raises(ts.InvalidValueError, match="use_collectives"):
        dcp.save({"w": WHOLE}, storage_writer=writer, use_collectives=False)
    assert key in why_load_cannot_begin(reader, caplog)
    dcp.save({"w": 1}, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="is at version 5"):
        dcp.save({"w": 2}, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="destination is a tensor"):
        dcp.load({"w": torch.zeros(1)}, storage_reader=reader)
    await ts.put(key, WHOLE, store_name=any_store)
    assert "not a state dict" in why_load_cannot_begin(reader, caplog)


def placed(whole, placement):
    return distribute_tensor(whole, init_device_mesh("cpu", (3,)), [placement], src_data_rank=None)


async def reporting(function, *args):
    """A BaseException would end the actor, and the whole test run with it."""
    try:
        await function(*args)
    except (dcp.CheckpointException, pytest.fail.Exception) as error:
        raise AssertionError(str(error)) from None


async def save_shards(store, key, step, failing=None):
    rank = dist.get_rank()
    state = {
        "model": {
            "fused": placed(WHOLE * step, _StridedShard(0, split_factor=2)),
            "uneven": placed(WHOLE * step, Shard(1)),
        },
        "stages": {f"s{rank}": rank * step},
    }
    if rank == failing:
        state["sparse"] = torch.eye(2).to_sparse()
    writer = StoreWriter(key, store_name=store)
    if failing is None:
        dcp.async_save(state, storage_writer=writer).result()
    else:
        with pytest.raises(dcp.CheckpointException, match="sparse"):
            dcp.save(state, storage_writer=writer)


async def save_a_name_that_differs(store, key):
    with pytest.raises(dcp.CheckpointException, match="'seed' differs between ranks"):
        dcp.save({"seed": dist.get_rank()}, storage_writer=StoreWriter(key, store_name=store))


async def load_shards(store, key, step, overtake=False):
    class Overtaken(StoreReader):
        """Rank 0 pins, then a put comes, then the others pin."""

        def read_metadata(self):
            if dist.get_rank():
                dist.barrier()
                return super().read_metadata()
            metadata = super().read_metadata()
            newer = {"model": {"fused": WHOLE * step, "uneven": WHOLE * step}}
            dcp.save(newer, storage_writer=StoreWriter(key, store_name=store), no_dist=True)
            dist.barrier()
            return metadata

    placements = {"fused": Shard(1), "uneven": _StridedShard(0, split_factor=2)}
    model = {name: placed(torch.zeros(12, 5), each) for name, each in placements.items()}
    reader = (Overtaken if overtake else StoreReader)(key, store_name=store)
    dcp.load({"model": model}, storage_reader=reader)
    for name, placement in placements.items():
        assert torch.equal(model[name].to_local(), placed(WHOLE * step, placement).to_local())


async def test_ranks_save_and_load_one_version_of_any_placement(any_store, key, ranks):
    async with ranks.gloo():
        for step in (1, 3):
            await ranks.all(reporting, save_a_name_that_differs, any_store, key)
            await ranks.all(reporting, save_shards, any_store, key, step)
            await ranks.all(reporting, save_shards, any_store, key, step + 1, 1)
            whole = WHOLE * step
            expected = {
                "model": {"fused": whole, "uneven": whole},
                "stages": {"s0": 0, "s1": step, "s2": 2 * step},
            }
            assert_close(
                await ts.get_state_dict(key, store_name=any_store), expected, rtol=0, atol=0
            )
        await ranks.all(reporting, load_shards, any_store, key, 3)
        await ranks.all(reporting, load_shards, any_store, key, 9, True)


async def save_version_5(store, key, scale, failing=None):
    state = {"w": placed(WHOLE * scale, Shard(0))}
    writer = StoreWriter(key, store_name=store, version=5)
    if dist.get_rank() == failing:
        state["sparse"] = torch.eye(2).to_sparse()
    with nullcontext() if failing is None else pytest.raises(dcp.CheckpointException):
        dcp.save(state, storage_writer=writer)


async def test_a_failed_save_never_mixes_with_the_next_try_of_its_version(any_store, key, ranks):
    async with ranks.gloo():
        await ranks.all(reporting, save_version_5, any_store, key, 1, 0)
        await ranks.all(reporting, save_version_5, any_store, key, 2, 1)
        assert not await ts.exists(key, any_store)
        await ranks.all(reporting, save_version_5, any_store, key, 3)
    assert_same(await ts.get_state_dict(key, store_name=any_store), {"w": WHOLE * 3})
