"""What format 2 adds, and what other readers make of our files."""

import array
import asyncio
import collections
import io
import json
import types
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import meshstore as ts
from support.checkpoints import (
    assert_identical,
    by_safetensors,
    convert,
    in_name_order,
    loaded,
    round_trip,
    with_checksum,
)

__all__ = ["loaded"]  # a fixture


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMAT_2 = Path(__file__).parents[1] / "fixtures" / "format-2"
BITS = torch.arange(24, dtype=torch.uint8).view(4, 6)
MICROSCALED = {
    "blocks": BITS.clone().view(torch.float4_e2m1fn_x2),
    "scales": BITS.clone().view(torch.float8_e8m0fnu),
}


def format_of(folder):
    return json.loads((folder / "meshstore.json").read_text())["format"]


async def test_fp4_and_e8m0_keep_their_dtypes_for_safetensors(loaded, tmp_path):
    save_file(MICROSCALED, tmp_path / "theirs.safetensors")
    await asyncio.to_thread(convert, tmp_path / "theirs.safetensors", tmp_path / "ours")
    assert format_of(tmp_path / "ours") == 2
    assert_identical(in_name_order(by_safetensors(tmp_path / "ours")), MICROSCALED)
    assert_identical(in_name_order(await loaded(tmp_path / "ours")), MICROSCALED)


async def test_scalars_and_empty_tensors_of_those_dtypes(any_store, key, tmp_path):
    state = {
        f"{name} {index}": tensor[index]
        for name, tensor in MICROSCALED.items()
        for index in ((0, 1), slice(0))
    }
    assert_identical(await round_trip(state, key, any_store, tmp_path), state)
    assert by_safetensors(tmp_path).keys() == state.keys()


async def test_format_1_has_those_dtypes_as_bytes(loaded, any_store, key, tmp_path):
    # Format 1 differs from a save of the bytes only in what its manifest calls the tensors.
    await ts.put_state_dict({name: BITS.clone()[..., None] for name in MICROSCALED}, key, any_store)
    await ts.save(key, tmp_path, store_name=any_store)
    fields = json.loads((tmp_path / "meshstore.json").read_text())
    del fields["checksum"]
    for name, tensor in MICROSCALED.items():
        fields["tensors"][name] |= {"dtype": str(tensor.dtype)[6:], "shape": [4, 6]}
    (tmp_path / "meshstore.json").write_text(with_checksum(fields))
    assert format_of(tmp_path) == 1
    assert_identical(await loaded(tmp_path), MICROSCALED)


def half_read(stream):
    stream.read(2)
    return stream


def containers():
    shared = collections.deque([1, collections.deque([2])], 3)
    return {
        "bytes_io": half_read(io.BytesIO(b"\0\xffscales")),
        "string_io": half_read(io.StringIO("a\r\nb\n", newline="")),
        "translated": half_read(io.StringIO("a\nb\n", newline="\r\n")),
        "array": array.array("d", [0.1, -2]),
        "namespace": types.SimpleNamespace(window=shared, size=2),
        "user_list": collections.UserList([1, range(3)]),
        "slice": slice(1, None, 2),
        "nested": (
            collections.UserDict(a=shared),
            collections.ChainMap({"a": 1}, {"a": 2}),
            collections.defaultdict(list, a=[frozenset({1})]),
            collections.defaultdict(int, {1: 2}),
            Path("data/shard-3"),
        ),
    }


def contents(state):
    def content(value):
        is_stream = isinstance(value, io.IOBase)
        return (value.getvalue(), value.tell(), value.read()) if is_stream else repr(value)

    return {name: (type(value), content(value)) for name, value in state.items()}


async def test_standard_containers_need_no_pickle(any_store, key, tmp_path):
    def state():
        return containers() | {"proxy": types.MappingProxyType({1.5: 2})}

    assert contents(await round_trip(state(), key, any_store, tmp_path)) == contents(state())
    assert format_of(tmp_path) == 2


@pytest.mark.parametrize("writer", ["torch.save", "DCP"])
async def test_nor_do_they_in_the_files_of_torch(loaded, tmp_path, writer):
    if writer == "DCP":
        dcp.save(containers(), checkpoint_id=tmp_path / "source", no_dist=True)
    else:
        torch.save(containers(), tmp_path / "source")
    with torch.serialization.safe_globals([collections.deque, io.BytesIO]):
        allowed = set(torch.serialization.get_safe_globals())
        assert contents(await loaded(tmp_path / "source")) == contents(containers())
        assert set(torch.serialization.get_safe_globals()) == allowed


def format_2_state():
    """What `fixtures/format-2` holds. Change neither."""
    tied = torch.arange(6.0).view(2, 3)
    tensors = MICROSCALED | {"pair": MICROSCALED["blocks"][0, 1].clone(), "w": tied, "tie": tied}
    others = containers() | {"proxy": types.MappingProxyType({1.5: 2})}
    return {"tensors": tensors, "others": others}


async def test_format_2_stays_readable(any_store, key):
    assert await ts.load(FORMAT_2, key, store_name=any_store, version="saved") == 12
    found, expected = await ts.get_state_dict(key, store_name=any_store), format_2_state()
    assert_identical(found["tensors"], expected["tensors"])
    assert contents(found["others"]) == contents(expected["others"])
    assert_identical(by_safetensors(FORMAT_2)["tensors.scales"], MICROSCALED["scales"])


async def test_format_2_is_what_a_save_writes(any_store, key, tmp_path):
    await ts.put_state_dict(format_2_state(), key, any_store, version=12)
    await ts.save(key, tmp_path, store_name=any_store)
    written, kept = ({f.name: f.read_bytes() for f in d.iterdir()} for d in (tmp_path, FORMAT_2))
    assert written == kept and format_of(FORMAT_2) == 2


async def test_a_module_gets_its_extra_state_back(any_store, key, tmp_path):
    class Scaled(torch.nn.Linear):
        scales = b""

        def get_extra_state(self):
            return io.BytesIO(self.scales)

        def set_extra_state(self, state):
            self.scales = state.read()

    first, second = Scaled(2, 2), Scaled(2, 2)
    first.scales = b"amax history"
    second.load_state_dict(await round_trip(first.state_dict(), key, any_store, tmp_path))
    assert second.scales == b"amax history" and torch.equal(second.weight, first.weight)


async def test_torchs_reader_knows_a_tie_by_its_first_name_only(any_store, key, tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    saved, model = tied(), tied()
    await round_trip(saved.state_dict(), key, any_store, tmp_path)
    reader = dcp.HuggingFaceStorageReader(str(tmp_path))
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*1\.weight"):
        dcp.load(model.state_dict(), storage_reader=reader)
    state = model.state_dict()
    del state["1.weight"]  # as the docs advise
    dcp.load(state, storage_reader=reader)
    assert_identical(model.state_dict(), saved.state_dict())
