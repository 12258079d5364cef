"""The wire: a handshake, then frames of a header, a msgpack message and a raw payload.

Each side proves that it has the store's secret before it is sent a frame. The proofs also cover the
name of the process that is meant: a volume's replacement may have its port, and has other bytes
under the same extents. A payload is received straight into memory that the receiver chooses once
it has read the message.
"""

import asyncio
import hmac
import mmap
import os
import struct
from collections.abc import Callable, Generator, Sequence
from typing import cast

from ..messages.records import PROTOCOL

HEADER = struct.Struct("<QBII")  # call id (0: no reply wanted), is error, message, payload
MAX_MESSAGE = 1 << 30
MAX_PAYLOAD = 8 << 20
NONCE = 16
PROOF = 32
HANDSHAKE_SECONDS = 5.0

_PROOF_PREFIX = b"meshstore %d " % PROTOCOL
_READ_AHEAD = 64 << 10

# A parser yields the next buffer to fill, or None to wait for room in the send buffer.
Parser = Generator[memoryview | None, None, None]


class MalformedError(Exception):
    """The peer does not speak the protocol; its connection is dropped."""


class Framed(asyncio.BufferedProtocol):
    """Feeds a socket's bytes to `parse`, which reads as if it blocked."""

    def __init__(self, secret: bytes, server_name: str) -> None:
        self.closed = False
        self.congested = False
        self._secret = secret
        self._server_name = server_name.encode()
        self._ahead = memoryview(bytearray(_READ_AHEAD))
        self._unread = self._ahead[:0]
        self._wanted: memoryview | None = None
        self._is_direct = False

    def parse(self) -> Parser:
        raise NotImplementedError

    def proof(self, role: bytes, nonces: bytes) -> bytes:
        return hmac.digest(
            self._secret, _PROOF_PREFIX + role + nonces + self._server_name, "sha256"
        )

    def read(self, size: int) -> Generator[memoryview, None, memoryview]:
        # A mapping takes memory as the bytes arrive, not when a peer announces them.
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
        return call, bool(is_error), (yield from self.read(message_size)), payload_size

    def send(
        self, call: int, message: bytes, payload: Sequence[memoryview] = (), is_error: bool = False
    ) -> None:
        if self.closed or self.transport.is_closing():
            return
        size = sum(map(len, payload))
        self.transport.write(HEADER.pack(call, is_error, len(message), size) + message)
        if payload:
            self.transport.writelines(payload)

    def divert_payload(self) -> None:
        """Receive the rest of the buffer being filled into scratch memory instead."""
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
        self._ahead = self._unread = memoryview(b"")  # now, not whenever its cycles are collected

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
            self.close()  # rather than have the event loop do it, past `close`
            raise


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
