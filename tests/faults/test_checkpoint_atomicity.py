"""A save that is killed or refused leaves a whole checkpoint, and the user's files.

`convert` shares the writer with `ts.save` and needs no torch, so its process forks quickly.
"""

import errno
import subprocess
import sys

import pytest

from meshstore._tensors.checkpoint_files import disk_save
from meshstore._tensors.checkpoint_files.opening import open_checkpoint
from support.checkpoints import assert_users_files, convert, held_value, root

__all__ = ["root"]  # a fixture

PRELUDE = """
import asyncio, itertools, os, shutil, signal, sys
from pathlib import Path
from meshstore._tensors.checkpoint_files import disk_save, offline
from meshstore._tensors.checkpoint_files.opening import open_checkpoint

root = Path(sys.argv[1])

def save(target):
    asyncio.run(offline.convert(open_checkpoint(root / "new.safetensors", False), target, int))
"""

KILL_AT_EACH_STEP = """
if sys.argv[2] == "rename":
    disk_save._exchange = lambda *paths: False

def fatal(call):
    def counted(*args, **options):
        if next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args, **options)
    return counted

for step in itertools.count():
    target = root / "cases" / f"{step:03}" / "saved"
    target.parent.mkdir(parents=True)
    if sys.argv[2] != "first":
        shutil.copytree(root / "old", target)
    if not (child := os.fork()):
        calls = itertools.count()
        for name in "mkdir pwrite fsync link rename unlink rmdir".split():
            setattr(os, name, fatal(getattr(os, name)))
        disk_save._exchange = fatal(disk_save._exchange)
        save(target)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code != -signal.SIGKILL:
        sys.exit(code)
"""

FILL_THE_DISK = """
shutil.copytree(root / "old", root / "disk" / "saved")
try:
    save(root / "disk" / "saved")
except OSError as error:
    print(type(error).__name__, error.errno)
shutil.copytree(root / "disk", root / "after")
"""


@pytest.mark.parametrize("way", ["exchange", "rename", "first"])
def test_a_save_killed_at_each_step(root, way, monkeypatch):
    subprocess.run([sys.executable, "-c", PRELUDE + KILL_AT_EACH_STEP, root, way], check=True)
    if way == "rename":
        monkeypatch.setattr(disk_save, "_exchange", lambda *paths: False)
    values = []
    for case in sorted((root / "cases").iterdir()):
        target = case / "saved"
        values.append(1 if way == "first" and not target.exists() else held_value(target))
        if way != "first":
            assert target.exists() or way == "rename"
            assert_users_files(open_checkpoint(target, False).files[0].parent.path)
        convert(root / "new.safetensors", target)
        assert held_value(target) == 2
        assert list(case.iterdir()) == [target]
        if way != "first":
            assert_users_files(target)
    assert values == sorted(values)
    assert values.count(1) >= 8 and values.count(2) >= 2


def test_a_full_disk(root):
    (root / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=128k tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "-rm", "sh", "-c", mount, root / "disk"]
    if subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    command = [*on_small_disk, sys.executable, "-c", PRELUDE + FILL_THE_DISK, root]
    assert subprocess.check_output(command, text=True) == f"DiskError {errno.ENOSPC}\n"
    assert [each.name for each in (root / "after").iterdir()] == ["saved"]
    assert held_value(root / "after" / "saved") == 1
    assert_users_files(root / "after" / "saved")
