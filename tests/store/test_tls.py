"""Mutual TLS on the store's own sockets. This process plays another host, and so dials TCP."""

import asyncio
import shutil
import socket
import ssl
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

import meshstore as ts
from meshstore_bench.certificates import make_certificates
from meshstore_core import addresses, host
from meshstore_core.net import interfaces, server, sockets
from support.standing import Standing
from support.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

CA, CERT, KEY = (f"HYPERACTOR_TLS_{part}" for part in ("CA", "CERT", "KEY"))


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("ours"), "::1", "127.0.0.1")


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("others"), "::1")


@pytest.fixture(scope="module")
def secure(ours):
    with Standing("--name", "secure", "--bind", "::1", env=ours) as store:
        yield store.ready()


@pytest.fixture
def holding(monkeypatch):
    def hold(certificates):
        for name in (CA, CERT, KEY):
            monkeypatch.delenv(name, raising=False)
        for name, value in certificates.items():
            monkeypatch.setenv(name, value)

    return hold


@pytest.fixture
async def connect(secure, holding, monkeypatch, key):
    """Joins under the name `key`, with some certificates and changes to the address."""

    async def join(certificates, **changes):
        holding(certificates)
        controller = replace(secure.address.controller, **changes)
        text = addresses.to_text(replace(secure.address, controller=controller))
        await ts.connect(text, store_name=key)

    monkeypatch.setattr(host, "domain", lambda: "another host")
    yield join
    await ts.shutdown(key)


async def test_control_and_bytes_cross_in_no_clear_text(secure, connect, ours, key, monkeypatch):
    seen, ports, dial = bytearray(), set(), sockets.dial_host

    async def copy(reader, writer):
        while data := await reader.read(1 << 20):
            seen.extend(data)
            writer.write(data)
        writer.close()

    async def dial_through_a_tap(address, port):
        async def tap(reader, writer):
            server.close()
            far_reader, far_writer = await asyncio.open_connection(address, port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

        ports.add(port)
        server = await asyncio.start_server(tap, address)
        return await dial(address, server.sockets[0].getsockname()[1])

    monkeypatch.setattr(sockets, "dial_host", dial_through_a_tap)
    await connect(ours)
    value = torch.arange(6_000_000, dtype=torch.int32).view(2000, 3000)
    await ts.put(key, value, key)
    assert torch.equal(await ts.get(key, store_name=key), value)
    columns = ts.TensorSlice((0, 7), (), (2000, 3000), (2000, 100), ())
    assert torch.equal(await ts.get(key, None, columns, key), value[:, 7:107])
    assert len(ports) == 2 and len(seen) > 2 * value.nbytes
    assert key.encode() not in seen and value[5, :8].numpy().tobytes() not in seen


async def test_certificates_may_be_given_as_text(connect, ours, key):
    await connect({name: Path(file).read_text() for name, file in ours.items()})
    assert not await ts.exists(key, key)


async def test_each_wrong_certificate_is_refused_with_its_reason(secure, connect, ours, others):
    cases = [
        ({}, "uses TLS, and this process has no certificate"),
        (others | {CA: ours[CA]}, "refused this process's TLS certificate"),
        (ours | {CA: others[CA]}, "its TLS certificate is refused here"),
        (ours | {KEY: others[KEY]}, "a PEM certificate and its key"),
        (ours | {CA: ours[KEY]}, "HYPERACTOR_TLS_CA must hold PEM certificates"),
        (ours | {CERT: "no-such-file"}, "HYPERACTOR_TLS_CERT to name a readable"),
    ]
    for certificates, reason in cases:
        with pytest.raises(ts.UnavailableError, match=reason):
            await connect(certificates)


async def test_a_server_is_checked_against_the_name_that_was_dialed(ours, connect):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ours[CERT], ours[KEY])
    async with await asyncio.start_server(lambda *_: None, "127.0.0.2", ssl=context) as server:
        with pytest.raises(ts.UnavailableError, match=r"not valid for '127\.0\.0\.2'"):
            await connect(ours, tcp=server.sockets[0].getsockname())


async def test_neither_end_falls_back_to_clear_text(secure, connect, ours):
    with pytest.raises(ts.UnavailableError, match="sends nothing in the clear"):
        await connect(ours, is_tls=False)
    tcp = secure.address.controller.tcp
    with socket.create_connection(tcp, timeout=60) as plain:
        plain.sendall(bytes(48))
        assert len(plain.recv(16)) < 16  # no challenge
    context = ssl.create_default_context(cafile=ours[CA])
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with context.wrap_socket(socket.create_connection(tcp, 60), server_hostname="::1") as bare:
        try:
            challenge = bare.recv(16)
        except (ssl.SSLError, ConnectionResetError):
            challenge = b""
    assert not challenge


def test_a_store_does_not_start_with_a_certificate_that_others_would_refuse(holding, ours, others):
    holding(ours)
    with pytest.raises(ts.InvalidValueError, match=r"list 127\.0\.0\.2 in its subjectAltName"):
        interfaces.from_environment("127.0.0.2")
    holding(ours | {CA: others[CA]})
    with pytest.raises(ts.InvalidValueError, match="must come from HYPERACTOR_TLS_CA"):
        interfaces.from_environment("::1")


async def test_unauthenticated_connections_are_bounded_and_make_way(secure, connect, ours, key):
    with sockets.dial(secure.address.controller.unix) as probe:
        files = Path(f"/proc/{sockets.peer_pid(probe)}/fd")
    before, counts = len(list(files.iterdir())), []

    def count():
        counts.append(len(list(files.iterdir())) - before)
        return counts[-1]

    tcp = secure.address.controller.tcp
    silent = [socket.create_connection(tcp, 60) for _ in range(server.MAX_UNPROVED + 100)]
    try:
        await eventually(lambda: count() >= server.MAX_UNPROVED - 5)
        joining = asyncio.create_task(connect(ours))
        while not joining.done():
            count()
            await asyncio.wait([joining], timeout=0.05)
        await joining
        assert max(counts) <= server.MAX_UNPROVED + 5
        assert not await ts.exists(key, key)
    finally:
        for each in silent:
            each.close()


async def test_renewed_certificates_need_no_restart(connect, ours, others, key):
    """This must be the last test here, as it replaces the store's certificate files."""
    for name, file in ours.items():
        shutil.copy(others[name], file)
    await connect(others)
    assert not await ts.exists(key, key)
