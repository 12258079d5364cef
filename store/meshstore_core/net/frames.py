"""The wire format: a handshake, and then frames.

In the handshake each side proves that it has the store's secret, without sending it:

    server -> client   a random nonce
    client -> server   its own nonce, and an HMAC over both
    server -> client   another HMAC over both

The HMACs also cover the protocol's number and the name of the process that the client means to
reach. That matters because a volume's replacement may get the same port, and has other bytes under
the same extent ids.

A frame is a `HEADER`, a msgpack message and a raw payload. The receiver reads the message first and
then chooses where the payload goes, so tensor bytes can be received straight into place. Zeros
before a payload make it start a multiple of `ALIGNMENT` bytes into its frame.
"""

import asyncio
import hmac
import mmap
import os
import struct
from collections.abc import Callable, Generator, Sequence
from typing import cast

from ..messages.records import PROTOCOL

# The call's id (0 if no reply is wanted), whether this is an error, and the sizes of the message
# and of the payload.
HEADER = struct.Struct("<QBII")
MAX_MESSAGE = 1 << 30
MAX_PAYLOAD = 8 << 20
# After a pause, Linux copies a frame to the start of a page. On AMD's Zen 3, a copy takes six times
# as long if its target is 1 to 31 bytes further into a page than its source, as a payload would be
# after a short message.
ALIGNMENT = 64
NONCE = 16
PROOF = 32
HANDSHAKE_SECONDS = 5.0

_PROOF_PREFIX = b"meshstore %d " % PROTOCOL
_READ_AHEAD = 64 << 10

# A parser yields the next buffer to fill, or None to wait for room in the send buffer.
Parser = Generator[memoryview | None, None, None]


class MalformedError(Exception):
    """The peer does not speak the protocol; its connection is dropped."""


class WrongPeerError(ConnectionError):
    """The process that listens there belongs to another store, or is not the one that was meant."""

    def __str__(self) -> str:
        return "what answers there is not this store; is the address that of this store?"


def proof(secret: bytes, server_name: str, role: bytes, nonces: bytes = b"") -> bytes:
    """Return what shows to one server, or to its client, that the sender has the secret."""
    return hmac.digest(secret, _PROOF_PREFIX + role + nonces + server_name.encode(), "sha256")


class Framed(asyncio.BufferedProtocol):
    """What both ends of a connection share.

    A subclass writes `parse` as a generator that reads as if it could block: it yields a buffer,
    and is resumed when that is full. Small reads are served from a read-ahead buffer, and large
    ones go straight from the socket into place.
    """

    def __init__(self, secret: bytes, server_name: str) -> None:
        self.closed = False
        self.congested = False
        self._secret = secret
        self._server_name = server_name
        self._ahead = memoryview(bytearray(_READ_AHEAD))
        self._unread = self._ahead[:0]
        self._wanted: memoryview | None = None
        self._is_direct = False

    def parse(self) -> Parser:
        raise NotImplementedError

    def proof(self, role: bytes, nonces: bytes) -> bytes:
        return proof(self._secret, self._server_name, role, nonces)

    def read(self, size: int) -> Generator[memoryview, None, memoryview]:
        # A large buffer is a mapping, which takes memory only as the bytes really arrive.
        data = memoryview(
            bytearray(size) if size <= MAX_PAYLOAD else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        )
        yield data
        return data

    def read_frame(self) -> Generator[memoryview, None, tuple[int, bool, memoryview, int]]:
        call, is_error, message_size, payload_size = HEADER.unpack(
            (yield from self.read(HEADER.size))
        )
        if message_size > MAX_MESSAGE or payload_size > MAX_PAYLOAD:
            raise MalformedError
        padded = yield from self.read(message_size + _padding(message_size, payload_size))
        return call, bool(is_error), padded[:message_size], payload_size

    def send(
        self, call: int, message: bytes, payload: Sequence[memoryview] = (), is_error: bool = False
    ) -> None:
        if self.closed or self.transport.is_closing():
            return
        size = sum(map(len, payload))
        head = HEADER.pack(call, is_error, len(message), size) + message
        if not size:
            self.transport.write(head)
            return
        self.transport.writelines([head + bytes(_padding(len(message), size)), *payload])

    def divert_payload(self) -> None:
        """Receive the rest of the current payload into scratch memory, as its caller has left."""
        if self._wanted is not None:
            self._wanted = memoryview(bytearray(len(self._wanted)))

    def close(self) -> None:
        self.closed = True
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = self.parse()
        self._advance()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True
        self._wanted = None
        self._parser.close()
        # Free the buffer now. This object is in a reference cycle, and may be collected late.
        self._ahead = self._unread = memoryview(b"")

    def get_buffer(self, size_hint: int) -> memoryview:
        wanted = self._wanted
        self._is_direct = wanted is not None and len(wanted) >= _READ_AHEAD
        return wanted if wanted is not None and self._is_direct else self._ahead

    def buffer_updated(self, size: int) -> None:
        if self._is_direct and self._wanted is not None:
            self._wanted = self._wanted[size:]
        else:
            self._unread = self._ahead[:size]
        self._advance()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self._wanted is None and not self.closed:
            asyncio.get_running_loop().call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if self._wanted is None and not self.closed:
            self.transport.resume_reading()
            self._advance()

    def _advance(self) -> None:
        try:
            while not self.closed:
                if not self._wanted:
                    self._wanted = next(self._parser)
                    if self._wanted is None:
                        self.transport.pause_reading()
                        return
                    continue
                size = min(len(self._wanted), len(self._unread))
                if not size:
                    return
                self._wanted[:size] = self._unread[:size]
                self._wanted, self._unread = self._wanted[size:], self._unread[size:]
        except MalformedError:
            self.close()
        except Exception:
            # Left to itself, the event loop would drop the transport without calling `close`.
            self.close()
            raise


def _padding(message_size: int, payload_size: int) -> int:
    return -(HEADER.size + message_size) % ALIGNMENT if payload_size else 0


def serve_handshake(wire: Framed) -> Generator[memoryview, None, None]:
    ours = os.urandom(NONCE)
    wire.transport.write(ours)
    answer = bytes((yield from wire.read(NONCE + PROOF)))
    nonces = ours + answer[:NONCE]
    if not hmac.compare_digest(answer[NONCE:], wire.proof(b"client", nonces)):
        raise MalformedError
    wire.transport.write(wire.proof(b"server", nonces))


def dial_handshake(wire: Framed, greeted: Callable[[], None]) -> Generator[memoryview, None, None]:
    ours = os.urandom(NONCE)
    nonces = bytes((yield from wire.read(NONCE))) + ours
    greeted()
    wire.transport.write(ours + wire.proof(b"client", nonces))
    if not hmac.compare_digest((yield from wire.read(PROOF)), wire.proof(b"server", nonces)):
        raise MalformedError
