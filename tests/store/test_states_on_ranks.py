"""States that differ between real ranks: each rank gets its own back, or every rank an error."""

import os
import pickle
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

import meshstore.sync as ts
from meshstore._jobs import gathering
from meshstore._jobs.ranks import Ranks
from support.states import LAYOUTS, as_torch_saves_it, build

SEEDS = int(os.environ.get("MESHSTORE_TEST_SEEDS", 3 * len(LAYOUTS)))


@pytest.fixture
async def job(ranks):
    async with ranks.gloo():
        yield ranks


def forget(store):
    dist.barrier()
    if not dist.get_rank():
        ts.delete_batch(ts.keys(store_name=store), store_name=store)
    dist.barrier()


async def round_trips(folder, store, seeds):
    """For each seed and each way, "equal" or the error."""
    alone = [DeviceMesh("cpu", [rank]) for rank in range(3)][dist.get_rank()]
    meshes, outcomes = (DeviceMesh("cpu", [0, 1, 2]), alone), []

    def by_put(saved, into, seed):
        errors = [None] * 3
        try:
            ts.put_state_dict(saved, f"state {seed}", store, version=1, writers=3)
        except ts.ConflictError as error:
            errors[0] = error
        dist.all_gather_object(errors, errors[0])
        if any(errors):
            assert not ts.exists(f"state {seed}", store)
            raise next(filter(None, errors))
        is_whole = "average" not in saved and LAYOUTS[seed % len(LAYOUTS)] != "stages"
        ts.get_state_dict(f"state {seed}", into, is_whole or "destination", store)

    def by_save(saved, into, seed):
        checkpoints.save(seed, saved)
        checkpoints.wait()
        if seed % 2:
            forget(store)
        assert checkpoints.restore(into) == seed

    with ts.Checkpointer(folder, store_name=store, keep=1) as checkpoints:
        for seed in seeds:
            saved = build(seed, True, meshes)
            for way in by_put, by_save:
                into = build(seed, False, meshes)
                before = as_torch_saves_it(*into)
                try:
                    way(saved[0], into[0], seed)
                except ts.StoreError as error:
                    assert as_torch_saves_it(*into) == before, (seed, error)
                    outcomes.append((way.__name__, seed, str(error)))
                else:
                    assert as_torch_saves_it(*into) == as_torch_saves_it(*saved), (seed, way)
                    outcomes.append((way.__name__, seed, "equal"))
    return outcomes


async def test_any_state_comes_back_as_each_ranks_own_torch_save_or_raises(
    job, tmp_path, any_store
):
    for outcomes in await job.all(round_trips, tmp_path, any_store, range(SEEDS)):
        # The only thing that a restore on the same ranks may refuse is a scheduler's changed order.
        refused = [text for way, _, text in outcomes if way == "by_save" and text != "equal"]
        assert [text for text in refused if "A scheduler keeps" not in text] == []
        equal = Counter(way for way, _, text in outcomes if text == "equal")
        assert equal["by_save"] > 0.7 * SEEDS and equal["by_put"] > 0.15 * SEEDS, outcomes


def mixture(mesh, seed, is_marked):
    """FSDP2 weights beside an expert of each rank's own, under one name."""
    torch.manual_seed(seed)
    model = fully_shard(nn.Linear(4, 6), mesh=mesh)
    model.expert = nn.Parameter(torch.full((2,), seed + dist.get_rank() / 10))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5, foreach=False)
    mark = ts.PerRank if is_marked else lambda value: value
    return {"model": mark(model), "optimizer": mark(optimizer)}, model, optimizer


async def on_other_ranks(folder, store, is_marked):
    """Saves on ranks 0 and 1, and restores on all three."""
    pair, rank = dist.new_group([0, 1]), dist.get_rank()
    if rank < 2:
        state, model, optimizer = mixture(DeviceMesh.from_group(pair, "cpu"), 1, is_marked)
        model.expert.grad = torch.full((2,), rank + 1.0)
        optimizer.step()
        with ts.Checkpointer(folder, store_name=store, group=pair) as checkpoints:
            checkpoints.save(1, state)
    mesh = DeviceMesh("cpu", [0, 1, 2])
    with ts.Checkpointer(folder, store_name=store) as checkpoints:
        advice = r"'model.expert'.* the 2 ranks .* wrap \['model', 'optimizer'\] in ts.PerRank"
        with pytest.raises(ts.InvalidValueError, match=advice):
            checkpoints.restore(mixture(mesh, 2, False)[0])
        state, model, optimizer = mixture(mesh, 2, True)
        with pytest.warns(UserWarning, match=r"ranks \[2\] got nothing"):
            checkpoints.restore(state)
    momentum = optimizer.state[model.expert].get("momentum_buffer", torch.zeros(1))[0].item()
    return model.weight.full_tensor().detach(), round(model.expert[0].item(), 3), momentum


@pytest.mark.parametrize("is_marked", [False, True])
async def test_on_other_ranks_what_differed_raises_with_advice_that_works(
    job, tmp_path, any_store, is_marked
):
    weights, experts, momenta = zip(
        *await job.all(on_other_ranks, tmp_path, any_store, is_marked), strict=True
    )
    torch.manual_seed(1)
    assert_close(weights, (nn.Linear(4, 6).weight.detach(),) * 3)
    assert (experts, momenta) == ((0.999, 1.098, 2.2), (1, 2, 0))


async def with_ddp(folder, store):
    def wrapped(value):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model.register_buffer("broadcast", torch.zeros(1))
        model.register_buffer("ignored", torch.full((1,), value))
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            model, ["ignored"]
        )
        return nn.parallel.DistributedDataParallel(model)

    rank, saved, into = dist.get_rank(), wrapped(1.0), wrapped(-1.0)
    saved.module.broadcast += 1 + rank
    saved.module[1].running_mean += 1 + rank
    found = []
    with ts.Checkpointer(folder, store_name=store) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, {"model": saved})
            checkpoints.restore({"model": into})
            found += [into.module.broadcast.item(), into.module.ignored.item()]
            saved.module.ignored += rank
    return found


async def test_ddps_broadcast_buffers_are_rank_0s_and_an_ignored_one_is_each_ranks_own(
    job, tmp_path, any_store
):
    found = await job.all(with_ddp, tmp_path, any_store)
    assert found == [[1, 1, 1 + rank, 1 + rank] for rank in range(3)]


async def with_zero(folder, store):
    def trainer(seed, group):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        if group == "plain":
            return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1 * seed)}
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.1 * seed)
        return {"model": model, "optimizer": zero}

    def train(state):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach().sin()
        state["optimizer"].step()
        return state["model"].state_dict()

    pair, unbroken = dist.new_group([0, 1]), trainer(1, "plain")
    train(unbroken)
    if dist.get_rank() < 2:
        train(saved := trainer(1, pair))
        with ts.Checkpointer(folder, store_name=store, group=pair) as checkpoints:
            checkpoints.save(1, saved)
    expected = train(unbroken)
    with ts.Checkpointer(folder, store_name=store) as checkpoints:
        for group in None, "plain":
            checkpoints.restore(into := trainer(2, group))
            assert_close(train(into), expected)


async def test_zero_resumes_on_other_ranks_and_as_a_plain_optimizer(job, tmp_path, any_store):
    await job.all(with_zero, tmp_path, any_store)


async def as_other_stages(folder, store):
    def stage(name):
        model = nn.ModuleDict({name: nn.Linear(2, 2)})
        optimizer = torch.optim.SGD(model.parameters(), ord(name) / 100)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    with ts.Checkpointer(folder, store_name=store) as checkpoints:
        checkpoints.save(1, stage("abc"[dist.get_rank()]))
        with pytest.raises(ts.InvalidValueError, match=r"base_lrs.*divide the model in another"):
            checkpoints.restore(stage("bca"[dist.get_rank()]))


async def test_a_stages_scheduler_is_not_given_to_another_stage(job, tmp_path, any_store):
    await job.all(as_other_stages, tmp_path, any_store)


async def gather_of_many_lengths():
    edge = gathering.FIRST_ROUND_BYTES
    for length in 0, *range(edge - 40, edge), 100_000:
        sent = ["", "n" * length, "short"]
        assert Ranks().gather(sent[dist.get_rank()]) == sent


async def test_ranks_exchange_values_of_any_length(job):
    await job.all(gather_of_many_lengths)


async def gather_with_code_from_rank_1(trace):
    class Code:
        def __reduce__(self):
            return open, (str(trace), "w")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(gathering, "_encode", lambda value: pickle.dumps(Code()))
        with pytest.raises(pickle.UnpicklingError, match="open is not plain data"):
            Ranks().gather(None)


async def test_no_code_arrives_by_the_process_group(job, tmp_path):
    await job.all(gather_with_code_from_rank_1, tmp_path / "trace")
    assert not (tmp_path / "trace").exists()
