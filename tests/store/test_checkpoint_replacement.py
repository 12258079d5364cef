"""A load returns one whole checkpoint even if a save replaces it in the meantime."""

import asyncio
import shutil
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import meshstore as ts
from meshstore._tensors.checkpoint_files import disk_save, manifest, offline
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from support.checkpoints import assert_identical, convert, in_name_order, overtaken

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_at(step):
    return {"a": torch.full((9,), step), "b": torch.full((9,), -step)}


@pytest.fixture
def save(tmp_path):
    """Writes a step as a checkpoint of ours, with no store."""

    def write(step, target):
        save_file(state_at(step), tmp_path / "source.safetensors")
        convert(tmp_path / "source.safetensors", target)

    return write


async def load(path, key, store, **options):
    await ts.load(path, key, store_name=store, **options)
    return in_name_order(await ts.get_state_dict(key, store_name=store))


async def test_a_load_keeps_the_checkpoint_it_opened(any_store, key, tmp_path, save, monkeypatch):
    await asyncio.to_thread(save, 1, tmp_path / "latest")
    overtaken(monkeypatch, lambda: save(2, tmp_path / "latest"))
    assert_identical(await load(tmp_path / "latest", key, any_store), state_at(1))


@pytest.mark.parametrize("version", [None, 40])
@pytest.mark.parametrize("writer", ["ours, not held open", "safetensors", "DCP"])
async def test_or_starts_over_with_the_new_one(
    any_store, key, tmp_path, save, monkeypatch, writer, version
):
    def write(step):
        if writer == "DCP":
            dcp.save(state_at(step), checkpoint_id=tmp_path / "next", no_dist=True)
        elif writer == "safetensors":
            (tmp_path / "next").mkdir()
            save_file(state_at(step), tmp_path / "next" / "model.safetensors")
        else:
            save(step, tmp_path / "next")
        shutil.rmtree(tmp_path / "latest", ignore_errors=True)
        (tmp_path / "next").rename(tmp_path / "latest")

    monkeypatch.setattr(manifest, "MAX_HELD_FILES", 0)
    await asyncio.to_thread(write, 1)
    overtaken(monkeypatch, lambda: write(2))
    done = []
    found = await load(tmp_path / "latest", key, any_store, progress=done.append, version=version)
    assert_identical(found, state_at(2))
    assert sum(done) == 2 * found["a"].nbytes


async def test_a_file_that_keeps_changing_is_not_damaged(any_store, key, tmp_path, monkeypatch):
    def write():
        save_file(state_at(1), tmp_path / "next")
        (tmp_path / "next").rename(tmp_path / "a.safetensors")

    write()
    overtaken(monkeypatch, write, times=99)
    with pytest.raises(ts.CheckpointError, match=r"a\.safetensors changed while it was read"):
        await ts.load(tmp_path / "a.safetensors", key, store_name=any_store)
    assert not await ts.exists(key, any_store)

    source = open_checkpoint(tmp_path / "a.safetensors", False)
    write()
    with pytest.raises(ts.CheckpointError, match="changed while it was read"):
        await offline.convert(source, tmp_path / "ours", int)
    assert not (tmp_path / "ours").exists()


async def test_a_link_that_moves_on(any_store, key, tmp_path, monkeypatch):
    def link(step):
        (tmp_path / f"step-{step}").mkdir()
        save_file(state_at(step), tmp_path / f"step-{step}" / "model.safetensors")
        (tmp_path / "latest").unlink(missing_ok=True)
        (tmp_path / "latest").symlink_to(f"step-{step}")

    link(1)
    overtaken(monkeypatch, lambda: link(2))
    assert_identical(await load(tmp_path / "latest", key, any_store), state_at(1))


@pytest.mark.parametrize("way", ["exchange", "rename"])
async def test_loads_while_saves_go_on(any_store, key, tmp_path, save, monkeypatch, way):
    def keep_saving():
        step = 1
        while not stop.is_set():
            save(step := step + 1, tmp_path / "latest")

    if way == "rename":
        monkeypatch.setattr(disk_save, "_exchange", lambda *paths: False)
    await asyncio.to_thread(save, 1, tmp_path / "latest")
    stop, steps = threading.Event(), []
    saving = asyncio.create_task(asyncio.to_thread(keep_saving))
    try:
        while (len(steps) < 40 or len(set(steps)) < 10) and not saving.done():
            found = await load(tmp_path / "latest", key, any_store)
            steps.append(int(found["a"][0]))
            assert_identical(found, state_at(steps[-1]))
    finally:
        stop.set()
        await saving
    assert steps == sorted(steps)
