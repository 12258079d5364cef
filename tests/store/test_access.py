"""Who gets in to a running store, and what a bad peer can do to it."""

import asyncio
import contextlib
import hmac
import os
import random
import re
import shutil
import socket
import ssl
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

import meshstore as ts
from meshstore_core import addresses
from meshstore_core.copying.plan import Selection
from meshstore_core.messages.records import PROTOCOL
from meshstore_core.messages.to_controller import Exists, GetUsage
from meshstore_core.messages.to_volume import Allocate, Hold, ReadBytes, WriteBytes
from meshstore_core.net import sockets
from support.certificates import make_certificates
from support.forked import Python
from support.processes import memory_kib, tree_of
from support.standing import Standing, welcome

NOBODY = 65534
VALUE = torch.arange(1000)


async def volume_of(address):
    return (await welcome(address)).volumes[0]


def started(store):
    store.ready()
    store.volume = asyncio.run(volume_of(store.address))
    store.endpoints = [store.address.controller, store.volume.endpoint]
    return store


@pytest.fixture(scope="module")
def both():
    name = f"access-{os.getpid()}"
    flags = ["--name", name + "-open", "--bind", "127.0.0.1", "--transport", "Stream"]
    unencrypted = {"MESHSTORE_ENCRYPT": "0"}  # so that these tests can write frames themselves
    with Standing("--name", name) as default, Standing(*flags, env=unencrypted) as opened:
        yield started(default), started(opened)


@pytest.fixture
def default(both):
    return both[0]


@pytest.fixture
async def opened(both, key):
    """A store on TCP, which must still serve a client when the test has ended."""
    await ts.connect(both[1].text, store_name=key)
    await ts.put("kept", VALUE, key)
    yield both[1]
    assert torch.equal(await ts.get("kept", store_name=key), VALUE)
    assert await ts.put(key, VALUE, key) == 1
    await ts.shutdown(key)


def receive(peer, size):
    """Fewer bytes if the store hangs up."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while len(data) < size and (more := peer.recv(size - len(data))):
            data += more
    return data


def dial(endpoint, secret=None):
    peer = socket.create_connection(endpoint.tcp, timeout=60)
    if secret is not None:
        nonces = receive(peer, 16) + bytes(16)
        claim = b"meshstore %d client" % PROTOCOL + nonces + endpoint.unix.encode()
        peer.sendall(bytes(16) + hmac.digest(secret, claim, "sha256"))
    return peer


def admitted(endpoint, secret):
    peer = dial(endpoint, secret)
    assert len(receive(peer, 32)) == 32
    return peer


def selected(*runs):
    selection = Selection.of([(0, 1, 0, *runs)])
    return selection.rows(0, selection.nbytes)


def frame(request, call=1):
    message = msgpack.encode(request)
    return struct.pack("<QBII", call, 0, len(message), 0) + message


def reply(peer):
    _, is_error, message, payload = struct.unpack("<QBII", receive(peer, 17))
    assert not is_error
    padding = -(17 + message) % 64 if payload else 0
    return msgpack.decode(receive(peer, message + padding)[:message]), receive(peer, payload)


def tcp_listeners(store):
    """The addresses, in the kernel's hex, at which the store's processes listen."""
    pids = tree_of(store.process.pid)
    assert store.volume.pid in pids
    files = {os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = set(re.findall(r"socket:\[(\d+)\]", " ".join(files)))
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and row[9] in inodes}


def test_nothing_listens_on_tcp_unless_asked(default, opened):
    assert tcp_listeners(default) == set()
    assert tcp_listeners(opened) == {f"0100007F:{each.tcp[1]:04X}" for each in opened.endpoints}


def unix_listeners(pids):
    """The names of the Unix sockets on which these processes listen."""
    files = {os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = set(re.findall(r"socket:\[(\d+)\]", " ".join(files)))
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return {row[7] for row in rows if row[3] == "00010000" and row[6] in inodes}


OWN_STORES = """
import socket, sys
import meshstore.sync as ts
from meshstore.spmd import SPMDEnv

ts.initialize()
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
ts.initialize_spmd(store_name="spmd", env=SPMDEnv(0, 0, 1, 1, "127.0.0.1", port))
with ts.Checkpointer(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_outside_a_monarch_job_only_our_own_sockets_listen(default, tmp_path):
    """Those check their peer's user, and Monarch's would not."""
    (tmp_path / "stores.py").write_text(OWN_STORES)
    pipe = subprocess.PIPE
    with Python(tmp_path / "stores.py", tmp_path / "run", stdin=pipe, stdout=pipe) as script:
        assert script.stdout.readline()
        names = unix_listeners(tree_of(script.pid) + tree_of(default.process.pid))
    assert len(names) == 4 * 3  # each store's controller, volume and memory
    assert all(name.startswith("@meshstore-") for name in names)


def test_the_address_file_is_the_users_alone(default):
    assert stat.S_IMODE(default.file.stat().st_mode) == 0o600
    assert stat.S_IMODE(default.file.parent.stat().st_mode) == 0o700


def test_a_file_that_a_killed_store_left_is_swept(default, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lock = addresses.publish(default.address)
    assert addresses.running() == [default.address]
    os.close(lock)  # as its owner's death does
    assert addresses.running() == []
    assert not addresses.file_of(default.address).exists()


@pytest.mark.parametrize("fault", ["readable", "link"])
async def test_a_folder_that_others_could_read_is_not_used(
    default, fault, key, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = tmp_path / f"meshstore-{os.geteuid()}"
    if fault == "link":
        folder.symlink_to(tmp_path)
    else:
        folder.mkdir()
        folder.chmod(0o755)
    with pytest.raises(ts.UnavailableError, match="not a private folder"):
        addresses.publish(default.address)
    with pytest.raises(ts.UnavailableError, match="not a private folder"):
        await ts.connect(store_name=key)
    await ts.connect(default.text, store_name=key)  # this needs no folder
    assert await ts.keys(store_name=key) == []
    await ts.shutdown(key)


KNOCK = """
import contextlib, os, socket, sys
os.setuid(int(sys.argv[1]))
for name in sys.argv[3:]:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect("\\0" + name)
        data, fds = b"", []
        with contextlib.suppress(ConnectionError):
            if name.endswith("memory"):
                peer.sendall(bytes.fromhex(sys.argv[2]))
            data, fds, _, _ = socket.recv_fds(peer, 16, 1)
        print(len(data), len(fds))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused(default):
    names = [each.unix for each in default.endpoints]
    names.append(sockets.memory_socket(default.volume.endpoint.unix)[1:])

    def knock(uid, secret=default.address.secret):
        claim = b"meshstore %d memory" % PROTOCOL + default.volume.endpoint.unix.encode()
        proof = hmac.digest(secret, claim, "sha256").hex()
        command = [sys.executable, "-c", KNOCK, str(uid), proof, *names]
        return subprocess.check_output(command, text=True, timeout=60).splitlines()

    assert knock(0) == ["16 0", "16 0", "1 1"]  # two challenges, and the memory
    assert knock(0, bytes(32))[2] == "0 0"  # as from a container that has the same user
    assert knock(NOBODY) == ["0 0"] * 3


async def test_a_wrong_secret_is_refused(opened):
    for endpoint in opened.endpoints:
        with dial(endpoint, bytes(32)) as peer:
            assert receive(peer, 1) == b""
    wrong = addresses.to_text(replace(opened.address, secret=bytes(32)))
    with pytest.raises(ts.UnavailableError, match="is the address that of this store"):
        await ts.connect(wrong, store_name="wrong")


async def test_a_listener_without_the_secret_is_sent_no_request(opened):
    heard = asyncio.get_running_loop().create_future()

    async def pretend(reader, writer):
        writer.write(bytes(16 + 32))
        heard.set_result(await reader.read())
        writer.close()

    async with await asyncio.start_server(pretend, "127.0.0.1") as server:
        there = replace(opened.endpoints[0], domain="other", tcp=server.sockets[0].getsockname())
        text = addresses.to_text(replace(opened.address, controller=there))
        with pytest.raises(ts.UnavailableError):
            await ts.connect(text, store_name="pretended")
        assert len(await heard) == 16 + 32
        assert opened.address.secret not in await heard


async def test_silent_peers_are_dropped_while_others_are_served(opened, key):
    peers = [dial(endpoint) for endpoint in opened.endpoints * 20]
    for peer in peers[:10]:
        peer.sendall(b"half an answer")
    assert torch.equal(await ts.get("kept", store_name=key), VALUE)
    for peer in peers:
        with peer:
            assert len(receive(peer, 17)) == 16


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<QBII", 1, 0, 2**32 - 1, 0),
        struct.pack("<QBII", 1, 0, 1, 2**32 - 1),
        struct.pack("<QBII", 1, 0, 0, 0),
        struct.pack("<QBII", 1, 0, 4, 0) + b"\x80\x05N.",
        struct.pack("<QBII", 1, 0, 5000, 0) + b"\x91" * 5000,
        frame(["Unheard"]),
        frame(WriteBytes(1, selected(1))),
    ],
    ids=["long message", "long payload", "empty", "pickle", "deep", "unknown", "not its extent"],
)
def test_a_malformed_frame_drops_its_sender(opened, data):
    for endpoint in opened.endpoints:
        with admitted(endpoint, opened.address.secret) as peer:
            peer.sendall(data)
            assert receive(peer, 1) == b""


def test_noise_leaves_the_store_serving(opened):
    chance = random.Random(0)
    requests = [
        ReadBytes(1, [selected(8, 2, 16)]),
        Hold(2, [1]),
        Exists("kept"),
        GetUsage(),
    ]
    for _ in range(300):
        data = bytearray(frame(chance.choice(requests)))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        endpoint = chance.choice(opened.endpoints)
        with admitted(endpoint, opened.address.secret) as peer:
            peer.sendall(data)
        with dial(endpoint) as peer:
            peer.sendall(chance.randbytes(48))
            assert len(receive(peer, 17)) == 16


async def test_a_reader_that_stops_reading_holds_up_nobody(opened, key):
    width, reads = 1 << 19, 400  # strided, so that each reply is a copy
    with admitted(opened.volume.endpoint, opened.address.secret) as peer:
        peer.sendall(frame(Allocate(1, [4 * width])))
        reply(peer)
        read = frame(ReadBytes(1, [selected(width, 2, 2 * width)]))
        peer.sendall(read)
        first, before = reply(peer), memory_kib(opened.volume.pid)
        assert len(first[1]) == 2 * width
        peer.sendall(read * reads)
        for _ in range(20):
            assert torch.equal(await ts.get("kept", store_name=key), VALUE)
        assert memory_kib(opened.volume.pid) - before < 32 * 1024
        assert all(reply(peer) == first for _ in range(reads))


async def test_a_length_that_is_only_announced_takes_no_memory(opened, key):
    before = memory_kib(opened.volume.pid)
    with admitted(opened.volume.endpoint, opened.address.secret) as peer:
        peer.sendall(struct.pack("<QBII", 1, 0, 1 << 29, 0))
        await ts.get("kept", store_name=key)
        assert memory_kib(opened.volume.pid) - before < 32 * 1024


CERTIFIED = """
import asyncio, sys
import meshstore as ts

async def main():
    await ts.connect(sys.argv[1], allow_pickle=True)
    await ts.put("key", "value")
    print(await ts.get("key"), (await ts.usage()).volumes[0].transport)

asyncio.run(main())
"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")
def test_monarch_over_tls_serves_only_those_with_a_certificate(tmp_path, key):
    env = make_certificates(tmp_path, "127.0.0.1")
    flags = ["--name", key, "--bind", "127.0.0.1", "--monarch", "tls", "--transport", "MonarchRPC"]
    with Standing(*flags, env=env) as store:
        command = [sys.executable, "-c", CERTIFIED, started(store).file]
        assert subprocess.check_output(command, env=os.environ | env) == b"value MonarchRPC\n"
        ports = {int(each.split(":")[1], 16) for each in tcp_listeners(store)}
        [monarchs] = ports - {each.tcp[1] for each in store.endpoints}
        context = ssl.create_default_context(cafile=env["HYPERACTOR_TLS_CA"])
        with (
            pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
            socket.create_connection(("127.0.0.1", monarchs), timeout=60) as plain,
            context.wrap_socket(plain, server_hostname="127.0.0.1") as peer,
        ):
            peer.recv(1)
