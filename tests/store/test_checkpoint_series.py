"""A folder of checkpoints, on a disk and in a bucket: listing, removing, and clearing up."""

import itertools
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import meshstore as ts
from meshstore._api.checkpoints import save_step
from meshstore._tensors.checkpoint_files import bucket_save, disk_save, offline, series
from meshstore._tensors.checkpoint_files.files import DamagedError
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from meshstore._tensors.checkpoint_files.series import remove
from meshstore_core.storage import location_of
from support.buckets import bucket, s3_server
from support.checkpoints import clear_leftovers, committed, convert, killed_save

__all__ = ["bucket", "s3_server"]  # fixtures


def is_step(name):
    return name.startswith("step-")


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    where = request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path
    return location_of(f"{where}/run")


@pytest.fixture
def save(tmp_path):
    save_file({"w": np.arange(9)}, tmp_path / "source.safetensors")
    return lambda target: convert(tmp_path / "source.safetensors", target)


@pytest.fixture
def files(request, root):
    """All files below the root, as the storage's own tools see them."""
    if root.is_remote:
        return lambda: set(request.getfixturevalue("s3_server").sizes(str(root)))
    return lambda: {str(f.relative_to(root)) for f in root.path.rglob("*") if not f.is_dir()}


def add(file):
    if not file.is_remote:
        file.path.parent.mkdir(parents=True, exist_ok=True)
    file.put(b"mine")


def leave_half_written(target):
    if not target.is_remote:
        return killed_save(target.path)
    staging = bucket_save.BucketSave(target, False)
    staging.new_file(1, 2).put(b"half")
    bucket_save._running.remove(staging.save_id)


def test_only_what_was_committed_is_listed(root, save, files):
    assert committed(root) == []
    clear_leftovers(root, is_step)
    remove(root / "step-1")
    for name in "step-1", "step-10", "best":
        save(root / name)
    for name in "step-3/notes.txt", "step-4", "logs/events":
        add(root / name)
    leave_half_written(root / "other")
    kept = files()
    for name in "step-2", "step-1":
        if not root.is_remote:  # or this save would clear the last one
            staging = disk_save._new_sibling(root.path / name)
            add(location_of(staging / "model-00001-of-00001.safetensors"))
        else:
            leave_half_written(root / name)
    assert committed(root) == ["best", "step-1", "step-10"]
    assert committed(root, is_step) == ["step-1", "step-10"]
    assert len(files()) == len(kept) + 2
    clear_leftovers(root, is_step)
    assert files() == kept


def test_a_running_save_is_not_cleared(root, files):
    target = root / "step-1"
    staging = (
        bucket_save.BucketSave(target, False) if root.is_remote else disk_save.DiskSave(target.path)
    )
    staging.new_file(1, 1).put(b"half")
    clear_leftovers(root, is_step)
    assert len(files()) == 1
    staging.close()
    assert files() == set()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("mine", [set(), {"step-1/notes.txt", "step-1/logs/run.txt"}])
def test_a_removal_killed_at_each_step(root, save, files, monkeypatch, mine):
    def fatal(call):
        def counted(*args, **options):
            if next(calls) >= 0:
                raise Killed
            return call(*args, **options)

        return counted

    was_listed = []
    for step in itertools.count():
        if not committed(root):
            for name in files():
                (root / name).delete()
            if not root.is_remote:
                shutil.rmtree(root, ignore_errors=True)
            save(root / "step-1")
        for name in mine:
            add(root / name)
        calls = itertools.count(-step)
        with monkeypatch.context() as patch:
            for owner, name in [(type(root), "put"), (type(root), "delete"), (os, "rmdir")]:
                patch.setattr(owner, name, fatal(getattr(owner, name)))
            try:
                remove(root / "step-1")
                break
            except Killed:
                was_listed.append(bool(committed(root)))
        clear_leftovers(root, is_step)
        if was_listed[-1]:
            offline.read_digests(open_checkpoint(root / "step-1", False), int)
            assert len(files() - mine) == 3
        else:
            assert files() == mine and list(root.children()) == ["step-1"] * bool(mine)
    assert was_listed[:2] == [True, True] and not any(was_listed[2:]) and len(was_listed) >= 5
    assert files() == mine and list(root.children()) == ["step-1"] * bool(mine)


async def test_a_step_is_saved_again_among_the_users_files(root, any_store, key, files):
    await ts.put_state_dict({"step": 1}, key, any_store)
    await ts.save(key, root / "step-1", store_name=any_store)
    add(root / "step-1" / "notes.txt")
    (root / "step-1" / "meshstore.json").put(b"{")
    with pytest.raises(DamagedError):
        await ts.load(root / "step-1", key, store_name=any_store)
    remove(root / "step-1")
    assert files() == {"step-1/notes.txt"}
    with pytest.raises(ts.CheckpointError, match="step-1 exists and is not a checkpoint"):
        await ts.save(key, root / "step-1", store_name=any_store)
    await save_step(key, root / "step-1", store_name=any_store)
    assert committed(root) == ["step-1"] and "step-1/notes.txt" in files()

    add(root / "step-2" / "theirs.pt")
    with pytest.raises(ts.CheckpointError, match="step-2 exists and is not a checkpoint"):
        await save_step(key, root / "step-2", store_name=any_store)


def test_displaced_checkpoints_and_links(tmp_path, save):
    run, root = tmp_path / "run", location_of(tmp_path / "run")
    for target in run / "step-1", run / "step-2", tmp_path / "elsewhere":
        save(target)
    (run / "step-1").rename(disk_save.displaced(run / "step-1"))
    shutil.copytree(run / "step-2", disk_save.displaced(run / "step-2"))
    (run / "step-3").symlink_to(tmp_path / "elsewhere")
    assert committed(root) == ["step-1", "step-2", "step-3"]
    for name in committed(root):
        remove(root / name)
    assert os.listdir(run) == []
    assert committed(root.parent) == ["elsewhere"]


def test_what_counts_as_damage(root, save):
    save(root / "step-1")
    [data] = [name for name in (root / "step-1").children() if name.endswith(".safetensors")]
    (root / "step-1" / data).delete()
    with pytest.raises(DamagedError, match=f"{data} is missing"):
        open_checkpoint(root / "step-1", False)
    (root / "step-1" / "meshstore.json").put(b'{"format": 3}')
    with pytest.raises(ts.CheckpointError, match="newer format") as refusal:
        open_checkpoint(root / "step-1", False)
    assert not isinstance(refusal.value, DamagedError)


def test_a_missing_bucket_is_no_empty_folder(bucket):
    root = location_of(f"{bucket}-not/run")
    calls = [committed, remove, series.clear_leftovers]
    for call in *calls, lambda root: open_checkpoint(root, False):
        with pytest.raises(ts.DiskError, match=f"there is no bucket {bucket}-not"):
            call(root)
