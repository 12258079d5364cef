"""A layer of TLS between a socket's transport and its protocol, which keeps off the GIL.

TLS comes in records of 16 KiB. Python's `ssl` takes the GIL for each one that it reads, so beside a
thread that runs Python it waits a switch interval for every record. It also uses the system's
OpenSSL, whose AES can take over three times as long as that of the one in `cryptography`.

So the connection is pyOpenSSL's, and the kernel's `decrypt` fills a whole buffer in one call.
OpenSSL reads and writes memory, not the socket, where its system call for each record can double
the time. Nothing here knows of keys: OpenSSL does all of TLS, and hands over only bytes that it has
authenticated.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Iterable
from typing import Any, cast

from OpenSSL import SSL

# pyOpenSSL's public calls read one record, or return new bytes, so we use its C bindings too.
from OpenSSL._util import ffi, lib

from ..copying.engine import IS_COMPILED
from ..copying.plan import runner
from . import tls
from .frames import MAX_PAYLOAD, WrongPeerError

CHUNK_BYTES = 512 << 10  # encrypted at once, so that it is sent while still in the CPU's cache
_FIRST_READ_BYTES = 64 << 10  # what the event loop reads. The kernel reads on from there


def _address(pointer: object) -> int:
    return int(ffi.cast("uintptr_t", pointer))


_OPENSSL = _address(lib.SSL_read), _address(lib.SSL_get_error), _address(lib.BIO_write)


async def start(
    protocol: asyncio.BufferedProtocol, connected: socket.socket, secret: bytes, is_server: bool
) -> "TlsLayer":
    """Take a socket over, shake hands on it, and return the transport that the protocol is given.

    Raises:
        WrongPeerError: The peer does not speak TLS, or lacks the secret.
        ConnectionResetError: The peer closed the connection.
    """
    connection = SSL.Connection(tls.context(secret))
    # Without partial writes, one call writes many records.
    lib.SSL_clear_mode(connection._ssl, lib.SSL_MODE_ENABLE_PARTIAL_WRITE)
    if is_server:
        connection.set_accept_state()
    else:
        connection.set_connect_state()
    layer = TlsLayer(protocol, connection)
    await asyncio.get_running_loop().create_connection(lambda: layer, sock=connected)
    try:
        await layer.is_settled.wait()
        if not layer.is_open:
            raise layer.failure
    except BaseException:
        layer.abort()
        raise
    return layer


class TlsLayer(asyncio.BufferedProtocol, asyncio.Transport):
    """A protocol to the socket beneath it, and as much of a transport as `Framed` uses above it.

    Any error of TLS closes it.
    """

    def __init__(self, protocol: asyncio.BufferedProtocol, connection: SSL.Connection) -> None:
        self.is_settled = asyncio.Event()  # the handshake has passed or failed
        self.is_open = False
        self.failure: type[ConnectionError] = ConnectionResetError
        self._above, self._connection = protocol, connection
        self._incoming = memoryview(bytearray(_FIRST_READ_BYTES))
        self._outgoing = memoryview(b"")
        self._is_reading = self._is_socket_full = self._is_congested = False
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = 0
        self._write_limit = CHUNK_BYTES

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._beneath = cast(asyncio.Transport, transport)
        self._fd: int = transport.get_extra_info("socket").fileno()
        self._shake_hands()

    def _shake_hands(self) -> None:
        try:
            self._connection.do_handshake()
        except SSL.WantReadError:
            self._flush()
        except SSL.Error:
            self.failure = WrongPeerError
            self.abort()
        else:
            self._flush()
            self.is_open = self._is_reading = True
            self.is_settled.set()
            self._above.connection_made(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_settled.set()
        self._unsent.clear()
        if self.is_open:
            self._above.connection_lost(error)
        # Free the buffers now. This object is in a reference cycle, and may be collected late.
        del self._connection, self._incoming, self._outgoing

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._beneath.get_extra_info(name, default)

    def is_closing(self) -> bool:
        return self._beneath.is_closing()

    def abort(self) -> None:
        self._beneath.abort()

    # Reading

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._incoming

    def buffer_updated(self, size: int) -> None:
        self._connection.bio_write(self._incoming[:size])
        if not self.is_open:
            self._shake_hands()
        self._deliver()

    def pause_reading(self) -> None:
        self._is_reading = False
        self._beneath.pause_reading()

    def resume_reading(self) -> None:
        self._is_reading = True
        self._beneath.resume_reading()
        asyncio.get_running_loop().call_soon(self._deliver)  # what OpenSSL holds already

    def _deliver(self) -> None:
        error, delivered = lib.SSL_ERROR_NONE, 0
        while error == lib.SSL_ERROR_NONE and self._is_reading and not self.is_closing():
            # A fast sender must not keep the event loop from its other connections.
            fd = self._fd if delivered < MAX_PAYLOAD else -1
            size, error = self._decrypt(fd, memoryview(self._above.get_buffer(-1)))
            if error not in (lib.SSL_ERROR_NONE, lib.SSL_ERROR_WANT_READ):
                lib.ERR_clear_error()  # or this thread's next call of OpenSSL would report it
                self.abort()
            if size:
                delivered += size
                self._above.buffer_updated(size)

    def _decrypt(self, fd: int, into: memoryview) -> tuple[int, int]:
        """Return how many bytes were put in `into`, and OpenSSL's code for why no more were."""
        ssl, bio = self._connection._ssl, self._connection._into_ssl
        if IS_COMPILED:
            return runner.decrypt(_OPENSSL, _address(ssl), _address(bio), fd, into)
        result = lib.SSL_read(ssl, ffi.from_buffer(into), len(into))  # no kernel: one record
        return max(result, 0), lib.SSL_get_error(ssl, result)

    # Writing

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._write_limit = high or CHUNK_BYTES

    def write(self, data: Any) -> None:
        self.writelines([data])

    def writelines(self, buffers: Iterable[Any]) -> None:
        """Send the buffers in order. They are not copied, so they must not change until sent."""
        if self.is_closing():
            return
        for buffer in filter(len, buffers):
            self._unsent.append(memoryview(buffer))
            self._unsent_bytes += len(buffer)
        self._encrypt()

    def copy_unsent(self) -> None:
        """Stop using the buffers that were written, so that their memory may be freed.

        A socket only fails to send from memory that is gone, but OpenSSL would crash the process.
        """
        self._unsent = deque(
            buffer if isinstance(buffer.obj, bytes) else memoryview(bytes(buffer))
            for buffer in self._unsent
        )

    def pause_writing(self) -> None:
        self._is_socket_full = True

    def resume_writing(self) -> None:
        self._is_socket_full = False
        asyncio.get_running_loop().call_soon(self._encrypt)

    def _encrypt(self) -> None:
        while self._unsent and not self._is_socket_full and not self.is_closing():
            chunk = _take_chunk(self._unsent)
            self._unsent_bytes -= len(chunk)
            self._connection.sendall(chunk)
            self._flush()
        was_congested = self._is_congested
        self._is_congested = self._unsent_bytes > self._write_limit
        if self._is_congested and not was_congested:
            self._above.pause_writing()
        elif was_congested and not self._is_congested:
            self._above.resume_writing()

    def _flush(self) -> None:
        """Send what OpenSSL has written."""
        bio = self._connection._from_ssl
        size = lib.BIO_get_mem_data(bio, ffi.new("char **"))
        if not size:
            return
        # A new buffer for every chunk would double the time, in page faults. But the transport
        # beneath may still be sending from the last one.
        if size > len(self._outgoing) or self._beneath.get_write_buffer_size():
            self._outgoing = memoryview(bytearray(size))
        lib.BIO_read(bio, ffi.from_buffer(self._outgoing), size)
        self._beneath.write(self._outgoing[:size])


def _take_chunk(buffers: deque[memoryview]) -> memoryview | bytes:
    """Take up to `CHUNK_BYTES` from the front. Short buffers are joined, to share their records."""
    parts, room = [], CHUNK_BYTES
    while buffers and room:
        part = buffers.popleft()
        if len(part) > room:
            buffers.appendleft(part[room:])
            part = part[:room]
        parts.append(part)
        room -= len(part)
    return parts[0] if len(parts) == 1 else b"".join(parts)
