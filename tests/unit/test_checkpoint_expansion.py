"""A small file that stands for a huge value is refused by name, under a cap on memory."""

import collections
import pickle
import types
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import meshstore as ts
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from support.checkpoints import Calls, capped_memory, command, doubled

__all__ = ["command"]  # a fixture


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def tebibyte():
    return torch.zeros(1).expand(2**19, 2**19)


EXPANDING = {
    "lists": lambda: doubled(lambda x: [x, x]),
    "tuples": lambda: doubled(lambda x: (x, x)),
    "dicts": lambda: doubled(lambda x: {"a": x, "b": x}),
    "deques": lambda: doubled(lambda x: collections.deque([x, x])),
    "namespaces": lambda: doubled(lambda x: types.SimpleNamespace(a=x, b=x)),
    "lists of a tensor": lambda: doubled(lambda x: [x, x], torch.ones(1)),
    "one string": lambda: [["x" * 100_000] * 1000] * 1000,
    "one array": lambda: [[np.zeros(10_000)] * 1000] * 1000,
    "tensor": tebibyte,
    "many tensors": lambda: [torch.zeros(1).expand(2**26) for _ in range(99)],
    "tensor in an object": lambda: {(0, 1): tebibyte()},
}


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("case", EXPANDING)
def test_a_torch_save_that_expands(tmp_path, case, allow_pickle):
    torch.save({"x": EXPANDING[case]()}, tmp_path / "small.pt")
    with capped_memory(), pytest.raises(ts.CheckpointError, match=r"small\.pt expands to over"):
        open_checkpoint(tmp_path / "small.pt", allow_pickle)


@pytest.mark.parametrize("name", ["inspect", "verify"])
def test_the_commands_refuse_it(command, tmp_path, name):
    torch.save({"w": tebibyte()}, tmp_path / "small.pt")
    with capped_memory():
        code, text = command(name, tmp_path / "small.pt")
    assert code == 1 and "small.pt expands to over" in text


def test_a_dcp_record_that_expands(tmp_path):
    dcp.save({"x": (EXPANDING["lists"](),)}, checkpoint_id=tmp_path, no_dist=True)
    with capped_memory(), pytest.raises(ts.CheckpointError, match=r"0\.distcp expands to over"):
        open_checkpoint(tmp_path, False)


def test_dcp_metadata_that_claims_a_huge_tensor(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    listed = metadata.state_dict_metadata["w"]
    listed.size = listed.chunks[0].sizes = torch.Size([2**38])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with capped_memory(), pytest.raises(ts.CheckpointError, match=r"0\.distcp expands to over"):
        open_checkpoint(tmp_path, False)


@pytest.mark.parametrize("where", [".metadata", "small.pt"])
@pytest.mark.parametrize("case", ["hash", "bytearray"])
def test_a_pickle_that_expands_while_it_loads(tmp_path, where, case):
    value = Calls(set, [EXPANDING["tuples"]()]) if case == "hash" else Calls(bytearray, 2**36)
    if where == ".metadata":
        (tmp_path / where).write_bytes(pickle.dumps(value, 2))
    else:
        with zipfile.ZipFile(tmp_path / where, "w") as archive:
            archive.writestr("small/data.pkl", pickle.dumps(value, 2))
    with capped_memory(), pytest.raises(ts.CheckpointError, match=f"{where} expands to over"):
        open_checkpoint(tmp_path / where, False)


def test_a_cycle_is_not_spelled_out(tmp_path):
    cycle = {}
    cycle.update(a=[[0] * 1000] * 1000, b=cycle, c=cycle)
    torch.save(cycle, tmp_path / "small.pt")
    with capped_memory(), pytest.raises(ts.CheckpointError, match=r"small\.pt.*64 deep"):
        open_checkpoint(tmp_path / "small.pt", False)
