"""The serving end of a connection: it decodes requests, and sends back what a handler answers."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from inspect import iscoroutine
from typing import Any, NamedTuple, Protocol

from msgspec import DecodeError, msgpack

from .. import host
from ..errors import StoreError, error_to_data
from ..messages.records import Endpoint
from . import sockets
from .frames import HANDSHAKE_SECONDS, Framed, MalformedError, Parser, serve_handshake
from .interfaces import BACKLOG

logger = logging.getLogger(__name__)

SEND_BUFFER = 1 << 20  # beyond this, a slow reader's further requests wait in its socket
MAX_UNPROVED = 256  # connections in their handshake at a time
PAUSE_SECONDS = 0.01
# This counts pauses and not seconds, so that no peer is dropped because this process stalled.
STUCK_PAUSES = 100
SPARE_FILES = 32  # for the process's own use, once clients have taken all the others

_encode = msgpack.Encoder().encode


class Payload(NamedTuple):
    """A reply that is raw bytes."""

    buffers: list[memoryview]


class Handler(Protocol):
    """Serves one connection."""

    def receive(self, request: Any, size: int) -> list[memoryview]:
        """Return the buffers that a request's payload of `size` bytes is to be read into."""

    def handle(self, request: Any, encoded: memoryview) -> object:
        """Return the reply, a `Payload`, or a coroutine for a reply that takes time."""

    def close(self) -> None: ...


class Server:
    """Listens for connections, and gives each one that passes the handshake a new `Handler`."""

    def __init__(self, requests: Any, new_handler: Callable[[], Handler], secret: bytes) -> None:
        self.decode = msgpack.Decoder(requests).decode
        self.new_handler = new_handler
        self.secret = secret
        self.name = ""
        self._listeners: list[Listener] = []
        self._is_tls = False

    async def listen(self, unix: str) -> Endpoint:
        """Serve this host on the Unix socket `unix`, which is also this server's name."""
        local = socket.socket(socket.AF_UNIX)
        local.bind(sockets.abstract(unix))
        local.listen(BACKLOG)
        self.name = unix
        self._listeners.append(Listener(local, self._admit))
        return Endpoint(host.domain(), unix)

    def open_to_hosts(self, listening: socket.socket, advertised: str, is_tls: bool) -> Endpoint:
        """After `listen`, serve on a TCP socket too."""
        self._is_tls = is_tls
        self._listeners.append(Listener(listening, self._admit))
        port = listening.getsockname()[1]
        return Endpoint(host.domain(), self.name, (advertised, port), is_tls)

    async def _admit(self, accepted: socket.socket) -> None:
        loop, connection = asyncio.get_running_loop(), _AcceptedConnection(self)
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    if self._is_tls and accepted.family != socket.AF_UNIX:
                        from . import tls_transport

                        await tls_transport.start(connection, accepted, self.secret, is_server=True)
                    else:
                        await loop.connect_accepted_socket(lambda: connection, accepted)
                    await connection.is_settled.wait()
        finally:
            if not connection.is_settled.is_set() and hasattr(connection, "transport"):
                connection.close()


class _AcceptedConnection(Framed):
    def __init__(self, server: Server) -> None:
        super().__init__(server.secret, server.name)
        self.is_settled = asyncio.Event()  # set once it is authenticated or closed
        self._server = server
        self._handler: Handler | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def parse(self) -> Parser:
        connection = self.transport.get_extra_info("socket")
        if connection.family != socket.AF_UNIX:
            sockets.watch_link(connection)
        elif not sockets.is_own_user(connection):
            raise MalformedError
        self.transport.set_write_buffer_limits(SEND_BUFFER)
        yield from serve_handshake(self)
        self.is_settled.set()
        self._handler = handler = self._server.new_handler()
        while True:
            while self.congested:
                yield None
            call, _, message, payload_size = yield from self.read_frame()
            try:
                request = self._server.decode(message)
                buffers = handler.receive(request, payload_size)
            except (DecodeError, StoreError, RecursionError, UnicodeError):
                raise MalformedError from None
            yield from buffers
            try:
                self._reply(call, handler.handle(request, message))
            except Exception as error:
                self._reply_error(call, error)

    def close(self) -> None:
        """Close the connection, but keep a local peer's leases until it has closed its end too.

        A peer on this host may still be copying through its mapping of the volume's memory.
        """
        connection = self.transport.get_extra_info("socket")
        if (
            self._handler
            and not self.transport.is_closing()
            and connection.family == socket.AF_UNIX
        ):
            _close_after_peer(socket.socket(fileno=os.dup(connection.fileno())), self._handler)
            self._handler = None
        super().close()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.is_settled.set()
        for task in self._tasks:
            task.cancel()
        if self._handler is not None:
            self._handler.close()

    def _reply(self, call: int, reply: object) -> None:
        if iscoroutine(reply):
            task = asyncio.create_task(self._reply_later(call, reply))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif isinstance(reply, Payload):
            self.send(call, _encode(None), reply.buffers)
        elif call:
            self.send(call, _encode(reply))

    async def _reply_later(self, call: int, reply: Coroutine[Any, Any, object]) -> None:
        try:
            self._reply(call, await reply)
        except Exception as error:
            self._reply_error(call, error)

    def _reply_error(self, call: int, error: Exception) -> None:
        if not isinstance(error, StoreError):
            logger.error("a request failed", exc_info=error)
        if call:
            self.send(call, _encode(error_to_data(error)), is_error=True)


def _close_after_peer(connection: socket.socket, handler: Handler) -> None:
    loop = asyncio.get_running_loop()

    def drain() -> None:
        with contextlib.suppress(ConnectionError):
            if connection.recv(SEND_BUFFER):
                return
        loop.remove_reader(connection)
        connection.close()
        handler.close()

    connection.shutdown(socket.SHUT_WR)
    loop.add_reader(connection, drain)


class Listener:
    """Accepts connections, and limits how many are in their handshake at once.

    An event loop's own server accepts without limit, and shows a TLS connection only once its
    handshake is over. Here at most `MAX_UNPROVED` are in a handshake at a time. Further ones wait
    in the kernel's backlog, so a burst of real clients is slowed down but never refused.
    """

    def __init__(
        self, listening: socket.socket, admit: Callable[[socket.socket], Coroutine[Any, Any, None]]
    ) -> None:
        """`admit` takes over a connection, and returns once that is authenticated or closed."""
        self._socket = listening
        self._admit = admit
        self._loop = asyncio.get_running_loop()
        self._unproved: set[asyncio.Task[None]] = set()
        self._pauses = 0  # since the last connection was accepted
        self._file_limit = sockets.raise_limit()
        self._has_warned = False
        listening.setblocking(False)
        self._resume()

    def _accept(self) -> None:
        for _ in range(MAX_UNPROVED):
            if len(self._unproved) >= MAX_UNPROVED:
                if self._pauses > STUCK_PAUSES:
                    # No handshake has finished for a second, so these are not real clients. Drop
                    # them to let the next ones in.
                    for task in self._unproved:
                        task.cancel()
                return self._pause()
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                return
            except OSError:  # out of files or memory, or that peer has gone already
                return self._pause()
            if connection.fileno() >= self._file_limit - SPARE_FILES:
                self._turn_away(connection)
                continue
            self._pauses = 0
            task = self._loop.create_task(self._admit(connection))
            self._unproved.add(task)
            task.add_done_callback(self._unproved.discard)

    def _turn_away(self, connection: socket.socket) -> None:
        connection.close()
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "turning clients away at the hard limit of %d open files; raise `ulimit -Hn` "
                "where the store is started",
                self._file_limit,
            )

    def _pause(self) -> None:
        self._pauses += 1
        self._loop.remove_reader(self._socket)
        self._loop.call_later(PAUSE_SECONDS, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._socket, self._accept)
