"""What a `Location` promises on a disk and in a bucket alike."""

import errno
import os
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshstore_core.storage import cloud, local, location_of
from support.buckets import MINIO, bucket, s3_server

__all__ = ["bucket", "s3_server"]  # fixtures


def refuse_links(*paths):
    raise OSError(errno.EPERM, "this file system has no hard links")


@pytest.fixture(params=["disk", "disk without links", "bucket"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "bucket":
        return location_of(request.getfixturevalue("bucket")) / "not" / "made"
    if request.param == "disk without links":
        monkeypatch.setattr(os, "link", refuse_links)
    return location_of(tmp_path) / "not" / "made"


def read(file):
    buffer = bytearray(file.info().size)
    file.read_into(0, [memoryview(buffer)])
    return bytes(buffer)


def test_of_many_who_create_a_file_one_succeeds(folder):
    threads = 8
    if folder.is_remote and not MINIO:
        threads = 1  # moto does not check a condition and write in one step
    with ThreadPoolExecutor(threads) as pool:
        answers = list(pool.map((folder / "lease").create, [b"%d" % n for n in range(8)]))
    assert answers.count(True) == 1
    assert read(folder / "lease") == b"%d" % answers.index(True)
    assert folder.names() == ["lease"]


def test_a_link_that_nfs_repeated_counts_as_made(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: [link(*paths), link(*paths)])
    file = location_of(tmp_path / "lease")
    assert [file.create(b"same"), file.create(b"same")] == [True, False]


def test_a_put_does_not_write_into_the_file_that_readers_have_open(tmp_path):
    file = location_of(tmp_path / "new" / "file")
    file.put(b"old")
    opened = file.held()
    file.put(b"newer")
    assert (read(opened), read(file), file.parent.names()) == (b"old", b"newer", ["file"])


@pytest.mark.parametrize("server_limit", [0, cloud.MAX_SERVER_COPY])
def test_copying_in_a_bucket(bucket, monkeypatch, server_limit):
    monkeypatch.setattr(cloud, "MAX_SERVER_COPY", server_limit)
    folder, data = location_of(bucket), os.urandom(cloud.PART_BYTES + 5)
    (folder / "file").put(data)
    (folder / "file").copy_to(folder / "a" / "copy")
    assert read(folder / "a" / "copy") == data
    with pytest.raises(FileNotFoundError):
        (folder / "missing").copy_to(folder / "file")


def test_listing(folder):
    assert folder.names() == []
    file = folder / "b"
    file.put(b"1")
    (folder / "a" / "inner").put(b"2")
    assert folder.names() == ["a", "b"]
    assert file.info() == file.info()
    for info in file.info(), folder.children()["b"]:
        assert info.modified == pytest.approx(time.time(), abs=600)


def test_lustre_is_read_with_read_ahead(tmp_path, monkeypatch):
    """Lustre makes up a device number whose major is not 0, unlike NFS and FUSE."""
    size = local.MIN_DIRECT_BYTES
    (tmp_path / "file").write_bytes(bytes(size))
    as_on_lustre = types.SimpleNamespace(st_dev=os.makedev(1273, 181606), st_size=size)
    monkeypatch.setattr(local, "_is_cached", lambda *where: False)
    with open(tmp_path / "file", "rb") as file, monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda fd: as_on_lustre)
        assert not local.read_uncached(file.fileno(), 0, [memoryview(bytearray(size))])
