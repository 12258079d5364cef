"""Loading checkpoints that other tools wrote: Hugging Face folders, `torch.save` files and DCP."""

import json
import subprocess
import sys
from argparse import Namespace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import Shard

import meshstore as ts
from support.checkpoints import (
    FORMAT_1,
    INDEX,
    WEIGHTS,
    assert_identical,
    flip_bit,
    in_name_order,
    loaded,
    write_series,
)
from support.oracle import loads_old_format_safely, numbered, place

__all__ = ["loaded"]  # a fixture


async def test_hugging_face_directories(loaded, tmp_path, monkeypatch):
    folder = tmp_path / "my model [v2]"
    write_series(folder)
    for name in "._model-00001-of-00002.safetensors", "training_args.bin", "config.json":
        (folder / name).write_text("stray")
    save_file({"a.bias": torch.ones(5)}, folder / "consolidated.safetensors")
    index = folder / INDEX
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for path in folder, f"{folder}/", f"~/{folder.name}", ".", index:
        assert_identical(await loaded(path), WEIGHTS)
    index.unlink()
    assert_identical(await loaded(folder), WEIGHTS)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model-00002-of-00002"):
        await loaded(folder)


async def test_a_series_without_an_index_may_count_from_zero(loaded, tmp_path):
    state = {f"layer.{number}": numbered((number + 1,)) for number in range(3)}
    for number, name in enumerate(state):
        save_file({name: state[name]}, tmp_path / f"model-{number:05}-of-00002.safetensors")
    assert_identical(await loaded(tmp_path), state)


async def test_a_hub_cache(loaded, tmp_path):
    write_series(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "0a1b"
    snapshot.mkdir(parents=True)
    for at, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{at}")
        file.rename(file.with_name(str(at)))
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("0a1b")
    for path in snapshot, tmp_path:
        assert_identical(await loaded(path), WEIGHTS)
    assert list(await loaded(tmp_path / "blobs" / "0")) == ["a.bias"]


async def test_one_file_beside_a_stale_index(loaded, tmp_path):
    write_series(tmp_path, write=lambda *ignored: None)
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    for path in tmp_path, tmp_path / "model.safetensors":
        assert_identical(await loaded(path), {"w": torch.ones(2)})


async def test_two_series_without_an_index_are_refused(loaded, tmp_path):
    write_series(tmp_path)
    (tmp_path / INDEX).unlink()
    save_file(WEIGHTS, tmp_path / "model-00001-of-00001.safetensors")
    with pytest.raises(ts.CheckpointError, match="different saves"):
        await loaded(tmp_path)


async def test_pytorch_model_bin(loaded, tmp_path):
    index = "pytorch_model.bin.index.json"
    write_series(tmp_path, torch.save, "pytorch_model-{:05}-of-00002.bin", index)
    for path in tmp_path, tmp_path / index:
        assert_identical(await loaded(path), WEIGHTS)


@pytest.mark.parametrize("is_zip", [True, False])
async def test_torch_save_views_and_ties(loaded, tmp_path, is_zip):
    base, file = numbered((6, 4)), tmp_path / "last.ckpt"
    views = {"w": base, "tie": base, "t": base.T, "cut": base[2:, 1], "wide": base[0].expand(3, 4)}
    views["conjugate"] = torch.tensor([1 + 2j]).conj()
    state = views | {"parameter": torch.nn.Parameter(-base)}
    torch.save(state, file, _use_new_zipfile_serialization=is_zip)
    expected = {name: each.detach().resolve_conj().contiguous() for name, each in state.items()}
    if needs_pickle := not is_zip and not loads_old_format_safely():
        with pytest.raises(ts.CheckpointError, match=r"old format.*allow_pickle"):
            await loaded(file)
    assert_identical(await loaded(file, allow_pickle=needs_pickle), expected)


@pytest.mark.skipif(not loads_old_format_safely(), reason="this torch needs a full pickle for it")
async def test_arrays_that_numpy_1_pickled(loaded, tmp_path):
    state, file = {"rng": np.random.get_state(), "best": np.float64(0.5)}, tmp_path / "rng.pth"
    torch.save(state, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert_identical(await loaded(file), state)


async def test_torch_save_with_a_class_takes_allow_pickle(loaded, tmp_path):
    state, file = {"w": torch.ones(2), "rate": Fraction(1, 10)}, tmp_path / "last.pt"
    torch.save(state, file)
    with pytest.raises(ts.CheckpointError, match=r"last\.pt.*fractions\.Fraction.*allow_pickle"):
        await loaded(file)
    assert_identical(await loaded(file, allow_pickle=True), state)


async def test_torch_save_with_arguments_needs_no_pickle(loaded, tmp_path, any_store, key):
    args = Namespace(lr=0.1, dtype=torch.bfloat16, data=Namespace(a=[1]), model=SimpleNamespace())
    state = {"w": torch.ones(2), "args": args}
    torch.save(state, tmp_path / "last.pt")
    assert_identical(await loaded(tmp_path / "last.pt"), state)
    await ts.save(key, tmp_path / "ours", store_name=any_store)
    assert_identical(await loaded(tmp_path / "ours"), state)


def sharded_state(shard):
    return {
        "rows": shard(numbered((2100, 2101)), 0),
        "columns": shard(numbered((4, 8, 3), torch.bfloat16), 1),
        "few": shard(numbered((2, 3)), 0),
        "scalar": torch.tensor(3),
    }


def nested(model):
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["rows"]}]
    return {"model": model, "optim": {"groups": groups}, "list": [torch.ones(1), 2], "none": None}


async def save_with_torch(folder):
    state = sharded_state(lambda full, dim: place(full, (3,), [Shard(dim)]))
    dcp.save(nested(state), checkpoint_id=folder / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "sharded"), save_distributed=True)
    dcp.save(state, storage_writer=writer)


async def test_what_three_ranks_of_torch_save(loaded, ranks, tmp_path):
    async with ranks.gloo():
        await ranks.all(save_with_torch, tmp_path)
    whole = sharded_state(lambda full, dim: full)
    assert_identical(in_name_order(await loaded(tmp_path / "dcp")), in_name_order(nested(whole)))
    assert_identical(in_name_order(await loaded(tmp_path / "sharded")), in_name_order(whole))

    flip_bit(tmp_path / "dcp" / "__1_0.distcp", 1 << 20)
    with pytest.raises(ts.CheckpointError, match="__1_0"):
        await loaded(tmp_path / "dcp")
    (tmp_path / "dcp" / "__2_0.distcp").unlink()
    with pytest.raises(ts.CheckpointNotFoundError, match="__2_0"):
        await loaded(tmp_path / "dcp")

    second = tmp_path / "sharded" / "shard-00002-model-00001-of-00001.safetensors"
    stale = second.with_name("shard-00002-model-00001-of-00002.safetensors")
    stale.hardlink_to(second)
    with pytest.raises(ts.CheckpointError, match="different saves"):
        await loaded(tmp_path / "sharded")
    stale.unlink(), second.unlink()
    with pytest.raises(ts.CheckpointNotFoundError, match="shard-00002"):
        await loaded(tmp_path / "sharded")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nothing", "nothing is missing"),
        (".", "holds no checkpoint"),
        ("", "is not a valid path"),
        ("ftp://bucket/model", "cannot open a URL"),
        (None, "must be a str or a Path"),
    ],
)
async def test_what_is_no_checkpoint(loaded, tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.StoreError, match=message):
        await loaded(path)


def test_our_files_are_read_without_torch():
    command = [sys.executable, "-Ximporttime", "-m", "meshstore", "inspect", FORMAT_1, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    first = json.loads(done.stdout)["entries"][0]
    assert (first["name"], first["dtype"], first["shape"]) == ("model.embed", "bfloat16", [2, 3])
    assert " torch\n" not in done.stderr
