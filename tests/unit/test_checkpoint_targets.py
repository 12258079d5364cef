"""Which folders a save on a disk replaces, and that it keeps the user's files in them."""

import asyncio

import numpy as np
import pytest
from safetensors.numpy import save_file

import meshstore as ts
from meshstore._tensors.checkpoint_files import disk_save
from support.checkpoints import assert_users_files, convert, held_value, root

__all__ = ["root"]  # a fixture


def test_a_displaced_checkpoint_outlives_a_mkdir(root, monkeypatch):
    monkeypatch.setattr(disk_save, "_exchange", lambda *paths: False)
    target = root / "old"
    target.rename(disk_save.displaced(target))
    target.mkdir()
    assert held_value(target) == 1
    convert(root / "new.safetensors", target)
    assert held_value(target) == 2
    assert_users_files(target)


@pytest.mark.parametrize("name", ["", "notes.txt", "model.safetensors", "meshstore.json"])
def test_what_is_no_checkpoint_is_never_replaced(root, name):
    file = root / "mine" / name
    file.parent.mkdir(exist_ok=True)
    file.write_text('{"volumes": 4}')
    before = set(root.rglob("*"))
    with pytest.raises(ts.CheckpointError, match="mine exists and is not a checkpoint"):
        convert(root / "new.safetensors", root / "mine")
    assert file.read_text() == '{"volumes": 4}'
    assert set(root.rglob("*")) == before


def test_a_damaged_checkpoint_is_replaced_through_a_link(root):
    (root / "latest").symlink_to("old")
    (root / "old" / "tokenizer.json").symlink_to("nowhere")
    (root / "old" / "meshstore.json").write_text("{")
    convert(root / "new.safetensors", root / "latest")
    assert (root / "latest").is_symlink() and (root / "old" / "tokenizer.json").is_symlink()
    assert held_value(root / "old") == 2
    assert_users_files(root / "old")


async def test_saves_to_one_path_at_once(tmp_path):
    sources, target = [tmp_path / f"{n}.safetensors" for n in range(4)], tmp_path / "a" / "saved"
    for value, file in enumerate(sources):
        save_file({"w": np.full(1000, value)}, file)
    await asyncio.gather(*(asyncio.to_thread(convert, file, target) for file in sources))
    assert held_value(target) in range(4)
    assert list(target.parent.iterdir()) == [target]
