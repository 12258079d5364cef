"""Who reads which bytes in a load, as the kernel counts them; and loads of part of a checkpoint."""

import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

import meshstore as ts
from meshstore._tensors.checkpoint_files import loading
from meshstore._tensors.checkpoint_files.files import DamagedError
from meshstore._tensors.checkpoint_files.loading import load_checkpoint
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore_core.messages.files import HashBatch, Import
from meshstore_core.messages.to_volume import CopyExtents
from support.checkpoints import (
    MIB,
    assert_identical,
    convert,
    flip_bit,
    in_name_order,
    noise,
    refusing,
    with_checksum,
)
from support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SLACK = 300_000  # for headers and messages


@pytest.fixture(scope="module")
def four():
    """The name of a store with four volumes."""
    asyncio.run(ts.initialize(4, store_name="four-volumes"))
    yield "four-volumes"
    asyncio.run(ts.shutdown("four-volumes"))


@asynccontextmanager
async def reads(store):
    """The bytes that this process, and each volume, take from files within the block."""

    def read_by(pid):
        return int(Path(f"/proc/{pid}/io").read_text().split()[1])

    async def now():
        volumes = (await ts.usage(store_name=store)).volumes
        return [read_by("self"), *(read_by(each.pid) - each.received_bytes for each in volumes)]

    before, found = await now(), SimpleNamespace()
    yield found
    found.caller, *found.volumes = (b - a for a, b in zip(before, await now(), strict=True))


class InColumns(dcp.DefaultSavePlanner):
    """Has DCP write each matrix as a 3 x 2 grid of chunks, as six ranks would."""

    def create_local_plan(self):
        plan, items = super().create_local_plan(), []
        for item in plan.items:
            whole = item.tensor_data
            rows, columns = (
                torch.arange(n).chunk(k) for n, k in zip(whole.size, (3, 2), strict=True)
            )
            for box in ((r, c) for r in rows for c in columns):
                corner, size = (torch.Size(map(f, box)) for f in (lambda at: int(at[0]), len))
                data = TensorWriteData(
                    ChunkStorageMetadata(corner, size), whole.properties, whole.size
                )
                items.append(
                    WriteItem(
                        MetadataIndex(item.index.fqn, corner), WriteItemType.SHARD, tensor_data=data
                    )
                )
        return dcp.SavePlan(items, planner_data=plan.planner_data)

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        box = tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state_dict[item.index.fqn][box].contiguous()


def write(kind, state, folder):
    if kind.startswith("DCP"):
        planner = InColumns() if kind == "DCP grid" else None
        dcp.save(state, checkpoint_id=folder / "it", no_dist=True, planner=planner)
        return folder / "it"
    save_file(state, folder / "model.safetensors")
    if kind == "safetensors":
        return folder
    convert(folder / "model.safetensors", folder / "it")
    if kind == "ours, first release":
        fields = json.loads((folder / "it" / "meshstore.json").read_text())
        del fields["checksum"]
        for record in fields["tensors"].values():
            record.pop("blocks", None)
        (folder / "it" / "meshstore.json").write_text(with_checksum(fields))
    return folder / "it"


def data_file(folder):
    [file] = [*folder.glob("*.distcp"), *folder.glob("*.safetensors")]
    return file


@pytest.fixture(scope="module")
def state():
    """32 MiB. No cut of the large one falls on the end of a digest block."""
    return {
        "a.large": noise(2501, 2503),
        **{f"b.{n}": noise(501 + n, 1024, dtype=torch.bfloat16) for n in range(7)},
        "c.small": noise(400, 1000, dtype=torch.float8_e4m3fn),
    }


@pytest.fixture(
    scope="module", params=["ours", "ours, first release", "safetensors", "DCP", "DCP grid"]
)
def saved(request, state, tmp_path_factory):
    folder = write(request.param, state, tmp_path_factory.mktemp("saved"))
    return SimpleNamespace(kind=request.param, folder=folder)


async def test_volumes_read_each_byte_once_and_the_caller_none(four, key, saved, state):
    nbytes = sum(tensor.nbytes for tensor in state.values())
    await ts.load(saved.folder, key, store_name=four, entry="c")  # for what it imports
    async with reads(four) as read:
        await ts.load(saved.folder, key, store_name=four)
    assert read.caller < SLACK
    assert nbytes <= sum(read.volumes) < nbytes + SLACK
    assert max(read.volumes) < 0.3 * nbytes
    assert_identical(in_name_order(await ts.get_state_dict(key, store_name=four)), state)

    async with reads(four) as read:
        await ts.load(saved.folder, key, store_name=four, entry="b")
    wanted = {name[2:]: tensor for name, tensor in state.items() if name.startswith("b.")}
    assert read.caller + sum(read.volumes) < sum(t.nbytes for t in wanted.values()) + SLACK
    assert_identical(in_name_order(await ts.get_state_dict(key, store_name=four)), wanted)
    await ts.delete(key, store_name=four)


async def test_every_byte_that_is_used_is_checked(four, key, saved, state):
    if saved.kind == "safetensors":
        assert not open_checkpoint(saved.folder, False).has_checksums
        return
    file, large = data_file(saved.folder), state["a.large"]
    content = file.read_bytes()
    # In a block of one volume, in both halves of one that two share, and the very last.
    for row, column in (3, 0), (625, 2000), (626, 7), (2500, 2499):
        at = content.index(large[row, column : column + 4].numpy().tobytes()) + 15
        flip_bit(file, at)
        try:
            checkpoint = open_checkpoint(saved.folder, False)
            with pytest.raises(DamagedError, match=rf"{file.name} is damaged.*a\.large"):
                await load_checkpoint(checkpoint, four, key)
            assert not await ts.exists(key, four)
            await ts.load(saved.folder, f"{key}-other", entry="b", store_name=four)
        finally:
            flip_bit(file, at)
    await ts.delete(f"{key}-other", store_name=four)


@pytest.mark.parametrize("kind", ["ours", "DCP grid"])
async def test_the_caller_reads_for_volumes_that_cannot(store, key, tmp_path, monkeypatch, kind):
    state = {"w": noise(1201, 1001)}
    folder, done = await asyncio.to_thread(write, kind, state, tmp_path), []
    refusing(monkeypatch, Import, HashBatch)
    await ts.load(folder, key, store_name=store, progress=done.append)
    assert_identical(await ts.get_state_dict(key, store_name=store), state)
    assert sum(done) == state["w"].nbytes
    flip_bit(data_file(folder), 2 * MIB)
    with pytest.raises(DamagedError):
        await ts.load(folder, key, store_name=store)


async def test_replicas_and_a_volume_that_dies(new_store, key, state, tmp_path, monkeypatch):
    async def has_all_volumes():
        return len((await ts.usage(store_name=store)).volumes) == 3

    async def assert_loaded_without(rank):
        await eventually(has_all_volumes)
        os.kill((await ts.usage(store_name=store)).volumes[rank].pid, signal.SIGKILL)
        assert_identical(in_name_order(await ts.get_state_dict(key, store_name=store)), state)

    store, folder = (
        await new_store(3, replicas=2),
        await asyncio.to_thread(write, "ours", state, tmp_path),
    )
    nbytes, victim = sum(tensor.nbytes for tensor in state.values()), []
    await ts.load(folder, key, store_name=store, entry="c")
    async with reads(store) as read:
        await ts.load(folder, key, store_name=store)
    assert nbytes <= sum(read.volumes) < nbytes + SLACK
    await assert_loaded_without(0)

    await eventually(has_all_volumes)
    read_there, done = loading._Round._read_by_volume, []

    async def fatal(self, copy, *args):
        if not victim:
            victim.append(copy.transport.volume.pid)
            os.kill(victim[0], signal.SIGKILL)
        return await read_there(self, copy, *args)

    monkeypatch.setattr(loading._Round, "_read_by_volume", fatal)
    refusing(monkeypatch, CopyExtents)
    await ts.load(folder, key, store_name=store, progress=done.append)
    assert victim and sum(done) == nbytes
    await assert_loaded_without(1)


async def test_a_cancelled_load_leaves_nothing(four, key, state, tmp_path, monkeypatch):
    folder, loop = (
        await asyncio.to_thread(write, "ours", state, tmp_path),
        asyncio.get_running_loop(),
    )

    def cancel(nbytes):
        loop.call_soon_threadsafe(load.cancel)

    async def never(*args):
        await asyncio.Event().wait()

    monkeypatch.setattr(loading._Round, "_hash_shared", never)
    load = asyncio.create_task(ts.load(folder, key, store_name=four, progress=cancel))
    with pytest.raises(asyncio.CancelledError):
        await load
    assert not await ts.exists(key, four)
    monkeypatch.undo()
    await ts.load(folder, key, store_name=four)
    assert_identical(in_name_order(await ts.get_state_dict(key, store_name=four)), state)


async def test_records_that_only_torch_can_read(four, key, tmp_path):
    base = noise(1024, 1024)
    state = {"transposed": base.T, "conjugate": torch.complex(*[torch.rand(99, 99)] * 2).conj()}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    await ts.load(tmp_path, "x", store_name=four, entry="conjugate")
    async with reads(four) as read:
        await ts.load(tmp_path, key, store_name=four)
    assert read.caller + sum(read.volumes) < base.nbytes + SLACK
    expected = {name: each.resolve_conj().contiguous() for name, each in state.items()}
    found = await ts.get_state_dict(key, store_name=four)
    assert_identical(in_name_order(found), in_name_order(expected))


async def test_an_entry_of_dcp_needs_no_pickle_for_the_rest(any_store, key, tmp_path):
    state = {"model": {"w": noise(3)}, "rate": Fraction(1, 3)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    await ts.load(tmp_path, key, store_name=any_store, entry="model")
    assert_identical(await ts.get_state_dict(key, store_name=any_store), state["model"])


async def test_a_checkpoint_remembers_its_version(any_store, key, tmp_path):
    await ts.put_state_dict({"w": noise(3)}, key, any_store, version=40)
    await ts.save(key, tmp_path / "ours", store_name=any_store)
    await asyncio.to_thread(convert, tmp_path / "ours", tmp_path / "copy")
    assert await ts.load(tmp_path / "copy", f"{key}-a", store_name=any_store) == 1
    assert await ts.load(tmp_path / "copy", f"{key}-b", store_name=any_store, version="saved") == 40
    with pytest.raises(ts.CheckpointError, match="does not say which version"):
        await ts.load(data_file(tmp_path / "ours"), key, store_name=any_store, version="saved")
