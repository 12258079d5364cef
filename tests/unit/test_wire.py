"""Fuzzes a volume's frame parser and row checks, in this process and with no socket."""

import hmac
import itertools
import random
import socket
import struct
from array import array
from math import ceil, prod
from typing import NamedTuple
from unittest.mock import Mock

import pytest
from msgspec import msgpack

from meshstore_actors.volume.pool import HeldExtents
from meshstore_actors.volume.service import VolumeService
from meshstore_core.copying.plan import Rows
from meshstore_core.messages.records import PROTOCOL
from meshstore_core.messages.to_volume import ReadBytes, WriteBytes
from meshstore_core.net.server import _AcceptedConnection

SECRET = b"s" * 32
SIZE = 128 << 10  # of an extent: enough for a payload to be received in place
HEADER = struct.Struct("<QBII")
EDGES = [-(2**63), -SIZE, -1, 0, 1, SIZE - 1, SIZE, SIZE + 1, 2**31, 2**32, 2**63 - 1, 2**64 - 1]


class Peer:
    """Plays the event loop and the transport for one connection, which may write one extent."""

    def __init__(self, volume):
        self.sent, self.is_dropped = bytearray(), False
        self.wire = _AcceptedConnection(volume.server)
        self.wire.connection_made(self)
        nonces, self.sent = bytes(self.sent) + bytes(16), bytearray()
        self.feed(
            bytes(16) + hmac.digest(SECRET, b"meshstore %d client" % PROTOCOL + nonces, "sha256")
        )
        self.sent.clear()

    def feed(self, data, sizes=None):
        data = memoryview(data)
        while data and not self.is_dropped:
            buffer = self.wire.get_buffer(-1)
            size = min(len(buffer), len(data), next(sizes) if sizes else len(data))
            buffer[:size], data = data[:size], data[size:]
            self.wire.buffer_updated(size)

    def replies(self):
        found, rest, self.sent = [], bytes(self.sent), bytearray()
        while rest:
            call, is_error, message, payload = HEADER.unpack_from(rest)
            start = payload_start(message, payload)
            reply = msgpack.decode(rest[HEADER.size :][:message])
            found.append((call, is_error, reply, rest[start:][:payload]))
            rest = rest[start + payload :]
        return found

    def write(self, data):
        self.sent += data

    def writelines(self, buffers):
        self.sent += b"".join(buffers)

    def abort(self):
        self.is_dropped = True

    def is_closing(self):
        return self.is_dropped

    def get_extra_info(self, name):
        return Mock(spec=["family", "setsockopt"], family=socket.AF_INET)

    def set_write_buffer_limits(self, high):
        self.limit = high


class Bench:
    """Three extents side by side. A new peer finds them as they were, and writes the second."""

    def __init__(self):
        self.volume = VolumeService(0, SECRET, 8 << 20, 0, 5)
        self.ids, _ = self.volume.pool.allocate([SIZE] * 3)
        self.memory = self.volume.pool.file.bytes[: 4 * SIZE]
        self.original = random.Random(0).randbytes(4 * SIZE)
        self.own = self.ids[1]

    def peer(self):
        self.memory[:] = self.original
        peer = Peer(self.volume)
        for extent in self.ids:  # each under a lease of the same number
            held = HeldExtents.take(self.volume.pool, [extent])
            peer.wire._handler._grant(extent, held, is_writable=extent == self.own)
        return peer

    def others_are_intact(self):
        now = bytes(self.memory)
        return now[:SIZE] + now[2 * SIZE :] == self.original[:SIZE] + self.original[2 * SIZE :]


@pytest.fixture
def bench():
    return Bench()


def frame(request, payload=b"", call=1):
    message = msgpack.encode(request)
    head = HEADER.pack(call, 0, len(message), len(payload)) + message
    return head.ljust(payload_start(len(message), len(payload)), b"\0") + payload


def payload_start(message_size, payload_size):
    size = HEADER.size + message_size
    return 64 * ceil(size / 64) if payload_size else size


class Span(NamedTuple):
    """One row of a plan, in the extent of a lease."""

    extent: int
    offset: int
    width: int
    shape: tuple = ()
    strides: tuple = ()

    def rows(self):
        dims = itertools.chain(*itertools.zip_longest(self.shape, self.strides))
        cells = [0, 1, self.offset, self.width, 1, 0, *(n for n in dims if n is not None)]
        nbytes = min(max(self.width * prod(self.shape), 1), 2**63 - 1)
        return Rows(array("Q", [n % 2**64 for n in cells]).tobytes(), len(cells), 0, nbytes)


def any_span(chance, extents):
    def number(usual):
        return chance.choice(EDGES) if chance.random() < 0.15 else usual

    dims = chance.choice([0, 0, 1, 2])
    width = number(chance.randint(1, 40))
    shape = tuple(number(chance.randint(1, 4)) for _ in range(dims))
    strides = tuple(number(chance.randint(1, 90)) for _ in range(dims + (chance.random() < 0.05)))
    flush = SIZE - width - sum((n - 1) * s for n, s in zip(shape, strides, strict=False))
    offset = chance.choice([chance.randrange(SIZE), flush, flush + 1, 0])
    offset = number(min(max(offset, EDGES[0]), EDGES[-1]))
    return Span(chance.choice(extents), offset, width, shape, strides)


def rows_of(span):
    """Where each row starts, or None if any byte is outside the extent."""
    if len(span.shape) != len(span.strides) or min((span.width, *span.shape)) < 1:
        return None
    if not all(0 <= stride < 2**63 for stride in span.strides):
        return None
    if max((*span.shape, 0)) > SIZE or span.width * prod(span.shape) > 8 << 20:
        return None
    starts = [span.offset]
    for size, stride in zip(span.shape, span.strides, strict=True):
        starts = [start + index * stride for start in starts for index in range(size)]
    return starts if min(starts) >= 0 and max(starts) + span.width <= SIZE else None


async def test_a_read_gives_its_spans_bytes_or_an_error(bench):
    chance, peer, served = random.Random(1), bench.peer(), 0
    for _ in range(1500):
        span = any_span(chance, [*bench.ids, 99])
        peer.feed(frame(ReadBytes(span.extent, [span.rows()])))
        [(_, is_error, message, payload)] = peer.replies()
        starts = rows_of(span) if span.extent in bench.ids else None
        if starts is None:
            assert is_error and not payload, span
            assert message[0] in ("InvalidValueError", "NotFoundError"), span
        else:
            extent = bench.original[bench.ids.index(span.extent) * SIZE :]
            assert payload == b"".join(extent[at : at + span.width] for at in starts), span
            served += 1
    assert 300 < served < 1200


async def test_a_write_changes_its_span_or_nothing(bench):
    chance, written = random.Random(2), 0
    for _ in range(600):
        span, peer = any_span(chance, [bench.own] * 6 + bench.ids), bench.peer()
        size, starts = span.rows().stop, rows_of(span)
        if starts and any(b - a < span.width for a, b in itertools.pairwise(sorted(starts))):
            continue  # runs that overlap may land in any order
        payload = chance.randbytes(min(size, SIZE + 1) + (chance.random() < 0.1))
        peer.feed(frame(WriteBytes(span.extent, span.rows()), payload))
        expected = bytearray(bench.original)
        is_allowed = bool(span.extent == bench.own and len(payload) == size and starts)
        for run, at in enumerate(starts if is_allowed else ()):
            expected[SIZE + at : SIZE + at + span.width] = payload[run * span.width :][: span.width]
        written += is_allowed
        is_refused = peer.is_dropped or peer.replies()[0][1]
        assert is_refused != is_allowed, span
        assert bytes(bench.memory) == expected, span
    assert written > 50


def conversation(bench, chance, longest):
    frames = []
    for call in range(1, 9, 2):
        width = chance.choice([1, 100, longest])
        span = Span(bench.own, chance.randint(0, SIZE - width), width)
        frames.append(frame(WriteBytes(bench.own, span.rows()), chance.randbytes(width), call))
        frames.append(
            frame(
                ReadBytes(bench.own, [span.rows(), Span(0, 3, 5, (2,), (9,)).rows()]), call=call + 1
            )
        )
    return b"".join(frames)


def outcome(bench, data, sizes):
    peer = bench.peer()
    peer.feed(data, sizes)
    assert bench.others_are_intact()
    return peer.replies(), peer.is_dropped, bytes(bench.memory)


async def test_split_deliveries_parse_the_same(bench):
    chance = random.Random(3)
    for _ in range(40):
        data = conversation(bench, chance, SIZE - 7)
        whole = outcome(bench, data, None)
        assert [reply[:2] for reply in whole[0]] == [(call, 0) for call in range(1, 9)]
        sizes = (chance.choice([1, 2, 16, 17, 999, 65_535, 65_536]) for _ in itertools.count())
        assert outcome(bench, data, sizes) == whole


async def test_damaged_frames_are_answered_or_dropped_however_they_arrive(bench):
    chance, dropped = random.Random(4), 0
    for _ in range(400):
        data = bytearray(conversation(bench, chance, 20))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.choice([0, 1, 1, 1])] = chance.randbytes(chance.choice([0, 1, 1]))
        whole = outcome(bench, data, None)
        assert outcome(bench, data, (chance.randint(1, 30) for _ in itertools.count())) == whole
        dropped += whole[1]
    assert 100 < dropped < 400
