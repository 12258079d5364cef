"""A save on a disk clears what killed saves left, and a closed checkpoint holds no file open."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from meshstore._tensors.checkpoint_files import disk_save
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from support.checkpoints import convert, killed_save


@pytest.fixture
def save(tmp_path):
    """A function that writes a small checkpoint to a path, without a store."""
    save_file({"w": torch.ones(9)}, tmp_path / "source.safetensors")
    return lambda target: convert(tmp_path / "source.safetensors", target)


def test_a_checkpoint_lets_go_of_its_files(tmp_path, save):
    def held():
        links = (os.path.realpath(each.path) for each in os.scandir("/proc/self/fd"))
        return [link for link in links if link.startswith(str(tmp_path))]

    save(tmp_path / "ours")
    checkpoint = open_checkpoint(tmp_path / "ours", False)
    assert len(held()) == 1
    del checkpoint
    assert not held()


def test_a_save_clears_what_killed_saves_of_other_names_left(tmp_path, save):
    run = tmp_path / "run"
    running = disk_save.DiskSave(run / "step-150")
    killed_save(run / "step-100")
    (run / ".step-50.meshstore-new-0123456789ab").mkdir()  # as the first release names it
    (run / ".notes").mkdir()
    save(run / "step-200")
    assert set(run.iterdir()) == {run / "step-200", run / ".notes", running.folder}
    running.close()


@pytest.mark.parametrize("why", ["another host", "no locks"])
def test_a_save_whose_lock_is_unseen_is_left_until_idle(tmp_path, save, monkeypatch, why):
    with monkeypatch.context() as patch:
        if why == "another host":
            patch.setattr(disk_save, "_this_host", lambda: "elsewhere")
        partial = killed_save(tmp_path / "run" / "step-100")
    if why == "no locks":
        monkeypatch.setattr(disk_save, "try_lock", lambda fd: None)
    save(tmp_path / "run" / "step-200")
    assert partial.exists()
    monkeypatch.setattr(disk_save, "IDLE_SECONDS", -1)
    save(tmp_path / "run" / "step-200")
    assert os.listdir(tmp_path / "run") == ["step-200"]


def test_a_displaced_checkpoint_is_cleared_only_if_it_was_replaced(tmp_path, save, monkeypatch):
    only_copy, replaced = tmp_path / "run" / "best", tmp_path / "run" / "latest"
    for target in only_copy, replaced:
        save(target)
    only_copy.rename(disk_save.displaced(only_copy))
    shutil.copytree(replaced, disk_save.displaced(replaced))
    monkeypatch.setattr(disk_save, "IDLE_SECONDS", -1)
    save(tmp_path / "run" / "step-200")
    assert set(os.listdir(tmp_path / "run")) == {".best.meshstore-old", "latest", "step-200"}
