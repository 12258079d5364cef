"""A second socket to a controller on this host, which the calling thread uses by itself.

Handing a call to the client's loop and back takes longer than the controller takes to answer it.
So a put or a get of small values first tries the shortcut: it sends its one request, and blocks for
the reply, as it would for a copy of a megabyte.

The shortcut handles no fault. If it is busy, slow or broken, or if the reply is an error, `ask`
returns None, and the call takes the ordinary way, which retries or raises. That is safe:

- A `Peek` changes nothing.
- A `Commit` is sent again with the same ticket, so it counts once. The controller turns away a
  commit on the shortcut once that ticket, or a later one, has come the ordinary way.

A shortcut lasts no longer than the link beside which it was opened.
"""

import select
import socket
import threading

from msgspec import msgpack

from meshstore_core.messages.requests import Reply, Request, reply_decoder
from meshstore_core.messages.to_controller import Commit
from meshstore_core.net.frames import HEADER

PATIENCE_MILLISECONDS = 2  # the longest wait for the controller, in which the caller's loop stands
MAX_SHORTCUT_KEYS = 64  # in one call; the controller answers for so many well within that time
RECEIVE_BYTES = 64 << 10

_encode = msgpack.Encoder().encode


class Shortcut:
    """Takes over a socket that has passed the handshake. Any thread may use it."""

    def __init__(self, connected: socket.socket) -> None:
        self.is_closed = False
        self._socket = connected
        self._socket.setblocking(False)
        self._poll = select.poll()
        self._poll.register(connected, select.POLLIN)
        self._lock = threading.Lock()
        self._is_owed_reply = False
        self._received = b""  # of the reply that is owed
        self._answered: list[int] = []  # tickets whose replies the controller may now forget

    def ask(self, request: Request[Reply]) -> Reply | None:
        """Return the reply, or None if the request may or may not have been carried out."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return None if self.is_closed else self._exchange(request)
        except BaseException as error:  # even Ctrl-C may have cut a frame in two
            self.is_closed = True
            self._socket.close()
            if isinstance(error, OSError):
                return None
            raise
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._socket.close()

    def _exchange(self, request: Request[Reply]) -> Reply | None:
        # A controller that has yet to answer the last request is not waited for again.
        if self._is_owed_reply and self._receive(0) is None:
            return None
        if isinstance(request, Commit):
            request.answered = self._answered
        message = _encode(request)
        self._socket.sendall(HEADER.pack(1, False, len(message), 0) + message)
        self._is_owed_reply = True
        encoded = self._receive(PATIENCE_MILLISECONDS)
        if not encoded:
            return None
        if isinstance(request, Commit):
            self._answered = [request.ticket]
        reply: Reply = reply_decoder(type(request)).decode(encoded)
        return reply

    def _receive(self, milliseconds: int) -> bytes | None:
        """Return the reply that is owed, which is empty for an error, or None if it is late."""
        while self._poll.poll(milliseconds):
            arrived = self._socket.recv(RECEIVE_BYTES)
            if not arrived:
                raise ConnectionResetError
            self._received += arrived
            if len(self._received) < HEADER.size:
                continue
            _, is_error, size, _ = HEADER.unpack_from(self._received)
            if len(self._received) == HEADER.size + size:
                message = self._received[HEADER.size :]
                self._received, self._is_owed_reply = b"", False
                return b"" if is_error else message
        return None
