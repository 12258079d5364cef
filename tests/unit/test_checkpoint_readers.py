"""Damaged and hostile headers, indexes, manifests and pickles get an error that names the file."""

import json
import os
import pickle
import shutil
from math import prod

import numpy as np
import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

import meshstore as ts
from meshstore._tensors.checkpoint_files.files import DamagedError
from meshstore._tensors.checkpoint_files.model import Reader
from meshstore._tensors.checkpoint_files.offline import read_digests
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.values import objects
from meshstore_core.planner.flat import flat_boxes
from support.checkpoints import FORMAT_1, Calls, read, with_checksum, with_header
from support.oracle import numbered, seeded, select, shapes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

GOOD = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
WORDS = ["", "..", "/", "\0", "\ud800", "F32", "F4", "tensor", "dict", "list", "object", "int64"]
JSON = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 8, 2**64, 0.5, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=4,
)


def mutated(value, draw):
    """With one part, at any depth, replaced or removed."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 7)) == 7:
        return draw(JSON)
    value = value.copy()
    at = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)) == 9:
        del value[at]
    else:
        value[at] = mutated(value[at], draw)
    return value


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def copy_of_format_1(scratch):
    return shutil.copytree(FORMAT_1, scratch / "ours", dirs_exist_ok=True)


HEADERS = {
    "empty": b"",
    "huge length": b"\xff" * 8 + b"{}",
    "lfs pointer": b"version 1\noid sha256:00\nsize 5\n",
    "deep": with_header(b"[" * 100_000),
    "no utf-8": with_header(b'{"\xff": 1}'),
    "twice": with_header(b'{"w": %s, "w": %s}' % ((json.dumps(GOOD).encode(),) * 2)),
    "past the end": with_header({"w": GOOD | {"data_offsets": [8, 16]}}),
    "negative": with_header({"w": GOOD | {"data_offsets": [-8, 0]}}),
    "huge shape": with_header({"w": GOOD | {"shape": [2**40], "data_offsets": [0, 2**42]}}),
    "huge and empty": with_header({"w": GOOD | {"shape": [2**62, 0], "data_offsets": [0, 0]}}, b""),
    "overlap": with_header({"w": GOOD, "v": GOOD}),
    "trailing bytes": with_header({"w": GOOD}, bytes(9)),
    "dtype": with_header({"w": GOOD | {"dtype": "F31"}}),
    "surrogate": with_header({"\ud800": GOOD}),
    "reserved name": with_header({"\0metadata": GOOD}),
}


@pytest.mark.parametrize("case", HEADERS)
def test_hostile_headers(tmp_path, case):
    (tmp_path / "model.safetensors").write_bytes(HEADERS[case])
    with pytest.raises(ts.CheckpointError, match=r"model\.safetensors is damaged"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "meshstore.json", ".metadata", "a.pt"])
@pytest.mark.parametrize("kind", ["pipe", "oversized"])
def test_pipes_and_oversized_files(tmp_path, name, kind):
    if kind == "pipe":
        os.mkfifo(tmp_path / name)
    else:
        (tmp_path / name).write_bytes((2**33).to_bytes(8, "little"))
        os.truncate(tmp_path / name, 2**34)
    with pytest.raises(ts.CheckpointError, match=name):
        read(tmp_path / name)


@pytest.mark.parametrize("file", ["../out.safetensors", "OUT", "a/../../out.safetensors", "", 3])
def test_an_index_cannot_leave_its_directory(tmp_path, file):
    outside, index = tmp_path / "out.safetensors", tmp_path / "in" / "model.safetensors.index.json"
    outside.write_bytes(with_header({"w": GOOD}))
    (tmp_path / "in" / "a").mkdir(parents=True)
    index.write_text(json.dumps({"weight_map": {"w": str(outside) if file == "OUT" else file}}))
    with pytest.raises(ts.CheckpointError, match=r"index\.json is damaged"):
        read(index.parent)


@pytest.mark.parametrize("bit", range(4))
def test_a_flipped_bit_in_the_format_number_is_damage(tmp_path, bit):
    shutil.copytree(FORMAT_1, tmp_path / "copy")
    manifest = tmp_path / "copy" / "meshstore.json"
    flipped = f'"format": {1 ^ (1 << bit)}'
    manifest.write_text(manifest.read_text().replace('"format": 1', flipped))
    with pytest.raises(DamagedError):
        read(tmp_path / "copy")


def test_a_newer_format(tmp_path):
    (tmp_path / "meshstore.json").write_text('{"format": 3}')
    with pytest.raises(ts.CheckpointError, match=r"meshstore\.json.*newer format 3"):
        read(tmp_path)


@pytest.mark.parametrize("where", ["torch.save", "metadata", "record"])
def test_pickles_are_not_run(tmp_path, where):
    hostile, path = Calls(os.mkdir, str(tmp_path / "ran")), tmp_path / "source"
    if where == "torch.save":
        torch.save({"w": hostile}, path)
    elif where == "record":
        dcp.save({"w": hostile}, checkpoint_id=path, no_dist=True)
    else:
        path.mkdir()
        (path / ".metadata").write_bytes(pickle.dumps(hostile))
    with pytest.raises(ts.CheckpointError, match=r"source.*mkdir"):
        read(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", ["O", np.dtype("O")])
def test_a_pickle_cannot_make_objects_out_of_bytes(tmp_path, dtype):
    torch.save({"w": Calls(np.ndarray, (1,), dtype, bytes(8))}, tmp_path / "a.pt")
    with pytest.raises(ts.CheckpointError, match=r"a\.pt is damaged"):
        read(tmp_path / "a.pt")


def test_metadata_cannot_claim_a_huge_memo(tmp_path):
    (tmp_path / ".metadata").write_bytes(b"\x80\x02Nr" + (2**24).to_bytes(4, "little") + b".")
    with pytest.raises(ts.CheckpointError, match=r"\.metadata.*more objects"):
        read(tmp_path)


@seeded(60)
@given(st.dictionaries(st.text(max_size=4), st.tuples(shapes(0), st.sampled_from("?bhefdQ"))))
def test_headers_that_safetensors_writes(scratch, described):
    arrays = {name: numbered(s).numpy().astype(code) for name, (s, code) in described.items()}
    (scratch / "a.safetensors").write_bytes(save(arrays))
    leaves = list(open_checkpoint(scratch / "a.safetensors", False).leaves())
    assert len(leaves) == len(arrays)
    for (name,), _, tensor in leaves:
        found = bytearray(tensor.nbytes)
        Reader().read(tensor, 0, memoryview(found))
        array = arrays[name]
        assert (tensor.dtype, tensor.shape, found) == (array.dtype, array.shape, array.tobytes())


@seeded(300)
@given(st.data())
def test_a_changed_header_is_refused_or_read_as_safetensors_does(scratch, data):
    fields = mutated({"w": GOOD, "v": GOOD | {"data_offsets": [8, 16]}}, data.draw)
    content = with_header(fields, bytes(range(16)))
    (scratch / "a.safetensors").write_bytes(content)
    try:
        found = read(scratch / "a.safetensors")
    except ts.CheckpointError as error:
        assert "a.safetensors" in str(error)
    else:
        theirs = {name: tuple(each["shape"]) for name, each in safetensors.deserialize(content)}
        assert {path[0]: each[1] for path, each in found[1:]} == theirs


@seeded(300)
@given(st.data())
def test_a_changed_manifest_with_a_right_checksum_is_refused_or_read(scratch, data):
    file = copy_of_format_1(scratch) / "meshstore.json"
    fields = json.loads(file.read_text())
    del fields["checksum"]
    part = data.draw(st.sampled_from(["entries", "entries", "tensors", "files", "format"]))
    file.write_text(with_checksum(fields | {part: mutated(fields[part], data.draw)}))
    try:
        found = read(file.parent)
    except ts.CheckpointError as error:
        assert str(file.parent) in str(error)
    else:
        paths = [path for path, _ in found]
        assert len(set(paths)) == len(paths)
        assert all(path[:-1] in paths[:at] for at, path in enumerate(paths) if at)


@seeded(300)
@given(st.sampled_from(sorted(os.listdir(FORMAT_1))), st.integers(0, 2**20), st.integers(0, 7))
def test_a_flipped_bit_never_changes_what_is_read(scratch, name, at, bit):
    file = copy_of_format_1(scratch) / name
    content = bytearray(file.read_bytes())
    content[at % len(content)] ^= 1 << bit
    file.write_bytes(content)
    try:
        found = open_checkpoint(file.parent, False)
        read_digests(found, int)
    except ts.CheckpointError as error:
        assert name in str(error)
    else:  # only the spelling changed, as in \u00E9
        assert json.loads(content) == json.loads((FORMAT_1 / name).read_bytes())


@seeded(200)
@given(shapes(0, 4, 5), st.data())
def test_flat_boxes(shape, data):
    start, stop = sorted(data.draw(st.integers(0, prod(shape))) for _ in range(2))
    boxes = list(flat_boxes(shape, start, stop))
    found = [at for box in boxes for at in select(numbered(shape), box).flatten().tolist()]
    assert found == list(range(start, stop))
    assert len(boxes) <= max(2 * len(shape) - 1, 1)


def test_a_pickle_finds_our_classes_under_the_modules_of_an_earlier_release():
    for module, name in [
        ("meshstore._planner.slices", "TensorSlice"),
        ("meshstore_actors.protocol.errors", "NotFoundError"),
    ]:
        stored = objects.Opaque("a class", f"c{module}\n{name}\n.".encode()).stored()
        assert objects.loads(stored, "it", allow_pickle=True) is getattr(ts, name)


def test_a_tensor_inside_a_record_has_that_records_checksum(tmp_path):
    dcp.save({"rng": (3, torch.ones(4))}, checkpoint_id=tmp_path, no_dist=True)
    checkpoint = open_checkpoint(tmp_path, False)
    assert len(checkpoint.tensors) == 1 and checkpoint.has_checksums
