"""`Checkpointer` on gloo ranks that are Monarch actors: meshes, stages, and shared failures."""

import os
import shutil
import warnings
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import meshstore
import meshstore.sync as ts
from meshstore._jobs.checkpoints import restoring
from support.runs import stage_state

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
async def job(ranks):
    async with ranks.gloo():
        yield ranks


@pytest.fixture(params=["memory", "disk"])
def between(request, any_store):
    """What happens to the store between a save and a restore."""

    async def forget():
        if request.param == "disk":
            keys = await meshstore.keys(store_name=any_store)
            await meshstore.delete_batch(keys, store_name=any_store)

    return forget


def whole(value):
    return tree_map_only(DTensor, DTensor.full_tensor, value)


def by_name(model, optimizer):
    """As torch sees them: each parameter with its state and its rate."""
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    found = {n: [p, optimizer.state.get(p, {}), rates[p]] for n, p in model.named_parameters()}
    return tree_map_only(torch.Tensor, torch.Tensor.detach, whole(found))


def step(model, optimizer):
    for name, parameter in model.named_parameters():
        parameter.grad = None if "bias" in name else parameter.detach().sin()
    optimizer.step()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


async def on_mesh(folder, store, how):
    """Saves under FSDP2 on ranks 0 and 1, or restores in another way."""
    pair = dist.new_group([0, 1])
    if how == "save" and dist.get_rank() == 2:
        return None
    torch.manual_seed(len(how))
    model = nn.Sequential(nn.Linear(5, 9), nn.Linear(9, 7))
    if how == "save":
        fully_shard(model, mesh=DeviceMesh.from_group(pair, "cpu"))
    elif how == "tensor parallel":
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallelize_module(model, DeviceMesh("cpu", [0, 1, 2]), plan)
    optimizer = torch.optim.AdamW(model.parameters())
    wrapped = nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
    state = {
        "model": wrapped,
        "optimizer": optimizer,
        "data": ts.PerRank(f"{how} {dist.get_rank()}"),
    }
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        ts.Checkpointer(folder, store_name=store, group=pair if how == "save" else None) as steps,
    ):
        if how == "save":
            step(model, optimizer)
            steps.save(1, state)
        else:
            if how == "tensor parallel":
                with pytest.raises(ValueError, match="an optimizer that has not stepped"):
                    steps.restore({"model": model, "optimizer": optimizer.state_dict()})
            assert steps.restore(state) == 1
    step(model, optimizer)
    return by_name(model, optimizer), state["data"].value, [str(each.message) for each in seen]


async def test_an_optimizer_resumes_on_another_mesh_though_some_parameters_have_no_state(
    job, tmp_path, any_store, between
):
    (expected, _, warned), *_ = await job.all(on_mesh, tmp_path, any_store, "save")
    assert warned == [] and expected["0.bias"][1] == {} != expected["0.weight"][1]
    await between()
    for how in ("tensor parallel", "ddp"):
        results = await job.all(on_mesh, tmp_path, any_store, how)
        assert [data for _, data, _ in results] == ["save 0", "save 1", f"{how} 2"]
        for found, _, [warning] in results:
            assert_same(found, expected)
            assert "['data'], ranks [2] got nothing" in warning


class Wrapper:
    """A `Stateful` of the user's own around a stage, as training frameworks have."""

    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict

    def state_dict(self): ...

    def load_state_dict(self, state): ...


async def as_stage(folder, store, splits, is_saving):
    group = dist.new_group(range(len(splits)))
    if dist.get_rank() >= len(splits):
        return {}, []
    torch.manual_seed(dist.get_rank() + 10 * is_saving)
    own = splits[dist.get_rank()]
    model, average = (nn.Sequential(OrderedDict((n, nn.Linear(3, 3)) for n in own)) for _ in "12")
    groups = [
        {"params": model.get_submodule(n).parameters(), "lr": ord(n) / 1000 * is_saving}
        for n in own
    ]
    optimizer = torch.optim.AdamW(groups)
    state = {"model": model, "optimizer": optimizer, "average": Wrapper(average), "step": 1}
    state["random"] = ts.PerRank(torch.default_generator)
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        ts.Checkpointer(folder, store_name=store, group=group) as steps,
    ):
        if is_saving:
            if own != "d":  # one stage has no state at all
                step(model, optimizer)
            steps.save(1, state)
        else:
            steps.restore(state)
    averages = {f"average {name}": each for name, each in average.state_dict().items()}
    return by_name(model, optimizer) | averages, [str(each.message) for each in seen]


async def test_pipeline_stages_resume_with_other_cuts(job, tmp_path, any_store, between):
    def united(results):
        return {name: each for found, _ in results for name, each in found.items()}

    saved = await job.all(as_stage, tmp_path, any_store, ["ab", "c", "d"], True)
    assert [warned for _, warned in saved] == [[]] * 3
    await between()
    for splits in (["a", "bcd"], ["abcd"], ["d", "a", "bc"]):
        results = await job.all(as_stage, tmp_path, any_store, splits, False)
        assert_same(united(results), united(saved))
        unused = f"what ranks [{'1-2' if len(splits) == 1 else 2}] saved went unused"
        assert [unused in text for text in results[0][1]] == [True] * (len(splits) < 3)


async def save_replicas(folder, store):
    state = {
        "weights": {"w": torch.arange(100_000.0)},
        "pair": (torch.ones(2), {"t": torch.ones(1)}),
    }
    with ts.Checkpointer(folder, store_name=store) as steps:
        steps.save(1, state)
        blank = tree_map_only(torch.Tensor, torch.zeros_like, state)
        steps.restore(blank)
    assert_same(blank, state)


async def test_replicas_take_the_room_of_one(job, tmp_path, any_store):
    await job.all(save_replicas, tmp_path, any_store)
    assert 400_000 < (await meshstore.usage(store_name=any_store)).used_bytes < 500_000


class Broken:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if dist.get_rank() == 2:
            raise OverflowError("only here")


async def fail_in_turn(folder, store):
    """Each failure starts on one rank. Returns the messages that this rank got."""
    rank, errors = dist.get_rank(), []

    def attempt(call, *args):
        with pytest.raises(Exception) as caught:
            call(*args)
        errors.append(str(caught.value))

    state = {"w": torch.ones(2), "broken": Broken()}
    with ts.Checkpointer(folder, store_name=store) as steps:
        attempt(steps.save, 1 + (rank == 2), state)
        attempt(steps.save, 1, {"w": torch.ones(2, device="meta" if rank == 1 else "cpu")})
        steps.save(2, state)
        attempt(steps.wait)
        steps.save(3, state)
        steps.wait()
        ts.delete_batch(ts.keys(store_name=store), store_name=store)
        attempt(steps.restore, {"w": torch.ones(3 if rank == 1 else 2)})
        attempt(steps.restore, state)
        assert steps.restore({"w": torch.ones(2)}) == 3
    return errors


async def test_a_failure_on_one_rank_is_raised_on_all(job, tmp_path, any_store):
    (tmp_path / "step-2").write_text("in the way")
    causes = ["the same step", "meta", "step 2 could not be written", "has shape (2,)", "only here"]
    for errors in await job.all(fail_in_turn, tmp_path, any_store):
        assert [
            cause for cause, text in zip(causes, errors, strict=True) if cause not in text
        ] == []


async def restore_from_folders_that_differ(folder, store):
    """As from a folder of the same name on each host's own disk."""
    own = folder / str(dist.get_rank())
    for rank in range(3):
        with ts.Checkpointer(folder / str(rank) / "run", store_name=store) as steps:
            steps.save(1, {"w": torch.full((2,), rank)})
    ts.delete_batch(ts.keys(store_name=store), store_name=store)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(own)
        patch.setattr(restoring, "MAX_DIRECT_READERS", 3)
        refusal = pytest.raises(ts.CheckpointError, match="the ranks see different checkpoints")
        with ts.Checkpointer("run", store_name=store) as steps, refusal:
            steps.restore({"w": torch.zeros(2, dtype=torch.int64)})


async def test_ranks_never_restore_from_different_files(job, tmp_path, any_store):
    await job.all(restore_from_folders_that_differ, tmp_path, any_store)


async def roll_back_lists_that_have_grown(folder, store):
    rank = dist.get_rank()
    saved = [torch.tensor([rank, index]) for index in range(max(rank, 1))]
    with ts.Checkpointer(folder, store_name=store) as steps:
        steps.save(1, {"replay": saved})
        with pytest.raises(ts.MismatchError, match=r"lacks .*replay\.1"):
            steps.restore({"replay": [torch.tensor([9, 9]) for _ in range(2)]})
        state = {"replay": [torch.zeros_like(tensor) for tensor in saved]}
        steps.restore(state)
    assert_close(state["replay"], saved)


async def test_a_rank_gets_no_items_of_another_ranks_longer_list(job, tmp_path, any_store):
    await job.all(roll_back_lists_that_have_grown, tmp_path, any_store)


async def through_stores(folder, small_store):
    """Saves through a store that the actors start, and restores through one that is too small."""
    mesh = DeviceMesh("cpu", [0, 1, 2])
    table = torch.randn(3001, 3000, generator=torch.Generator().manual_seed(0))
    rows, columns = (
        distribute_tensor(each, mesh, [Shard(dim)], src_data_rank=None)
        for dim, each in enumerate([table, torch.zeros_like(table)])
    )
    with ts.Checkpointer(folder) as steps:
        steps.save(1, {"table": rows})
    with ts.Checkpointer(folder, store_name=small_store) as steps:
        steps.restore({"table": columns})
    assert_same(columns.to_local(), table.chunk(3, dim=1)[dist.get_rank()])


async def test_actors_start_a_store_and_restore_one_tensor_of_four_times_the_capacity(
    job, tmp_path, new_store
):
    small = await new_store(2, capacity="4MiB")
    await job.all(through_stores, tmp_path, small)
    assert (
        sum(each.written_bytes for each in (await meshstore.usage(store_name=small)).volumes) < 37e6
    )
    with pytest.raises(ts.UnavailableError) as caught:
        await meshstore.keys(store_name="no such store")
    assert "checkpoints-" not in str(caught.value)  # it lists those that run


async def through_a_small_store(folder, store):
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [0, 1, 2])
    table = torch.randn(1501, 2000, generator=torch.Generator().manual_seed(0))

    def state(values, dim, own):
        return {
            "table": distribute_tensor(values, mesh, [Shard(dim)], src_data_rank=None),
            "sum": distribute_tensor(values[:2].round(), mesh, [Partial()], src_data_rank=None),
            "own": [torch.full((3,), own), own],
            "scalar": values[0, 0].clone(),
        }

    with ts.Checkpointer(folder, store_name=store) as checkpoints:
        with pytest.warns(RuntimeWarning, match="no room for one step"):
            checkpoints.save(1, state(table, 1, rank))
        assert checkpoints.steps() == [1]
        with patch.object(restoring, "host", SimpleNamespace(domain=lambda: f"host {rank}")):
            checkpoints.restore(into := state(torch.zeros_like(table), 0, -1))
    assert_close(into["table"].full_tensor(), table, rtol=0, atol=0)
    assert_close(into["sum"].full_tensor(), table[:2].round())
    assert into["own"][0].tolist() == [into["own"][1]] * 3 == [rank] * 3
    assert into["scalar"] == table[0, 0]


async def test_a_step_that_does_not_fit_the_store_is_saved_all_the_same(job, tmp_path, new_store):
    await job.all(through_a_small_store, tmp_path, small := await new_store(2, capacity="4MiB"))
    assert ts.keys(store_name=small) == []


async def resume_and_go_on(folder, store, has_unmarked):
    pair, rank = dist.new_group([0, 1]), dist.get_rank()
    if rank == 2:
        return
    expected = stage_state(rank, True, has_unmarked)
    for step in 5, 6:
        state = stage_state(rank, False, has_unmarked)
        table = state["table"][2**63]
        with ts.Checkpointer(folder, store_name=store, group=pair, keep=1) as checkpoints:
            assert checkpoints.restore(state) == step
            checkpoints.save(step + 1, state)
        assert state["position"].value == rank + 1 and table.all()
        for name in state.keys() - {"position", "table"}:
            assert repr(state[name].state_dict()) == repr(expected[name].state_dict())


@pytest.mark.parametrize("run", ["run-without-facts", "run-with-facts"])
async def test_the_runs_that_releases_wrote_restore_and_go_on(job, tmp_path, any_store, run):
    shutil.copytree(FIXTURES / run, tmp_path / "run")
    await job.all(resume_and_go_on, tmp_path / "run", any_store, run == "run-with-facts")
    assert os.listdir(tmp_path / "run") == ["step-7"]
