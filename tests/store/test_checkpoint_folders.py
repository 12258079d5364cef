"""Which files of a folder a load reads, and how it warns of the files that it leaves out."""

import json
import warnings

import pytest
import torch
from safetensors.torch import save_file

import meshstore as ts
from support.checkpoints import (
    INDEX,
    WEIGHTS,
    assert_identical,
    in_name_order,
    loaded,
    write_series,
)

__all__ = ["loaded"]  # a fixture


def write(state, file):
    file.parent.mkdir(exist_ok=True)
    (save_file if file.suffix == ".safetensors" else torch.save)(state, file)


def write_index(index, state, file):
    write(state, index.with_name(file))
    index.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(state, file)}))


@pytest.mark.parametrize(
    "files",
    [
        ["pytorch_model.bin", "adapter_model.safetensors"],
        ["pytorch_model.bin", "model.fp16.safetensors"],
        ["pytorch_model.bin", "pytorch_model.bin.index.json"],
        ["pytorch_model.bin.index.json", "adapter_model.safetensors"],
        ["model.safetensors", "pytorch_model.bin"],
        ["model.safetensors", INDEX],
        [INDEX, "pytorch_model.bin"],
        ["ema.safetensors", "model.safetensors"],
    ],
    ids="+".join,
)
async def test_what_transformers_would_load(loaded, tmp_path, files):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=5, num_hidden_layers=1, **sizes)
    config.save_pretrained(tmp_path)
    if files[0] == "ema.safetensors":
        fields = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(
            json.dumps(fields | {"transformers_weights": files[0]})
        )
    states = []
    for name in files:
        states.append(dict(LlamaModel(config).state_dict()))
        if name.endswith(".json"):
            stem, suffix = name.split(".")[:2]
            write_index(tmp_path / name, states[-1], f"{stem}-00001-of-00001.{suffix}")
        else:
            write(states[-1], tmp_path / name)
    expected = dict(LlamaModel.from_pretrained(tmp_path).state_dict())
    with pytest.warns(UserWarning, match=f"reading {files[0]}, and not '{files[1]}'"):
        assert_identical(in_name_order(await loaded(tmp_path)), in_name_order(expected))
    other = await loaded(tmp_path / files[1])  # as the warning advises
    assert_identical(in_name_order(other), in_name_order(states[1]))


@pytest.mark.parametrize(
    ("chosen", "other"),
    [
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"),
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.non_ema.safetensors"),
        ("unet.safetensors", "unet.fp16.safetensors"),
        ("unet-00001-of-00001.safetensors", "unet.fp16-00001-of-00001.safetensors"),
        ("unet-00001-of-00001.safetensors", "unet-00001-of-00001.fp16.safetensors"),
        ("consolidated.safetensors", "adapter_model.safetensors"),
        ("adapter_model.safetensors", "adapter_model.bin"),
        ("adapter_model.bin", "optimizer.pt"),
        ("model.fp16.safetensors", "rng_state.pth"),
        ("model.safetensors", "2_Dense/model.safetensors"),
    ],
)
async def test_the_file_with_no_variant_loads_and_the_rest_is_named(
    loaded, tmp_path, chosen, other
):
    write({"w": torch.ones(2)}, tmp_path / chosen)
    write({"w": torch.zeros(2, dtype=torch.float16)}, tmp_path / other)
    with pytest.warns(UserWarning, match=f"and not '{other.split('/')[0]}/?'"):
        assert_identical(await loaded(tmp_path), {"w": torch.ones(2)})


async def test_an_index_with_no_variant_comes_first(loaded, tmp_path):
    name = "diffusion_pytorch_model"
    plain, variant = (tmp_path / f"{name}.safetensors.index{v}.json" for v in ("", ".fp16"))
    write_index(plain, {"w": torch.ones(2)}, f"{name}-00001-of-00001.safetensors")
    write_index(variant, {"w": torch.zeros(2)}, f"{name}.fp16-00001-of-00001.safetensors")
    with pytest.warns(UserWarning, match=rf"and not '{variant.name}'"):
        assert_identical(await loaded(tmp_path), {"w": torch.ones(2)})
    assert_identical(await loaded(variant), {"w": torch.zeros(2)})


async def test_two_variants_are_not_chosen_between(loaded, tmp_path):
    for variant in "fp16", "bf16":
        write(WEIGHTS, tmp_path / f"model.{variant}.safetensors")
    with pytest.raises(ts.CheckpointError, match="Pass the one file"):
        await loaded(tmp_path)


async def test_an_ordinary_folder_gets_no_warning(loaded, tmp_path):
    write_series(tmp_path)
    (tmp_path / "logs").mkdir()
    for name in "config.json", "training_args.bin", "._a.safetensors", "tf_model.h5", "logs/0.txt":
        (tmp_path / name).write_text("other")
    with warnings.catch_warnings(action="error"):
        assert_identical(await loaded(tmp_path), WEIGHTS)


async def test_what_an_index_leaves_out_of_its_files_is_read_too(loaded, tmp_path):
    state = {"w": torch.ones(2), "_extra_state": {"scale": torch.ones(1), "recipe": "delayed"}}
    write_index(tmp_path / "pytorch_model.bin.index.json", state, "part.bin")
    torch.save(state | {"head": torch.zeros(2)}, tmp_path / "part.bin")
    assert_identical(await loaded(tmp_path), state | {"head": torch.zeros(2)})
