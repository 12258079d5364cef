"""`Publisher`: every way to split a model gives one version with the whole of it."""

from collections import OrderedDict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import meshstore.sync as ts
from meshstore._tensors.put import commit
from support.ranks import own_rank, spawn_ranks
from support.stores import run_in_new_loop


@pytest.fixture(scope="module")
def four():
    spawned = run_in_new_loop(spawn_ranks(4))
    yield spawned
    run_in_new_loop(spawned.stop())


@pytest.fixture
async def job(four):
    async with four.gloo():
        yield four


def whole_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(8)))


def layers(model, *numbers):
    return nn.Sequential(OrderedDict((str(number), model[number]) for number in numbers))


def split(how, model):
    """This rank's share of the model."""
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if how == "ddp":
        model[1] = checkpoint_wrapper(model[1])
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    if how == "fsdp":
        return torch.compile(fully_shard(model), backend="eager")
    if how == "hsdp":
        return fully_shard(model, mesh=mesh)
    if how == "tensor parallel, replicated":
        return parallelize_module(model, mesh["inner"], {"0": ColwiseParallel()})
    if how == "stages":
        return layers(model, 2 * rank, 2 * rank + 1)
    if how == "interleaved stages":
        return [layers(model, rank), SimpleNamespace(submod=layers(model, rank + 4))]
    if how == "sharded stages":
        return fully_shard(
            layers(model, *range(rank // 2 * 4, rank // 2 * 4 + 4)), mesh=mesh["inner"]
        )
    assert how == "experts"
    weight = distribute_tensor(model[0].weight.detach(), mesh["inner"], [Shard(0)])
    model[0].weight = nn.Parameter(weight)
    return layers(model, 0, 1, 2, 3, 4 + rank)


SPLITS = ["ddp", "fsdp", "hsdp", "tensor parallel, replicated", "stages", "interleaved stages"]
SPLITS += ["sharded stages", "experts"]


async def publish_each_split(store):
    for how in SPLITS:
        publisher = ts.Publisher(how, store_name=store)
        for step in 1, 2, 3:
            publisher.publish(split(how, whole_model(step)), step)
            assert ts.stat(how, store_name=store).version == step
            dist.barrier()


async def test_every_split_gives_the_whole_model_under_its_own_names(job, any_store):
    await job.all(publish_each_split, any_store)
    expected = whole_model(3).state_dict()
    for how in SPLITS:
        assert_close(
            dict(ts.get_state_dict(how, store_name=any_store)), dict(expected), atol=0, rtol=0
        )
    assert ts.stat("ddp", store_name=any_store).nbytes < 2 * sum(
        t.nbytes for t in expected.values()
    )


async def publish_what_differs(store, key):
    rank, errors = dist.get_rank(), []
    publisher = ts.Publisher(key, store_name=store)
    publisher.publish(whole_model(), 5)
    expert, drifted = whole_model(), nn.Linear(1000, 1000, bias=False).requires_grad_(False)
    expert[3] = whole_model(rank)[3]
    drifted.weight.fill_(1)[617, 333] += rank == 2
    halves = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    renumbered = fully_shard(whole_model(rank // 2), mesh=halves)
    meta = nn.Linear(2, 2, device="meta" if rank == 3 else "cpu")
    for model in expert, drifted, renumbered, [whole_model(0), whole_model(1)], meta:
        with pytest.raises(ts.StoreError) as caught:
            publisher.publish(model, 4)
        errors.append(str(caught.value))
    with pytest.raises(ts.InvalidValueError, match="same step"):
        publisher.publish(whole_model(), 6 + (rank == 1))
    pair, mesh = dist.new_group([0, 1]), DeviceMesh("cpu", [0, 1, 2, 3])
    sharded = fully_shard(whole_model(), mesh=mesh)
    if rank < 2:
        with pytest.raises(ts.InvalidValueError, match="sharded over 4 ranks, but only ranks 0-1"):
            ts.Publisher(key, pair, store_name=store).publish(sharded, 4)
    alone = dist.new_subgroups(1)[0]
    if rank == 0:
        with pytest.raises(ts.InvalidValueError, match="sharded over 4 ranks, but only ranks 0 "):
            ts.Publisher(key, alone, store_name=store).publish(sharded, 6)
    return errors


async def test_what_differs_under_one_name_is_refused_on_every_rank_and_costs_nothing(
    job, any_store, key
):
    causes = [
        "'3.weight' differs between ranks 0 and 1 and 2 and 3",
        "'weight' differs between ranks 0-1,3 and 2",
        "'0.weight' differs between ranks",
        "'0.weight' is in two of this rank's stages",
        "meta",
    ]
    for errors in await job.all(publish_what_differs, any_store, key):
        assert [c for c, text in zip(causes, errors, strict=True) if c not in text] == []
    status = ts.stat(key, store_name=any_store)
    assert (list(status.versions), list(status.pending)) == ([5], [])


async def publish_alone(store, key, step, value):
    group = dist.new_subgroups(1)[0] if dist.is_initialized() else None
    try:
        ts.Publisher(key, group, store_name=store).publish({"w": torch.tensor(value)}, step)
    except ts.ConflictError as error:
        return str(error)


async def publish_own_rank(store, key, step):
    return await publish_alone(store, key, step, own_rank())


@pytest.mark.parametrize("has_groups", [False, True])
async def test_publishers_that_share_a_job_and_a_key_must_agree(four, any_store, key, has_groups):
    async with four.gloo() if has_groups else nullcontext():
        assert await four.all(publish_alone, any_store, key, 1, 7) == [None] * 4
        assert ts.get(key, entry="w", store_name=any_store) == 7
        errors = await four.all(publish_own_rank, any_store, key, 2)
    assert sum("'w' differs between ranks" in str(error) for error in errors) == 3
    assert not ts.exists(key, any_store)


async def publish_a_dict_of_models(store, key):
    model = nn.Linear(2, 2)
    model.register_buffer("count", torch.zeros(1))
    wrapped = nn.parallel.DistributedDataParallel(model)
    model.count += 1 + dist.get_rank()
    ts.Publisher(key, store_name=store).publish({"actor": wrapped}, 1)


async def test_ddps_buffers_are_rank_0s_also_in_a_dict_of_models(job, any_store, key):
    await job.all(publish_a_dict_of_models, any_store, key)
    assert ts.get(key, entry="actor.count", store_name=any_store) == 1


async def publish_sharded(store, key, step, seed):
    ts.Publisher(key, store_name=store).publish(fully_shard(whole_model(seed)), step)


async def test_a_follower_moves_with_a_rollback_and_with_a_repeated_step(job, any_store, key):
    follower, model = ts.Follower(key, store_name=any_store), whole_model()
    for seed, step in enumerate([10, 4, 4, 5, 10], 1):
        await job.all(publish_sharded, any_store, key, step, seed)
        assert follower.update(model, timeout=0) == step
        assert_close(model.state_dict(), whole_model(seed).state_dict())


async def publish_with_an_overflow(store, key, value, overflowing_rank):
    """Publish step 5, in which each rank has one weight."""
    rank = dist.get_rank()
    state = {f"w{rank}": torch.full((2,), 1e6 if rank == overflowing_rank else value)}
    publisher = ts.Publisher(key, dtype=torch.float16, store_name=store)
    with nullcontext() if overflowing_rank is None else pytest.raises(ts.InvalidValueError):
        publisher.publish(state, 5)


async def test_a_failed_publish_never_mixes_with_the_next_try_of_its_step(job, any_store, key):
    await job.all(publish_with_an_overflow, any_store, key, 1.0, 0)
    await job.all(publish_with_an_overflow, any_store, key, 2.0, 1)
    assert not ts.exists(key, any_store)
    await job.all(publish_with_an_overflow, any_store, key, 3.0, None)
    state = ts.get_state_dict(key, store_name=any_store)
    assert torch.cat(list(state.values())).tolist() == [3.0] * 8


@pytest.mark.parametrize("job_size", [1, 2])
@pytest.mark.parametrize("overflows_first", [False, True])
def test_a_second_try_replaces_a_publish_that_landed_unanswered(
    any_store, key, monkeypatch, overflows_first, job_size
):
    monkeypatch.setattr("meshstore._tensors.put.put._job_size", lambda _: job_size)
    publisher, send = ts.Publisher(key, dtype=torch.float16, store_name=any_store), commit._commit

    async def lose_the_answer(*arguments):
        await send(*arguments)
        raise ts.DeadlineError("the outcome is unknown")

    with monkeypatch.context() as patch, pytest.raises(ts.DeadlineError):
        patch.setattr(commit, "_commit", lose_the_answer)
        publisher.publish({"w": torch.ones(2)}, 5)
    if overflows_first:
        with pytest.raises(ts.InvalidValueError):
            publisher.publish({"w": torch.full((2,), 1e6)}, 5)
    assert ts.get(key, entry="w", store_name=any_store).tolist() == [1, 1]
    publisher.publish({"w": torch.zeros(2)}, 5)
    assert ts.get(key, entry="w", store_name=any_store).tolist() == [0, 0]


def test_a_cast_spares_what_is_kept_in_full_precision_and_never_overflows(any_store, key):
    model = nn.Linear(2, 2)
    model.register_buffer("expert_bias", torch.full((2,), 1.0001))
    ts.Publisher(key, dtype=torch.bfloat16, store_name=any_store).publish(model, 1)
    expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    expected["expert_bias"] = model.expert_bias
    assert_close(dict(ts.get_state_dict(key, store_name=any_store)), expected, atol=0, rtol=0)
    nn.init.constant_(model.weight, 1e6)
    with pytest.raises(ts.InvalidValueError, match="weight"):
        ts.Publisher(key, dtype=torch.float16, store_name=any_store).publish(model, 0)
    assert ts.stat(key, store_name=any_store).version == 1


def test_a_cast_spares_the_same_in_a_dict(any_store, key):
    model = nn.BatchNorm1d(2)
    state = {"actor": model, "gate.expert_bias": torch.ones(2), "gate.weight": torch.ones(2)}
    ts.Publisher(key, dtype=torch.bfloat16, store_name=any_store).publish(state, 1)
    stored = ts.get_state_dict(key, store_name=any_store)
    assert stored["gate.weight"].dtype == stored["actor"]["weight"].dtype == torch.bfloat16
    assert stored["gate.expert_bias"].dtype == stored["actor"]["running_var"].dtype == torch.float32


def test_a_state_dict_loses_ddps_prefix(any_store, key):
    state = nn.Linear(2, 2).state_dict()
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    ts.Publisher(key, store_name=any_store).publish(wrapped, 1)
    assert_close(dict(ts.get_state_dict(key, store_name=any_store)), dict(state))


def test_two_entries_with_one_bare_name_are_refused(any_store, key):
    state = {"head.weight": torch.zeros(2), "head._orig_mod.weight": torch.ones(2)}
    with pytest.raises(ts.ConflictError, match=r"both 'head\.weight'"):
        ts.Publisher(key, store_name=any_store).publish(state, 1)
    assert not ts.exists(key, any_store)


def test_bad_arguments_are_refused(any_store, key):
    for options in {"dtype": torch.float8_e4m3fn}, {"peft": "lora"}, {"keep": 0}, {"group": 1}:
        with pytest.raises(ts.StoreError, match=next(iter(options))):
            ts.Publisher(key, **options)
    publisher = ts.Publisher(key, store_name=any_store)
    for model, step in (None, 1), ([], 1), ({}, 1), (nn.Linear(1, 1), -1), (1, nn.Linear(1, 1)):
        with pytest.raises((ts.InvalidTypeError, ts.InvalidValueError)):
            publisher.publish(model, step)
    assert not ts.exists(key, any_store)
