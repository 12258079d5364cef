"""Our TLS transport against Python's own `ssl`, which blocks in a thread at the other end."""

import asyncio
import contextlib
import itertools
import random
import socket
import time

import pytest
import uvloop
from msgspec.structs import replace

from meshstore_core.messages.to_volume import ReturnMemory
from meshstore_core.net import sockets, tls_transport
from meshstore_core.net.link import Link
from meshstore_core.net.server import Server
from support.certificates import python_context
from support.waiting import eventually

SECRET = bytes(range(32))
RECORD = 16 << 10


class Recorder(asyncio.BufferedProtocol):
    is_slow = False

    def __init__(self):
        self.buffer, self.reads, self.events = bytearray(1 << 20), [], []

    def connection_made(self, transport):
        self.transport = transport

    def get_buffer(self, size_hint):
        return self.buffer

    def buffer_updated(self, size):
        self.reads.append(self.buffer[:size])
        if self.is_slow:
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self.transport.resume_reading)

    def pause_writing(self):
        self.events.append("paused")

    def resume_writing(self):
        self.events.append("resumed")

    def connection_lost(self, error):
        self.events.append("lost")

    @property
    def received(self):
        return b"".join(self.reads)


@contextlib.asynccontextmanager
async def connected(is_server):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        far = socket.create_connection(listening.getsockname(), 60)
        near, _ = listening.accept()
    ours, context = Recorder(), python_context(SECRET, not is_server)
    theirs, _ = await asyncio.gather(
        asyncio.to_thread(context.wrap_socket, far, server_side=not is_server),
        tls_transport.start(ours, near, SECRET, is_server),
    )
    with theirs:
        yield ours, theirs
    ours.transport.abort()
    await eventually(lambda: near.fileno() == -1)
    assert ours.events.count("lost") == 1


@pytest.fixture(params=[(True, True), (False, False)], ids=["serves", "dials with no kernel"])
async def ends(request, monkeypatch):
    is_server, is_compiled = request.param
    monkeypatch.setattr(tls_transport, "IS_COMPILED", is_compiled)
    async with connected(is_server) as both:
        yield both


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_slow_reader_gets_buffers_of_any_size_in_order(run):
    async def main():  # uvloop keeps the buffers that it has not sent, where asyncio copies them
        async with connected(is_server=True) as (ours, theirs):
            await send_to_slow_reader(ours, theirs)

    run(main())


async def send_to_slow_reader(ours, theirs):
    rng = random.Random(0)
    sizes = [0, 1, 700, RECORD, RECORD + 1, tls_transport.CHUNK_BYTES + 1, 1 << 20]
    sizes = [700] * 10 + rng.choices(sizes, k=200)
    buffers = [memoryview(rng.randbytes(size)) for size in sizes]
    for start in range(0, len(buffers), 2):
        ours.transport.writelines(buffers[start : start + 2])
    assert ours.events == ["paused"]
    sent = b"".join(buffers)
    with theirs.makefile("rb") as stream:
        assert await asyncio.to_thread(stream.read, len(sent)) == sent
    assert ours.events == ["paused", "resumed"]


async def test_one_read_takes_many_records_and_none_happens_while_paused(ends):
    ours, theirs = ends
    sent = random.Random(1).randbytes(3 * RECORD)
    ours.transport.pause_reading()
    await asyncio.to_thread(theirs.sendall, sent)
    await asyncio.sleep(0.05)
    assert not ours.reads
    ours.transport.resume_reading()
    await eventually(lambda: ours.received == sent)
    assert (len(ours.reads[0]) > RECORD) == tls_transport.IS_COMPILED


async def test_a_fast_sender_leaves_the_event_loop_its_turns(ends, monkeypatch):
    ours, theirs = ends
    monkeypatch.setattr(tls_transport, "MAX_PAYLOAD", RECORD)
    ours.buffer, sent = bytearray(RECORD), random.Random(3).randbytes(8 << 20)
    sending, sizes = asyncio.create_task(asyncio.to_thread(theirs.sendall, sent)), [0]
    async with asyncio.timeout(60):
        while sizes[-1] < len(sent):
            time.sleep(0.002)  # the loop is busy, so that the socket fills up
            await asyncio.sleep(0)
            sizes.append(sum(map(len, ours.reads)))
    await sending
    assert ours.received == sent
    assert max(after - before for before, after in itertools.pairwise(sizes)) <= 512 << 10


async def test_the_rest_of_a_record_arrives_though_the_socket_is_empty(ends):
    ours, theirs = ends
    ours.buffer, sent = bytearray(100), random.Random(2).randbytes(1000)
    ours.is_slow = True
    theirs.sendall(sent)
    await eventually(lambda: ours.received == sent)


@pytest.mark.parametrize(
    "ending", [b"", b"\x17\x03\x03\x00\x20" + bytes(32)], ids=["cut", "forged"]
)
async def test_only_authentic_bytes_arrive_before_the_connection_is_lost(ends, ending):
    ours, theirs = ends
    theirs.sendall(b"authentic")
    with socket.fromfd(theirs.fileno(), theirs.family, theirs.type) as beneath:
        if ending:
            beneath.sendall(ending)
        else:
            beneath.shutdown(socket.SHUT_WR)
    await eventually(lambda: ours.events == ["lost"])
    assert ours.received == b"authentic"
    ours.transport.write(b"too late")
    assert ours.transport.is_closing()


class Sink:
    """A server's handler, which keeps the last byte of each payload."""

    def __init__(self):
        self.last_bytes = []

    def receive(self, request, size):
        self.payload = memoryview(bytearray(size))
        return [self.payload]

    def handle(self, request, encoded):
        self.last_bytes += self.payload[-1:]

    def close(self):
        pass


async def test_a_payload_is_not_read_once_its_call_has_raised():
    """The caller may then free a tensor's storage, and reading that would crash the process."""
    sink, tensor = Sink(), bytearray(8 << 20)
    server = Server(ReturnMemory, lambda: sink, SECRET)
    await server.listen(sockets.new_unix_name())
    endpoint = server.open_to_hosts(socket.create_server(("127.0.0.1", 0)), "127.0.0.1", True)
    link = await Link.open("it", replace(endpoint, domain="another host"), SECRET, 60)
    calls = [asyncio.create_task(link.call(ReturnMemory(), [memoryview(tensor)])) for _ in range(4)]
    await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    tensor[-1] = 1
    await link.call(ReturnMemory())
    assert sink.last_bytes == [0] * 4
    link.close()
    for listener in server._listeners:
        asyncio.get_running_loop().remove_reader(listener._socket)
        listener._socket.close()
