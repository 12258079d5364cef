"""A load that a save overtakes, and what killed saves leave beside other checkpoints."""

import asyncio
import os
import shutil
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from test_checkpoint_atomicity import convert
from test_checkpoint_saving import assert_identical
from test_checkpoint_sources import in_name_order

import meshstore as ts
from meshstore._api import checkpoints
from meshstore._checkpoint import disk_save, manifest, offline
from meshstore._checkpoint.opening import open_checkpoint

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


def overtaken(monkeypatch, replace, times=1):
    """Has `replace` run between a load's opening its checkpoint and its reading the tensors."""
    remaining = iter(range(times))

    def open_then_replace(*args):
        checkpoint = open_checkpoint(*args)
        if next(remaining, None) is not None:
            replace()
        return checkpoint

    monkeypatch.setattr(checkpoints, "open_checkpoint", open_then_replace)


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


def test_a_checkpoint_lets_go_of_its_files(tmp_path, save):
    def held():
        links = (os.path.realpath(each.path) for each in os.scandir("/proc/self/fd"))
        return [link for link in links if link.startswith(str(tmp_path))]

    save(1, tmp_path / "ours")
    checkpoint = open_checkpoint(tmp_path / "ours", False)
    assert len(held()) == 1
    del checkpoint
    assert not held()


def killed_save(target):
    """A kill leaves the files, and drops the lock."""
    staging = disk_save.DiskSave(target)
    staging.write("model-00001-of-00001.safetensors", b"half")
    os.close(staging._claim)
    return staging.folder


def test_a_save_clears_what_killed_saves_of_other_names_left(tmp_path, save):
    run = tmp_path / "run"
    running = disk_save.DiskSave(run / "step-150")
    killed_save(run / "step-100")
    (run / ".step-50.meshstore-new-0123456789ab").mkdir()  # as the first release names it
    (run / ".notes").mkdir()
    save(2, run / "step-200")
    assert set(run.iterdir()) == {run / "step-200", run / ".notes", running.folder}
    running.close()


@pytest.mark.parametrize("why", ["another host", "no locks"])
def test_a_save_whose_lock_is_unseen_is_left_until_idle(tmp_path, save, monkeypatch, why):
    with monkeypatch.context() as patch:
        if why == "another host":
            patch.setattr(disk_save, "_this_host", lambda: "elsewhere")
        partial = killed_save(tmp_path / "run" / "step-100")
    if why == "no locks":
        monkeypatch.setattr(disk_save, "_try_lock", lambda fd: None)
    save(2, tmp_path / "run" / "step-200")
    assert partial.exists()
    monkeypatch.setattr(disk_save, "IDLE_SECONDS", -1)
    save(2, tmp_path / "run" / "step-200")
    assert os.listdir(tmp_path / "run") == ["step-200"]


def test_a_displaced_checkpoint_is_cleared_only_if_it_was_replaced(tmp_path, save, monkeypatch):
    only_copy, replaced = tmp_path / "run" / "best", tmp_path / "run" / "latest"
    for target in only_copy, replaced:
        save(1, target)
    only_copy.rename(disk_save.displaced(only_copy))
    shutil.copytree(replaced, disk_save.displaced(replaced))
    monkeypatch.setattr(disk_save, "IDLE_SECONDS", -1)
    save(2, tmp_path / "run" / "step-200")
    assert set(os.listdir(tmp_path / "run")) == {".best.meshstore-old", "latest", "step-200"}
