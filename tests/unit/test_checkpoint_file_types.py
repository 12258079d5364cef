"""A valid file that meshstore cannot read is called unsupported, and a truncated one damaged."""

import gzip
import pickle
import zipfile

import numpy as np
import pytest
import safetensors
import torch

import meshstore as ts
from support.checkpoints import WEIGHTS, read, with_header
from support.oracle import loads_old_format_safely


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
