"""An asyncio transport that runs OpenSSL straight on a socket, and outside the GIL.

TLS comes in records of 16 KiB. Python's `ssl` takes the GIL for each one that it reads, so beside a
thread that runs Python it waits a switch interval for every record. It also uses the system's
OpenSSL, whose AES can take over three times as long as that of the one in `cryptography`.

So the connection is pyOpenSSL's, and the kernel's `fill` calls `SSL_read` until a buffer is full.
Nothing here knows of keys: OpenSSL does all of TLS, and hands over only bytes that it has
authenticated.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from OpenSSL import SSL

# pyOpenSSL's public `recv_into` returns after each record, so reading needs its C bindings.
from OpenSSL._util import ffi, lib

from ..copying.plan import runner
from . import tls
from .frames import WrongPeerError

RECORD_BYTES = 16 << 10
JOINED_BYTES = 256 << 10  # shorter buffers are joined, up to a size that stays in the CPU's cache


def _address(pointer: object) -> int:
    return int(ffi.cast("uintptr_t", pointer))


_SSL_READ = _address(lib.SSL_read)


async def start(
    protocol: asyncio.BufferedProtocol, connected: socket.socket, secret: bytes, is_server: bool
) -> None:
    """Take a socket over, shake hands on it, and then give the protocol its transport.

    Raises:
        WrongPeerError: The peer does not speak TLS, or lacks the secret.
        ConnectionResetError: The peer closed the connection.
    """
    try:
        connected.setblocking(False)
        connection = SSL.Connection(tls.context(secret), connected)
        # Without partial writes, one call writes many records.
        lib.SSL_clear_mode(connection._ssl, lib.SSL_MODE_ENABLE_PARTIAL_WRITE)
        if is_server:
            connection.set_accept_state()
        else:
            connection.set_connect_state()
        await _shake_hands(connection)
        transport = TlsTransport(protocol, connected, connection)
    except BaseException:
        connected.close()
        raise
    transport.resume_reading()
    protocol.connection_made(transport)


async def _shake_hands(connection: SSL.Connection) -> None:
    loop = asyncio.get_running_loop()
    while True:
        try:
            return connection.do_handshake()
        except SSL.WantReadError:
            await _until_ready(connection.fileno(), loop.add_reader, loop.remove_reader)
        except SSL.WantWriteError:
            await _until_ready(connection.fileno(), loop.add_writer, loop.remove_writer)
        except (SSL.SysCallError, SSL.ZeroReturnError):
            raise ConnectionResetError from None
        except SSL.Error:
            raise WrongPeerError from None


async def _until_ready(fd: int, watch: Callable[..., None], unwatch: Callable[[int], bool]) -> None:
    is_ready = asyncio.Event()
    watch(fd, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        unwatch(fd)


class TlsTransport(asyncio.Transport):
    """Has as much of a transport as `Framed` uses. Any error of TLS or of the socket closes it."""

    def __init__(
        self,
        protocol: asyncio.BufferedProtocol,
        connected: socket.socket,
        connection: SSL.Connection,
    ) -> None:
        super().__init__({"socket": connected, "sockname": connected.getsockname()})
        self._protocol, self._socket, self._connection = protocol, connected, connection
        self._loop = asyncio.get_running_loop()
        self._is_closing = self._is_reading = self._is_congested = False
        self._next_read: asyncio.Handle | None = None
        self._unsent: deque[Any] = deque()
        self._unsent_bytes = 0
        self._is_head_begun = False  # if so, OpenSSL must be given that same buffer again
        self._write_limit = JOINED_BYTES

    def is_closing(self) -> bool:
        return self._is_closing

    def abort(self) -> None:
        if self._is_closing:
            return
        self.pause_reading()
        self._loop.remove_writer(self._socket.fileno())
        self._is_closing = True
        self._unsent.clear()
        self._loop.call_soon(self._finish)

    def _finish(self) -> None:
        try:
            self._protocol.connection_lost(None)
        finally:
            self._socket.close()

    # Reading

    def pause_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._socket.fileno())

    def resume_reading(self) -> None:
        if not self._is_closing:
            self._is_reading = True
            self._loop.add_reader(self._socket.fileno(), self._read)
            self._read_soon()

    def _read_soon(self) -> None:
        """OpenSSL may hold the rest of a record, for which the socket will not become readable."""
        if self._next_read is not None:
            self._next_read.cancel()
        self._next_read = self._loop.call_soon(self._read)

    def _read(self) -> None:
        if not self._is_reading:
            return
        ssl = self._connection._ssl
        buffer = memoryview(self._protocol.get_buffer(-1))
        size, result = runner.fill(_SSL_READ, _address(ssl), buffer)
        is_broken = result <= 0 and lib.SSL_get_error(ssl, result) != lib.SSL_ERROR_WANT_READ
        if is_broken:
            lib.ERR_clear_error()  # or this thread's next call of OpenSSL would report it
            self.abort()
        elif result > 0:
            self._read_soon()
        if size:
            self._protocol.buffer_updated(size)

    # Writing

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._write_limit = high or JOINED_BYTES

    def write(self, data: Any) -> None:
        self.writelines([data])

    def writelines(self, buffers: Iterable[Any]) -> None:
        """Send the buffers in order. They are not copied, so they must not change until sent."""
        if self._is_closing:
            return
        for buffer in filter(len, buffers):
            self._unsent.append(buffer)
            self._unsent_bytes += len(buffer)
        if not self._is_head_begun:
            self._write()
        if self._unsent_bytes > self._write_limit and not self._is_congested:
            self._is_congested = True
            self._protocol.pause_writing()

    def _write(self) -> None:
        was_waiting = self._is_head_begun
        try:
            self._send_unsent()
        except SSL.WantWriteError:
            self._loop.add_writer(self._socket.fileno(), self._write)
        except (SSL.Error, OSError):
            return self.abort()
        else:
            if was_waiting:
                self._loop.remove_writer(self._socket.fileno())
        if self._is_congested and self._unsent_bytes <= self._write_limit:
            self._is_congested = False
            self._protocol.resume_writing()

    def _send_unsent(self) -> None:
        # OpenSSL writes each record by itself. A corked socket makes full packets of them.
        is_corked = self._unsent_bytes > RECORD_BYTES
        if is_corked:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        try:
            while self._unsent:
                if not self._is_head_begun:
                    _join_short_head(self._unsent)
                    self._is_head_begun = True
                self._connection.send(self._unsent[0])  # all of it, or it raises
                self._unsent_bytes -= len(self._unsent.popleft())
                self._is_head_begun = False
        finally:
            if is_corked:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)


def _join_short_head(buffers: deque[Any]) -> None:
    """Make one buffer of the short ones at the front, which would each take a record and a call."""
    short, room = [], JOINED_BYTES
    while buffers and len(buffers[0]) <= room:
        room -= len(buffers[0])
        short.append(buffers.popleft())
    if short:
        buffers.appendleft(b"".join(short))
