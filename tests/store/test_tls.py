"""Who passes the TLS handshake. This process plays another host, and so dials TCP."""

import asyncio
import contextlib
import socket
import ssl
from pathlib import Path

import pytest
from msgspec.structs import replace

import meshstore as ts
from meshstore_core import addresses, host
from meshstore_core.net import server, sockets, tls
from support.certificates import python_context
from support.standing import Standing, open_link
from support.waiting import eventually


@pytest.fixture(scope="module")
def secure():
    with Standing("--name", "secure", "--bind", "::1") as store:
        yield store.ready()


@pytest.fixture
async def connect(secure, monkeypatch, key):
    """Joins under the name `key`, with some changes to the address."""

    async def join(**changes):
        await ts.connect(addresses.to_text(replace(secure.address, **changes)), store_name=key)

    monkeypatch.setattr(host, "domain", lambda: "another host")
    yield join
    await ts.shutdown(key)


def challenge(secure, context):
    """The first bytes that the controller sends to a peer with this TLS context."""
    try:
        with (
            socket.create_connection(secure.address.controller.tcp, 60) as plain,
            context.wrap_socket(plain) as peer,
        ):
            return peer.recv(16)
    except (ssl.SSLError, ConnectionError):
        return b""


def test_only_the_secrets_certificate_is_admitted(secure):
    assert len(challenge(secure, python_context(secure.address.secret))) == 16
    for context in (python_context(bytes(32)), ssl.create_default_context()):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        assert challenge(secure, context) == b""


async def test_a_server_with_another_secret_is_told_nothing(secure, connect):
    admitted, context = [], python_context(bytes(32), is_server=True)
    context.verify_mode = ssl.CERT_NONE
    async with await asyncio.start_server(
        lambda *ends: admitted.append(ends), "127.0.0.1", ssl=context
    ) as other:
        there = replace(secure.address.controller, tcp=other.sockets[0].getsockname())
        with pytest.raises(ts.UnavailableError, match="is not this store"):
            await connect(controller=there)
    assert not admitted


async def test_neither_end_falls_back_to_clear_text(secure, connect, monkeypatch):
    with socket.create_connection(secure.address.controller.tcp, timeout=60) as plain:
        plain.sendall(bytes(48))
        with contextlib.suppress(ConnectionResetError):  # it closed with our bytes unread
            assert len(plain.recv(16)) < 16  # no challenge

    def greet_in_clear_text(reader, writer):
        writer.write(bytes(48))

    monkeypatch.setenv(tls.VARIABLE, "0")  # it counts only where a store starts
    async with await asyncio.start_server(greet_in_clear_text, "127.0.0.1") as other:
        there = replace(secure.address.controller, tcp=other.sockets[0].getsockname())
        with pytest.raises(ts.UnavailableError, match="is not this store"):
            await connect(controller=there)
    link = await open_link(secure.address)
    assert link.is_private
    link.close()


async def test_a_mistyped_setting_starts_no_store(monkeypatch, key):
    monkeypatch.setenv(tls.VARIABLE, "off")
    with pytest.raises(ts.InvalidValueError, match="must be 0 or 1"):
        await ts.initialize(store_name=key)


async def test_unauthenticated_connections_are_bounded_and_make_way(secure, connect, key):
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
        joining = asyncio.create_task(connect())
        while not joining.done():
            count()
            await asyncio.wait([joining], timeout=0.05)
        await joining
        assert max(counts) <= server.MAX_UNPROVED + 5
        assert not await ts.exists(key, key)
    finally:
        for each in silent:
            each.close()
