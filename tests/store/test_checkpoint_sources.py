"""Checkpoints that others wrote, as people have them; and the commands that read them."""

import json
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from test_checkpoint_saving import FORMAT_1, assert_identical, by_safetensors, flip_bit
from torch.distributed.tensor import Shard

import meshstore as ts
from meshstore._cli.app import main
from support.oracle import loads_old_format_safely, numbered, place

INDEX = "model.safetensors.index.json"
WEIGHTS = {"a.bias": numbered((5,), torch.bfloat16), "é.weight": numbered((7, 5))}


@pytest.fixture
def loaded(any_store, key):
    async def load(path, **options):
        await ts.load(path, key, store_name=any_store, **options)
        return await ts.get(key, store_name=any_store)

    return load


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["meshstore", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def write_series(folder, write=save_file, pattern="model-{:05}-of-00002.safetensors", index=INDEX):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {name: pattern.format(at) for at, name in enumerate(WEIGHTS, 1)}
    for name, file in weight_map.items():
        write({name: WEIGHTS[name]}, folder / file)
    text = json.dumps({"weight_map": weight_map}, indent=2, ensure_ascii=False)
    (folder / index).write_text(text, encoding="utf-8")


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
    state, file = {"w": torch.ones(2), "args": Namespace(lr=0.1)}, tmp_path / "last.pt"
    torch.save(state, file)
    with pytest.raises(ts.CheckpointError, match=r"last\.pt.*argparse\.Namespace.*allow_pickle"):
        await loaded(file)
    assert_identical(await loaded(file, allow_pickle=True), state)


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


def in_name_order(value):
    if isinstance(value, dict):
        return {name: in_name_order(value[name]) for name in sorted(value)}
    return list(map(in_name_order, value)) if isinstance(value, list) else value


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


@pytest.mark.parametrize("path", ["nothing", ".", "", "ftp://bucket/model", None])
async def test_what_is_no_checkpoint(loaded, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.StoreError, match=r"is missing|holds no checkpoint|no path|must be"):
        await loaded(path)


def test_convert_verify_and_diff(command, tmp_path):
    source, ours = tmp_path / "dcp", tmp_path / "ours"
    dcp.save({"model": WEIGHTS, "step": 3}, checkpoint_id=source, no_dist=True)
    assert command("convert", source, ours)[0] == 0
    assert_identical(
        in_name_order(by_safetensors(ours)), {f"model.{n}": t for n, t in WEIGHTS.items()}
    )
    assert command("diff", source, ours) == (0, "The checkpoints are equal.\n")
    assert json.loads(command("verify", ours, "--json")[1])["ok"]
    assert command("convert", ours, source)[0] == 1

    flip_bit(ours / "model-00001-of-00001.safetensors", -1)
    for arguments in ("verify", ours), ("convert", ours, tmp_path / "copy"):
        code, text = command(*arguments)
        assert code == 1 and "model.a.bias" in text and "model-00001-of-00001" in text
    assert not (tmp_path / "copy").exists()
    assert '"ok": false' in command("verify", ours, "--json")[1]
    assert command("diff", ours, tmp_path / "copy")[0] == 2
    code, text = command("diff", source, ours, "--json")
    found = json.loads(text)["differences"]
    assert (code, [each["name"] for each in found]) == (1, ["model.a.bias"])


def test_diff_tells_how_entries_differ(command, tmp_path):
    torch.save({"shape": torch.ones(2), "step": 1, "a": 0, "same": 1.5}, tmp_path / "a.pt")
    torch.save({"shape": torch.ones(3), "step": 2, "b": 0, "same": 1.5}, tmp_path / "b.pt")
    code, text = command("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--json")
    assert code == 1
    assert {each["name"]: each["difference"] for each in json.loads(text)["differences"]} == {
        "shape": "float32 [2] in A, float32 [3] in B",
        "step": "1 in A, 2 in B",
        "a": "only in A",
        "b": "only in B",
    }


def test_inspect(command, tmp_path):
    assert "tied to model.embed" in command("inspect", FORMAT_1)[1]
    save_file({"[red]\x1b[2J": torch.ones(2)}, tmp_path / "odd.safetensors")
    code, text = command("inspect", tmp_path / "odd.safetensors")
    assert code == 0 and r"[red]\x1b[2J" in text
    assert "no checksums" in command("verify", tmp_path / "odd.safetensors")[1]


@pytest.mark.parametrize("has_crcs", [True, False])
def test_verify_says_whether_it_had_checksums_to_go_by(command, tmp_path, has_crcs):
    torch.serialization.set_crc32_options(has_crcs)
    try:
        torch.save(WEIGHTS, tmp_path / "zip")
        torch.save(WEIGHTS, tmp_path / "old", _use_new_zipfile_serialization=False)
        dcp.save(WEIGHTS, checkpoint_id=tmp_path / "dcp", no_dist=True)
    finally:
        torch.serialization.set_crc32_options(True)
    for name, expected in {"zip": has_crcs, "old": False, "dcp": has_crcs}.items():
        trust = ["--allow-pickle"] * (name == "old" and not loads_old_format_safely())
        found = json.loads(command("verify", tmp_path / name, "--json", *trust)[1])
        assert (found["ok"], found["has_checksums"]) == (True, expected)


def test_our_files_are_read_without_torch():
    command = [sys.executable, "-Ximporttime", "-m", "meshstore", "inspect", FORMAT_1, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    first = json.loads(done.stdout)["entries"][0]
    assert (first["name"], first["dtype"], first["shape"]) == ("model.embed", "bfloat16", [2, 3])
    assert " torch\n" not in done.stderr
