"""Which of a folder's files are read, and what is said of the others and of what we cannot read."""

import gzip
import json
import pickle
import warnings
import zipfile

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import save_file
from test_checkpoint_readers import read, with_header
from test_checkpoint_saving import assert_identical
from test_checkpoint_sources import INDEX, WEIGHTS, command, in_name_order, loaded, write_series

import meshstore as ts
from support.oracle import loads_old_format_safely

__all__ = ["command", "loaded"]  # fixtures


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


async def test_what_an_index_leaves_out_is_named(loaded, tmp_path):
    state = {"w": torch.ones(2), "_extra_state": {"scale": torch.ones(1), "recipe": "delayed"}}
    write_index(tmp_path / "pytorch_model.bin.index.json", state, "part.bin")
    torch.save(state | {"head": torch.zeros(2)}, tmp_path / "part.bin")
    with pytest.warns(UserWarning, match="does not list 'head'"):
        assert_identical(await loaded(tmp_path), state)


def test_the_commands_show_warnings(command, tmp_path):
    for name in "pytorch_model.bin", "adapter_model.safetensors":
        write(WEIGHTS, tmp_path / "model" / name)
    for name, *more in ["inspect"], ["verify"], ["convert", tmp_path / "ours"]:
        code, text = command(name, tmp_path / "model", *more)
        assert code == 0 and text.count("meshstore: warning:") == 1 and "adapter_model" in text
    text = command("verify", tmp_path / "model", "--json")[1]
    [warning] = json.JSONDecoder().raw_decode(text)[0]["warnings"]
    assert "adapter_model.safetensors" in warning


def valid_safetensors(dtype, shape, size):
    def make(file):
        field = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
        file.write_bytes(with_header({"w": field}, bytes(size)))
        safetensors.deserialize(file.read_bytes())

    return make


def compressed(file):
    torch.save(WEIGHTS, file)
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    torch.load(file)


def saved(make_value, **options):
    return lambda file: torch.save({"w": make_value()}, file, **options)


def too_deep():
    value = torch.ones(1)
    for _ in range(70):
        value = {"a": value}
    return value


def zarr_folder(folder):
    folder.mkdir()
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')


def quantized():
    return torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)


UNREADABLE = {
    "f6.safetensors": ("F6_E2M3", valid_safetensors("F6_E2M3", [4], 3)),
    "odd.safetensors": ("odd number", valid_safetensors("F4", [2, 3], 3)),
    "dims.safetensors": ("over 32 dims", valid_safetensors("U8", [1] * 33, 1)),
    "zip.safetensors": ("as torch.save writes", saved(lambda: 1)),
    "model.gguf": ("GGUF", lambda file: file.write_bytes(b"GGUF\3" + bytes(40))),
    "flax_model.msgpack": ("Flax", lambda file: file.write_bytes(b"\x81\xa1w\x01")),
    "a.npy": ("NumPy", lambda file: np.save(file, np.ones(2))),
    "a.npz": ("zip archive", lambda file: np.savez(file, w=np.ones(2))),
    "a.pt.gz": ("gzip", lambda file: file.write_bytes(gzip.compress(b"weights"))),
    "a.pkl": ("did not write", lambda file: file.write_bytes(pickle.dumps({"weights": [1.0]}))),
    "notes.txt": ("not supported", lambda file: file.write_text("no checkpoint")),
    "script.pt": ("TorchScript", lambda file: torch.jit.script(torch.nn.Linear(1, 1)).save(file)),
    "compressed.pt": ("compressed", compressed),
    "protocol.pt": ("protocol 4.*allow_pickle", saved(lambda: 1, pickle_protocol=4)),
    "objects.pt": ("object.*allow_pickle", saved(lambda: np.array([None]))),
    "sparse.pt": ("'w'.*sparse_coo", saved(lambda: torch.ones(2).to_sparse())),
    "meta.pt": ("'w'.*without data", saved(lambda: torch.ones(2, device="meta"))),
    "quantized.pt": ("'w'.*qint8", saved(quantized)),
    "deep.pt": ("64 deep", saved(too_deep)),
    "megatron": ("zarr", zarr_folder),
}


@pytest.mark.filterwarnings("ignore")  # of torch's deprecated formats
@pytest.mark.parametrize("name", UNREADABLE)
def test_a_valid_file_is_never_called_damaged(tmp_path, name):
    if name == "script.pt" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch cannot write TorchScript")
    cause, make = UNREADABLE[name]
    make(tmp_path / name)
    with pytest.raises(ts.CheckpointError, match=f"{name}.*{cause}") as refusal:
        read(tmp_path / name)
    assert "damaged" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("length", [0, 10, 60, -5])
def test_a_truncated_torch_save_is_damaged(tmp_path, is_zip, length):
    if (is_zip, length) == (False, -5) and not loads_old_format_safely():
        pytest.skip("this torch refuses the old format before it reads a tensor")
    torch.save(WEIGHTS, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:length])
    with pytest.raises(ts.CheckpointError, match=r"a\.pt is damaged"):
        read(tmp_path / "a.pt")
