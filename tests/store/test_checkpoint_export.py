"""`entry=` and `dtype=`: from a training state to a folder that transformers opens."""

import asyncio
import json
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp

import meshstore as ts
import meshstore.sync as blocking
from support.checkpoints import (
    MIB,
    assert_identical,
    assert_opens_as,
    by_safetensors,
    command,
    flip_bit,
    in_name_order,
    put_sharded,
    tiny_llama,
)

__all__ = ["command"]  # a fixture


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("way", ["save", "convert", "convert from DCP"])
async def test_an_export_opens_in_transformers(any_store, key, tmp_path, command, way):
    model, step, folder = tiny_llama(), tmp_path / "step-8", tmp_path / "hf"
    # As torch.compile and activation checkpointing name them.
    weights = {
        "_orig_mod." + name.replace("layers.1.", "layers.1._checkpoint_wrapped_module."): tensor
        for name, tensor in model.state_dict().items()
    }
    state = {"model": weights, "optimizer": {"exp_avg": torch.ones(3)}, "rate": Fraction(1, 3)}
    model.config.save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text("of the weights that were not downloaded")
    await ts.put_state_dict(state, key, any_store)
    if way == "save":
        await ts.save(key, folder, entry="model", dtype=torch.bfloat16, store_name=any_store)
    else:
        if way == "convert":
            await ts.save(key, step, allow_pickle=True, store_name=any_store)
        else:
            dcp.save(state, checkpoint_id=step, no_dist=True)
        words = "convert", step, f"{folder}/", "--entry", "model", "--dtype", "bfloat16"
        code, text = await asyncio.to_thread(command, *words)
        assert code == 0, text
    assert_opens_as(folder, model, torch.bfloat16)
    assert (folder / "model.safetensors.index.json.stale").exists()
    await ts.load(folder, key, store_name=any_store)
    assert set(await ts.get_state_dict(key, store_name=any_store)) == set(weights)


@pytest.mark.parametrize("theirs", ["model.safetensors", "pytorch_model.bin", "logs/run.txt"])
async def test_a_config_does_not_open_any_folder_to_a_save(any_store, key, tmp_path, theirs):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("weights")
    await ts.put_state_dict({"w": torch.ones(1)}, key, any_store)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ts.CheckpointError, match="exists and is not a checkpoint"):
        await ts.save(key, tmp_path, store_name=any_store)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("own", "dtype"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float64)]
)
async def test_a_cast_gives_what_torch_gives(any_store, key, tmp_path, command, own, dtype):
    state = {"large": torch.randn(2 * 1501, 3001 if own.itemsize == 4 else 801).to(own)}
    await put_sharded(state, key, any_store, "columns")
    await ts.save(key, tmp_path / "plain", store_name=any_store)
    done, expected = [], {"large": state["large"].to(dtype)}
    await ts.save(key, tmp_path / "saved", dtype=dtype, store_name=any_store, progress=done.append)
    assert sum(done) == expected["large"].nbytes > 16 * MIB
    words = "convert", tmp_path / "plain", tmp_path / "converted", "--dtype", str(dtype), "--json"
    assert json.loads((await asyncio.to_thread(command, *words))[1])["nbytes"] == sum(done)
    for name in "saved", "converted":
        assert_identical(by_safetensors(tmp_path / name), expected)

    flip_bit(tmp_path / "plain" / "model-00001-of-00001.safetensors", -MIB)
    code, text = await asyncio.to_thread(command, *words)
    assert code == 1 and "is damaged" in text
    assert_identical(by_safetensors(tmp_path / "converted"), expected)


async def test_what_a_cast_leaves_alone_and_what_it_refuses(any_store, key, tmp_path):
    kept = {
        "ids": torch.arange(3),
        "q.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "q.weight_scale": torch.full((2,), 1.001),
        "nf4.weight": torch.ones(2, 1, dtype=torch.uint8),  # as bitsandbytes names them
        "nf4.weight.absmax": torch.full((2,), 1.001),
        "router.expert_bias": torch.full((2,), 1.0001),
        "step": torch.tensor(2049.0),
    }
    cast = {
        "empty": torch.ones(0, 2),
        "norm.scale": torch.ones(2),
    }
    cast["mask"] = torch.tensor([float("-inf"), float("nan")])
    await ts.put_state_dict(kept | cast, key, any_store)
    await ts.save(key, tmp_path, dtype="float16", store_name=any_store)
    await ts.put_state_dict({"huge": torch.tensor([1e6, 1.0])}, key, any_store)
    with pytest.raises(ts.CheckpointError, match="'huge' has values that are too large"):
        await ts.save(key, tmp_path, dtype="float16", store_name=any_store)
    expected = kept | {name: tensor.half() for name, tensor in cast.items()}
    assert_identical(in_name_order(by_safetensors(tmp_path)), in_name_order(expected))


async def test_an_entry_keeps_the_codes_of_its_wrappers(any_store, key, tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    saved, found = (OptimState8bit.zeros((2, 256), signed=True) for _ in range(2))
    # Encoding these values again would use the largest code, and so give other codes.
    saved.codes.copy_(torch.arange(512).view(2, 256) % 50 + 150)
    saved.scale.fill_(3)
    await ts.put_state_dict({"other": ONE, "optimizer": {"exp_avg": saved}}, key, any_store)
    await ts.save(key, tmp_path / "all", store_name=any_store)
    await ts.load(tmp_path / "all", key, entry="optimizer", store_name=any_store)
    await ts.get_state_dict(key, {"exp_avg": found}, store_name=any_store)
    assert_identical([found.codes, found.scale], [saved.codes, saved.scale])

    await ts.save(key, tmp_path / "plain", store_name=any_store)
    await ts.save(key, tmp_path / "cast", dtype="bfloat16", store_name=any_store)
    assert_identical(by_safetensors(tmp_path / "cast"), {"exp_avg": saved.dequantize().bfloat16()})
    assert len(by_safetensors(tmp_path / "plain")) > 1


ONE, TWO = torch.ones(1), torch.full((2,), 2.0)
NESTED = {"a": {"b": [ONE, {"c": TWO}], "n": 3}, "flat.x": ONE, "flat.y": {"z": TWO}, "a.n": 4}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("a", NESTED["a"]),
        ("a.b", NESTED["a"]["b"]),
        (("a", "b", 1, "c"), TWO),
        (("a", "n"), 3),
        ("flat", {"x": ONE, "y": {"z": TWO}}),
        ("a.n", ts.InvalidValueError("ambiguous")),
        ("fla", ts.NotFoundError("has no entry 'fla'. It has 'a', 'flat'")),
        ("", ts.NotFoundError("has no entry ''")),
        (1.5, ts.InvalidTypeError("dotted name or a tuple")),
    ],
)
async def test_an_entry_is_a_value_of_its_own(any_store, key, tmp_path, entry, expected):
    async def by_save():
        await ts.save(key, tmp_path / "part", entry=entry, store_name=any_store)
        await ts.load(tmp_path / "part", "part", store_name=any_store)

    await ts.put_state_dict(NESTED, key, any_store)
    if isinstance(expected, Exception):
        with pytest.raises(type(expected)):
            await ts.get(key, entry=entry, store_name=any_store)
    else:
        assert_identical(await ts.get(key, entry=entry, store_name=any_store), expected)
    await ts.save(key, tmp_path / "all", store_name=any_store)
    for call in (
        by_save,
        lambda: ts.load(tmp_path / "all", "part", entry=entry, store_name=any_store),
    ):
        if isinstance(expected, Exception):
            with pytest.raises(type(expected), match=str(expected)):
                await call()
            assert not (tmp_path / "part").exists() and not await ts.exists("part", any_store)
        else:
            await call()
            assert_identical(await ts.get("part", store_name=any_store), expected)


async def test_an_entry_is_never_half_a_model(any_store, key, tmp_path, command):
    weights = tiny_llama().state_dict()
    await ts.put_state_dict(weights, key, any_store)
    await ts.save(key, tmp_path / "ours", store_name=any_store)
    dcp.save(weights, checkpoint_id=tmp_path / "dcp", no_dist=True)
    refusal = r"'lm_head\.weight' lies beside them"
    with pytest.raises(ts.InvalidValueError, match=refusal):
        await ts.save(key, tmp_path / "half", entry="model", store_name=any_store)
    with pytest.raises(ts.InvalidValueError, match=refusal):
        await ts.get(key, entry="model", store_name=any_store)
    with pytest.raises(ts.InvalidValueError, match=refusal):
        await ts.load(tmp_path / "ours", "half", entry="model", store_name=any_store)
    words = "convert", tmp_path / "dcp", tmp_path / "half", "--entry", "model"
    code, text = await asyncio.to_thread(command, *words)
    assert code == 1 and "lm_head.weight" in text
    assert not (tmp_path / "half").exists()


def test_a_prefix_of_flat_names_fills_a_module_and_feeds_a_loader(any_store, key):
    model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    flat = {f"model._orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    blocking.put_state_dict(flat | {"optimizer.step": ONE}, key, any_store)
    blocking.get(key, other, entry="model", store_name=any_store)
    assert_identical(other.state_dict(), model.state_dict())
    with blocking.weights(key, entry="model", store_name=any_store) as weights:
        assert_identical({name: w.clone() for name, w in weights}, dict(model.state_dict()))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, "bf16", 16, torch.Size([1])])
async def test_a_dtype_that_is_none_of_ours(any_store, key, tmp_path, dtype):
    await ts.put(key, ONE, any_store)
    with pytest.raises(ts.StoreError, match="dtype must be"):
        await ts.save(key, tmp_path / "saved", dtype=dtype, store_name=any_store)
    assert not any(tmp_path.iterdir())


async def test_the_commands_on_a_store_take_them_too(any_store, key, tmp_path, command):
    async def run(*words):
        return (await asyncio.to_thread(command, *words, "--store", any_store))[0]

    await ts.put_state_dict(NESTED, key, any_store)
    assert await run("save", key, tmp_path, "--dtype", "int8") == 2
    assert await run("save", key, tmp_path, "--entry", "flat", "--dtype", "float16") == 0
    assert await run("load", tmp_path, key, "--entry", "y") == 0
    assert_identical(await ts.get_state_dict(key, store_name=any_store), {"z": TWO.half()})
