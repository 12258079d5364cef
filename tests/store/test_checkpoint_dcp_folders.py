"""DCP folders as torchao, older torch and Megatron leave them, with `dcp.load` as the judge."""

import asyncio
import copy
import dataclasses
import enum
import io
import json
import multiprocessing.util
import pickle
import sys
import types
import warnings
from argparse import Namespace
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import _async_process_executor, _version
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._pytree import tree_map_only

import meshstore as ts
from meshstore.dcp import StoreReader, StoreWriter
from support.checkpoints import assert_identical, by_safetensors, convert, in_name_order, loaded
from support.oracle import as_rank, make_mesh, numbered, place

__all__ = ["loaded"]  # a fixture


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WEIGHT = numbered((32, 16))

# multiprocessing cleans its folder up at exit, so that must not lie in the session's own.
multiprocessing.util.get_temp_dir()


class Wrapper(torch.Tensor):
    """Has its data in another tensor, and runs every op on that."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(args[0].inner)
        if op is torch.ops.aten.copy_.default:
            return cls.copy_out(*args[:2])
        return op(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))

    @staticmethod
    def copy_out(target, source):
        return target.copy_(source.inner)


class CopiesNothing(Wrapper):
    @staticmethod
    def copy_out(target, source):
        return target


class RefusesToCopy(Wrapper):
    @staticmethod
    def copy_out(target, source):
        raise NotImplementedError


def dcp_save(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)


def by_dcp_load(state, path):
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


both_formats = pytest.mark.parametrize("save", [dcp_save, torch.save])


@both_formats
async def test_torchao_float8_weights_load_their_values(loaded, tmp_path, save):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = torch.nn.Sequential(torch.nn.Linear(16, 32))
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    state = convert_to_float8_training(model, config=config).state_dict()
    assert type(state["0.weight"]).__name__ == "WeightWithDynamicFloat8CastTensor"
    save(dict(state), tmp_path / "source")
    with warnings.catch_warnings(action="error"):
        assert_identical(await loaded(tmp_path / "source"), expected)
    await asyncio.to_thread(convert, tmp_path / "source", tmp_path / "ours")
    assert_identical(in_name_order(by_safetensors(tmp_path / "ours")), in_name_order(expected))


async def test_torchao_8_bit_moments_load_as_dcp_fills_plain_tensors(loaded, tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    moment = OptimState8bit.zeros(WEIGHT.shape).copy_(WEIGHT.sin())
    dcp_save({"exp_avg": moment}, tmp_path)
    expected = by_dcp_load({"exp_avg": torch.zeros_like(WEIGHT)}, tmp_path)
    with pytest.warns(UserWarning, match="OptimState8bit.*without their codes and scales"):
        assert_identical(await loaded(tmp_path), expected)
    assert torch.equal(expected["exp_avg"], moment.dequantize())


@both_formats
async def test_a_wrapper_that_is_not_marked_safe_takes_allow_pickle(loaded, tmp_path, save):
    save({"w": Wrapper(WEIGHT)}, tmp_path / "source")
    with pytest.raises(ts.CheckpointError, match=r"source.*\.Wrapper.*allow_pickle=True"):
        await loaded(tmp_path / "source")
    assert_identical(await loaded(tmp_path / "source", allow_pickle=True), {"w": WEIGHT})


@both_formats
@pytest.mark.parametrize("kind", [CopiesNothing, RefusesToCopy])
async def test_a_wrapper_without_plain_values_is_named(any_store, key, tmp_path, save, kind):
    save({"w": kind(WEIGHT)}, tmp_path / "source")
    with (
        torch.serialization.safe_globals([kind]),
        pytest.raises(ts.CheckpointError, match=rf"'w'.*{kind.__name__}.*not supported"),
    ):
        await ts.load(tmp_path / "source", key, store_name=any_store)
    assert not await ts.exists(key, any_store)


@both_formats
async def test_a_missing_class_is_no_damage(loaded, tmp_path, monkeypatch, save):
    save({"w": Wrapper(WEIGHT)}, tmp_path / "source")
    monkeypatch.delattr(sys.modules[__name__], "Wrapper")
    with pytest.raises(ts.CheckpointError, match=r"cannot be unpickled here.*Wrapper.*Install"):
        await loaded(tmp_path / "source", allow_pickle=True)


async def test_a_dtensor_in_torch_save_loads_only_if_it_is_whole(loaded, tmp_path):
    for name, placement in {"whole": Replicate(), "shard": Shard(0), "term": Partial()}.items():
        with as_rank(0, 2):
            tensor = DTensor.from_local(WEIGHT, make_mesh((2,)), [placement])
            torch.save({"w": tensor}, tmp_path / name)
    assert_identical(await loaded(tmp_path / "whole"), {"w": WEIGHT})
    for name in "shard", "term":
        with pytest.raises(ts.CheckpointError, match="one rank's shard"):
            await loaded(tmp_path / name)


def trainer(steps, lr=1.0):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=lr)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 10], gamma=0.5)
    for _ in range(steps):
        optimizer.step()
        schedule.step()
    return {"optimizer": optimizer, "schedule": schedule}


def next_rates(state):
    rates = []
    for _ in range(3):
        state["optimizer"].step()
        state["schedule"].step()
        rates.append(state["optimizer"].param_groups[0]["lr"])
    return rates


async def test_int_keys_stay_as_dcp_spelled_them(loaded, any_store, key, tmp_path):
    dcp_save(trainer(1), tmp_path)
    assert (await loaded(tmp_path))["schedule"]["milestones"] == {"2": 1, "10": 1}
    resumed = trainer(0, lr=7.0)
    dcp.load(resumed, storage_reader=StoreReader(key, store_name=any_store))
    assert next_rates(resumed) == next_rates(by_dcp_load(trainer(0, 7.0), tmp_path)) == [0.5] * 3


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("milestones", [[2, 10], [5]])
async def test_a_get_restores_the_int_keys(any_store, key, tmp_path, is_live, milestones):
    def with_momentum(state):
        state["optimizer"].param_groups[0]["momentum"] = 0.9
        return state

    saved, resumed = with_momentum(trainer(1)), with_momentum(trainer(0, lr=7.0))
    saved["optimizer"].param_groups[0]["params"][0].grad = torch.full((3,), 4.0)
    saved["optimizer"].step()
    dcp_save(saved, tmp_path)
    await ts.load(tmp_path, key, store_name=any_store)
    resumed["schedule"].milestones = Counter(milestones)
    into = resumed if is_live else {name: each.state_dict() for name, each in resumed.items()}
    await ts.get_state_dict(key, into, store_name=any_store)
    for name, state in () if is_live else into.items():
        resumed[name].load_state_dict(state)
    assert resumed["schedule"].milestones == Counter([2, 10])
    [(weight, state)] = resumed["optimizer"].state.items()
    assert isinstance(weight, torch.Tensor) and state["momentum_buffer"].tolist() == [4] * 3
    assert next_rates(resumed) == [0.5] * 3


async def test_a_folder_of_torch_2_3(any_store, key, tmp_path, monkeypatch):
    def state_of(steps, lr):
        state = {name: each.state_dict() for name, each in trainer(steps, lr).items()}
        return state | {"groups": [{"lr": lr}], "weight": WEIGHT * steps}

    saved = state_of(1, 1.0)
    saved["optimizer"]["state"] = {"weight": {"momentum_buffer": torch.ones(3)}}
    with monkeypatch.context() as patch:
        patch.setattr(_version, "_derived_version", "2_3")  # how torch itself plays that release
        dcp_save(saved, tmp_path)
    listed = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert "optimizer.param_groups" in listed

    blank = state_of(0, 7.0)
    blank["optimizer"]["state"] = {"weight": {"momentum_buffer": torch.zeros(3)}}
    expected = by_dcp_load(copy.deepcopy(blank), tmp_path)
    expected["schedule"]["milestones"] = Counter([2, 10])  # dcp.load leaves these as text
    await ts.load(tmp_path, key, store_name=any_store)
    found = await ts.get_state_dict(key, blank, store_name=any_store)
    assert_identical(found, expected)
    assert found["optimizer"]["param_groups"][0]["lr"] == 1.0


def rank_state(shard, own):
    return {"w": shard(WEIGHT, 0), "v": shard(-WEIGHT, 1), "bias": torch.ones(2), "step": 5} | own


def save_without_collectives(folder, rank):
    owns = {"equal": {f"only_{rank}": rank}, "own": {"rng": torch.tensor([rank]), "seen": rank}}
    for name, own in owns.items():
        state = rank_state(lambda full, dim: place(full, (3,), [Shard(dim)]), own)
        dcp.save(state, checkpoint_id=folder / name, use_collectives=False)


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
async def test_a_save_without_collectives(loaded, tmp_path):
    for rank in range(3):
        with as_rank(rank, 3):
            save_without_collectives(tmp_path, rank)
    folder = tmp_path / "equal"
    expected = rank_state(lambda full, dim: full, {f"only_{rank}": rank for rank in range(3)})
    for path in folder, folder / "__1.metadata":
        with warnings.catch_warnings(action="error"):
            assert_identical(in_name_order(await loaded(path)), in_name_order(expected))

    with pytest.raises(ts.CheckpointError, match="different values of 'rng', 'seen'"):
        await loaded(tmp_path / "own")
    assert_identical(await loaded(tmp_path / "own", entry="bias"), expected["bias"])

    with pytest.raises(ts.CheckpointError, match="pass its directory"):
        await loaded(folder / "__1_0.distcp")
    (folder / "__2.metadata").unlink()
    with pytest.raises(ts.CheckpointNotFoundError, match=r"__2\.metadata"):
        await loaded(folder)
    (folder / "__2_0.distcp").unlink()
    with pytest.raises(ts.CheckpointError, match="Is a file missing"):
        await loaded(folder)


async def test_files_that_the_metadata_does_not_list_are_named(loaded, tmp_path):
    dcp_save({"w": WEIGHT}, tmp_path)
    (tmp_path / "__1_0.distcp").touch()  # a rank that had nothing to write
    (tmp_path / "__2_0.distcp").write_bytes((tmp_path / "__0_0.distcp").read_bytes())
    torch.save({"step": 3}, tmp_path / "train_state.pt")
    with pytest.warns(UserWarning, match=r"and not '__2_0\.distcp', 'train_state\.pt'\."):
        assert_identical(await loaded(tmp_path), {"w": WEIGHT})


@pytest.fixture
def megatron(tmp_path, monkeypatch):
    """A folder laid out as Megatron's `torch_dist`, and the module that its pickles name."""
    module = types.ModuleType("megatron_core")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def defined(kind):
        kind.__module__, kind.__qualname__ = module.__name__, kind.__name__
        setattr(module, kind.__name__, kind)
        return kind

    @defined
    class Mode(enum.Enum):
        DISABLED = 1

    @defined
    @dataclasses.dataclass
    class MCoreMetadata(dcp.Metadata):
        mcore_data: dict | None = None

    @defined
    @dataclasses.dataclass(frozen=True)
    class MCoreSavePlan(dcp.SavePlan):
        pass

    state = {
        "decoder.weight": WEIGHT,
        "decoder._extra_state/shard_0_1": [io.BytesIO(b"scales")],
        "rerun_state/shard_0_1": [{"mode": Mode.DISABLED}],
    }
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(state, checkpoint_id=tmp_path, planner=planner, no_dist=True)
    fields = vars(dcp.FileSystemReader(tmp_path).read_metadata())
    metadata = MCoreMetadata(**fields, mcore_data={"mode": Mode.DISABLED})
    metadata.all_local_plans = [MCoreSavePlan([])]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    common = {
        "args": Namespace(mode=Mode.DISABLED),
        "iteration": 700,
        "optimizer": {"param_groups": [{"lr": 0.25}], "mode": Mode.DISABLED},
    }
    torch.save(common, tmp_path / "common.pt")
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return module


@pytest.mark.parametrize("allow_pickle", [False, True])
async def test_megatron_without_its_classes(loaded, tmp_path, megatron, monkeypatch, allow_pickle):
    monkeypatch.delitem(sys.modules, megatron.__name__)
    with pytest.warns(UserWarning, match=r"'rerun_state/shard_0_1', 'args', 'optimizer\.mode'\."):
        found = await loaded(tmp_path, allow_pickle=allow_pickle)
    assert found.pop("decoder._extra_state/shard_0_1")[0].getvalue() == b"scales"
    optimizer = {"param_groups": [{"lr": 0.25}]}
    assert_identical(found, {"decoder.weight": WEIGHT, "iteration": 700, "optimizer": optimizer})


async def test_megatron_with_its_classes(loaded, tmp_path, megatron):
    with warnings.catch_warnings(action="error"):
        found = await loaded(tmp_path, allow_pickle=True)
    common = torch.load(tmp_path / "common.pt", weights_only=False)
    assert {name: found[name] for name in common} == common
    assert found["rerun_state/shard_0_1"] == [{"mode": megatron.Mode.DISABLED}]


async def test_common_pt_neither_replaces_an_entry_nor_goes_missing(loaded, tmp_path):
    dcp_save({"model": {"w": WEIGHT}}, tmp_path)
    torch.save({"model": {"w": 0, "version": 3}}, tmp_path / "common.pt")
    with pytest.raises(ts.CheckpointError, match=r"common\.pt and .* both have 'model\.w'"):
        await loaded(tmp_path)
    (tmp_path / "common.pt").write_bytes((tmp_path / "common.pt").read_bytes()[:99])
    with pytest.warns(UserWarning, match=r"common\.pt is not loaded.*damaged"):  # not Megatron's
        assert_identical(await loaded(tmp_path), {"model": {"w": WEIGHT}})
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    with pytest.raises(ts.CheckpointError, match=r"common\.pt is damaged"):
        await loaded(tmp_path)


class Cipher(StreamTransformExtension):
    registry_name = staticmethod(lambda: "cipher")
    from_descriptor = staticmethod(lambda version: Cipher())

    def get_descriptor(self):
        return "cipher/1"

    def transform_to(self, stream):
        return stream

    transform_from = transform_to


@pytest.mark.parametrize("what", ["cipher", "SAFETENSORS"])
async def test_other_encodings_are_named(loaded, tmp_path, what):
    options = {"serialization_format": SerializationFormat.SAFETENSORS}
    if what == "cipher":
        options = {"_extensions": [Cipher()]}
    dcp.save({"w": WEIGHT}, storage_writer=dcp.FileSystemWriter(tmp_path, **options), no_dist=True)
    with pytest.raises(ts.CheckpointError, match=rf"{what}.* is not supported"):
        await loaded(tmp_path)


async def test_async_save_from_a_process_of_its_own(any_store, key, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(_async_process_executor, "_CHECKPOINT_PROCESS", None)  # ends it afterwards
    writer = StoreWriter(key, store_name=any_store)
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        for step in 1, 2:
            state = {"w": WEIGHT * step, "step": step}
            kind = AsyncCheckpointerType.PROCESS
            dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind).result()
            found = await ts.get_state_dict(key, store_name=any_store, version=step)
            assert_identical(found, state)
    finally:
        dist.destroy_process_group()


def test_a_writer_can_be_pickled_before_its_store_runs():
    writer = pickle.loads(pickle.dumps(StoreWriter("key", store_name="not-yet")))
    with pytest.raises(dcp.CheckpointException, match="not-yet"):
        dcp.save({"w": WEIGHT}, storage_writer=writer)
