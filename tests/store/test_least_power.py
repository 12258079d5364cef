"""What the secret of a standing store lets a client do: values, and the allowed places only."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from msgspec.structs import replace

import meshstore as ts
from meshstore._tensors.checkpoint_files import writing
from meshstore_actors import launch
from meshstore_core import host
from meshstore_core.digests import Check
from meshstore_core.messages.files import BeginFile, EndFile, Import, Piece
from meshstore_core.messages.to_controller import Join
from meshstore_core.messages.to_volume import Allocate, CopyExtents, Expose, GetActor
from meshstore_core.net.link import Link
from meshstore_core.storage import access, location_of
from support.buckets import SECRET, bucket, proxy, s3_server
from support.checkpoints import MIB, assert_identical, noise
from support.standing import Standing, open_link, welcome

__all__ = ["bucket", "proxy", "s3_server"]  # fixtures

ALLOWED_URL = "s3://least-power/allowed"
OWNERS = b"the owner's own"


@pytest.fixture(scope="module")
def standing(tmp_path_factory, s3_server):
    """Two volumes, which may use the folder `allowed` and the prefix `ALLOWED_URL`."""
    root = tmp_path_factory.mktemp("least-power")
    (root / "allowed").mkdir()
    s3_server.client.create_bucket(Bucket="least-power")
    flags = ["--name", f"least-{os.getpid()}", "--volumes", 2]
    flags += ["--allow", root / "allowed", "--allow", ALLOWED_URL]
    with Standing(*flags, env=s3_server.variables) as store:
        store.ready()
        store.root = root
        store.volumes = asyncio.run(welcome(store.address)).volumes
        yield store


@pytest.fixture
async def joined(standing, key):
    await ts.connect(standing.text, store_name=key)
    yield key
    await ts.shutdown(key)


@pytest.fixture
def sent(monkeypatch):
    """All the requests that this process sends, end to end."""
    requests, send = bytearray(), Link.send
    monkeypatch.setattr(Link, "send", lambda *args: requests.extend(args[2]) or send(*args))
    return requests


@pytest.fixture
async def link(standing):
    """A connection to a volume, with lease 1 on an extent to read files into."""
    with closing(await open_link(standing.address, standing.volumes[0].endpoint)) as opened:
        await opened.call(Allocate(1, [4096]))
        yield opened


async def reads(link, path, real_file, settings=None):
    piece = Piece(0, len(OWNERS), Check.NONE, 0, len(OWNERS), [[0, 1, 0, len(OWNERS)]])
    request = Import(1, str(path), settings, location_of(real_file).info().tag, [piece])
    return not (await link.call(request)).refusal


async def writes(link, path, settings=None):
    try:
        await link.call(BeginFile(1, str(path), settings, 3, b"new"))
        await link.call(EndFile(1, keep=True))
    except ts.StoreError:
        await link.call(EndFile(1, keep=False))
        return False
    return True


@pytest.mark.parametrize("place", ["allowed", "link", "other", ALLOWED_URL, "s3://least-power/b"])
async def test_results_are_the_same_and_volumes_work_only_where_allowed(
    standing, joined, bucket, place, sent, monkeypatch, caplog
):
    monkeypatch.setattr(writing, "MIN_FILE_BYTES", MIB)
    caplog.set_level(logging.INFO, "meshstore")
    if place == "link":  # as in a Hugging Face cache, or a home with a link to scratch
        (standing.root / "link").symlink_to(standing.root / "allowed")
    path = f"{place}/{joined}" if "://" in place else standing.root / place / joined
    state = {"a": noise(700, 701), "b": noise(MIB // 2), "step": 3}
    await ts.put(joined, state, joined)
    for _ in range(2):  # the second is of a loaded value, which lies in both volumes
        await ts.save(joined, path, store_name=joined)
        await ts.load(path, joined, store_name=joined)
    assert_identical(await ts.get(joined, store_name=joined), state)
    is_allowed = place in ("allowed", "link", ALLOWED_URL)
    for action in "write", "read":
        assert (f"could not {action}" in caplog.text) != is_allowed
    assert ("no --allow that covers" in caplog.text) != is_allowed
    assert SECRET.encode() not in sent


@pytest.mark.parametrize("encrypt", ["0", "1"])
async def test_a_jobs_keys_cross_the_network_only_encrypted(
    new_store, bucket, sent, encrypt, monkeypatch
):
    monkeypatch.setenv("MESHSTORE_BIND", "127.0.0.1")
    monkeypatch.setenv("MESHSTORE_ENCRYPT", encrypt)
    store = await new_store()
    with monkeypatch.context() as from_afar:
        from_afar.setattr(host, "domain", lambda: "another host")
        await ts.put("w", noise(1000), store)
        await ts.save("w", bucket, store_name=store)
        await ts.load(bucket, "back", store_name=store)
        assert_identical(await ts.get("back", store_name=store), noise(1000))
    assert (SECRET.encode() in sent) == (encrypt == "1")


async def test_a_volume_that_a_client_adds_is_sent_no_keys(standing, joined, bucket, sent, caplog):
    caplog.set_level(logging.INFO, "meshstore")
    await ts.put("w", noise(300, 3000), joined)
    await ts.save("w", bucket, store_name=joined)
    await launch.extend(standing.address, await launch.place(1, None, None, None), None)
    try:
        await ts.usage(store_name=joined)  # so that this process knows of the new volume
        await ts.load(bucket, "back", store_name=joined)
        assert_identical(await ts.get("back", store_name=joined), noise(300, 3000))
    finally:
        await launch.stop(standing.address.name, in_job=False)
    assert "a standing store is given no cloud keys" in caplog.text
    assert SECRET.encode() not in sent


async def test_no_spelling_of_a_path_leads_out_of_an_allowed_folder(standing, link, key):
    inside, outside = standing.root / "allowed" / key, standing.root / f"allowed-{key}"
    for folder in inside, outside:
        folder.mkdir()
        (folder / "full").write_bytes(OWNERS)
        (folder / "empty").touch()
    (inside / "folder").symlink_to(outside)
    for name, contents in ("full", OWNERS), ("empty", b""):
        (inside / f"soft-{name}").symlink_to(outside / name)
        (outside / f"hard-{name}").write_bytes(contents)
        (inside / f"hard-{name}").hardlink_to(outside / f"hard-{name}")
    os.mkfifo(inside / "pipe")

    for start in f"{outside}/", f"{inside}/../../{outside.name}/", f"{inside}/folder/":
        assert not await reads(link, start + "full", outside / "full")
        assert not await writes(link, start + "empty")
    for start in f"{inside}/soft-", f"{inside}/hard-":
        assert not await reads(link, start + "full", start + "full")
        assert not await writes(link, start + "empty")
    for name in "full", "missing", "pipe":
        assert not await writes(link, inside / name)
    assert {file.read_bytes() for file in outside.iterdir()} == {b"", OWNERS}

    assert await reads(link, inside / "full", inside / "full")
    assert await writes(link, inside / "empty")
    assert [(inside / name).read_bytes() for name in ("full", "empty")] == [OWNERS, b"new"]


def test_a_link_that_is_swapped_in_after_the_check_is_not_followed(tmp_path):
    for name in "allowed/run", "private":
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").touch()
    file = access.for_client(f"{tmp_path}/allowed/run/file", None, (f"{tmp_path}/allowed",))
    file.writer(0).finish()
    (tmp_path / "allowed/run").rename(tmp_path / "allowed/before")
    (tmp_path / "allowed/run").symlink_to(tmp_path / "private")
    with pytest.raises(NotADirectoryError):
        file.writer(0)
    with pytest.raises(NotADirectoryError):
        file.read_into(0, [memoryview(bytearray(1))])


async def test_a_client_chooses_neither_the_endpoint_nor_another_prefix(
    link, bucket, proxy, s3_server
):
    through_proxy = location_of(bucket).settings()
    assert str(proxy.server_port) in through_proxy.endpoint
    private = f"{ALLOWED_URL}-not/file"
    for url in private, f"{ALLOWED_URL}/file":
        s3_server.write(url, OWNERS)
    others = [private, f"{ALLOWED_URL}/../allowed-not/file", f"{bucket}/allowed/file"]
    for url in *others, f"{ALLOWED_URL}/%2e%2e/allowed-not/file":
        for settings in None, through_proxy:
            assert not await reads(link, url, private, settings)
            assert not await writes(link, url, settings)
    assert s3_server.read(private) == OWNERS

    assert await reads(link, f"{ALLOWED_URL}/file", private, through_proxy)
    assert await writes(link, f"{ALLOWED_URL}/new", through_proxy)
    assert s3_server.read(f"{ALLOWED_URL}/new") == b"new"
    assert {request.method for request in proxy.requests} == {"HEAD"}  # this process's own


async def test_the_store_dials_no_address_that_a_client_names(standing, link):
    peer = standing.volumes[1]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(await open_link(standing.address)) as controller,
        closing(await open_link(standing.address, peer.endpoint)) as to_peer,
    ):
        there = replace(peer.endpoint, domain="another host", tcp=listener.getsockname())
        stranger = replace(peer, id=peer.id + 1, endpoint=there)
        with pytest.raises(ts.UnavailableError, match="does not belong"):
            await link.call(CopyExtents(1, stranger, [1], [4096]))
        [extent] = (await to_peer.call(Allocate(2, [4096]))).ids
        assert await link.call(CopyExtents(1, replace(peer, endpoint=there), [extent], [4096])) == [
            True
        ]
        with pytest.raises(ts.InvalidValueError, match="without --bind"):
            await controller.call(Join(stranger))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_a_client_cannot_open_a_transport_that_the_store_does_not_name(link):
    with pytest.raises(ts.InvalidValueError, match="not started with NIXL"):
        await link.call(Expose(1))
    assert await link.call(GetActor()) == b""


async def test_a_worker_allows_only_what_its_own_operator_names(standing, tmp_path):
    command = [sys.executable, "-m", "meshstore", "worker", standing.file, "--allow"]
    refused = subprocess.run([*command, tmp_path / "typo"], capture_output=True, text=True)
    assert refused.returncode == 2 and "cannot allow" in refused.stderr
    with subprocess.Popen([*command, tmp_path], stdout=subprocess.PIPE, text=True) as worker:
        try:
            assert "Joined" in worker.stdout.readline()
            volume = (await welcome(standing.address)).volumes[-1]
            with closing(await open_link(standing.address, volume.endpoint)) as link:
                for folder in tmp_path, standing.root / "allowed":
                    (folder / "for-the-worker").touch()
                    assert await writes(link, folder / "for-the-worker") == (folder == tmp_path)
        finally:
            worker.terminate()
