"""A get straight from a checkpoint's files gives each rank what torch would place on it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import meshstore as ts
from meshstore._state.destination import Destination
from meshstore._tensors.checkpoint_files import reading
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.reading import FileSource
from meshstore._tensors.get.get import GetRequest, get_values
from meshstore_core.storage.local import LocalPath
from support.oracle import as_rank, numbered, place

SHAPES = {"blocks": (24, 301, 404), "wide rows": (2, 1, 1_200_000), "small": (8, 3, 4)}
SAVED = {name: numbered(shape) for name, shape in SHAPES.items()} | {"scalar": torch.tensor(7.0)}


async def read(opened, destination):
    container = Destination("files", destination, is_state_dict=True, strict="destination")
    request = GetRequest("files", container=container, is_state_dict=True)
    await get_values("", [request], None, source=FileSource(opened))


@pytest.fixture(params=["ours", "safetensors", "torch.save"])
async def path(request, tmp_path, any_store, key):
    if request.param == "ours":
        await ts.put_state_dict(SAVED, key, any_store)
        await ts.save(key, tmp_path / "saved", store_name=any_store)
    elif request.param == "safetensors":
        save_file(SAVED, tmp_path / "saved")
    else:
        torch.save(SAVED, tmp_path / "saved")
    return tmp_path / "saved"


async def test_each_placement_and_cast_reads_its_own_elements(path):
    opened = open_checkpoint(path, False)
    for placement in Replicate(), Shard(0), Shard(1), Shard(2), _StridedShard(2, split_factor=2):
        for rank, dtype in enumerate([torch.float32, torch.float64]):
            with as_rank(rank, 2):
                into = {
                    name: place(torch.zeros(shape, dtype=dtype), (2,), [placement])
                    for name, shape in SHAPES.items()
                }
                await read(opened, into | {"scalar": (scalar := torch.zeros(()))})
                for name in SHAPES:
                    expected = place(SAVED[name].to(dtype), (2,), [placement])
                    assert torch.equal(into[name].to_local(), expected.to_local())
                assert scalar == 7
    transposed = torch.zeros(404, 301, 24).permute(2, 1, 0)
    await read(opened, {"blocks": transposed})
    assert torch.equal(transposed, SAVED["blocks"])


async def test_a_manifest_without_block_hashes_is_checked_all_the_same(tmp_path, any_store, key):
    await ts.put_state_dict({"w": (saved := numbered((4096, 1024)))}, key, any_store)
    await ts.save(key, tmp_path / "saved", store_name=any_store)

    async def first_rows():
        opened = open_checkpoint(tmp_path / "saved", False)
        opened.tensors[0].block_hashes = None  # as the first release wrote it
        with as_rank(0, 4):
            await read(opened, {"w": (into := place(torch.zeros_like(saved), (4,), [Shard(0)]))})
        return into.to_local()

    assert torch.equal(await first_rows(), saved[:1024])
    [file] = (tmp_path / "saved").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(ts.CheckpointError, match="not those that were saved"):
        await first_rows()


async def test_a_rank_reads_only_the_blocks_of_its_rows_and_checks_them(
    tmp_path, any_store, key, monkeypatch
):
    await ts.put_state_dict({"w": (saved := numbered((4096, 1024)))}, key, any_store)
    await ts.save(key, tmp_path / "saved", store_name=any_store)
    [file] = (tmp_path / "saved").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    opened, sizes, read_into = open_checkpoint(tmp_path / "saved", False), [], LocalPath.read_into
    monkeypatch.setattr(
        LocalPath, "read_into", lambda *args: sizes.append(n := read_into(*args)) or n
    )
    with as_rank(1, 4):
        await read(opened, {"w": (into := place(torch.zeros_like(saved), (4,), [Shard(0)]))})
    assert torch.equal(into.to_local(), saved[1024:2048])
    assert sizes == [(4 << 20) + 4096]  # one block, in whole pages
    with as_rank(3, 4), pytest.raises(ts.CheckpointError, match="not those that were saved"):
        await read(opened, {"w": (into := place(torch.zeros_like(saved), (4,), [Shard(0)]))})
    assert not into.to_local().any()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
async def test_a_record_of_dcp_is_not_read_again_for_each_block(tmp_path, monkeypatch):
    saved = numbered((6144, 1024))
    dcp.save({"w": saved}, checkpoint_id=tmp_path, no_dist=True)
    opened = open_checkpoint(tmp_path, False)
    sizes, read_into = [], LocalPath.read_into
    monkeypatch.setattr(reading, "DISK_THREADS", 1)
    monkeypatch.setattr(
        LocalPath, "read_into", lambda *args: sizes.append(n := read_into(*args)) or n
    )
    into = torch.zeros_like(saved)
    await read(opened, {"w": into})
    assert torch.equal(into, saved)
    assert sum(sizes) < 1.1 * saved.nbytes
